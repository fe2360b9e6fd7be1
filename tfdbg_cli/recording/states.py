"""Publishes watched runs to debug URLs. "Debugger state" is TensorFlow's name for what receives them."""

import time
from collections.abc import Sequence
from typing import Protocol

from tfdbg_cli.core.protos.debug_pb2 import DebugOptions
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run

# The same limit as TensorFlow's tfdbg has. Beyond it, the oldest values are deleted.
_MOST_BYTES = 100 << 30


class DebuggerState(Protocol):
    """Receives the runs for one debug URL. Its factory raises a TfdbgError if it cannot use the URL."""

    def publish(self, run: Run, watched: Sequence[Tensor]) -> None:
        """Take a finished run, and the debug ops' outputs that are meant for this URL."""

    def close(self) -> None: ...


class _RecordingState:
    def __init__(self, url: str) -> None:
        # Imported here because every debugger loads this module, and few publish.
        from tfdbg_cli.recording.evidence import has_nan_or_error
        from tfdbg_cli.recording.rank_info import RankInfo
        from tfdbg_cli.recording.writer import UNLIMITED, Policy, Writer

        policy = Policy(budget=_MOST_BYTES, keep=UNLIMITED)
        self._writer = Writer(url, policy, has_nan_or_error, RankInfo.of_this_process())

    def publish(self, run: Run, watched: Sequence[Tensor]) -> None:
        self._writer.write(run, (), watched, time.time())

    def close(self) -> None:
        self._writer.close()


def create_state(options: DebugOptions) -> DebuggerState:
    """The default state, which writes a recording at the options' URL."""
    return _RecordingState(next(url for watch in options.debug_tensor_watch_opts for url in watch.debug_urls))
