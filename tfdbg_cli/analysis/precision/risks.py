"""Finds what would overflow, vanish or lose most if a float32 run were made in a narrower dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from tfdbg_cli.analysis.diff.flow import is_weight_or_literal
from tfdbg_cli.analysis.diff.metrics import ErrorMetrics
from tfdbg_cli.analysis.diff.search import fetch_values
from tfdbg_cli.analysis.diff.tolerance import BFLOAT16, EIGHT_BITS, FLOAT16
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Execution, Mark, Node, Tensor
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS, MOVING_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import Value, largest_finite, widened

_ROUNDINGS = {"float16": FLOAT16, "bfloat16": BFLOAT16, "int8": EIGHT_BITS}
_WIDE = ("float32", "float64")
SAFE_HEADROOM = 2  # other inputs than this run's may well be this much larger
_MASK_LEVEL = -1e8
_LEVELS = 255
_PASSES_ERROR_ON = {OpKind.MULTIPLY, OpKind.DIVIDE, OpKind.ADD, OpKind.SUBTRACT, OpKind.CAST, *MOVING_KINDS}
_LONGEST_FEEDER_CHAIN = 8
# The error of these ops is bounded by that of their operands, so rerunning them on rounded values would tell nothing.
_WELL_BEHAVED = {
    OpKind.CONSTANT,
    OpKind.MATMUL,
    OpKind.CONVOLUTION,
    OpKind.MULTIPLY,
    OpKind.CAST,
    *MOVING_KINDS,
}


class Hazard(StrEnum):
    """What a narrower dtype can do to a tensor, the most serious first."""

    OVERFLOW = "overflow"
    TIGHT = "tight"
    FLUSH = "flush to zero"
    LOSS = "loss"
    MASK = "mask"


@dataclass(frozen=True)
class Risk:
    """How one tensor would fare. `hazard` is None if it is safe."""

    tensor: Tensor
    hazard: Hazard | None
    largest: float
    headroom: float  # how many times larger it could be; for int8, how many steps a typical element spans
    error: float | None = None  # relative, from rounding it, or from rounding its node's inputs if that is worse
    flushed: float | None = None  # the fraction of its non-zero elements that become 0
    amplified: bool = False  # whether the error comes from rounding the inputs


@dataclass(frozen=True)
class Assessment:
    dtype: str
    risks: Sequence[Risk]  # the most serious first
    safe: Sequence[Risk]  # the rest, the least headroom first
    keep: Sequence[Node]  # in running order
    overflowed: Sequence[Tensor]  # already in float16, and infinite from finite inputs
    survives: bool  # whether the results are finite
    unseen: int  # tensors of which only statistics were kept


def assess(run: Run, dtype: str) -> Assessment:
    fetch_values(run)
    tensors = _wide_tensors(run)
    found = []
    for count, tensor in enumerate(tensors):
        report_progress("Rounding", count, len(tensors))
        if (stats := tensor.statistics()) and stats.min is not None:
            found.append(_risk(tensor, stats, dtype))
    risks = sorted((risk for risk in found if risk.hazard), key=_severity)
    safe = sorted((risk for risk in found if not risk.hazard), key=lambda risk: risk.headroom)
    unseen = sum(risk.tensor.cached_value is None and risk.tensor.value_or_none() is None for risk in found)
    overflowed = _overflowed(run)
    already = [Risk(tensor, Hazard.OVERFLOW, math.inf, 0) for tensor in overflowed if dtype == "float16"]
    survives = not (run.error or any(result.is_nonfinite() for result in run.results))
    kept = {node for group in nodes_to_keep(run, [*already, *risks], dtype) for node in group}
    return Assessment(dtype, risks, safe, [node for node in run.nodes() if node in kept], overflowed, survives, unseen)


def range_risks(run: Run, dtype: str) -> list[Risk]:
    """The tensors that would overflow a float dtype, or come near to it. This needs only their statistics."""
    measured = ((tensor, tensor.statistics()) for tensor in _wide_tensors(run))
    risks = (_range_risk(tensor, stats, dtype) for tensor, stats in measured if stats and stats.min is not None)
    return [risk for risk in risks if risk.hazard in (Hazard.OVERFLOW, Hazard.TIGHT)]


def _wide_tensors(run: Run) -> list[Tensor]:
    read = (tensor for execution in run.executions for tensor in execution.inputs)
    tensors = dict.fromkeys([*read, *run.tensors])
    return [tensor for tensor in tensors if tensor.dtype in _WIDE and Mark.UNINITIALISED not in tensor.marks]


def _severity(risk: Risk) -> tuple[int, float]:
    assert risk.hazard
    by_range = risk.hazard in (Hazard.OVERFLOW, Hazard.TIGHT, Hazard.MASK)
    return list(Hazard).index(risk.hazard), risk.headroom if by_range else -(risk.error or 0)


def _range_risk(tensor: Tensor, stats: Statistics, dtype: str) -> Risk:
    low, high, largest = stats.min or 0.0, stats.max or 0.0, stats.absmax or 0.0
    is_mask = low < _MASK_LEVEL and high < -low * 1e-3
    if dtype == "int8":
        step = (max(high, 0) - min(low, 0)) / _LEVELS
        headroom = _typical(stats) / step if step else math.inf
    else:
        headroom = largest_finite(dtype) / largest if largest else math.inf
    if headroom < SAFE_HEADROOM and (is_mask or dtype != "int8"):
        hazard = Hazard.MASK if is_mask else Hazard.OVERFLOW if headroom < 1 else Hazard.TIGHT
        return Risk(tensor, hazard, largest, headroom)
    return Risk(tensor, None, largest, headroom)


def _risk(tensor: Tensor, stats: Statistics, dtype: str) -> Risk:
    by_range, value = _range_risk(tensor, stats, dtype), tensor.value_or_none()
    numbers = stats.sample if value is None else value
    if by_range.hazard or numbers is None:
        return by_range
    largest, headroom = by_range.largest, by_range.headroom
    rounded = _rounded(numbers, dtype, stats.min or 0.0, stats.max or 0.0)
    metrics, limit = ErrorMetrics(rounded, numbers), _ROUNDINGS[dtype].node
    error = metrics.channel.error if metrics.channel and metrics.is_local else metrics.relative
    flushed = 1 - np.count_nonzero(rounded) / (np.count_nonzero(numbers) or 1) if largest else 0.0
    if metrics.error > limit:
        return Risk(
            tensor, Hazard.FLUSH if flushed > metrics.error / 10 else Hazard.LOSS, largest, headroom, error, flushed
        )
    if dtype != "int8" and (amplified := _error_from_rounded_inputs(tensor, dtype)) > limit:
        return Risk(tensor, Hazard.LOSS, largest, headroom, amplified, flushed, amplified=True)
    # Whole numbers such as positions are wrong once rounding merges them, however small the relative error.
    merges = dtype != "int8" and largest > 256 and _is_whole(numbers) and not np.array_equal(rounded, numbers)
    return Risk(tensor, Hazard.LOSS if merges and numbers.size > 1 else None, largest, headroom, error, flushed)


def _typical(stats: Statistics) -> float:
    sizes = np.abs(stats.sample[np.isfinite(stats.sample)]) if stats.sample is not None else np.zeros(0)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else math.hypot(stats.mean or 0, stats.std or 0)


def _is_whole(numbers: Value) -> bool:
    return bool(np.array_equal(numbers, np.rint(numbers)) and np.abs(numbers).max() < 1 << 24 and numbers.min() >= 0)


def _rounded(value: Value, dtype: str, low: float = 0, high: float = 0) -> Value:
    """A value as the narrow dtype would hold it. For int8, one scale covers the range from `low` to `high`."""
    with np.errstate(all="ignore"):
        if dtype == "int8":
            step = (max(high, 0) - min(low, 0)) / _LEVELS or 1
            return np.asarray(np.rint(value / step) * step)
        import ml_dtypes

        return value.astype(np.float16 if dtype == "float16" else ml_dtypes.bfloat16).astype(value.dtype)


def _error_from_rounded_inputs(tensor: Tensor, dtype: str) -> float:
    """Rerun a tensor's op on rounded inputs, since cancellation or a steep function can amplify their error."""
    maker = tensor.producer
    if maker is None or maker.rerun is None or maker.node.kind in _WELL_BEHAVED or tensor.aliases:
        return 0
    try:
        inputs = [_rounded_within_range(source, dtype) for source in maker.inputs]
        return ErrorMetrics(
            widened(maker.rerun(inputs)[tensor.slot]), tensor.value(), _ROUNDINGS[dtype].node / 2, masks=True
        ).error
    except Exception:  # a value that was not kept, or an op that refuses it
        return 0


def _rounded_within_range(tensor: Tensor, dtype: str) -> Value:
    """Leaves a tensor that would overflow unrounded: it is reported by itself, and will stay in float32."""
    value, stats = tensor.value(), tensor.statistics()
    if tensor.dtype not in _WIDE or stats is None or (stats.absmax or 0) > largest_finite(dtype):
        return value
    return _rounded(value, dtype)


def nodes_to_keep(run: Run, risks: Sequence[Risk], dtype: str) -> list[list[Node]]:
    """For each risk, the nodes that remove it by staying wide. A tensor stays wide if its maker and readers all do."""
    readers: dict[Tensor, list[Execution]] = defaultdict(list)
    for execution in run.executions:
        for tensor in execution.inputs:
            readers[tensor].append(execution)
    groups = []
    for risk in risks:
        maker = risk.tensor.producer
        others = _feeders(maker, dtype) if maker and risk.amplified else readers[risk.tensor]
        groups.append([execution.node for execution in (maker, *others) if execution])
    return groups


def _feeders(execution: Execution, dtype: str) -> Iterator[Execution]:
    """The nodes that compute a sensitive node's inputs, back through every op that passes rounding error on in full."""
    level = [execution]
    for _ in range(_LONGEST_FEEDER_CHAIN):
        inputs = (tensor for reader in level for tensor in reader.inputs if tensor.dtype in _WIDE)
        makers = list(
            dict.fromkeys(tensor.producer for tensor in inputs if tensor.producer and not _is_exact(tensor, dtype))
        )
        yield from makers
        level = [maker for maker in makers if maker.node.kind in _PASSES_ERROR_ON]


def _is_exact(tensor: Tensor, dtype: str) -> bool:
    value = tensor.value_or_none()
    return value is not None and np.array_equal(_rounded(value, dtype), value)


def _overflowed(run: Run) -> list[Tensor]:
    narrow = (
        tensor
        for tensor in run.tensors
        if tensor.dtype == "float16" and tensor.is_nonfinite() and not is_weight_or_literal(tensor)
    )
    born = (
        tensor for tensor in narrow if tensor.producer and not any(map(Tensor.is_nonfinite, tensor.producer.inputs))
    )
    return [
        tensor
        for tensor in born
        if (stats := tensor.statistics()) and (stats.posinf or (stats.inf and _multiplies(tensor)))
    ]


def _multiplies(tensor: Tensor) -> bool:
    """A -inf counts as an overflow only after a matrix product or a convolution. Elsewhere it is probably a mask."""
    return tensor.producer is not None and tensor.producer.node.kind in LINEAR_KINDS
