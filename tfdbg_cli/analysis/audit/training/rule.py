"""The base of the rules that follow weights and gradients from run to run."""

from collections.abc import Sequence

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.analysis.audit.training.samples import Samples
from tfdbg_cli.analysis.audit.training.step import Memory, Step
from tfdbg_cli.core.names import first_few
from tfdbg_cli.trace.facts import Event, JobFacts
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Stack


class TrainingRule(Rule):
    """Hears the job's events, its ops and its steps, in the order in which they happened."""

    def __init__(self) -> None:
        super().__init__()
        self.facts = JobFacts()
        self._memory = Memory()
        self._events_heard = 0

    def event_happened(self, event: Event) -> None:
        """An event that falls between two runs is heard before the earlier run's `step_finished`."""

    def op_finished(self, run: Run, execution: Execution) -> None:
        """As `node_finished`."""

    def step_finished(self, step: Step) -> None:
        """As `run_finished`."""

    def job_finished(self) -> None:
        """As `conclude`."""

    def run_starting(self, run: Run) -> None:
        self.facts = run.facts or self.facts

    def node_finished(self, run: Run, execution: Execution) -> None:
        if self._events_heard < len(self.facts.events):
            self._hear_events()
        Samples.of(run).take(execution)
        self.op_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        self._hear_events()
        step = Step.of(run, self._memory)
        self.step_finished(step)
        self._memory = step.memory

    def conclude(self) -> None:
        self._hear_events()
        self.job_finished()

    def _hear_events(self) -> None:
        events = self.facts.events[self._events_heard :]
        self._events_heard += len(events)
        for event in events:
            self.event_happened(event)


def places_at(stack: Stack | None, label: str) -> list[Place]:
    """The place of a stack, or none if it is not known."""
    return [Place.at(stack.frames(), label)] if stack else []


def subject(names: Sequence[str], singular: str, plural: str) -> str:
    """Some names, and the verb that agrees with them: `a, b and 3 more get`."""
    listed = " and ".join(names) if len(names) == 2 else first_few(names, 2)
    return f"{listed} {singular if len(names) == 1 else plural}"
