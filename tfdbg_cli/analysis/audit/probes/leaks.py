"""Finds the op through which a prediction reads a later token."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.audit.flow.graph import kind_of
from tfdbg_cli.analysis.audit.probes.anatomy import long_axes
from tfdbg_cli.analysis.audit.probes.replay import Replay, Versions, Visit, moved
from tfdbg_cli.analysis.audit.probes.tokens import Reading, TokenProbe
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind

_RELATING_KINDS = (OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE, OpKind.CONVOLUTION, OpKind.ATTENTION)


@dataclass(frozen=True)
class Leak:
    reading: Reading
    first: Execution | None  # the first op at which an earlier position moves
    masking: Execution | None  # the op just before it that applies a mask, which lets the future through
    is_encoded: bool  # the future arrives only in one code for the whole sequence, as in an autoencoder


class LeakSearch:
    """Replays with the reading's one token changed, and beside that with one on each side of it changed."""

    def __init__(self, probe: TokenProbe, reading: Reading) -> None:
        self._probe, self._reading, self._alignment = probe, reading, reading.alignment
        self._forward = probe.anatomy.forward
        self._lengths = {self._alignment.tokens.shape[1], self._alignment.lanes.shape[1]}
        self._reached: set[Tensor] = set()
        self._first: Tensor | None = None  # the first in which an earlier position moved
        self._summaries: list[Tensor] = []  # they have no time axis, and depend on tokens on both sides
        self._is_decoding = False

    def find(self) -> Leak:
        self._replay([self._reading.position], self._look_for_first)
        first = self._relating(self._first) if self._first else None
        if first is None:
            return Leak(self._reading, None, None, self._is_encoded())
        return Leak(self._reading, first.producer, self._mask_before(first), self._is_encoded())

    def _replay(self, positions: Sequence[int], visit: Visit) -> Versions:
        prediction = self._alignment.comparison.prediction
        changes = [self._probe.with_changed({self._reading.row: position}) for position in positions]
        return Replay(self._forward, self._alignment.source, changes, visit).run([prediction])[prediction]

    def _look_for_first(self, tensor: Tensor, versions: Versions, given: Sequence[Versions]) -> Versions:
        if self._first:
            return [versions[0]] * 2
        versions = self._probe.hold(tensor, versions, given)
        mask = moved(*versions)
        if mask.any():
            self._reached.add(tensor)
        earlier = tuple(slice(self._reading.position if size in self._lengths else None) for size in tensor.shape)
        if self._has_time_axis(tensor) and mask[earlier].any():
            self._first = tensor
        return versions

    def _relating(self, tensor: Tensor) -> Tensor:
        """Go back to where time was last an axis: a mean over time leaks, and not the sum that then uses the mean."""
        while kind_of(tensor) not in _RELATING_KINDS:
            sources = [source for source in self._forward.sources[tensor] if source in self._reached]
            timeless = [source for source in sources if not self._has_time_axis(source)]
            if not (timeless or (sources and not tensor.producer)):
                break
            tensor = (timeless or sources)[-1]
        return tensor

    def _is_merged(self, tensor: Tensor) -> bool:
        rows = len(self._alignment.tokens)
        return rows > 1 and any(rows * length in tensor.shape for length in self._lengths)

    def _has_time_axis(self, tensor: Tensor) -> bool:
        """A tensor with fewer axes, or one that merges time with the batch, has an axis of that length by chance."""
        has_axes = len(long_axes(tensor.shape)) > len(long_axes(self._alignment.tokens.shape))
        is_activation = tensor in self._probe.anatomy.activations
        return is_activation and has_axes and not (self._lengths.isdisjoint(tensor.shape) or self._is_merged(tensor))

    def _mask_before(self, tensor: Tensor) -> Execution | None:
        """The op that applied a table of positions against positions to the scores, if there is one."""
        scores: Tensor | None = tensor
        while scores and kind_of(scores) is not OpKind.MATMUL:
            sources = self._forward.sources[scores]
            tables = [source for source in sources if sum(size in self._lengths for size in source.shape) > 1]
            if any(table not in self._reached for table in tables):
                return scores.producer
            scores = next(iter(tables), None)
        return None

    def _is_encoded(self) -> bool:
        """Whether the model is causal once a summary of the row is held still, and an encoder made that summary."""
        reading, alignment, anatomy = self._reading, self._alignment, self._probe.anatomy
        position = reading.position
        before, after, *_ = self._replay([position, position - 2, position + 1], self._hold_summaries)
        has_moved = self._probe.lane_changes(before, after)[1][reading.row]
        answer = position - alignment.offset
        if not self._summaries or has_moved[answer] or not has_moved[answer:].any():
            return False
        oldest, order = self._summaries[0], self._forward.order
        has_layer = any(not anatomy.weights.isdisjoint(self._forward.sources[tensor]) for tensor in self._summaries)
        follows_encoder = self._first is not None and order[self._first] < order[oldest]
        return has_layer or follows_encoder or kind_of(oldest) is not OpKind.REDUCE

    def _hold_summaries(self, tensor: Tensor, versions: Versions, given: Sequence[Versions]) -> Versions:
        """Keep the token out of each summary, until a decoder starts again from what was there before them."""
        versions = before, _, by_earlier, by_later = self._probe.hold(tensor, versions, given)
        if self._is_decoding or tensor is self._alignment.source:
            return versions
        if self._has_time_axis(tensor) or self._is_merged(tensor):
            order, pairs = self._forward.order, zip(self._forward.sources[tensor], given, strict=True)
            places = [order[source] for source, values in pairs if moved(values[0], values[1]).any()]
            self._is_decoding = bool(self._summaries and places) and max(places) < order[self._summaries[0]]
        elif ((before != by_earlier) & (before != by_later)).any():
            self._summaries.append(tensor)
            return [before, before, by_earlier, by_later]
        return versions
