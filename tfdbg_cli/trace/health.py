"""The few figures that say how a training step went, and a job's log of them. They are cheap enough for every step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tfdbg_cli.trace.run import Run

_SAMPLE_EVERY = 50


@dataclass(slots=True)
class StepHealth:
    """The figures of one run. A figure that was not measured is None, never 0.

    Gradient norms are exact L2 norms, taken before clipping and with any loss scale divided out. An evaluation run has
    only a loss. The last three figures cost more, so an adapter measures them only where `is_sampled_step` says, and
    may estimate them from a part of each weight. It may fill them in up to one step late.
    """

    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None  # of all the weights together
    names: tuple[str, ...] = ()  # of the weights that have a gradient; pass the same tuple at every step
    grad_norms: Sequence[float] = ()  # one for each name
    skipped: bool = False  # the update was not applied, as after an overflow under a loss scale
    weight_norms: Mapping[str, float] | None = None  # before the update
    update_ratios: Mapping[str, float] | None = None  # the norm of the weight's change, over the weight's norm
    dead_units: Mapping[str, float] | None = None  # the share of a layer's output units whose gradient is all zero


class HealthEntry(NamedTuple):
    step: int
    run: int  # the run's number
    health: StepHealth


def total_norm(norms: Sequence[float]) -> float:
    """The norm of all the weights' gradients together. It is NaN if any of them is."""
    total = math.hypot(*norms)
    return sum(norms) if math.isinf(total) else total  # hypot prefers Inf to NaN


def is_sampled_step(steps_seen: int) -> bool:
    """Whether to measure the costlier figures at the nth step that this process sees, counted from 1."""
    return steps_seen <= 10 or steps_seen % (10 if steps_seen <= 200 else _SAMPLE_EVERY) == 0


class HealthLog:
    """A job's figures in bounded memory: every recent step, and fewer of the older ones. Oldest first."""

    def __init__(self) -> None:
        self.training: list[HealthEntry] = []
        self.evaluation: list[HealthEntry] = []

    def add(self, run: Run) -> None:
        """Log a finished run, if it has figures."""
        health = getattr(run, "health", None)
        if health is not None:
            entries = self.training if run.kind == "training" else self.evaluation
            entries.append(HealthEntry(run.step or 0, run.number, health))
