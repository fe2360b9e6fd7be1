"""Where one rank of a job was at one moment."""

from dataclasses import dataclass
from enum import StrEnum, auto

from tfdbg_cli.trace.source import Frame

STALL_SECONDS = 2.0  # a rank that starts no run and no collective for this long has stalled


class Activity(StrEnum):
    """Recordings store these words."""

    RUNNING = auto()
    PAUSED = auto()  # tfdbg holds it
    ENDED = auto()
    FAILED = auto()  # it raised, or exited with a status other than 0


@dataclass(frozen=True)
class Collective:
    """A call that cannot return until other ranks make theirs."""

    name: str  # such as "all_reduce"
    members: tuple[int, ...] = ()  # the ranks that take part; empty if all do
    group: str = ""  # the process group's name, which is the same on each member
    sequence: int | None = None  # which of the group's collectives it is, where the framework counts them
    operands: str = ""  # such as "Float[4,8]", where every member must give the same
    repeats: int = 0  # how many of the rank's recent collectives had this name and these operands


@dataclass(frozen=True)
class RankState:
    rank: int
    world_size: int = 1  # 0 if it is not known
    step: int | None = None
    frame: Frame | None = None  # the innermost line of the user's code, on the main thread
    collective: Collective | None = None  # the one that it waits in
    activity: Activity = Activity.RUNNING
    stalled: float = 0.0  # seconds since it last started a run or a collective
    time: float = 0.0  # when this was so, in seconds since 1970
    silent: float = 0.0  # if the rank has stopped reporting, for how many seconds: this is then its last known state
