"""Two tensors, one from each run, that should hold the same numbers."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np

from tfdbg_cli.analysis.diff.layout import Layout, is_numeric, size_of
from tfdbg_cli.analysis.diff.metrics import ErrorMetrics, mismatch
from tfdbg_cli.analysis.diff.tolerance import rounding_of_tensors
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import sample_places
from tfdbg_cli.trace.values import Value, is_sequence


class PairedBy(StrEnum):
    """Why two tensors were paired."""

    NAME = "name"
    STRUCTURE = "structure"
    SOURCE = "source line"
    WEIGHTS = "weights"
    VALUES = "values"
    ORDER = "order"


@dataclass(eq=False)
class Pair:
    """A subject tensor and its partner in the reference. Their error is measured on first use, and then kept."""

    subject: Tensor
    reference: Tensor
    paired_by: PairedBy
    layout: Layout = field(default_factory=Layout)
    is_result: bool = False

    @property
    def fits(self) -> bool:
        """Whether both have the same number of elements."""
        return size_of(self.subject) == size_of(self.reference)

    def values(self) -> tuple[Value, Value] | None:
        """Both values, in the subject's shape. None if their sizes differ or one was not kept."""
        ours, theirs = self.subject.value_or_none(), self.reference.value_or_none()
        if ours is None or theirs is None or not self.fits:
            return None
        return self.layout.decoded(ours), self.layout.arranged(theirs, ours.shape)

    @cached_property
    def metrics(self) -> ErrorMetrics | None:
        """None if neither values, samples nor statistics were kept."""
        return self.measure()

    @property
    def error(self) -> float:
        return self.metrics.error if self.metrics else 0.0

    @property
    def is_total_mismatch(self) -> bool:
        """Whether no relative error describes it: the shapes differ, or one side is not finite."""
        return not self.fits or bool(self.metrics and self.metrics.nonfinite)

    def measure(self, atol: float = 0.0) -> ErrorMetrics | None:
        if not self.fits:
            return mismatch()
        if values := self.values():
            return self.between(*values, atol)
        ours, theirs = _sample(self.subject), _sample(self.reference)
        if ours is None or theirs is None or ours.shape != theirs.shape or self.layout.axes:
            ours, theirs = _summary(self.subject), _summary(self.reference)
        if ours is None or theirs is None:
            return None
        metrics = self.between(self.layout.decoded(ours), theirs, atol)
        metrics.sampled = True
        return metrics

    def between(self, ours: Value, theirs: Value, atol: float = 0.0) -> ErrorMetrics:
        """Measure two other arrays, such as a rerun's outputs, by the rules that apply to this pair."""
        if not (is_numeric(self.subject) and is_numeric(self.reference)):
            ours, theirs = _as_numbers(ours, theirs)
        if ours.shape != theirs.shape:
            return mismatch()
        noise = rounding_of_tensors([self.subject, self.reference]).node / 2
        return ErrorMetrics(ours, theirs, noise, atol, masks=not self.is_result)


def _sample(tensor: Tensor) -> Value | None:
    if tensor.stats and tensor.stats.sample is not None and tensor.stats.sample.size:
        return tensor.stats.sample
    value = tensor.value_or_none() if is_numeric(tensor) else None
    return None if value is None else value.reshape(-1)[sample_places(value.size)]


def _summary(tensor: Tensor) -> Value | None:
    stats = tensor.statistics()
    if stats is None or (stats.finite and stats.mean is None):
        return None
    return np.array([stats.min, stats.max, stats.mean, stats.std, np.nan if stats.nan else 0], float)


def _as_numbers(ours: Value, theirs: Value) -> tuple[Value, Value]:
    """Make non-numeric values measurable: join a sequence's items, and score anything else 1 where it is equal."""
    if is_sequence(ours) and is_sequence(theirs) and ours.size and theirs.size:
        flat = [np.concatenate([_items(item) for item in value]) for value in (ours, theirs)]
        if all(array.dtype.kind not in "OUST" for array in flat):
            return flat[0], flat[1]
        ours, theirs = flat
    if ours.shape != theirs.shape:
        return ours, theirs
    return np.asarray(ours == theirs, float), np.ones(ours.shape)


def _items(item: object) -> Value:
    return np.asarray(list(item.values()) if isinstance(item, dict) else item).reshape(-1)
