"""Text measured and cut in terminal cells."""

from bisect import bisect_right

from tfdbg_cli.shell.text import escape_controls


def cell_width(text: str) -> int:
    """The terminal cells that printable text takes: two for a Chinese character, none for an accent."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # its tables are slow to load, and most runs never draw

    return max(wcswidth(text), 0)


def take_cells(text: str, width: int) -> str:
    """The longest start of printable text that fits in `width` cells."""
    if text.isascii():
        return text[: max(width, 0)]
    return text[: max(bisect_right(range(len(text) + 1), width, key=lambda end: cell_width(text[:end])) - 1, 0)]


def fit(text: str, width: int) -> str:
    """Pad or shorten text to exactly `width` cells. The middle is cut, since names differ most at their ends."""
    text = escape_controls(text)
    if cell_width(text) > width:
        if width <= 0:
            return ""
        head = take_cells(text, (width - 1) // 3)
        text = head + "…" + take_cells(text[::-1], width - 1 - cell_width(head))[::-1]
    return text + " " * (width - cell_width(text))
