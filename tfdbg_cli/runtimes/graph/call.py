"""What an adapter provides for one call of a graph that can be run again. `driver.drive` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, RunKind, Runtime
from tfdbg_cli.trace.values import Value

Result = TypeVar("Result")

GRAPH_CAPABILITIES = (
    Capability.VALUES | Capability.LIVE | Capability.STEP | Capability.INJECT | Capability.REVERSE | Capability.REPLAY
)


class GraphCall(ABC, Generic[Result]):
    """Keep the constructor and `feeds` cheap: they run for every call, watched or not."""

    runtime: Runtime
    fetches: Any = None  # output names, nested as the program asked for them
    is_callable_runner = False
    label: str | None = None
    position: tuple[RunKind, int | None] = (RunKind.INFERENCE, None)  # its kind and step, from a Segmenter
    notices: Sequence[str] = ()

    @abstractmethod
    def feeds(self) -> Mapping[str, Value]:
        """The inputs by name. The driver copies them if it keeps them."""

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """In running order. Raise a TfdbgError if the graph cannot be read: the call then runs unwatched."""

    @abstractmethod
    def weights(self) -> Mapping[str, Value]:
        """Stored tensors by name. They are never written to."""

    @abstractmethod
    def run(self) -> Result:
        """The program's own call, exactly as it would be unwrapped. Made at most once."""

    @abstractmethod
    def outputs(self, result: Result) -> Mapping[str, Value]:
        """A result's values, by the names that `trace` returns."""

    @abstractmethod
    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        """Run node by node, reading feeds and weights from `tracer.stored`. The outputs are not released.

        May be called many times, even from within itself, and after `run`.
        """

    @abstractmethod
    def package(self, outputs: Mapping[str, Value]) -> Result:
        """The inverse of `outputs`: what the program gets once the user has injected."""

    def run_strictly(self) -> tuple[Result, bool]:
        """In place of `run`: its result, and whether any tensor may have held a NaN, which a replay then settles."""
        return self.run(), True

    def profile(self) -> Profile:
        """Time one more call with the runtime's own profiler. Needs Capability.PROFILE."""
        raise Unsupported(f"{self.runtime.name} has no profiler.")
