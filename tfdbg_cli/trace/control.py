"""How an adapter, which drives a run, reports to an observer, which may pause it by not returning."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.run import Run


class Level(IntEnum):
    """How much to capture. Each level includes the ones before it."""

    UNWATCHED = 0
    CHECK = 1  # the results, and if one is bad, enough to explain it: a replay, or evidence kept on the way
    STATISTICS = 2  # every node is reported, with statistics for its outputs
    VALUES = 3  # and values are kept within the budget


@dataclass(frozen=True)
class Plan:
    level: Level = Level.UNWATCHED
    stepping: bool = False  # the observer may pause at a node, and edit: report each as it runs, not in batches
    strict: bool = False
    profile: bool = False
    selects: Callable[[Node, Tensor], bool] | None = None  # which outputs get statistics and are listed
    budget: int | None = None  # bytes of values; None leaves it to the adapter

    def __or__(self, other: "Plan") -> "Plan":
        """A plan that serves two observers."""
        watching = [plan for plan in (self, other) if plan.level >= Level.STATISTICS]
        selectors = [plan.selects for plan in watching if plan.selects]

        def either_selects(node: Node, tensor: Tensor) -> bool:
            return any(selects(node, tensor) for selects in selectors)

        return Plan(
            max(self.level, other.level),
            self.stepping or other.stepping,
            self.strict or other.strict,
            self.profile or other.profile,
            either_selects if selectors and len(selectors) == len(watching) else None,
            max((plan.budget for plan in (self, other) if plan.budget is not None), default=None),
        )


class Observer(Protocol):
    """Called on the thread that runs the program. SystemExit from any method must reach the program."""

    def run_starting(self, run: Run) -> Plan:
        """Feeds and fetches are known, and nothing has run. Sets `run.number`. May edit feeds and weights."""

    def node_finished(self, run: Run, execution: Execution) -> None:
        """From Level.STATISTICS up, after `run.add`; also for a node that raised.

        While this call lasts the outputs' values can be read, and if the plan is stepping, the inputs' too.
        """

    def run_finished(self, run: Run) -> None:
        """Once for every run that started, before the program gets its result or its exception."""


class Rewind(BaseException):
    """Raised by an observer, to a runtime that has Capability.REVERSE: start the run again, with its edits."""
