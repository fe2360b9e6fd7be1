"""One call of an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfdbg_cli.runtimes.graph.call import GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.onnx.host import Feed, Host, Invoke
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.values import Value


class OnnxCall(GraphCall[Sequence[Any]]):
    """`invoke` makes the program's own call, which returns one item for each of `names`."""

    is_plain = True  # false if another session could not stand in for `invoke`

    def __init__(self, host: Host, names: Sequence[str], feed: Feed, invoke: Invoke) -> None:
        self.host = host
        self.runtime = host.runtime
        self.fetches = self._names = names
        self._feed = feed
        self._values = {name: host.to_value(name, data) for name, data in feed.items()}
        self._invoke = invoke
        self._number = host.calls
        host.calls += 1

    def feeds(self) -> Mapping[str, Value]:
        return self._values

    def nodes(self) -> Sequence[Node]:
        return self.host.engine.program.nodes

    def weights(self) -> Mapping[str, Value]:
        return self.host.engine.program.weights

    def run(self) -> Sequence[Any]:
        return self._invoke()

    def run_strictly(self) -> tuple[Sequence[Any], bool]:
        if not self.is_plain:
            return super().run_strictly()
        return self.host.run_strictly(self._names, self._feed, self._invoke)

    def outputs(self, result: Sequence[Any]) -> Mapping[str, Value]:
        return {name: self.host.to_value(name, data) for name, data in zip(self._names, result, strict=True)}

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        from tfdbg_cli.runtimes.onnx.replay.interpreter import Interpreter

        # No node is to blame for a call that the runtime refuses.
        self.host.check_call(self._names, self._values)
        return Interpreter(self.host.engine, tracer, self._number, self._names).run()

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Any]:
        return [self.host.from_value(name, outputs[name]) for name in self._names]

    def profile(self) -> Profile:
        return self.host.profile(self._names, self._values)
