"""Assertions that fail with tfdbg's explanation. Under `pytest --tfdbg` they open the debugger first."""

from contextlib import ExitStack
from typing import Any

from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.origin.finding import Verdict
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.app.cli.check import summary
from tfdbg_cli.app.diff.comparison import PLAIN_SCREEN, compared, explanation
from tfdbg_cli.app.diff.objects import take
from tfdbg_cli.app.pytest.session import standing_aside

__all__ = ["assert_healthy", "assert_same"]


def assert_same(a: Any, b: Any, feed: Any = None, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Fail, naming the node where they part, unless both give the same results. The arguments are those of `diff`."""
    __tracebackhide__ = True
    with standing_aside() as watch, compared(a, b, feed, Tolerance(rtol, atol)) as comparison:
        if comparison.verdict is Verdict.SAME:
            return
        message = explanation(comparison)
        if watch:
            watch.show_comparison(comparison)
    raise AssertionError(message)


def assert_healthy(target: Any, feed: Any = None) -> None:
    """Fail, naming the origin, if a result holds a NaN or an accidental Inf, or if an op raises.

    `target` and `feed` are as for `diff`.
    """
    __tracebackhide__ = True
    with standing_aside() as watch, ExitStack() as cleanup:
        findings = ((run, find_fault(run)) for run in take(target, feed, None, cleanup).runs)
        run, finding = next((each for each in findings if each[1].is_fault), (None, None))
        if run is None or finding is None:
            return
        message = "\n".join(line.text.rstrip() for line in summary(finding, run, "the results", PLAIN_SCREEN))
        if watch:
            watch.show_run(run)
    raise AssertionError(message)
