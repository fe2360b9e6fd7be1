"""The cost of `record --light` on a real model, beside the same steps run plainly."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from benchmarks.harness import Figure
from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.recording.recorder import FlightRecorder
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.recording.writer import Policy
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter

Step = Callable[[], object]


def measure() -> Iterator[Figure]:
    torch.set_num_threads(1)
    yield from distilgpt2(compiled=False)
    yield from distilgpt2(compiled=True)


def distilgpt2(compiled: bool) -> Iterator[Figure]:
    name = "compiled distilgpt2" if compiled else "distilgpt2"
    yield Figure(f"{name} step, light", _ratio(_distilgpt2(compiled), 2, 2, rounds=3), "x plain", at_most=1.05)
    light, plain = (_peak_memory(compiled, is_light) for is_light in (True, False))
    yield Figure(f"{name} peak memory, light", light / plain, "x plain", at_most=1.1)


@contextmanager
def _recording() -> Iterator[None]:
    detectors = Detectors()
    with tempfile.TemporaryDirectory() as folder:
        recorder = FlightRecorder(
            f"{folder}/job",
            Policy(light=True),
            detectors.is_faulty,
            Watcher(None),
            may_be_faulty=detectors.may_be_faulty,
        )
        with TorchAdapter().install(Attachment(recorder, light=True)):
            yield
        recorder.close()


def _ratio(step: Step, count: int, warm_up: int, rounds: int = 7) -> float:
    """The median CPU time of `count` recorded steps, over that of the plain ones before and after them."""

    def seconds(warm_up: int) -> float:
        for number in range(warm_up + count):
            if number == warm_up:
                start = time.process_time()
            step()
        return time.process_time() - start

    found, before = [], seconds(warm_up)
    for _ in range(rounds):
        with _recording():
            light = seconds(warm_up)
        after = seconds(0)
        found.append(2 * light / (before + after))
        before = after
    return statistics.median(found)


def _peak_memory(compiled: bool, is_light: bool) -> int:
    """Of a new process that makes three steps."""
    code = f"from benchmarks.light import _print_peak_memory as run; run({compiled}, {is_light})"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()[-1])


def _print_peak_memory(compiled: bool, is_light: bool) -> None:
    with _recording() if is_light else nullcontext():
        step = _distilgpt2(compiled)
        for _ in range(3):
            step()
    # `getrusage` would count the parent's memory at the time of the fork.
    with open("/proc/self/status") as status:
        print(next(line.split()[1] for line in status if line.startswith("VmHWM")))


def _distilgpt2(compiled: bool) -> Step:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50257, (2, 128), generator=torch.Generator().manual_seed(0))
    optimizer, forward = torch.optim.AdamW(model.parameters(), 1e-5), torch.compile(model) if compiled else model

    def step() -> None:
        optimizer.zero_grad()
        forward(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step
