"""Turns a profiler's nested events into self times, so that a loop's or a call's body is not counted twice."""

from collections.abc import Iterable
from dataclasses import replace

from tfdbg_cli.trace.profile import Timing


def self_times(timings: Iterable[Timing]) -> list[Timing]:
    """Subtract from each kernel's duration those of the kernels that it called. All must be of one thread."""
    ordered = sorted(timings, key=lambda timing: (timing.start_us, -timing.duration_us))
    own = [timing.duration_us for timing in ordered]
    enclosing: list[tuple[int, float]] = []  # the position and end time of each kernel still running
    for position, timing in enumerate(ordered):
        while enclosing and enclosing[-1][1] <= timing.start_us:
            enclosing.pop()
        if enclosing:
            own[enclosing[-1][0]] -= timing.duration_us
        enclosing.append((position, timing.start_us + timing.duration_us))
    return [replace(timing, duration_us=max(micros, 0.0)) for timing, micros in zip(ordered, own, strict=True)]
