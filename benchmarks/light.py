"""The cost of `record --light` on PyTorch loops, beside the same loops run plainly."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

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
    yield from small_loops()
    yield from distilgpt2(compiled=False)
    yield from distilgpt2(compiled=True)


def small_loops() -> Iterator[Figure]:
    yield Figure("tiny MLP step, light", _ratio(_training(_mlp()), 1000, 250), "x plain", at_most=1.5)
    yield Figure("unrolled RNN step, light", _ratio(_training(_Recurrent()), 20, 12), "x plain", at_most=1.1)
    yield Figure("tiny inference, light", _ratio(_inference(), 5000, 20), "x plain", at_most=2)
    yield Figure("a large buffer's step, light", _ratio(_replay_buffer(), 100, 5), "x plain", at_most=2)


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


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(32, 32), nn.Linear(32, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = self.cell(x)
        for _ in range(199):
            state = self.cell(x, state)
        logits: torch.Tensor = self.head(state[0])
        return logits


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def _training(model: nn.Module, next_batch: Callable[[], torch.Tensor] | None = None) -> Step:
    optimizer, x, y = torch.optim.AdamW(model.parameters(), 1e-3), torch.randn(16, 32), torch.randint(10, (16,))

    def step() -> None:
        loss = nn.functional.cross_entropy(model(next_batch() if next_batch else x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _inference() -> Step:
    model, x, totals = _mlp(), torch.randn(16, 32), [torch.zeros(())]

    def step() -> None:
        with torch.no_grad():
            totals[0] = model(x).sum()

    return step


def _replay_buffer() -> Step:
    buffer, rows = torch.zeros(1_000_000, 32), iter(range(1_000_000))

    def next_batch() -> torch.Tensor:
        buffer[row := next(rows)] = torch.randn(32)
        return buffer[torch.randint(row + 1, (16,))]

    return _training(_mlp(), next_batch)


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
