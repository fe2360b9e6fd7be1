"""Finds running averages, such as a momentum, that start afresh at every step."""

from dataclasses import dataclass, field

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import Flow, behind, is_uniform, size_of, through_views
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run, RunKind

_FEWEST_STEPS = 4
_LOWEST_DECAY = 0.5


@dataclass
class Average:
    """One line's `decay * state + new`, whose state has so far always been one repeated number."""

    place: Place
    decay: float
    start: float
    steps: set[int | None] = field(default_factory=set)  # those in which it gave something else


class Averages:
    """Hears every op. A state that is carried forward soon stops being uniform, and is not looked at again."""

    def __init__(self) -> None:
        self._carried_sites: set[object] = set()
        self._fresh: dict[object, Average] = {}
        # In the open run: each decayed state with its decay and its start, and the sums that differ from the start.
        self._decayed: dict[Tensor, tuple[float, float]] = {}
        self._sums: list[tuple[Execution, Tensor]] = []

    def node_finished(self, execution: Execution) -> None:
        if execution.node.phase is Phase.BACKWARD or len(execution.inputs) != 2 or not execution.outputs:
            return
        if execution.node.kind is OpKind.MULTIPLY and not execution.outputs[0].version:
            self._note_product(execution)
        elif execution.node.kind is OpKind.ADD and self._decayed:
            for term in execution.inputs:
                if term in self._decayed and _varies(execution.outputs[0]):
                    self._sums.append((execution, term))

    def _note_product(self, execution: Execution) -> None:
        factor, state = sorted(execution.inputs, key=size_of)
        if size_of(factor) != 1 or size_of(state) < 2:
            return
        site = call_site(execution)
        if site in self._carried_sites or (decay := factor.value_or_none()) is None:
            return
        if not _LOWEST_DECAY <= decay.item() < 1:
            return
        value = state.value_or_none() if _is_stored(state) else None
        if value is not None and value.min() == value.max():
            self._decayed[execution.outputs[0]] = float(decay.item()), float(value.flat[0])
        else:
            self._carried_sites.add(site)

    def run_finished(self, run: Run) -> None:
        for adder, decayed in self._sums:
            if run.kind is RunKind.TRAINING and decayed.producer and _is_new_state(Flow.of(run), adder, decayed):
                average = Average(Place.of(adder), *self._decayed[decayed])
                self._fresh.setdefault(call_site(decayed.producer), average).steps.add(run.step)
        self._decayed, self._sums = {}, []

    def never_carried(self) -> list[Average]:
        fresh = (average for site, average in self._fresh.items() if site not in self._carried_sites)
        return [average for average in fresh if len(average.steps) >= _FEWEST_STEPS]


def _varies(tensor: Tensor) -> bool:
    value = tensor.value_or_none()
    return value is not None and bool(value.min() != value.max())


def _is_stored(state: Tensor) -> bool:
    """Whether it comes from before the step, or from filling a tensor, and not from a computation."""
    source = behind(state)
    return source.producer is None or is_uniform(source)


def _is_new_state(flow: Flow, adder: Execution, decayed: Tensor) -> bool:
    """Whether the sum takes in something new, and is no part of the forward pass that the loss comes from."""
    new = [term for term in adder.inputs if term is not decayed]
    if len(new) != 1 or new[0].shape != decayed.shape or _is_stored(new[0]):
        return False
    # An optimizer that accumulates gradients, or skips a step, selects the old state on purpose.
    later = (reader for state in flow.onward(adder.outputs, through_views) for reader in flow.readers(state))
    return adder.outputs[0] not in flow.training and all(reader.node.kind is not OpKind.SELECT for reader in later)
