"""Makes long names fit, and keeps what tells them apart."""

import re
from itertools import groupby

from tfdbg_cli.shell.text import escape_controls
from tfdbg_cli.shell.widths import cell_width, fit

_MOST_SCOPES = 20
_LEAST_OF_A_WORD = 6  # cells; less than that cannot be recognised
_NUMBERED = re.compile(r"(?:^|[.\[]|(?:layer|block)s?_?)\d+\]?$", re.IGNORECASE)


def shortened(name: str, width: int | None) -> str:
    """Shorten a name to at most `width` cells, by leaving out whole scopes so that the rest can still be read.

    The last part is kept first, then the scopes that number a layer, and then the others from the inside outwards.
    """
    name = escape_controls(name)
    if width is None or cell_width(name) <= width:
        return name
    stem = name.removeprefix("/").replace("_output_0", "")
    if cell_width(stem) < width:
        return stem + "…"
    # In a dotted name, a number stays with the word before it, as in `layers.3`.
    separator = "/" if "/" in stem else "."
    parts = stem.split("/") if separator == "/" else re.split(r"\.(?!\d)", stem)
    *scopes, leaf = parts[-_MOST_SCOPES:]
    kept = [*[""] * max(len(scopes), 1), leaf]

    def joined() -> str:
        return "".join(separator.join(run) if is_kept else "…" for is_kept, run in groupby(kept, key=bool))

    def keeps(position: int, text: str) -> bool:
        kept[position] = text
        if cell_width(joined()) > width:
            kept[position] = ""
        return bool(kept[position])

    if cell_width(joined()) > width:
        return fit(leaf if scopes else stem, width).rstrip()
    inside_first = range(len(scopes) - 1, -1, -1)
    for position in inside_first:
        if _NUMBERED.search(scopes[position]):
            keeps(position, scopes[position])
    for position in inside_first:
        if not (kept[position] or keeps(position, scopes[position])):
            room = width - cell_width(joined() + separator)
            if position == len(scopes) - 1 and room >= _LEAST_OF_A_WORD:
                keeps(position, fit(scopes[position], room).rstrip())
            break
    return joined()
