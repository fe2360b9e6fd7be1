"""Tensors with history pile up from step to step."""

from itertools import pairwise

from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at
from tfdbg_cli.trace.facts import Event, GraphsAlive

_FEWEST_GRAPHS = 3


class GraphKept(TrainingRule):
    name = "graph-kept"
    manual = Manual(
        summary="Tensors with history pile up, and keep every step's autograd graph in memory.",
        explanation="A loss that is added to a total, or put in a list, holds the whole graph that made it, so memory "
        "grows with every step. The rule counts the graphs that are still alive after their update, and reports when "
        "three steps in a row have piled up. Losses that are summed for one backward pass are correct, and so is a "
        "window of a fixed length. JAX and TensorFlow keep no history in their tensors.",
        wrong="total += loss",
        right="total += loss.item()",
        before=examples.DATA + examples.MODEL + examples.OPTIMIZER + "total = 0" + examples.LOOP,
        indent=4,
    )

    def __init__(self) -> None:
        super().__init__()
        self._piles: dict[int, int] = {}  # for each step, how many of the steps just before it still had their graphs
        self._last: GraphsAlive | None = None

    def event_happened(self, event: Event) -> None:
        if isinstance(event, GraphsAlive) and event.step not in self._piles:
            alive, pile = set(event.steps), 0
            while event.step - pile - 1 in alive:
                pile += 1
            self._piles[event.step], self._last = pile, event

    def job_finished(self) -> None:
        piles, last = list(self._piles.values()), self._last
        if last is None or max(piles) < _FEWEST_GRAPHS:
            return
        if any(earlier == later == max(piles) for earlier, later in pairwise(piles)):
            return  # the oldest graph goes as the newest comes
        # With no line that keeps them, they may be garbage that is waiting to be collected.
        (self.report if last.kept_at else self.note)(
            "Each step's autograd graph is kept after its update, so memory grows with every step.",
            f"The graphs of {max(piles)} earlier steps were alive at once, one more with each step.",
            "Keep the number and not its history: use .item() or .detach().",
            [*places_at(last.kept_at, "the graph is kept"), *places_at(last.stack, "it was differentiated")],
        )


RULE = GraphKept
