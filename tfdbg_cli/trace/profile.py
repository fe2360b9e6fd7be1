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


@dataclass(frozen=True, slots=True)
class Profile:
    wall_us: float  # of the profiled call, less any cost of capture
    timings: Sequence[Timing]
    method: str  # one line for the screen: whose profiler, on what program
    warm_up: bool = False  # a first call, which pays for compiling and allocating
