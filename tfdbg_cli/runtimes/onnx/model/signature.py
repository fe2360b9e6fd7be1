"""The inputs that an ONNX model declares."""

from collections.abc import Mapping

from onnx import ModelProto, TypeProto, helper

from tfdbg_cli.runtimes.feeds.signature import Input
from tfdbg_cli.runtimes.onnx.model.metadata import text


def inputs_of(model: ModelProto) -> dict[str, Input]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return {text(info.name): _input(text(info.name), info.type, info.name not in stored) for info in model.graph.input}


def index_limits(model: ModelProto) -> Mapping[str, int]:
    """For inputs that pick rows of a stored table, the number of rows."""
    graph = model.graph
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    origins = {info.name: info.name for info in graph.input}
    limits: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in ("Cast", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten"):
            if node.input and node.output and node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and len(node.input) == 2 and node.input[0] in rows and node.input[1] in origins:
            name = origins[node.input[1]]
            limits[name] = min(rows[node.input[0]], limits.get(name, rows[node.input[0]]))
    return limits


def _input(name: str, declared: TypeProto, required: bool) -> Input:
    if declared.HasField("optional_type"):
        return _input(name, declared.optional_type.elem_type, required=False)
    kind = str(declared.WhichOneof("value") or "tensor").removesuffix("_type")
    tensor = (declared.sequence_type.elem_type if kind == "sequence" else declared).tensor_type
    known = tensor.elem_type in helper.get_all_tensor_dtypes()
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else text(size.dim_param)
        for size in tensor.shape.dim
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None
    return Input(name, dtype, shape if tensor.HasField("shape") else None, kind=kind, required=required)
