"""The interface through which a call reaches ONNX Runtime or the reference evaluator."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tfdbg_cli.core.errors import TfdbgError, Unsupported
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Run, Runtime
from tfdbg_cli.trace.values import Value, as_value, is_sequence

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.onnx.replay.model import ReplayModel

# An input or an output as the program has it: an array, an OrtValue, or a list or dict of those.
Native: TypeAlias = Any
Feed = Mapping[str, Native]
Invoke = Callable[[], Sequence[Native]]  # makes the program's own call


class Backend(ABC):
    """One session or evaluator. It lasts as long as that does, and all calls on it share it, from any thread."""

    runtime: Runtime

    def __init__(self) -> None:
        self.calls = 0  # how many the program has made, watched or not
        self._replay: ReplayModel | TfdbgError | None = None
        self._lock = threading.RLock()

    @property
    def replay(self) -> ReplayModel:
        """Reads the model on first use. If that raises a TfdbgError, so does every later use."""
        if self._replay is None:
            with self._lock:
                try:
                    self._replay = self._replay or self._load_replay()
                except TfdbgError as error:
                    self._replay = error
        if isinstance(self._replay, TfdbgError):
            raise self._replay.with_traceback(None)
        return self._replay

    @abstractmethod
    def _load_replay(self) -> ReplayModel: ...

    @abstractmethod
    def output_names(self) -> Sequence[str]: ...

    @abstractmethod
    def run_values(self, feed: Mapping[str, Value]) -> Sequence[Native]:
        """Run unwatched, and return every output. Unlike the runtime's own `run`, this takes every dtype."""

    @abstractmethod
    def check_call(self, names: Sequence[str], feed: Mapping[str, Value]) -> None:
        """Raise BadInput if the runtime refuses a call before it runs any node."""

    @abstractmethod
    def loading_code(self) -> tuple[str, str]:
        """For an exported script: an import of this runtime, and an expression that loads `here / "model.onnx"`."""

    def to_value(self, name: str, data: Native) -> Value:
        return as_value(data)

    def from_value(self, name: str, value: Value) -> Native:
        """An output as the runtime would have returned it."""
        return value.tolist() if is_sequence(value) or (value.dtype == object and not value.ndim) else value

    def run_strictly(self, names: Sequence[str], feed: Feed, invoke: Invoke) -> tuple[Sequence[Native], bool]:
        """As `GraphCall.run_strictly`: the outputs, and whether any tensor may have held a NaN."""
        return invoke(), True

    def place_fused_fault(self, run: Run, results: Sequence[Tensor]) -> None:  # noqa: B027
        """As `GraphCall.place_fused_fault`. A backend that fuses nothing has nowhere to look."""

    def profile(self, names: Sequence[str], feed: Mapping[str, Value]) -> Profile:
        raise Unsupported("The onnx reference evaluator has no profiler; install onnxruntime.")
