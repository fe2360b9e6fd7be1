"""What the debugger does between one stop and the next."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.model import Execution, Node, Tensor


class Stop(Enum):
    RUN_START = auto()
    NODE = auto()
    RUN_END = auto()
    NO_PROGRAM = auto()  # a recording, or a program that has ended


@dataclass
class FilterSearch:
    """The progress of `run -f` through one run."""

    name: str
    exclude: re.Pattern[str] | None = None
    passed: bool = False
    worked: bool = False
    error: str | None = None


@dataclass
class StopCondition:
    """Besides what is asked for here, a watched run stops at a breakpoint and at an exception."""

    level: Level = Level.VALUES
    unwatched_runs: int = 0  # to let by first
    watched_runs: int = 0  # to let by next
    at_start: bool = False
    at_end: bool = True
    at_fault: bool = True
    at_node: Callable[[Execution], bool] | None = None
    search: FilterSearch | None = None
    selects: Callable[[Node, Tensor], bool] | None = None
    profile: bool = False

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
