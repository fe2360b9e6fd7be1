import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.recording.support import commands_on, finding_in
from tfdbg_cli.core.errors import TfdbgError
from tfdbg_cli.recording.debug_ops import parse_debug_op
from tfdbg_cli.recording.format.folder import open_folder
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.tfdbg_v1.events import read_dumped_value


@pytest.fixture
def tf():
    v1 = pytest.importorskip("tensorflow").compat.v1
    with v1.Graph().as_default():
        yield v1


def session_of(tf):
    """Without the optimiser, which would rename and fuse the nodes."""
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


def dump(tf, session, folder, fetches, feed=None, **watch):
    from tensorflow.python.debug.lib.debug_utils import watch_graph

    options = tf.RunOptions()
    watch_graph(options, session.graph, debug_urls=[f"file://{folder}"], **watch)
    return session.run(fetches, feed, options=options)


def log_loss(tf):
    x = tf.placeholder(tf.float32, [3], name="x")
    weight = tf.get_variable("layer/w", initializer=[1.0, 2.0, 3.0])
    with tf.name_scope("head"):
        loss = tf.reduce_sum(tf.log(tf.multiply(x, weight, name="scaled"), name="log"), name="loss")
    session = session_of(tf)
    session.run(weight.initializer)
    return session, x, loss


def test_dumping_wrappers_runs_open_at_the_faulty_one(tf, tmp_path):
    from tensorflow.python.debug.wrappers.dumping_wrapper import DumpingDebugWrapperSession

    session, x, loss = log_loss(tf)
    wrapped = DumpingDebugWrapperSession(session, str(tmp_path))
    for feed in ([1, 1, 1], [1, -1, 1], [2, 2, 2]):
        wrapped.run(loss, {x: feed})
    origin = finding_in(tmp_path)["origin"]
    assert (origin["node"], origin["run"], origin["index"]) == ("head/log", 2, [1])
    runs = open_recording(str(tmp_path)).runs
    assert_array_equal(runs[2].named("head/scaled:0")[0].value(), [2, 4, 6])
    assert_array_equal(runs[2].feeds["x:0"].value(), [2, 2, 2])
    assert not runs[2].notices
    commands = ["lt", "pt head/log:0", "ni head/log -a", "li head/loss -r", "ri", "runs", "history head/scaled:0"]
    records = commands_on(tmp_path, *commands, f"save {tmp_path / 'ours'}")
    assert all(record["ok"] for record in records), records
    assert finding_in(tmp_path / "ours")["origin"] == origin


def test_runs_that_share_a_folder_are_told_apart(tf, tmp_path):
    session, x, loss = log_loss(tf)
    results = [dump(tf, session, tmp_path, loss, {x: [level] * 3}) for level in (1, 2)]
    assert [run.results[0].value() for run in open_recording(str(tmp_path)).runs] == results


def test_bad_gradient_in_a_training_step_is_found(tf, tmp_path):
    weight = tf.get_variable("w", initializer=[0.0, 1.0])
    step = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(tf.sqrt(weight, name="root")))
    session = session_of(tf)
    session.run(weight.initializer)
    dump(tf, session, tmp_path, step)
    origin = finding_in(tmp_path)["origin"]
    assert (origin["op"], origin["phase"]) == ("SqrtGrad", "backward")


def test_fault_in_a_loop_names_its_iteration(tf, tmp_path):
    def body(count, level, total):
        return count + 1, level - 0.4, total + tf.sqrt(level, name="root")

    tf.disable_control_flow_v2()
    try:
        total = tf.while_loop(lambda count, *_: count < 6, body, [0, 1.0, 0.0])[2]
    finally:
        tf.enable_control_flow_v2()
    dump(tf, session_of(tf), tmp_path, total)
    origin = finding_in(tmp_path)["origin"]
    assert (origin["node"], np.ravel(origin["iteration"])[0]) == ("while/root", 3)


def test_every_dtype_reads_as_tensorflow_gave_it(tf, tmp_path):
    dtypes = ["float16", "bfloat16", "float64", "int8", "uint16", "int64", "uint64", "bool", "complex64"]
    fetches = [tf.cast(tf.constant([[0.0, 1, 2]]), dtype, name=dtype) for dtype in dtypes]
    fetches += [tf.identity([b"a", b"\xff\x00"], name="words"), tf.identity(tf.zeros([0, 2]), name="nothing")]
    expected = dump(tf, session_of(tf), tmp_path, fetches)
    run = open_recording(str(tmp_path)).first_shown
    for fetch, value in zip(fetches, expected, strict=True):
        assert_array_equal(run.named(fetch.name)[0].value(), value, strict=True)


@pytest.mark.parametrize(
    "op", ["DebugNumericSummary", "DebugNumericSummary(upper_bound=2.5;lower_bound=-1)", "DebugNanCount"]
)
def test_our_debug_ops_give_what_tensorflows_do(tf, tmp_path, op):
    value = np.float32([[np.nan, -np.inf, -2, -0.5], [0, 1, 3, np.inf]])
    x = tf.placeholder(tf.float32, name="x")
    dump(tf, session_of(tf), tmp_path, tf.add(x, 0.0, name="y"), {x: value}, debug_ops=[op])
    (path,) = tmp_path.glob("*/y_0_*")
    assert_allclose(
        parse_debug_op(op).apply(value), read_dumped_value(open_folder(path.parent), path.name), strict=True
    )
    assert open_recording(str(tmp_path)).first_shown.results[0].is_nonfinite()


def test_damaged_dump_never_gives_a_traceback(tf, tmp_path):
    session, x, loss = log_loss(tf)
    dump(tf, session, tmp_path, loss, {x: [1, -1, 1]})
    rng, files, opened = random.Random(0), sorted(path for path in tmp_path.rglob("*") if path.is_file()), 0
    for _ in range(200):
        path = rng.choice(files)
        whole = path.read_bytes()
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.choice([b"", rng.randbytes(1) + whole[at + 1 :]]))
        try:
            opened += finding_in(tmp_path)["verdict"] == "nonfinite"
        except TfdbgError as error:
            assert str(tmp_path) in str(error)
        path.write_bytes(whole)
    assert opened > 50
