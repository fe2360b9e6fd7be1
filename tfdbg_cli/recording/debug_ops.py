"""What a watch computes from a tensor: TensorFlow's three debug ops, with the same outputs and attributes."""

import math
import re
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.trace.statistics import measure
from tfdbg_cli.trace.values import Value, dtype_name, widened

IDENTITY, NAN_COUNT, NUMERIC_SUMMARY = DEBUG_OPS = ("DebugIdentity", "DebugNanCount", "DebugNumericSummary")

TENSORFLOW_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64",
    9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32",
    23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn",
}  # fmt: skip
_DTYPE_CODES = {name: code for code, name in TENSORFLOW_DTYPES.items()}
_NONFINITE_COUNTS = [2, 3, 7]  # where a numeric summary counts NaN, -Inf and +Inf
_SPELLING = re.compile(r"(\w+)(?:\((.*)\))?")


@dataclass(frozen=True)
class DebugOp:
    name: str
    lower_bound: float = -math.inf  # an element at or beyond a bound counts as infinite
    upper_bound: float = math.inf
    mute_if_healthy: bool = False

    def apply(self, value: Value) -> Value | None:
        """The op's output. None if `mute_if_healthy` is set and no element is NaN, infinite or out of bounds."""
        if self.name == IDENTITY:
            return value.copy()
        if self.name == NAN_COUNT:
            return np.array([measure(value).nan], np.int64)
        summary = self._summary(value)
        return None if self.mute_if_healthy and not summary[_NONFINITE_COUNTS].any() else summary

    def _summary(self, value: Value) -> Value:
        stats = measure(value)
        numbers = widened(value) if value.dtype.kind not in "OUSTc" else np.empty(0)
        finite = numbers[np.isfinite(numbers)]
        low, high = finite <= np.float64(self.lower_bound), finite >= np.float64(self.upper_bound)
        inside = finite[~(low | high)]
        signs = [np.count_nonzero(test) for test in (inside < 0, inside == 0, inside > 0)]
        counts = [stats.nan, stats.neginf + np.count_nonzero(low), *signs, stats.posinf + np.count_nonzero(high & ~low)]
        figures: list[float | None] = [math.inf, -math.inf, math.nan, math.nan]
        if stats.std is not None:
            figures = [stats.min, stats.max, stats.mean, stats.std * stats.std]
        code = _DTYPE_CODES.get(dtype_name(value), 0)
        return np.array([1, value.size, *counts, *figures, code, value.ndim, *value.shape], np.float64)


def parse_debug_op(spelling: str) -> DebugOp:
    """Parse text such as `DebugIdentity` or `DebugNumericSummary(mute_if_healthy=true;upper_bound=1e4)`."""
    match = _SPELLING.fullmatch(spelling)
    if not match or match[1] not in DEBUG_OPS:
        hint = did_you_mean(spelling, DEBUG_OPS) or f" There are {', '.join(DEBUG_OPS)}."
        raise BadInput(f'"{spelling}" is not a debug op.{hint}')
    assignments = (assignment.partition("=") for assignment in (match[2] or "").split(";"))
    settings = {key.strip(): text.strip() for key, _, text in assignments}
    known = {"", "gated_grpc"}  # gated_grpc is accepted and ignored, since there is no gRPC server
    if match[1] == NUMERIC_SUMMARY:
        known |= {"lower_bound", "upper_bound", "mute_if_healthy"}
    if unknown := sorted(settings.keys() - known):
        raise BadInput(f'{match[1]} has no attribute "{unknown[0]}".')
    try:
        bounds = float(settings.get("lower_bound", "-inf")), float(settings.get("upper_bound", "inf"))
        mute_if_healthy = {"true": True, "false": False}[settings.get("mute_if_healthy", "false").lower()]
        return DebugOp(match[1], *bounds, mute_if_healthy)
    except (ValueError, KeyError):
        raise BadInput(f'In "{spelling}", a bound must be a number, and mute_if_healthy true or false.') from None
