"""Reads tensors from the files that people keep them in. No format here can run code."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.trace.values import Value, as_value

Content = Value | dict[str, Value]

MOST_BYTES = 8 << 30
MOST_JSON_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_SAFETENSORS_KINDS = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


def load_tensor_file(path: Path) -> Content:
    """One tensor, or several by name. Raises BadInput."""
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise BadInput(f"{path} is not a kind of tensor file that tfdbg reads. Use one of: {', '.join(_READERS)}.")
    with _opened(path, MOST_JSON_BYTES if suffix == ".json" else MOST_BYTES) as file:
        try:
            content = _READERS[suffix](file)
        except _READ_ERRORS as error:
            raise BadInput(f"{path} cannot be read as {suffix}: {str(error).rstrip('.')}.") from None
    if isinstance(content, dict) and not content:
        raise BadInput(f"{path} holds no tensors.")
    return content


def read_tensor_bytes(path: Path) -> bytes:
    """The bytes of a tensor file in some other format, with the same checks."""
    with _opened(path, MOST_BYTES) as file:
        return file.read()


def refuse_placeholder(name: str, start: bytes) -> None:
    """Raise BadInput if a file that starts with these bytes is empty or is a Git LFS pointer."""
    if not start:
        raise BadInput(f"{name} is empty. Save or fetch it again.")
    if start.startswith(_LFS_POINTER):
        raise BadInput(f"{name} is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")


def _opened(path: Path, limit: int) -> IO[bytes]:
    try:
        if not path.is_file():
            raise BadInput(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        if path.stat().st_size > limit:
            raise BadInput(f"{path} is larger than {limit >> 20:,} MiB, the limit for a {path.suffix} file.")
        with path.open("rb") as file:
            refuse_placeholder(str(path), file.read(len(_LFS_POINTER)))
        return path.open("rb")
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def _npy(file: IO[bytes]) -> Value:
    # numpy allocates whatever the header asks for, so the header is read first.
    if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
        raise ValueError("numpy.save did not write it")
    is_version_1 = file.read(2) == b"\1\0"
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code. Save an array of numbers or strings")
    if dtype.kind not in "biufcUS":
        raise ValueError(f"its dtype, {dtype}, is not a number. For bfloat16 and float8, use .safetensors")
    if math.prod(shape) * dtype.itemsize > MOST_BYTES:
        raise ValueError(f"shape {list(shape)} is past the limit of {MOST_BYTES >> 30} GiB")
    file.seek(0)
    value = np.lib.format.read_array(file, allow_pickle=False)
    return np.asarray(value, dtype.newbyteorder("="), order="C")


def _npz(file: IO[bytes]) -> Content:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
        return {name.removesuffix(".npy"): _npy(archive.open(name)) for name in archive.namelist()}


def safetensors_dtype(code: str) -> np.dtype[np.generic]:
    """Raises TypeError for a dtype that numpy cannot hold."""
    import ml_dtypes  # noqa: F401 (teaches numpy the names of bfloat16 and float8)

    return np.dtype(_SAFETENSORS_DTYPES.get(code) or _SAFETENSORS_KINDS.get(code[0], code[0]) + code[1:])


def _safetensors(file: IO[bytes]) -> Content:
    import safetensors

    try:
        entries = safetensors.deserialize(file.read())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None

    return {
        name: np.frombuffer(entry["data"], safetensors_dtype(entry["dtype"])).reshape(entry["shape"])
        for name, entry in entries
    }


def _json(file: IO[bytes]) -> Content:
    try:
        data = json.loads(file.read(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{error.msg} at line {error.lineno}, column {error.colno}. "
            'Write it as {"name": [[1, 2], [3, 4]]}, with double quotes and no comment or trailing comma'
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply; a tensor has at most 64 axes") from None
    if isinstance(data, dict):
        return {name: _from_json(item, f'"{name}"') for name, item in data.items()}
    return _from_json(data, "the tensor")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result = {}
    for name, item in pairs:
        if name in result:
            raise ValueError(f'"{name}" is given twice')
        result[name] = item
    return result


def _from_json(data: object, name: str) -> Value:
    cells = np.array(data, object)
    flat = cells.reshape(-1).tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise ValueError(f"the rows of {name} differ in length, or it has more than 64 axes")
    if kinds <= {int, float, bool}:
        value = np.array(data)
        return value.astype(np.float64) if value.dtype == object else value
    # tfdbg's own JSON spells the non-finite numbers as strings.
    non_numbers = [item for item in flat if not isinstance(item, int | float) and item not in ("nan", "inf", "-inf")]
    if not non_numbers:
        return cells.astype(np.float64)
    if kinds == {str}:
        return as_value(cells)
    raise ValueError(f"{name} holds {json.dumps(non_numbers[0])[:40]}, where a number should be")


_READERS: dict[str, Callable[[IO[bytes]], Content]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    ".json": _json,
}
# What the libraries above raise for a damaged file.
_READ_ERRORS = (
    *(ValueError, TypeError, OverflowError, EOFError, OSError, MemoryError, RuntimeError, SyntaxError),
    *(TokenError, zipfile.BadZipFile, zlib.error),
)
