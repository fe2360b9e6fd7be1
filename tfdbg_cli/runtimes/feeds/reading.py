"""Reads the feeds that the command line names, and fits them to a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean, format_index
from tfdbg_cli.runtimes.feed_files import split_argument
from tfdbg_cli.runtimes.feeds.signature import Input
from tfdbg_cli.trace.tensor_files import load_tensor_file, read_tensor_bytes
from tfdbg_cli.trace.values import Value, as_value, dtype_name, is_inexact, widened


def read_feeds(arguments: Sequence[str], inputs: Mapping[str, Input], notices: list[str]) -> dict[str, Value]:
    """Each argument is FILE or NAME=FILE."""
    feed: dict[str, Value] = {}
    for argument in arguments:
        name, location = split_argument(argument, inputs)
        path = Path(location)
        name = name or _numbered_input(path, inputs)
        is_sequence = name in inputs and inputs[name].kind == "sequence"
        content = _read_protobuf(path, inputs, is_sequence) if path.suffix.lower() == ".pb" else load_tensor_file(path)
        for key, value in _by_input(content, name, path, inputs, feed).items():
            if key not in inputs:
                raise BadInput(
                    f'The model has no input "{key}", which --feed {argument} names.{did_you_mean(key, inputs)} '
                    f"Its inputs are: {_listed(inputs)}."
                )
            if key in feed:
                raise BadInput(f'The input "{key}" is fed twice. Leave out one --feed.')
            # JSON's numbers have no dtype, so converting them needs no notice.
            feed[key] = _fitted(value, inputs[key], path, [] if path.suffix.lower() == ".json" else notices)
    return feed


def _numbered_input(path: Path, inputs: Mapping[str, Input]) -> str:
    """ONNX's test data gives the inputs by position, as input_0.pb and so on. A name inside the file comes first."""
    required = [wanted for wanted in inputs.values() if wanted.required]
    number = re.fullmatch(r"input_([0-9]{1,9})\.pb", path.name)
    if not number or int(number[1]) >= len(required):
        return ""
    wanted = required[int(number[1])]
    is_named = wanted.kind == "tensor" and isinstance(_read_protobuf(path, inputs, False), dict)
    return "" if is_named else wanted.name


def _by_input(
    content: Value | dict[str, Value], name: str, path: Path, inputs: Mapping[str, Input], fed: Mapping[str, Value]
) -> Mapping[str, Value]:
    if isinstance(content, dict):
        if not name and list(content) != ["arr_0"]:  # numpy's name for an array that was given none
            return content
        if name not in content and len(content) != 1:
            raise BadInput(f'{path} has no tensor "{name}". It holds: {", ".join(content)}.')
        content = content[name] if name in content else next(iter(content.values()))
    if name:
        return {name: content}
    unfed = [wanted.name for wanted in inputs.values() if wanted.required and wanted.name not in fed]
    if path.stem in inputs or len(unfed) == 1:
        return {path.stem if path.stem in inputs else unfed[0]: content}
    raise BadInput(f"{path} does not say which input it is for. Use --feed NAME={path} with one of: {_listed(inputs)}.")


def _read_protobuf(path: Path, inputs: Mapping[str, Input], is_sequence: bool) -> Value | dict[str, Value]:
    [(name, value)] = read_tensor_proto(path, is_sequence).items()
    return {name: value} if name in inputs else value


def read_tensor_proto(path: Path, is_sequence: bool = False) -> dict[str, Value]:
    """The one value in an ONNX .pb file, under its own name or else the file's."""
    # Imported here, so that opening a model of another format does not wait for them.
    from google.protobuf.message import DecodeError
    from onnx import SequenceProto, TensorProto, numpy_helper

    data = read_tensor_bytes(path)
    try:
        message = SequenceProto.FromString(data) if is_sequence else TensorProto.FromString(data)
        tensors = message.tensor_values if isinstance(message, SequenceProto) else [message]
        if any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors):
            raise BadInput(f"{path} keeps its data in another file. Save the tensor with its data inside.")
        values = [numpy_helper.to_array(tensor) for tensor in tensors]
    except (DecodeError, ValueError, TypeError, KeyError):
        raise BadInput(f"{path} is not an ONNX TensorProto, or is cut short. Save it again.") from None
    value = as_value(values) if is_sequence else values[0]
    return {message.name or path.name: value}


def _fitted(value: Value, wanted: Input, path: Path, notices: list[str]) -> Value:
    if wanted.kind == "sequence":
        if not value.ndim:
            raise BadInput(f'"{wanted.name}" in {path} is one number, but the model takes a {wanted}.')
        return as_value([_cast(np.asarray(item), wanted, path, notices) for item in value])
    if not wanted.accepts_shape(value.shape):
        shape = format_index(value.shape)
        hint = " It may lack the batch axis." if wanted.accepts_shape((1, *value.shape)) else ""
        raise BadInput(f'"{wanted.name}" in {path} has shape {shape}, but the model takes {wanted}.{hint}')
    return _cast(wanted.convert(value), wanted, path, notices)


def _cast(value: Value, wanted: Input, path: Path, notices: list[str]) -> Value:
    """Floats may be rounded; no other cast may change a number."""
    dtype = wanted.dtype
    if dtype is None or value.dtype == dtype:
        return value
    if dtype.kind == "O" and value.dtype.kind in "US":
        return value.astype(str).astype(object)
    refusal = f'"{wanted.name}" in {path} is {dtype_name(value)}, but the model takes {wanted}'
    if dtype.kind == "O" or value.dtype.kind in "OUS" or (value.dtype.kind == "c" and dtype.kind != "c"):
        raise BadInput(f"{refusal}. Save it with that dtype.")
    numbers = widened(value)
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        back = widened(cast)
        changed = np.isfinite(numbers) & ~np.isfinite(back) if is_inexact(dtype.name) else back != numbers
    if changed.any():
        raise BadInput(f"{refusal}, which cannot hold {numbers[changed].flat[0]}. Save it with that dtype.")
    notice = f'"{wanted.name}" in {path} was cast from {value.dtype.name} to {dtype.name}.'
    if value.dtype.name != dtype.name and notice not in notices:
        notices.append(notice)
    return cast


def _listed(inputs: Mapping[str, Input]) -> str:
    return ", ".join(wanted.name for wanted in inputs.values() if wanted.required) or "none"
