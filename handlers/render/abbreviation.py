"""Makes long names fit, and keeps what tells them apart."""

import re
from itertools import groupby

from tfdbg_cli.shell.text import escape_controls
from tfdbg_cli.shell.widths import cell_width, fit

_LEAF_WIDTH = 14
_MOST_SCOPES = 20
_WORD = re.compile(r"([^\W\d_]+)")
_NUMBERED = re.compile(r"(?:^|[.\[]|(?:layer|block)s?_?)\d+\]?$", re.IGNORECASE)


def shortened(name: str, width: int | None) -> str:
    """Shorten a name to at most `width` cells. Letters in its scopes go first, since numbers tell layers apart."""
    name = escape_controls(name)
    if width is None or cell_width(name) <= width:
        return name
    stem = name.removeprefix("/").removesuffix("_output_0")
    scopes, separator, leaf = stem.rpartition("/" if "/" in name else ".")
    if separator and cell_width(stem) >= width:
        # The scopes get the same width whatever the last part is, so names in one scope are shortened alike.
        scopes = _fewer_scopes(scopes, separator, width - min(width // 3, _LEAF_WIDTH) - 1)
        room = width - cell_width(scopes + separator) - 1
        stem = scopes + separator + (_clipped(leaf, room, 2) or fit(leaf, room).rstrip())
    return stem + "…" if cell_width(stem) < width else fit(name, width).rstrip()


def _fewer_scopes(path: str, separator: str, width: int) -> str:
    """Fit the scopes by clipping words, then by dropping outer scopes. Those that number a layer are dropped last."""
    scopes = path.split(separator)[-_MOST_SCOPES:]
    clipped = _clipped(path, width, 2)
    for position in sorted(range(len(scopes) - 1), key=lambda index: bool(_NUMBERED.search(scopes[index]))):
        if clipped:
            break
        scopes[position] = ""
        kept = (separator.join(group) if named else "…" for named, group in groupby(scopes, key=bool))
        clipped = _clipped("".join(kept), width, 3)
    return clipped or fit(scopes[-1], width).rstrip()


def _clipped(text: str, width: int, fewest_letters: int) -> str | None:
    """Cut every word to the greatest length at which the text fits. None if that is below `fewest_letters`."""
    words = _WORD.split(text)  # the odd items are words, and the even ones are what lies between them
    spare = width - cell_width("".join(words[::2]))
    for letters in (len(text), *range(12, fewest_letters - 1, -1)):
        if cell_width("".join([word[:letters] for word in words[1::2]])) <= spare:
            return "".join(word[:letters] if position % 2 else word for position, word in enumerate(words))
    return None
