"""A detection head whose boxes, up to 640, and scores, under 1, share one int8 scale once they are joined."""

import numpy as np

from tests.onnx_models import build, floats, node


def build_detector(quantised, outputs=("detections_out", "scores_out")):
    rng = np.random.default_rng(0)
    feed = {"x": floats(rng.normal(size=(20, 8)))}
    shapes = {"w_body": (8, 16), "w_box": (16, 4), "w_class": (16, 3)}
    weights = {name: floats(rng.normal(size=shape) / 3) for name, shape in shapes.items()}
    weights |= {"pixels": floats(640), "zero": np.int8(0), "start": [4], "end": [7], "axis": [1]}
    nodes = []

    def add(op, name, inputs, limit, **attributes):
        nodes.append(node(op, name, inputs, **attributes))
        if not quantised:
            return f"{name}_out"
        weights[f"{name}_scale"] = floats(limit / 127)
        nodes.append(node("QuantizeLinear", f"{name}_q", [f"{name}_out", f"{name}_scale", "zero"]))
        nodes.append(node("DequantizeLinear", f"{name}_dq", [f"{name}_q_out", f"{name}_scale", "zero"]))
        return f"{name}_dq_out"

    body = add("Tanh", "body_tanh", [add("MatMul", "body", ["x", "w_body"], 4)], 1)
    boxes = add("Sigmoid", "box_sigmoid", [add("MatMul", "box", [body, "w_box"], 4)], 1)
    boxes = add("Mul", "box_pixels", [boxes, "pixels"], 640)
    scores = add("Sigmoid", "class_sigmoid", [add("MatMul", "class", [body, "w_class"], 4)], 1)
    joined = add("Concat", "join", [boxes, scores], 640, axis=1)
    nodes += [node("Slice", "scores", [joined, "start", "end", "axis"]), node("Identity", "detections", [joined])]
    return build(nodes, feed, weights, list(outputs))
