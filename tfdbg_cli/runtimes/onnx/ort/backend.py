"""The backend for an InferenceSession."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnxruntime import InferenceSession

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.backend import Backend, Feed, Invoke, Native
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.ort.session import DATA_FOLDER_KEY, UNOPTIMIZED, SessionCloner
from tfdbg_cli.runtimes.onnx.ort.values import from_python, run_values
from tfdbg_cli.runtimes.onnx.runtime import ONNX_RUNTIME
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.onnx.ort.probes import Probes
    from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel


class OrtBackend(Backend):
    runtime = ONNX_RUNTIME

    def __init__(self, session: InferenceSession, source: ModelSource | None = None) -> None:
        super().__init__()
        self.session = session
        self.source = source or _source_of(session)
        self._providers: list[str] = session.get_providers()
        self._probes: Probes | None = None
        self._may_probe = True
        self._output_names = [info.name for info in session.get_outputs()]
        infos = (*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs())
        self._types: dict[str, str] = {info.name: info.type for info in infos}

    @property
    def cloner(self) -> SessionCloner:
        return SessionCloner(self.session, self.source)

    def turn_optimization_off(self) -> None:
        """Run from now on in a new session, leaving the program's as it is."""
        if self.cloner.optimizes():
            self.session = self.cloner.clone(self.source.loadable(), graph_optimization_level=UNOPTIMIZED)

    def output_names(self) -> Sequence[str]:
        return self._output_names

    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Native]:
        return run_values(self.session, None, feed)

    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        from tfdbg_cli.runtimes.feeds.signature import check_feed

        check_feed(self.replay.inputs, feed)
        for name in names:
            if name not in self._output_names:
                raise BadInput(f'The model has no output "{name}".{did_you_mean(name, self._output_names)}')

    def loading_code(self) -> tuple[str, str]:
        session = f'onnxruntime.InferenceSession(str(here / "model.onnx"), providers={self._providers!r})'
        return "import onnxruntime", session

    def to_value(self, name: str, data: Native) -> Value:
        return from_python(data, self._types.get(name, ""))

    def from_value(self, name: str, value: Value) -> Native:
        declared = self._types[name]
        if declared.startswith("tensor("):
            return value.view(np.uint8) if "float8" in declared else value
        return super().from_value(name, value)

    def run_strictly(self, names: Sequence[str], feed: Feed, invoke: Invoke) -> tuple[Sequence[Native], bool]:
        if self._probes:
            with suppress(Exception):  # the program's own session then raises the error, below
                return self._probes.run(names, feed)
        result = invoke()
        # One replay costs less than making the probes, so they wait for a second call.
        if self.calls > 1 and self._may_probe:
            self._may_probe = False
            with suppress(Exception):  # without probes every call is replayed, which is only slower
                return result, self._start_probing(names, feed, result)
        return result, True

    def _start_probing(self, names: Sequence[str], feed: Feed, result: Sequence[Native]) -> bool:
        """Keep the probes only if they give the program's result bit for bit. Returns whether they saw a NaN."""
        from tfdbg_cli.runtimes.onnx.ort.probes import Probes

        probes = Probes(self.cloner, self.replay.program)
        probed, may_hide_nan = probes.run(names, feed)
        if all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(probed, result, strict=True)):
            self._probes = probes
        return may_hide_nan

    def place_fused_fault(self, run: Run, results: Sequence[Tensor]) -> None:
        from tfdbg_cli.runtimes.onnx.ort.fused_faults import place_fused_fault

        if self.cloner.optimizes():
            place_fused_fault(self.cloner, self.replay.program, OrtBackend, run, results)

    def profile(self, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
        from tfdbg_cli.runtimes.onnx.ort.profiler import profile

        return profile(self.cloner, self.replay.program, names, feed)

    def _load_replay(self) -> ReplayModel:
        from tfdbg_cli.runtimes.onnx.model.loading import Model
        from tfdbg_cli.runtimes.onnx.ort.kernels import ort_loader
        from tfdbg_cli.runtimes.onnx.ort.widening import find_widened
        from tfdbg_cli.runtimes.onnx.reference.evaluator import reference_loader
        from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel

        model = Model(self.source)
        if [info.name for info in model.proto.graph.output] != self._output_names:
            raise BadInput(
                f"{self.source.name} is no longer the model that the session loaded. Make the session again."
            )
        replay = ReplayModel(model, [ort_loader(self.session), reference_loader()])
        if replay.uses_float16():
            replay.widened = find_widened(self.cloner, replay.program)
        return replay


def _source_of(session: InferenceSession) -> ModelSource:
    folder = None
    with suppress(RuntimeError):  # the entry is not set
        folder = Path(session.get_session_options().get_session_config_entry(DATA_FOLDER_KEY)).absolute()
    return ModelSource(internals.loaded_model(session), folder)
