"""Assertions that fail with tfdbg's explanation. Under `pytest --tfdbg` they open the debugger first."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.app.audit.targets import audit_target
from tfdbg_cli.app.cli.check import summary
from tfdbg_cli.app.diff.comparison import compared, explanation
from tfdbg_cli.app.diff.objects import loaded, run_side
from tfdbg_cli.app.diff.python_feeds import feeds_in
from tfdbg_cli.app.input_sets import Checked, check_each
from tfdbg_cli.app.pytest.session import pytest_debugger_suspended
from tfdbg_cli.core.names import first_few
from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.handlers.explain.audit_screen import answer_lines
from tfdbg_cli.runtimes.compiled.graph import COMPILED_CODE
from tfdbg_cli.shell.output import PLAIN_SCREEN

__all__ = ["assert_healthy", "assert_same", "assert_sound"]

_MOST_NAMED = 5


def assert_same(a: Any, b: Any, feed: Any = None, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Fail unless both give the same results, naming the node where they diverge. The arguments are as for `diff`.

    It also fails if a result could not be compared, as when only one side gives it.
    """
    __tracebackhide__ = True
    tolerance, gaps = Tolerance(rtol, atol), list[str]()
    with pytest_debugger_suspended() as pytest_debugger, compared(a, b, feed, tolerance, gaps) as comparison:
        if comparison.verdict is Verdict.SAME and not gaps:
            return
        message = explanation(comparison)
        if comparison.verdict is Verdict.SAME and not message.startswith("Not compared"):
            message = f"Not compared: {first_few(list(dict.fromkeys(gaps)), _MOST_NAMED)}. For the rest:\n{message}"
        if pytest_debugger and isinstance(comparison, Comparison):
            pytest_debugger.show_comparison(comparison)
    raise AssertionError(message)


def assert_healthy(target: Any, feed: Any = None) -> None:
    """Fail, naming the origin, if a result holds a NaN or an accidental Inf, or if an op raises.

    It also fails if some results could not be checked. `target` and `feed` are as for `diff`.
    """
    __tracebackhide__ = True
    with pytest_debugger_suspended() as pytest_debugger, ExitStack() as cleanup:
        target = loaded(target)
        check = partial(_check, target, cleanup)
        feeds = feeds_in(feed, [target])
        run, finding = check_each(feeds.named, feeds.total, check, feeds.notes) if feeds else check(feed)
        if not finding.is_fault:
            if finding.verdict is Verdict.HEALTHY:
                return
            where = f" on {finding.inputs.worst}" if finding.inputs else ""
            raise AssertionError(f"Unchecked{where}: " + " ".join(missed.reason for missed in finding.unseen))
        message = "\n".join(line.text.rstrip() for line in summary(finding, run, "the results", PLAIN_SCREEN))
        if pytest_debugger and run:
            pytest_debugger.show_run(run)
    raise AssertionError(message)


def _check(target: object, cleanup: ExitStack, feed: object) -> Checked:
    unseen: list[Unseen] = []
    with collecting_unseen(unseen):
        side = run_side(target, feed, None, cleanup)
    detectors = Detectors()
    unseen += side.unseen
    for run in side.runs:
        if (finding := detectors.judge(run)).is_fault:
            return run, finding
        unseen += run.unseen
    # Compiled code that did not run is more than an unseen inside: nothing is known of its results.
    unchecked = [
        replace(missed, cut_short=True) for missed in unseen if missed.cut_short or missed.part == COMPILED_CODE
    ]
    return side.runs[-1], Finding(Verdict.HEALTHY).with_unseen(unchecked)


def assert_sound(target: Any, feed: Any = None, *, steps: int | None = None, ignore: Sequence[str] = ()) -> None:
    """Fail if `tfdbg audit` proves a mistake, or could check nothing. `steps` and `ignore` are as its flags.

    `target` is a script with its arguments, or a function or a model to call on `feed`. A script is stopped after
    enough steps. A function always runs to its end, but is watched only for those steps.
    """
    __tracebackhide__ = True
    with pytest_debugger_suspended():
        answer = audit_target(target, feed, steps, ignore)
    if answer["verdict"] != "healthy":
        raise AssertionError("\n".join(line.text.rstrip() for line in answer_lines(answer, PLAIN_SCREEN)))
