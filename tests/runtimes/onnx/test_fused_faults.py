import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import debug, run_tfdbg
from tfdbg_cli.runtimes.onnx.ort import fused_faults

HUGE = np.full((4, 4), 1e25, np.float32)
# The fused kernel multiplies first and scales last, so only it overflows.
SCALED_PRODUCT = "[scale] small = Mul(x, k)\n [product] big = MatMul(small, w)\n"


def model_of(body):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[4, 4] x, float[4, 4] w) => (float[4, 4] y) <float k = {{1e-20}}> {{ {body} }}"""
    return onnx.parser.parse_model(text)


def why(body, commands=("run", "why")):
    session = onnxruntime.InferenceSession(model_of(body).SerializeToString())
    feed = {"x": HUGE, "w": HUGE}
    (result,), records = debug(session, list(commands), lambda wrapped: wrapped.run(None, feed))
    np.testing.assert_array_equal(result, session.run(None, feed)[0])
    return records[-1]


def test_an_overflow_in_a_fused_kernel_is_placed_at_the_nodes_that_it_stands_for():
    record = why(SCALED_PRODUCT.replace("big", "y"))
    origin = record["data"]["origin"]
    assert (origin["node"], origin["nodes"], origin["code"]) == ("product", ["scale", "product"], "optimized_only")
    assert origin["index"] == [0, 0]
    assert "not seen" not in record["text"]
    assert "elsewhere" not in record["text"]


def test_the_fault_is_followed_through_the_kernels_after_it():
    finding = why(SCALED_PRODUCT + "[wave] waved = Sin(big)\n [flip] y = Neg(waved)")["data"]
    assert [origin["nodes"] for origin in finding["origins"]] == [["scale", "product"]]
    assert [place["node"] for place in finding["chain"] if place["node"]] == ["product", "wave", "flip"]


def test_a_mask_in_the_result_does_not_excuse_the_overflow(monkeypatch):
    body = (
        SCALED_PRODUCT
        + """keep = Constant<value = bool[4] {1, 1, 1, 0}>()
        ban = Constant<value = float {-inf}>()
        y = Where(keep, big, ban)"""
    )
    assert [origin["nodes"] for origin in why(body)["data"]["origins"]] == [["scale", "product"]]
    monkeypatch.setattr(fused_faults, "place_fused_fault", lambda *arguments: None)
    assert why(body)["data"]["origin"]["code"] == "not_reproduced"


def test_a_weight_that_overflows_when_a_normalisation_is_folded_into_it():
    body = """shape = Constant<value_ints = [1, 1, 4, 4]>()
        kernel = Constant<value = float[1, 1, 1, 1] {1e20}>()
        gain = Constant<value = float[1] {1e20}>()
        one = Constant<value = float[1] {1}>()
        tiny = Div(k, x)
        image = Reshape(tiny, shape)
        [conv] features = Conv(image, kernel)
        [norm] normed = BatchNormalization(features, gain, one, one, one)
        y = Squeeze(normed)"""
    origin = why(body)["data"]["origin"]
    assert origin["node"] == "conv" and "norm" in origin["nodes"]
    assert "the optimiser computed a weight for it that holds Inf" in origin["cause"]


def test_a_recording_keeps_the_kernel_and_its_nodes(tmp_path):
    onnx.save(model_of(SCALED_PRODUCT + "[wave] y = Sin(big)"), tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", x=HUGE, w=HUGE)
    run_tfdbg("record", "-o", "recording", "model.onnx", "--feed", "feed.npz", cwd=tmp_path)
    finding = json.loads(run_tfdbg("check", "--json", "recording", cwd=tmp_path).stdout)
    assert (finding["origin"]["nodes"], finding["origin"]["code"]) == (["scale", "product"], "optimized_only")


def test_nodes_without_names_are_given_the_names_that_the_screens_use():
    origin = why("small = Mul(x, k)\n y = MatMul(small, w)")["data"]["origin"]
    assert origin["nodes"] == ["Mul_0", "MatMul_1"]


def test_a_fused_kernel_in_a_branch_is_found():
    branches = f"""then_branch = a () => (float[4, 4] big) {{ {SCALED_PRODUCT} }},
        else_branch = b () => (float[4, 4] same) {{ same = Neg(x) }}"""
    body = f"top = ReduceMax<keepdims = 0>(x)\n go = Greater(top, k)\n [pick] y = If(go) <{branches}>"
    assert why(body)["data"]["origin"]["nodes"] == ["pick/then_branch/scale", "pick/then_branch/product"]


def test_the_whole_graph_is_tapped_if_its_kernels_are_finite_one_by_one(monkeypatch):
    trace = fused_faults._trace

    def only_when_tapped(call, run, results, known):
        return trace(call, run, results, known) if known else (run, {})

    monkeypatch.setattr(fused_faults, "_trace", only_when_tapped)
    assert why(SCALED_PRODUCT + "[wave] y = Sin(big)")["data"]["origin"]["nodes"] == ["scale", "product"]


@pytest.mark.parametrize("command", ["lt", "pt optimized/big", "why optimized/big"])
def test_the_kernels_tensors_can_be_inspected(command):
    assert "optimized/big" in why(SCALED_PRODUCT + "[wave] y = Sin(big)", ["run", command])["text"]
