"""Python stacks and scopes, as backtrace and node_info show them."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from tfdbg_cli.core.names import scopes_of
from tfdbg_cli.handlers.render.formatting import node_link, source_link
from tfdbg_cli.handlers.render.layout import dim, pack_lines, spaced, wrapped
from tfdbg_cli.handlers.render.table import Column, cut, table
from tfdbg_cli.handlers.source.source_text import code_at, highlighted
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame, is_user_file, program_frames, user_frame


class _ScopeRow(NamedTuple):
    depth: int
    name: str
    frame: Frame | None


def stack_lines(run: Run, node: Node, screen: Screen) -> list[RichLine]:
    lines = []
    if node.forward:
        lines += pack_lines(
            [dim("The stack is that of its forward node,"), node_link(node.forward)], screen, 2, gap=" "
        )
    if frames := node.frames():
        lines += frame_lines(run, frames, screen)
    else:
        lines += wrapped("No source line is known for this node.", screen, indent=2, style=Style.DIM)
    if scopes := scope_entries(node):
        columns: list[Column[_ScopeRow]] = [
            Column("", lambda row: "  " * row.depth + row.name, min_width=20),
            Column(
                "", lambda row: spaced(dim("entered at"), source_link(row.frame)) if row.frame else "", min_width=30
            ),
        ]
        rows = [_ScopeRow(depth, name, frame) for depth, (name, frame) in enumerate(scopes)]
        lines += [RichLine(), RichLine(Span("Scopes", Style.BOLD))]
        lines += table(rows, columns, screen, headings=False, indent=2)
    return lines


def scope_entries(node: Node) -> Sequence[tuple[str, Frame | None]]:
    """A node's scopes, outermost first, each with the frame that entered it if the runtime reports one."""
    entries = node.scope_entries or (node.forward and node.forward.scope_entries)
    return (entries() if entries else ()) or [(scope, None) for scope in scopes_of(node.name)]


def frame_lines(run: Run, frames: Sequence[Frame], screen: Screen) -> list[RichLine]:
    """Draw a stack, outermost first, with an arrow at the user's innermost line. Library frames show no code."""
    frames = program_frames(frames)
    innermost = user_frame(frames)
    arrow_position = max(position for position, frame in enumerate(frames) if frame is innermost)
    width = screen.width if screen.scrolls else None
    lines = []
    for position, frame in enumerate(frames):
        place = source_link(frame)
        if position != arrow_position and not is_user_file(frame.file):
            folder = PurePath(frame.file).parent.name
            text = f"{folder}/{place.text}" if folder else place.text
            lines.append(cut(RichLine("  ", link(text, str(place.command), Style.DIM)), width))
            continue
        lines.append(cut(RichLine(Span("→ " if position == arrow_position else "  ", Style.BOLD), place), width))
        if code := code_at(run, frame):
            lines.append(cut(RichLine("      ", *highlighted([code])), width))
    return lines


def frames_data(run: Run, frames: Sequence[Frame]) -> list[dict[str, object]]:
    return [
        {"file": frame.file, "line": frame.line, "function": frame.function, "code": code_at(run, frame) or None}
        for frame in program_frames(frames)
    ]
