"""A program's own session, as the calls that are made on it need it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdbg_cli.core.errors import BadInput, TfdbgError, Unsupported
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES
from tfdbg_cli.runtimes.onnx.claims import claim
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Reproduction, Run, Runtime
from tfdbg_cli.trace.values import Value, as_value, is_sequence

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.onnx.replay.engine import Engine

Feed = Mapping[str, Any]
Invoke = Callable[[], Sequence[Any]]


def _export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    from tfdbg_cli.runtimes.onnx.export.node import export

    return export(run, execution, folder)


def _export_difference(
    run: Run, executions: Sequence[Execution], output: Tensor, expected: Value, folder: Path
) -> Reproduction:
    from tfdbg_cli.runtimes.onnx.export.difference import export_difference

    return export_difference(run, executions, output, expected, folder)


_CAPABILITIES = GRAPH_CAPABILITIES | Capability.SOURCE | Capability.EXPORT
ONNX_RUNTIME = Runtime("onnxruntime", _CAPABILITIES | Capability.PROFILE, _export, _export_difference)
REFERENCE = Runtime("onnx reference", _CAPABILITIES, _export, _export_difference)


class Host(ABC):
    runtime: Runtime

    def __init__(self) -> None:
        self.calls = 0
        self._engine: Engine | TfdbgError | None = None
        self._lock = threading.RLock()

    @property
    def engine(self) -> Engine:
        """Reads the model on first use. Raises a TfdbgError if it cannot."""
        if self._engine is None:
            with self._lock:
                try:
                    self._engine = self._engine or self._make_engine()
                except TfdbgError as error:
                    self._engine = error
        if isinstance(self._engine, TfdbgError):
            raise self._engine.with_traceback(None)
        return self._engine

    @abstractmethod
    def _make_engine(self) -> Engine: ...

    @abstractmethod
    def output_names(self) -> Sequence[str]: ...

    @abstractmethod
    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Any]:
        """Run for all the outputs, whatever their dtypes."""

    @abstractmethod
    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        """Raise BadInput if the runtime refuses a call before it runs any node."""

    def to_value(self, name: str, data: Any) -> Value:
        """An input or an output, as the program has it, as a value."""
        return as_value(data)

    def from_value(self, name: str, value: Value) -> Any:
        """An output as the runtime would have returned it."""
        return value.tolist() if is_sequence(value) or (value.dtype == object and not value.ndim) else value

    def run_strictly(self, names: Sequence[str], feed: Feed, invoke: Invoke) -> tuple[Sequence[Any], bool]:
        return invoke(), True

    def profile(self, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
        raise Unsupported("The onnx reference evaluator has no profiler; install onnxruntime.")


class ReferenceHost(Host):
    """For the evaluator in the onnx package, which is slow to load and so is asked for as late as possible."""

    runtime = REFERENCE

    def __init__(self, evaluator: Callable[[], Any], source: ModelSource | None = None) -> None:
        super().__init__()
        self._evaluator = evaluator
        self._source = source

    def output_names(self) -> Sequence[str]:
        if self._source:
            return self.engine.program.main.outputs
        return list(self._evaluator().output_names)

    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Any]:
        with np.errstate(all="ignore"), claim():
            lists = {name: self.from_value(name, value) for name, value in feed.items()}
            return list(self._evaluator().run(None, lists))

    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        from tfdbg_cli.runtimes.onnx.model.signature import check_names

        check_names(self.engine.inputs, {name: None for name in feed if name in self.engine.inputs})

    def _make_engine(self) -> Engine:
        from tfdbg_cli.runtimes.onnx.model.loading import Model
        from tfdbg_cli.runtimes.onnx.reference import reference_loader
        from tfdbg_cli.runtimes.onnx.replay.engine import Engine

        if self._source:
            return Engine(Model(self._source), [reference_loader()])
        evaluator = self._evaluator()
        return Engine(Model(_source_of(evaluator)), [reference_loader(list(evaluator.new_ops_.values()))])


def _source_of(evaluator: Any) -> ModelSource:
    from onnx import GraphProto, ModelProto, helper

    proto = evaluator.proto_
    if isinstance(proto, GraphProto):
        opsets = [helper.make_opsetid(*entry) for entry in evaluator.opsets.items()]
        proto = helper.make_model(proto, opset_imports=opsets)
    if not isinstance(proto, ModelProto):
        raise BadInput("the evaluator holds a single node or function. Put it in a model.")
    return ModelSource(proto.SerializeToString())
