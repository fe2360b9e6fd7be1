"""Opens a model file, with feeds from files or made up, as the command line names them."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.feeds.reading import read_feeds
from tfdbg_cli.runtimes.onnx.feeds.seeded import complete_feed
from tfdbg_cli.runtimes.onnx.host import Host, ReferenceHost
from tfdbg_cli.runtimes.onnx.model.loading import Model, graphs_in
from tfdbg_cli.runtimes.onnx.model.op_kinds import is_random
from tfdbg_cli.runtimes.onnx.model.signature import check_feed, inputs_of
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.reference import new_evaluator
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.values import Value

_MOST_REASON_CHARACTERS = 500


@dataclass
class OpenedModel:
    host: Host
    feed: Mapping[str, Value]
    notices: Sequence[str] = ()

    def call(self, observer: Observer) -> Sequence[Any]:
        """Run once with the feed. Returns every output, or raises what the runtime raised."""
        call = OnnxCall(self.host, self.host.output_names(), self.feed, lambda: self.host.run_values(self.feed))
        call.notices = self.notices
        return drive(call, observer)


def open_model(
    path: Path, feeds: Sequence[str], shapes: Sequence[str], optimize: bool = True, reference: bool = False
) -> OpenedModel:
    """`feeds` are FILE or NAME=FILE, and `shapes` NAME=1x128. Raises BadInput for whatever cannot be used."""
    model = Model(ModelSource(path))
    model.check_external_data()
    inputs = inputs_of(model.proto)
    notices: list[str] = []
    given = read_feeds(feeds, inputs, notices)
    host = open_host(model, optimize, reference)
    # Trial runs would move the generators of the session that is to be watched.
    draws = any(is_random(node.op_type) for graph in graphs_in(model.proto.graph) for node in graph.node)
    feed = complete_feed(
        model, given, shapes, notices, lambda: open_host(model, optimize, reference) if draws else host
    )
    check_feed(inputs, feed)
    return OpenedModel(host, feed, notices)


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def open_host(model: Model, optimize: bool, reference: bool) -> Host:
    if has_onnxruntime() and not reference:
        return open_on_onnxruntime(model.source, optimize)
    evaluator = load_evaluator(model)
    return ReferenceHost(lambda: evaluator, model.source)


def open_on_onnxruntime(source: ModelSource, optimize: bool) -> Host:
    from tfdbg_cli.runtimes.onnx.ort.host import OrtHost
    from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, OwnSession, new_options

    options = new_options() if optimize else new_options(graph_optimization_level=UNOPTIMIZED)
    try:
        session = OwnSession(source.loadable(), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load {source.name}: {_in_brief(error)}") from None
    return OrtHost(session, source)


def load_evaluator(model: Model) -> Any:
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
