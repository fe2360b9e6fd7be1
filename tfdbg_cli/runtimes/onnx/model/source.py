"""Where a model's bytes are."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.trace.values import Value

# Only large data files stay mapped, since reading a mapped file that has been truncated kills the process.
_MAPPED_FROM_BYTES = 256 << 20
# The usual names of a model's data file, so that it can be opened before the model, which has its real name, is read.
_DATA_SUFFIXES = (".data", "_data")
# A file that is held open can be read after it is deleted or moved. On Windows, it would forbid both to the program.
HOLDS_FILES = os.name != "nt"


class OpenFile:
    """A file that is kept open, except on Windows. Reading it raises BadInput once it has been overwritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0) if HOLDS_FILES else None
        if self._file:
            weakref.finalize(self, self._file.close)
        self._state = self._current_state()
        self.size = self._state[0]
        self._mapping: mmap.mmap | None = None

    def view(self) -> memoryview:
        """The whole file, mapped for as long as the view lives."""
        return memoryview(self._map() if self.size else b"")

    def read(self, offset: int, length: int) -> Value:
        """Bytes in an array that is aligned for any dtype."""
        if self._file and self.size >= _MAPPED_FROM_BYTES and offset % 4 == 0:
            self._mapping = self._mapping or self._map()
            return np.frombuffer(self._mapping, np.uint8, length, offset)
        return self.copy(offset, length)

    def copy(self, offset: int, length: int) -> Value:
        return np.frombuffer(self.view(), np.uint8, length, offset).copy()

    def is_in_place(self) -> bool:
        """Whether its path still leads to the same bytes."""
        with suppress(OSError, BadInput), self._descriptor() as descriptor:
            same = os.path.samestat(self.path.stat(), os.fstat(descriptor))
            return same and self._current_state() == self._state
        return False

    def _map(self) -> mmap.mmap:
        self._require_unchanged()
        with self._descriptor() as descriptor:
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        if self._file:
            yield self._file.fileno()
        elif self.path.is_file():
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno()
        else:
            raise BadInput(f"{self.path} was deleted or moved after the session loaded it.")

    def _current_state(self) -> tuple[int, int]:
        with self._descriptor() as descriptor:
            status = os.fstat(descriptor)
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self._current_state() != self._state:
            raise BadInput(f"{self.path} was overwritten after the session loaded it. Make the session again.")


class ModelSource:
    """A model file with its folder, or a model's bytes. Making one reads nothing and never raises."""

    def __init__(self, model: str | os.PathLike[str] | bytes, folder: Path | None = None) -> None:
        self._bytes = model if isinstance(model, bytes) else None
        self.path = None if isinstance(model, bytes) else Path(model).absolute()
        self.folder = self.path.parent if self.path else folder or Path.cwd()
        self.name = "The model" if isinstance(model, bytes) else os.fspath(model)
        self._files: dict[Path, OpenFile] = {}
        if self.path:
            for path in (Path(f"{self.path}{suffix}") for suffix in ("", *_DATA_SUFFIXES)):
                with suppress(BadInput):
                    self._files[path] = self._open(path, self.name)

    def view(self) -> memoryview:
        return memoryview(self._bytes) if self._bytes is not None else self._model_file().view()

    def read(self, offset: int, length: int) -> Value:
        if self._bytes is not None:
            return np.frombuffer(self._bytes, np.uint8, length, offset).copy()
        return self._model_file().copy(offset, length)

    def loadable(self) -> str | bytes:
        """What to give a runtime so that it loads this model again."""
        if self._bytes is not None:
            return self._bytes
        return str(self.path) if self._model_file().is_in_place() else self.view().tobytes()

    def data_file(self, location: str) -> OpenFile:
        """A file of external data, which must lie in the model's folder."""
        path = self.folder / location
        if not self._is_inside(location):
            raise BadInput(
                f'{self.name} keeps weights in "{location}", which is outside its folder. '
                "Save the model again with its data beside it."
            )
        file = self._open(path, f'"{location}", which holds weights of {self.name},')
        # Some models have a file for each weight, which is more than a process may keep open.
        if file.size >= _MAPPED_FROM_BYTES:
            self._files[path] = file
        return file

    def _is_inside(self, location: str) -> bool:
        if "\0" in location or PureWindowsPath(location).anchor:
            return False
        # A model hub's cache links the model and its data into one folder of blobs.
        homes = [self.folder.resolve(), *([self.path.resolve().parent] if self.path else [])]
        spelt_inside = Path(os.path.normpath(location)).parts[:1] != ("..",)
        return spelt_inside and any(map(Path(os.path.realpath(self.folder / location)).is_relative_to, homes))

    def _model_file(self) -> OpenFile:
        assert self.path
        return self._open(self.path, self.name)

    def _open(self, path: Path, description: str) -> OpenFile:
        if path in self._files:
            return self._files[path]
        try:
            if not path.is_file():
                raise BadInput(f"{description} {'is not a file' if path.exists() else 'does not exist'}.")
            return OpenFile(path)
        except OSError as error:
            raise BadInput(f"{description} cannot be read: {error.strerror}.") from None
