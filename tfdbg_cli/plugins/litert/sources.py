"""Knows the model of each interpreter. One that was made from a path does not say which."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tfdbg_cli.plugins.litert import internals
from tfdbg_cli.plugins.litert.flatbuffer import FlatBuffer, text_of
from tfdbg_cli.plugins.litert.program import Program

_contents: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by interpreter
_programs: WeakKeyDictionary[Any, dict[int | None, Program]] = WeakKeyDictionary()


def note_path(interpreter: Any, path: str | PathLike[str]) -> None:
    """The file is mapped now, as the interpreter has just done, since the program may delete it."""
    _contents[interpreter] = _mapped(path)


def program_of(target: Any) -> Program:
    """For an interpreter or a signature runner."""
    module = internals.module_of(target)
    assert module
    is_runner = isinstance(target, module.SignatureRunner)
    interpreter, subgraph = internals.interpreter_and_subgraph(target) if is_runner else (target, None)
    if interpreter not in _contents:
        _contents[interpreter] = internals.content_of(interpreter) or _file_behind(interpreter)
    programs = _programs.setdefault(interpreter, {})
    if subgraph not in programs:
        programs[subgraph] = Program(module, _contents[interpreter], target)
    return programs[subgraph]


def _mapped(path: str | PathLike[str]) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _file_behind(interpreter: Any) -> mmap.mmap | None:
    """An interpreter keeps its file open. Of the open models, it is the one that has its tensors and its weights."""
    return next((content for content in _open_models() if _is_model_of(interpreter, content)), None)


def _open_models() -> Iterator[mmap.mmap]:
    import psutil

    for path in dict.fromkeys(opened.path for opened in psutil.Process().open_files()):
        with suppress(OSError, ValueError):  # it may be empty, or not readable
            if internals.is_model(content := _mapped(path)):
                yield content


def _is_model_of(interpreter: Any, content: mmap.mmap) -> bool:
    module = internals.module_of(interpreter)
    assert module
    file = FlatBuffer(content, module)
    known = {details["index"]: details for details in interpreter.get_tensor_details()}
    for index, tensor in enumerate(file.model.subgraphs[0].tensors):
        details, units = known.get(index), file.units_of(tensor)
        if details is None or details["name"] != text_of(tensor.name):
            return False
        if units.scales is not None and not np.array_equal(units.scales, details["quantization_parameters"]["scales"]):
            return False
        is_plain = file.type_name(tensor).lower() == units.dtype.name and not tensor.sparsity
        stored = file.stored_value(tensor) if is_plain and file.is_constant(tensor) else None
        if stored is not None and stored.size and stored.tobytes() != interpreter.get_tensor(index).tobytes():
            return False
    return True
