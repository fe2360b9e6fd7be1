"""Keeps count of what was and was not seen of a whole program, for the words with which a command ends."""

from contextlib import AbstractContextManager

from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run

_NO_RUN = Unseen("any run", "Nothing was checked: the program made no run on a runtime that tfdbg knows.", True)
_UNFINISHED = Unseen("the end of the last run", "The program ended in the middle of a run.", cut_short=True)
_NOTHING = Plan(counts_repeats=True)
_MOST_KEPT = 20  # of each kind: the parts that cut the watch short, and the others


class Coverage:
    """An `Observer` that asks for nothing."""

    def __init__(self) -> None:
        self.runs = 0
        self._open_runs: set[int] = set()
        self._of_runs: list[Unseen] = []
        self._outside_runs: list[Unseen] = []

    def collecting(self) -> AbstractContextManager[None]:
        """Enclose the program in this, to hear of the parts that belong to no run."""
        return collecting_unseen(self._outside_runs)

    def run_starting(self, run: Run) -> Plan:
        self.runs += run.repeats or 1
        self._open_runs.add(run.number)
        return _NOTHING

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        self._open_runs.discard(run.number)
        for unseen in run.unseen:
            alike = [kept for kept in self._of_runs if kept.cut_short == unseen.cut_short]
            if unseen not in alike and len(alike) < _MOST_KEPT:
                self._of_runs.append(unseen)

    def unseen(self, ran_to_end: bool = True) -> list[Unseen]:
        """If the program was stopped at a fault, pass False: it is then no gap that a run is missing or unfinished."""
        parts = list(dict.fromkeys([*self._outside_runs, *self._of_runs]))
        if ran_to_end and not self.runs and not any(part.cut_short for part in parts):
            return [_NO_RUN, *parts]
        return [*parts, _UNFINISHED] if ran_to_end and self._open_runs else parts


def names_of(unseen: list[Unseen]) -> str:
    return ", ".join(dict.fromkeys(missed.part for missed in unseen))
