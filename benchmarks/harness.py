"""Measures tfdbg beside its peer. Each other module here has `measure()`, which yields Figures."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

TFDBG = (sys.executable, "-m", "tfdbg_cli")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str  # "x plain", "x faster than Polygraphy", "ms"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not too_high and (self.at_least is None or self.value >= self.at_least)


def ratios(
    plain: Callable[[], object], others: Mapping[str, Callable[[], object]], rounds: int = 9, calls: int = 1
) -> dict[str, float]:
    """Process CPU time over plain's: the median of paired rounds, in shuffled order, after a warm-up."""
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
    """Wall time of a whole process, the fastest of a few."""
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        quiet = subprocess.DEVNULL
        status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, check=False).returncode
        costs.append(ProcessCost(time.perf_counter() - start, status))
    return min(costs, key=lambda cost: cost.seconds)
