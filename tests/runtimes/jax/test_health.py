"""The health figures of JAX training, against the same figures worked out by the program itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.runtimes.jax.support import assert_same_bits, first_origin, source_line, watched_lightly
from tfdbg_cli.runtimes.jax.training.stand_in import StandIn
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.run import RunKind

optax = pytest.importorskip("optax")

STEPS = 13  # more than the first steps, which are all sampled
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(STEPS, 8, 4)).astype("float32"), RANDOM.normal(size=(STEPS, 8, 4)).astype("float32")
START = {name: RANDOM.normal(size=(4, 4)).astype("float32") for name in ("first", "second")}
START |= {"bias": np.float32([0.5, 0.5, 0.5, -100]), "gain": np.float32(1.5)}  # the last hidden unit is dead
SCHEDULE = optax.linear_schedule(0.01, 0.001, 20)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(SCHEDULE))


def loss_of(params, x, y):
    predicted = jax.nn.relu(x @ params["first"] + params["bias"]) @ params["second"] * params["gain"]
    return jnp.mean((predicted - y) ** 2) + 0.01 * jnp.sum(params["second"] ** 2)


def with_optax(params, state, gradients):
    updates, state = OPTIMIZER.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def by_hand(params, state, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.002 * gradient, params, gradients), state


def whole(update, params, state, x, y):
    return update(params, state, jax.grad(loss_of)(params, x, y))


def split(update):
    gradient, update = jax.jit(jax.value_and_grad(loss_of)), jax.jit(update)
    return lambda params, state, x, y: update(params, state, gradient(params, x, y)[1])


def scaled(update, params, state, x, y):
    gradients = jax.grad(lambda params: loss_of(params, x, y) * 1024)(params)
    return update(params, state, jax.tree.map(lambda gradient: gradient / 1024, gradients))


STYLES = {
    "jitted": lambda update: jax.jit(partial(whole, update)),
    "donated": lambda update: jax.jit(partial(whole, update), donate_argnums=(0, 1)),
    "scaled": lambda update: jax.jit(partial(scaled, update)),
    "split": split,
    "eager": lambda update: partial(whole, update),
}


def train(step):
    """The weights before each step, and after the last."""
    params = jax.tree.map(jnp.array, START)
    state, history = OPTIMIZER.init(params), [START]
    for x, y in zip(X, Y, strict=True):
        params, state = step(params, state, x, y)
        history.append(jax.tree.map(np.array, params))
    return history


@pytest.mark.parametrize("update", [with_optax, by_hand])
@pytest.mark.parametrize("style", STYLES)
def test_figures_are_those_of_the_step_and_its_weights_are_unchanged(style, update):
    step = STYLES[style](update)
    history, runs = watched_lightly(lambda: train(step))
    assert_same_bits(history, train(step))
    measured = [run for run in runs if run.health]
    assert [run.step for run in measured] == list(range(1, STEPS + 1))
    for n, run in enumerate(measured):
        health, (loss, gradients) = run.health, jax.value_and_grad(loss_of)(history[n], X[n], Y[n])
        norms = {f"params/{name}": np.linalg.norm(gradient) for name, gradient in gradients.items()}
        assert dict(zip(health.names, health.grad_norms, strict=True)) == pytest.approx(norms, rel=1e-4)
        assert (health.loss, health.grad_norm) == pytest.approx(
            (float(loss), np.linalg.norm([*norms.values()])), rel=1e-4
        )
        assert health.lr == pytest.approx(float(SCHEDULE(n)) if update is with_optax else 0.002)
    health, (before, after) = measured[2].health, (weights["second"] for weights in history[2:4])
    assert health.weight_norms["params/second"] == pytest.approx(np.linalg.norm(before))
    assert health.update_ratios["params/second"] == pytest.approx(
        np.linalg.norm(after - before) / np.linalg.norm(before)
    )
    assert health.dead_units["params/first"] == 0.25
    assert measured[-1].health.weight_norms is None


def test_a_light_step_is_not_traced_and_a_bad_one_gets_its_origin():
    @partial(jax.jit, donate_argnums=0)
    def step(weight, x):
        return weight - 0.1 * jax.grad(lambda weight: jnp.sqrt(x + weight**2).sum())(weight)

    def program():
        weights = [jnp.ones(3)]
        for n in range(STEPS):
            weights.append(step(weights[-1], np.float32([1, 1, 1 if n < STEPS - 1 else -9])))
        return [weight.is_deleted() for weight in weights]

    deleted, runs = watched_lightly(program)
    assert deleted == [True] * STEPS + [False]
    assert all(run.light for run in runs) and [run.step for run in runs if run.executions] == [STEPS]
    assert "jnp.sqrt" in source_line(first_origin(runs))


@pytest.mark.parametrize("style", ["donated", "scaled"])
def test_a_replayed_step_has_the_same_figures_and_compiles_no_copy(style, monkeypatch):
    step = STYLES[style](by_hand)
    _, light = watched_lightly(lambda: train(step))
    monkeypatch.delattr(StandIn, "run")
    _, replayed = watched_lightly(lambda: train(step), Level.VALUES)
    for one, other in zip(light, replayed[-STEPS:], strict=True):
        assert other.health.recomputed and other.health.names == one.health.names
        for figure in ("loss", "lr", "grad_norms", "dead_units", "weight_norms", "update_ratios"):
            expected = getattr(one.health, figure)  # None on a step that is not sampled
            assert getattr(other.health, figure) == (expected and pytest.approx(expected, rel=1e-4))


def test_a_step_that_prints_does_so_once(capsys):
    @jax.jit
    def step(params, state, x, y):
        jax.debug.print("step")
        return whole(by_hand, params, state, x, y)

    _, runs = watched_lightly(lambda: train(step))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("step") == STEPS and all(run.health.grad_norm for run in runs)


def test_evaluation_has_a_loss_only_if_it_computes_one():
    def program():
        STYLES["jitted"](by_hand)(START, (), X[0], Y[0])
        jax.jit(lambda x: x.mean())(X[0])
        return jax.jit(lambda params: (X[1].mean() * params["gain"], loss_of(params, X[1], Y[1])))(START)[1]

    loss, runs = watched_lightly(program, Level.STATISTICS)
    assert [run.kind for run in runs] == [RunKind.TRAINING, RunKind.EVALUATION, RunKind.EVALUATION]
    assert runs[1].health is None and runs[2].health.loss == loss


def test_a_loop_over_micro_batches_gives_the_norm_of_their_mean_gradient():
    @jax.jit
    def step(params):
        def add(total, batch):
            return jax.tree.map(jnp.add, total, jax.grad(loss_of)(params, *batch)), None

        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), (X, Y))
        mean = jax.tree.map(lambda gradient: gradient / STEPS, total)
        return by_hand(params, (), mean), optax.tree.norm(mean)

    (_, norm), (run,) = watched_lightly(lambda: step(START))
    assert run.health.grad_norm == pytest.approx(float(norm), rel=1e-5)


def test_gradients_summed_over_calls_have_a_mean_loss_and_no_norm():
    gradient = jax.jit(jax.value_and_grad(loss_of))
    params = jax.tree.map(jnp.array, START)
    losses, runs = watched_lightly(lambda: [float(gradient(params, X[n], Y[n])[0]) for n in range(2)])
    assert runs[-1].health.loss == pytest.approx(np.mean(losses)) and runs[-1].health.grad_norm is None


def test_a_flax_train_state_names_its_layers():
    nn = pytest.importorskip("flax.linen")
    from flax.training.train_state import TrainState

    model = nn.Sequential([nn.Dense(4), nn.LayerNorm(), nn.remat(nn.Dense)(4)])
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X[0]), tx=optax.sgd(0.1, 0.9))

    @jax.jit
    def step(state):
        def objective(params):
            logits = model.apply(params, X[0])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, Y[0].argmax(1)).mean()
            return loss, logits.max()

        (loss, top), gradients = jax.value_and_grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients), top, loss, optax.tree.norm(gradients)

    (_, _, loss, norm), (run,) = watched_lightly(lambda: step(state))
    assert (run.health.loss, run.health.grad_norm, run.health.lr) == pytest.approx(
        (float(loss), float(norm), 0.1), rel=1e-5
    )
    assert "state/params/params/layers_0/kernel" in run.health.names and len(run.health.names) == 6
