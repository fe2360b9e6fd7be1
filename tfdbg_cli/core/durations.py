"""Lengths of time as people type them."""

import re

from tfdbg_cli.core.errors import BadArguments

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d+)?)([smhd])"


def seconds_in(duration: str | float) -> float:
    """Read `90`, `45s`, `30m`, `2h` or `1h30m`. A bare number counts seconds."""
    text = str(duration).strip().lower()
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise BadArguments(f'"{duration}" is not a length of time such as 90s, 30m or 2h.')
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_PART, text))
