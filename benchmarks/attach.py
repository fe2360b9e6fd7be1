"""What an idle listener costs a job, and how quickly pages come while attached."""

import os
import statistics
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tfdbg_cli
from benchmarks.harness import TFDBG, Figure
from benchmarks.scripts.loops import inference, training
from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.app.attach.unattended import attachable
from tfdbg_cli.app.checker import Checker
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter
from tfdbg_cli.service import jobs
from tfdbg_cli.service.remote import RemoteClient
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.ui.view import View

# Between steps it computes in Python, which is the worst case for a thread that waits for the GIL.
_JOB = """
import torch
model = torch.nn.Linear(1000, 1000)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 1000)).square().mean().backward()
    optimizer.step()
    for _ in range(300_000): pass
"""


def measure() -> Iterator[Figure]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ[jobs.FOLDER_VARIABLE] = folder
        yield from paging(Path(folder))
        yield from idle_cost()


def idle_cost() -> Iterator[Figure]:
    for name, step, count in (("tiny MLP step", training(), 60), ("tiny inference", inference(), 400)):
        for form, watching in (("debug", _debugging), ("record", _recording), ("check", _checking)):
            ratio = _idle_ratio(watching, step, count)
            yield Figure(f"{name}, {form} --light, idle listener", ratio, "x --no-attach", at_most=1.03)
    seconds = [_median_seconds(partial(_wrap_and_close, listens), 30) for listens in (False, True)]
    yield Figure("opening and closing the socket", (seconds[1] - seconds[0]) * 1000, "ms", at_most=5)


def _idle_ratio(
    watching: Callable[[bool], AbstractContextManager[object]], step: Callable[[], object], count: int
) -> float:
    """The median ratio of CPU times, over rounds that take turns to go first. It counts the listener's thread too."""

    def seconds(listens: bool) -> float:
        with watching(listens):
            for _ in range(20):
                step()
            start = time.process_time()
            for _ in range(count):
                step()
            return time.process_time() - start

    rounds = [{listens: seconds(listens) for listens in order} for order in [(False, True), (True, False)] * 3]
    return statistics.median(times[True] / times[False] for times in rounds)


def _debugging(listens: bool) -> AbstractContextManager[object]:
    return tfdbg_cli.debug("fault", light=True, attach=listens)


@contextmanager
def _recording(listens: bool) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        recorder = FlightRecorder(folder, Policy(light=True), Detectors().is_faulty, Watcher(None))
        with closing(recorder), _unattended(recorder, listens):
            yield


def _checking(listens: bool) -> AbstractContextManager[None]:
    """Unlike the others, `check` computes the health figures only if it can be attached to."""
    return _unattended(Checker(), listens)


@contextmanager
def _unattended(observer: Observer, listens: bool) -> Iterator[None]:
    flags = Namespace(target=__file__, module=False, feed=[], shape=[], ignore=[], strict=False, no_attach=not listens)
    with attachable(flags, observer, "check") as outer, TorchAdapter().install(Attachment(outer, light=True)):
        yield


def _wrap_and_close(listens: bool) -> None:
    tfdbg_cli.wrap(np.negative, stop="fault", attach=listens)._attachment.controls.close()


def paging(folder: Path) -> Iterator[Figure]:
    """The time from Page Down to the screen's rows, with the job in another process."""
    (folder / "job.py").write_text(_JOB)
    with ExitStack() as undo:
        command = [*TFDBG, "--light", "--stop", "fault", str(folder / "job.py")]
        process = undo.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        undo.callback(process.kill)
        job = None
        while job is None and process.poll() is None:
            time.sleep(0.1)
            with suppress(StopIteration):
                job = next(job for job in jobs.running_jobs() if job.pid == process.pid)
        client = RemoteClient(job, lambda *_: None)
        view = View(client, color=True)
        view.columns, view.rows = 120, 40
        while not client.title().text.partition("step ")[2]:
            time.sleep(0.5)
        time.sleep(3)
        view.show(client.execute("runs", view.screen))
        yield Figure("a page while the job runs", _page_milliseconds(view), "ms", at_most=100)
        client.execute("run", view.screen)
        client.wait_for_stop()
        client.open_stop(view.screen)
        view.show(client.execute("pt model.weight -a", view.screen))
        assert client.page().line_count > 10_000, client.lines(0, 3)
        yield Figure("a page of a million elements, paused", _page_milliseconds(view), "ms", at_most=100)


def _page_milliseconds(view: View) -> float:
    keys = iter(["page down", "page up"] * 10)
    view.draw()
    return _median_seconds(lambda: (view.press(next(keys)), view.draw()), 20) * 1000


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
