"""What an adapter provides for one call of a graph that can be run again. `driver.drive` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Generic, TypeVar

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.compiled.replayed import Compiler
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime
from tfdbg_cli.trace.values import Value, all_finite

Result = TypeVar("Result")

GRAPH_CAPABILITIES = (
    Capability.VALUES | Capability.LIVE | Capability.STEP | Capability.INJECT | Capability.REVERSE | Capability.REPLAY
)


class GraphCall(ABC, Generic[Result]):
    """One call of a graph, with its feeds. An adapter subclasses this and passes an instance to `drive`.

    Keep the constructor and `feeds` cheap: they run for every call, whether or not it is watched.
    """

    runtime: Runtime
    fetches: object = None  # output names, nested as the program asked for them
    is_callable_runner = False
    label: str | None = None
    position: tuple[RunKind, int | None] = (RunKind.INFERENCE, None)  # its kind and step, from a Segmenter
    notices: Sequence[str] = ()
    unseen: Sequence[Unseen] = ()  # read when the call has been made
    dequantized: Collection[str] = ()  # the tensors that are given in real units, though the runtime holds integers
    has_been_made = False  # before the observer could hear of it; see `Run.repeats`
    has_lasting_feeds = False  # `feeds` gives the same later, so it need not be called unless someone reads them

    @abstractmethod
    def feeds(self) -> Mapping[str, Value]:
        """The inputs by name. The driver copies them if it keeps them."""

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """The graph's nodes, in running order. If it cannot be read, raise a TfdbgError: the call runs unwatched."""

    @abstractmethod
    def weights(self) -> Mapping[str, Value]:
        """Stored tensors by name. They are never written to."""

    @abstractmethod
    def run(self) -> Result:
        """Make the program's own call, exactly as it would be made unwrapped. This is called at most once."""

    @abstractmethod
    def outputs(self, result: Result) -> Mapping[str, Value]:
        """A result's values, by the names that `trace` returns."""

    @abstractmethod
    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        """Run the graph node by node through `tracer.execute`, and return its outputs without releasing them.

        Read feeds and weights from `tracer.stored`. This may be called many times, before or after `run`. It may also
        be called again while it is paused at a node, to recompute a value.
        """

    @abstractmethod
    def package(self, outputs: Mapping[str, Value]) -> Result:
        """The inverse of `outputs`: builds the result that the program gets if the user has injected a value."""

    def begin(self, run: Run, plan: Plan) -> None:
        """Called when the observer has answered run-start, before `run` and `trace`."""

    def run_strictly(self) -> tuple[Result, bool]:
        """Used for `run` under --strict. Returns the result, and whether any tensor may have held a NaN.

        If one may have, the driver replays the call to find out.
        """
        return self.run(), True

    def is_finite(self, result: Result) -> bool:
        """Whether all of a result's values are finite. An adapter may know a faster way to tell."""
        return all(map(all_finite, self.outputs(result).values()))

    def health(self, result: Result) -> StepHealth | None:
        """The figures of a training or an evaluation call. This is called once, just after `run` has returned."""
        return None

    def compiler(self) -> Compiler | None:
        """For a compiled call: what compiles a part of its graph again, to find where it parts from the replay."""
        return None

    def place_fused_fault(self, run: Run, results: Sequence[Tensor]) -> None:
        """Called with the results that are finite only in the replay. An adapter may look in its optimised graph."""

    def profile(self) -> Profile:
        """Time one more call with the runtime's own profiler. Needs Capability.PROFILE."""
        raise Unsupported(f"{self.runtime.name} has no profiler.")
