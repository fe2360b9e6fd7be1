"""Each run's kind and step number, for the many ways in which a JAX program can train."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tfdbg_cli
from tests.runtimes.jax.support import runs_of, watch
from tfdbg_cli.trace.control import Level

optax = pytest.importorskip("optax")

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def initial():
    return {"w": jnp.full((3, 2), 0.1), "b": jnp.zeros(2)}


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]) ** 2)


def descend(params, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)


def decay_and_descend(params, gradients):
    return jax.tree.map(lambda weight, gradient: weight * 0.99 - 0.1 * gradient, params, gradients)


def descend_in_numpy(params, gradients):
    return jax.tree.map(lambda weight, gradient: np.asarray(weight) - 0.1 * np.asarray(gradient), params, gradients)


def positions(runs):
    """As `T1 E1`: the first letter of each run's kind, and its step."""
    return " ".join(f"{run.kind[0].upper()}{run.step or ''}" for run in runs)


def eager(function):
    return function


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK])
@pytest.mark.parametrize("compile_gradient", [jax.jit, eager])
@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (jax.jit(descend), "I T1 T1 E1 T2 T2 E2"),
        (descend, "I T1 T1 E1 T2 T2 E2"),
        (decay_and_descend, "I T1 T1 E1 T2 T2 E2"),
        (descend_in_numpy, "I T1 E1 T2 E2"),
    ],
)
def test_a_gradient_and_its_separate_update_are_one_step(compile_gradient, update, expected, level):
    def program():
        params, evaluate, gradient = initial(), jax.jit(loss), compile_gradient(jax.grad(loss))
        evaluate(params, X)
        for _ in range(2):
            params = update(params, gradient(params, X))
            evaluate(params, X)

    runs = runs_of(program, level)
    assert positions(runs) == expected


@pytest.mark.parametrize("compile", [jax.jit, eager])
def test_accumulated_gradients_are_one_step(compile):
    def program():
        params, gradient = initial(), compile(jax.grad(loss))
        add = compile(lambda total, gradients: jax.tree.map(jnp.add, total, gradients))
        for _ in range(2):
            total = add(gradient(params, X[:2]), gradient(params, X[2:]))
            params = jax.jit(descend)(params, add(total, gradient(params, X)))

    assert positions(runs_of(program)) == "T1 T1 T1 T1 T1 T1 T2 T2 T2 T2 T2 T2"


def test_accumulating_inside_the_jitted_gradient_is_no_update():
    @jax.jit
    def accumulate(params, total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(params, x))

    def program():
        params = initial()
        for _ in range(2):
            total = jax.tree.map(jnp.zeros_like, params)
            params = jax.jit(descend)(params, accumulate(params, accumulate(params, total, X[:2]), X[2:]))

    assert positions(runs_of(program)) == "T1 T1 T1 T2 T2 T2"


def test_an_update_inside_a_loop_or_a_branch_is_found():
    def step(params, x):
        gradients = jax.grad(loss)(params, x)
        return jax.lax.cond(x[0] < 9, descend, lambda params, _: params, params, gradients), None

    def program():
        params, _ = jax.lax.scan(step, initial(), X)
        jax.jit(loss)(params, X)

    assert positions(runs_of(program)) == "T1 E1"


def test_steps_made_with_vjp_are_a_run_each():
    def program():
        params = initial()
        for _ in range(3):
            _, pull_back = jax.vjp(lambda params: loss(params, X), params)
            params = descend(params, *pull_back(1.0))

    assert positions(runs_of(program)) == "T1 T2 T3"


@pytest.mark.parametrize("style", ["fused", "separate", "eager"])
def test_a_resumed_job_goes_on_from_its_optimizers_count(style):
    optimizer = optax.adam(0.1)

    def apply(params, state, gradients):
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    def step(params, state):
        if style == "separate":
            return jax.jit(apply)(params, state, jax.jit(jax.grad(loss))(params, X))
        return apply(params, state, jax.grad(loss)(params, X))

    def program():
        params = initial()
        state = optax.tree_utils.tree_set(optimizer.init(params), count=jnp.asarray(40))
        for _ in range(2):
            params, state = (jax.jit(step) if style == "fused" else step)(params, state)

    assert positions(runs_of(program)) == ("T41 T42" if style == "fused" else "T41 T41 T42 T42")


def test_a_wrapped_gradient_counts_steps_by_its_weights():
    gradient, runs = watch(jax.jit(jax.grad(loss)))
    params = initial()
    for _ in range(2):
        gradient(params, X[:2])
        params = descend(params, gradient(params, X[2:]))
    assert positions(runs) == "T1 T1 T2 T2"


@pytest.mark.parametrize("inside", [False, True])
def test_a_wrapped_function_ends_its_steps_by_hand(inside):
    def train(params, ends_step):
        params = descend(params, jax.grad(loss)(params, X))
        if ends_step:
            tfdbg_cli.step()
        return params

    wrapped, runs = watch(train)
    params = initial()
    for _ in range(3):
        params = wrapped(params, inside)
        if not inside:
            tfdbg_cli.step()
    assert positions(runs) == "T1 T2 T3"


def test_step_is_ignored_while_jax_traces():
    @jax.jit
    def train(params):
        tfdbg_cli.step()
        return descend(params, jax.grad(loss)(params, X))

    assert positions(runs_of(lambda: train(train(train(initial()))))) == "T1 T2 T3"


def test_flax_nnx_steps_go_on_from_its_optimizer():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))

    def program(optimizer=optimizer):
        train(model, optimizer)
        nnx.jit(lambda model: model(X))(model)

    train(model, optimizer)
    assert positions(runs_of(program)) == "T2 E2"


def test_a_flax_train_state_gives_the_count_that_sgd_lacks():
    train_state = pytest.importorskip("flax.training.train_state")
    state = train_state.TrainState.create(apply_fn=loss, params=initial(), tx=optax.sgd(0.1)).replace(step=7)
    train, runs = watch(jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params, X))))
    train(train(state))
    assert positions(runs) == "T8 T9"
