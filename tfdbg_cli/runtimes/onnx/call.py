"""One call of an ONNX model."""

from collections.abc import Mapping, Sequence

from tfdbg_cli.runtimes.graph.call import GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.onnx.backend import Backend, Feed, Invoke, Native
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value


class OnnxCall(GraphCall[Sequence[Native]]):
    """`invoke` makes the program's own call, which returns one item for each of `names`."""

    is_plain = True  # false if the call has run options or returns OrtValues, so that a clone cannot make it

    def __init__(self, backend: Backend, names: Sequence[str], feed: Feed, invoke: Invoke) -> None:
        self.backend = backend
        self.runtime = backend.runtime
        self.fetches = self._names = names
        self._feed = feed
        self._values = {name: backend.to_value(name, data) for name, data in feed.items()}
        self._invoke = invoke
        self._number = backend.calls
        backend.calls += 1

    def feeds(self) -> Mapping[str, Value]:
        return self._values

    def nodes(self) -> Sequence[Node]:
        return self.backend.replay.program.nodes

    def weights(self) -> Mapping[str, Value]:
        return self.backend.replay.program.weights

    def run(self) -> Sequence[Native]:
        return self._invoke()

    def run_strictly(self) -> tuple[Sequence[Native], bool]:
        if not self.is_plain:
            return super().run_strictly()
        return self.backend.run_strictly(self._names, self._feed, self._invoke)

    def outputs(self, result: Sequence[Native]) -> Mapping[str, Value]:
        return {name: self.backend.to_value(name, data) for name, data in zip(self._names, result, strict=True)}

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        from tfdbg_cli.runtimes.onnx.replay.interpreter import Interpreter

        # No node is to blame for a call that the runtime refuses.
        self.backend.check_call(self._names, self._values)
        return Interpreter(self.backend.replay, tracer, self._number, self._names).run()

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Native]:
        return [self.backend.from_value(name, outputs[name]) for name in self._names]

    def place_fused_fault(self, run: Run, results: Sequence[Tensor]) -> None:
        self.backend.place_fused_fault(run, results)

    def profile(self) -> Profile:
        return self.backend.profile(self._names, self._values)


def call_of(run: Run) -> OnnxCall:
    """The call behind a live run of either runtime."""
    assert isinstance(run.subject, OnnxCall)
    return run.subject
