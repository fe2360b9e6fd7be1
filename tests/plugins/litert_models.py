"""Writes small .tflite models directly, which takes a millisecond where TensorFlow's converter takes seconds."""

import numpy as np
import pytest

flatbuffers = pytest.importorskip("flatbuffers")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


class Builder:
    """A tensor is known by its name. All have the first input's shape and dtype, unless they are given others."""

    def __init__(self, inputs, **stored_as):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.indices = [], [], {}
        self.shape = next(iter(inputs.values()))
        self.graph.inputs = [self.tensor(name, shape, **stored_as) for name, shape in inputs.items()]

    def tensor(self, name, shape, dtype="float32", scale=None, zero_point=0, data=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.type = name, list(shape), getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).tolist()
            tensor.quantization.zeroPoint = [zero_point] * np.size(scale)
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.indices[name] = len(self.graph.tensors)
        self.graph.tensors.append(tensor)
        return self.indices[name]

    def weight(self, name, value, **stored_as):
        self.tensor(name, value.shape, value.dtype.name, data=value, **stored_as)
        return name

    def op(self, op, name, *inputs, shape=None, **stored_as):
        """An input is a name, or an array for a weight."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        names = [read if isinstance(read, str) else self.weight(f"{name}/weight", read) for read in inputs]
        operator.inputs = [self.indices[read] for read in names]
        operator.outputs = [self.tensor(name, self.shape if shape is None else shape, **stored_as)]
        self.graph.operators.append(operator)
        return name

    def finish(self, *outputs):
        """The model's bytes. It has one signature, whose results are y0, y1 and so on."""
        self.graph.outputs = [self.indices[name] for name in outputs]
        signature = schema.SignatureDefT()
        signature.signatureKey = "main"
        signature.inputs = [_entry(self.graph.tensors[index].name, index) for index in self.graph.inputs]
        signature.outputs = [_entry(f"y{slot}", index) for slot, index in enumerate(self.graph.outputs)]
        self.model.signatureDefs = [signature]
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _entry(name, index):
    entry = schema.TensorMapT()
    entry.name, entry.tensorIndex = name, index
    return entry
