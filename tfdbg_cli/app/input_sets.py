"""Runs `check` or `diff` on each input of a set, and keeps the outcome of only the worst one."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.analysis.input_sets import Blame, InputSet
from tfdbg_cli.app.cli.progress import progress_on_stderr
from tfdbg_cli.core.errors import BadArguments, TfdbgError
from tfdbg_cli.core.progress import progress_step
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import size_in_bytes

Feed = TypeVar("Feed")
Checked = tuple[Run | None, Finding]

_MOST_WAITING_BYTES = 4 << 20
_SEVERITY = {Verdict.HEALTHY: 0, Verdict.SAME: 0, Verdict.UNCHECKED: 1, Verdict.ERROR: 3}  # any other fault is 2


def check_each(
    feeds: Iterable[tuple[str, Feed]], total: int | None, check: Callable[[Feed], Checked], notes: Sequence[str] = ()
) -> Checked:
    """The run and the finding of the worst input. Each feed comes with its name, and `total` is their number if known.

    An input that raises is worse than one with a NaN, and among those, the more of the results it spoils the worse.
    """
    walk = _Walk("Checking the inputs", total)
    worst: Checked = None, Finding(Verdict.HEALTHY)
    with progress_on_stderr():
        for name, feed in feeds:
            with walk.step(name):
                run, finding = check(feed)
            if finding.is_fault:
                walk.inputs.add_fault(name, [Blame(origin) for origin in finding.to_json()["origins"][:1]])
            severity = _spoiled_share(run) if finding.is_fault else len(finding.warnings)
            if walk.is_worst(name, finding.verdict, severity, finding.unseen, [run]):
                worst = run, finding
            del run, finding  # or their values would stay in memory beside those of the next input
    run, finding = worst
    inputs = walk.conclusion()
    if finding.verdict is Verdict.HEALTHY and not finding.warnings:
        inputs.worst = inputs.worst_index = None
    return run, replace(finding, inputs=inputs, notes=[*finding.notes, *notes]).with_unseen(list(walk.unseen.values()))


def compare_each(
    feeds: Iterable[tuple[str, Feed]],
    total: int | None,
    compare: Callable[[Feed], Comparison],
    notes: Sequence[str] = (),
) -> Comparison:
    """The comparison on the input with the largest error. The arguments are as for `check_each`."""
    walk = _Walk("Comparing on the inputs", total)
    warnings: list[str] = []
    with progress_on_stderr():
        for name, feed in feeds:
            with walk.step(name):
                found = compare(feed)
                if found.verdict in (Verdict.DIVERGE, Verdict.ERROR):
                    walk.inputs.add_fault(name, found.blames(), None if found.failure else found.error)
            if walk.is_worst(name, found.verdict, found.error, found.unseen, [side.run for side in found.sides]):
                worst = found
            warnings = warnings or [f"On {name}, in {warning}" for warning in found.warnings]
            del found
    inputs = walk.conclusion()
    worst.inputs, worst.warnings = inputs, worst.warnings or warnings
    worst.notes += notes
    for unseen in walk.unseen.values():
        worst.missed(unseen)
    return worst


class _Walk:
    """Counts the inputs, shows the progress, and frees each input's runs."""

    def __init__(self, label: str, total: int | None) -> None:
        self.inputs = InputSet()
        self.unseen: dict[str, Unseen] = {}  # one for each part, from any input
        self._label, self._total = label, total
        self._worst = (-1, 0.0)
        self._waiting_bytes = 0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        # A run is full of reference cycles, and the garbage collector counts objects, not bytes.
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._waiting_bytes = 0
            gc.collect()
        try:
            with progress_step(self._label, self.inputs.count, self._total):
                self.inputs.count += 1
                yield
        except TfdbgError as error:
            if name in str(error):
                raise
            raise type(error)(f"On {name}: {error}") from None
        except Exception as error:
            error.add_note(f"The input was {name}.")
            raise

    def is_worst(
        self, name: str, verdict: Verdict, severity: float, unseen: Iterable[Unseen], runs: Iterable[Run | None]
    ) -> bool:
        """Note an input's outcome, and say whether it is worse than all before it."""
        self.inputs.unchecked += verdict is Verdict.UNCHECKED
        self.unseen = {missed.part: missed for missed in unseen} | self.unseen
        self._waiting_bytes += sum(map(_bytes_held, filter(None, runs)))
        rank = _SEVERITY.get(verdict, 2), severity
        if rank <= self._worst:
            return False
        self._worst, self.inputs.worst, self.inputs.worst_index = rank, name, self.inputs.count - 1
        return True

    def conclusion(self) -> InputSet:
        if not self.inputs.count:
            raise BadArguments("The set of inputs is empty. If it is a generator, it may have been used already.")
        return self.inputs


def _bytes_held(run: Run) -> int:
    values = (tensor.cached_value for tensor in (*run.stored(), *run.tensors, *run.results))
    return sum(size_in_bytes(value) for value in values if value is not None)


def _spoiled_share(run: Run | None) -> float:
    results = run.results if run else []
    spoiled = sum(stats.nan + stats.inf for result in results if (stats := result.statistics()))
    return spoiled / max(sum(math.prod(result.shape) for result in results), 1)
