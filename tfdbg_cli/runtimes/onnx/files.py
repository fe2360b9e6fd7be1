"""Opens a model for tfdbg to run by itself: a file that the command line names, or an object given to `diff`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import ModelProto

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.feeds.reading import read_feeds
from tfdbg_cli.runtimes.feeds.signature import Input, check_feed
from tfdbg_cli.runtimes.feeds.synthetic import complete_feed
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.models import OpenedModel, RunnableModel
from tfdbg_cli.runtimes.onnx.backend import Backend
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.model.loading import Model, graphs_in
from tfdbg_cli.runtimes.onnx.model.op_kinds import is_random
from tfdbg_cli.runtimes.onnx.model.signature import index_limits, inputs_of
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.reference.backend import ReferenceBackend
from tfdbg_cli.runtimes.onnx.reference.evaluator import new_evaluator
from tfdbg_cli.runtimes.onnx.runtime import ONNX_RUNTIME
from tfdbg_cli.runtimes.onnx.true_float16 import TrueFloat16Backend, TrueFloat16Call
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator

_MOST_REASON_CHARACTERS = 500


class OnnxModel(RunnableModel):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def source(self) -> ModelSource:
        return self.backend.replay.model.source

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def file(self) -> Path | bytes | None:
        loadable = self.source.loadable()
        return loadable if isinstance(loadable, bytes) else Path(loadable)

    def inputs(self) -> Sequence[Input]:
        return list(self.backend.replay.inputs.values())

    def complete_feed(self, given: Mapping[str, Value], shapes: Sequence[str], notices: list[str]) -> dict[str, Value]:
        replay = self.backend.replay
        limits = index_limits(replay.model.proto)
        return complete_feed(replay.inputs, given, shapes, notices, self.backend.run_values, limits)

    def run(self, feed: Mapping[str, Value], observer: Observer, notices: Sequence[str] = ()) -> object:
        call: OnnxCall
        if isinstance(self.backend, TrueFloat16Backend):
            call = TrueFloat16Call(self.backend, feed)
        else:
            call = OnnxCall(self.backend, self.backend.output_names(), feed, lambda: self.backend.run_values(feed))
        call.notices = notices
        return drive(call, observer)

    def optimized(self) -> RunnableModel | None:
        is_whole_session = self.backend.runtime is ONNX_RUNTIME and not isinstance(self.backend, TrueFloat16Backend)
        return _OptimizedModel(self.backend) if is_whole_session else None

    def in_true_float16(self) -> RunnableModel:
        model = OnnxModel(TrueFloat16Backend(self.backend))
        model.label_suffix = ", in true float16" if self.backend.replay.uses_float16() else ""
        return model


class _OptimizedModel(OnnxModel):
    """Runs the graph that ONNX Runtime's optimiser made, since a replay of the model would not show its fusions."""

    label_suffix = ", optimised"

    def run(self, feed: Mapping[str, Value], observer: Observer, notices: Sequence[str] = ()) -> object:
        from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend
        from tfdbg_cli.runtimes.onnx.ort.optimized import optimized_session

        assert isinstance(self.backend, OrtBackend)
        with optimized_session(self.backend.cloner) as (session, source):
            return OnnxModel(OrtBackend(session, source)).run(feed, observer, notices)


def load_model(
    target: str | PathLike[str] | bytes | ModelProto | OnnxModel, optimize: bool = True, reference: bool = False
) -> OnnxModel:
    """Load a path, bytes or a ModelProto, or load an OnnxModel again from its source."""
    if isinstance(target, ModelProto):
        target = target.SerializeToString()
    model = Model(target.source if isinstance(target, OnnxModel) else ModelSource(target))
    model.check_external_data()
    return OnnxModel(open_backend(model, optimize, reference))


def open_model(
    path: Path, feeds: Sequence[str], shapes: Sequence[str], optimize: bool = True, reference: bool = False
) -> OpenedModel:
    """`feeds` are FILE or NAME=FILE, and `shapes` NAME=1x128. Raises BadInput for whatever cannot be used."""
    model = Model(ModelSource(path))
    model.check_external_data()
    inputs = inputs_of(model.proto)
    notices: list[str] = []
    given = read_feeds(feeds, inputs, notices)
    backend = open_backend(model, optimize, reference)
    # Trial runs would advance the random generators of the session that is to be watched, so they get their own.
    has_random_ops = any(is_random(node.op_type) for graph in graphs_in(model.proto.graph) for node in graph.node)
    trial = cache(lambda: open_backend(model, optimize, reference) if has_random_ops else backend)
    feed = complete_feed(
        inputs, given, shapes, notices, lambda feed: trial().run_values(feed), index_limits(model.proto)
    )
    check_feed(inputs, feed)
    return OpenedModel(OnnxModel(backend), feed, notices)


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def open_backend(model: Model, optimize: bool, reference: bool) -> Backend:
    if has_onnxruntime() and not reference:
        return open_on_onnxruntime(model.source, optimize)
    evaluator = load_evaluator(model)
    return ReferenceBackend(lambda: evaluator, model.source)


def open_on_onnxruntime(source: ModelSource, optimize: bool) -> Backend:
    from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend
    from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, OwnSession, new_options

    options = new_options() if optimize else new_options(graph_optimization_level=UNOPTIMIZED)
    try:
        session = OwnSession(source.loadable(), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load {source.name}: {_in_brief(error)}") from None
    return OrtBackend(session, source)


def load_evaluator(model: Model) -> ReferenceEvaluator:
    whole = model.whole()
    for graph in graphs_in(whole.graph):
        model.embed_external(graph.initializer)
    try:
        return new_evaluator(whole)
    except Exception as error:
        raise BadInput(
            f"The onnx package's evaluator cannot load {model.source.name}: {_in_brief(error)} "
            "ONNX Runtime knows more ops: pip install onnxruntime"
        ) from None


def _in_brief(error: Exception) -> str:
    return textwrap.shorten(str(error), _MOST_REASON_CHARACTERS)
