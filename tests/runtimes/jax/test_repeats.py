"""Steps that stay on jit's fast path give the program, and the observer, what any other steps would."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tfdbg_cli
from tests.runtimes.jax.support import assert_same_bits, first_origin, source_line
from tests.support import Collector, one_for_each_step
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.adapter import create_decorator
from tfdbg_cli.runtimes.jax.repeats import steps
from tfdbg_cli.trace.control import Level, Plan

optax = pytest.importorskip("optax")
pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="every call leaves the fast path")

UNATTENDED = Plan(Level.CHECK, counts_repeats=True, faults_only=True)
STEPS, WHEN = 100, 66
X = np.random.default_rng(0).random((STEPS, 6, 4), np.float32)
OPTIMIZER = optax.adam(0.01)


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    monkeypatch.setattr(steps, "LONGEST_SILENCE", 1000)


def update(params, state, key, x, power):
    def loss_of(params):
        noisy = jnp.sqrt(x) + jax.random.normal(key, x.shape)
        return jnp.mean(jnp.tanh(noisy @ params["kernel"]) ** power)

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, jax.random.split(key)[0], {"loss": loss}


def train(event, **options):
    step, evaluate = jax.jit(partial(update), static_argnames="power", **options), jax.jit(lambda w: (w @ w).sum())
    params = {"kernel": jnp.eye(4)}
    state, key, history = OPTIMIZER.init(params), jax.random.key(0), []
    for number, x in enumerate(X):
        old, now = params["kernel"], event if number == WHEN else None
        x = {"a NaN": -x, "a smaller batch": x[:3]}.get(now, x)
        if now == "an evaluation":
            history.append(float(evaluate(params["kernel"])))
        if now == "an eager op":
            params = {"kernel": old * 0.5}
        if now == "a step by hand":
            tfdbg_cli.step()
        if now == "a call under vmap":
            copies = jax.tree.map(jnp.copy, (params, state, key))
            jax.vmap(lambda y, held=copies: y + step(*held, X[0], power=2)[3]["loss"])(X[1])
        with jax.debug_infs(now == "JAX's own check"):
            x = jnp.asarray(x) if event == "transfers" else x
            params, state, key, report = step(params, state, key, x, power=4 if now == "a setting" else 2)
        history.append((float(report["loss"]), old.is_deleted()))
    return history, params


def watched(program, plan):
    observer = Collector(plan)
    with create_decorator(None).install(Attachment(observer, light=True)):
        result = program()
    assert not internals.is_intercepting()
    return result, observer.runs


def summary(run):
    return run.number, run.kind, run.step, run.label, run.light, run.replayed, run.caveats, repr(run.health)


EVENTS = [None, "a NaN", "a smaller batch", "an evaluation", "an eager op", "a step by hand", "a call under vmap"]


@pytest.mark.parametrize("event", [*EVENTS, "JAX's own check", "transfers", "a setting"])
def test_results_and_runs_are_those_of_the_slow_path(event):
    program = partial(train, event, donate_argnums=(0, 1) if len(event or "") % 2 else ())
    result, runs = watched(program, UNATTENDED)
    assert_same_bits(result, program())
    late, runs = [run for run in runs if run.repeats], list(one_for_each_step(runs))
    assert sum(run.repeats for run in late) > 35 and (late[-1].step > 90) == (event not in ("a NaN", "a step by hand"))
    if event == "JAX's own check":  # the copy stands in for that one step only on the fast path
        runs[WHEN].health.recomputed = True
    assert list(map(summary, runs)) == list(map(summary, watched(program, Plan(Level.CHECK))[1]))
    assert ("jnp.sqrt(x)" in source_line(first_origin(runs))) if event == "a NaN" else first_origin(runs) is None


def test_a_prompt_hears_of_every_step_before_it_runs():
    _, runs = watched(partial(train, None), Plan(Level.CHECK, counts_repeats=True))
    assert len(runs) >= STEPS and not any(run.repeats for run in runs)


def test_one_step_in_each_silence_is_heard_of_first(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(steps, "monotonic", lambda: next(ticks) * 50)
    _, runs = watched(partial(train, None), UNATTENDED)
    assert 1 < sum(not run.repeats for run in runs if run.number > 50) < 15
