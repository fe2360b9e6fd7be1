"""A profiler's event for a loop or a call spans those of its body, which must not be counted twice."""

from collections.abc import Iterable
from dataclasses import replace

from tfdbg_cli.trace.profile import Timing


def self_times(timings: Iterable[Timing]) -> list[Timing]:
    """Take from each of one thread's kernels the time of those that it called."""
    ordered = sorted(timings, key=lambda timing: (timing.start_us, -timing.duration_us))
    own = [timing.duration_us for timing in ordered]
    enclosing: list[tuple[int, float]] = []  # a position, and when that kernel ends
    for position, timing in enumerate(ordered):
        while enclosing and enclosing[-1][1] <= timing.start_us:
            enclosing.pop()
        if enclosing:
            own[enclosing[-1][0]] -= timing.duration_us
        enclosing.append((position, timing.start_us + timing.duration_us))
    return [replace(timing, duration_us=max(micros, 0.0)) for timing, micros in zip(ordered, own, strict=True)]
