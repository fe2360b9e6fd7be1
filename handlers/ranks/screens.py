"""The table of ranks, and the screen that names the rank that the others wait for."""

from collections.abc import Sequence

from tfdbg_cli.analysis.ranks.hangs import HangFinding
from tfdbg_cli.handlers.render.formatting import source_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.recording.rank_state import STALL_SECONDS, Activity, RankState
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link

_MOST_CULPRITS = 3
_MOST_ROWS = 8


def hang_lines(finding: HangFinding, screen: Screen) -> list[RichLine]:
    lines = []
    for culprit in finding.culprits[:_MOST_CULPRITS]:
        parts: list[str | Span] = [_heading(culprit, finding)]
        if culprit.frame:
            parts += ["last seen at" if culprit.silent else "it is at", source_link(culprit.frame)]
        else:
            parts.append("it has ended" if culprit.activity is Activity.ENDED else "its line is not known")
        if culprit.step is not None:
            parts.append(dim(f"(step {culprit.step:,})"))
        lines += pack_lines(parts, screen, gap=" ")
        if culprit.frame and culprit.frame.code:
            lines.append(RichLine("    ", culprit.frame.code))
    lines += wrapped(f"{finding.cause.text[0].upper()}{finding.cause.text[1:]}.", screen, 2, Style.BOLD)
    lines += wrapped(f"Try: {finding.cause.advice}", screen, 2)
    return lines + [line for note in finding.notes for line in wrapped(note, screen, style=Style.WARNING)]


def _heading(culprit: RankState, finding: HangFinding) -> Span:
    if finding.is_proved:
        return Span(f"Rank {culprit.rank} went another way:", Style.ERROR)
    doing = "is waiting for the others" if culprit.collective else "has not arrived yet"
    return Span(f"Rank {culprit.rank} {doing}:", Style.WARNING)


def hang_report(finding: HangFinding, screen: Screen) -> list[RichLine]:
    """For a log. The table begins with the ranks that are named, and is cut short."""
    culprits = {culprit.rank for culprit in finding.culprits}
    states = sorted(finding.states, key=lambda state: state.rank not in culprits)
    more = [RichLine(dim(f"and {len(states) - _MOST_ROWS:,} more"))] if len(states) > _MOST_ROWS else []
    return [*hang_lines(finding, screen), *rank_table(states[:_MOST_ROWS], screen), *more]


def rank_table(states: Sequence[RankState], screen: Screen, current: int | None = None) -> Sequence[RichLine]:
    columns: list[Column[RankState]] = [
        Column("", lambda state: Span("→", Style.CURRENT) if state.rank == current else ""),
        Column("rank", lambda state: link(str(state.rank), f"rank {state.rank}"), right=True),
        Column("step", lambda state: "" if state.step is None else f"{state.step:,}", right=True),
        Column("line", lambda state: source_link(state.frame) if state.frame else "", min_width=16),
        Column("waits in", lambda state: state.collective.name if state.collective else ""),
        Column("state", _activity, min_width=16),
    ]
    if any(state.elsewhere for state in states):
        columns.append(Column("host", lambda state: state.elsewhere[0] if state.elsewhere else dim("here")))
    return table(states, columns, screen)


def _activity(state: RankState) -> Span:
    if state.silent:
        return Span(f"last known state, {state.silent:.0f} s old", Style.WARNING)
    if state.activity is Activity.RUNNING and state.stalled >= STALL_SECONDS:
        return Span(f"no progress for {state.stalled:.0f} s", Style.WARNING)
    return Span(state.activity.value, Style.ERROR) if state.activity is Activity.FAILED else dim(state.activity.value)
