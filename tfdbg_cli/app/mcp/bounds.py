"""Cuts an answer down until it is small enough for an agent to read, and marks each cut."""

import json
from typing import Any

MAX_CHARACTERS = 16_000

_TRUNCATED = "Parts are left out. Ask for less, as with a slice or a filter, or write it out with: COMMAND > FILE"
_LEAST_CHARACTERS = 200
_CHARACTERS_PER_ITEM = 60


def bounded(answer: dict[str, Any]) -> dict[str, Any]:
    """The answer itself if it fits. Otherwise long texts lose their middle, and long lists their end."""
    cut, characters = answer, MAX_CHARACTERS
    while len(json.dumps(cut)) > MAX_CHARACTERS:
        characters = characters * 2 // 3
        if characters < _LEAST_CHARACTERS:  # it is deep and wide at once, so keep only its plain fields
            plain = {key: value for key, value in cut.items() if not isinstance(value, list | dict)}
            return plain | {"truncated": _TRUNCATED}
        cut = {key: _cut(value, characters) for key, value in answer.items()} | {"truncated": _TRUNCATED}
    return cut


def _cut(value: object, characters: int) -> object:
    items = characters // _CHARACTERS_PER_ITEM
    if isinstance(value, str) and len(value) > characters:
        half = characters // 2
        return f"{value[:half]}\n[{len(value) - 2 * half:,} characters are left out]\n{value[-half:]}"
    if isinstance(value, list):
        rest = [f"[{len(value) - items:,} more are left out]"] if len(value) > items else []
        return [_cut(item, characters) for item in value[:items]] + rest
    if isinstance(value, dict):
        return {key: _cut(item, characters) for key, item in value.items()}
    return value
