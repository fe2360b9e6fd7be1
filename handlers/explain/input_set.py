"""The lines that lead the answer of `check` or `diff` over a set of inputs."""

from collections.abc import Callable

from tfdbg_cli.analysis.input_sets import InputSet, Source
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Style

_MOST_ROWS = 5


def input_set_lines(inputs: InputSet, screen: Screen, percent: Callable[[float], str] | None = None) -> list[RichLine]:
    """The screen for the worst input follows them. `diff` passes `percent`, which words its errors."""
    total, faulty = counted(inputs.count, "input"), len(inputs.faulty)
    if faulty and percent:
        text, style = f"A and B diverge on {faulty:,} of {total}.", Style.ERROR
    elif faulty:
        text, style = f"{faulty:,} of {total} {'is' if faulty == 1 else 'are'} faulty.", Style.ERROR
    elif inputs.unchecked:
        text, style = f"No fault was found in {total}.", Style.WARNING
    else:
        text, style = f"A and B are the same on {total}." if percent else f"No fault in {total}.", Style.GOOD
    if inputs.unchecked:
        text += f" {inputs.unchecked:,} could not be checked."
    lines = wrapped(text, screen, style=style)
    if len(sources := inputs.ranked()) > 1 and faulty > 1:
        lines += table(sources[:_MOST_ROWS], _columns(inputs, percent), screen, indent=2)
    return lines + (wrapped(f"The worst input is {inputs.worst}:", screen, style=Style.BOLD) if inputs.worst else [])


def _columns(inputs: InputSet, percent: Callable[[float], str] | None) -> list[Column[Source]]:
    def name(source: Source, width: int | None = None) -> str:
        return shortened(source.blame.origin["node"] or source.blame.origin["tensor"] or "", width)

    def input_name(source: Source, width: int | None = None) -> str:
        return source.input if width is None or len(source.input) <= width else "…" + source.input[1 - width :]

    def effect(source: Source) -> str:
        return percent(inputs.effect(source)) if percent and source.blame.effect is not None else "raises"

    return [
        Column("over the whole set", name, min_width=20, narrow=name),
        Column("op", lambda source: source.blame.origin["op"] or "", optional=True),
        *([Column("effect", effect, right=True)] if percent else []),
        Column("origin on", lambda source: counted(source.leads, "input"), right=True),
        Column("worst on" if percent else "first on", input_name, min_width=12, narrow=input_name),
    ]
