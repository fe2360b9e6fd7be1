"""Two ONNX models, with the answer planted by the test."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from tests.analysis.diff import changes, detector
from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import run_tfdbg
from tfdbg_cli import TfdbgError, diff

RNG = np.random.default_rng(0)
X = floats(RNG.normal(size=(16, 8)))
WEIGHTS = {name: floats(RNG.normal(size=(8, 8)) / 3) for name in ("w1", "w2", "w3")}


def chain(*steps, weights=None, feed=None):
    """Each step is (op, name, further inputs, attributes), and reads the step before."""
    nodes, last = [], "x"
    for op, name, *rest in steps:
        attributes = rest.pop() if rest and isinstance(rest[-1], dict) else {}
        nodes.append(node(op, name, [last, *rest], **attributes))
        last = f"{name}_out"
    model = build(nodes, feed or {"x": X}, {**WEIGHTS, **(weights or {})})
    return model.proto


FIRST, SECOND, THIRD = ("MatMul", "first", "w1"), ("MatMul", "second", "w2"), ("MatMul", "third", "w3")
RELU, TANH = ("Relu", "relu"), ("Tanh", "tanh")
PLAIN = chain(FIRST, RELU, SECOND, TANH, THIRD)


def blamed(a, b, feed=None, **tolerances):
    """The origin, which must not depend on which side comes first."""
    found, mirrored = (diff(*sides, feed or {"x": X}, **tolerances) for sides in ((a, b), (b, a)))
    assert found.verdict == mirrored.verdict == "diverge"
    assert found.origin["node"] == mirrored.origin["node"]
    return found.origin


def test_a_model_is_the_same_as_itself():
    found = diff(PLAIN, PLAIN, {"x": X})
    assert (found.verdict, found.origin, found.json["chain"]) == ("same", None, [])


def test_a_changed_op_is_named_with_both_ops():
    origin = blamed(PLAIN, chain(FIRST, RELU, SECOND, ("Softsign", "tanh"), THIRD))
    assert origin["node"] == "tanh"
    assert origin["cause"] == "B has Softsign where A has Tanh."


def test_a_node_that_one_side_lacks_is_named():
    assert blamed(PLAIN, chain(FIRST, SECOND, TANH, THIRD))["node"] == "relu"


def test_a_changed_weight_is_named_with_its_reader_and_element():
    weight = WEIGHTS["w2"].copy()
    weight[5, 2] += 1
    origin = blamed(PLAIN, chain(FIRST, RELU, SECOND, TANH, THIRD, weights={"w2": weight}))
    assert (origin["node"], origin["tensor"], origin["index"]) == ("second", "w2", [5, 2])


def test_a_changed_attribute_is_named():
    a, b = (chain(FIRST, ("Softmax", "softmax", {"axis": axis}), SECOND) for axis in (0, 1))
    assert blamed(a, b)["cause"] == "Its axis is 1 in B, and 0 in A."


def test_a_node_that_reads_the_wrong_tensor_is_named():
    a, b = (chain(FIRST, RELU, SECOND, ("Add", "residual", skip), TANH) for skip in ("x", "first_out"))
    origin = blamed(a, b)
    assert (origin["node"], origin["cause"]) == ("residual", "It reads first_out in B, where A reads x.")


def test_the_wrong_reshape_is_named_and_not_the_op_that_it_misleads():
    def heads(shape):
        steps = FIRST, ("Reshape", "split", "shape"), ("Softmax", "softmax"), ("Reshape", "join", "flat"), SECOND
        return chain(*steps, weights={"shape": np.array(shape), "flat": np.array([16, 8])})

    assert blamed(heads([16, 2, 4]), heads([16, 4, 2]))["node"] == "split"


def test_the_wrong_transpose_is_named_and_not_the_reshape_after_it():
    def heads(order):
        steps = ("Reshape", "split", "shape"), ("Transpose", "turn", {"perm": order}), ("Reshape", "join", "flat")
        return chain(FIRST, *steps, SECOND, weights={"shape": np.array([16, 2, 4]), "flat": np.array([16, 8])})

    assert blamed(heads([1, 0, 2]), heads([0, 2, 1]))["node"] == "turn"


def test_a_square_result_that_is_transposed_diverges():
    feed = {"x": X[:8]}
    assert blamed(chain(FIRST, TANH), chain(FIRST, TANH, ("Transpose", "turn")), feed)["node"] == "turn"


def test_what_the_optimiser_changed_is_found_in_the_graph_that_it_made():
    gelu = ("Div", "scale", "root"), ("Erf", "erf"), ("Add", "lift", "one"), ("Mul", "gate", "bias_out")
    steps = FIRST, ("Add", "bias", "b"), *gelu, ("Mul", "halve", "half"), SECOND, TANH
    weights = {"b": X[0], "root": floats(2**0.5), "one": floats(1), "half": floats(0.5)}
    proto = chain(*steps, weights=weights)
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8
    model = proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    found = diff(model, onnxruntime.InferenceSession(model, options), X)
    assert found.origin["op"] == "FastGelu"


def test_results_of_other_shapes_lead_to_where_the_shapes_part():
    a, b = (chain(FIRST, ("ReduceMean", "pool", {"axes": [axis]}), TANH) for axis in (0, 1))
    assert blamed(a, b)["node"] == "pool"


def test_the_larger_effect_outranks_the_earlier_change():
    both = chain(FIRST, ("LeakyRelu", "relu", {"alpha": 0.05}), SECOND, ("Sigmoid", "tanh"), THIRD)
    assert [each["node"] for each in diff(PLAIN, both, {"x": X}).json["ranked"]] == ["tanh", "relu"]


def test_a_difference_that_heals_is_not_blamed():
    def masked(level, last):
        mask = {"mask": floats([0] * 6 + [level] * 2), "shift": floats(level == -1e4)}
        steps = FIRST, ("Add", "shifted", "shift"), ("Add", "masked", "mask"), ("Softmax", "softmax"), SECOND, last
        return chain(*steps, weights=mask)

    assert diff(masked(-np.inf, TANH), masked(-1e4, TANH), {"x": X}).verdict == "same"
    assert blamed(masked(-np.inf, TANH), masked(-1e4, ("Sigmoid", "tanh")))["node"] == "tanh"


def test_a_nan_on_one_side_is_traced_to_its_birth():
    a, b = (chain(FIRST, (op, "magnitude"), SECOND, TANH) for op in ("Abs", "Sqrt"))
    assert blamed(a, b)["node"] == "magnitude"


def test_a_change_in_a_loop_is_named_with_its_iteration():
    a, b = countdown(4), countdown(4)
    b.proto.graph.node[1].attribute[0].g.node[2].op_type = "Abs"
    origin = blamed(a.proto, b.proto, a.feed)
    assert origin["node"] == "sampler/body/root"
    assert origin["iteration"] in range(4)


def test_a_side_that_raises_is_an_error_at_its_node():
    broken = chain(FIRST, ("Reshape", "split", "shape"), weights={"shape": np.array([5, -1])})
    found = diff(PLAIN, broken, {"x": X})
    assert (found.verdict, found.origin["node"], found.origin["side"]) == ("error", "split", "B")


@pytest.mark.parametrize("outputs", [["detections_out", "scores_out"], ["detections_out"]])
def test_a_shared_scale_that_wipes_out_small_channels_is_named(outputs):
    quantised, plain = (detector.build_detector(each, outputs) for each in (True, False))
    assert blamed(quantised.proto, plain.proto, plain.feed)["node"] == "join_q"


def test_sound_quantisation_is_the_same():
    quantised, plain = (detector.build_detector(each, ["class_sigmoid_out"]) for each in (True, False))
    assert diff(quantised.proto, plain.proto, plain.feed).verdict == "same"
    assert diff(quantised.proto, plain.proto, plain.feed, rtol=1e-4).verdict == "diverge"


def test_the_figures_are_those_of_numpy():
    other = chain(FIRST, RELU, SECOND, ("Softsign", "tanh"), THIRD)
    a, b = (ReferenceEvaluator(each).run(None, {"x": X})[0].astype(float) for each in (PLAIN, other))
    result = diff(PLAIN, other, {"x": X}).json["results"][0]
    relative = np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))
    cosine = np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
    wanted = {"absolute": np.abs(a - b).max(), "relative": relative, "cosine": cosine, "snr": -20 * np.log10(relative)}
    assert {name: result[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
    assert result["index"] == list(np.unravel_index(np.abs(a - b).argmax(), a.shape))


def test_tolerances_can_be_set():
    shifted = chain(FIRST, RELU, SECOND, TANH, THIRD, ("Add", "shift", "bias"), weights={"bias": floats(0.01)})
    verdicts = [diff(PLAIN, shifted, {"x": X}, **each).verdict for each in ({}, {"atol": 0.02}, {"atol": 0.005})]
    assert verdicts == ["diverge", "same", "diverge"]
    assert diff(PLAIN, shifted, {"x": X}, rtol=0.5).verdict == "same"
    with pytest.raises(TfdbgError, match="rtol must be 0 or more"):
        diff(PLAIN, shifted, {"x": X}, rtol=-1)


def test_a_change_is_found_through_a_transposed_layout():
    image = {"x": floats(RNG.normal(size=(2, 3, 6, 5)))}
    scale = floats([1, 2, 3])

    def model(channels_last, op):
        there = [("Transpose", "in", {"perm": [0, 2, 3, 1]})] * channels_last
        back = [("Transpose", "out", {"perm": [0, 3, 1, 2]})] * channels_last
        steps = *there, ("Mul", "scale", "s"), ("Sin", "sin"), (op, "squash"), ("Exp", "exp"), *back
        return chain(*steps, weights={"s": scale if channels_last else scale[:, None, None]}, feed=image)

    assert diff(model(False, "Tanh"), model(True, "Tanh"), image).verdict == "same"
    assert blamed(model(False, "Tanh"), model(True, "Softsign"), image)["node"] == "squash"


@pytest.mark.parametrize("seed", range(12))
def test_a_random_change_is_named_when_every_name_is_scrambled(seed):
    rng = np.random.default_rng(seed)
    steps = FIRST, ("Add", "skip", "x"), RELU, SECOND, ("Erf", "erf"), ("Mul", "gate", "skip_out"), THIRD, TANH
    model = chain(*steps)
    changed, name, _ = changes.changed(changes.scrambled(model, rng), rng)
    assert diff(model, changed, X).origin["node"] == name


def test_a_model_is_the_same_on_the_reference_evaluator():
    model = dense()
    assert diff(model.session, ReferenceEvaluator(model.proto), model.feed).verdict == "same"


def test_the_command_line_prints_one_finding_and_exits_with_the_verdict(tmp_path):
    onnx.save(PLAIN, tmp_path / "a.onnx")
    onnx.save(chain(FIRST, SECOND, TANH, THIRD), tmp_path / "b.onnx")
    np.save(tmp_path / "x.npy", X)
    done = run_tfdbg("diff", "--json", tmp_path / "a.onnx", tmp_path / "b.onnx", "--feed", tmp_path / "x.npy")
    finding = json.loads(done.stdout)
    assert (done.returncode, finding["verdict"], finding["origin"]["node"]) == (1, "diverge", "relu")
    assert [each["node"] for each in finding["chain"]] == ["second", "tanh", "third"]
    done = run_tfdbg("diff", tmp_path / "a.onnx", "--shape", "x=2x8")
    assert done.returncode == 0
    assert "the same" in done.stdout
    assert "optimised" in done.stdout
