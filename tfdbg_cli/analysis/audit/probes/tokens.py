"""Lines a loss's targets up with the model's input tokens, and changes tokens to see which predictions read them."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.audit.flow.graph import kind_of, made_by, size_of
from tfdbg_cli.analysis.audit.probes.anatomy import Anatomy, Comparison, is_integer, long_axes
from tfdbg_cli.analysis.audit.probes.replay import Replay, Versions, moved, real_value
from tfdbg_cli.analysis.audit.probes.samples import without_statistics
from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import Operation, ignored_label
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Mask, Value, is_inexact, widened

_OFFSETS = (1, 2, 0, -1, 3, 4)  # if the tokens repeat so that several fit, the first is taken
_LARGEST_TRIM = 4  # positions that may be cut from the predictions before the loss
FEWEST_MATCHES, FEWEST_KINDS = 12, 3  # fewer equal tokens, or fewer different ones, could be chance
_LARGEST_SETTING = 4  # elements; an input this small is a shape or a scale
_NO_CLASS = -1


@dataclass(frozen=True)
class Alignment:
    """Says that the target of the prediction `lanes[row, position]` is the token `tokens[row, position + offset]`."""

    comparison: Comparison
    source: Tensor  # the input
    is_sequence_first: bool  # if so, `tokens` is its value transposed
    tokens: Value
    lanes: Value  # a lane is one prediction: a score for each class. They are numbered as they lie in the prediction.
    offset: int
    matches: Mask  # for each of `lanes`, whether its target is that token, and not padding

    def as_input(self, tokens: Value) -> Value:
        return np.ascontiguousarray(tokens.T if self.is_sequence_first else tokens).reshape(self.source.shape)


@dataclass(frozen=True)
class Reading:
    """What the predictions did when a token was changed."""

    alignment: Alignment
    shift: int  # how far each target lies ahead of the position that predicts it
    reads_past: bool  # later predictions moved
    reads_future: bool  # earlier predictions moved
    row: int
    position: int  # of the changed token; in a row where the future was read, if there is one
    answer_change: float  # how far the scores moved whose target is the changed token, if they count in the loss
    slicing: Sequence[Execution]  # the ops that shift the targets, the last one first
    input_is_edited: bool  # the program overwrites some tokens of the input, and not of the targets


def alignments(anatomy: Anatomy, comparison: Comparison) -> list[Alignment]:
    """Each way in which the targets are some input's tokens. It needs only their values, and no replay of the model."""
    if comparison.class_axis is None:
        return []
    inputs = list(_token_inputs(anatomy, comparison))
    classes = _classes(anatomy, comparison) if inputs else None
    found = []
    for source in inputs:
        assert classes is not None
        value = real_value(anatomy.forward, source)
        table = value.reshape(-1, long_axes(value.shape)[-1])
        for is_sequence_first in (False, True):
            tokens = table.T if is_sequence_first else table
            if aligned := _align(tokens, classes):
                found.append(Alignment(comparison, source, is_sequence_first, tokens, *aligned))
    return found


def _token_inputs(anatomy: Anatomy, comparison: Comparison) -> Iterator[Tensor]:
    """The integers that lie nearest to each first layer. Those of a table come before any that were taken from it."""
    upstream = anatomy.forward.upstream([comparison.prediction])
    pending = list(dict.fromkeys(entry for entry in anatomy.entries if entry in upstream))
    seen, flat = set(pending), []
    for tensor in pending:
        axes = len(long_axes(tensor.shape))
        if is_integer(tensor) and axes == 2:
            yield tensor
            if not tensor.iteration:  # in a loop over time, it is only the index of one position's lookup
                continue
        sources = [source for source in anatomy.forward.sources[tensor] if anatomy.is_data(source)]
        large = [source for source in sources if size_of(source) > _LARGEST_SETTING]
        if len(large) > 1 and any(is_inexact(source.dtype) for source in large):
            continue  # These are features. Synthetic ones are often made from the very labels that the loss reads.
        if is_integer(tensor) and axes == 1 and size_of(tensor) > FEWEST_MATCHES:
            is_flattened = any(size_of(source) == size_of(tensor) for source in sources)
            flat += [] if is_flattened else [tensor]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    yield from flat


def _classes(anatomy: Anatomy, comparison: Comparison) -> Value:
    """The class that each lane is trained to give, or _NO_CLASS."""
    shape, axis = comparison.prediction.shape, comparison.class_axis
    assert axis is not None
    target = real_value(anatomy.forward, comparison.target)
    if target.shape == shape:
        rows = widened(np.moveaxis(target, axis, -1)).reshape(-1, shape[axis])
        return np.where(rows.max(1) > rows.min(1), rows.argmax(1), _NO_CLASS)
    classes = target.reshape(size_of(comparison.prediction) // shape[axis], -1)[:, -1].astype(np.int64)
    is_ignored = (classes < 0) | (classes >= shape[axis]) | (classes == ignored_label(comparison.execution.node))
    return np.where(is_ignored, _NO_CLASS, classes)


def _align(tokens: Value, classes: Value) -> tuple[Value, int, Mask] | None:
    rows, length = tokens.shape
    if classes.size % rows or not 0 <= length - classes.size // rows <= _LARGEST_TRIM or length < 4:
        return None
    numbers = np.arange(classes.size)
    for offset in _OFFSETS:
        for lanes in (numbers.reshape(rows, -1), numbers.reshape(-1, rows).T):
            if (matches := _matches(tokens, classes[lanes], offset)) is not None:
                return lanes, offset, matches
    return None


def _matches(tokens: Value, targets: Value, offset: int) -> Mask | None:
    """Where a target is the token `offset` further on. None unless all are, but for padding at a row's ends."""
    places = np.arange(targets.shape[1]) + offset
    is_inside = (places >= 0) & (places < tokens.shape[1])
    is_equal = targets == tokens[:, places.clip(0, tokens.shape[1] - 1)]
    counts = is_inside & (targets != _NO_CLASS)
    strays = np.unique(targets[counts & ~is_equal])
    if len(strays) > 1:
        return None
    if len(strays):
        is_filler = (targets == strays[0]) | ~counts
        at_ends = np.minimum.accumulate(is_filler, 1) | np.minimum.accumulate(is_filler[:, ::-1], 1)[:, ::-1]
        counts &= ~at_ends
    if not is_equal[counts].all():
        return None
    counts[:, 1:] &= targets[:, 1:] != targets[:, :-1]  # a run of one token fits any offset
    is_enough = counts.sum() >= FEWEST_MATCHES and len(np.unique(targets[counts])) >= FEWEST_KINDS
    return counts if is_enough else None


class TokenProbe:
    """Changes tokens of one input. `statistics` are the tensors that pool a batch on purpose, as batch norm does."""

    def __init__(self, anatomy: Anatomy, alignment: Alignment, statistics: Set[Tensor]) -> None:
        self.anatomy, self.alignment, self._statistics = anatomy, alignment, statistics
        self._prediction = alignment.comparison.prediction

    def read(self, rows_are_independent: bool) -> Reading | None:
        """Change one token in each row, or in one row only if the rows may affect each other."""
        alignment = self.alignment
        positions = self._choose_positions()
        if not rows_are_independent:
            positions = dict(list(positions.items())[:1])
        if not positions:
            return None
        replay = Replay(self.anatomy.forward, alignment.source, [self.with_changed(positions)], self.hold)
        before, after = replay.run([self._prediction])[self._prediction]
        if replay.blocked_by:
            raise ValueMissing(f"{replay.blocked_by.node.name} cannot be run again")
        changes, is_clear = self.lane_changes(before, after)
        if np.delete(is_clear, list(positions), axis=0).any():
            return None  # Other rows moved, so these are not the rows of the batch.
        positions = {row: position for row, position in positions.items() if changes[row].any()}
        if not positions:
            return None
        trim = self._trim(changes, positions)
        if trim < 0 and alignment.offset - trim != 1 and len(positions) < 2:
            return None  # One lane may have stayed still by chance.
        answers = {row: position - alignment.offset for row, position in positions.items()}
        leaks = [row for row, position in positions.items() if changes[row, : max(position - trim, 0)].any()]
        reads_past = any(changes[row, max(position - trim + 1, 0) :].any() for row, position in positions.items())
        told = [row for row in leaks if is_clear[row, answers[row]]]
        row = next((row for row in told if self._counts(before, alignment.lanes[row, answers[row]])), None)
        change = 0.0 if row is None else float(changes[row, answers[row]])
        row = next(iter(positions)) if row is None else row
        slicing = _shifts_of_targets(self.anatomy, alignment)
        shift = alignment.offset - trim
        forward = self.anatomy.forward
        own = forward.upstream([alignment.source]) - forward.upstream([alignment.comparison.target])
        is_edited = any(map(_overwrites_tokens, own))
        return Reading(alignment, shift, reads_past, bool(leaks), row, positions[row], change, slicing, is_edited)

    def _choose_positions(self) -> dict[int, int]:
        """For each row a token that is some lane's target, with lanes on both sides. The rows differ in how late."""
        alignment, chosen = self.alignment, {}
        for row, matches in enumerate(alignment.matches):
            places = np.flatnonzero(matches) + alignment.offset
            places = places[(places >= 2) & (places < len(matches) - 1)]
            if len(places) > 1:
                chosen[row] = int(places[(len(places) * 2 // 3 + row) % (len(places) - 1)])
        return chosen

    def with_changed(self, positions: dict[int, int]) -> Value:
        """Each gets one of the batch's rarest tokens, which is unlikely to be padding or to have a special meaning."""
        tokens = self.alignment.tokens.copy()
        rare = [token for token, _ in Counter(tokens.ravel().tolist()).most_common()[::-1][:2]]
        for row, position in positions.items():
            tokens[row, position] = rare[int(tokens[row, position] == rare[0])]
        return self.alignment.as_input(tokens)

    def hold(self, tensor: Tensor, versions: Versions, given: Sequence[Versions]) -> Versions:
        is_pooled = tensor in self._statistics or (size_of(tensor) == 1 and tensor in self.anatomy.activations)
        return without_statistics(versions, given) if is_pooled else versions

    def lane_changes(self, before: Value, after: Value) -> tuple[Value, Mask]:
        """For each of the alignment's lanes, the largest change of a score, and whether it is more than rounding."""
        axis = self.alignment.comparison.class_axis
        assert axis is not None
        old, new = (np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis]) for value in (before, after))
        changes, is_clear = np.zeros(len(old)), np.zeros(len(old), bool)
        for lane in np.flatnonzero((old != new).any(1)):
            differs = old[lane] != new[lane]
            changes[lane] = np.nan_to_num(np.abs(widened(new[lane][differs]) - widened(old[lane][differs]))).max()
            is_clear[lane] = moved(old[lane], new[lane]).any()
        return changes[self.alignment.lanes], is_clear[self.alignment.lanes]

    def _trim(self, changes: Value, positions: dict[int, int]) -> int:
        """The position that the first lane stands for. A token moves its own position's lane most.

        It is negative if the model delays its input, so that a lane reads only the tokens before its own.
        """
        spare = self.alignment.tokens.shape[1] - changes.shape[1]
        lead = max(position - int(np.argmax(changes[row] > 0)) for row, position in positions.items())
        if lead <= 0:
            return lead

        def own_change(trim: int) -> float:
            return float(sum(changes[row, position - trim] for row, position in positions.items() if position >= trim))

        return max(range(spare + 1), key=own_change)

    def _counts(self, scores: Value, lane: int) -> bool:
        """Whether the loss depends on a lane. It does not if a mask leaves that lane out, as for a prompt."""
        axis, forward = self.alignment.comparison.class_axis, self.anatomy.forward
        assert axis is not None
        changed = scores.copy()
        lanes = np.moveaxis(changed, axis, -1)
        place = np.unravel_index(lane, lanes.shape[:-1])
        lanes[place] = np.roll(lanes[place], 1) * 2
        reached = forward.downstream([self.alignment.comparison.execution.outputs[0]])
        losses = [loss for loss in self.anatomy.losses if loss in reached]
        results = Replay(forward, self._prediction, [changed]).run(losses)
        return bool(losses) and all((before != after).any() for before, after in results.values())


def _overwrites_tokens(tensor: Tensor) -> bool:
    if kind_of(tensor) is not OpKind.SELECT or tensor.producer is None:
        return made_by(tensor) is Operation.SCATTER
    # JAX handles a negative index with a select between `index` and `index + size`, which edits no token.
    choices = tensor.producer.inputs[1:]
    sums = [choice.producer for choice in choices if choice.producer and kind_of(choice) is OpKind.ADD]
    return not any(choice in addition.inputs for addition in sums for choice in choices)


def _shifts_of_targets(anatomy: Anatomy, alignment: Alignment) -> list[Execution]:
    """The ops that slice or pad the targets but not the inputs, the last one first."""
    forward, rows = anatomy.forward, len(alignment.tokens)
    own = forward.upstream([alignment.comparison.target]) - forward.upstream([alignment.source])
    found = []
    for tensor in sorted(own, key=forward.order.__getitem__, reverse=True):
        producer = tensor.producer
        if producer and producer.node.kind is OpKind.MOVE and is_integer(tensor) and producer.inputs:
            before, after = long_axes(producer.inputs[0].shape), long_axes(tensor.shape)
            if before != after and len(before) == len(after) <= 2 and (rows == 1 or rows in set(before) & set(after)):
                found.append(producer)
    return found
