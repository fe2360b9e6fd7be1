"""What recording costs a step, how large a light recording gets, and how fast one opens. Needs 11 GB of free disk."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import TFDBG, Figure, process_cost, ratios
from tests.recording.light_job import light_steps
from tests.recording.support import is_fault, recorder_for
from tests.recording.toy_job import write_job
from tfdbg_cli.core.collective import Collective
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.recording.state_files import seal_state
from tfdbg_cli.recording.writer import UNLIMITED, Policy, Writer
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.source import Frame
from tfdbg_cli.trace.statistics import measure as statistics_of


def measure() -> Iterator[Figure]:
    for part in (training_step, long_light_job, many_ranks, ten_gigabytes):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))


class _Either:
    """Records runs or only takes their statistics, so that one model and one adapter serve both."""

    def __init__(self, folder: Path) -> None:
        self.recorder = recorder_for(folder)
        self.recording = False
        self._recorded: set[Run] = set()

    def run_starting(self, run: Run) -> Plan:
        if not self.recording:
            return Plan(Level.STATISTICS)
        self._recorded.add(run)
        return self.recorder.run_starting(run)

    def node_finished(self, run: Run, execution: Execution) -> None:
        if run in self._recorded:
            self.recorder.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if run in self._recorded:
            self._recorded.remove(run)
            self.recorder.run_finished(run)


def training_step(folder: Path) -> Iterator[Figure]:
    import torch
    from transformers import AutoModelForCausalLM

    from tfdbg_cli.runtimes.torch.adapter import create_decorator

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(50_000, (2, 64), generator=torch.Generator().manual_seed(0))
    observer = _Either(folder)

    def step(recording: bool) -> None:
        observer.recording = recording
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    with create_decorator(None).install(Attachment(observer)):
        cost = ratios(lambda: step(False), {"recorded": lambda: step(True)}, rounds=7)["recorded"]
    yield Figure("record a distilgpt2 training step", cost, "x its statistics", at_most=1.1)


def _seconds(*arguments: object, status: int = 0) -> float:
    cost = process_cost([*TFDBG, *map(str, arguments)])
    assert cost.status == status, arguments
    return cost.seconds


def long_light_job(folder: Path) -> Iterator[Figure]:
    """The figures are made up, with no model behind them. They are of 300 weights, as many as a 7B Llama has."""
    recorder = recorder_for(folder, light=True)
    megabytes = 0.0
    for first in range(1, 100_001, 1000):  # the size goes up and down, as batches are replaced by the thinned log
        light_steps(recorder, range(first, first + 1000), weights=300)
        megabytes = max(megabytes, sum(path.stat().st_size for path in folder.iterdir()) / 1e6)
    recorder.close()
    yield Figure("a light recording of 100,000 steps, at its largest", megabytes, "MB", at_most=100)
    yield Figure("open it and show its health", _seconds(folder, "--json", "-x", "health"), "s")


def many_ranks(folder: Path) -> Iterator[Figure]:
    write_job(folder, ranks=256, steps=10, layers=200, culprit=200, bad_step=8)
    yield Figure("open 256 ranks of 10 runs", _seconds(folder, "--json", "-x", "run_info"), "s")
    yield Figure("check 256 ranks of 10 runs", _seconds("check", folder, status=1), "s")
    for rank in range(256):
        waits_in = None if rank == 200 else Collective("all_reduce", tuple(range(256)), "0", 80)
        state = RankState(rank, 256, 10, Frame("train.py", 40), waits_in, stalled=60, time=1)
        (folder / layout.rank_folder(rank) / layout.STATE_FILE).write_bytes(seal_state(state))
    yield Figure("ranks, over 256 ranks that hang", _seconds(folder, "--json", "-x", "ranks"), "s", at_most=2)


def ten_gigabytes(folder: Path) -> Iterator[Figure]:
    value = np.random.default_rng(0).random(1 << 16, np.float32)
    stats = statistics_of(value)
    writer = Writer(str(folder), Policy(budget=UNLIMITED), is_fault, RankInfo())
    for number in range(1, 21):
        run = Run(Runtime("toy", Capability.NONE), number=number, watched=True, finished=True)
        for layer in range(2000):
            tensor = Tensor.of(f"layer{layer}", value)
            tensor.stats = stats
            run.add(Execution(Node(tensor.name, "Layer"), run.tensors[-1:], [tensor]))
        writer.write(run, run.tensors)
    yield Figure(
        "open a 10 GB recording and print a tensor", _seconds(folder, "--json", "-x", "pt layer9[:8]"), "s", at_most=1
    )
