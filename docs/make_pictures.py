"""Draws the manual's pictures from the real screens, and from a report in Chromium: `python -m docs.make_pictures`."""

import subprocess
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

from tests.handlers.report.programs import CHROMIUM_FLAGS
from tests.terminal import Terminal

PICTURES = Path(__file__).with_name("screens")
JOB = str(Path(__file__).parents[1] / "examples/tutorial_pytorch.py")
COLUMNS = 110
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 19, 12
PAPER, INK = "#16181d", "#d8dae0"
BARS = "▁▂▃▄▅▆▇█"


def svg_of(screen) -> str:
    width, height = screen.columns * CELL_WIDTH + 2 * MARGIN, screen.lines * CELL_HEIGHT + 2 * MARGIN
    font = 'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height}" width="{width:g}" {font}>',
        f'<rect width="100%" height="100%" rx="8" fill="{PAPER}"/>',
        *(shape for row in range(screen.lines) for shape in shapes_of(screen, row)),
        box(screen.cursor.x, screen.cursor.y, 1, INK),
    ]
    return "\n".join([*parts, "</svg>", ""])


def shapes_of(screen, row: int) -> Iterator[str]:
    cells = [(column, screen.buffer[row][column]) for column in range(screen.columns)]
    for paper, group in groupby(cells, lambda placed: colors_of(placed[1])[1]):
        if paper != PAPER:
            columns = [column for column, _ in group]
            yield box(columns[0], row, len(columns), paper)
    # Words are placed one by one, and bars drawn, so that the picture does not depend on the reader's font.
    for (attributes, is_word), group in groupby(
        cells, lambda placed: (placed[1]._replace(data=""), placed[1].data not in BARS + " ")
    ):
        stretch, ink = list(group), colors_of(attributes)[0]
        if is_word:
            x, y = MARGIN + stretch[0][0] * CELL_WIDTH, MARGIN + row * CELL_HEIGHT + 14
            font = ' font-weight="bold"' * attributes.bold + ' text-decoration="underline"' * attributes.underscore
            text = escape("".join(cell.data for _, cell in stretch))
            yield f'<text x="{x:g}" y="{y}" fill="{ink}" textLength="{len(stretch) * CELL_WIDTH:g}"{font}>{text}</text>'
        for column, cell in stretch:
            if cell.data in set(BARS):
                yield box(column, row, 0.9, ink, top=1 - (BARS.index(cell.data) + 1) / 9)


def colors_of(cell) -> tuple[str, str]:
    ink, paper = INK if cell.fg == "default" else f"#{cell.fg}", PAPER if cell.bg == "default" else f"#{cell.bg}"
    return (paper, ink) if cell.reverse else (ink, paper)


def box(column: int, row: int, cells: float, color: str, top: float = 0) -> str:
    place = f'x="{MARGIN + column * CELL_WIDTH:g}" y="{MARGIN + (row + top) * CELL_HEIGHT:g}"'
    return f'<rect {place} width="{cells * CELL_WIDTH:g}" height="{(1 - top) * CELL_HEIGHT:g}" fill="{color}"/>'


def draw_screen(name: str, arguments: list[str], rows: int) -> None:
    with Terminal(["tfdbg", *arguments], COLUMNS, rows) as terminal:
        terminal.wait_for_prompt()
        (PICTURES / name).write_text(svg_of(terminal.screen), encoding="utf-8")


def draw_report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        subprocess.run(["tfdbg", "check", "--report", page, Path(JOB).name], cwd=Path(JOB).parent, check=False)
        flags = [*CHROMIUM_FLAGS, "--hide-scrollbars", "--window-size=1000,810"]
        subprocess.run(["chromium", *flags, f"--screenshot={PICTURES / 'report.png'}", page.as_uri()], check=True)


if __name__ == "__main__":
    draw_screen("why.svg", ["-x", "run", "-x", "why"], 16)
    draw_screen("health.svg", ["--light", "--stop", "fault", "-x", "health", JOB], 21)
    draw_report()
