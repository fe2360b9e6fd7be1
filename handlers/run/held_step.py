"""What a stop's screen says about the step's update: whether it is still to come, and what can be done about it."""

from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import Stop
from tfdbg_cli.handlers.render.layout import pack_lines, wrapped
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link


def update_lines(debugger: Debugger, screen: Screen) -> list[RichLine]:
    run = debugger.run
    if run is not debugger.live_run or debugger.stop is not Stop.RUN_END:
        return []
    if debugger.skipped_run is run:
        text = f"Step {run.step} is skipped: its update is dropped, and its buffers are put back."
        links = [link("[continue]", "continue"), link("[detach]", "detach")]
        return [*wrapped(text, screen, style=Style.GOOD), *pack_lines(links, screen, 2), RichLine()]
    if run.pending:
        text = f"Stopped before the update of step {run.step}. The update is applied if you continue."
        return [*pack_lines([Span(text, Style.HIGHLIGHT), *action_links(debugger)], screen), RichLine()]
    finding = debugger.fault()
    if finding and finding.verdict is Verdict.SPIKE:
        text = f"The update of step {run.step} was computed with the step, so it could not be held back."
        return [*wrapped(text, screen, style=Style.WARNING), RichLine()]
    return []


def action_links(debugger: Debugger) -> list[Span]:
    """Links to the commands of a held step, less any whose name the program has given to a command of its own."""
    names = ["samples"] if debugger.skipped_run is debugger.run else ["samples", "retry", "skip"]
    return [link(f"[{name}]", name) for name in names if name not in debugger.user_commands]
