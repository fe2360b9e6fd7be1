"""What the debugger does between one stop and the next."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.model import Execution, Node, Tensor


class Stop(Enum):
    """Where the program is stopped."""

    RUN_START = auto()
    NODE = auto()
    RUN_END = auto()
    NO_PROGRAM = auto()  # a recording, or a program that has ended


@dataclass
class FilterSearch:
    """The progress of `run -f` through one run."""

    name: str
    exclude: re.Pattern[str] | None = None
    passed: bool = False  # some tensor passed the filter
    worked: bool = False  # the filter returned, without raising, for some tensor
    error: str | None = None


@dataclass
class StopCondition:
    """When to stop next, and how much to watch until then. A watched run also stops at a breakpoint or an exception."""

    level: Level = Level.VALUES
    unwatched_runs: int = 0  # how many runs go by unwatched first
    watched_runs: int = 0  # how many then go by watched, without a stop at their end
    at_start: bool = False
    at_end: bool = True
    at_fault: bool = True
    at_node: Callable[[Execution], bool] | None = None
    search: FilterSearch | None = None
    selects: Callable[[Node, Tensor], bool] | None = None  # the tensors to keep; None keeps all
    profile: bool = False
    retries: bool = False  # stop at the start of the held step, once it has been put back
    skips: bool = False  # go to the end of the held step, past any breakpoint, and drop its update
    passes_faults: bool = False  # a fault has been looked at, so do not stop for another until a run is healthy

    @classmethod
    def until_fault(cls) -> "StopCondition":
        return cls(Level.CHECK, at_end=False)

    @classmethod
    def detached(cls) -> "StopCondition":
        return cls(Level.UNWATCHED, at_end=False, at_fault=False)

    @property
    def is_open_ended(self) -> bool:
        """Whether the next stop may be many runs away."""
        return self.level > Level.UNWATCHED and (not self.at_end or self.unwatched_runs + self.watched_runs > 0)
