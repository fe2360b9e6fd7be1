"""Two tensors, one from each run, that should hold the same numbers."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np

from tfdbg_cli.analysis.diff.gap import Gap, mismatch
from tfdbg_cli.analysis.diff.layout import Layout, is_numeric, size_of
from tfdbg_cli.analysis.diff.tolerance import rounding_of_tensors
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import sample_places
from tfdbg_cli.trace.values import Value, is_sequence


class Basis(StrEnum):
    """Why two tensors were paired."""

    NAME = "name"
    STRUCTURE = "structure"
    SOURCE = "source line"
    WEIGHTS = "weights"
    VALUES = "values"
    ORDER = "order"


@dataclass(eq=False)
class Pair:
    """The subject is the side that is searched for the fault, and the reference the side that it is held against."""

    subject: Tensor
    reference: Tensor
    basis: Basis
    layout: Layout = field(default_factory=Layout)
    is_result: bool = False

    @property
    def fits(self) -> bool:
        return size_of(self.subject) == size_of(self.reference)

    def values(self) -> tuple[Value, Value] | None:
        """Both in the subject's shape; None if they do not fit or one was not kept."""
        ours, theirs = self.subject.value_or_none(), self.reference.value_or_none()
        if ours is None or theirs is None or not self.fits:
            return None
        return self.layout.decoded(ours), self.layout.arranged(theirs, ours.shape)

    @cached_property
    def gap(self) -> Gap | None:
        """None if too little was kept to tell."""
        return self.measure()

    @property
    def error(self) -> float:
        return self.gap.error if self.gap else 0.0

    @property
    def is_broken(self) -> bool:
        """Whether no relative error describes it: the shapes differ, or one side is not finite."""
        return not self.fits or bool(self.gap and self.gap.nonfinite)

    def measure(self, atol: float = 0.0) -> Gap | None:
        if not self.fits:
            return mismatch()
        if values := self.values():
            return self.between(*values, atol)
        ours, theirs = _sample(self.subject), _sample(self.reference)
        if ours is None or theirs is None or ours.shape != theirs.shape or self.layout.axes:
            ours, theirs = _summary(self.subject), _summary(self.reference)
        if ours is None or theirs is None:
            return None
        gap = self.between(self.layout.decoded(ours), theirs, atol)
        gap.sampled = True
        return gap

    def between(self, ours: Value, theirs: Value, atol: float = 0.0) -> Gap:
        """Measures other values of this pair by the same rules."""
        if not (is_numeric(self.subject) and is_numeric(self.reference)):
            ours, theirs = _as_numbers(ours, theirs)
        if ours.shape != theirs.shape:
            return mismatch()
        noise = rounding_of_tensors([self.subject, self.reference]).node / 2
        return Gap(ours, theirs, noise, atol, masks=not self.is_result)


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
    """A sequence's items end to end. Anything else is equal or not."""
    if is_sequence(ours) and is_sequence(theirs) and ours.size and theirs.size:
        flat = [np.concatenate([_items(each) for each in value]) for value in (ours, theirs)]
        if all(each.dtype.kind not in "OUST" for each in flat):
            return flat[0], flat[1]
        ours, theirs = flat
    if ours.shape != theirs.shape:
        return ours, theirs
    return np.asarray(ours == theirs, float), np.ones(ours.shape)


def _items(item: object) -> Value:
    return np.asarray(list(item.values()) if isinstance(item, dict) else item).reshape(-1)
