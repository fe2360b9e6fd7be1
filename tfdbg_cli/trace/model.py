"""Nodes, their executions and the tensors between them.

For `y = log(x)` in a loop of three iterations there is one Node, with three Executions. Each execution reads a Tensor
named `x` and produces its own Tensor named `y`.

Within a run, a tensor is identified by its name, iteration and version. Each tensor points back to the execution that
produced it, so the search for a NaN's origin needs no index, and can go on into earlier runs and other ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from enum import Flag, StrEnum, auto
from operator import attrgetter
from typing import Any

import numpy as np

from tfdbg_cli.core.display import html_of
from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.source import Frame, Stack, user_frame
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value, all_finite, dtype_name, is_inexact, sampled

Iteration = tuple[int, ...]  # one count for each enclosing loop, outermost first
Compute = Callable[[Sequence[Value]], Sequence[Value]]  # runs one op: from its input values to its output values

# A fault that only the optimised graph has is shown with that graph's kernels and tensors, under this scope.
OPTIMIZED_SCOPE = "optimized"
STANDS_FOR = "stands_for"  # the attribute of such a kernel that lists the model's nodes that were fused into it
MAIN_NODE = "main_node"  # the attribute that names the one of them which findings give as the place


class Phase(StrEnum):
    """The part of a training step that a node belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Role(StrEnum):
    """Where a tensor came from."""

    FEED = "feed"
    WEIGHT = "weight"  # anything stored before the run: parameters, buffers, optimizer state
    CONSTANT = "constant"  # a literal in the program
    COMPUTED = "computed"
    GRADIENT = "gradient"


class Mark(Flag):
    """Reasons why a tensor's value may differ from the one that the program would compute by itself."""

    NONE = 0
    INJECTED = auto()  # the user set it
    STALE = auto()  # it was computed before the user edited something that it depends on
    RECOMPUTED = auto()  # it was dropped from memory, and a replay computed it again
    UNINITIALISED = auto()  # it is freshly allocated memory, so its elements mean nothing
    WIDENED = auto()  # it overflows float16 as shown, but the next node read a finite float32 value in its place
    DEQUANTIZED = auto()  # the runtime holds integers, and these are the real numbers that they stand for


@dataclass(slots=True, eq=False)
class Node:
    """An op in the program. Its name is unique within a run, and is the same in every iteration of a loop."""

    name: str
    op: str  # the runtime's name for the op, such as "Log" or "aten.log"
    kind: OpKind = OpKind.OTHER  # what the op does; analysis goes by this, not by `op`
    inputs: Sequence[str] = ()  # tensor names, where the graph is known before it runs
    outputs: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)  # JSON-like, for display
    axes: tuple[int, ...] | None = None  # those that a reduction, a softmax or the like works along
    phase: Phase = Phase.FORWARD
    stack: Stack | None = None
    forward: Node | None = None  # for a backward op, the op that it differentiates
    scope_entries: Callable[[], Sequence[tuple[str, Frame]]] | None = None  # its scopes, and the line of each
    transposed: tuple[bool, bool] = (False, False)  # for a MATMUL, whether it transposes each operand first
    former_name: str | None = field(default=None, kw_only=True)  # what counting this run's ops alone would call it
    meaning: InitVar[OpKind | None] = None  # the name that released plug-ins use for `kind`

    def __post_init__(self, meaning: OpKind | None) -> None:
        if meaning is not None:
            self.kind = meaning

    def __repr__(self) -> str:
        return f"<Node {self.name} {self.op}>"

    def frames(self) -> Sequence[Frame]:
        """The Python stack that made this node, outermost first. A backward op has that of its forward op."""
        stack = (self.forward or self).stack
        return stack.frames() if stack else ()

    def location(self) -> Frame | None:
        """The line to show for this node: the innermost one in the user's own code, if there is one."""
        return user_frame(self.frames())


# Set after the class is made, since `dataclass` would take a property for the argument's default value.
Node.meaning = property(attrgetter("kind"), Node.__post_init__)  # type: ignore[attr-defined]
del Node.__dataclass_fields__["meaning"]  # or `replace(node, kind=...)` would bring the old kind back under this name


@dataclass(slots=True, eq=False)
class Execution:
    """One time that a node ran. An in-place op has a tensor's old version as input and the new one as output."""

    node: Node
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor] = ()
    iteration: Iteration = ()
    position: int = 0  # its index in `Run.executions`; `Run.add` sets this, the run number, the rank and the step
    run_number: int = 0
    rank: int | None = None
    error: str | None = None  # what it raised
    rerun: Compute | None = None  # runs the same op on other inputs, without side effects
    flops: int | None = None  # set if the runtime counts them itself
    step: int | None = None  # the training step of its run
    # For an op with no `rerun`: shows which outputs depend on which inputs. It leaves out the op's own dropout.
    stand_in: Compute | None = None

    def __repr__(self) -> str:
        return f"<Execution #{self.position} {self.node.name} {self.node.op}>"


@dataclass(frozen=True, slots=True)
class Alias:
    """Says that a tensor's elements were taken unchanged from another: `owner[put]` is `tensor[take]`.

    The owner is the tensor that lists this alias. Loop state, the result of a branch and the rows of a stacked loop
    output are aliases. If `exact` is false, it is not known where each element went, as after a write through a view.
    """

    tensor: Tensor
    take: tuple[int | None, ...] = ()  # None stands for a whole axis
    put: tuple[int | None, ...] = ()
    exact: bool = True


@dataclass(slots=True, eq=False)
class Tensor:
    """One value in a run, and what is known about it. Other iterations and versions of it have the same name.

    The name, dtype and shape are always known. The statistics may be missing, and so may the value, since memory is
    limited. Read them through `statistics` and `value`, which fetch or compute them if they can.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role = Role.COMPUTED
    producer: Execution | None = None  # None if no op made it, as for a feed
    slot: int = 0  # its index among the producer's outputs
    iteration: Iteration = ()
    version: int = 0  # counts in-place writes
    marks: Mark = Mark.NONE
    aliases: Sequence[Alias] = ()  # if any, the elements came from these, not from the producer's inputs
    gradient_of: Tensor | None = None
    listed: bool = True  # false if the Plan did not select it, which leaves it out of listings
    finite: bool | None = None  # set by a cheap check, when there are no statistics
    stats: Statistics | None = None
    cached_value: Value | None = None  # the value, while it is in memory; never written to
    load: Callable[[Tensor], Value] | None = None  # gets a value that is not in memory, or raises ValueMissing
    write: Callable[[Value], None] | None = None  # changes the native tensor, in a runtime that cannot rewind
    read_in_part: bool = False  # a large buffer of which ops touched little, so it was neither checked nor kept
    is_lent: bool = False  # `load` works only until the report of the op in hand returns

    @classmethod
    def of(cls, name: str, value: Value, role: Role = Role.COMPUTED) -> Tensor:
        """A tensor that has this value in memory. The value is not copied."""
        return cls(name, dtype_name(value), value.shape, role, cached_value=value)

    def __repr__(self) -> str:
        """Short, since the fields lead to every tensor that this one was made from."""
        return f"<Tensor {self.name} {self.dtype}[{','.join(map(str, self.shape))}]>"

    def _repr_html_(self) -> str | None:
        return html_of(self)

    @property
    def key(self) -> tuple[str, Iteration, int]:
        """Identifies the tensor within its run, and finds the same tensor in a replay of that run."""
        return self.name, self.iteration, self.version

    def value(self) -> Value:
        """The value, loaded or recomputed if need be. Raises ValueMissing. Callers must not write to it."""
        if self.cached_value is not None:
            return self.cached_value
        if self.load is None:
            raise ValueMissing(f"The value of {self.name} was not kept, and this run cannot be replayed.")
        return self.load(self)

    def value_or_none(self) -> Value | None:
        try:
            return self.value()
        except ValueMissing:
            return None

    def sample(self) -> Value | None:
        """A few evenly spaced elements, which are the same ones for any tensor of this size. None if it is gone."""
        value = self.value_or_none()
        return None if value is None else sampled(value)

    def statistics(self) -> Statistics | None:
        """The statistics, measured now if need be. None if they were never taken and the value is gone."""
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

    def assemble(self, values: Mapping[Tensor, Value]) -> Value:
        """The value that it would have if its aliases had these, which are listed oldest first.

        Raises ValueMissing if it is not known where their elements go.
        """
        whole = None
        for alias in self.aliases:
            if not alias.exact:
                raise ValueMissing(f"It is not known where the elements of {self.name} came from.")
            take, put = (tuple(slice(None) if at is None else at for at in index) for index in (alias.take, alias.put))
            part = values[alias.tensor][*take, ...]
            if not put:
                return part
            whole = np.zeros(self.shape, part.dtype) if whole is None else whole
            whole[put] = part
        assert whole is not None
        return whole
