"""The parts of a program that tfdbg did not see. A verdict names them, so that none of them passes as healthy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tfdbg_cli.core.streams import print_to_stderr


@dataclass(frozen=True)
class Unseen:
    """One such part. If it belongs to a run, give it to `Run.missed`; if not, to `report_unseen`."""

    part: str  # a few words that follow "Not seen:", such as "a child process"
    reason: str  # whole sentences that say why, and what the user can do
    cut_short: bool = False  # results went unchecked that tfdbg set out to check, so "healthy" becomes "unchecked"


_collectors: dict[object, list[Unseen]] = {}


def note_unseen(unseen: Unseen) -> None:
    """Add a part that belongs to no run to the verdict on the whole program."""
    for collected in list(_collectors.values()):
        if unseen not in collected:
            collected.append(unseen)


def report_unseen(unseen: Unseen) -> None:
    """As `note_unseen`, and warn of it at once."""
    note_unseen(unseen)
    warn(unseen.reason)


def warn(text: str) -> None:
    """Issue a warning that cannot end the program, even one that turns warnings into errors."""
    try:
        warnings.warn(f"tfdbg: {text}", stacklevel=3)
    except UserWarning as warning:
        print_to_stderr(str(warning))


@contextmanager
def collecting_unseen(collected: list[Unseen]) -> Iterator[None]:
    """Append to the list whatever any thread reports during the block."""
    key = object()
    _collectors[key] = collected
    try:
        yield
    finally:
        del _collectors[key]
