"""A folder on this machine or behind an fsspec URL. Either way, a failure is an OSError."""

from __future__ import annotations

import mmap
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tfdbg_cli.core.errors import BadInput, describe_exception

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")


class Folder(ABC):
    """The storage under a recording. Making the object touches nothing, and every failure is an OSError."""

    location: str  # the path or URL to show in messages

    @abstractmethod
    def child(self, name: str) -> Folder: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The names of the files and folders in it. Empty if it does not exist."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def view(self, name: str, offset: int, length: int) -> memoryview:
        """Part of a file, mapped into memory where that can be done. Shorter if the file ends first."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file that appears whole when the block ends, or not at all."""

    @abstractmethod
    def claim(self, name: str, content: bytes) -> None:
        """Make the folder and its first file. Raises FileExistsError if another process already has."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)


def open_folder(location: str | os.PathLike[str]) -> Folder:
    text = os.fspath(location).removeprefix("file://")
    if not text or "\0" in text:
        raise BadInput(f'"{location}" names no folder.')
    if not _URL.match(text):
        # Absolute, since the program may change its working directory.
        return _LocalFolder(Path(os.path.expanduser(text)).absolute(), text)
    import fsspec  # slow to load, and most recordings are local

    try:
        filesystem, path = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise BadInput(f"Cannot use {text}: {error}. Give a folder, or a URL of an installed fsspec store.") from None
    return _RemoteFolder(filesystem, path.rstrip("/"), text.rstrip("/"))


class _LocalFolder(Folder):
    def __init__(self, path: Path, location: str) -> None:
        self._path = path
        self.location = location

    def child(self, name: str) -> Folder:
        return _LocalFolder(self._path / name, os.path.join(self.location, name))

    def names(self) -> list[str]:
        try:
            return os.listdir(self._path)
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def view(self, name: str, offset: int, length: int) -> memoryview:
        with open(self._path / name, "rb") as file:
            if offset + length > os.fstat(file.fileno()).st_size or not length:
                return memoryview(b"")
            # A map holds a descriptor open, so thousands of small values are read instead.
            if length < 1 << 22:
                file.seek(offset)
                return memoryview(file.read(length))
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))[offset : offset + length]

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        partial = self._path / f"{name}.partial"
        try:
            with open(partial, "wb") as file:
                yield file
            partial.replace(self._path / name)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def claim(self, name: str, content: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        (self._path / name).touch(exist_ok=False)
        try:
            self.write(name, content)
        except BaseException:
            self.remove(name)
            raise

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class _RemoteFolder(Folder):
    def __init__(self, filesystem: Any, path: str, location: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self.location = location

    def child(self, name: str) -> Folder:
        return _RemoteFolder(self._filesystem, f"{self._path}/{name}", f"{self.location}/{name}")

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), _as_os_errors():
            self._filesystem.invalidate_cache(self._path)
            paths = [path.rstrip("/") for path in self._filesystem.ls(self._path, detail=False)]
            return [path.rpartition("/")[2] for path in paths if path != self._path]
        return []

    def read(self, name: str) -> bytes:
        with _as_os_errors():
            return bytes(self._filesystem.cat_file(f"{self._path}/{name}"))

    def view(self, name: str, offset: int, length: int) -> memoryview:
        with _as_os_errors():
            return memoryview(self._filesystem.cat_file(f"{self._path}/{name}", start=offset, end=offset + length))

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        # An object store shows an upload only once it is complete, and closing completes it.
        try:
            with _as_os_errors(), self._filesystem.open(f"{self._path}/{name}", "wb") as file:
                yield file
        except BaseException:
            with suppress(OSError):
                self.remove(name)
            raise

    def claim(self, name: str, content: bytes) -> None:
        with _as_os_errors():
            if self._filesystem.exists(f"{self._path}/{name}"):
                raise FileExistsError(name)
            # A store without folders has nothing to make, and would take this for a request for a new bucket.
            if not self._filesystem.async_impl:
                self._filesystem.makedirs(self._path, exist_ok=True)
        self.write(name, content)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._filesystem.rm_file(f"{self._path}/{name}")


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turn the exceptions of an object store's client, which differ for each store, into OSError."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(describe_exception(error)) from error


def reason(error: Exception) -> str:
    """Why an operation on a folder failed, worded as the end of a sentence."""
    text = (error.strerror or str(error)) if isinstance(error, OSError) else describe_exception(error)
    return text.rstrip(".")
