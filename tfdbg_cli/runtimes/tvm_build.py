"""Compiles an ONNX model with TVM, and calls a virtual machine on numpy values."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.trace.values import Value

ENTRY = "main"


def build(model: Any, feed: Mapping[str, Value]) -> Any:
    """A virtual machine for the CPU, fixed to the feed's shapes. `model` is a ModelProto with its weights."""
    from tvm.relax.frontend.onnx import from_onnx

    try:
        with warnings.catch_warnings(action="ignore"):
            module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in feed.items()})
            return relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    except Exception as error:
        raise Unsupported(f"TVM cannot compile this model: {describe_exception(error).splitlines()[0]}") from None


def parameter_names(machine: Any) -> list[str]:
    return [str(machine._get_function_param_name(ENTRY, at)) for at in range(machine._get_function_arity(ENTRY))]


def call(machine: Any, values: Sequence[Value]) -> None:
    machine[ENTRY](*(tvm.runtime.tensor(np.asarray(value, order="C")) for value in values))
