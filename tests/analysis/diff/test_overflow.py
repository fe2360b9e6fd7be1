from onnx import TensorProto

import tfdbg_cli
from tests.onnx_models import build, floats, node


def test_a_value_that_the_narrow_side_cannot_hold_is_not_swapped_in():
    def model(dtype):
        nodes = [
            node("Cast", "narrow", ["x"], to=dtype),
            node("Reshape", "store", ["narrow_out", "shape"]),
            node("Cast", "widen", ["store_out"], to=TensorProto.FLOAT),
        ]
        return build(nodes, {"x": floats([1, 7e4])}, {"shape": [2, 1]})

    wide, narrow = model(TensorProto.FLOAT), model(TensorProto.FLOAT16)
    found = tfdbg_cli.diff(wide.proto, narrow.proto, wide.feed)
    assert found.origin["node"] == "narrow"
    assert "Swapping" not in found.text
