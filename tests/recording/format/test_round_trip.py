import dataclasses
import mmap
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.onnx_models import countdown
from tests.recording.support import commands_on, record
from tfdbg_cli.core.errors import TfdbgError, ValueMissing
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.layout import seal
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.saving import save_runs
from tfdbg_cli.trace.model import Alias, Execution, Mark, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Graph, Run, Runtime
from tfdbg_cli.trace.source import Frame, ResolvedStack
from tfdbg_cli.trace.values import as_value

SEEDED = settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow])
DTYPES = [*"?bBhHiIqQefdFD", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4]
words = st.text(max_size=6)
counts = st.lists(st.integers(0, 9), max_size=2).map(tuple)
indices = st.lists(st.none() | st.integers(-3, 3), max_size=2).map(tuple)


@st.composite
def arrays(draw):
    dtype, shape = np.dtype(draw(st.sampled_from(DTYPES))), draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (bits & 1 if dtype.kind == "b" else bits).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


strings = st.one_of(st.lists(kind, min_size=1, max_size=4) for kind in (st.text(), st.binary()))
values = st.one_of(
    arrays(),
    strings.map(lambda items: np.array([items], object)),
    st.lists(arrays().filter(lambda array: array.dtype == np.float32), max_size=3).map(as_value),
    st.lists(st.dictionaries(st.integers(0, 9), st.floats(0, 1)), max_size=2).map(as_value),
    st.just(np.asarray(None)),
)
frames = st.builds(Frame, words, st.integers(0, 99), words, st.none() | st.integers(1, 9), words)


@st.composite
def runs(draw):
    def tensor():
        made = Tensor.of(draw(words), draw(values), draw(st.sampled_from(Role)))
        made.iteration, made.version, made.listed = draw(counts), draw(st.integers(0, 3)), draw(st.booleans())
        made.marks = draw(st.sampled_from(Mark))
        made.statistics()
        return made

    feed, weight = tensor(), tensor()
    graph = Graph([], {"w": weight})
    run = Run(Runtime("toy", Capability.NONE), {"a": [draw(words), None]}, {"x": feed}, lambda: graph, number=7)
    run.label, run.error, run.disagreement = (draw(st.none() | words) for _ in range(3))
    run.is_callable_runner, run.watched, run.finished, run.strict = (draw(st.booleans()) for _ in range(4))
    run.notices = draw(st.lists(words, max_size=2))
    run.profile = draw(st.none() | st.just(Profile(9.5, [Timing("k", "Op", ("a", "b"), 1.0, 2.0, 3)], "toy", True)))
    known = [feed, weight]
    for _ in range(draw(st.integers(1, 3))):
        node = Node(draw(words), draw(words), draw(st.sampled_from(OpKind)), (draw(words),), (draw(words),))
        node.attributes, node.axes = {draw(words): [1, 2.5, draw(words)]}, draw(st.none() | counts)
        node.phase, node.transposed = draw(st.sampled_from(Phase)), (draw(st.booleans()), draw(st.booleans()))
        node.stack = draw(st.none() | st.lists(frames, max_size=2).map(tuple).map(ResolvedStack))
        node.forward = draw(st.sampled_from([None, *graph.nodes]))
        node.scope_entries = draw(st.none() | st.just(lambda: [("scope", Frame("f", 1, code="x"))]))
        output = tensor()
        output.aliases = draw(
            st.lists(st.builds(Alias, st.sampled_from(known), indices, indices, st.booleans()), max_size=2)
        )
        output.gradient_of = draw(st.sampled_from([None, *known]))
        inputs = draw(st.lists(st.sampled_from(known), max_size=2))
        run.add(
            Execution(
                node,
                inputs,
                [output],
                draw(counts),
                error=draw(st.none() | words),
                flops=draw(st.none() | st.integers(0, 10**12)),
            )
        )
        graph.nodes.append(node)
        known.append(output)
    run.results = known[-1:]
    return run


def assert_same(found, expected, seen):
    """Field by field, so that a field added to the trace and not to the format fails here."""
    live_only = {
        "cached_value",
        "load",
        "write",
        "rerun",
        "load_graph",
        "store",
        "sources",
        "runtime",
        "_by_name",
        "_indexed",
    }
    if isinstance(expected, np.ndarray) and expected.dtype != object:
        assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape)
        assert found.astype(expected.dtype).tobytes() == expected.tobytes()
    elif isinstance(expected, np.ndarray):
        assert found.shape == expected.shape
        assert_same(list(found.flat), list(expected.flat), seen)
    elif dataclasses.is_dataclass(expected):
        if id(expected) not in seen:
            seen[id(expected)] = expected
            for name in {field.name for field in dataclasses.fields(expected)} - live_only:
                assert_same(getattr(found, name), getattr(expected, name), seen)
            if isinstance(expected, Tensor):
                assert_same(found.value(), expected.value(), seen)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, seen)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()), seen)
    elif callable(expected):
        assert_same(found(), expected(), seen)
    else:
        assert found == expected or (found != found and expected != expected)


def saved(folder, run):
    save_runs(str(folder), [run], run, lambda run: False, values=True, source=True)
    return open_recording(str(folder)).first_shown


def run_of(*values):
    run = Run(Runtime("toy", Capability.NONE), finished=True, number=1)
    run.add(Execution(Node("n", "Op"), [], [Tensor.of(f"t{n}", value) for n, value in enumerate(values)]))
    return run


@SEEDED
@given(runs())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_run_comes_back_as_it_was(tmp_path_factory, run):
    found = saved(tmp_path_factory.mktemp("run"), run)
    assert_same([found, found.graph], [run, run.graph], {})


def test_values_are_plain_npz_and_large_ones_are_mapped(tmp_path):
    large, small = np.arange(2_000_000, dtype=np.float32), np.ones((2, 3), ml_dtypes.bfloat16)
    found = saved(tmp_path, run_of(small, large)).tensors[1].value()
    assert found.ctypes.data % 64 == 0
    assert isinstance(found.base.base.obj, mmap.mmap)
    (path,) = tmp_path.glob("*.npz")
    assert zipfile.ZipFile(path).testzip() is None
    with np.load(path, allow_pickle=False) as archive:
        assert np.array_equal(archive["t2"], large)
        assert np.array_equal(archive["t1"].view(ml_dtypes.bfloat16), small)


def test_objects_that_only_pickle_could_keep_are_left_out(tmp_path):
    first, second = saved(tmp_path, run_of(np.array([[print]], object), np.ones(2))).tensors
    assert first.value_or_none() is None
    assert second.value().sum() == 2


def test_damaged_bytes_give_a_message_or_the_right_value(tmp_path):
    record(tmp_path, countdown())
    truth = [tensor.value().tobytes() for tensor in open_recording(str(tmp_path)).first_shown.tensors]
    rng, refused = random.Random(0), 0
    for _ in range(150):
        path = rng.choice(sorted(tmp_path.iterdir()))
        whole = path.read_bytes()
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.choice([b"", bytes([whole[at] ^ 0x40]) + whole[at + 1 :]]))
        try:
            shown = open_recording(str(tmp_path)).first_shown
            assert [tensor.value().tobytes() for tensor in shown.tensors] == truth
            refused += bool(shown.unseen)  # without its ending, a recording opens and says so
        except TfdbgError:
            refused += 1
        path.write_bytes(whole)
    assert refused > 75


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(inner)


def test_well_sealed_nonsense_never_gives_a_traceback(tmp_path):
    record(tmp_path, countdown())
    (path,) = tmp_path.glob("run-*")
    envelope, rng, opened = pb.Envelope.FromString(path.read_bytes()), random.Random(1), 0
    for _ in range(120):
        body = pb.RunBody.FromString(envelope.body)
        for message in rng.sample([each for each in messages_in(body) if each.ListFields()], 8):
            field, value = rng.choice(message.ListFields())
            choices = {str: ["", "../recording.pb", "object", "{"], int: [0, 1, 7, 2**31], float: [np.nan, -1.0]}
            if type(value) in choices:
                setattr(message, field.name, rng.choice(choices[type(value)]))
            else:
                message.ClearField(field.name)
        path.write_bytes(seal(pb.RunHead.FromString(envelope.head), body))
        try:
            records = commands_on(tmp_path, "why", "lt", "pt x", "history x")
        except TfdbgError:
            continue
        opened += 1
        assert not [record["text"] for record in records if "Traceback" in record["text"]]
    assert opened > 10


def test_recording_cannot_name_a_file_outside_its_folder(tmp_path):
    saved(tmp_path / "r", run_of(np.ones(2)))
    (path,), (values,) = (tmp_path / "r").glob("run-*"), (tmp_path / "r").glob("*.npz")
    values.rename(tmp_path / values.name)
    envelope = pb.Envelope.FromString(path.read_bytes())
    body = pb.RunBody.FromString(envelope.body)
    body.values[0].file = f"../{values.name}"
    path.write_bytes(seal(pb.RunHead.FromString(envelope.head), body))
    with pytest.raises(ValueMissing, match="damaged"):
        open_recording(str(tmp_path / "r")).first_shown.tensors[0].value()


def test_big_endian_value_keeps_its_numbers_and_its_sample(tmp_path):
    (tensor,) = saved(tmp_path, run_of(np.array([1, 2], ">f4"))).tensors
    assert tensor.value().tolist() == tensor.stats.sample.tolist() == [1, 2]
