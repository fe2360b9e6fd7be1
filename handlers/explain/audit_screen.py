"""Lays out the answer of an audit, and a rule's entry in the manual."""

import linecache
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from textwrap import dedent

from tfdbg_cli.analysis.audit.ignoring import SourceLines
from tfdbg_cli.analysis.audit.result import AuditFindingJson, AuditJson, LabelledPlaceJson
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.core.names import counted, first_few
from tfdbg_cli.handlers.render.formatting import source_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.source.source_text import highlighted
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.source import Frame

_MOST_UNSEEN = 3
_MOST_PLACES = 4
_PROSE_WIDTH = 100


def answer_lines(
    answer: AuditJson, screen: Screen, source: SourceLines = linecache.getlines, at_prompt: bool = False
) -> list[RichLine]:
    """At the prompt, each place also has links into its run."""
    screen = _narrowed(screen)
    lines = pack_lines(verdict_parts(answer), screen, gap=" ")
    for finding in answer["findings"]:
        lines += [RichLine(), *_finding(finding, screen, source, at_prompt)]
    if answer["findings"]:
        lines.append(RichLine())
    for note in answer["notes"]:
        lines += wrapped(note, screen)
    if answer["ignored"]:
        lines += pack_lines([dim("Ignored:"), *map(_title, answer["ignored"])], screen)
    if answer["findings"]:
        rule = answer["findings"][0]["rule"]
        explain = "help" if at_prompt else "tfdbg audit --explain"
        lines += pack_lines([dim(f"More: {explain} {rule}"), dim(f"If it is meant: # tfdbg: ignore[{rule}]")], screen)
    return lines


def manual_lines(rule: type[Rule], screen: Screen) -> list[RichLine]:
    manual, screen = rule.manual, _narrowed(screen)
    lines = [RichLine(Span(rule.name, Style.TITLE), dim("  a rule of audit"))]
    for paragraph in (manual.summary, *dedent(manual.explanation).strip().split("\n\n")):
        lines += [RichLine(), *wrapped(" ".join(paragraph.split()), screen, 2)]
    for heading, code in (Span("Wrong", Style.ERROR), manual.wrong), (Span("Right", Style.GOOD), manual.right):
        code_lines = highlighted(dedent(code).strip("\n").split("\n"))
        lines += [RichLine(), RichLine(heading), *(RichLine("  ", line) for line in code_lines)]
    return lines


def _narrowed(screen: Screen) -> Screen:
    return replace(screen, width=min(screen.width, _PROSE_WIDTH))


def verdict_parts(answer: AuditJson) -> list[Span]:
    """The verdict, and what it does not cover."""
    verdicts = {
        "faulty": Span(f"Found {counted(len(answer['findings']), 'fault')}.", Style.ERROR),
        "healthy": Span("No new fault found." if answer["ignored"] else "No fault found.", Style.GOOD),
        "unchecked": Span("Unchecked.", Style.WARNING),
    }
    unseen = f"Not seen: {first_few(answer['unseen'], _MOST_UNSEEN)}." if answer["unseen"] else ""
    return [verdicts[answer["verdict"]], Span(unseen, Style.WARNING)]


def _title(finding: AuditFindingJson) -> RichLine:
    rule = link(finding["rule"], f"help {quote(finding['rule'])}", Style.ERROR)
    frame = next(filter(None, map(_frame, finding["places"])), None)
    return RichLine(rule, dim(f" at {PurePath(frame.file).name}:{frame.line}") if frame else "")


def _finding(finding: AuditFindingJson, screen: Screen, source: SourceLines, at_prompt: bool) -> list[RichLine]:
    lines = [
        _title(finding),
        *wrapped(finding["message"].removesuffix(finding["evidence"]), screen, 2, Style.BOLD),
        *wrapped(finding["evidence"], screen, 2),
    ]
    shown: Frame | None = None
    for place in finding["places"][:_MOST_PLACES]:
        frame = _frame(place)
        links = _links_into_run(place) if at_prompt else []
        where = source_link(frame) if frame else place["node"] or ""
        lines += pack_lines([where, dim(place["label"]), *links], screen, 2)
        if frame and frame != shown:
            lines += _code(source(frame.file), frame.line)
        shown = frame
    return lines + wrapped(f"Fix: {finding['fix']}", screen, 2)


def _frame(place: LabelledPlaceJson) -> Frame | None:
    return Frame(place["file"], place["line"]) if place["file"] and place["line"] else None


def _code(file_lines: Sequence[str], line: int) -> list[RichLine]:
    if not 0 < line <= len(file_lines):
        return []
    return [RichLine("      ", code) for code in highlighted([file_lines[line - 1].strip()])]


def _links_into_run(place: LabelledPlaceJson) -> list[Span]:
    run, rank, tensor = place["run"], place["rank"], place["tensor"]
    if not run:
        return []
    links = [link(f"[run #{run}]", f"runs {run}" + ("" if rank is None else f" -r {rank}"))]
    if tensor:
        links.append(link(f"[{tensor}]", f"pt {quote(tensor)}@run{run}" + ("" if rank is None else f"@rank{rank}")))
    return links
