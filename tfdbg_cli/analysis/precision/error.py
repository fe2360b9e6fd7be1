"""The error of a converted model's results on one input."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.core.errors import BadArguments, describe_exception
from tfdbg_cli.trace.conversion import Values
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact, is_sequence, widened

# Takes the float32 model's results and then the converted model's, each by output name.
ErrorFunction = Callable[[Values, Values], float]

_MASK_LEVEL = -1e30  # a score below this is masked out
_NARROW_MASK_LEVEL = -6e4  # and so is one that float16 has clipped


@dataclass(frozen=True)
class Sample:
    """One input, with the results of the float32 model."""

    name: str
    feed: Values
    expected: Values


def relative_error(expected: Values, actual: Values) -> float:
    """The largest error of any result.

    For floats it is the root mean square of the difference over that of the expected values, and it is infinite if a
    NaN or an Inf appears or the shape changes. For integers, flags and strings it is the share that differ.
    """
    return max((_error(value, actual[name]) for name, value in expected.items()), default=0.0)


def checked(function: ErrorFunction) -> ErrorFunction:
    """The user's function, raising BadArguments if it fails or gives no error. A NaN counts as an infinite error."""

    def error(expected: Values, actual: Values) -> float:
        try:
            # It may change its arguments, and the expected results are used many times.
            given = function({name: value.copy() for name, value in expected.items()}, dict(actual))
        except Exception as failure:
            raise BadArguments(f"The error function raised {describe_exception(failure)}") from failure
        number = np.asarray(given)
        if number.size != 1 or number.dtype.kind not in "biuf":
            raise BadArguments(f"The error function must return one number, and it returned {given!r:.80}.")
        return math.inf if math.isnan(number.item()) else float(number.item())

    return error


def has_nan(results: Values) -> bool:
    arrays = (array for value in results.values() for array in _arrays_in(value))
    return any(is_inexact(dtype_name(array)) and np.isnan(array).any() for array in arrays)


def _arrays_in(value: Value) -> Iterator[Value]:
    """A result may be a sequence of tensors, or of maps from a label to a score."""
    if not is_sequence(value):
        yield value
        return
    for item in value:
        yield np.array(list(item.values())) if isinstance(item, Mapping) else item


def _error(expected: Value, actual: Value) -> float:
    if expected.shape != actual.shape:
        return math.inf
    if is_sequence(expected):
        return max(map(_error, _arrays_in(expected), _arrays_in(actual)), default=0.0)
    if not is_inexact(dtype_name(expected)):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    wanted, got = (np.asarray(widened(value), np.float64).ravel() for value in (expected, actual))
    agree = ((wanted <= _MASK_LEVEL) & (got <= _NARROW_MASK_LEVEL)) | (np.isinf(wanted) & (wanted == got))
    with np.errstate(all="ignore"):
        difference = np.linalg.norm((got - wanted)[~agree])
        error = float(difference / np.linalg.norm(wanted[~agree])) if difference else 0.0
    return error if math.isfinite(error) else math.inf
