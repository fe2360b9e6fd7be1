"""Turns whatever a command gives as data into one line of valid JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from enum import Enum


def dumps(value: object) -> str:
    """Non-finite numbers become "nan", "inf" and "-inf". The result is ASCII, so any stream can carry it."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    # Arrays and their scalars. For a type wider than any Python number, `tolist` returns the same type.
    if (to_list := getattr(value, "tolist", None)) and type(listed := to_list()) is not type(value):
        return _plain(listed)
    return str(value)
