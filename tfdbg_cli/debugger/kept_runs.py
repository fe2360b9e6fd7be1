"""The recent runs that `runs`, `history` and `diff` can go back to, in bounded memory."""

from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import size_in_bytes

MOST_RUNS = 200
_MOST_TENSORS = 100_000
_OLD_VALUES_BYTES = 128 << 20
_ALWAYS_KEPT_RUNS = 2


def make_room(runs: list[Run]) -> None:
    """Before a new run: drop the oldest runs, and the values of the rest that are over the budget."""
    room, tensors = _OLD_VALUES_BYTES, 0
    for age, run in enumerate(reversed(runs), start=1):
        outside_store = (tensor.held for tensor in (*run.feeds.values(), *run.results) if tensor.held is not None)
        room -= sum(map(size_in_bytes, outside_store)) if run.replay else 0
        tensors += len(run.tensors)
        if age >= _ALWAYS_KEPT_RUNS and (age >= MOST_RUNS or tensors > _MOST_TENSORS or room < 0):
            for dropped in runs[: len(runs) - age + 1]:
                dropped.store.shrink_to(0)  # its cycles would hold the values until the next collection
            del runs[: len(runs) - age + 1]
            return
        run.store.shrink_to(0 if run.replay else max(room, 0))
        room -= run.store.used
