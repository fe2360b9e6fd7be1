"""Nodes, their executions and the tensors between them.

A value's identity is (rank, run, node, slot, iteration path, version): the first three come from its producer.
Tensors point back at what made them, so a walk towards the origin needs no index and may leave the run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from enum import Flag, StrEnum, auto
from operator import attrgetter
from typing import Any

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.source import Frame, Stack, user_frame
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value, all_finite, dtype_name, is_inexact

Iteration = tuple[int, ...]  # one count for each enclosing loop, outermost first
Compute = Callable[[Sequence[Value]], Sequence[Value]]


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Role(StrEnum):
    FEED = "feed"
    WEIGHT = "weight"  # anything stored before the run: parameters, buffers, optimizer state
    CONSTANT = "constant"  # a literal in the program
    COMPUTED = "computed"
    GRADIENT = "gradient"


class Mark(Flag):
    """Reasons not to take a value for the one that the program computed."""

    NONE = 0
    INJECTED = auto()
    STALE = auto()  # computed before an edit to something that it depends on
    RECOMPUTED = auto()
    UNINITIALISED = auto()


@dataclass(slots=True, eq=False)
class Node:
    """An op in the program. Its name is unique in a run and holds no iteration."""

    name: str
    op: str
    kind: OpKind = OpKind.OTHER
    inputs: Sequence[str] = ()  # tensor names, where the graph is known before it runs
    outputs: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)  # JSON-like, for display
    axes: tuple[int, ...] | None = None
    phase: Phase = Phase.FORWARD
    stack: Stack | None = None
    forward: Node | None = None  # of a backward op: the op that it differentiates
    scope_entries: Callable[[], Sequence[tuple[str, Frame]]] | None = None  # where each scope was entered
    transposed: tuple[bool, bool] = (False, False)  # of a MATMUL: whether each operand's last two axes are swapped
    meaning: InitVar[OpKind | None] = None  # the name that released plug-ins use for `kind`

    def __post_init__(self, meaning: OpKind | None) -> None:
        if meaning is not None:
            self.kind = meaning

    def frames(self) -> Sequence[Frame]:
        """Outermost first. A backward op has those of its forward op."""
        stack = (self.forward or self).stack
        return stack.frames() if stack else ()

    def location(self) -> Frame | None:
        return user_frame(self.frames())


# Set after the class is made, since `dataclass` would take a property for the argument's default value.
Node.meaning = property(attrgetter("kind"), Node.__post_init__)  # type: ignore[attr-defined]


@dataclass(slots=True, eq=False)
class Execution:
    """One time that a node ran. An in-place op lists the old version as input and the new one as output."""

    node: Node
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    iteration: Iteration = ()
    position: int = 0  # in its run
    run_number: int = 0
    rank: int | None = None
    error: str | None = None  # what it raised
    rerun: Compute | None = None  # the same op on other inputs, without side effects
    flops: int | None = None  # where the runtime counts them itself
    step: int | None = None  # that of its run


@dataclass(frozen=True, slots=True)
class Alias:
    """Says that `holder[put]` is `tensor[take]`, element for element: loop state, a branch's result, a stacked row.

    With `exact` false, the elements' places are unknown, as after a write through a view.
    """

    tensor: Tensor
    take: tuple[int | None, ...] = ()  # None stands for a whole axis
    put: tuple[int | None, ...] = ()
    exact: bool = True


@dataclass(slots=True, eq=False)
class Tensor:
    """One value. Its name is shared by its other iterations and versions."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role = Role.COMPUTED
    producer: Execution | None = None
    slot: int = 0
    iteration: Iteration = ()
    version: int = 0  # counts in-place writes
    marks: Mark = Mark.NONE
    aliases: Sequence[Alias] = ()  # if any, the elements came from these, not from the producer's inputs
    gradient_of: Tensor | None = None
    listed: bool = True  # false if the plan did not select it
    finite: bool | None = None  # set by a cheap check, when there are no statistics
    stats: Statistics | None = None
    held: Value | None = None  # never written to
    load: Callable[[Tensor], Value] | None = None  # fetches or recomputes; may raise ValueMissing
    write: Callable[[Value], None] | None = None  # changes the live tensor, in a runtime that cannot go back

    @classmethod
    def of(cls, name: str, value: Value, role: Role = Role.COMPUTED) -> Tensor:
        return cls(name, dtype_name(value), value.shape, role, held=value)

    @property
    def key(self) -> tuple[str, Iteration, int]:
        """Finds the same value again when a run is replayed."""
        return self.name, self.iteration, self.version

    def value(self) -> Value:
        if self.held is not None:
            return self.held
        if self.load is None:
            raise ValueMissing(f"The value of {self.name} was not kept, and this run cannot be replayed.")
        return self.load(self)

    def value_or_none(self) -> Value | None:
        try:
            return self.value()
        except ValueMissing:
            return None

    def statistics(self) -> Statistics | None:
        """None if they were not taken and the value is gone."""
        if self.stats is None and (value := self.value_or_none()) is not None:
            self.stats = measure(value)
        return self.stats

    def is_nonfinite(self) -> bool:
        """Whether it is known to hold a NaN or an Inf. Uninitialised memory does not count."""
        if Mark.UNINITIALISED in self.marks or not (is_inexact(self.dtype) or self.dtype == "sequence"):
            return False
        if self.stats is not None:
            return not self.stats.finite
        if self.finite is None and (value := self.value_or_none()) is not None:
            self.finite = all_finite(value)
        return self.finite is False

    def sources(self) -> Sequence[Tensor]:
        """The tensors that this one was made from."""
        if self.aliases:
            return [alias.tensor for alias in self.aliases]
        return self.producer.inputs if self.producer else ()
