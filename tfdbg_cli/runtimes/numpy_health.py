"""Measures a step's health figures with numpy, for the runtimes whose tensors numpy can read in place."""

import math
from collections.abc import Sequence

import numpy as np

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.health import StepHealth, is_sampled_step, total_norm
from tfdbg_cli.trace.values import Value, widened

_MOST_MICRO_BATCHES = 1024
_MOST_ELEMENTS_KEPT = 1 << 16  # of each weight, to compare with after the update


def wants_figures(attachment: Attachment, plan: Plan) -> bool:
    """False only where nothing could show them, as under a plain `check`, which so compiles no more than it must."""
    return attachment.light or attachment.controls is not None or plan.level > Level.CHECK


def norm_of(value: Value) -> float:
    numbers = value if value.itemsize >= 4 else widened(value)
    squares = float(np.vdot(numbers, numbers).real)
    if math.isinf(squares):  # finite elements can overflow the sum
        with np.errstate(all="ignore"):
            return math.sqrt(np.square(np.abs(numbers), dtype=np.float64).sum())
    return math.sqrt(squares)


def has_units(name: str, rank: int) -> bool:
    """Whether the weight's last axis runs over a layer's output units."""
    return rank >= 2 and "embed" not in name.lower()


def dead_share(gradient: Value) -> float:
    """The share of the places along the last axis at which the gradient is all zero."""
    return float(1 - widened(gradient).any(axis=tuple(range(gradient.ndim - 1))).mean()) if gradient.size else 0.0


class HealthMeter:
    """Makes the StepHealth of each step of one thread, and adds the costlier figures on the steps that are sampled.

    For each backward pass, call `measure`. If `is_sampling` is then true, call `before_update` with the weights that
    the pass read. While `awaits_update` is true, call `after_update` as soon as the new weights are known.
    """

    def __init__(self) -> None:
        self.latest = StepHealth()
        self.is_sampling = False
        self.continues_step = False  # set before `measure` if no update has followed the last backward pass
        self._passes = 0
        self._names: tuple[str, ...] = ()
        self._losses: list[float | None] = []  # of the step's micro-batches
        self._sampled: StepHealth | None = None
        self._kept: dict[str, Value] = {}

    @property
    def awaits_update(self) -> bool:
        return self._sampled is not None

    @property
    def samples_next(self) -> bool:
        """Whether the next backward pass will be sampled."""
        return self.samples_after(0)

    def samples_after(self, passes: int) -> bool:
        """Whether the backward pass that follows the next `passes` will be sampled."""
        return is_sampled_step(self._passes + passes + 1)

    def measure(
        self, names: tuple[str, ...], norms: Sequence[float], loss: float | None, is_complete: bool = True
    ) -> StepHealth:
        """`is_complete` is false if some weights' gradients were out of reach, which leaves their total unknown."""
        self._passes += 1
        self.is_sampling = is_sampled_step(self._passes)
        if self.continues_step and names == self._names:
            # The program sums these gradients with earlier ones, and the norm of that sum is not known.
            self._losses = [*self._losses[-_MOST_MICRO_BATCHES:], loss]
            known = [loss for loss in self._losses if loss is not None]
            self.latest = StepHealth(sum(known) / len(known) if len(known) == len(self._losses) else None)
        else:
            self._names, self._losses = names, [loss]
            self.latest = StepHealth(loss, None, total_norm(norms) if names and is_complete else None, names, norms)
        return self.latest

    def count_dead_units(self, gradients: dict[str, Value]) -> None:
        named = gradients.items()
        self.latest.dead_units = {name: dead_share(value) for name, value in named if has_units(name, value.ndim)}

    def before_update(self, weights: dict[str, Value]) -> None:
        self.latest.weight_norms = {name: norm_of(value) for name, value in weights.items()}
        self._sampled, self._kept = self.latest, {name: _part_of(value) for name, value in weights.items()}

    def after_update(self, weights: dict[str, Value]) -> None:
        """A weight that was all zero has no update ratio."""
        health, kept = self._sampled, self._kept
        self._sampled, self._kept = None, {}
        ratios = {}
        for name, value in weights.items():
            old, new = kept.get(name), _part_of(value)
            if old is not None and old.shape == new.shape and (size := norm_of(old)):
                with np.errstate(all="ignore"):
                    ratios[name] = norm_of(new - old) / size
        if health and ratios:
            health.update_ratios = ratios


def _part_of(weight: Value) -> Value:
    """A copy of evenly spaced elements. The odd stride keeps them from all falling in one column."""
    return widened(weight.reshape(-1)[:: weight.size // _MOST_ELEMENTS_KEPT | 1]).copy()
