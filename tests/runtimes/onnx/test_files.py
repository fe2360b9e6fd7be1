import io
import json
import random
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_models import build, countdown, floats, node
from tests.support import Collector
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.onnx import demo, files
from tfdbg_cli.runtimes.onnx.files import open_model
from tfdbg_cli.runtimes.onnx.model.wire import parse_without_weights
from tfdbg_cli.trace.tensor_files import load_tensor_file

X = floats([[1, 2.5], [3, 4]])
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def projection():
    return build([node("MatMul", "m", ["x", "w"])], {"x": X}, {"w": floats(np.ones((2, 512)))})


def with_inputs(folder, nodes, inputs, weights=None):
    """A model file whose inputs are declared as {name: (type, shape)}."""
    model = build([node("Neg", "n", ["x"])], {"x": X}, weights).proto
    for field in ("node", "input", "output"):
        model.graph.ClearField(field)
    model.graph.node.extend(nodes)
    model.graph.input.extend(helper.make_tensor_value_info(name, *declared) for name, declared in inputs.items())
    model.graph.output.add(name=nodes[-1].output[0])
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def npy(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()


def npz(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return stream.getvalue()


@pytest.fixture
def path(tmp_path):
    return with_inputs(tmp_path, [node("Neg", "n", ["x"])], {"x": (TensorProto.FLOAT, ["batch", 2])})


def feed_file(path, name, content):
    (path.parent / name).write_bytes(content)
    return str(path.parent / name)


GOOD_FEEDS = {
    "a.npy": npy(X),
    "fortran.npy": npy(np.asfortranarray(X).astype(">f4")),
    "a.npz": npz(x=npy(X)),
    "unnamed.npz": npz(arr_0=npy(X)),
    "a.safetensors": safetensors.numpy.save({"x": X}),
    "bfloat16.safetensors": safetensors.numpy.save({"x": X.astype(ml_dtypes.bfloat16)}),
    "a.pb": numpy_helper.from_array(X).SerializeToString(),
    "named.json": b'{"x": [[1, 2.5], [3, 4]]}',
    "notepad.JSON": b"\xef\xbb\xbf[\r\n[1, 2.5],\r\n[3, 4e0]]\r\n",
    "powershell.json": "[[1, 2.5], [3, 4]]".encode("utf-16"),
}


@pytest.mark.parametrize("name", GOOD_FEEDS)
@pytest.mark.parametrize("prefix", ["", "x="])
def test_feed_is_read_from_every_format(path, name, prefix):
    fed = open_model(path, [prefix + feed_file(path, name, GOOD_FEEDS[name])], []).feed["x"]
    assert fed.dtype == np.float32
    assert_array_equal(fed, X)


def test_float64_file_is_cast_with_a_notice(path):
    opened = open_model(path, [feed_file(path, "a.npy", npy(X.astype(float)))], [])
    assert "float64 to float32" in opened.notices[0]


def test_json_takes_back_the_non_finite_numbers_that_tfdbg_writes(path):
    content = json.dumps([[1, "nan"], ["-inf", float("inf")]]).encode()
    assert_array_equal(
        open_model(path, [feed_file(path, "a.json", content)], []).feed["x"], [[1, np.nan], [-np.inf, np.inf]]
    )


BAD_FEEDS = {
    "empty.npy": (b"", "is empty"),
    "pointer.npz": (LFS_POINTER, "Git LFS pointer"),
    "cut.npy": (npy(X)[:-3], "cannot be read as .npy"),
    "cut.npz": (npz(x=npy(X))[:-30], "cannot be read as .npz"),
    "cut.safetensors": (safetensors.numpy.save({"x": X})[:-3], "cannot be read as .safetensors"),
    "cut.pb": (numpy_helper.from_array(X).SerializeToString()[:-3], "not an ONNX TensorProto"),
    "text.npy": (b"1,2\n3,4\n", "numpy.save did not write it"),
    "pickle.npy": (npy(np.array([{}]), allow_pickle=True), "pickled"),
    "huge.npy": (npy(X).replace(b"(2, 2), }" + b" " * 12, b"(2000000000000, 2), }"), "past the limit"),
    "a.csv": (b"1,2\n", "Use one of: .npy"),
    "name.npz": (npz(xs=npy(X)), 'no input "xs".*Its inputs are: x'),
    "shape.npy": (npy(X[0]), r"has shape \[2\], but the model takes float32\[batch,2\].*batch axis"),
    "words.npy": (npy(np.array([["a", "b"]])), "is string, but the model takes float32"),
    "range.npy": (npy(np.array([[1e300, 0]])), "cannot hold 1e.300"),
    "comma.json": (b'{"x": [[1, 2],]}', "line 1, column"),
    "ragged.json": (b"[[1, 2], [3]]", "differ in length"),
    "null.json": (b"[[1, null]]", "holds null"),
    "twice.json": (b'{"x": [[1, 2]], "x": [[3, 4]]}', "given twice"),
    "deep.json": (b"[" * 100_000 + b"]" * 100_000, "nested too deeply"),
    "nothing.json": (b"{}", "holds no tensors"),
}


@pytest.mark.parametrize("name", BAD_FEEDS)
def test_bad_feed_gets_one_message_naming_the_cause(path, name):
    content, cause = BAD_FEEDS[name]
    with pytest.raises(BadInput, match=cause):
        open_model(path, [feed_file(path, name, content)], [])


def test_fraction_is_not_cut_to_fit_an_integer_input(tmp_path):
    path = with_inputs(tmp_path, [node("Neg", "n", ["i"])], {"i": (TensorProto.INT64, [2])})
    with pytest.raises(BadInput, match=r"cannot hold 2\.5"):
        open_model(path, [feed_file(path, "a.json", b"[1, 2.5]")], [])


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("x", "not a shape"),
        ("x=2by2", "not a shape"),
        ("y=1x2", 'no input "y"'),
        ("x=1x3", "does not fit"),
        ("x=9999999999x2", "past the limit"),
    ],
)
def test_bad_shape_gets_one_message(path, shape, cause):
    with pytest.raises(BadInput, match=cause):
        open_model(path, [], [shape])


def test_shape_of_one_input_settles_the_dimensions_that_others_share(tmp_path):
    declared = (TensorProto.FLOAT, ["batch", "length"])
    path = with_inputs(tmp_path, [node("Div", "d", ["a", "b"])], {"a": declared, "b": declared})
    first, second = (open_model(path, [], ["a=3x5"]).feed for _ in range(2))
    assert first["b"].shape == (3, 5)
    assert_array_equal(first["b"], second["b"])


def test_made_up_mask_covers_the_cache_and_ids_fit_their_table(tmp_path):
    nodes = [
        node("Gather", "embed", ["table", "input_ids"]),
        node("Unsqueeze", "key", ["embed_out", "one"]),
        node("Concat", "keys", ["past_key_values.0.key", "key_out"], axis=2),
        node("Cast", "mask", ["attention_mask"], to=TensorProto.FLOAT),
        node("MatMul", "mix", ["mask_out", "keys_out"]),
    ]
    inputs = {
        "input_ids": (TensorProto.INT64, ["batch_size", "sequence_length"]),
        "past_key_values.0.key": (TensorProto.FLOAT, ["batch_size", 1, "past_sequence_length", 4]),
        "attention_mask": (TensorProto.INT64, ["batch_size", "past_sequence_length + 1"]),
    }
    path = with_inputs(tmp_path, nodes, inputs, {"table": floats(np.ones((3, 4))), "one": np.array([1])})
    opened = open_model(path, [], ["input_ids=1x7"])
    length = opened.feed["past_key_values.0.key"].shape[2] + 7
    assert_array_equal(opened.feed["attention_mask"], np.ones((1, length)))
    assert np.isfinite(opened.call(Collector())[0]).all()


def test_free_sizes_are_tried_until_the_model_accepts_them(tmp_path):
    nodes, weights = [node("MatMul", "m", ["x", "w"])], {"w": floats(np.ones((512, 1)))}
    path = with_inputs(tmp_path, nodes, {"x": (TensorProto.FLOAT, [None, None])}, weights)
    assert open_model(path, [], []).feed["x"].shape == (1, 512)


def unknown_op():
    model = projection().proto
    model.graph.node[0].op_type = "Frobnicate"
    return model.SerializeToString()


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (projection().proto.SerializeToString()[:2000], "cut short"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (npz(x=npy(X)), "not an ONNX model"),
        (numpy_helper.from_array(X).SerializeToString(), "not an ONNX model"),
        (unknown_op(), "cannot load.*Frobnicate"),
    ],
    ids=["empty", "pointer", "cut", "html", "zip", "tensor", "op"],
)
def test_bad_model_gets_one_message_naming_the_cause(tmp_path, content, cause, reference):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        open_model(tmp_path / "model.onnx", [], [], reference=reference)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("gone", "does not exist"),
        ("short", "too short"),
        ("../data", "outside"),
        ("{}/data", "outside"),
        ("link", "outside"),
    ],
)
def test_external_data_must_be_whole_and_inside_the_folder(tmp_path, location, cause):
    folder = tmp_path / "model"
    folder.mkdir()
    model = projection().proto
    weight = model.graph.initializer[0]
    (tmp_path / "data").write_bytes(weight.raw_data)
    (folder / "short").write_bytes(LFS_POINTER)
    (folder / "link").symlink_to(tmp_path / "data")
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location.format(tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(BadInput, match=cause):
        open_model(folder / "model.onnx", [], [])


@pytest.mark.parametrize(("levels", "calls", "cause"), [(40, 1, "32 deep"), (12, 8, "2,000,000 nodes")])
def test_functions_that_expand_past_the_limits_are_refused(tmp_path, levels, calls, cause):
    model = projection().proto
    model.opset_import.add(domain="mine", version=1)
    for level in range(levels):
        nodes = [helper.make_node(f"F{level + 1}", [f"v{n}"], [f"v{n + 1}"], domain="mine") for n in range(calls)]
        model.functions.append(
            helper.make_function("mine", f"F{level}", ["v0"], [f"v{calls}"], nodes, model.opset_import)
        )
    model.graph.node.append(node("F0", "call", ["x"], domain="mine"))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(BadInput, match=cause):
        open_model(tmp_path / "model.onnx", [], [])


def mutants(content, count):
    choose = random.Random(0)
    for _ in range(count):
        mutant = bytearray(content)
        for _ in range(choose.randint(1, 3)):
            mutant[choose.randrange(min(len(mutant), 600))] = choose.randrange(256)
        yield bytes(mutant[: choose.choice([None, None, choose.randrange(len(mutant))])])


def test_our_reader_agrees_with_protobuf_on_damaged_models():
    from google.protobuf.message import DecodeError

    agreed = 0
    for mutant in mutants(projection().proto.SerializeToString(), 1500):
        try:
            ours, spans = parse_without_weights(memoryview(mutant))
        except DecodeError:
            continue
        for tensor in ours.graph.initializer:
            if tensor.name in spans:
                tensor.raw_data = mutant[spans[tensor.name][0] : sum(spans[tensor.name])]
        assert ours == onnx.ModelProto.FromString(mutant)
        agreed += 1
    assert agreed > 500


def test_damaged_model_opens_or_is_refused(tmp_path):
    refused = 0
    for mutant in mutants(countdown().proto.SerializeToString(), 300):
        (tmp_path / "model.onnx").write_bytes(mutant)
        try:
            assert open_model(tmp_path / "model.onnx", [], []).model.backend.replay.program.nodes
        except BadInput:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "named.json"])
def test_damaged_tensor_file_is_read_or_refused(tmp_path, name):
    refused = 0
    for mutant in mutants(GOOD_FEEDS[name], 300):
        (tmp_path / name).write_bytes(mutant)
        try:
            load_tensor_file(tmp_path / name)
        except BadInput:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("has_onnxruntime", [True, False])
def test_demo_overflows_on_either_runtime(monkeypatch, has_onnxruntime):
    monkeypatch.setattr(files, "find_spec", lambda name: has_onnxruntime or None)
    collector = Collector()
    (logits,) = demo.open_demo().call(collector)
    run = collector.runs[0]
    assert np.isnan(logits).any()
    assert (run.runtime.name == "onnxruntime") == has_onnxruntime
    assert [each.name for each in run.tensors if each.is_nonfinite()][:2] == ["attention/add_mask_out", "ffn/down_out"]


def test_reference_evaluator_runs_quantised_models_of_older_opsets(tmp_path):
    nodes = [node("DequantizeLinear", "d", ["q", "scale"])]
    path, _, feed = build(nodes, {"q": np.int8([2, -4])}, {"scale": floats(0.5)}, opset=13).save(tmp_path)
    assert_array_equal(open_model(path, [str(feed)], [], reference=True).call(Collector())[0], [1, -2])
