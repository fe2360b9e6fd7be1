"""Assertions that fail with tfdbg's explanation. Under `pytest --tfdbg` they open the debugger first."""

from contextlib import ExitStack
from typing import Any

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.app.cli.check import summary
from tfdbg_cli.app.diff.comparison import PLAIN_SCREEN, compared, explanation
from tfdbg_cli.app.diff.objects import run_side
from tfdbg_cli.app.pytest.session import pytest_debugger_suspended

__all__ = ["assert_healthy", "assert_same"]


def assert_same(a: Any, b: Any, feed: Any = None, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Fail unless both give the same results, naming the node where they diverge. The arguments are as for `diff`."""
    __tracebackhide__ = True
    with pytest_debugger_suspended() as pytest_debugger, compared(a, b, feed, Tolerance(rtol, atol)) as comparison:
        if comparison.verdict is Verdict.SAME:
            return
        message = explanation(comparison)
        if pytest_debugger:
            pytest_debugger.show_comparison(comparison)
    raise AssertionError(message)


def assert_healthy(target: Any, feed: Any = None) -> None:
    """Fail, naming the origin, if a result holds a NaN or an accidental Inf, or if an op raises.

    `target` and `feed` are as for `diff`.
    """
    __tracebackhide__ = True
    with pytest_debugger_suspended() as pytest_debugger, ExitStack() as cleanup:
        detectors = Detectors()
        for run in run_side(target, feed, None, cleanup).runs:
            if (finding := detectors.judge(run)).is_fault:
                break
        else:
            return
        message = "\n".join(line.text.rstrip() for line in summary(finding, run, "the results", PLAIN_SCREEN))
        if pytest_debugger:
            pytest_debugger.show_run(run)
    raise AssertionError(message)
