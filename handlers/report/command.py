"""`report` at the prompt. The pieces and templates are imported only when it is used, which keeps start-up quick."""

from functools import partial
from pathlib import Path
from typing import Annotated

from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.why import explain_shown_run
from tfdbg_cli.handlers.report.file import ReportFile
from tfdbg_cli.handlers.source.source_text import file_lines
from tfdbg_cli.handlers.watch.health import job_health
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.output import Output
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.run import RunKind
from tfdbg_cli.trace.run_names import run_name


@command(family="Explain")
def report(
    debugger: Debugger,
    file: Path,
    *,
    no_values: Annotated[bool, Flag(help="leave tensors' values out")] = False,
    no_source: Annotated[bool, Flag(help="leave file names and source lines out")] = False,
) -> Output:
    """Write one HTML page to attach to a bug.

    It shows the last `diff` if there is one, and otherwise this run's `why`. For a training step with no NaN, it shows
    what `audit` finds.
    """
    from tfdbg_cli.handlers.report.disclosure import Disclosure
    from tfdbg_cli.handlers.report.html import page

    target = ReportFile(file)
    name, verdict, subject = _answer(debugger)
    title, disclosure = f"{name}, {run_name(debugger.run)}", Disclosure(not no_values, not no_source)
    target.write(page(verdict, title, subject, disclosure, job_health(debugger)))
    return Output([RichLine(f"Wrote the answer of {name} to {file}")], {"file": str(target.path), "verdict": verdict})


def _answer(debugger: Debugger) -> tuple[str, str, object]:
    """The command that the report stands for, its verdict, and what to show."""
    from tfdbg_cli.analysis.audit.kept_runs import audit_kept_runs
    from tfdbg_cli.handlers.report.audit import Audited

    run, comparison = debugger.run, debugger.comparison
    if comparison and (any(side.run is run for side in comparison.sides) or not debugger.fault()):
        return "diff", comparison.verdict.value, comparison
    explained = explain_shown_run(debugger)
    if not explained.finding.is_fault and run.kind is RunKind.TRAINING:
        answer = audit_kept_runs(debugger.runs).to_json()
        if answer["findings"]:
            return "audit", answer["verdict"], Audited(answer, partial(file_lines, run))
    return "why", explained.finding.verdict.value, explained


COMMANDS = [report]
