"""The few figures that say how a training step went, and a job's log of them. They are cheap enough for every step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_SAMPLE_EVERY = 50
_FIRST_STEPS, _RECENT_STEPS = 10, 200  # these are always kept whole
_MOST_OLDER_STEPS = 8000
_MOST_OLDER_STEPS_WITH_WEIGHTS = 200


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
    recomputed: bool = False  # the figures come from a second pass over the step, which may round differently


class HealthEntry(NamedTuple):
    """A training step, or the evaluation that follows one. Step 0 is before the first update."""

    step: int
    run: int  # the run's number
    health: StepHealth
    batches: int = 1  # how many runs an evaluation's loss is the mean of; `run` is then the last


class MeasuredRun(Protocol):
    """What the log reads of a Run, which cannot be imported here since it holds a StepHealth."""

    number: int
    step: int | None
    health: StepHealth | None
    earlier_health: Sequence[StepHealth]

    @property
    def kind(self) -> str: ...


def total_norm(norms: Sequence[float]) -> float:
    """The norm of all the weights' gradients together. It is NaN if any of them is."""
    total = math.hypot(*norms)
    return sum(norms) if math.isinf(total) else total  # hypot prefers Inf to NaN


def is_sampled_step(steps_seen: int) -> bool:
    """Whether to measure the costlier figures at the nth step that this process sees, counted from 1."""
    return steps_seen <= 10 or steps_seen % (10 if steps_seen <= 200 else _SAMPLE_EVERY) == 0


class HealthLog:
    """A job's figures in bounded memory, oldest first. One thread adds to it, and any may read a copy of its lists.

    The first 10 steps and the last 200 are whole. Of those between, it keeps every `stride`th and the worst of each
    stretch, so a spike is never thinned away, and only a few of them keep their figures for each weight.
    """

    def __init__(self) -> None:
        self.training: list[HealthEntry] = []
        self.evaluation: list[HealthEntry] = []
        self.stride = 1
        self._thinned_up_to = _FIRST_STEPS  # a position in `training`

    def add(self, run: MeasuredRun) -> HealthEntry | None:
        """Log a run's figures, if it has any, and return its entry. They replace any that its step had."""
        if run.earlier_health and (not self.training or self.training[-1].run < run.number):
            self.training += earlier_entries(run)
        health = run.health
        if health is None:
            return None
        entry = HealthEntry(run.step or 0, run.number, health)
        if run.kind == "training":
            put(self.training, entry)
            if len(self.training) >= self._thinned_up_to + 2 * _RECENT_STEPS:
                self._thin()
            return entry
        if health.loss is None:
            return None
        last = self.evaluation[-1] if self.evaluation else None
        if last and last.run == run.number:
            return last
        if last and last.step == entry.step and last.health.loss is not None:
            mean = (last.health.loss * last.batches + health.loss) / (last.batches + 1)
            entry = HealthEntry(entry.step, run.number, StepHealth(loss=mean), last.batches + 1)
        put(self.evaluation, entry)
        if len(self.evaluation) > _MOST_OLDER_STEPS:
            self.evaluation = self.evaluation[:-_RECENT_STEPS:2] + self.evaluation[-_RECENT_STEPS:]
        return entry

    def _thin(self) -> None:
        """Builds a new list, so that a reader on another thread never sees one that is half thinned."""
        entries, start = self.training, self._thinned_up_to
        older = entries[_FIRST_STEPS:start] + self._thinned(entries[start : start + _RECENT_STEPS])
        if len(older) > _MOST_OLDER_STEPS:
            self.stride *= 2
            stretches = (older[first : first + _RECENT_STEPS] for first in range(0, len(older), _RECENT_STEPS))
            older = [entry for stretch in stretches for entry in self._thinned(stretch)]
        with_weights = [position for position, entry in enumerate(older) if entry.health.names]
        if len(with_weights) > _MOST_OLDER_STEPS_WITH_WEIGHTS:
            for position in with_weights[1::2]:
                older[position] = _without_weights(older[position])
        self.training = entries[:_FIRST_STEPS] + older + entries[start + _RECENT_STEPS :]
        self._thinned_up_to = _FIRST_STEPS + len(older)

    def _thinned(self, stretch: Sequence[HealthEntry]) -> list[HealthEntry]:
        worst = (
            max(stretch, key=lambda entry: severity(entry.health.loss)),
            max(stretch, key=lambda entry: 0 if entry.health.skipped else severity(entry.health.grad_norm)),
        )
        kept = []
        for entry in stretch:
            if entry is worst[0] or entry is worst[1]:
                kept.append(entry)
            elif entry.step % self.stride == 0:
                kept.append(entry if entry.step % _SAMPLE_EVERY == 0 else _without_weights(entry))
        return kept


def earlier_entries(run: MeasuredRun) -> list[HealthEntry]:
    """Those of the steps that were reported together with this one."""
    step, number = run.step or 0, run.number
    ages = enumerate(run.earlier_health, -len(run.earlier_health))
    return [HealthEntry(step + age, number + age, health) for age, health in ages]


def put(entries: list[HealthEntry], entry: HealthEntry) -> None:
    """Append an entry, in place of the last one if that is of the same step or run."""
    if entries and (entries[-1].step == entry.step or entries[-1].run == entry.run):
        entries[-1] = entry
    else:
        entries.append(entry)


def severity(figure: float | None) -> float:
    """Orders losses or norms from best to worst. NaN is worst, and what was not measured is best."""
    if figure is None:
        return -math.inf
    return figure if math.isfinite(figure) else math.inf


def _without_weights(entry: HealthEntry) -> HealthEntry:
    health = entry.health
    if not health.names:
        return entry
    curves = StepHealth(health.loss, health.lr, health.grad_norm, skipped=health.skipped, recomputed=health.recomputed)
    return HealthEntry(entry.step, entry.run, curves)
