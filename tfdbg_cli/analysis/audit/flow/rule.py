"""Spares a rule that goes by the flow alone from studying the same ops at every step."""

from collections import Counter

from tfdbg_cli.analysis.audit.flow.graph import Flow
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.trace.run import Run

_LOOKS = 2  # at runs that are alike


class FlowRule(Rule):
    """Studies only the first few of the runs that have the same kind and ops."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[object] = Counter()

    def study(self, run: Run, flow: Flow) -> None:
        raise NotImplementedError

    def run_finished(self, run: Run) -> None:
        if FlowRule not in run.indexes:
            run.indexes[FlowRule] = hash(tuple(execution.node.op for execution in run.executions))
        likeness = run.kind, run.indexes[FlowRule]
        self._seen[likeness] += 1
        if self._seen[likeness] <= _LOOKS:
            self.study(run, Flow.of(run))
