"""Where one rank of a job was at one moment."""

from dataclasses import dataclass
from enum import StrEnum, auto

from tfdbg_cli.core.collective import Collective
from tfdbg_cli.trace.source import Frame

STALL_SECONDS = 2.0  # a rank that starts no run and no collective for this long has stalled


class Activity(StrEnum):
    """Recordings store these words."""

    RUNNING = auto()
    PAUSED = auto()  # tfdbg holds it
    ENDED = auto()
    FAILED = auto()  # it raised, or exited with a status other than 0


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
    elsewhere: tuple[str, int] | None = None  # its host and process id, if it is running on another machine
