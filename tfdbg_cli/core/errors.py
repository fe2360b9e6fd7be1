"""Expected failures. Each message states the problem and the next step; only bugs show tracebacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath


class TfdbgError(Exception):
    """tfdbg could not do what was asked, and the message says why."""


class UnknownCommand(TfdbgError):
    """No command has that name."""


class BadArguments(TfdbgError):
    """A command's arguments do not parse, or name nothing."""


class BadInput(TfdbgError):
    """A model, feed, recording or other file cannot be used."""


class Unsupported(TfdbgError):
    """The runtime, or the place where it is stopped, cannot serve the request."""


class ValueMissing(TfdbgError):
    """A tensor's value was not kept and cannot be recomputed."""


def describe_exception(error: BaseException) -> str:
    """An exception as the last line of a traceback gives it. A TfdbgError is only its message."""
    return str(error) if isinstance(error, TfdbgError) else f"{type(error).__name__}: {error}"


def causes(error: BaseException | None) -> list[BaseException]:
    """An exception, and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


@contextmanager
def writing(path: PurePath) -> Iterator[None]:
    """Turn an OSError into a message that names the file, which the error for a full disk does not."""
    try:
        yield
    except OSError as error:
        raise BadArguments(f"Cannot write {path}: {error.strerror or error}.") from None
