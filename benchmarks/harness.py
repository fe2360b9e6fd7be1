"""What the benchmarks share, to measure tfdbg beside a peer. Each has a `measure()`, which yields `Figure`s."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run

TFDBG = (sys.executable, "-m", "tfdbg_cli")


@dataclass(frozen=True)
class Figure:
    """One measurement, with the bounds that it should keep."""

    name: str
    value: float
    unit: str  # "x plain", "x faster than Polygraphy", "ms"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not too_high and (self.at_least is None or self.value >= self.at_least)

    def row(self) -> str:
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = " ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)
        return f"| {self.name} | {self.value:.3g} {self.unit} | {target} | {'' if self.met else 'missed'} |"


class Latest:
    """An observer that gives every run one plan. Like the debugger, it frees a run's values when the next starts."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.run: Run | None = None

    def run_starting(self, run: Run) -> Plan:
        if self.run:
            self.run.store.shrink_to(0)
        self.run = run
        return self.plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        pass


def ratios(
    plain: Callable[[], object], others: Mapping[str, Callable[[], object]], rounds: int = 9, calls: int = 1
) -> dict[str, float]:
    """The CPU time of each of `others`, divided by that of `plain`.

    After a warm-up, every round times all of them in a shuffled order. The result is the median of the rounds' ratios.
    """
    contenders = [("", plain), *others.items()]
    times: dict[str, list[float]] = {name: [] for name, _ in contenders}
    order = random.Random(0)
    for _, contender in contenders:
        contender()
    for _ in range(rounds):
        order.shuffle(contenders)
        for name, contender in contenders:
            start = time.process_time()
            for _ in range(calls):
                contender()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(a / b for a, b in zip(times[name], times[""], strict=True)) for name in others}


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    status: int


def process_cost(command: Sequence[str], repeats: int = 3) -> ProcessCost:
    """The wall time and exit status of a whole process, from the fastest of several tries."""
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        quiet = subprocess.DEVNULL
        status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, check=False).returncode
        costs.append(ProcessCost(time.perf_counter() - start, status))
    return min(costs, key=lambda cost: cost.seconds)
