"""`index-out-of-range`: an index is past the end, and the runtime clamps it, fills it in or drops it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import (
    Flow,
    behind,
    is_uniform,
    is_view,
    kind_of,
    made_by,
    through_all,
    through_selections,
)
from tfdbg_cli.analysis.audit.flow.influence import influence_of
from tfdbg_cli.analysis.audit.rule import Manual, Rule
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.ops.calls import call_facts
from tfdbg_cli.trace.ops.details import Operation, UncheckedIndex, operation_of, unchecked_indexes
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

_MOST_TRIALS = 3  # for each call in the program
_INDEXING = {Operation.GATHER, Operation.SCATTER, Operation.WINDOW, Operation.WRITE_WINDOW, Operation.ONE_HOT}


@dataclass(frozen=True)
class Overrun:
    execution: Execution
    index: UncheckedIndex
    outside: Value  # the indexes that are out of range
    count: int  # of all the indexes
    moved: Value  # the input, with those moved to another place that is in range


class IndexOutOfRange(Rule):
    name = "index-out-of-range"
    manual = Manual(
        summary="An index is out of range, and the runtime clamps it, fills it in or drops it without an error.",
        explanation="JAX reads the last row for an index that is too large, and drops a write to one. A one-hot "
        "encoding, in TensorFlow too, gives a row of zeros. The rule checks the indexes against their bounds. It then "
        "moves those that are out of range and computes the later ops again, to prove that they reach a result. An "
        "explicit `mode`, and a sentinel that is masked later, are correct.",
        before="""
            import jax
            import jax.numpy as jnp
            ids = jnp.array([1, 2, 3, 4])
        """,
        wrong="table = jnp.arange(4.0)  # the ids run from 1 to 4\ntotal = jax.jit(lambda t: t[ids].sum())(table)",
        right="table = jnp.arange(5.0)\ntotal = jax.jit(lambda t: t[ids].sum())(table)",
    )

    def __init__(self) -> None:
        super().__init__()
        self._overruns: dict[object, Overrun] = {}  # the first of each call in the open run
        self._trials: Counter[object] = Counter()

    def node_finished(self, run: Run, execution: Execution) -> None:
        operation = operation_of(execution.node)
        if operation in _INDEXING:
            indexes = unchecked_indexes(execution)
        elif operation is Operation.EQUAL:
            indexes = _spelled_one_hot(execution)
        else:
            return
        for index in indexes:
            if overrun := _overrun_of(execution, index):
                self._overruns.setdefault(call_site(execution), overrun)

    def run_finished(self, run: Run) -> None:
        overruns, self._overruns = self._overruns, {}
        for site, overrun in overruns.items():
            if overrun.execution.node.phase is Phase.BACKWARD or self._trials[site] >= _MOST_TRIALS:
                continue
            self._trials[site] += 1
            given = _given_index(overrun.execution, overrun.execution.inputs[overrun.index.slot])
            call = call_facts(overrun.execution.node)
            is_meant = overrun.index.may_be_chosen and call is not None and call.chooses_mode
            if given and not is_meant and not _is_made_as_sentinel(given):
                self._judge(run, overrun, given, may_be_meant=overrun.index.may_be_chosen and call is None)

    def _judge(self, run: Run, overrun: Overrun, given: Tensor, may_be_meant: bool) -> None:
        execution, index, outside = overrun.execution, overrun.index, overrun.outside
        influence = influence_of(run, execution, index.slot, overrun.moved)
        flow = Flow.of(run)
        if (influence.is_known and not influence.reaches_results) or _is_singled_out(flow, execution, given, outside):
            return
        is_proved = influence.reaches_results or not _may_be_masked(flow, execution)
        if operation_of(execution.node) in (Operation.ONE_HOT, Operation.EQUAL):
            # A row of zeros is itself a mask: for a label such as 255, or for a token that an expert has no room for.
            is_proved &= outside.min() <= index.size + 1 and not flow.is_prediction(given)
        worst = int(outside.max()) if outside.max() > 0 else int(outside.min())
        if worst < 0 and kind_of(behind(execution.inputs[index.slot])) is OpKind.SELECT:
            worst -= index.size  # the call had added it, to count from the end
        (self.report if is_proved and not may_be_meant else self.note)(
            f"An index is out of range, and the runtime silently {index.outcome}.",
            f"The index {worst} is used on an axis of size {index.size}, where the largest that fits is "
            f"{index.largest}. {outside.size} of {overrun.count} indexes are out of range"
            + (", and nothing masks them later." if is_proved else ". They may be masked later."),
            "Make the indexed axis large enough, or correct the indexes, which count from 0. If it is meant, mask "
            "those elements or pass an explicit mode.",
            [Place.of(execution, "the index is used")],
        )


def _spelled_one_hot(execution: Execution) -> list[UncheckedIndex]:
    """One call that makes a range, and compares each index with all of it."""
    if len(execution.inputs) != 2 or made_by(behind(execution.inputs[1])) is not Operation.RANGE:
        return []
    indexes, classes = execution.inputs
    counter = behind(classes).producer
    if counter is None or counter.inputs or counter.node.stack != execution.node.stack:
        return []
    if made_by(behind(indexes)) is Operation.RANGE or indexes.shape[-1:] != (1,) or classes.shape[-1] == 1:
        return []
    return [UncheckedIndex(0, None, classes.shape[-1], classes.shape[-1] - 1, "gives a row of zeros")]


def _overrun_of(execution: Execution, index: UncheckedIndex) -> Overrun | None:
    value = execution.inputs[index.slot].value_or_none()
    if value is None or value.dtype.kind not in "iu" or index.largest < 0:
        return None
    moved = value.copy()
    along = moved if index.column is None else moved[..., index.column]
    is_outside = along > index.largest
    if operation_of(execution.node) is Operation.GATHER:  # elsewhere, a negative index is the usual way to say "none"
        is_outside |= along < 0
    if not is_outside.any():
        return None
    outside = along[is_outside]
    along[...] = np.where(is_outside, np.where(along < 0, index.largest, 0), along)
    return Overrun(execution, index, outside, along.size, moved)


def _given_index(execution: Execution, index: Tensor) -> Tensor | None:
    """The index as the program passed it. None if a library function worked it out, and so knows its bounds."""
    site = call_site(execution)
    while (maker := index.producer) and not index.aliases and call_site(maker) == site:
        if maker.node.kind is OpKind.SELECT:  # a negative index counts from the end
            index = min(maker.inputs[1:], key=lambda branch: branch.producer.position if branch.producer else -1)
        elif maker.inputs and (is_view(maker) or (maker.node.kind is OpKind.MOVE and made_by(index) not in _INDEXING)):
            index = maker.inputs[0]
        elif maker.node.kind is OpKind.CONSTANT:
            break
        else:
            return index if operation_of(execution.node) is Operation.ONE_HOT else None
    return index


def _is_made_as_sentinel(index: Tensor) -> bool:
    """`where(valid, index, size)` sends the rest out of range on purpose."""
    source = behind(index)
    return kind_of(source) is OpKind.SELECT and any(map(is_uniform, source.sources()[1:]))


def _may_be_masked(flow: Flow, execution: Execution) -> bool:
    """For later ops that cannot be computed again: whether any could leave some elements out."""
    made = set(flow.onward(execution.outputs, through_all))
    for reader, _ in flow.uses(execution.outputs, through_all):
        others = [other for other in reader.inputs if other not in made and not is_uniform(other)]
        picks = reader.node.kind in (OpKind.SELECT, OpKind.ATTENTION) or operation_of(reader.node) in _INDEXING
        weighs = reader.node.kind is OpKind.MULTIPLY and not all(map(flow.is_prediction, others))
        if others and (picks or weighs):
            return True
    return False


def _is_singled_out(flow: Flow, execution: Execution, index: Tensor, outside: Value) -> bool:
    """Whether the program itself tests for the indexes that are out of range, as it does to make a mask."""
    source = behind(index)
    for reader, tensor in flow.uses([source], through_selections):
        if operation_of(reader.node) in (Operation.EQUAL, Operation.COMPARE) and call_site(reader) != call_site(
            execution
        ):
            indexes, answers = tensor.value_or_none(), reader.outputs[0].value_or_none()
            if indexes is not None and answers is not None and indexes.shape == answers.shape:
                is_outside = np.isin(indexes, outside) | (indexes < 0)
                if set(answers[is_outside].tolist()).isdisjoint(answers[~is_outside].tolist()):
                    return True
    return False


RULE = IndexOutOfRange
