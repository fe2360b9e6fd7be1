"""Saves the last comparison beside a recording's runs, and makes it again when the recording is opened."""

from collections.abc import Sequence
from dataclasses import replace

from tfdbg_cli.analysis.diff.comparison import Comparison, Side
from tfdbg_cli.analysis.diff.search import compare
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.comparisons import SavedComparison, SavedSide, read_comparison, side_location, write_comparison
from tfdbg_cli.recording.evidence import FaultTest
from tfdbg_cli.recording.saving import save_runs
from tfdbg_cli.trace.run import Run


def save_comparison(
    location: str, comparison: Comparison, shown: Run, is_fault: FaultTest, *, values: bool, source: bool
) -> None:
    """Call after the recording is written. It has all the values of `shown`, so that run is not written again."""
    sides = []
    for side in comparison.sides:
        run = side.run
        if run is not shown:
            save_runs(side_location(location, side.label), [run], run, is_fault, values=values, source=source)
        description = side.description if source else f"side {side.label}"
        sides.append(SavedSide(description, run.number, run.rank, run is not shown))
    # A reason can quote a path or an exception's message.
    unseen = [part if values and source else replace(part, reason="") for part in comparison.unseen]
    tolerance, verdict = comparison.tolerance, comparison.verdict.value
    write_comparison(
        location, SavedComparison(sides, tolerance.rtol, tolerance.atol, verdict, _blamed(comparison), unseen)
    )


def reopen_comparison(location: str, runs: Sequence[Run]) -> Comparison | None:
    """None if the recording holds no comparison. Raises Unsupported if too little was saved to compare again."""
    if (found := read_comparison(location, runs)) is None:
        return None
    saved, (first, second) = found
    answer = f'"{saved.verdict}"' + (f", at {saved.node}" if saved.node else "")
    a, b = Side("A", saved.sides[0].description, first), Side("B", saved.sides[1].description, second)
    try:
        comparison = compare(a, b, Tolerance(saved.rtol, saved.atol))
    except Unsupported as error:
        raise Unsupported(f"The saved comparison's answer was {answer}. It cannot be made again: {error}") from None
    for part in saved.unseen:
        comparison.missed(part)
    if (comparison.verdict.value, _blamed(comparison)) != (saved.verdict, saved.node):
        reason = f"When it was saved, the answer was {answer}. Trust that one: a recording cannot be run again."
        comparison.missed(Unseen("what was not saved", reason, cut_short=saved.verdict != "same"))
    return comparison


def _blamed(comparison: Comparison) -> str | None:
    execution = comparison.node_of(comparison.origin) if comparison.origin else None
    return execution.node.name if execution else None
