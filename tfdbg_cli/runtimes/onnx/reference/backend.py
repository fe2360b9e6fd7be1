"""The backend for a ReferenceEvaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.backend import Backend, Native
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.reentry import passing_through
from tfdbg_cli.runtimes.onnx.runtime import REFERENCE
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

    from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel


class ReferenceBackend(Backend):
    """An evaluator is slow to make, so `evaluator` is a function, which is called as late as possible."""

    runtime = REFERENCE

    def __init__(self, evaluator: Callable[[], ReferenceEvaluator], source: ModelSource | None = None) -> None:
        super().__init__()
        self._evaluator = evaluator
        self._source = source

    def output_names(self) -> Sequence[str]:
        if self._source:
            return self.replay.program.main.outputs
        return list(self._evaluator().output_names)

    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Native]:
        with np.errstate(all="ignore"), passing_through():
            lists = {name: self.from_value(name, value) for name, value in feed.items()}
            return list(self._evaluator().run(None, lists))

    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        from tfdbg_cli.runtimes.feeds.signature import check_names

        check_names(self.replay.inputs, {name: None for name in feed if name in self.replay.inputs})

    def loading_code(self) -> tuple[str, str]:
        return "from onnx.reference import ReferenceEvaluator", 'ReferenceEvaluator(str(here / "model.onnx"))'

    def _load_replay(self) -> ReplayModel:
        from tfdbg_cli.runtimes.onnx.model.loading import Model
        from tfdbg_cli.runtimes.onnx.reference.evaluator import reference_loader
        from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel

        if self._source:
            return ReplayModel(Model(self._source), [reference_loader()])
        internals.check_evaluator()
        evaluator = self._evaluator()
        return ReplayModel(Model(_source_of(evaluator)), [reference_loader(internals.custom_ops(evaluator))])


def _source_of(evaluator: ReferenceEvaluator) -> ModelSource:
    from onnx import GraphProto, ModelProto, helper

    proto = internals.evaluated_proto(evaluator)
    if isinstance(proto, GraphProto):
        opsets = [helper.make_opsetid(*entry) for entry in evaluator.opsets.items()]
        proto = helper.make_model(proto, opset_imports=opsets)
    if not isinstance(proto, ModelProto):
        raise BadInput("the evaluator holds a single node or function. Put it in a model.")
    return ModelSource(proto.SerializeToString())
