"""The sides of `diff` that have results and no nodes: saved outputs, and a function on no runtime that tfdbg knows."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from tfdbg_cli.app.plugins import feeder_for, runtime_of
from tfdbg_cli.core.errors import BadInput, Unsupported
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.runtimes.feed_files import entries_of, is_saved_output, is_tensor_file, paths_of
from tfdbg_cli.runtimes.feeds.reading import read_tensor_proto
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.tensor_files import load_tensor_file
from tfdbg_cli.trace.values import Value

_SAVED = Runtime("saved outputs", Capability.VALUES)
_PYTHON = Runtime("Python", Capability.VALUES)


def saved_outputs_at(location: str) -> list[list[Path]]:
    """For each feed, the files of its outputs. Empty if `location` is something else, such as a model.

    It is a file, a folder or a glob with a file for each feed, or ONNX's test_data_set_N folders.
    """
    paths = paths_of(location) or [Path(location)]
    if len(paths) == 1 and paths[0].is_dir():
        if any(paths[0].glob("**/recording.pb")):
            return []
        paths = entries_of(paths[0])
    folders = [list(filter(is_saved_output, entries_of(path))) for path in paths if path.is_dir()]
    if test_data := list(filter(None, [list(filter(is_saved_output, paths)), *folders])):
        files = [path for outputs in test_data for path in outputs]
        return [[path for path in files if path.parent == folder] for folder in dict.fromkeys(p.parent for p in files)]
    return [[path] for path in paths if is_tensor_file(path) and path.exists() and not _is_other_protobuf(path)]


def _is_other_protobuf(path: Path) -> bool:
    """A model may be named .pb too."""
    try:
        return path.suffix.lower() == ".pb" and not read_tensor_proto(path)
    except BadInput:
        return True


def run_of_saved_outputs(files: Sequence[Path]) -> Run:
    results: dict[str, Value] = {}
    for path in files:
        content = read_tensor_proto(path) if path.suffix.lower() == ".pb" else load_tensor_file(path)
        results |= content if isinstance(content, dict) else {path.stem: content}
    return _run_of(_SAVED, results)


def run_of_returned(description: str, returned: object) -> Run:
    results = dict(_named_values("", returned))
    if not results:
        raise Unsupported(f"{description} ran no tensor op that tfdbg can watch, and returned no array or number.")
    return _run_of(_PYTHON, results)


def _named_values(name: str, data: Any) -> Iterator[tuple[str, Value]]:
    """The arrays in nested dicts, tuples, lists and data classes. Nested lists of plain numbers are one array."""
    if dataclasses.is_dataclass(data) and not isinstance(data, Mapping):
        data = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    elif hasattr(data, "_asdict"):
        data = data._asdict()
    elif isinstance(data, list) and data and all(isinstance(leaf, Number | str) for leaf in leaves(data)):
        data = _as_array(data)
    if isinstance(data, tuple | list):
        data = {str(index) if name else f"output_{index}": item for index, item in enumerate(data)}
    if isinstance(data, Mapping):
        for key, item in data.items():
            yield from _named_values(f"{name}.{key}" if name else str(key), item)
    elif isinstance(data, Number | str) or hasattr(data, "__array__") or runtime_of(data):
        yield name or "output", np.array(to_value(data))  # a copy, since the function may reuse its buffer
    elif data is not None:
        raise Unsupported(f"A {type(data).__name__} was returned, and only arrays, numbers and texts can be compared.")


def _as_array(rows: list[object]) -> object:
    try:
        array = np.array(rows)
    except ValueError:  # the rows differ in length
        return rows
    return rows if array.dtype == object else array


def to_value(data: object) -> Value:
    return feeder_for(runtime_of(data)).to_value(data)


def _run_of(runtime: Runtime, results: Mapping[str, Value]) -> Run:
    tensors = [Tensor.of(name, value) for name, value in results.items()]
    return Run(runtime, list(results), number=1, watched=True, finished=True, results=tensors)
