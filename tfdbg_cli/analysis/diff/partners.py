"""Finds the partner of one subject tensor, by the data flow, its name, its weights, its values or its line."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tfdbg_cli.analysis.diff.flow import Originals, copied_from, is_weight_or_literal
from tfdbg_cli.analysis.diff.fused_layers import FusedLayers
from tfdbg_cli.analysis.diff.layout import Layout, is_numeric, size_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.similarity import EXACT, SimilarityIndex, best_layout
from tfdbg_cli.analysis.diff.tolerance import is_quantised
from tfdbg_cli.analysis.diff.weights import WeightIndex, biased_layer
from tfdbg_cli.trace.model import Execution, Mark, Phase, Tensor
from tfdbg_cli.trace.ops.details import canonical_op, fused_activation_of
from tfdbg_cli.trace.ops.kinds import ELEMENTWISE_KINDS, LINEAR_KINDS, OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

_FAR_BETTER = 4
_MOST_CANDIDATES = 64
_MOST_EXTRA_OPS = 3
_SHARE_OF_SOUND_NAMES = 0.8


def is_comparable(tensor: Tensor) -> bool:
    return not is_weight_or_literal(tensor) and Mark.UNINITIALISED not in tensor.marks


class PartnerSearch:
    """Holds the pairs that have been made so far, since they are the best evidence for the next one."""

    def __init__(self, subject: Run, reference: Run) -> None:
        self.subject, self.reference = subject, reference
        self.pairs: dict[Tensor, Pair] = {}
        self.originals = Originals()
        self.taken: set[Tensor] = set()  # reference tensors that have a partner; the others are called free
        ours = [tensor for tensor in (*subject.feeds.values(), *subject.tensors) if is_comparable(tensor)]
        self.sought = ours  # in running order
        theirs = [tensor for tensor in (*reference.feeds.values(), *reference.tensors) if is_comparable(tensor)]
        sides = ours, [*theirs, *reference.graph.weights.values()]
        self.similarity = SimilarityIndex(*(list(filter(self._is_worth_seeking, side)) for side in sides))
        self._named = {tensor.key: tensor for tensor in theirs}
        self.names_match = self._judge_names(ours)
        self.same_runtime = subject.runtime.name == reference.runtime.name
        self._readers: dict[Tensor, dict[Execution, None]] = defaultdict(dict)
        self._subject_readers: dict[Tensor, dict[Execution, None]] = defaultdict(dict)
        for execution in subject.executions:
            for tensor in execution.inputs:
                self._subject_readers[self.originals[tensor]][execution] = None
        for execution in reference.executions:
            for tensor in execution.inputs:
                self._readers[self.originals[tensor]][execution] = None
        self._extra_ops: set[Tensor] = set()  # made by elementwise ops that the reference seems to lack
        self._weight_index = WeightIndex(reference)
        self._lines: dict[tuple[str, int, str], list[Execution]] | None = None

    def _is_worth_seeking(self, tensor: Tensor) -> bool:
        """Whether to look a tensor up by value. Copies are left out, and so are a normalisation's extra outputs."""
        return self.originals[tensor] is tensor and not (tensor.slot and _op_kind(tensor) is OpKind.NORMALIZE)

    def add(self, pair: Pair) -> None:
        self.pairs[pair.subject] = pair
        self.taken.add(pair.reference)

    def _judge_names(self, ours: Sequence[Tensor]) -> bool:
        """Whether equal names mean the same tensor. Eager ops are just numbered, and tools reuse names."""
        twins = [(tensor, self._named[tensor.key]) for tensor in ours if tensor.key in self._named and tensor.producer]
        sound = sum(_op(a) == _op(b) and len(a.shape) == len(b.shape) for a, b in twins)
        has_graphs = bool(self.subject.graph.nodes and self.reference.graph.nodes)
        if has_graphs and sound < _SHARE_OF_SOUND_NAMES * len(twins):  # two runtimes may name the same ops differently
            sound = sum(size_of(a) == size_of(b) and self.similarity.distance(a, b) < 1 for a, b in twins)
        return has_graphs and sound >= _SHARE_OF_SOUND_NAMES * len(twins)

    def partner_of(self, tensor: Tensor) -> Pair | None:
        """Try each kind of evidence in turn, the most reliable first."""
        if fused := self._of_fused_layer(tensor):
            return fused
        pair = self._partner_of_op(tensor)
        if pair and tensor.producer and fused_activation_of(tensor.producer.node) and not self.same_runtime:
            return (
                self._with_fused_ops(tensor, pair.reference) if _op_kind(pair.reference) is _op_kind(tensor) else pair
            )
        return pair

    @cached_property
    def _fused_layers(self) -> FusedLayers:
        return FusedLayers(self.reference)

    def _of_fused_layer(self, tensor: Tensor) -> Pair | None:
        layer = tensor.producer
        if layer is None or self.same_runtime or fused_activation_of(layer.node) is None or len(layer.inputs) < 2:
            return None
        source = self.pairs.get(layer.inputs[0])
        twin = self._fused_layers.twin_of(layer, source.reference if source else None)
        return replace(self._with_fused_ops(tensor, twin.outputs[0]), paired_by=PairedBy.WEIGHTS) if twin else None

    def _with_fused_ops(self, tensor: Tensor, first: Tensor) -> Pair:
        def distance(other: Tensor) -> float:
            pair = self._pair(tensor, other, PairedBy.STRUCTURE)
            return pair.metrics.relative if pair.metrics else 0.0

        assert tensor.producer
        return self._pair(tensor, self._fused_layers.last_fused(tensor.producer, first, distance), PairedBy.STRUCTURE)

    def _partner_of_op(self, tensor: Tensor) -> Pair | None:
        neighbours = list(self._neighbours(tensor))
        if twin := self._best(tensor, [other for other in neighbours if _op(other) == _op(tensor)]):
            return self._pair(tensor, twin, PairedBy.STRUCTURE)
        named = self._named.get(tensor.key) if self.names_match else None
        if named and size_of(named) == size_of(tensor) and _same_dtype_class(tensor, named):
            return self._unless_outdone(self._pair(tensor, named, PairedBy.NAME))
        others = [
            other for other in neighbours if size_of(other) == size_of(tensor) and self._may_stand_in(tensor, other)
        ]
        replaced = self._best(tensor, others) if len(others) == 1 else None
        if replaced and self.same_runtime and len(self.subject.executions) == len(self.reference.executions):
            return self._pair(tensor, replaced, PairedBy.STRUCTURE)
        if replaced and not self._has_equal(tensor):
            ours, theirs = self._chain(tensor, self._subject_readers), self._chain(replaced, self._readers)
            if extra := _count_extra_ops(ours, theirs):
                return self._pair(tensor, theirs[extra], PairedBy.STRUCTURE)
            if _count_extra_ops(theirs, ours):
                self._extra_ops.add(tensor)
                return None
        if source := self.pairs.get(_passed_on_from(tensor) or tensor):
            layout = replace(source.layout, scale=None) if is_inexact(tensor.dtype) else source.layout
            pair = Pair(tensor, source.reference, PairedBy.STRUCTURE, layout)
            return pair if copied_from(tensor) else self._through_activation(pair)
        if copied_from(tensor) and not is_weight_or_literal(self.originals[tensor]):
            return None
        if found := self._by_weights(tensor) or self._by_values(tensor) or self._by_line(tensor):
            return found
        if _is_quantised_output(tensor):
            coded = self.similarity.dequantised(tensor, self.taken)
            return Pair(tensor, coded[0], PairedBy.VALUES, coded[1]) if coded else None
        is_like = replaced and _op_kind(replaced) is _op_kind(tensor) is not OpKind.TRANSPOSE
        if not is_like and (transposed := self.similarity.transposed(tensor, self.taken)):
            return Pair(tensor, transposed[0], PairedBy.VALUES, transposed[1])
        return self._pair(tensor, replaced, PairedBy.STRUCTURE) if replaced else None

    def _pair(self, tensor: Tensor, other: Tensor, paired_by: PairedBy) -> Pair:
        inputs = [self.pairs[source] for source in tensor.sources() if source in self.pairs]
        transposed = tensor.shape != other.shape or any(pair.layout.axes for pair in inputs)
        layout = best_layout(tensor, other, transposed)[1] if size_of(tensor) == size_of(other) else Layout()
        return Pair(tensor, other, PairedBy.NAME if self.names_match and tensor.key == other.key else paired_by, layout)

    def _neighbours(self, tensor: Tensor) -> Iterator[Tensor]:
        """The free reference tensors that are computed from the partners of this tensor's inputs."""
        if tensor.producer is None:
            return
        sources = list(tensor.producer.inputs)
        for source in sources:
            if source in self._extra_ops:
                sources += source.sources()
        inputs = [self.originals[self.pairs[source].reference] for source in sources if source in self.pairs]
        readers = [self._readers[original] for original in inputs if original in self._readers]
        if len(readers) < len(inputs) or not inputs:
            return
        count = 0
        for execution in min(readers, key=len):
            if tensor.slot < len(execution.outputs) and all(execution in group for group in readers):
                other = execution.outputs[tensor.slot]
                if other not in self.taken and not is_weight_or_literal(other):
                    yield other
                    if (count := count + 1) == _MOST_CANDIDATES:
                        return

    def _best(self, tensor: Tensor, candidates: Sequence[Tensor]) -> Tensor | None:
        """The likeliest candidate that no other subject tensor resembles much more closely."""

        def rank(other: Tensor) -> tuple[bool, bool, bool, float, bool]:
            distance = max(self.similarity.distance(tensor, other), EXACT) if candidates[1:] else 0
            named = tensor.key == other.key
            differs = _op_kind(tensor) is OpKind.RESHAPE and tensor.shape != other.shape
            same_line = len(candidates) < 2 or _line(tensor.producer) == _line(other.producer)
            return not (named and self.names_match), differs, not (same_line or distance <= EXACT), distance, not named

        for other in sorted(candidates, key=rank):
            if self.names_match and other.key == tensor.key:
                return other
            if not self.similarity.is_claimed(other, self.similarity.distance(tensor, other), _FAR_BETTER):
                return other
            # The only candidate is the same op, and no free tensor resembles this one, so the data flow decides.
            if len(candidates) == 1 and self.same_runtime and _op(other) == _op(tensor) and not self._is_nearer(tensor):
                return other
        return None

    def _has_equal(self, tensor: Tensor) -> bool:
        return any(distance < EXACT for distance, _ in self.similarity.nearest(tensor))

    def _chain(self, tensor: Tensor, readers: Mapping[Tensor, Mapping[Execution, None]]) -> list[Tensor]:
        """A tensor and those that follow it, for as long as each has one reader in the forward pass."""
        chain = [tensor]
        while len(chain) < _MOST_EXTRA_OPS + 2:
            later = [
                reader.outputs[0]
                for reader in readers.get(chain[-1], ())
                if reader.outputs and reader.node.phase is Phase.FORWARD and not copied_from(reader.outputs[0])
            ]
            if len(later) != 1:
                break
            chain += later
        return chain

    def _is_nearer(self, tensor: Tensor) -> bool:
        return any(other not in self.taken for _, other in self.similarity.nearest(tensor))

    def _may_stand_in(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether a different op could play the same part in the computation."""
        ours, theirs = tensor.producer, other.producer
        if not (ours and theirs and _same_dtype_class(tensor, other)) or _lacks_bias(ours, theirs):
            return False
        if self.same_runtime and len(self.subject.executions) == len(self.reference.executions):
            return True
        moves = [
            _op_kind(candidate) in (OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.MOVE) for candidate in (tensor, other)
        ]
        fused = _op_kind(other) in (OpKind.NORMALIZE, OpKind.ATTENTION) and _op_kind(other) is not _op_kind(tensor)
        return moves[0] == moves[1] and not (fused or copied_from(other) or _op_kind(tensor) is OpKind.QUANTIZE)

    def _by_weights(self, tensor: Tensor) -> Pair | None:
        """Pair the outputs of two layers with equal weights. Their inputs are paired too, to end the earlier region."""
        biased = biased_layer(tensor)
        layer = biased or tensor.producer
        if layer is None or self.same_runtime or self._has_equal(tensor):
            return None
        for twin in self._weight_index.twins(layer):
            other = twin.outputs[0]
            if other in self.taken or size_of(other) != size_of(tensor) or (_lacks_bias(layer, twin) and not biased):
                continue
            if biased and len(twin.inputs) < 3:
                continue
            mine, theirs = self.originals[layer.inputs[0]], twin.inputs[0]
            if mine.producer and mine not in self.pairs and size_of(mine) == size_of(theirs):
                self._claim(mine, self.originals[theirs])
            return Pair(tensor, other, PairedBy.WEIGHTS)
        return None

    def _claim(self, tensor: Tensor, original: Tensor) -> None:
        """Pair a tensor with `original`, and unpair any that merely resembled it. An exact match is left alone."""
        for rival in [pair for pair in self.pairs.values() if self.originals[pair.reference] is original]:
            if self.similarity.distance(rival.subject, original) < EXACT:
                return
            del self.pairs[rival.subject]
        self.add(Pair(tensor, original, PairedBy.STRUCTURE))

    def _by_values(self, tensor: Tensor) -> Pair | None:
        original = self.originals[tensor]
        for distance, other in self.similarity.nearest(original):
            if (
                other in self.taken
                or not _same_dtype_class(tensor, other)
                or self.similarity.is_claimed(other, distance, 1.01)
            ):
                continue
            if distance < EXACT or not _lacks_bias(tensor.producer, other.producer):
                return Pair(tensor, other, PairedBy.VALUES)
        return None

    def _unless_outdone(self, pair: Pair) -> Pair:
        """Prefer a much closer match by value to one by name: tools that fuse ops move names to other tensors."""
        better = self._by_values(pair.subject) if _op(pair.subject) != _op(pair.reference) else None
        if better is None or pair.layout.axes:
            return pair
        distance = self.similarity.distance
        return (
            better
            if distance(pair.subject, better.reference) * _FAR_BETTER < distance(pair.subject, pair.reference)
            else pair
        )

    def _through_activation(self, pair: Pair) -> Pair:
        """Pair with the activation that follows, if that is closer. Quantisers drop a ReLU that their range implies."""
        tensor, distance = pair.subject, self.similarity.distance
        for reader in self._readers.get(self.originals[pair.reference], ()):
            other = reader.outputs[0] if reader.outputs and reader.node.kind is OpKind.ELEMENTWISE else None
            if other and other not in self.taken and distance(tensor, other) < 0.9 * distance(tensor, pair.reference):
                return pair if pair.layout.axes else Pair(tensor, other, PairedBy.STRUCTURE)
        return pair

    def _by_line(self, tensor: Tensor) -> Pair | None:
        if not self.same_runtime or (line := _line(tensor.producer)) is None:
            return None
        if self._lines is None:
            self._lines = defaultdict(list)
            for execution in self.reference.executions:
                if key := _line(execution):
                    self._lines[key].append(execution)
        made = (
            execution.outputs[tensor.slot]
            for execution in self._lines.get(line, ())
            if tensor.slot < len(execution.outputs)
        )
        other = next(
            (candidate for candidate in made if candidate not in self.taken and candidate.shape == tensor.shape), None
        )
        return Pair(tensor, other, PairedBy.SOURCE) if other and self._best(tensor, [other]) else None

    def pair_backwards(self) -> None:
        """Where two paired tensors come from the same op, pair that op's unpaired inputs by position."""
        for tensor in reversed(self.sought):
            pair = self.pairs.get(tensor)
            if not (pair and tensor.producer and pair.reference.producer and _op(tensor) == _op(pair.reference)):
                continue
            sources = tensor.sources(), pair.reference.sources()
            if len(sources[0]) != len(sources[1]):
                continue
            for mine, other in zip(*sources, strict=True):
                free = mine not in self.pairs and other not in self.taken and is_comparable(mine)
                if free and mine.producer and mine.shape == other.shape and _same_dtype_class(mine, other):
                    self.add(self._pair(mine, other, PairedBy.STRUCTURE))


def _count_extra_ops(short: Sequence[Tensor], long: Sequence[Tensor]) -> int:
    """How many elementwise ops `long` has before the op that `short` starts with. 0 if it does not look like that."""
    wanted, ops = (
        [tensor.producer and canonical_op(tensor.producer.node) for tensor in chain] for chain in (short, long)
    )
    # If the same op follows on both sides, the first op was more likely replaced.
    if wanted[0] not in ops[1 : _MOST_EXTRA_OPS + 1] or wanted[0] == ops[0] or wanted[1:2] == ops[1:2]:
        return 0
    count = ops.index(wanted[0])
    is_plain = all(_op_kind(tensor) in ELEMENTWISE_KINDS and is_inexact(tensor.dtype) for tensor in long[:count])
    return count if is_plain and ops[0] not in wanted[1:2] and size_of(long[count]) == size_of(short[0]) else 0


def _passed_on_from(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a copy of, also if it was quantised and dequantised on the way."""
    if tensor.producer and _op_kind(tensor) is OpKind.QUANTIZE and Mark.DEQUANTIZED in tensor.marks:
        return tensor.producer.inputs[0]
    if copy := copied_from(tensor):
        return copy
    if _op_kind(tensor) is not OpKind.DEQUANTIZE or not (tensor.producer and tensor.producer.inputs):
        return None
    codes = tensor.producer.inputs[0]
    return codes.producer.inputs[0] if codes.producer and _op_kind(codes) is OpKind.QUANTIZE else codes


def _is_quantised_output(tensor: Tensor) -> bool:
    """Whether a quantised op computed these integers. The output of a plain quantise node is not worth pairing."""
    return is_quantised(tensor) and not is_inexact(tensor.dtype) and _op_kind(tensor) is OpKind.OTHER


def _lacks_bias(ours: Execution | None, theirs: Execution | None) -> bool:
    """Whether only `theirs` includes a bias. The two outputs look alike, but the true partner is a later node."""
    if not (ours and theirs) or ours.node.op == theirs.node.op:
        return False
    if not (ours.node.kind in LINEAR_KINDS and len(ours.inputs) == 2 < len(theirs.inputs)):
        return False
    bias = theirs.inputs[2].statistics()
    return not (bias and bias.min == bias.max == 0)


def _same_dtype_class(tensor: Tensor, other: Tensor) -> bool:
    return is_inexact(tensor.dtype) == is_inexact(other.dtype) and is_numeric(tensor) == is_numeric(other)


def _op(tensor: Tensor) -> str | None:
    return tensor.producer.node.op if tensor.producer else None


def _op_kind(tensor: Tensor) -> OpKind | None:
    return tensor.producer.node.kind if tensor.producer else None


def _line(execution: Execution | None) -> tuple[str, int, str] | None:
    frame = execution.node.location() if execution else None
    return (frame.file, frame.line, execution.node.op) if frame and execution else None
