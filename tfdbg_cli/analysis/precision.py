"""Finds what would overflow, vanish or lose most if a float32 run were made in a narrower dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from tfdbg_cli.analysis.diff.flow import is_given
from tfdbg_cli.analysis.diff.gap import Gap
from tfdbg_cli.analysis.diff.search import fetch_values
from tfdbg_cli.analysis.diff.tolerance import BFLOAT16, EIGHT_BITS, FLOAT16
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Execution, Mark, Node, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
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
# Their error is bounded by their operands', so running them again on rounded values would tell nothing.
_WELL_BEHAVED = {
    OpKind.CONSTANT,
    OpKind.MATMUL,
    OpKind.CONVOLUTION,
    OpKind.MULTIPLY,
    OpKind.CAST,
    *MOVING_KINDS,
}


class Hazard(StrEnum):
    """The gravest first."""

    OVERFLOW = "overflow"
    TIGHT = "tight"
    FLUSH = "flush to zero"
    LOSS = "loss"
    MASK = "mask"


@dataclass(frozen=True)
class Risk:
    tensor: Tensor
    hazard: Hazard | None
    largest: float
    headroom: float  # how many times larger it could be; for int8, how many steps a typical element spans
    error: float | None = None  # relative, from rounding it, or from rounding its node's inputs if that is worse
    flushed: float | None = None  # the share of its elements that become 0 and were not
    amplified: bool = False  # whether the error comes from rounding the inputs


@dataclass(frozen=True)
class Assessment:
    dtype: str
    risks: Sequence[Risk]  # the gravest first
    safe: Sequence[Risk]  # the rest, the least headroom first
    keep: Sequence[Node]  # in running order
    overflowed: Sequence[Tensor]  # already in float16, and infinite from finite inputs
    survives: bool  # whether the results are finite
    unseen: int  # tensors of which only statistics were kept


def assess(run: Run, dtype: str) -> Assessment:
    fetch_values(run)
    read = (tensor for execution in run.executions for tensor in execution.inputs)
    tensors = [each for each in dict.fromkeys([*read, *run.tensors]) if each.dtype in _WIDE]
    tensors = [each for each in tensors if Mark.UNINITIALISED not in each.marks]
    found = []
    for count, tensor in enumerate(tensors):
        report_progress("Rounding", count, len(tensors))
        if (stats := tensor.statistics()) and stats.min is not None:
            found.append(_risk(tensor, stats, dtype))
    risks = sorted((each for each in found if each.hazard), key=_gravity)
    safe = sorted((each for each in found if not each.hazard), key=lambda each: each.headroom)
    unseen = sum(each.tensor.held is None and each.tensor.value_or_none() is None for each in found)
    overflowed = _overflowed(run)
    already = [Risk(each, Hazard.OVERFLOW, math.inf, 0) for each in overflowed if dtype == "float16"]
    survives = not (run.error or any(each.is_nonfinite() for each in run.results))
    return Assessment(dtype, risks, safe, _nodes_to_keep(run, [*already, *risks], dtype), overflowed, survives, unseen)


def _gravity(risk: Risk) -> tuple[int, float]:
    assert risk.hazard
    by_range = risk.hazard in (Hazard.OVERFLOW, Hazard.TIGHT, Hazard.MASK)
    return list(Hazard).index(risk.hazard), risk.headroom if by_range else -(risk.error or 0)


def _risk(tensor: Tensor, stats: Statistics, dtype: str) -> Risk:
    low, high = stats.min or 0.0, stats.max or 0.0
    largest, value = stats.absmax or 0.0, tensor.value_or_none()
    is_mask = low < _MASK_LEVEL and high < -low * 1e-3
    if dtype == "int8":
        step = (max(high, 0) - min(low, 0)) / _LEVELS
        headroom = _typical(stats) / step if step else math.inf
    else:
        headroom = largest_finite(dtype) / largest if largest else math.inf
    if headroom < SAFE_HEADROOM and (is_mask or dtype != "int8"):
        hazard = Hazard.MASK if is_mask else Hazard.OVERFLOW if headroom < 1 else Hazard.TIGHT
        return Risk(tensor, hazard, largest, headroom)
    numbers = stats.sample if value is None else value
    if numbers is None:
        return Risk(tensor, None, largest, headroom)
    rounded = _rounded(numbers, dtype, low, high)
    gap, limit = Gap(rounded, numbers), _ROUNDINGS[dtype].node
    error = gap.channel.error if gap.channel and gap.is_local else gap.relative
    flushed = 1 - np.count_nonzero(rounded) / (np.count_nonzero(numbers) or 1) if largest else 0.0
    if gap.error > limit:
        return Risk(
            tensor, Hazard.FLUSH if flushed > gap.error / 10 else Hazard.LOSS, largest, headroom, error, flushed
        )
    if dtype != "int8" and (amplified := _error_from_rounded_inputs(tensor, dtype)) > limit:
        return Risk(tensor, Hazard.LOSS, largest, headroom, amplified, flushed, amplified=True)
    # Positions and counts that merge into their neighbours are wrong, however small the relative error.
    merges = dtype != "int8" and largest > 256 and _is_whole(numbers) and not np.array_equal(rounded, numbers)
    return Risk(tensor, Hazard.LOSS if merges and numbers.size > 1 else None, largest, headroom, error, flushed)


def _typical(stats: Statistics) -> float:
    sizes = np.abs(stats.sample[np.isfinite(stats.sample)]) if stats.sample is not None else np.zeros(0)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else math.hypot(stats.mean or 0, stats.std or 0)


def _is_whole(numbers: Value) -> bool:
    return bool(np.array_equal(numbers, np.rint(numbers)) and np.abs(numbers).max() < 1 << 24 and numbers.min() >= 0)


def _rounded(value: Value, dtype: str, low: float = 0, high: float = 0) -> Value:
    """As the narrow dtype would hold it. int8 has one scale for the tensor, from its range."""
    with np.errstate(all="ignore"):
        if dtype == "int8":
            step = (max(high, 0) - min(low, 0)) / _LEVELS or 1
            return np.asarray(np.rint(value / step) * step)
        import ml_dtypes

        return value.astype(np.float16 if dtype == "float16" else ml_dtypes.bfloat16).astype(value.dtype)


def _error_from_rounded_inputs(tensor: Tensor, dtype: str) -> float:
    """Cancellation and steep functions make much of a small change."""
    maker = tensor.producer
    if maker is None or maker.rerun is None or maker.node.kind in _WELL_BEHAVED or tensor.aliases:
        return 0
    try:
        inputs = [_rounded_within_range(each, dtype) for each in maker.inputs]
        return Gap(
            widened(maker.rerun(inputs)[tensor.slot]), tensor.value(), _ROUNDINGS[dtype].node / 2, masks=True
        ).error
    except Exception:  # a value that was not kept, or an op that refuses it
        return 0


def _rounded_within_range(tensor: Tensor, dtype: str) -> Value:
    """What overflows is reported already, and stays in float32."""
    value, stats = tensor.value(), tensor.statistics()
    if tensor.dtype not in _WIDE or stats is None or (stats.absmax or 0) > largest_finite(dtype):
        return value
    return _rounded(value, dtype)


def _nodes_to_keep(run: Run, risks: Sequence[Risk], dtype: str) -> list[Node]:
    """A tensor stays wide only if its maker and all its readers do."""
    readers: dict[Tensor, list[Execution]] = defaultdict(list)
    for execution in run.executions:
        for tensor in execution.inputs:
            readers[tensor].append(execution)
    kept: set[Node] = set()
    for risk in risks:
        maker = risk.tensor.producer
        kept.update([maker.node] if maker else [])
        if maker and risk.amplified:
            kept.update(each.node for each in _feeders(maker, dtype))
        else:
            kept.update(each.node for each in readers[risk.tensor])
    return [node for node in run.nodes() if node in kept]


def _feeders(execution: Execution, dtype: str) -> Iterator[Execution]:
    """The nodes that make its inputs, as far back as rounding would reach them undiminished."""
    level = [execution]
    for _ in range(_LONGEST_FEEDER_CHAIN):
        inputs = (tensor for each in level for tensor in each.inputs if tensor.dtype in _WIDE)
        makers = list(dict.fromkeys(each.producer for each in inputs if each.producer and not _is_exact(each, dtype)))
        yield from makers
        level = [each for each in makers if each.node.kind in _PASSES_ERROR_ON]


def _is_exact(tensor: Tensor, dtype: str) -> bool:
    value = tensor.value_or_none()
    return value is not None and np.array_equal(_rounded(value, dtype), value)


def _overflowed(run: Run) -> list[Tensor]:
    narrow = (each for each in run.tensors if each.dtype == "float16" and each.is_nonfinite() and not is_given(each))
    born = (each for each in narrow if each.producer and not any(map(Tensor.is_nonfinite, each.producer.inputs)))
    return [
        each for each in born if (stats := each.statistics()) and (stats.posinf or (stats.inf and _multiplies(each)))
    ]


def _multiplies(tensor: Tensor) -> bool:
    """Elsewhere a -inf is most likely a mask."""
    return tensor.producer is not None and tensor.producer.node.kind in (OpKind.MATMUL, OpKind.CONVOLUTION)
