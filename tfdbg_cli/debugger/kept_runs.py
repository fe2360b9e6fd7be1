"""The recent runs that `runs`, `history` and `diff` can go back to, in bounded memory."""

import time
from collections import deque
from itertools import count, repeat
from typing import NamedTuple

from tfdbg_cli.trace.garbage import DroppedRuns, bytes_outside_store
from tfdbg_cli.trace.run import Run, RunKind

_MAX_RUNS = 200
_MAX_TENSORS = 100_000
_OLD_VALUES_BYTES = 128 << 20
_ALWAYS_KEPT_RUNS = 2


class PassedRun(NamedTuple):
    """What is remembered of every recent run, kept or not, so that `runs` can show how far a running job has come."""

    number: int
    kind: RunKind
    step: int | None
    label: str | None
    ended: float  # seconds since 1970


def note_passed(passed: deque[PassedRun], run: Run) -> None:
    """Add a run that has ended. The repeats that were reported with it get its time, which is at most a moment late."""
    kind, step, *rest = run.kind, run.step, run.label, time.time()
    if run.repeats > 1:
        numbers = range(run.number - min(run.repeats, _MAX_RUNS) + 1, run.number)
        steps = count(step - len(numbers)) if step and kind is RunKind.TRAINING else repeat(step)
        # This makes each tuple without a call of Python code, which would cost a tiny run a few percent.
        rows = zip(numbers, repeat(kind), steps, *map(repeat, rest), strict=False)
        passed.extend(map(tuple.__new__, repeat(PassedRun), rows))
    passed.append(tuple.__new__(PassedRun, (run.number, kind, step, *rest)))


def make_room(runs: list[Run], garbage: DroppedRuns) -> None:
    """Make room for a new run. Drop the oldest runs, and shrink the values of the others to fit the budget."""
    room, tensors = _OLD_VALUES_BYTES, 0
    for age, run in enumerate(reversed(runs), start=1):
        room -= bytes_outside_store(run)
        tensors += len(run.tensors)
        if age >= _ALWAYS_KEPT_RUNS and (age >= _MAX_RUNS or tensors > _MAX_TENSORS or room < 0):
            for dropped in runs[: len(runs) - age + 1]:
                dropped.store.shrink_to(0)
                garbage.add(dropped)
            del runs[: len(runs) - age + 1]
            return
        run.store.shrink_to(0 if run.replay else max(room, 0))
        room -= run.store.used
