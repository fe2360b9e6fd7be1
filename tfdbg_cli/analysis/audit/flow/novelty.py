"""Spares a rule that goes by the flow alone from studying the same ops at every step."""

from collections import Counter

from tfdbg_cli.trace.run import Run

_LOOKS = 2  # at runs that are alike


class Novelty:
    def __init__(self) -> None:
        self._seen: Counter[object] = Counter()

    def is_new(self, run: Run) -> bool:
        """Call once for each run. Runs are alike if they have the same kind and ops."""
        if Novelty not in run.indexes:
            run.indexes[Novelty] = hash(tuple(execution.node.op for execution in run.executions))
        likeness = run.kind, run.indexes[Novelty]
        self._seen[likeness] += 1
        return self._seen[likeness] <= _LOOKS
