import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_models import build, countdown, floats, node
from tests.runtimes.onnx.backend_cases import all_cases, stepper_failure
from tests.runtimes.onnx.watching import session_of, trace, value, watched
from tests.support import Collector, debug
from tfdbg_cli.runtimes.onnx.files import open_model
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.source import Frame


def traced(model):
    return trace(model.session, model.feed)


def body(nodes, inputs, outputs, **fields):
    def infos(names):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

    return helper.make_graph(nodes, "body", infos(inputs), infos(outputs), **fields)


def why(model, **options):
    _, records = debug(model.session, ["run", "why"], model.run, **options)
    return records[-1]["data"]


def test_backend_cases_pass_through_the_stepper():
    def has_body(case):
        return any(each.op_type in ("If", "Loop", "Scan", "SequenceMap") for each in case.model.graph.node)

    cases = [*random.Random(0).sample(all_cases(), 120), *filter(has_body, all_cases())]
    failures = {case.name: failure for case in cases if (failure := stepper_failure(case)) is not None}
    assert len(failures) > 100
    assert not any(failures.values()), {name: failure for name, failure in failures.items() if failure}


def test_loop_body_is_named_once_and_counted_by_iteration():
    run = traced(countdown(trips=3))
    roots = run.named("sampler/body/root_out")
    assert [each.iteration for each in roots] == [(0,), (1,), (2,)]
    assert_allclose([each.value() for each in roots], np.sqrt([0.82, 0.64, 0.46]), rtol=1e-6)
    assert run.named("sampler/body/level")[1].aliases[0].tensor is run.named("sampler/body/lower_out")[0]


def test_loop_that_never_runs_hands_its_state_on():
    assert_allclose(value(traced(countdown(trips=0)), "sum"), np.tanh([0.5, 1]), rtol=1e-6)


def test_backward_scan_along_an_inner_axis_says_where_each_row_went():
    step = body(
        [node("Add", "total", ["sum", "row"]), node("Neg", "emit", ["total_out"])],
        ["sum", "row"],
        ["total_out", "emit_out"],
    )
    for info in step.output:
        info.type.tensor_type.shape.dim.add(dim_value=2)
    settings = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    scan = helper.make_node("Scan", ["zero", "x"], ["last", "rows"], name="scan", body=step, **settings)
    x = floats([[1, 2, 3], [10, 20, 30]])
    run = traced(build([scan], {"x": x}, {"zero": floats([0, 0])}))
    assert_array_equal(value(run, "rows"), -np.cumsum(x[:, ::-1], axis=1))
    assert run.named("scan/body/row")[0].aliases[0].take == (None, 2)
    assert [alias.put for alias in run.named("rows")[0].aliases] == [(None, 0), (None, 1), (None, 2)]


def test_branches_may_use_the_same_names_and_have_weights():
    def branch(factor):
        stored = [numpy_helper.from_array(floats([factor]), "k")]
        return body([node("Mul", "scale", ["x", "k"])], [], ["scale_out"], initializer=stored)

    choice = node("If", "choose", ["flag"], then_branch=branch(2), else_branch=branch(3))
    run = traced(build([choice], {"x": floats([5]), "flag": np.array(False)}))
    assert [each.node.name for each in run.executions] == ["choose/else_branch/scale", "choose"]
    assert_array_equal(value(run, "choose/then_branch/k"), [2])
    assert_array_equal(value(run, "choose_out"), [15])


def test_local_function_is_entered_with_the_attributes_of_each_call():
    leak = node("LeakyRelu", "leak", ["v"])
    leak.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    function = helper.make_function(
        "mine", "Leak", ["v"], ["leak_out"], [leak], [helper.make_opsetid("", 17)], ["slope"]
    )
    model = build([node("Neg", "b", ["x"])], {"x": floats([-8])})
    del model.proto.graph.node[:]
    calls = [
        node("Leak", "a", ["x"], domain="mine", slope=0.5),
        node("Leak", "b", ["a_out"], domain="mine", slope=0.25),
    ]
    model.proto.graph.node.extend(calls)
    model.proto.functions.append(function)
    model.proto.opset_import.add(domain="mine", version=1)
    run = traced(model)
    assert [value(run, name) for name in ("a/Leak/leak_out", "b/Leak/leak_out")] == [-4, -1]


def test_unnamed_and_unsorted_nodes_are_named_by_their_place_in_the_file():
    nodes = [helper.make_node("Neg", ["a"], ["b"]), helper.make_node("Abs", ["x"], ["a"]), node("Exp", "Neg_0", ["b"])]
    model = build([node("Exp", "Neg_0", ["x"])], {"x": floats([1])})
    del model.proto.graph.node[:]
    model.proto.graph.node.extend(nodes)
    names = {each.node.op: each.node.name for each in traced(model).executions}
    assert list(names.items()) == [("Abs", "Abs_1"), ("Neg", "Neg_0_1"), ("Exp", "Neg_0")]


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (TensorProto.BFLOAT16, ml_dtypes.bfloat16),
        (TensorProto.FLOAT8E4M3FN, ml_dtypes.float8_e4m3fn),
        (TensorProto.FLOAT16, np.float16),
        (TensorProto.INT4, ml_dtypes.int4),
        (TensorProto.BOOL, bool),
    ],
)
def test_tensors_of_every_dtype_have_their_own_values(code, dtype):
    nodes = [node("Cast", "narrow", ["x"], to=code), node("Cast", "back", ["narrow_out"], to=TensorProto.FLOAT)]
    model = build(nodes, {"x": floats([0, 1, -3])}, opset=21)
    model.proto.ir_version = 10
    narrow = value(traced(model), "narrow_out")
    assert narrow.dtype == dtype
    assert_array_equal(narrow.astype(np.float32), floats([0, 1, -3]).astype(dtype).astype(np.float32))


def test_strings_and_sequences_are_values():
    nodes = [
        node("SequenceEmpty", "none", [], dtype=TensorProto.STRING),
        node("SequenceInsert", "one", ["none_out", "words"]),
        node("ConcatFromSequence", "joined", ["one_out"], axis=0),
    ]
    run = traced(build(nodes, {"words": np.array(["a", "é"], object)}))
    assert [each.dtype for each in run.tensors] == ["sequence", "sequence", "string"]
    assert value(run, "one_out")[0].tolist() == ["a", "é"]


def test_maps_of_a_classifier_are_values():
    model = build([node("Softmax", "s", ["x"])], {"x": floats([[0, 0]])})
    model.proto.graph.node.append(node("ZipMap", "z", ["s_out"], domain="ai.onnx.ml", classlabels_int64s=[4, 7]))
    model.proto.graph.output.add(name="z_out")
    model.proto.opset_import.add(domain="ai.onnx.ml", version=1)
    assert value(traced(model), "z_out").tolist() == [{4: 0.5, 7: 0.5}]


def test_large_external_data_is_mapped_not_read(tmp_path):
    rows = (5 << 29) // 64  # 2.5 GiB, in a file with holes
    with (tmp_path / "table").open("wb") as file:
        file.seek((rows - 1) * 64)
        file.write(floats(np.arange(16)).tobytes())
    model = build([node("Gather", "g", ["w", "i"])], {"i": np.array([rows - 1])}, {"w": floats(np.zeros((1, 16)))})
    weight = model.proto.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.dims[0], weight.data_location = rows, TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="table")
    (tmp_path / "model.onnx").write_bytes(model.proto.SerializeToString())
    run = trace(session_of(tmp_path / "model.onnx"), model.feed)
    assert_array_equal(run.executions[0].outputs[0].value(), [np.arange(16)])
    assert not value(run, "w").flags.owndata


def test_axes_follow_the_opset_and_the_inputs():
    x = {"x": floats(np.ones((2, 3, 4)))}
    old = traced(build([node("Softmax", "s", ["x"])], x, opset=11)).executions[0].node
    new = traced(build([node("ReduceSum", "r", ["x", "axes"])], x, {"axes": np.array([-1])})).executions[0].node
    assert (old.kind, old.axes, new.kind, new.axes) == (OpKind.SOFTMAX, (1, 2), OpKind.REDUCE, (2,))


def test_transposed_weight_is_blamed_at_its_own_index():
    weight = floats(np.ones((3, 4)))
    weight[2, 1] = np.nan
    origin = why(build([node("Gemm", "g", ["x", "w"], transB=1)], {"x": floats(np.ones((2, 4)))}, {"w": weight}))[
        "origin"
    ]
    assert (origin["tensor"], origin["index"]) == ("w", [2, 1])


def test_source_lines_come_from_the_torch_exporter():
    model = build([node("Neg", "n", ["x"])], {"x": floats([1])})
    printed = 'File "/home/a/net.py", line 9, in forward\n    return self.inner(x)\n           ^^^^\n'
    printed += '  File "/venv/site-packages/torch/nn/linear.py", line 134, in forward\n    return F.linear(input)'
    model.proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=printed)
    only = traced(model).executions[0].node
    assert only.location() == Frame("/home/a/net.py", 9, "forward", code="return self.inner(x)")
    assert len(only.frames()) == 2


def latent_overflow(then):
    """sqrt(x * x) in float16, which only survives because the CPU provider widens it."""
    nodes = [node("Mul", "square", ["x", "x"]), node("Sqrt", "root", ["square_out"]), *then]
    return build(nodes, {"x": np.float16([300, 2])}, {"limit": np.float16(100)})


def test_widened_float16_is_no_fault_but_gets_a_warning():
    model = latent_overflow([])
    run = traced(model)
    assert_array_equal(value(run, "square_out"), [np.inf, 4])
    assert_array_equal(value(run, "root_out"), [300, 2])
    assert "square_out overflows float16" in why(model, strict=True)["notes"][0]
    assert why(model, strict=True)["verdict"] == "healthy"


def test_real_fault_is_blamed_and_not_a_latent_overflow_before_it():
    model = latent_overflow([node("Sub", "room", ["limit", "root_out"]), node("Log", "log", ["room_out"])])
    assert why(model)["origin"]["node"] == "log"


def test_injected_float16_replaces_the_float32_behind_it():
    model = latent_overflow([])
    result, _ = debug(model.session, ["break square", "continue", "inject square_out 9", "continue"], model.run)
    assert_array_equal(result[0], [3, 3])


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_replay_draws_what_the_session_drew_even_after_unwatched_calls(seed):
    nodes = [node("Neg", "before", ["x"]), node("RandomNormalLike", "noise", ["before_out"], **seed)]
    model = build([*nodes, node("Add", "noisy", ["x", "noise_out"])], {"x": floats(np.zeros(5))})
    wrapped, runs = watched(model.session)
    for level in (Level.VALUES, Level.UNWATCHED, Level.UNWATCHED, Level.VALUES):
        wrapped._attachment.observer.plan = Plan(level)
        result = model.run(wrapped)[0]
    assert_array_equal(value(runs[-1], "noise_out"), result)


def test_failing_node_is_reported_under_its_own_name(tmp_path):
    nodes = [node("Reshape", "fits", ["x", "good"]), node("Reshape", "breaks", ["fits_out", "bad"])]
    model = build(nodes, {"x": floats(np.ones(6))}, {"good": np.array([2, -1]), "bad": np.array([4, -1])})
    path, _, feed = model.save(tmp_path)
    collector = Collector()
    with pytest.raises(Exception, match="breaks"):
        open_model(path, [str(feed)], []).call(collector)
    assert "Name:'breaks'" in collector.runs[0].executions[-1].error


def test_large_output_whose_shape_depends_on_values_is_right_each_time():
    model = build([node("NonZero", "where", ["x"])], {"x": floats([0])})
    wrapped, runs = watched(model.session)
    for count in (100_000, 100_000, 90_000):
        wrapped.run(None, {"x": floats(np.arange(100_000) < count)})
        assert runs[-1].disagreement is None
        assert_array_equal(runs[-1].replay({}).results[0].value(), [np.arange(count)])


def test_edit_flows_through_a_dropout_that_is_off():
    off = node("Constant", "off", [], value=numpy_helper.from_array(np.array(False)))
    nodes = [off, node("Neg", "first", ["x"]), node("Dropout", "drop", ["first_out", "ratio", "off_out"])]
    model = build([*nodes, node("Abs", "last", ["drop_out"])], {"x": floats([1])}, {"ratio": floats(0.5)})
    commands = ["break drop", "continue", "reverse_step", "inject first_out 7", "delete", "continue"]
    assert_array_equal(debug(model.session, commands, model.run)[0][0], [7])
