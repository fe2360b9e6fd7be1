"""The host for an InferenceSession."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.runtimes.onnx.host import ONNX_RUNTIME, Feed, Host, Invoke
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.ort.session import DATA_FOLDER_KEY, UNOPTIMIZED, session_like
from tfdbg_cli.runtimes.onnx.ort.values import from_python, run_values
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.onnx.ort.probes import Probes
    from tfdbg_cli.runtimes.onnx.replay.engine import Engine


class OrtHost(Host):
    runtime = ONNX_RUNTIME

    def __init__(self, session: Any, source: ModelSource | None = None) -> None:
        super().__init__()
        self.session = session
        self.source = source or _source_of(session)
        self.providers: list[str] = session.get_providers()
        self._probes: Probes | None = None
        self._may_probe = True
        self._output_names = [info.name for info in session.get_outputs()]
        infos = (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs())
        self._types: dict[str, str] = {info.name: info.type for info in infos}

    def twin(self, model: str | bytes, config: Mapping[str, str] | None = None, **settings: Any) -> Any:
        """A session like the program's, for a model whose external data is where this one's is."""
        folder = {DATA_FOLDER_KEY: str(self.source.folder)} if isinstance(model, bytes) else {}
        return session_like(self.session, model, {**folder, **(config or {})}, **settings)

    def turn_optimization_off(self) -> None:
        """Run from now on in a new session, leaving the program's as it is."""
        if self.session.get_session_options().graph_optimization_level != UNOPTIMIZED:
            self.session = self.twin(self.source.loadable(), graph_optimization_level=UNOPTIMIZED)

    def output_names(self) -> Sequence[str]:
        return self._output_names

    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Any]:
        return run_values(self.session, None, feed)

    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        from tfdbg_cli.runtimes.onnx.model.signature import check_feed

        check_feed(self.engine.inputs, feed)
        for name in names:
            if name not in self._output_names:
                raise BadInput(f'The model has no output "{name}".{did_you_mean(name, self._output_names)}')

    def to_value(self, name: str, data: Any) -> Value:
        return from_python(data, self._types.get(name, ""))

    def from_value(self, name: str, value: Value) -> Any:
        declared = self._types[name]
        if declared.startswith("tensor("):
            return value.view(np.uint8) if "float8" in declared else value
        return super().from_value(name, value)

    def run_strictly(self, names: Sequence[str], feed: Feed, invoke: Invoke) -> tuple[Sequence[Any], bool]:
        if self._probes:
            with suppress(Exception):  # the program's own session raises it again, in its own words
                return self._probes.run(names, feed)
        result = invoke()
        # One replay costs less than making the probes, so they wait for a second call.
        if self.calls > 1 and self._may_probe:
            self._may_probe = False
            with suppress(Exception):  # every call is then replayed, which is slower and finds as much
                return result, self._start_probing(names, feed, result)
        return result, True

    def _start_probing(self, names: Sequence[str], feed: Feed, result: Sequence[Any]) -> bool:
        from tfdbg_cli.runtimes.onnx.ort.probes import Probes

        probes = Probes(self)
        probed, may_hide_nan = probes.run(names, feed)
        if all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(probed, result, strict=True)):
            self._probes = probes
        return may_hide_nan

    def profile(self, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
        from tfdbg_cli.runtimes.onnx.ort.profiler import profile

        return profile(self, names, feed)

    def _make_engine(self) -> Engine:
        from tfdbg_cli.runtimes.onnx.model.loading import Model
        from tfdbg_cli.runtimes.onnx.ort.kernels import ort_loader
        from tfdbg_cli.runtimes.onnx.ort.widening import find_widened
        from tfdbg_cli.runtimes.onnx.reference import reference_loader
        from tfdbg_cli.runtimes.onnx.replay.engine import Engine

        model = Model(self.source)
        if [info.name for info in model.proto.graph.output] != self._output_names:
            raise BadInput(
                f"{self.source.name} is no longer the model that the session loaded. Make the session again."
            )
        engine = Engine(model, [ort_loader(self.session), reference_loader()])
        if engine.uses_float16():
            engine.widened = find_widened(self, engine.program)
        return engine


def _source_of(session: Any) -> ModelSource:
    folder = None
    with suppress(RuntimeError):  # the entry is not set
        folder = Path(session.get_session_options().get_session_config_entry(DATA_FOLDER_KEY)).absolute()
    return ModelSource(session._model_path or session._model_bytes or b"", folder)
