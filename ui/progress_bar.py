"""When to draw a progress bar, and what it says."""

import time

from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.shell.widths import fit

_QUIET_SECONDS = 0.4
_REDRAW_SECONDS = 0.1


class ProgressClock:
    """Says when to draw: not at all for quick work, and then ten times a second."""

    def __init__(self) -> None:
        self._next_draw: float | None = None

    def reset(self) -> None:
        self._next_draw = None

    def is_due(self) -> bool:
        now = time.monotonic()
        if self._next_draw is None:
            self._next_draw = now + _QUIET_SECONDS
        if now < self._next_draw:
            return False
        self._next_draw = now + _REDRAW_SECONDS
        return True


def progress_line(label: str, done: int, total: int | None, width: int) -> RichLine:
    """A bar of at most `width` cells, or a bare count if the total is not known."""
    if not total:
        return RichLine(fit(f"{label} {done:,}" if done else label, width).rstrip())
    fraction, cells = min(done / total, 1), min(width // 3, 30)
    filled = round(fraction * cells)
    caption = fit(f" {fraction:4.0%}  {label}", width - cells).rstrip()
    return RichLine(Span("━" * filled, Style.NUMBER), Span("─" * (cells - filled), Style.DIM), caption)
