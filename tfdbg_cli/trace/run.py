"""One call of the program, as far as it has got."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from tfdbg_cli.core.errors import TfdbgError, describe_exception
from tfdbg_cli.trace.model import Execution, Iteration, Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.store import ValueStore
from tfdbg_cli.trace.values import Value


class Capability(Flag):
    NONE = 0
    VALUES = auto()
    SOURCE = auto()
    LIVE = auto()  # there is a program to resume: not a recording
    STEP = auto()
    INJECT = auto()
    REVERSE = auto()  # honours Rewind
    REPLAY = auto()
    PROFILE = auto()
    EXPORT = auto()


class RunKind(StrEnum):
    TRAINING = "training"  # it computes gradients or updates weights
    EVALUATION = "evaluation"  # it does neither, in a program that trains
    INFERENCE = "inference"


class Replayer(Protocol):
    def __call__(self, overrides: Mapping[str, Value], /) -> Run:
        """Run again, unobserved, with the named tensors replaced. Statistics are taken on demand."""


@dataclass(frozen=True)
class Reproduction:
    files: Sequence[Path]
    command: str  # shows the fault, without tfdbg
    shows_fault: bool  # found by running what was written
    outcome: str  # what that run gave, in one line


class Exporter(Protocol):
    def __call__(self, run: Run, execution: Execution, folder: Path, /) -> Reproduction:
        """Write the smallest program that repeats an execution into an empty folder, and run it."""


class DifferenceExporter(Protocol):
    def __call__(
        self, run: Run, executions: Sequence[Execution], output: Tensor, expected: Value, folder: Path, /
    ) -> Reproduction:
        """Write a program that repeats these executions and holds their output against another side's, and run it."""


@dataclass(frozen=True)
class Runtime:
    """An adapter's declaration. A run may have fewer capabilities than its runtime."""

    name: str
    capabilities: Capability
    export: Exporter | None = None
    export_difference: DifferenceExporter | None = None


@dataclass
class Graph:
    """What is known before a run starts. An eager runtime has no nodes here, and adds weights as they are read."""

    nodes: Sequence[Node] = ()  # in running order, a body before the node that holds it
    weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Run:
    runtime: Runtime
    fetches: Any = None  # output names, nested as the program asked for them
    feeds: dict[str, Tensor] = field(default_factory=dict)
    load_graph: Callable[[], Graph] = Graph  # called on first use, which an unwatched run never makes
    is_callable_runner: bool = False
    label: str | None = None  # in place of the fetches in titles: "training step 3"
    number: int = 0  # from 1; the observer sets it
    rank: int | None = None
    kind: RunKind = RunKind.INFERENCE
    step: int | None = None  # the update that this run makes or follows, from 1; None before the first
    watched: bool = False  # whether nodes were reported
    finished: bool = False
    executions: list[Execution] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # what the nodes made, in order
    results: list[Tensor] = field(default_factory=list)  # what the program uses, as the program got it
    error: str | None = None  # the exception that left the run
    exception: BaseException | None = None
    strict: bool = False  # a NaN counts even if no result holds it
    disagreement: str | None = None  # how the watched replay differs from the program's own run
    notices: list[str] = field(default_factory=list)
    edits: dict[tuple[str, Iteration, int], Value] = field(default_factory=dict)  # injected, by Tensor.key
    store: ValueStore = field(default_factory=ValueStore)
    profile: Profile | None = None
    replay: Replayer | None = None
    subject: Any = None  # the adapter's own handle on the call, for its exporter
    sources: dict[str, Sequence[str]] = field(default_factory=dict)  # files' lines, where a recording holds them
    indexes: dict[object, Any] = field(default_factory=dict)  # what commands work out from the executions, and keep
    _by_name: dict[str, list[Tensor]] = field(default_factory=dict)
    _indexed: int = 0

    @cached_property
    def graph(self) -> Graph:
        """Empty, with a notice, if the adapter cannot read it."""
        try:
            return self.load_graph()
        except TfdbgError as error:
            self.notice(f"This run cannot be watched: {error}")
            return Graph()

    def add(self, execution: Execution) -> None:
        """Append an execution and its outputs, and tie them to each other and to this run."""
        execution.position, execution.run_number, execution.rank = len(self.executions), self.number, self.rank
        execution.step = self.step
        self.executions.append(execution)
        for slot, tensor in enumerate(execution.outputs):
            tensor.producer, tensor.slot = execution, slot
        self.tensors += execution.outputs

    def place_in_job(self, kind: RunKind, step: int | None) -> None:
        """Set the run's kind and step. What was expected at run-start may be corrected when the run ends."""
        self.kind = kind
        if step != self.step:
            self.step = step
            for execution in self.executions:
                execution.step = step

    def truncate(self, count: int) -> None:
        """Forget all but the first executions. Feeds, weights and edits stay."""
        self.executions = self.executions[:count]
        last = next((each.outputs[-1] for each in reversed(self.executions) if each.outputs), None)
        self.tensors = self.tensors[: self.tensors.index(last) + 1] if last else []
        self.results, self.indexes, self._by_name, self._indexed = [], {}, {}, 0
        self.error = self.exception = self.disagreement = None
        self.finished = False
        if not count:
            self.store.shrink_to(0)

    def fail(self, exception: BaseException) -> None:
        self.exception, self.error = exception, describe_exception(exception)

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    @property
    def caveats(self) -> list[str]:
        """What the user must know before trusting this run's values."""
        return [*([self.disagreement] if self.disagreement else []), *self.notices]

    def named(self, name: str) -> list[Tensor]:
        """Every iteration and version of a tensor, oldest first."""
        for tensor in self.tensors[self._indexed :]:
            self._by_name.setdefault(tensor.name, []).append(tensor)
        self._indexed = len(self.tensors)
        stored = self.feeds.get(name) or self.graph.weights.get(name)
        found = ([stored] if stored else []) + self._by_name.get(name, [])
        return found or [result for result in self.results if result.name == name]

    def stored(self) -> Iterator[Tensor]:
        yield from self.feeds.values()
        yield from (weight for name, weight in self.graph.weights.items() if name not in self.feeds)

    def tensor_names(self) -> list[str]:
        return list(dict.fromkeys(tensor.name for tensor in (*self.tensors, *self.results, *self.stored())))

    def nodes(self) -> list[Node]:
        """The graph's nodes, or those that have run if the graph is not known beforehand."""
        return list(dict.fromkeys([*self.graph.nodes, *(execution.node for execution in self.executions)]))

    def executions_of(self, node: Node) -> list[Execution]:
        return [execution for execution in self.executions if execution.node is node]
