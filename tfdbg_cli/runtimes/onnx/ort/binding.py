"""Reads what a program has bound to an IOBinding. ONNX Runtime cannot list that, so each `bind_` call is noted."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from onnxruntime import InferenceSession, IOBinding, OrtValue

from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.backend import Native
from tfdbg_cli.runtimes.onnx.ort.session import OwnSession, new_options, providers_of
from tfdbg_cli.runtimes.onnx.ort.values import from_ort_value
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.values import Value

_BIND_INPUT = IOBinding.bind_input
_BIND_OUTPUT = IOBinding.bind_output


@dataclass(frozen=True)
class _Buffer:
    """Memory that was bound by its address. The fields are the arguments of `bind_input`, in order."""

    device_type: str
    device_id: int
    element_type: Any  # a numpy dtype, or ONNX's number for one
    shape: Sequence[int]
    address: int


@dataclass
class _Bound:
    inputs: dict[str, Native] = field(default_factory=dict)  # arrays, OrtValues and buffers
    outputs: dict[str, None] = field(default_factory=dict)  # in the order of `get_outputs`


# What each method of IOBinding does, given its arguments in order.
_NOTES: Mapping[str, Callable[..., object]] = {
    "bind_cpu_input": lambda bound, name, array: bound.inputs.update({name: array}),
    "bind_ortvalue_input": lambda bound, name, value: bound.inputs.update({name: value}),
    "bind_input": lambda bound, name, *buffer: bound.inputs.update({name: _Buffer(*buffer)}),
    "bind_output": lambda bound, name, *_: bound.outputs.setdefault(name),
    "bind_ortvalue_output": lambda bound, name, _: bound.outputs.setdefault(name),
    "clear_binding_inputs": lambda bound: bound.inputs.clear(),
    "clear_binding_outputs": lambda bound: bound.outputs.clear(),
}
_noted: weakref.WeakKeyDictionary[IOBinding, _Bound] = weakref.WeakKeyDictionary()


def _noting(name: str, original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def method(binding: IOBinding, *args: Any, **kwargs: Any) -> Any:
        result = original(binding, *args, **kwargs)
        if binding not in _noted:
            _noted[binding] = _bound_so_far(binding)
        _NOTES[name](_noted[binding], *signature.bind(binding, *args, **kwargs).args[1:])
        return result

    return method


# The binding that a wrapped session gives, since `wrap` patches nothing.
NotingBinding = type("IOBinding", (IOBinding,), {name: _noting(name, getattr(IOBinding, name)) for name in _NOTES})


def note_all_bindings(undo: ExitStack) -> None:
    for name in _NOTES:
        patch_function(undo, IOBinding, name, partial(_noting, name))


def read_binding(session: InferenceSession, binding: IOBinding) -> tuple[list[str], dict[str, Value]]:
    """The bound outputs' names, and copies of the inputs, since an output may be written over an input's memory."""
    bound = _noted.get(binding) or _bound_so_far(binding)
    if not bound.outputs or any(info.name not in bound.inputs for info in session.get_inputs()):
        raise ValueError("tfdbg did not see each input and output being bound; use the wrapped session's io_binding()")
    binding.synchronize_inputs()
    return list(bound.outputs), {name: _copy(session, data) for name, data in bound.inputs.items()}


def _bound_so_far(binding: IOBinding) -> _Bound:
    inputs, outputs = internals.remembered_bindings(binding)
    return _Bound(inputs, dict.fromkeys(outputs))


def _copy(session: InferenceSession, data: Native) -> Value:
    if isinstance(data, OrtValue):
        return from_ort_value(data)
    if not isinstance(data, _Buffer):
        return np.array(data)
    from onnx import helper

    kind = data.element_type
    element_type = kind if isinstance(kind, int) else helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    providers = providers_of(session, one_node=True)
    copier = _copier(element_type, tuple((name, tuple(options.items())) for name, options in providers))
    binding = copier.io_binding()
    _BIND_INPUT(binding, "source", data.device_type, data.device_id, kind, data.shape, data.address)
    _BIND_OUTPUT(binding, "copy")
    copier.run_with_iobinding(binding)
    return from_ort_value(binding.get_outputs()[0])


@cache
def _copier(element_type: int, providers: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]) -> InferenceSession:
    """A session of one Identity node, which can bring a buffer to the host from any device that its providers reach."""
    from onnx import helper

    source, copy = (helper.make_tensor_value_info(name, element_type, None) for name in ("source", "copy"))
    graph = helper.make_graph([helper.make_node("Identity", ["source"], ["copy"])], "copy", [source], [copy])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    settings = [(name, dict(options)) for name, options in providers]
    return OwnSession(model.SerializeToString(), new_options(intra_op_num_threads=1), settings, enable_fallback=0)
