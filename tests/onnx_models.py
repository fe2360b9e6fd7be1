"""Small ONNX models for tests."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def node(op, name, inputs, **attributes):
    """A node whose one output is called <name>_out."""
    return helper.make_node(op, inputs, [name + "_out"], name=name, **attributes)


def floats(data):
    return np.asarray(data, np.float32)


@dataclass
class Model:
    """A model with a feed for it, and its weights as arrays, from which a test can work out the right answer."""

    proto: onnx.ModelProto
    feed: dict
    weights: dict

    @property
    def session(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(self.proto.SerializeToString(), options)

    def run(self, session):
        return session.run(None, self.feed)

    def save(self, folder):
        """The arguments that give this model and its feed to `tfdbg`."""
        onnx.save(self.proto, folder / "model.onnx")
        np.savez(folder / "feed.npz", **self.feed)
        return [folder / "model.onnx", "--feed", folder / "feed.npz"]


def build(nodes, feed, weights=None, outputs=None, opset=17):
    """Make a model. Its inputs take their dtype and rank from the feed; its outputs default to the last node's."""
    weights = {name: np.asarray(value) for name, value in (weights or {}).items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in feed.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output]
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, results, stored)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return Model(onnx.shape_inference.infer_shapes(proto), feed, weights)


def dense():
    """relu(x @ w1) @ w2 + bias, through the nodes hidden, relu, project and add_bias."""
    rng = np.random.default_rng(0)
    weights = {name: floats(rng.normal(size=shape)) for name, shape in {"w1": (4, 5), "w2": (5, 3), "bias": 3}.items()}
    nodes = [
        node("MatMul", "hidden", ["x", "w1"]),
        node("Relu", "relu", ["hidden_out"]),
        node("MatMul", "project", ["relu_out", "w2"]),
        node("Add", "add_bias", ["project_out", "bias"]),
    ]
    return build(nodes, {"x": floats(rng.normal(size=(2, 4)))}, weights)


def countdown(trips=8):
    """A Loop, `sampler`, whose body takes the root of a level that turns negative in iteration 5."""
    value = helper.make_tensor_value_info
    real, whole, flag = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
    body = helper.make_graph(
        [
            node("Identity", "go_on", ["going"]),
            node("Sub", "lower", ["level", "decrement"]),
            node("Sqrt", "root", ["lower_out"]),
            node("Add", "gather", ["state", "root_out"]),
        ],
        "step",
        [value("i", whole, []), value("going", flag, []), value("state", real, [2]), value("level", real, [])],
        [value("go_on_out", flag, []), value("gather_out", real, [2]), value("lower_out", real, [])],
    )
    nodes = [
        node("Tanh", "prepare", ["x"]),
        helper.make_node("Loop", ["trips", "yes", "prepare_out", "full"], ["sum", "left"], name="sampler", body=body),
        node("Neg", "decode", ["sum"]),
    ]
    weights = {"decrement": floats(0.18), "full": floats(1), "yes": np.array(True)}
    return build(nodes, {"x": floats([0.5, 1]), "trips": np.array(trips)}, weights)
