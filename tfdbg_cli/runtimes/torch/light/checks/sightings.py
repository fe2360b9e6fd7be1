"""Decides which non-finite values are worth a replay. Healthy jobs have some at every step, such as a mask's -inf."""

import math
from collections import Counter
from collections.abc import Hashable

from tfdbg_cli.runtimes.torch.light.checks.edges import Edge, Probe
from tfdbg_cli.runtimes.torch.light.checks.step import Step

_NAN_SIGHTINGS_REPLAYED = 8


class Sightings:
    """Counts how often a job has had each kind of non-finite value."""

    def __init__(self) -> None:
        self.nonfinite_state: set[int] = set()  # the identities of weights and buffers that are known to be non-finite
        self._counts: Counter[Hashable] = Counter()

    def take_suspects(self, step: Step) -> list[Probe]:
        """The non-finite probes, unless they are of a kind that the job has at every step without harm."""
        probes = []
        for probe in step.nonfinite:
            if probe.edge is Edge.BUFFER:
                if id(probe.native()) in self.nonfinite_state:
                    continue
                self.nonfinite_state.add(id(probe.native()))
            # An attention mask holds -inf, and so do the scores of `generate`.
            is_mask = probe.edge in (Edge.KEPT, Edge.BATCH) and probe.total == -math.inf
            if not (is_mask or (step.overflowed and probe.edge in (Edge.KEPT, Edge.READ_OUT))):
                probes.append(probe)
        step.nonfinite = []
        if probes and all(probe.may_be_meant for probe in probes):
            signature = frozenset((probe.edge, len(probe.shape), repr(probe.total)) for probe in probes)
            # A NaN that is passed from step to step can be traced back only through steps that were replayed.
            has_nan = any(math.isnan(probe.total) for probe in probes)
            return probes if self.is_due(signature, _NAN_SIGHTINGS_REPLAYED if has_nan else 1) else []
        return probes

    def is_due(self, signature: Hashable, first: int = 1) -> bool:
        """True the first few times, and then whenever the count doubles, so that what always recurs costs little."""
        count = self._counts[signature] = self._counts[signature] + 1
        return count <= first or count.bit_count() == 1
