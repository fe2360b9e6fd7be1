import io
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfdbg_cli
from tests.runtimes.tensorflow.programs import (
    assert_faithful,
    check,
    collect,
    marked_line,
    succeeded,
    watched,
)
from tests.support import debug
from tfdbg_cli.trace.model import Phase

v1 = tf.compat.v1


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


@contextmanager
def control_flow(version):
    if version == 1:
        v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def regression(use_resource=True, optimizer=v1.train.AdamOptimizer):
    x = v1.placeholder(tf.float32, [None, 2], name="x")
    w = v1.Variable([[1.0], [2.0]], name="w", use_resource=use_resource)
    loss = tf.reduce_mean(tf.square(tf.matmul(x, w, name="y")), name="loss")  # forward
    return x, w, loss, optimizer(0.1).minimize(loss)


def test_fetches_keep_their_nesting_and_feeds_take_any_key(session):
    x = v1.placeholder(tf.float32, [2], name="x")
    sparse = v1.sparse_placeholder(tf.float32, name="s")
    fetches = {
        "sum": tf.sparse.reduce_sum(sparse),
        "more": [x * 2, ("x:0", tf.no_op(), tf.constant("text"))],
        "s": sparse,
    }
    feed = {"x:0": [1, 2], sparse: v1.SparseTensorValue([[0, 1], [1, 0]], [3.0, 4.0], [2, 2])}
    wrapped, runs = watched(session)
    for _ in range(2):
        np.testing.assert_equal(wrapped.run(fetches, feed), session.run(fetches, feed))
        assert_faithful(runs[-1])
    assert runs[0].fetches["more"][0] == "mul:0"
    assert_array_equal(runs[1].named("mul:0")[0].value(), [2, 4])


def test_callables_and_default_sessions_are_watched(session):
    x = v1.placeholder(tf.float32, [], name="x")
    doubled, three = x * 2, tf.constant(1.0) + 2
    wrapped, runs = watched(v1.Session())
    with wrapped as entered:
        assert entered.make_callable(doubled, ["x:0"])(4) == 8
        assert entered.make_callable(three)() == 3
        assert doubled.eval({x: 1}) == 2
    assert [run.is_callable_runner for run in runs] == [True, True, False]
    with pytest.raises(RuntimeError, match="closed"):
        wrapped.run(three)


@pytest.mark.parametrize("use_resource", [True, False])
def test_training_is_as_unwrapped_however_the_user_steps(session, use_resource):
    x, w, _, train = regression(use_resource)
    start = v1.global_variables_initializer()

    def three_steps(runner):
        session.run(start)
        for _ in range(3):
            runner.run(train, {x: [[1, 2], [3, 5]]})
        return session.run(w)

    commands = ["step -t 30", "reverse_step", "reverse_step", "continue", "run", "run"]
    result, records = debug(session, commands, three_steps)
    succeeded(records)
    assert_array_equal(result, three_steps(session))
    wrapped, runs = watched(session)
    assert_allclose(three_steps(wrapped), result, rtol=1e-6)
    for run in runs:
        assert_faithful(run)
    assert_array_equal(runs[0].named("w:0")[0].value(), [[1], [2]])
    assert_allclose(runs[2].named("w:0")[-1].value(), result, rtol=1e-6)


@pytest.mark.parametrize("use_resource", [True, False])
def test_an_injected_value_reaches_the_variable(session, use_resource):
    x, w, _, train = regression(use_resource, v1.train.GradientDescentOptimizer)
    session.run(w.initializer)
    commands = ["break y", "continue", "inject y:0 5", "continue"]
    _, records = debug(session, commands, lambda wrapped: wrapped.run(train, {x: [[1, 2]]}))
    succeeded(records)
    assert_allclose(session.run(w), [[1 - 0.1 * 10 * 1], [2 - 0.1 * 10 * 2]], atol=1e-6)


def test_gradient_ops_point_at_their_forward_line(session):
    x, _, _, train = regression()
    session.run(v1.global_variables_initializer())
    wrapped, runs = watched(session)
    wrapped.run(train, {x: [[1, 2]]})
    backward = next(node for node in runs[0].nodes() if node.op == "MatMul" and node.phase is Phase.BACKWARD)
    assert (backward.forward.name, backward.location().line) == ("y", marked_line(regression, "# forward"))
    assert next(node for node in runs[0].nodes() if node.op == "ResourceApplyAdam").phase is Phase.OPTIMIZER


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["step -t 4", "reverse_step", "reverse_step", "continue"], 10),
        (["break take", "continue", "inject take:0 7", "continue"], 70),
        (["break ten", "continue", "inject ten:0 3", "continue"], 3),
    ],
)
def test_a_queue_is_read_once(session, commands, expected):
    ten = tf.constant(10.0, name="ten")
    queue = tf.queue.FIFOQueue(5, tf.float32, shapes=[()])
    product = tf.multiply(queue.dequeue(name="take"), ten)
    session.run(queue.enqueue_many([[1.0, 2.0, 3.0]]))
    result, records = debug(session, commands, lambda wrapped: wrapped.run(product))
    succeeded(records)
    assert (result, session.run(queue.size())) == (expected, 2)


def test_a_queue_gets_the_injected_value_once(session):
    queue = tf.queue.FIFOQueue(5, tf.float32, shapes=[()])
    put = queue.enqueue(tf.add(1.0, 2.0, name="sum"))
    debug(session, ["break sum", "continue", "inject sum:0 9", "continue"], lambda wrapped: wrapped.run(put))
    assert (session.run(queue.size()), session.run(queue.dequeue())) == (1, 9)


def test_seeded_random_ops_and_iterators_give_the_unwrapped_stream(session):
    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9).map(lambda n: tf.cast(n, tf.float32))).get_next()
    noisy = batch + tf.random.uniform([], seed=3)
    wrapped, runs = watched(session)
    with v1.Session() as plain:
        assert [wrapped.run(noisy) for _ in range(3)] == [plain.run(noisy) for _ in range(3)]
    for run in runs:
        assert_faithful(run)


@pytest.mark.parametrize("version", [1, 2])
def test_loops_and_branches_are_seen_inside_with_their_gradients(session, version):
    with control_flow(version):
        x = v1.placeholder(tf.float32, [3], name="x")
        w = tf.Variable(2.0, name="w")

        def advance(total, item):
            inner = tf.while_loop(lambda n, _: n < 2, lambda n, v: (n + 1, tf.sin(v, name="wave")), (0, total))[1]
            return tf.cond(item > 1, lambda: inner * w + item, lambda: inner - item)

        totals = tf.scan(advance, x, 1.0)
        fetches = [totals, tf.gradients(totals, [w, x])]
    session.run(w.initializer)
    wrapped, runs = watched(session)
    np.testing.assert_equal(wrapped.run(fetches, {x: [1, 2, 3]}), session.run(fetches, {x: [1, 2, 3]}))
    assert_faithful(runs[0])
    waves = [each for each in runs[0].executions if each.node.name.endswith("/wave")]
    assert [each.iteration for each in waves] == [(outer, inner) for outer in range(3) for inner in range(2)]
    assert_allclose(waves[1].outputs[0].value(), np.sin(np.sin(1)), rtol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_a_fault_in_a_loop_names_its_iteration(version):
    def program():
        with tf.Graph().as_default(), v1.Session() as session, control_flow(version):
            x = v1.placeholder(tf.float32, [4])
            roots = tf.map_fn(lambda item: tf.sqrt(item), x)  # origin
            session.run(roots * 2, {x: [4, 1, -1, 9]})

    origin = check(program)["origin"]
    assert (origin["op"], origin["line"], origin["iteration"]) == ("Sqrt", marked_line(program), 2)


def test_a_failing_op_is_named_though_an_iterator_feeds_it():
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            index = v1.data.make_one_shot_iterator(tf.data.Dataset.range(5)).get_next()
            picked = tf.gather([1.0, 2.0], index)  # origin
            for _ in range(5):
                session.run(picked)

    finding = check(program)
    assert (finding["verdict"], finding["origin"]["line"], finding["origin"]["run"]) == (
        "error",
        marked_line(program),
        3,
    )


def test_the_end_of_the_data_is_no_fault():
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(2)).get_next() * 2
            with pytest.raises(tf.errors.OutOfRangeError):
                while True:
                    session.run(batch)

    assert check(program)["verdict"] == "healthy"


def test_why_crosses_to_the_run_that_spoiled_a_variable_or_a_feed(session):
    x = v1.placeholder(tf.float32, [2], name="x")
    w = tf.Variable([1.0, 1.0], name="w")
    spoil, use, root, double = w.assign(tf.math.log(x, name="bad")), w * 3, tf.sqrt(x, name="root"), x * 2
    session.run(w.initializer)

    def through_variable(wrapped):
        wrapped.run(spoil, {x: [1, -1]})
        wrapped.run(use)

    def through_feed(wrapped):
        wrapped.run(double, {x: wrapped.run(root, {x: [1, -1]}).tolist()})

    for call, node in ((through_variable, "bad"), (through_feed, "root")):
        origin = debug(session, ["run", "run", "why"], call)[1][-1]["data"]["origin"]
        assert (origin["node"], origin["run"], origin["index"]) == (node, 1, [1])


def test_an_effect_out_of_reach_runs_unwatched_with_a_notice(session):
    queue = tf.queue.FIFOQueue(5, tf.int32, shapes=[()])
    total = tf.while_loop(lambda sum: sum < 3, lambda sum: (sum + queue.dequeue(),), (0,))[0]
    session.run(queue.enqueue_many([[1, 2, 3]]))
    wrapped, runs = watched(session)
    assert (wrapped.run(total), session.run(queue.size())) == (3, 1)
    assert "only once" in runs[0].notices[0]


def test_watching_adds_nothing_to_the_graph_and_savers_work(session, tmp_path):
    x, w, _, train = regression()
    start, saver = v1.global_variables_initializer(), v1.train.Saver()
    session.graph.finalize()
    wrapped, runs = watched(session)
    wrapped.run(start)
    path = saver.save(wrapped, str(tmp_path / "model"), write_meta_graph=False)
    wrapped.run(train, {x: [[1, 2]]})
    saver.restore(wrapped, path)
    assert_array_equal(wrapped.run(w), [[1], [2]])
    for run in runs:
        assert_faithful(run)


@pytest.mark.parametrize("by_variable", [False, True])
def test_optimisation_can_be_turned_off(monkeypatch, by_variable):
    def kernels():
        with tf.Graph().as_default(), v1.Session() as session:
            x, metadata = v1.placeholder(tf.float32, [2, 2]), v1.RunMetadata()
            y = tf.nn.relu(tf.nn.bias_add(x @ tf.eye(2), [1.0, 2.0])) * 2
            session.run(y, {x: np.eye(2)}, v1.RunOptions(output_partition_graphs=True), metadata)
        # In this process it is too late to turn oneDNN off, on a CPU where TensorFlow uses it.
        return {node.op.removeprefix("_Mkl") for graph in metadata.partition_graphs for node in graph.node}

    assert "BiasAdd" not in collect(kernels)[0]
    monkeypatch.setenv("TF_DISABLE_MKL", str(int(by_variable)))
    assert {"MatMul", "BiasAdd", "Relu"} <= collect(kernels, optimize=by_variable)[0]


def test_tensorflows_wrapper_is_replaced_by_a_change_of_import(session, monkeypatch, tmp_path):
    x = v1.placeholder(tf.float32, [], name="x")
    y = tf.multiply(x, 100.0, name="y")
    monkeypatch.setattr("sys.stdin", io.StringIO("run -f large\nrun_info\n"))
    wrapped = tfdbg_cli.LocalCLIDebugWrapperSession(session, str(tmp_path), ui_type="batch", thread_name_filter="Main")
    seen = []
    wrapped.add_tensor_filter("large", lambda datum, tensor: seen.append(datum.watch_key) or tensor > 250)
    other = threading.Thread(target=wrapped.run, args=(y, {x: 9}), name="loader")
    other.start()
    other.join()
    assert [wrapped.run(y, {x: value}) for value in (1, 2, 3, 4)] == [100, 200, 300, 400]
    assert seen.count("y:0:DebugIdentity") >= 3
    assert wrapped.current_run.number == 3
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="session"):
        tfdbg_cli.LocalCLIDebugWrapperSession("model")


def test_a_rewrite_that_keeps_the_program_finite_survives_watching(session):
    x = v1.placeholder(tf.float32, [2])
    total = tf.reduce_sum(tf.math.log(tf.nn.softmax(x)))
    wrapped, runs = watched(session)
    assert [wrapped.run(total, {x: [0, scale]}) for scale in (1, 200, 300)][1:] == [-200, -300]
    assert "finite only in the real run" in runs[2].disagreement
