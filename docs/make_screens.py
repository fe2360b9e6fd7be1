"""Runs the commands in the manual's `console` blocks, and writes what they print under them.

`python -m docs.make_screens` does every page, and `python -m docs.make_screens PAGE...` some. A command with nothing
under it stays so. Where its lines end with `...`, as many lines are taken from the top of the output, and where they
begin with `...`, from the bottom.
"""

import sys
import tempfile
from pathlib import Path

from tests.docs.pages import PAGES
from tests.docs.transcripts import play


def excerpt(output: list[str], shown: list[str]) -> list[str]:
    count = len(shown) - 1
    if shown[-1] == "...":
        return [*output[:count], "..."]
    return ["...", *output[-count:]] if shown[0] == "..." else output


def refresh(page: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        answers = [(typed, answer.replace(f"{folder}/", "")) for typed, answer in play(page, Path(folder))]
    lines = page.read_text("utf-8").splitlines()
    for typed, answer in reversed(answers):  # from the bottom, so that the rows above stay where they are
        if typed.shown:
            output = [line.rstrip() for line in answer.strip("\n").splitlines()]
            lines[typed.row + 1 : typed.row + 1 + len(typed.shown)] = excerpt(output, typed.shown)
    page.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    for chosen in map(Path, sys.argv[1:] or PAGES):
        refresh(chosen)
