"""`audit` at the prompt. The rules are imported only when they are asked for, which keeps start-up quick."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.source.source_text import file_lines
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output, Screen

Pattern = Annotated[str, ArgumentKind("RULE|FILE:LINE", as_typed)]


@command(family="Explain")
def audit(
    debugger: Debugger, screen: Screen, *, ignore: Annotated[Sequence[Pattern], Flag("-i", help="what is meant")] = ()
) -> Output:
    """Look in the kept runs for the mistakes that spoil training with no NaN.

    Some rules need several steps in a row, so give `run` a few times first. `help RULE` explains a rule.
    """
    from tfdbg_cli.analysis.audit.kept_runs import audit_kept_runs
    from tfdbg_cli.handlers.explain.audit_screen import answer_lines

    answer = audit_kept_runs(debugger.runs, ignore).to_json()
    return Output(
        answer_lines(answer, screen, partial(file_lines, debugger.run), at_prompt=True), answer, subject=answer
    )


def rule_page(name: str, screen: Screen) -> Output | None:
    """The manual's entry for a rule, or None if no rule has this name."""
    from tfdbg_cli.analysis.audit.catalog import all_rules
    from tfdbg_cli.handlers.explain.audit_screen import manual_lines

    rule = all_rules()[0].get(name)
    return Output(manual_lines(rule, screen), {"name": name, "summary": rule.manual.summary}) if rule else None


COMMANDS = [audit]
