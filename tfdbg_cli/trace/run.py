"""A run, which is one call of the program, and what an adapter declares that its runtime can do with runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from tfdbg_cli.core.errors import TfdbgError, describe_exception
from tfdbg_cli.core.samples import HeldBatch
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.facts import JobFacts
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.model import Execution, Iteration, Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.store import ValueStore
from tfdbg_cli.trace.values import Value


class Capability(Flag):
    """What a runtime or a run supports. Each command declares the capabilities that it needs."""

    NONE = 0
    VALUES = auto()  # tensors' values can be read
    SOURCE = auto()  # nodes have Python stacks
    LIVE = auto()  # there is a program to resume, which a recording lacks
    STEP = auto()  # the run can pause after each node
    INJECT = auto()  # the user can replace a tensor's value
    REVERSE = auto()  # the run starts again when an observer raises Rewind
    REPLAY = auto()  # `Run.replay` runs the call again with other values
    PROFILE = auto()  # the runtime can time its kernels
    EXPORT = auto()  # `Runtime.export` writes a program that repeats one op


class RunKind(StrEnum):
    TRAINING = "training"  # it computes gradients or updates weights
    EVALUATION = "evaluation"  # it does neither, in a program that trains
    INFERENCE = "inference"


class Replayer(Protocol):
    def __call__(self, overrides: Mapping[str, Value], /) -> Run:
        """Run the call again with the named tensors replaced, and return the new run.

        No observer sees the replay, and its statistics are measured only when they are asked for.
        """


class PendingUpdate(Protocol):
    """The update of a step that has been reported as finished before its weights were changed.

    The update is made when `run_finished` returns. An observer that raises Rewind instead has the step run again from
    its start, and the update then uses the new gradients.
    """

    retry_refusal: str | None  # why the step cannot be run again, if it cannot
    on_restart: Callable[[], None] | None  # called when it is about to run again, before its first op
    is_shared: bool  # other ranks make the same update, so all of them must skip or retry it together
    before_sharing: Callable[[], None] | None  # called when a retry is about to wait for the other ranks' retries

    def drop(self) -> None:
        """Leave the update out, and put back the buffers that the step changed."""


@dataclass(frozen=True)
class Reproduction:
    """A small program that an exporter wrote to repeat a fault without tfdbg, and what running it gave."""

    files: Sequence[Path]
    command: str  # the shell command that runs it
    shows_fault: bool  # whether the fault really appeared when it was run
    outcome: str  # what it printed, in one line


class Exporter(Protocol):
    def __call__(self, run: Run, execution: Execution, folder: Path, /) -> Reproduction:
        """Write the smallest program that repeats an execution into an empty folder, and run it."""


class DifferenceExporter(Protocol):
    def __call__(
        self, run: Run, executions: Sequence[Execution], output: Tensor, expected: Value, folder: Path, /
    ) -> Reproduction:
        """Write a program that repeats these executions and compares `output` with `expected`, and run it."""


@dataclass(frozen=True)
class Runtime:
    """What an adapter declares about its runtime. A particular run may have fewer capabilities."""

    name: str
    capabilities: Capability
    export: Exporter | None = None
    export_difference: DifferenceExporter | None = None


@dataclass
class Graph:
    """What is known before a run starts. An eager runtime lists no nodes here, and adds weights as ops read them."""

    nodes: Sequence[Node] = ()  # in running order; a loop's or branch's body comes before the loop or branch
    weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Run:
    """One call of the program, as far as it has got: a call of a graph, or one training step of eager code.

    An adapter makes the run, passes it to an Observer, and calls `add` for each op that runs. A run that is read from
    a recording is the same class, so commands need not tell the two apart. A run has no lock: only the thread that runs
    the program adds to it.
    """

    # What the program asked for.
    runtime: Runtime
    fetches: object = None  # output names, nested as the program asked for them
    feeds: dict[str, Tensor] = field(default_factory=dict)
    load_graph: Callable[[], Graph] = Graph  # lazy, so that an unwatched run does not pay for it
    is_callable_runner: bool = False  # the call came through a session's `make_callable`
    label: str | None = None  # shown in titles in place of the fetches, such as "training step 3"

    # Where the run stands in its job.
    number: int = 0  # from 1; the observer sets it
    rank: int | None = None  # None unless the job has many processes
    kind: RunKind = RunKind.INFERENCE
    step: int | None = None  # the update that this run makes or follows, from 1; None before the first
    # Under `Plan.counts_repeats`, an observer may hear of a run only after it has begun, and cannot pause or plan it.
    # It is then the last of this many runs, of which the others were healthy and were not reported.
    repeats: int = 0
    earlier_health: Sequence[StepHealth] = ()  # of those others, oldest first, if they were training steps
    facts: JobFacts | None = None  # what is known of the job besides its ops; set by the observer of an audit

    # What happened.
    watched: bool = False  # whether the run was traced op by op
    light: bool = False  # it ran natively, and only what crossed its edges was checked
    replayed: bool = False  # its executions are those of a second pass, made after it had run natively
    finished: bool = False
    executions: list[Execution] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # what the nodes made, in order
    results: list[Tensor] = field(default_factory=list)  # the outputs, with the values that the program got
    error: str | None = None  # the exception that ended the run, as text
    exception: BaseException | None = None  # the exception itself, which a recording does not keep
    strict: bool = False  # a NaN counts even if no result holds it
    disagreement: str | None = None  # how the watched replay differs from the program's own run
    health: StepHealth | None = None  # the loss, gradient norms and other figures of a training or evaluation run
    notices: list[str] = field(default_factory=list)  # sentences for the user, such as why watching stopped
    unseen: list[Unseen] = field(default_factory=list)  # the parts of this run that were not checked

    # What the debugger works with.
    edits: dict[tuple[str, Iteration, int], Value] = field(default_factory=dict)  # injected values, by Tensor.key
    store: ValueStore = field(default_factory=ValueStore)
    profile: Profile | None = None
    replay: Replayer | None = None
    pending: PendingUpdate | None = None  # set while the program is held before this step's update
    batch: HeldBatch | None = None  # the held step's rows, while `pending` is set
    variables: dict[str, Tensor] = field(default_factory=dict)  # the program's own names for some of its tensors
    subject: Any = None  # the adapter's own object for the call, which only that adapter reads
    sources: dict[str, Sequence[str]] = field(default_factory=dict)  # the lines of each file, in a recorded run
    indexes: dict[object, Any] = field(default_factory=dict)  # commands' caches, which `truncate` clears
    _by_name: dict[str, list[Tensor]] = field(default_factory=dict)
    _indexed: int = 0  # how many of `tensors` are in `_by_name`

    def __repr__(self) -> str:
        return f"<Run #{self.number} {self.label or self.runtime.name}, {len(self.executions):,} executions>"

    @cached_property
    def graph(self) -> Graph:
        """The graph, loaded on first use. If the adapter cannot read it, it is empty and the run gets a notice."""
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
        """Forget the outcome and all but the first `count` executions. Feeds, weights and edits stay."""
        self.executions = self.executions[:count]
        last = next((execution.outputs[-1] for execution in reversed(self.executions) if execution.outputs), None)
        self.tensors = self.tensors[: self.tensors.index(last) + 1] if last else []
        self.results, self.indexes, self._by_name, self._indexed = [], {}, {}, 0
        self.error = self.exception = self.disagreement = None
        self.finished = False
        if not count:
            self.store.shrink_to(0)

    def fail(self, exception: BaseException) -> None:
        """Note that the call raised. The adapter still raises the exception to the program itself."""
        self.exception, self.error = exception, describe_exception(exception)

    def notice(self, text: str) -> None:
        """Add a sentence to show with this run, unless it is there already."""
        if text not in self.notices:
            self.notices.append(text)

    def missed(self, unseen: Unseen) -> None:
        """Note a part of this run that was not checked. Its reason becomes a notice too."""
        if unseen not in self.unseen:
            self.unseen.append(unseen)
        self.notice(unseen.reason)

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
        found = found or [result for result in self.results if result.name == name]
        renamed = (execution for execution in self.executions if execution.node.former_name == name)
        return found or [tensor for execution in renamed for tensor in execution.outputs]

    def stored(self) -> Iterator[Tensor]:
        """The tensors that existed before the run: its feeds, and the weights that no feed overrides."""
        yield from self.feeds.values()
        yield from (weight for name, weight in self.graph.weights.items() if name not in self.feeds)

    def tensor_names(self) -> list[str]:
        return list(dict.fromkeys(tensor.name for tensor in (*self.tensors, *self.results, *self.stored())))

    def nodes(self) -> list[Node]:
        """The graph's nodes, or those that have run if the graph is not known beforehand."""
        return list(dict.fromkeys([*self.graph.nodes, *(execution.node for execution in self.executions)]))

    def executions_of(self, node: Node) -> list[Execution]:
        return [execution for execution in self.executions if execution.node is node]
