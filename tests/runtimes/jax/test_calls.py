import gc
import os
import subprocess
import sys
import threading
import weakref
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy.testing import assert_allclose, assert_array_equal

from tests.runtimes.jax.support import first_origin, needs_profiler, needs_recent_jax, runs_of, watch
from tests.support import debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 3)).astype(np.float32)
PARAMS = {"dense": {"w": RANDOM.normal(size=(3, 2)).astype(np.float32), "b": np.array([1, 2], np.float32)}}
Pair = namedtuple("Pair", "low high")


def predict(params, x):
    with jax.named_scope("layer"):
        hidden = jnp.tanh(x @ params["dense"]["w"])
    return hidden + params["dense"]["b"]


def test_pytrees_give_feeds_and_fetches_their_names():
    function, runs = watch(jax.jit(lambda params, x, n: {"y": Pair(predict(params, x) * n, x)}, static_argnames="n"))
    result = function(PARAMS, x=X, n=2)
    (run,) = runs
    assert list(run.feeds) == ["params/dense/b", "params/dense/w", "x"]
    assert run.fetches == {"y": ["output/y/low", "output/y/high"]}
    assert_allclose(run.named("layer/tanh")[0].value(), np.tanh(X @ PARAMS["dense"]["w"]), rtol=1e-5)
    assert_array_equal(run.named("output/y/low")[0].value(), result["y"].low)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function])
def test_program_gets_the_bits_that_it_gets_unwatched(transform):
    def loss(params, key):
        noise = jax.random.normal(key, (4, 2), jnp.bfloat16)
        return lax.scan(lambda c, row: (c * 0.5 + jax.nn.gelu(row).sum(), c), 0.0, predict(params, X) + noise)[0]

    plain = transform(jax.value_and_grad(loss))
    answer = plain(PARAMS, jax.random.key(1))
    for plan in (Plan(), Plan(Level.CHECK), Plan(Level.VALUES), Plan(Level.VALUES, stepping=True)):
        function, runs = watch(plain, plan)
        jax.tree.map(assert_array_equal, function(PARAMS, jax.random.key(1)), answer)
        assert len(runs) == 1 and not runs[0].notices and not runs[0].disagreement


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function])
@pytest.mark.parametrize(
    ("commands", "answer"),
    [
        (["break layer/tanh", "continue", "inject layer/tanh 0", "continue"], [[1, 2]] * 4),
        (["inject x 0", "continue"], [[1, 2]] * 4),
    ],
)
def test_injected_value_reaches_the_caller(transform, commands, answer):
    result, records = debug(transform(predict), commands, lambda function: function(PARAMS, jnp.asarray(X)))
    assert all(record["ok"] for record in records), records
    assert isinstance(result, jax.Array)
    assert_array_equal(result, answer)


def test_injection_in_one_iteration_flows_through_the_rest_after_going_back():
    function = jax.jit(lambda x: lax.scan(lambda c, _: (c * 2, c), x, length=4))
    commands = ["break scan/body/mul", "continue", "continue", "continue", "reverse_step", "inject scan/body/mul 100"]
    (last, rows), records = debug(function, [*commands, "delete 1", "continue"], lambda wrapped: wrapped(1.0))
    assert all(record["ok"] for record in records), records
    assert (float(last), rows.tolist()) == (400, [1, 2, 100, 200])


def test_injection_into_a_jitted_call_under_eager_grad_changes_the_gradient():
    function = jax.grad(lambda x: jax.jit(lambda x: jnp.exp(x) + 1)(x).sum())
    commands = ["step", "inject lambda/exp 5", "continue"]
    result, records = debug(function, commands, lambda wrapped: wrapped(jnp.zeros(2)))
    assert all(record["ok"] for record in records), records
    assert_array_equal(result, [5, 5])


def test_with_optimisation_off_the_program_runs_primitive_by_primitive():
    function = jax.jit(lambda x: jnp.log(jnp.exp(x)))  # XLA cancels the two, and so the overflow
    result, _ = debug(function, ["run", "continue"], lambda wrapped: wrapped(100.0), optimize=False)
    assert (float(function(100.0)), float(result)) == (100, np.inf)


def test_pytree_class_that_checks_its_fields_is_left_alone():
    @jax.tree_util.register_pytree_node_class
    class Checked:
        def __init__(self, array):
            assert array.ndim == 2
            self.array = array

        def tree_flatten(self):
            return [self.array], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    function, runs = watch(jax.jit(lambda x: Checked(-x)))
    assert_array_equal(function(X).array, -X)
    assert [tensor.name for tensor in runs[0].results] == ["output/0"]


def test_gradient_of_an_integer_is_passed_on():
    function, runs = watch(jax.jit(jax.grad(lambda n, x: n * x, (0, 1), allow_int=True)))
    of_integer, of_float = function(3, 2.0)
    assert (of_integer.dtype, of_float, runs[0].notices) == (jax.dtypes.float0, 3, [])


def test_use_after_donation_raises_as_it_does_unwatched():
    def error_of(function):
        x = jnp.ones(2)
        function(x)
        with pytest.raises(Exception, match="deleted") as raised:
            function(x)
        return raised.type

    plain = jax.jit(lambda x: -x, donate_argnums=0)
    assert error_of(watch(plain)[0]) is error_of(plain)


@needs_profiler
def test_nothing_is_traced_or_printed_twice():
    events = []

    @jax.jit
    def noisy(x):
        events.append("traced")
        jax.debug.callback(lambda value: events.append("called"), x)
        return jnp.log(x)

    noisy(X)
    function, runs = watch(noisy, Plan(Level.VALUES, profile=True))
    function(X)
    jax.effects_barrier()
    assert events == ["traced", "called", "called"]
    assert first_origin(runs).execution.node.op == "log" and runs[0].profile


def test_callback_with_a_result_runs_once_with_a_notice():
    calls = []
    function, runs = watch(jax.jit(lambda x: io_callback(lambda x: calls.append(1) or x, x, x)))
    assert_array_equal(function(X), X)
    assert calls == [1] and "io_callback" in runs[0].notices[0]


@needs_recent_jax
def test_mutable_reference_is_written_once_with_a_notice():
    def add_one(reference):
        reference[...] += 1

    reference = jax.new_ref(jnp.zeros(2))
    runs = runs_of(lambda: jax.jit(add_one)(reference), Level.VALUES)
    assert_array_equal(reference[...], [1, 1])
    assert "cannot be watched" in runs[0].notices[0]


def test_call_under_another_transformation_passes_through():
    function, runs = watch(jax.jit(jnp.sin))
    assert_allclose(jax.jit(jax.grad(function))(0.0), 1)
    assert runs == []
    function(0.0)
    assert len(runs) == 1


def test_library_jits_and_set_up_are_not_runs():
    def program():
        x = jax.random.normal(jax.random.key(0), (8, 3)) * 0.1
        for start in range(3):
            jax.jit(predict)(PARAMS, x[start : start + 4])

    assert [run.label for run in runs_of(program)] == ["jit(predict)"] * 3


def test_eager_ops_are_nodes_of_an_implicit_run():
    (run,) = runs_of(lambda: predict(PARAMS, jnp.asarray(X)), Level.VALUES)
    assert [each.node.name for each in run.executions] == ["layer/dot_general", "layer/tanh", "add"]
    assert_allclose(run.tensors[1].value(), np.tanh(X @ PARAMS["dense"]["w"]), rtol=1e-5)


def test_function_compiled_ahead_of_time_is_checked_with_a_notice():
    compiled = jax.jit(jnp.log).lower(X).compile()
    (run,) = runs_of(lambda: compiled(X))
    assert "ahead of time" in run.notices[0] and find_fault(run).is_fault


def test_each_thread_has_its_own_runs():
    def program():
        threads = [threading.Thread(target=jax.jit(predict), args=(PARAMS, X)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert [len(run.executions) for run in runs_of(program, Level.VALUES)] == [4, 4, 4]


def test_wrapped_function_in_a_watched_script_is_reported_once():
    function, runs = watch(jax.jit(predict))
    assert runs_of(lambda: function(PARAMS, X)) == [] and len(runs) == 1


def test_dropped_values_are_recomputed_after_donation():
    function, runs = watch(jax.jit(lambda x: jnp.exp(-x) + 1, donate_argnums=0), Plan(Level.VALUES, budget=0))
    x = jnp.arange(512.0)
    function(x)
    assert x.is_deleted() and runs[0].named("neg")[0].cached_value is None
    assert_array_equal(runs[0].named("neg")[0].value(), -np.arange(512))


def test_checked_arrays_are_not_kept_alive():
    function, runs = watch(jax.jit(jnp.sin), Plan(Level.CHECK))
    result = weakref.ref(function(jnp.ones(3)))
    gc.collect()
    assert runs[0].finished and result() is None


@needs_profiler
def test_profile_puts_the_slow_node_first_and_counts_a_loop_once():
    def slow(x):
        with jax.named_scope("slow"):
            x = lax.fori_loop(0, 4, lambda i, x: x @ x, x)
        return jnp.tanh(x[0])

    function, runs = watch(jax.jit(slow), Plan(Level.VALUES, profile=True))
    function(jnp.eye(256))
    profile, name = runs[0].profile, "slow/scan/body/dot_general"
    products = [timing.duration_us for timing in profile.timings if name in timing.nodes]
    total = sum(timing.duration_us for timing in profile.timings)
    assert len(products) == 4 and total / 2 < sum(products) <= total <= profile.wall_us
    assert {each.flops for each in runs[0].executions if each.node.name == name} == {2 * 256**3}


def test_repro_shows_the_fault_without_tfdbg(tmp_path):
    wrapped, runs = watch(jax.jit(lambda x: jnp.take(x[0], np.array([9]))))
    wrapped(X.astype(jnp.bfloat16))
    reproduction = runs[0].runtime.export(runs[0], first_origin(runs).execution, tmp_path)
    assert reproduction.shows_fault, reproduction.outcome
    assert "tfdbg" not in (tmp_path / "repro.py").read_text()


@needs_recent_jax
def test_sharded_arrays_run_unwatched_with_a_notice():
    script = """
import jax, numpy as np
from tests.runtimes.jax.support import watch
mesh = jax.sharding.Mesh(jax.devices(), "rows")
x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("rows")))
for function in (jax.jit(lambda x: x * 2), lambda x: x * 2):
    function, runs = watch(function)
    assert function(x).tolist() == [0, 2, 4, 6]
    assert "sharded" in runs[0].notices[0] and len(runs[0].notices) == 1
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_profiler
def test_a_profile_gives_each_product_of_a_training_step_its_time_and_counts_the_updated_leaves():
    @jax.jit
    def step(w, x):
        gradients = jax.grad(lambda w: (jnp.tanh(x @ w["a"] @ w["b"]) ** 2).mean())(w)
        return jax.tree.map(jnp.subtract, w, gradients)

    w, x = {"a": np.ones((16, 70), np.float32), "b": np.ones((70, 90), np.float32)}, np.ones((32, 16), np.float32)
    _, (_, flat) = debug(step, ["run -p", "list_profile"], lambda each: each(w, x))
    products = [row for row in flat["data"] if row["op"] == "dot_general"]
    assert len(products) == 5 and all(row["self_us"] > 0 for row in products)
    assert sum(row["params"] for row in flat["data"]) == 16 * 70 + 70 * 90


def test_a_call_from_another_line_compiles_nothing_more(caplog):
    function, runs = watch(jax.jit(lambda x: jnp.sin(x) * 2 + 1))
    x = np.ones(3, np.float32)
    function(x)
    with jax.log_compiles():
        function(x + 1)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    assert_allclose(runs[1].named("sin")[0].value(), np.sin(x + 1), rtol=1e-6)
    assert runs[1].nodes()[0].frames() != runs[0].nodes()[0].frames()
