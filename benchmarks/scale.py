"""How time and memory grow when there are ten times as many nodes, elements, iterations or runs."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Figure
from tests.onnx_models import Model, build, countdown, node
from tests.support import debug

Work = Callable[[], object]

BROWSE = ["run", "list_tensors", "why", "reverse_step", "continue"]
LINEAR_GROWTH = 15  # ten times the work, with room for cache misses and garbage collection


def chain(nodes: int, elements: int = 16) -> Model:
    """A chain of nodes. The first makes a NaN, and all the others pass it on."""
    steps = [node("Neg", f"n{count}", [f"n{count - 1}_out"]) for count in range(1, nodes)]
    feed = np.ones(elements, np.float32)
    feed[-1] = -1
    return build([node("Sqrt", "n0", ["x"]), *steps], {"x": feed})


def browsing(model: Model, budget: int | None = None) -> Work:
    session = model.session
    return lambda: debug(session, BROWSE, model.run, budget=budget)


def serving(commands: list[str], stop: str, runs: int, elements: int = 1) -> Work:
    model = build([node("Sqrt", "root", ["x"])], {"x": np.ones(elements, np.float32)})
    session = model.session
    return lambda: debug(session, commands, lambda wrapped: all(model.run(wrapped) for _ in range(runs)), stop=stop)


def seconds(work: Work) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def memory(work: Work) -> int:
    gc.collect()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(
    name: str, work_of: Callable[[int], Work], usual: int, cost: Callable[[Work], float], at_most: float = LINEAR_GROWTH
) -> Figure:
    small, large = work_of(usual), work_of(10 * usual)
    small()
    return Figure(f"{10 * usual:,} {name}: {cost.__name__}", cost(large) / cost(small), f"x {usual:,}", at_most)


def measure() -> Iterator[Figure]:
    for cost in seconds, memory:
        yield growth("nodes", lambda count: browsing(chain(count)), 200, cost)
        yield growth("loop iterations", lambda count: browsing(countdown(count)), 50, cost)
        # With no budget for values, both sizes recompute what they read, so they do the same kind of work.
        yield growth("elements a tensor", lambda count: browsing(chain(8, count), budget=0), 500_000, cost)
    unwatched, watched = partial(serving, [], "fault"), partial(serving, ["run -f has_inf_or_nan"], "start")
    yield growth('runs under stop="fault"', unwatched, 10_000, seconds)
    yield growth('runs under stop="fault"', unwatched, 1_000, memory, at_most=1.5)
    yield growth("watched runs", watched, 300, seconds)
    yield growth("watched runs of 4 MB", partial(watched, elements=1 << 20), 100, memory, at_most=1.5)
