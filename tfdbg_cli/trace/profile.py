"""Times as a runtime's own profiler reported them. Shapes, sizes and data flow come from the run's executions."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timing:
    """One kernel call. Its duration leaves out the kernels that it called, so durations can be summed."""

    kernel: str  # the runtime's name for it
    op: str
    nodes: tuple[str, ...]  # the nodes that it computed: several if fused, none if it cannot be mapped
    start_us: float
    duration_us: float
    thread: int = 0
    dtype: str = ""  # what it computes in, if the profiler says


@dataclass(frozen=True, slots=True)
class Profile:
    """The times of one call."""

    wall_us: float  # the time of the whole call, without the cost of capture
    timings: Sequence[Timing]
    method: str  # one line for the screen that says which profiler timed what
    warm_up: bool = False  # a first call, which pays for compiling and allocating
