"""Models from ONNX Runtime's own tools, which rename, fuse and recode tensors."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.analysis.diff.conversion import to_float16
from tests.onnx_models import build, floats, node
from tfdbg_cli import diff

quantization = pytest.importorskip("onnxruntime.quantization")


def convolutions():
    rng = np.random.default_rng(0)
    nodes, weights, last = [], {}, "x"
    for layer in range(3):
        weights[f"w{layer}"], weights[f"b{layer}"] = (
            floats(rng.normal(size=(4, 4, 3, 3)) / 5),
            floats(rng.normal(size=4)),
        )
        nodes.append(node("Conv", f"conv{layer}", [last, f"w{layer}", f"b{layer}"], pads=[1] * 4))
        nodes += [node("Relu", f"relu{layer}", [f"conv{layer}_out"])] * (layer < 2)
        last = nodes[-1].output[0]
    return build(nodes, {"x": floats(rng.normal(size=(1, 4, 12, 12)))}, weights)


def quantised(model, folder, form):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([model.feed])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(model.proto, folder / "float.onnx")
    options = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), quant_format=form, **options)
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize(
    ("form", "wanted"), [("QDQ", "relu1_out_QuantizeLinear"), ("QOperator", "conv1_quant")], ids=["QDQ", "QOperator"]
)
def test_a_badly_calibrated_scale_is_named(tmp_path, form, wanted):
    model = convolutions()
    twin = quantised(model, tmp_path, quantization.QuantFormat[form])
    assert diff(model.proto, twin, model.feed).verdict == "same"
    name = next(each for each in twin.graph.node if each.name == wanted).input[1 if form == "QDQ" else 6]
    scale = next(each for each in twin.graph.initializer if each.name == name)
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / np.float32(3), scale.name))
    bias = [each for each in twin.graph.initializer if each.name == "b2_quantized" and form == "QOperator"]
    for each in bias:  # its unit is the input's scale
        each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each) * 3, each.name))
    assert diff(twin, model.proto, model.feed).origin["node"] == wanted


def test_a_float16_conversion_is_the_same_until_a_node_changes():
    model = convolutions()
    twin = to_float16(model.proto)
    assert diff(model.proto, twin, model.feed).verdict == "same"
    next(each for each in twin.graph.node if each.name == "relu1").op_type = "Abs"
    assert diff(twin, model.proto, model.feed).origin["node"] == "relu1"
