"""The cost of watching PyTorch train, beside plain training and torch's own anomaly detection."""

import gc
import statistics
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch

from benchmarks.harness import Figure, Latest, ratios
from benchmarks.scripts.loops import replay_buffer, training
from tfdbg_cli.app.checker import Checker
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.raw_stack import capture_stack

Step = Callable[[], None]
Setting = Callable[[], AbstractContextManager[object]]

_DETECT_ANOMALY = partial(torch.autograd.set_detect_anomaly, True)


def measure() -> Iterator[Figure]:
    torch.set_num_threads(1)
    yield from tiny_mlp()
    yield from large_buffer()
    yield from distilgpt2()
    yield memory_growth()
    yield stack_capture()


def tiny_mlp() -> Iterator[Figure]:
    step = training()
    contenders = {"check": _as_script(step, Checker(), 200), "anomaly": _under(_DETECT_ANOMALY, _repeated(step, 200))}
    found = ratios(_repeated(step, 200), contenders, rounds=15)
    yield Figure("tiny MLP step under check", found["check"], "x plain", at_most=4)
    yield Figure("tiny MLP step under detect_anomaly", found["anomaly"], "x plain")


def large_buffer() -> Iterator[Figure]:
    """A script's first step reads all of the buffer once, so only later steps are timed."""
    for name, observer in {"check": Checker(), "values": Latest(Plan(Level.VALUES))}.items():
        seconds = []
        for rows in (1_000_000, 100):
            step = replay_buffer(rows)
            with TorchAdapter().install(Attachment(observer)):
                seconds.append(min(timeit.repeat(step, timer=time.process_time, number=20, repeat=5)))
        yield Figure(f"a buffer of a million rows with {name}", seconds[0] / seconds[1], "x 100 rows", at_most=1.2)


def distilgpt2(rounds: int = 5) -> Iterator[Figure]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50257, (2, 128), generator=torch.Generator().manual_seed(0))
    step = _training_step(torch.optim.AdamW(model.parameters(), 1e-5), lambda: model(tokens, labels=tokens).loss)
    observers = {
        "check": Checker(),
        "statistics": Latest(Plan(Level.STATISTICS)),
        "values": Latest(Plan(Level.VALUES, budget=1 << 30)),
    }
    settings = {name: partial(TorchAdapter().install, Attachment(observer)) for name, observer in observers.items()}
    found = _steady_ratios(step, {**settings, "anomaly": _DETECT_ANOMALY}, rounds)
    yield Figure("distilgpt2 step under check", found["check"], "x plain", at_most=1.15)
    yield Figure("distilgpt2 step under detect_anomaly", found["anomaly"], "x plain")
    yield Figure("distilgpt2 step with statistics", found["statistics"], "x plain", at_most=2)
    yield Figure("distilgpt2 step with 1 GiB of values", found["values"] - found["statistics"], "x more", at_most=0.5)


def memory_growth() -> Figure:
    step, blocks = training(), []
    with TorchAdapter().install(Attachment(Checker())):
        for count in (1000, 9000):
            _repeated(step, count)()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    return Figure("Python objects after 10,000 steps under check", blocks[1] / blocks[0], "x step 1,000", at_most=1.01)


def stack_capture() -> Figure:
    from tensorflow.python.util import tf_stack

    found = {}

    def at_depth(depth: int) -> None:
        if len(capture_stack()) // 2 < depth:
            return at_depth(depth)
        timed = {"ours": capture_stack, "theirs": tf_stack.extract_stack}
        found.update({name: min(timeit.repeat(each, number=2000, repeat=20)) for name, each in timed.items()})
        return None

    # A new thread starts with a short stack, and timeit adds five frames.
    thread = threading.Thread(target=at_depth, args=(11,))
    thread.start()
    thread.join()
    return Figure("capturing a stack of 16 frames", found["ours"] / found["theirs"], "x tf_stack", at_most=1)


def _training_step(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def _repeated(step: Step, count: int) -> Step:
    def steps() -> None:
        for _ in range(count):
            step()

    return steps


def _as_script(step: Step, observer: Checker, count: int) -> Step:
    def script() -> None:
        with TorchAdapter().install(Attachment(observer)):
            _repeated(step, count)()

    return script


def _steady_ratios(step: Step, settings: Mapping[str, Setting], rounds: int) -> dict[str, float]:
    """Each setting's second step over the plain steps on either side. A script's first also reads all its state."""

    def seconds() -> float:
        start = time.process_time()
        step()
        return time.process_time() - start

    found: dict[str, list[float]] = {name: [] for name in settings}
    step()
    before = seconds()
    for _ in range(rounds):
        for name, setting in settings.items():
            with setting():
                step()
                watched = seconds()
            after = seconds()
            found[name].append(2 * watched / (before + after))
            before = after
    return {name: statistics.median(each) for name, each in found.items()}


def _under(setting: Setting, step: Step) -> Step:
    def run() -> None:
        with setting():
            step()

    return run
