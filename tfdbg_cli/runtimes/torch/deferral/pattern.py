"""Learns what a program does outside its models in each run, to tell when its runs have begun to repeat."""

from typing import Any, NamedTuple

from tfdbg_cli.trace.run import Run, RunKind

_MOST_EVENTS = 64  # of a run that is worth learning
READ_OUT, SET_UP = 0, -1  # the subjects of a tensor that is read out, and of anything that builds a model


class Event(NamedTuple):
    """One op or call outside any model. These decide where runs end."""

    subject: int  # the identity of an Op or of a module
    stack: list[Any] | None
    records_graph: bool
    is_model: bool = False


class RunPattern:
    def __init__(self) -> None:
        self.events: list[Event] = []  # of the last run; empty unless a run like it need only be counted
        self.title: tuple[str | None, RunKind, int | None] = None, RunKind.INFERENCE, None  # its label, kind and step
        self._heard: list[Event] = []

    def hear(self, event: Event) -> None:
        """The tracer has taken an event into its open run."""
        if len(self._heard) <= _MOST_EVENTS:
            self._heard.append(event)

    def run_ended(self, run: Run, was_uneventful: bool) -> None:
        can_repeat = was_uneventful and run.kind is not RunKind.TRAINING and len(self._heard) <= _MOST_EVENTS
        has_more_to_say = run.notices or run.health or run.rank is not None
        self.events, self._heard = self._heard if can_repeat and not has_more_to_say else [], []
        self.title = run.label, run.kind, run.step

    @property
    def is_repeated(self) -> bool:
        """Whether the open run has done all that the one before it did."""
        return bool(self.events) and self._heard == self.events
