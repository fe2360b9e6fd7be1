"""Runs a model as a device that stores float16 would: one node at a time, so that each output is rounded."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tfdbg_cli.runtimes.graph.tracer import NodeFailed, Tracer
from tfdbg_cli.runtimes.onnx.backend import Backend, Feed, Native
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Graph, Run
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel


class TrueFloat16Backend(Backend):
    """Uses another backend's kernels, but never its whole model, in which float16 may be widened to float32."""

    def __init__(self, plain: Backend) -> None:
        super().__init__()
        self._plain = plain
        self.runtime = plain.runtime

    def _load_replay(self) -> ReplayModel:
        replay = copy.copy(self._plain.replay)
        replay.widened = {}
        return replay

    def output_names(self) -> Sequence[str]:
        return self._plain.output_names()

    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Native]:
        return TrueFloat16Call(self, feed).run()

    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        self._plain.check_call(names, feed)

    def loading_code(self) -> tuple[str, str]:
        return self._plain.loading_code()


class TrueFloat16Call(OnnxCall):
    """A call whose results are those of the node-by-node pass."""

    def __init__(self, backend: TrueFloat16Backend, feed: Feed) -> None:
        super().__init__(backend, backend.output_names(), feed, self._results)
        self._traced: Mapping[str, Tensor] = {}

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        self._traced = super().trace(tracer)
        return self._traced

    def _results(self) -> Sequence[Value]:
        traced = self._traced or self._trace_unwatched()
        return [traced[name].value() for name in self._names]

    def _trace_unwatched(self) -> Mapping[str, Tensor]:
        feeds = {name: Tensor.of(name, value, Role.FEED) for name, value in self.feeds().items()}
        weights = {name: Tensor.of(name, value, Role.WEIGHT) for name, value in self.weights().items()}
        run = Run(self.runtime, feeds=feeds, load_graph=lambda: Graph(self.nodes(), weights))
        run.store.budget = 0
        try:
            return self.trace(Tracer(run, Plan(Level.VALUES, selects=lambda node, tensor: False)))
        except NodeFailed as failure:
            raise failure.__cause__ or failure from None
