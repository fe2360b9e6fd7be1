"""Finds the smallest conversion of a model whose error on some samples is within a target.

Each scheme is first tried with no more float32 than it must have. If that is not enough, a bisection finds how many of
the most sensitive nodes have to stay in float32, and then those that turn out not to matter are narrowed again.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tfdbg_cli.analysis.precision.error import ErrorFunction, Sample
from tfdbg_cli.analysis.precision.sensitivity import Group, nodes_near_overflow, sensitive_groups
from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.conversion import Candidate, Conversion, Converter, LoadedModel, Scheme

_RANKING_SAMPLES = 3
_MOST_PRUNING_TRIALS = 24
_SAME_SIZE = 0.98  # a model has to be smaller than this share of another to be worth a larger error
# A model that is float32 in nearly every part meets any goal, so it must have this share of the possible saving.
_LEAST_SAVING = 0.05


@dataclass(frozen=True)
class Trial:
    """One conversion, as it was measured."""

    scheme: Scheme
    kept: frozenset[str]  # of the nodes that could be narrow, those that are in float32
    convertible: int  # how many nodes could be narrow
    size: int
    error: float  # of the worst sample
    candidate: Candidate = field(repr=False)
    failure: str | None = None  # why it does not load or run


class Search:
    """`run` may be called again with more samples, and then converts again only what depends on them."""

    def __init__(self, converter: Converter, measure: ErrorFunction, keep: Collection[str]) -> None:
        self._converter, self._measure, self._keep = converter, measure, frozenset(keep)
        self._conversions: dict[Scheme, Conversion] = {}
        self.trials: list[Trial] = []  # of the last run, those that were measured on every sample
        self.failures: dict[Scheme, str] = {}  # the schemes that the converter could not apply
        self.count = 0  # of the models that were loaded

    def run(self, samples: Sequence[Sample], target: float) -> Trial | None:
        """The best trial within the target, if there is one."""
        self._samples, self._target, self.trials = list(samples), target, []
        self._required = self._keep | nodes_near_overflow(self._converter, [sample.feed for sample in samples])
        for fallback in (False, True):
            if any(trial.error <= target for trial in self.trials):
                break
            for scheme in self._converter.schemes:
                if scheme.fallback == fallback:
                    self._start(scheme)
        for start in sorted(self.trials, key=lambda trial: trial.error):
            if start.error > target:
                self._refine(start)
        return self.best(target)

    def best(self, target: float) -> Trial | None:
        """Of the smallest trials within a target, the one with the fewest float32 nodes, and then the least error."""
        within = [trial for trial in self.trials if trial.error <= target]
        smallest = min((trial.size for trial in within), default=0)
        near = (trial for trial in within if trial.size * _SAME_SIZE <= smallest)
        return min(near, key=lambda trial: (len(trial.kept), trial.error), default=None)

    def kept_in_order(self, trial: Trial) -> list[str]:
        return [name for name in self._conversions[trial.scheme].costs if name in trial.kept]

    def _start(self, scheme: Scheme) -> None:
        report_progress(f"Converting: {scheme.name}", self.count)
        try:
            if scheme.static or scheme not in self._conversions:
                self._conversions[scheme] = self._converter.convert(scheme, [sample.feed for sample in self._samples])
        except OSError:
            raise
        except Exception as error:  # a converter refuses a model in many ways, and another scheme may take it
            self.failures[scheme] = describe_exception(error)
            return
        if self._conversions[scheme].costs.keys() - self._required:
            self._try(scheme, ())

    def _refine(self, start: Trial) -> None:
        scheme, costs = start.scheme, self._conversions[start.scheme].costs
        largest = self._largest_useful(start)
        if start.size > largest:
            return
        feeds = [sample.feed for sample in self._samples[:_RANKING_SAMPLES]]
        free = {name: cost for name, cost in costs.items() if name not in self._required}
        by_error = sensitive_groups(self._converter, scheme, free, feeds)
        # Independent errors add as their squares. By this measure a large layer comes late, however much harm it does.
        by_value = sorted(
            by_error, key=lambda group: -(group.error**2) / (sum(map(costs.__getitem__, group.nodes)) or 1)
        )
        for groups in [by_value] if by_value == by_error else [by_value, by_error]:
            most = self._most_that_fit(scheme, groups, largest)
            if most and self._passes(scheme, groups[:most]):
                fewest = bisect_left(range(most), True, 1, key=lambda n: self._passes(scheme, groups[:n]))
                self._prune(scheme, groups[:fewest])
                return

    def _largest_useful(self, start: Trial) -> float:
        """The size above which a trial of this scheme is of no use."""
        if best := self.best(self._target):
            return best.size * _SAME_SIZE
        saving = self._converter.size - start.size
        return self._converter.size - _LEAST_SAVING * saving if saving > 0 else math.inf

    def _most_that_fit(self, scheme: Scheme, groups: Sequence[Group], largest: float) -> int:
        """How many of the groups can stay in float32, in a model that is small enough and still has a narrow node."""
        conversion = self._conversions[scheme]

        def is_too_many(count: int) -> bool:
            kept = self._kept(scheme, groups[:count])
            return len(kept) == len(conversion.costs) or conversion.keeping(kept).size > largest

        return bisect_left(range(len(groups) + 1), True, 1, key=is_too_many) - 1

    def _prune(self, scheme: Scheme, groups: Sequence[Group]) -> None:
        """Narrow again each run of groups that is not needed, splitting a run that is. The last one was needed."""
        kept, pending = list(groups), [list(groups[:-1])]
        for _ in range(_MOST_PRUNING_TRIALS):
            if not (pending and (dropped := pending.pop(0))):
                return
            rest = [group for group in kept if group not in dropped]
            if self._passes(scheme, rest, quick=True):
                kept = rest
            elif half := len(dropped) // 2:
                pending += [dropped[half:], dropped[:half]]

    def _kept(self, scheme: Scheme, groups: Iterable[Group]) -> frozenset[str]:
        kept = self._required.union(*(group.nodes for group in groups))
        return kept.intersection(self._conversions[scheme].costs)

    def _passes(self, scheme: Scheme, groups: Iterable[Group], quick: bool = False) -> bool:
        trial = self._try(scheme, groups, quick)
        return trial is not None and trial.error <= self._target

    def _try(self, scheme: Scheme, groups: Iterable[Group], quick: bool = False) -> Trial | None:
        """If `quick`, it gives up at the first sample that is over the target, and returns None."""
        kept, conversion = self._kept(scheme, groups), self._conversions[scheme]
        if known := next((trial for trial in self.trials if (trial.scheme, trial.kept) == (scheme, kept)), None):
            return known
        self.count += 1
        report_progress(f"Trying {scheme.name}, with {len(kept):,} in float32", self.count)
        candidate, worst, failure = conversion.keeping(kept), 0.0, None
        try:
            model = candidate.load()
        except Exception as refusal:
            worst, failure = math.inf, describe_exception(refusal)
        for position, sample in enumerate(self._samples if failure is None else ()):
            error, failure = error_on(model, sample, self._measure)
            if error > worst:  # the hardest samples move to the front, where they end a hopeless trial early
                worst = error
                self._samples.insert(0, self._samples.pop(position))
            if quick and worst > self._target:
                return None
            if worst == math.inf:
                break
        self.trials.append(Trial(scheme, kept, len(conversion.costs), candidate.size, worst, candidate, failure))
        return self.trials[-1]


def error_on(model: LoadedModel, sample: Sample, measure: ErrorFunction) -> tuple[float, str | None]:
    """The error of a converted model, and what it raised if it did."""
    try:
        results = model.run_every_way(sample.feed)
    except Exception as error:
        return math.inf, describe_exception(error)
    return max(measure(sample.expected, actual) for actual in results), None
