"""The command hexdump, which shows a tensor's raw bytes."""

import sys
from typing import Annotated

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import LastTensorSlice
from tfdbg_cli.handlers.inspect.elements import Position, checked_position
from tfdbg_cli.handlers.inspect.numbers import is_numeric
from tfdbg_cli.handlers.inspect.value_page import TitledValue, heading
from tfdbg_cli.handlers.render.layout import dim, pack_lines
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.lazy_lines import LazyLines, chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.values import Value, dtype_name, nonfinite_mask

_OFFSET_WIDTH = 8


@command(aliases=["x"])
def hexdump(
    debugger: Debugger,
    screen: Screen,
    tensor: LastTensorSlice,
    *,
    length: Annotated[int, Flag("-n", help="How many bytes to show.")] = 256,
    skip: Annotated[int, Flag("-s", help="The first byte to show.")] = 0,
    all_: Annotated[bool, Flag("-a", help="Show every byte.")] = False,
) -> Output:
    """Show the raw bytes of a tensor, in row-major order.

    The bytes of NaN and infinite elements are marked. Strings are shown as UTF-8, with a zero byte between them.
    """
    titled = TitledValue.of(tensor)
    value = titled.value if is_numeric(titled.value) else _encoded(titled)
    if length < 0 or not 0 <= skip <= value.nbytes:
        raise BadArguments(f"{titled.title} has {counted(value.nbytes, 'byte')}: -s and -n count them, from 0.")
    end = value.nbytes if all_ else min(skip + length, value.nbytes)
    per_line = next((count for count in (32, 16, 8) if _OFFSET_WIDTH + 4 + count * 4 + count // 8 <= screen.width), 4)
    order = f", {sys.byteorder}-endian" if value.itemsize > 1 else ""
    extent = dim(f"{end - skip:,} of {counted(value.nbytes, 'byte')}{order}")
    more = link("[show all]", f"x {titled.reference} -a") if end - skip < value.nbytes and screen.scrolls else ""
    top = [*heading(titled, screen), *pack_lines([extent, more], screen), RichLine()]

    def line(number: int) -> RichLine:
        start = skip + number * per_line
        raw, is_nonfinite = _bytes(value, start, min(start + per_line, end))
        spans = [
            Span(" " * (1 + (at % 8 == 0)) + f"{byte:02x}", Style.ERROR if is_nonfinite[at] else Style.PLAIN)
            for at, byte in enumerate(raw)
        ]
        padding = per_line * 3 + -(-per_line // 8) - sum(len(span.text) for span in spans) + 2
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in raw)
        return RichLine(dim(f"{start:0{_OFFSET_WIDTH}x}"), *spans, " " * padding, dim(text))

    def locate(index: Position) -> int:
        position = checked_position(index, value.shape)
        offset = int(np.ravel_multi_index(position, value.shape)) * value.itemsize if position else 0
        if not skip <= offset < end:
            raise BadArguments(f"That element starts at byte {offset:,}, which is not shown. Add -a to show them all.")
        return len(top) + (offset - skip) // per_line

    lines = chain_lines(top, LazyLines(-(-(end - skip) // per_line), line))
    return Output(lines, lambda: _bytes(value, skip, end)[0].hex(), locate=locate if value is titled.value else None)


def _bytes(value: Value, start: int, end: int) -> tuple[bytes, Value]:
    """The bytes from `start` to `end`, and whether each is part of a non-finite element. Only they are copied."""
    first, lead = divmod(start, value.itemsize)
    elements = value.flat[first : -(-end // value.itemsize)]
    wanted = slice(lead, lead + end - start)
    return elements.tobytes()[wanted], nonfinite_mask(elements).repeat(value.itemsize)[wanted]


def _encoded(titled: TitledValue) -> Value:
    if dtype_name(titled.value) == "sequence":
        raise BadArguments(f"{titled.title} is a sequence: pick an item, as in {titled.title}[0].")
    if dtype_name(titled.value) == "none":
        raise BadArguments(f"{titled.title} holds nothing, so it has no bytes.")
    items = titled.value.reshape(-1).tolist()
    raw = b"\0".join(item if isinstance(item, bytes) else str(item).encode(errors="surrogatepass") for item in items)
    return np.frombuffer(raw, np.uint8)


COMMANDS = [hexdump]
