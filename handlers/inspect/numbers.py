"""Counts over all the elements of a value. It works in chunks, so it needs little memory and can be cancelled."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.values import Mask, Value, comparable, dtype_name, is_inexact

_CHUNK = 1 << 20


def is_numeric(value: Value) -> bool:
    return dtype_name(value).startswith(("bool", "int", "uint")) or is_inexact(dtype_name(value))


def chunks(value: Value, label: str) -> Iterator[Value]:
    flat = value.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        report_progress(label, start, flat.size)
        yield flat[start : start + _CHUNK]


def sign_counts(value: Value) -> dict[str, int]:
    """How many of the finite elements are negative, zero and positive."""
    counts = dict.fromkeys(("negative", "zero", "positive"), 0)
    for chunk in map(comparable, chunks(value, "Counting")):
        finite = chunk[np.isfinite(chunk)]
        for sign, chosen in zip(counts, (finite < 0, finite == 0, finite > 0), strict=True):
            counts[sign] += int(np.count_nonzero(chosen))
    return counts


@dataclass(frozen=True)
class Ranges:
    """The closed intervals that `print_tensor -r` highlights, with the text that they were parsed from."""

    intervals: tuple[tuple[float, float], ...]
    text: str

    @classmethod
    def parse(cls, text: str) -> "Ranges":
        try:
            found = np.array(ast.literal_eval(re.sub(r"(?i)(?:np\.)?inf(?:inity)?", "1e999", text)), np.float64)
            if found.ndim not in (1, 2) or found.shape[-1] != 2:
                raise ValueError(text)
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            raise BadArguments(f'"{text}" is not a range. Type [0, 1], or several: [[-inf, -1], [1, inf]].') from None
        intervals = tuple((low, high) for low, high in found.reshape(-1, 2).tolist())
        if any(not low <= high for low, high in intervals):
            raise BadArguments(f"A range goes from low to high, and {text} does not.")
        return cls(intervals, text)

    def contains(self, value: Value) -> Mask:
        numbers = comparable(value)
        held = np.zeros(value.shape, bool)
        with np.errstate(all="ignore"):
            for low, high in self.intervals:
                held |= (numbers >= _as_stored(low, value)) & (numbers <= _as_stored(high, value))
        return held

    def count_in(self, value: Value) -> int:
        return sum(int(np.count_nonzero(self.contains(chunk))) for chunk in chunks(value, "Counting"))


def _as_stored(bound: float, value: Value) -> np.float64:
    """Round a bound to the value's dtype, so that a float32 0.1, which is a little over 0.1, is within [0, 0.1]."""
    if dtype_name(value) in ("float16", "bfloat16", "float32") and np.isfinite(stored := value.dtype.type(bound)):
        return np.float64(stored)
    return np.float64(bound)
