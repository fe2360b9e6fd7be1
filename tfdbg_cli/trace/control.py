"""The protocol between an adapter, which drives a run, and an observer, such as the debugger or the recorder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Protocol

from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.run import Run

# Seconds for which runs may go unreported under `Plan.counts_repeats`. Only between those can a person pause the job.
LONGEST_SILENCE = 0.05


class Level(IntEnum):
    """How much to capture. Each level includes the ones before it."""

    UNWATCHED = 0
    CHECK = 1  # the results are checked, and enough is captured or replayed to explain a non-finite one
    STATISTICS = 2  # every node is reported, with statistics for its outputs
    VALUES = 3  # values are kept too, within the budget


@dataclass(frozen=True)
class Plan:
    """What an observer wants from one run. It is the observer's answer to `run_starting`."""

    level: Level = Level.UNWATCHED
    stepping: bool = False  # the observer may pause and edit at any node, so reports must not be batched
    strict: bool = False  # a NaN counts even if no result holds it
    profile: bool = False  # time the run with the runtime's own profiler
    selects: Callable[[Node, Tensor], bool] | None = None  # which outputs get statistics and are listed
    budget: int | None = None  # bytes of values; None leaves it to the adapter
    # Asked of a light step once its loss and gradient norms are known. True has it replayed before its update.
    suspects: Callable[[Run], bool] | None = None
    health: bool = True  # somebody will read the run's health figures
    # For a few milliseconds, healthy runs that repeat this one may be reported together. See `Run.repeats`.
    counts_repeats: bool = False
    faults_only: bool = False  # nobody reads a run in which all is finite, so its trace and results may be left out

    @property
    def needs_every_op(self) -> bool:
        """Whether the run must be traced op by op, even in a job that is watched lightly."""
        return self.level > Level.CHECK or self.stepping or self.strict or self.profile

    def __or__(self, other: "Plan") -> "Plan":
        """A plan that captures all that either plan asks for, so that two observers can share a run."""
        watching = [plan for plan in (self, other) if plan.level >= Level.STATISTICS]
        selectors = [plan.selects for plan in watching if plan.selects]

        def either_selects(node: Node, tensor: Tensor) -> bool:
            return any(selects(node, tensor) for selects in selectors)

        def either_suspects(run: Run) -> bool:
            answers = [plan.suspects(run) for plan in (self, other) if plan.suspects]  # each may keep a history
            return any(answers)

        return Plan(
            max(self.level, other.level),
            self.stepping or other.stepping,
            self.strict or other.strict,
            self.profile or other.profile,
            either_selects if selectors and len(selectors) == len(watching) else None,
            max((plan.budget for plan in (self, other) if plan.budget is not None), default=None),
            either_suspects if self.suspects and other.suspects else self.suspects or other.suspects,
            self.health or other.health,
            self.counts_repeats and other.counts_repeats,
            all(plan.faults_only for plan in (self, other) if plan.level),
        )


class Observer(Protocol):
    """Receives a run as it happens: `run_starting`, then `node_finished` for each op, then `run_finished`.

    The adapter calls these on the thread that runs the program, so an observer pauses the program by not returning.
    If a method raises SystemExit, the adapter must let it reach the program.
    """

    def run_starting(self, run: Run) -> Plan:
        """Called when the feeds and fetches are known and no op has run.

        The observer sets `run.number`, and may edit feeds and weights.
        """

    def node_finished(self, run: Run, execution: Execution) -> None:
        """Called after `run.add`, even for a node that raised, if the plan's level is STATISTICS or more.

        During this call the outputs' values can be read. If the plan is stepping, so can the inputs' values.
        """

    def run_finished(self, run: Run) -> None:
        """Called once for every run that started, before the program gets its result or its exception."""


def most_late_steps(steps_so_far: int) -> int:
    """How many steps may wait to be reported. They are few beside those so far, so that a killed job loses little."""
    return min(steps_so_far // 16, 16)


def next_number(numbers: Iterator[int], run: Run) -> int:
    """A run's number, from a count that threads may share. It passes over the runs that were not reported."""
    return next(islice(numbers, run.repeats - 1, None) if run.repeats else numbers)


class Rewind(BaseException):
    """An observer raises this to start the run again, keeping its edits. It needs Capability.REVERSE."""
