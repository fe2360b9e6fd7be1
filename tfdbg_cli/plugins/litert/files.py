"""Opens a model for tfdbg to run by itself: a .tflite file, its bytes, an interpreter or a signature runner."""

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tfdbg_cli.plugin import BadInput, Input, RunnableModel, Unsupported, drive
from tfdbg_cli.plugins.litert import internals
from tfdbg_cli.plugins.litert.program import InvokeCall, Port, Stored
from tfdbg_cli.plugins.litert.sources import program_of
from tfdbg_cli.plugins.op_graph import Value, own_calls


class LiteModel(RunnableModel):
    """A quantised input takes real numbers. Integers of its own dtype are taken to be quantised already."""

    def __init__(self, name: str, module: ModuleType, target: Any, notices: Sequence[str] = ()) -> None:
        self._name, self._target, self._notices = name, target, notices
        self._is_runner = isinstance(target, module.SignatureRunner)
        self._interpreter = internals.interpreter_and_subgraph(target)[0] if self._is_runner else target
        self._program = program_of(target)

    @property
    def name(self) -> str:
        return self._name

    def inputs(self) -> Sequence[Input]:
        return [_input(name, port) for name, port in self._program.inputs.items()]

    def run(self, feed: Mapping[str, Value], observer: Any, notices: Sequence[str] = ()) -> object:
        inputs = {name: port.units.stored(feed[name]) for name, port in self._program.inputs.items()}
        invoke = partial(self._target, **inputs) if self._is_runner else partial(self._invoke, inputs)
        if not self._is_runner:
            self._allocate_for(inputs)
        call = InvokeCall(self._program, self._interpreter, inputs, invoke)
        clipped = (_clipping(name, port, feed[name]) for name, port in self._program.inputs.items())
        call.notices = [*notices, *self._notices, *filter(None, clipped)]
        return drive(call, observer)

    def _allocate_for(self, inputs: Stored) -> None:
        """This is done before the run, so that the replay knows whether a delegate is used. `_invoke` raises for it."""
        self._refusal: Exception | None = None
        try:
            for name, value in inputs.items():
                self._interpreter.resize_tensor_input(self._program.inputs[name].index, value.shape)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            self._refusal = error

    def _invoke(self, inputs: Stored) -> Stored:
        if self._refusal:
            raise self._refusal
        for name, value in inputs.items():
            self._interpreter.set_tensor(self._program.inputs[name].index, value)
        self._interpreter.invoke()
        return self._program.read(self._interpreter, self._program.outputs)


def _input(name: str, port: Port) -> Input:
    units = port.units
    if not units.is_quantised:
        return Input(name, units.dtype, port.shape)

    def in_real_units(value: Value) -> Value:
        return units.real(value) if value.dtype == units.dtype else value

    return Input(name, np.dtype(np.float32), port.shape, convert=in_real_units)


def _clipping(name: str, port: Port, value: Value) -> str | None:
    units = port.units
    if units.scales is None or not (np.abs(units.real(units.stored(value)) - value) > units.scales.max()).any():
        return None
    limits = np.iinfo(units.dtype)
    low, high = units.real(np.array([limits.min, limits.max]))
    return f'"{name}" was clipped, since the model\'s {units.dtype} input holds only {low:.4g} to {high:.4g}.'


def load_model(target: Any, optimize: bool) -> RunnableModel:
    if module := internals.module_of(target):
        return LiteModel(type(target).__name__, module, target)
    name = "the LiteRT model" if isinstance(target, bytes) else str(target)
    content = target if isinstance(target, bytes) else _read(Path(target))
    module = _installed_module()
    from tfdbg_cli.plugins.litert.flatbuffer import FlatBuffer
    from tfdbg_cli.plugins.litert.kernels import new_interpreter

    try:
        FlatBuffer(content, module)  # an interpreter trusts the file's offsets, and would crash on wrong ones
    except (struct.error, ValueError, TypeError, IndexError, AttributeError):
        raise BadInput(f"{name} is cut short or damaged. Convert or copy the model again.") from None
    try:
        with own_calls():
            interpreter = new_interpreter(module, content, delegates=optimize)
    except (ValueError, RuntimeError) as error:
        raise BadInput(f"LiteRT cannot load {name}: {str(error).strip()}") from None
    signatures = list(interpreter.get_signature_list())
    notice = f"{name} has the signatures {', '.join(signatures)}. Only its first subgraph was run."
    return LiteModel(name, module, interpreter, [notice] if signatures[1:] else [])


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if not internals.is_model(content):
        raise BadInput(f'{path} is not a LiteRT model: it lacks the "TFL3" with which those begin.')
    return content


def _installed_module() -> ModuleType:
    for module in (internals.STANDALONE, internals.IN_TENSORFLOW):
        if find_spec(module.partition(".")[0]):
            return import_module(module)
    raise Unsupported("LiteRT is not installed. Run: pip install ai-edge-litert")
