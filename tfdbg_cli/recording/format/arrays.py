"""Values in uncompressed .npz files, whose members are aligned so that they can be mapped into memory."""

import hashlib
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, cast

import ml_dtypes  # noqa: F401 (teaches numpy the names of bfloat16 and float8)
import numpy as np

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.folder import Folder, reason
from tfdbg_cli.recording.format.layout import DATA_FILE
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.values import Value, as_value, dtype_name, size_in_bytes

_ALIGNMENT = 64
_ZIP_HEADER_BYTES, _ZIP64_BYTES, _PADDING_FIELD = 30, 20, 0xD935
_BYTES_AROUND_A_MEMBER = 320
# A larger value's checksum is not verified, since that would read all of it just to show a few elements.
_LARGEST_CHECKED_BYTES = 64 << 20


@lru_cache(maxsize=256)
def numeric_dtype(name: str) -> np.dtype[Any] | None:
    """The dtype with this name. None for strings, sequences, and any name that would make numpy read pointers."""
    try:
        dtype = np.dtype(name) if name.isidentifier() and name.startswith(_NUMERIC_NAMES) else None
    except TypeError:
        return None
    return dtype if dtype is not None and dtype.name == name else None


_NUMERIC_NAMES = ("bool", "int", "uint", "float", "bfloat", "complex")


def bytes_on_disk(tensor: Tensor) -> int:
    """An estimate of the room that a tensor's value takes in a file. It does not load the value."""
    if (dtype := numeric_dtype(tensor.dtype)) is not None:
        return math.prod(tensor.shape) * dtype.itemsize + _BYTES_AROUND_A_MEMBER
    held = tensor.cached_value
    if held is None:
        return math.prod(tensor.shape) * _BYTES_AROUND_A_MEMBER
    text = sum(len(item) for item in held.flat if isinstance(item, str | bytes))
    return size_in_bytes(held) + text + 2 * _BYTES_AROUND_A_MEMBER


def digest_of(values: Sequence[Value]) -> bytes:
    """The SHA-256 that identifies an op's inputs in a Rerun."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(f"{dtype_name(value)}{list(value.shape)}".encode())
        if value.dtype.kind not in "OUST":
            digest.update(little_endian_bytes(value))
    return digest.digest()


def little_endian_bytes(array: Value) -> memoryview:
    ordered = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
    return np.ascontiguousarray(ordered).reshape(-1).view(np.uint8).data


class CannotStore(Exception):
    """A value holds objects that only pickle could keep."""


class ValueWriter:
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        self._file = file
        self._archive = archive

    def add(self, member: str, value: Value) -> pb.Value:
        """Store a value under an ASCII name, and return a message that says where it is. Raises CannotStore."""
        name = dtype_name(value)
        if numeric_dtype(name) is not None:
            return pb.Value(array=self._array(member, value))
        if name == "none":
            return pb.Value()
        if name == "sequence":
            items = [self._item(f"{member}.{position}", item) for position, item in enumerate(value)]
            return pb.Value(sequence=pb.Values(items=items))
        return pb.Value(text=self._text(member, value))

    def _item(self, member: str, item: object) -> pb.Value:
        if not isinstance(item, dict):
            return self.add(member, as_value(item))
        keys, values = np.array(list(item)), np.array(list(item.values()))
        return pb.Value(mapping=pb.Values(items=[self.add(f"{member}.keys", keys), self.add(member, values)]))

    def _text(self, member: str, value: Value) -> pb.Text:
        items = value.reshape(-1).tolist()
        binary = any(isinstance(item, bytes) for item in items)
        if not all(isinstance(item, bytes if binary else str) for item in items):
            raise CannotStore
        encoded = items if binary else [item.encode("utf-8", "surrogatepass") for item in items]
        data = self._array(member, np.frombuffer(b"".join(encoded), np.uint8))
        ends = np.cumsum([len(item) for item in encoded], dtype=np.int64).reshape(value.shape)
        return pb.Text(data=data, ends=self._array(f"{member}.ends", ends), binary=binary)

    def _array(self, member: str, array: Value) -> pb.Array:
        name, raw = dtype_name(array), little_endian_bytes(array)
        header = _npy_header(name, array.shape)
        info = zipfile.ZipInfo(f"{member}.npy")
        large = len(raw) > zipfile.ZIP64_LIMIT // 2
        start = self._file.tell() + _ZIP_HEADER_BYTES + len(info.filename) + 4 + large * _ZIP64_BYTES
        padding = -start % _ALIGNMENT
        info.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
        with self._archive.open(info, "w", force_zip64=large) as content:
            offset = self._file.tell()
            content.write(header)
            content.write(raw)
        info.extra = b""  # the directory at the end need not repeat the padding
        length = len(header) + len(raw)
        return pb.Array(member=member, offset=offset, length=length, crc32=info.CRC, dtype=name, shape=array.shape)


@lru_cache(maxsize=4096)
def _npy_header(name: str, shape: tuple[int, ...]) -> bytes:
    dtype = np.dtype(name)
    descr = dtype.newbyteorder("<").str if dtype.type.__module__ == "numpy" else f"<u{dtype.itemsize}"
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


class _Unseekable:
    """Keeps zipfile from going back to patch each member's header, which would flush the file every time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._written = 0

    def write(self, data: bytes) -> int:
        self._file.write(data)
        self._written += len(data)
        return len(data)

    def tell(self) -> int:
        return self._written

    def flush(self) -> None:
        pass


@contextmanager
def create_value_file(folder: Folder, name: str) -> Iterator[ValueWriter]:
    with folder.create(name) as file:
        stream = cast(IO[bytes], _Unseekable(file))
        with zipfile.ZipFile(stream, "w") as archive:
            yield ValueWriter(stream, archive)


def read_value(folder: Folder, file: str, stored: pb.Value, what: str) -> Value:
    """Read a stored value. If that fails, raise ValueMissing with a message that calls the value `what`."""
    try:
        if not DATA_FILE.fullmatch(file):
            raise ValueError(file)
        return as_value(_read(folder, file, stored))
    except FileNotFoundError:
        raise ValueMissing(
            f"The value of {what} is no longer in the recording ({file} is gone). A larger --budget keeps more."
        ) from None
    except OSError as error:
        raise ValueMissing(f"Cannot read the value of {what} from {file}: {reason(error)}.") from None
    except (ValueError, TypeError, OverflowError):
        raise ValueMissing(f"The value of {what} is lost: {file} in {folder.location} is damaged.") from None


def _read(folder: Folder, file: str, stored: pb.Value) -> object:
    match stored.WhichOneof("kind"):
        case "array":
            return _read_array(folder, file, stored.array)
        case "text":
            return _read_text(folder, file, stored.text)
        case "sequence":
            return as_value([_read(folder, file, item) for item in stored.sequence.items])
        case "mapping":
            keys, values = (np.asarray(_read(folder, file, item)).tolist() for item in stored.mapping.items)
            return dict(zip(keys, values, strict=True))
    return np.asarray(None)


def _read_array(folder: Folder, file: str, array: pb.Array) -> Value:
    dtype = numeric_dtype(array.dtype)
    content = folder.view(file, array.offset, array.length)
    if dtype is None or len(content) != array.length:
        raise ValueError(array.member)
    header_length = array.length - math.prod(array.shape) * dtype.itemsize
    if header_length < 0 or (array.length <= _LARGEST_CHECKED_BYTES and zlib.crc32(content) != array.crc32):
        raise ValueError(array.member)
    return np.frombuffer(content[header_length:], dtype).reshape(tuple(array.shape))


def _read_text(folder: Folder, file: str, text: pb.Text) -> Value:
    data, ends = _read_array(folder, file, text.data).tobytes(), _read_array(folder, file, text.ends)
    stops = ends.reshape(-1).tolist()
    items = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    strings = items if text.binary else [item.decode("utf-8", "surrogatepass") for item in items]
    return np.array(strings, object).reshape(ends.shape)
