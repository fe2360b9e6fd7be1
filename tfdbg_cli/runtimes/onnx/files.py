"""Opens a model file, with feeds from files or made up, as the command line names them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.driver import drive
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.feeds import read_feeds
from tfdbg_cli.runtimes.onnx.host import Host, ReferenceHost
from tfdbg_cli.runtimes.onnx.model import Model
from tfdbg_cli.runtimes.onnx.seeded import complete_feed
from tfdbg_cli.runtimes.onnx.signature import check_feed, inputs_of
from tfdbg_cli.runtimes.onnx.source import ModelSource
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.values import Value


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
    feed = complete_feed(model, given, shapes, notices, lambda: open_host(model, optimize, reference))
    check_feed(inputs, feed)
    return OpenedModel(host, feed, notices)


def open_host(model: Model, optimize: bool = True, reference: bool = False) -> Host:
    if reference or not find_spec("onnxruntime"):
        return ReferenceHost(cache(lambda: _evaluator(model)), model.source)
    from tfdbg_cli.runtimes.onnx.ort import UNOPTIMIZED, OwnSession, new_options
    from tfdbg_cli.runtimes.onnx.ort_host import OrtHost

    options = new_options() if optimize else new_options(graph_optimization_level=UNOPTIMIZED)
    try:
        session = OwnSession(model.source.loadable(), options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise BadInput(f"ONNX Runtime cannot load {model.source.name}: {reason}") from None
    return OrtHost(session, model.source)


def _evaluator(model: Model) -> Any:
    from onnx.external_data_helper import load_external_data_for_model
    from onnx.reference import ReferenceEvaluator

    whole = model.whole()
    load_external_data_for_model(whole, str(model.source.folder))
    return ReferenceEvaluator(whole)
