"""Carries values in and out of ONNX Runtime, whose Python API knows only numpy's own dtypes."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from tfdbg_cli.runtimes.onnx.backend import Native
from tfdbg_cli.trace.values import Value, as_value

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_ML_DTYPES = ("bfloat16", "float8", "float6", "float4", "int4", "int2")


def needs_ml_dtypes(onnx_type: str) -> bool:
    """Whether a type such as `tensor(bfloat16)` is one that numpy lacks."""
    return onnx_type.startswith("tensor(") and any(word in onnx_type for word in _ML_DTYPES)


def from_python(data: Native, onnx_type: str) -> Value:
    """What a program feeds or gets, as a value of the declared type."""
    if isinstance(data, OrtValue):
        return from_ort_value(data)
    if isinstance(data, np.ndarray):
        # ONNX Runtime hands float8 over as bytes.
        return data.view(_ml_dtype(onnx_type)) if data.dtype == np.uint8 and "float8" in onnx_type else data
    if isinstance(data, list) and onnx_type.startswith("tensor(") and not needs_ml_dtypes(onnx_type):
        element = onnx_type.removeprefix("tensor(").removesuffix(")")
        return np.array(data, _DTYPES.get(element, element))
    return as_value(data)


def to_python(value: Value, onnx_type: str) -> Native:
    """A value as ONNX Runtime's `run` takes it."""
    if value.dtype.kind == "O":
        if onnx_type.startswith("tensor("):
            return value
        return value.tolist() if "seq(" in onnx_type or value.shape == () else value
    return to_ort_value(value) if needs_ml_dtypes(onnx_type) else value


def run_values(session: InferenceSession, names: Sequence[str] | None, feed: Mapping[str, Value]) -> list[Value]:
    """`session.run` for values of every dtype."""
    types = {info.name: info.type for info in (*session.get_inputs(), *session.get_overridable_initializers())}
    if any(needs_ml_dtypes(info.type) for info in session.get_outputs()):
        outputs = session.run_with_ort_values(names, {name: to_ort_value(value) for name, value in feed.items()})
        return [from_ort_value(output) for output in outputs]
    outputs = session.run(names, {name: to_python(value, types.get(name, "")) for name, value in feed.items()})
    return [as_value(output) for output in outputs]


def to_ort_value(value: Value) -> OrtValue:
    if value.dtype.isbuiltin != 2:  # 2 marks a dtype that a library such as ml_dtypes added to numpy
        return OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
    from onnx import numpy_helper

    packed = numpy_helper.from_array(value)
    result = OrtValue.ortvalue_from_shape_and_type(list(value.shape), packed.data_type)
    if value.size:
        ctypes.memmove(result.data_ptr(), packed.raw_data, result.tensor_size_in_bytes())
    return result


def from_ort_value(value: OrtValue) -> Value:
    if not needs_ml_dtypes(value.data_type()):
        return np.array(value.numpy())
    from tfdbg_cli.runtimes.onnx.model.loading import from_raw

    if value.device_name() != "cpu":
        raise ValueError(f"a {value.data_type()} on {value.device_name()} cannot be read")
    raw = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    return from_raw(raw, value.element_type(), tuple(value.shape()))


def _ml_dtype(onnx_type: str) -> np.dtype[np.generic]:
    from onnx import TensorProto, helper

    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element.upper()))
