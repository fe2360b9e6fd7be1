"""Runs a loop as `tfdbg record --light` does, in this process, so that it can be timed beside the plain loop."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment, RuntimeAdapter

Loop = Callable[[], object]


@contextmanager
def recording_lightly(adapter: RuntimeAdapter) -> Iterator[Callable[[Loop], Loop]]:
    """Gives a decorator. Each call of a decorated loop adds its steps to one recording."""
    with tempfile.TemporaryDirectory() as folder:
        detectors, location = Detectors(()), str(Path(folder, "job"))
        recorder = FlightRecorder(
            location,
            Policy(light=True),
            lambda run: detectors.judge(run).is_fault,
            Watcher(None),
            may_be_faulty=detectors.may_be_faulty,
        )
        attachment = Attachment(recorder, light=True)

        def recorded(loop: Loop) -> Loop:
            def call() -> None:
                with adapter.install(attachment):
                    loop()

            return call

        yield recorded
        recorder.close()
