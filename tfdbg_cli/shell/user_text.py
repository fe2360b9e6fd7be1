"""Rich text as a user's own command builds it, with the signatures that TensorFlow's tfdbg had."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tfdbg_cli.shell import text as rich
from tfdbg_cli.shell.text import Menu, MenuItem, Span, Style

FontAttr = str | MenuItem | Sequence[str | MenuItem]
_FONT_STYLES = {
    "bold": Style.BOLD,
    "red": Style.ERROR,
    "green": Style.GOOD,
    "yellow": Style.WARNING,
    "blue": Style.KEYWORD,
    "magenta": Style.STRING,
    "cyan": Style.NUMBER,
    "gray": Style.DIM,
}


def _with_font(span: Span, font_attr: FontAttr) -> Span:
    for attr in [font_attr] if isinstance(font_attr, str | MenuItem) else font_attr:
        if isinstance(attr, MenuItem):
            span = replace(span, command=attr.content) if attr.enabled else replace(span, style=Style.DIM)
        elif attr != "bold" or span.style is Style.PLAIN:
            span = replace(span, style=_FONT_STYLES.get(attr, span.style))
    return span


class RichLine(rich.RichLine):
    """One line: `RichLine("loss", "bold") + " is " + RichLine("NaN", "red")`.

    `font_attr` applies to all of it: "bold", a colour's name, a MenuItem (which makes a link), or a list of these.
    """

    __slots__ = ()

    def __init__(self, text: str = "", font_attr: FontAttr | None = None) -> None:
        super().__init__(*(_with_font(span, font_attr or ()) for span in rich.RichLine(text).spans))


class RichTextLines:
    """What a user's command handler returns: lines, and optionally the menu to show above them.

    `font_attr_segs` maps a line's number to `(start, end, font_attr)` triples.
    """

    def __init__(
        self,
        lines: str | Iterable[str | rich.RichLine] = (),
        font_attr_segs: Mapping[int, Sequence[tuple[int, int, FontAttr]]] | None = None,
        *,
        menu: Menu | None = None,
    ) -> None:
        self.rich_lines: list[rich.RichLine] = []
        self.menu = menu
        for number, line in enumerate(lines.splitlines() if isinstance(lines, str) else lines):
            self.append(line, (font_attr_segs or {}).get(number, ()))

    @property
    def lines(self) -> list[str]:
        return [line.text for line in self.rich_lines]

    def num_lines(self) -> int:
        return len(self.rich_lines)

    def append(self, line: str | rich.RichLine, font_attr_segs: Sequence[tuple[int, int, FontAttr]] = ()) -> None:
        styled = rich.RichLine(line)
        for start, end, font_attr in font_attr_segs:
            styled = styled.restyled(start, end, lambda span: _with_font(span, font_attr))  # noqa: B023 (called at once)
        self.rich_lines.append(styled)

    def extend(self, other: "RichTextLines | Iterable[str | rich.RichLine]") -> None:
        self.rich_lines += [
            rich.RichLine(line) for line in (other.rich_lines if isinstance(other, RichTextLines) else other)
        ]
