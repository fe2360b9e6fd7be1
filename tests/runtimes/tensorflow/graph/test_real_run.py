"""What only the program's own call does: faults that an optimiser adds, and the ops that run before an error."""

from contextlib import suppress

import pytest
import tensorflow as tf

from tests.runtimes.tensorflow.programs import collect, marked_line
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.graph import taps


def scaled_twice(x):
    """Both Grappler and XLA multiply the two constants first, which overflows."""
    y = x * 1e30
    return y * 1e30  # origin


def returned(function, x):
    return function(scaled_twice)(x)


def stored(function, x):
    variable = tf.Variable(x)

    def store(x):
        variable.assign(scaled_twice(x))

    function(store)(x)


def among_eager_ops(function, x):
    return float(tf.reduce_sum(function(scaled_twice)(x * 1)))


@pytest.mark.parametrize("program", [returned, stored, among_eager_ops])
@pytest.mark.parametrize(("jit_compile", "code"), [(False, "not_reproduced"), (True, "compiled_only")])
def test_an_overflow_that_only_the_real_run_has_gets_its_run_its_line_and_a_next_step(program, jit_compile, code):
    x = tf.fill([4, 4], 1e-30)
    _, runs = collect(lambda: program(tf.function(jit_compile=jit_compile), x))
    finding = find_fault(runs[-1])
    origin = finding.to_json()["origin"]
    first_faulty = next(run.number for run in runs if find_fault(run).is_fault)
    assert (origin["code"], origin["line"], origin["run"]) == (code, marked_line(scaled_twice), first_faulty)
    assert finding.origins[0].cause.advice


def test_a_tap_does_not_hold_back_the_ops_of_a_call_that_do_not_read_it(monkeypatch):
    """Which of them run before an iterator raises is a race, so this looks at the copy's graph."""
    count, total, copies = tf.Variable(0), tf.Variable(0.0), []
    rewrite = taps.TappedFunction._rewrite

    def keep_copy(*arguments):
        name = rewrite(*arguments)
        copies.append(internals.eager_context().get_function_def(name))
        return name

    @tf.function
    def step(x):
        count.assign_add(1)
        total.assign_add(x)

    @tf.function
    def next_step(iterator):
        step(next(iterator))

    def epoch():
        iterator = iter(tf.data.Dataset.from_tensor_slices([1.0, 2.0]))
        with suppress(tf.errors.OutOfRangeError):
            while True:
                next_step(iterator)

    monkeypatch.setattr(taps.TappedFunction, "_rewrite", keep_copy)
    collect(epoch)
    calls = [node for copy in copies for node in copy.node_def if node.op == "StatefulPartitionedCall"]
    assert calls and float(total) == 3
    assert not [given for call in calls for given in call.input if given.startswith("^") and "tapped" in given]
