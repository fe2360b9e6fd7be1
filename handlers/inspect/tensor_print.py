"""The commands print_tensor and print_feed, and the flags that they share with eval."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments, ValueMissing
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import LastTensorSlice, Selection
from tfdbg_cli.handlers.inspect.elements import Position
from tfdbg_cli.handlers.inspect.numbers import Ranges
from tfdbg_cli.handlers.inspect.value_page import TitledValue, missing_page, value_page
from tfdbg_cli.handlers.slices import parse_index, split_slice
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.tokens import quote


def _select_feed(debugger: Debugger, text: str) -> Selection:
    run = debugger.run
    if not run.feeds:
        raise BadArguments(f"The feed of run #{run.number} is empty: it has no inputs to print.")
    name, inside = (text, None) if text in run.feeds else split_slice(text)
    if name not in run.feeds:
        hint = did_you_mean(name, run.feeds) or f" The feeds are {', '.join(list(run.feeds)[:10])}."
        raise BadArguments(f'No feed "{name}" in run #{run.number}.{hint}')
    whole = Selection(run, run.feeds[name])
    return whole if inside is None else replace(whole, index=parse_index(inside), brackets=f"[{inside}]")


def _parse_position(debugger: Debugger, text: str) -> Position:
    index = parse_index(text.removeprefix("[").removesuffix("]"))
    if not all(type(part) is int for part in index):
        raise BadArguments(f'"{text}" is not the index of an element. Type one such as [2,5].')
    return index


FeedSlice = Annotated[
    Selection, ArgumentKind("FEED[SLICE]", _select_feed, lambda debugger: debugger.run.feeds, rest=True)
]
All = Annotated[bool, Flag("-a", help="Show every element, even above 2,000.")]
Highlighted = Annotated[
    Ranges | None,
    ArgumentKind("RANGES", lambda debugger, text: Ranges.parse(text)),
    Flag("-r", help="Highlight and count the elements in [LOW, HIGH], or in any of a list of such ranges."),
]
Summary = Annotated[bool, Flag("-s", help="Count NaN, infinite, negative, zero and positive elements.")]
WritePath = Annotated[Path | None, Flag("-w", help="Also save the value as .npy; a sequence, as .npz.")]
Number = Annotated[
    int | None, Flag("-n", help="Which of the tensor's values, from 0, if it ran in a loop or was written in place.")
]
At = Annotated[
    Position | None, ArgumentKind("[I,J]", _parse_position), Flag(help="Show every element, and scroll to this one.")
]


@command(aliases=["pt"])
def print_tensor(
    debugger: Debugger,
    screen: Screen,
    tensor: LastTensorSlice,
    *,
    all_: All = False,
    ranges: Highlighted = None,
    numeric_summary: Summary = False,
    write_path: WritePath = None,
    number: Number = None,
    at: At = None,
) -> Output:
    """Show the elements of a tensor, or of a numpy slice of it.

    A tensor goes by its name, its node's name or NODE:SLOT. The last value is shown, unless the name is followed by
    @ITERATION, #VERSION (of a tensor written in place) or @runN. Each line starts with the index of its first element,
    within the slice; @[i,j] jumps to one.

        pt logits[0, -1, :10]
        pt state@3 -r [[-inf, -1], [1, inf]]
    """
    selection = tensor.numbered(number)
    try:
        titled = TitledValue.of(selection)
    except ValueMissing as missing:
        return missing_page(selection, missing, screen)
    show_all = f"pt {titled.reference} -a" + (f" -r {quote(ranges.text)}" if ranges else "")
    return value_page(
        titled,
        screen,
        whole=all_,
        show_all=show_all,
        ranges=ranges,
        summary=numeric_summary,
        write_path=write_path,
        at=at,
    )


@command(aliases=["pf"], family="Run")
def print_feed(
    debugger: Debugger,
    screen: Screen,
    feed: FeedSlice,
    *,
    all_: All = False,
    ranges: Highlighted = None,
    numeric_summary: Summary = False,
    write_path: WritePath = None,
    number: Number = None,
) -> Output:
    """Show one of the run's inputs, or a numpy slice of it, as print_tensor does."""
    return print_tensor.function(
        debugger,
        screen,
        feed,
        all_=all_,
        ranges=ranges,
        numeric_summary=numeric_summary,
        write_path=write_path,
        number=number,
    )


COMMANDS = [print_feed, print_tensor]
