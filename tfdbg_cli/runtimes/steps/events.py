"""What an adapter tells the segmenter about the program. No event holds an object of the framework.

A site is a place in the program: any value that is equal each time the same line is reached by the same calls.
"""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(slots=True)
class TopLevelOp:
    """An op is about to run outside any module, backward pass and optimizer."""

    site: Hashable
    continues_run: bool = True  # it reads what this run made, or updates a tensor in place
    run_is_full: bool | None = None  # given by an adapter that measures the run itself; otherwise ops are counted


@dataclass(slots=True)
class ModuleCall:
    """A module is about to be called from outside any other."""

    module: Hashable
    site: Hashable
    takes_graph: bool  # an argument was computed by differentiable ops
    records_graph: bool  # gradients are enabled
    training_mode: bool


@dataclass(slots=True)
class ModuleReturn:
    """A module that was called from outside any other has returned."""

    differentiable: bool


@dataclass(slots=True)
class TapeOpened:
    """The program is about to record a forward pass, in order to differentiate it."""

    site: Hashable


@dataclass(slots=True)
class ClosureStep:
    """An optimizer is about to step with a closure, which may hold the whole forward and backward pass."""

    optimizer: Hashable


@dataclass(slots=True)
class GraphCalled:
    """A compiled graph is about to be called, as a run of its own or as a part of the open run."""

    differentiates: bool = False
    updates: bool = False  # it writes weights
    leaves_step_open: bool = False  # if it makes no update itself, a later run will apply its gradients
    updates_before: int = 0  # the optimizer's own count, where the adapter has read it


class VariableWritten:
    """The program is about to write a variable. That is the update, if there are gradients to apply."""


class ValueRead:
    """Outside any module, the program has turned a tensor into Python numbers or text."""


@dataclass(slots=True)
class OptimizerSeen:
    """The program has an optimizer. One that was restored from a checkpoint has made some updates already."""

    updates_made: int = 0


class Backward:
    """The program is about to compute the gradients of a loss."""


class GradientsCleared:
    """The program has zeroed or dropped its gradients."""


class GradientsKept:
    """The run is ending, and the weights still hold its gradients."""


class Update:
    """The weights were updated, or a loss scaler chose to skip the update."""


# The events that can show that the next run has begun.
Opening = TopLevelOp | ModuleCall | TapeOpened | ClosureStep
Event = (
    Opening
    | ModuleReturn
    | GraphCalled
    | VariableWritten
    | ValueRead
    | OptimizerSeen
    | Backward
    | GradientsCleared
    | GradientsKept
    | Update
)
