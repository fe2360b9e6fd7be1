"""Converts between OpenVINO's tensors and numpy arrays."""

from typing import Any

import ml_dtypes
import numpy as np
import openvino as ov

from tfdbg_cli.plugins.op_graph import Value

# OpenVINO gives the bits of these types in an array of another dtype.
_NOT_IN_NUMPY = {"bf16": ml_dtypes.bfloat16, "f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}


def dtype_of(element_type: ov.Type) -> np.dtype[Any]:
    name = element_type.get_type_name()
    return np.dtype(object if name == "string" else _NOT_IN_NUMPY.get(name) or element_type.to_dtype())


def is_packed(element_type: ov.Type) -> bool:
    """Whether several elements share a byte."""
    return bool(element_type.bitwidth < 8)


def value_of(tensor: ov.Tensor) -> Value:
    """The tensor's elements. They may share its memory."""
    if tensor.element_type == ov.Type.string:
        return np.asarray(tensor.str_data, object)
    return as_stored(tensor.data, tensor.element_type)


def as_stored(data: Any, element_type: ov.Type) -> Value:
    """An array that OpenVINO returned, in the dtype that its elements really have."""
    array = np.asarray(data)
    return array.view(dtype_of(element_type)) if element_type.get_type_name() in _NOT_IN_NUMPY else array


def constant_value(constant: ov.op.Constant) -> Value:
    element_type = constant.get_output_element_type(0)
    if element_type == ov.Type.string:
        return np.array(constant.get_value_strings(), object).reshape(constant.shape)
    if is_packed(element_type):
        unpacked = ov.Tensor(ov.Type.i8 if element_type.is_integral() else ov.Type.f32, constant.shape)
        ov.opset1.convert(constant, unpacked.element_type).evaluate([unpacked], [constant.get_tensor_view()])
        return value_of(unpacked)
    return as_stored(constant.data, element_type)


def tensor_of(value: Value, element_type: ov.Type) -> ov.Tensor:
    """A copy of the value as a tensor of that type. A packed type's elements stay one to a byte or more."""
    if element_type == ov.Type.string:
        return ov.Tensor(value.astype(str))
    if is_packed(element_type) or element_type.is_dynamic():
        element_type = ov.Type(value.dtype)
    tensor = ov.Tensor(element_type, list(value.shape))
    value_of(tensor)[...] = value
    return tensor
