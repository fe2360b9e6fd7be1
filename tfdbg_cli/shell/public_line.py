"""RichLine as users build it. Inside, a line is joined from any number of parts, of which "bold" is only a word."""

from tfdbg_cli.shell import text as rich


class RichLine(rich.RichLine):
    """One line, with TensorFlow's signature: `RichLine("loss", "bold") + " is " + RichLine("NaN", "red")`."""

    __slots__ = ()

    def __init__(self, text: str = "", font_attr: rich.FontAttr | None = None) -> None:
        super().__init__(text, font_attr=font_attr)
