"""The model that plain `tfdbg` opens: a transformer block whose feed-forward layer outgrows float16."""

from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tfdbg_cli.runtimes.models import OpenedModel
from tfdbg_cli.runtimes.onnx.files import OnnxModel, has_onnxruntime, load_evaluator, open_on_onnxruntime
from tfdbg_cli.runtimes.onnx.model.loading import Model
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.reference.backend import ReferenceBackend
from tfdbg_cli.trace.values import Value

_TOKENS, _WIDTH, _HIDDEN, _VOCABULARY = 6, 8, 32, 16


def open_demo() -> OpenedModel:
    source = ModelSource(build_demo().SerializeToString())
    if has_onnxruntime():
        backend = open_on_onnxruntime(source, optimize=True)
    else:
        backend = ReferenceBackend(cache(lambda: load_evaluator(Model(source))), source)
    feed = {"tokens": np.array([[3, 1, 4, 15, 9, 2]], np.int64)}
    return OpenedModel(OnnxModel(backend), feed, ["This is the demo: a small transformer that returns NaN."])


def build_demo() -> ModelProto:
    random = np.random.default_rng(4)

    def weight(rows: int, columns: int, scale: float, dtype: type = np.float32) -> Value:
        return (random.normal(size=(rows, columns)) * scale).astype(dtype)

    weights = {
        "embed/table": weight(_VOCABULARY, _WIDTH, 1),
        "attention/w_query": weight(_WIDTH, _WIDTH, 0.3),
        "attention/w_key": weight(_WIDTH, _WIDTH, 0.3),
        "attention/causal_mask": np.triu(np.full((_TOKENS, _TOKENS), -np.inf, np.float32), 1),
        "ffn/w_up": weight(_WIDTH, _HIDDEN, 36, np.float16),
        "ffn/w_down": weight(_HIDDEN, _WIDTH, 36, np.float16),
        "ffn/rows": np.array([_TOKENS, _WIDTH], np.int64),
        "ffn/batched": np.array([1, _TOKENS, _WIDTH], np.int64),
        "head/gain": np.ones(_WIDTH, np.float32),
        "head/w_out": weight(_WIDTH, _VOCABULARY, 0.3),
    }
    nodes = [
        _node("Gather", "embed/lookup", "embed/table", "tokens"),
        _node("MatMul", "attention/query", "embed/lookup_out", "attention/w_query"),
        _node("MatMul", "attention/key", "embed/lookup_out", "attention/w_key"),
        _node("Transpose", "attention/turn_key", "attention/key_out", perm=[0, 2, 1]),
        _node("MatMul", "attention/scores", "attention/query_out", "attention/turn_key_out"),
        _node("Add", "attention/add_mask", "attention/scores_out", "attention/causal_mask"),
        _node("Softmax", "attention/softmax", "attention/add_mask_out", axis=-1),
        _node("MatMul", "attention/context", "attention/softmax_out", "embed/lookup_out"),
        _node("Add", "attention/residual", "attention/context_out", "embed/lookup_out"),
        _node("Cast", "ffn/to_half", "attention/residual_out", to=TensorProto.FLOAT16),
        _node("Reshape", "ffn/drop_batch", "ffn/to_half_out", "ffn/rows"),
        _node("MatMul", "ffn/up", "ffn/drop_batch_out", "ffn/w_up"),
        _node("Relu", "ffn/relu", "ffn/up_out"),
        _node("MatMul", "ffn/down", "ffn/relu_out", "ffn/w_down"),
        _node("Reshape", "ffn/add_batch", "ffn/down_out", "ffn/batched"),
        _node("Cast", "ffn/to_float", "ffn/add_batch_out", to=TensorProto.FLOAT),
        _node("Add", "ffn/residual", "ffn/to_float_out", "attention/residual_out"),
        _node("LayerNormalization", "head/norm", "ffn/residual_out", "head/gain"),
        helper.make_node("MatMul", ["head/norm_out", "head/w_out"], ["logits"], name="head/project"),
    ]
    graph = helper.make_graph(
        nodes,
        "demo",
        [helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, _TOKENS])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, _TOKENS, _VOCABULARY])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _node(op: str, name: str, *inputs: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs, [f"{name}_out"], name=name, **attributes)
