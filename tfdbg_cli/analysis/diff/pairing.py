"""Decides which tensor of the reference each tensor of the subject should equal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfdbg_cli.analysis.diff.anchors import Anchors, biased_layer
from tfdbg_cli.analysis.diff.flow import Roots, copied_from, is_given
from tfdbg_cli.analysis.diff.layout import Layout, is_numeric, size_of
from tfdbg_cli.analysis.diff.pair import Basis, Pair
from tfdbg_cli.analysis.diff.similarity import EXACT, NEAR, UNKNOWN, SimilarityIndex, best_layout
from tfdbg_cli.analysis.diff.tolerance import is_quantised
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Execution, Mark, Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import is_inexact

_FAR_BETTER = 4
_MOST_CANDIDATES = 64
_SHARE_OF_SOUND_NAMES = 0.8


def is_comparable(tensor: Tensor) -> bool:
    return not is_given(tensor) and Mark.UNINITIALISED not in tensor.marks


class Pairing:
    """Several tensors of the subject may share a partner, as a tensor and its quantised copy do."""

    def __init__(self, subject: Run, reference: Run) -> None:
        self.subject, self.reference = subject, reference
        self.pairs: dict[Tensor, Pair] = {}
        self.roots = Roots()
        self.taken: set[Tensor] = set()
        ours = [each for each in (*subject.feeds.values(), *subject.tensors) if is_comparable(each)]
        theirs = [each for each in (*reference.feeds.values(), *reference.tensors) if is_comparable(each)]
        sides = ours, [*theirs, *reference.graph.weights.values()]
        self._likeness = SimilarityIndex(*(list(filter(self._is_worth_seeking, side)) for side in sides))
        self._named = {tensor.key: tensor for tensor in theirs}
        self._names_hold = self._judge_names(ours)
        self._alike = subject.runtime.name == reference.runtime.name
        self._readers: dict[Tensor, dict[Execution, None]] = defaultdict(dict)
        for execution in reference.executions:
            for tensor in execution.inputs:
                self._readers[self.roots[tensor]][execution] = None
        self._anchors = Anchors(reference)
        self._lines: dict[tuple[str, int, str], list[Execution]] | None = None
        self._pair_feeds()
        for count, tensor in enumerate(ours):
            report_progress("Pairing", count, len(ours))
            if tensor not in self.pairs and (pair := self._partner_of(tensor)):
                self._add(pair)
        self.results = self._pair_results()
        self._pair_backwards(ours)

    def drop_wrong_guesses(self) -> None:
        """For runs known to agree, in which tensors that are far apart cannot have been the same step."""
        for pair in list(self.pairs.values()):
            guessed = pair.basis is not Basis.NAME and pair.subject.producer and not pair.is_result
            if guessed and not pair.layout.axes and not pair.layout.scale:
                distance = self._likeness.distance(pair.subject, pair.reference)
                if distance != UNKNOWN and distance > NEAR:
                    del self.pairs[pair.subject]

    def _is_worth_seeking(self, tensor: Tensor) -> bool:
        """By its values. A fused normalisation also gives its mean and deviation, but its result does not read them."""
        return self.roots[tensor] is tensor and not (tensor.slot and _meaning(tensor) is OpKind.NORMALIZE)

    def _add(self, pair: Pair) -> None:
        self.pairs[pair.subject] = pair
        self.taken.add(pair.reference)

    def _judge_names(self, ours: Sequence[Tensor]) -> bool:
        """Eager runtimes number their ops, and renaming tools reuse names, so equal names may be chance."""
        twins = [(each, self._named[each.key]) for each in ours if each.key in self._named and each.producer]
        sound = sum(_op(a) == _op(b) and len(a.shape) == len(b.shape) for a, b in twins)
        has_graphs = bool(self.subject.graph.nodes and self.reference.graph.nodes)
        if has_graphs and sound < _SHARE_OF_SOUND_NAMES * len(twins):  # another runtime's words for the same ops
            sound = sum(size_of(a) == size_of(b) and self._likeness.distance(a, b) < 1 for a, b in twins)
        return has_graphs and sound >= _SHARE_OF_SOUND_NAMES * len(twins)

    def _pair_feeds(self) -> None:
        for pair in self._pair_lists(list(self.subject.feeds.values()), list(self.reference.feeds.values())):
            self._add(pair)

    def _pair_results(self) -> list[Pair]:
        ours, theirs = (_outcomes(run) for run in (self.subject, self.reference))
        results = self._pair_lists(ours, theirs)
        for pair in results:
            pair.is_result = True
            if earlier := self.pairs.get(pair.subject):  # the other side goes on from there
                self.taken.discard(earlier.reference)
            self._add(pair)
        return results

    def _pair_lists(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Pair]:
        """Feeds or results: by name, as the flow has paired them, by values, and at last in order."""
        found: dict[Tensor, Pair] = {}
        free = dict.fromkeys(theirs)

        def settle(tensor: Tensor, other: Tensor | None, basis: Basis) -> None:
            if other in free and other and tensor not in found:
                del free[other]
                # A result of the right shape with its axes swapped is wrong, and not in another layout.
                fits = size_of(tensor) == size_of(other) and tensor.shape != other.shape
                found[tensor] = Pair(tensor, other, basis, best_layout(tensor, other)[1] if fits else Layout())

        by_name = {each.name: each for each in theirs}
        by_root = {self.roots[each]: each for each in theirs}
        for tensor in ours:
            if self._names_hold or not tensor.producer or tensor.version:
                settle(tensor, by_name.get(tensor.name), Basis.NAME)
        if len(ours) == len(theirs) and self._alike and not self.subject.graph.nodes:
            for tensor, other in zip(ours, theirs, strict=True):
                settle(tensor, other if tensor.shape == other.shape else None, Basis.ORDER)
        for tensor in ours:
            if pair := self.pairs.get(tensor):
                settle(tensor, by_root.get(self.roots[pair.reference]), pair.basis)
        for tensor in (each for each in ours if each not in found):
            equal = (each for each in free if self._likeness.distance(tensor, each) < EXACT)
            settle(tensor, next(equal, None), Basis.VALUES)
        for tensor in (each for each in ours if each not in found):
            settle(tensor, next((each for each in free if size_of(each) == size_of(tensor)), None), Basis.ORDER)
        left = [each for each in ours if each not in found]
        for tensor, other in zip(left, list(free) if len(left) == len(free) else (), strict=False):
            settle(tensor, other, Basis.ORDER)
        return [found[tensor] for tensor in dict.fromkeys(ours) if tensor in found]

    def _partner_of(self, tensor: Tensor) -> Pair | None:
        neighbours = list(self._neighbours(tensor))
        if twin := self._best(tensor, [each for each in neighbours if _op(each) == _op(tensor)]):
            return self._pair(tensor, twin, Basis.STRUCTURE)
        named = self._named.get(tensor.key) if self._names_hold else None
        if named and size_of(named) == size_of(tensor) and _same_kind(tensor, named):
            return self._unless_outdone(self._pair(tensor, named, Basis.NAME))
        others = [each for each in neighbours if size_of(each) == size_of(tensor) and self._may_stand_in(tensor, each)]
        replaced = self._best(tensor, others) if len(others) == 1 else None
        if replaced and self._alike and len(self.subject.executions) == len(self.reference.executions):
            return self._pair(tensor, replaced, Basis.STRUCTURE)
        if source := self.pairs.get(_passed_on_from(tensor) or tensor):
            layout = replace(source.layout, scale=None) if is_inexact(tensor.dtype) else source.layout
            pair = Pair(tensor, source.reference, Basis.STRUCTURE, layout)
            return pair if copied_from(tensor) else self._through_activation(pair)
        if copied_from(tensor) and not is_given(self.roots[tensor]):
            return None
        if found := self._by_weights(tensor) or self._by_values(tensor) or self._by_line(tensor):
            return found
        if _is_code(tensor):
            coded = self._likeness.dequantised(tensor, self.taken)
            return Pair(tensor, coded[0], Basis.VALUES, coded[1]) if coded else None
        is_like = replaced and _meaning(replaced) is _meaning(tensor) is not OpKind.TRANSPOSE
        if not is_like and (turned := self._likeness.transposed(tensor, self.taken)):
            return Pair(tensor, turned[0], Basis.VALUES, turned[1])
        return self._pair(tensor, replaced, Basis.STRUCTURE) if replaced else None

    def _pair(self, tensor: Tensor, other: Tensor, basis: Basis) -> Pair:
        inputs = [self.pairs[each] for each in tensor.sources() if each in self.pairs]
        turned = tensor.shape != other.shape or any(pair.layout.axes for pair in inputs)
        layout = best_layout(tensor, other, turned)[1] if size_of(tensor) == size_of(other) else Layout()
        return Pair(tensor, other, Basis.NAME if self._names_hold and tensor.key == other.key else basis, layout)

    def _neighbours(self, tensor: Tensor) -> Iterator[Tensor]:
        """Free tensors made from the partners of this one's inputs."""
        if tensor.producer is None:
            return
        inputs = [self.roots[self.pairs[each].reference] for each in tensor.producer.inputs if each in self.pairs]
        readers = [self._readers[root] for root in inputs if root in self._readers]
        if len(readers) < len(inputs) or not inputs:
            return
        count = 0
        for execution in min(readers, key=len):
            if tensor.slot < len(execution.outputs) and all(execution in each for each in readers):
                other = execution.outputs[tensor.slot]
                if other not in self.taken and not is_given(other):
                    yield other
                    if (count := count + 1) == _MOST_CANDIDATES:
                        return

    def _best(self, tensor: Tensor, candidates: Sequence[Tensor]) -> Tensor | None:
        def rank(other: Tensor) -> tuple[bool, bool, bool, float, bool]:
            distance = max(self._likeness.distance(tensor, other), EXACT) if candidates[1:] else 0
            named = tensor.key == other.key
            differs = _meaning(tensor) is OpKind.RESHAPE and tensor.shape != other.shape
            same_line = len(candidates) < 2 or _line(tensor.producer) == _line(other.producer)
            return not (named and self._names_hold), differs, not (same_line or distance <= EXACT), distance, not named

        for other in sorted(candidates, key=rank):
            if self._names_hold and other.key == tensor.key:
                return other
            if not self._likeness.is_claimed(other, self._likeness.distance(tensor, other), _FAR_BETTER):
                return other
            # A tensor that has become a copy of its input does not take its partner away from the next one.
            if len(candidates) == 1 and self._alike and _op(other) == _op(tensor) and not self._is_nearer(tensor):
                return other
        return None

    def _is_nearer(self, tensor: Tensor) -> bool:
        return any(other not in self.taken for _, other in self._likeness.nearest(tensor))

    def _may_stand_in(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether an op of another name could be the same step of the computation."""
        ours, theirs = tensor.producer, other.producer
        if not (ours and theirs and _same_kind(tensor, other)) or _lacks_bias(ours, theirs):
            return False
        if self._alike and len(self.subject.executions) == len(self.reference.executions):
            return True
        moves = [_meaning(each) in (OpKind.RESHAPE, OpKind.TRANSPOSE, OpKind.MOVE) for each in (tensor, other)]
        fused = _meaning(other) in (OpKind.NORMALIZE, OpKind.ATTENTION) and _meaning(other) is not _meaning(tensor)
        return moves[0] == moves[1] and not (fused or copied_from(other) or _meaning(tensor) is OpKind.QUANTIZE)

    def _by_weights(self, tensor: Tensor) -> Pair | None:
        """Also pairs what the two layers read, which closes the stretch before them."""
        biased = biased_layer(tensor)
        layer = biased or tensor.producer
        if layer is None or self._alike or any(distance < EXACT for distance, _ in self._likeness.nearest(tensor)):
            return None
        for twin in self._anchors.twins(layer):
            other = twin.outputs[0]
            if other in self.taken or size_of(other) != size_of(tensor) or (_lacks_bias(layer, twin) and not biased):
                continue
            if biased and len(twin.inputs) < 3:
                continue
            mine, theirs = self.roots[layer.inputs[0]], twin.inputs[0]
            if mine.producer and mine not in self.pairs and size_of(mine) == size_of(theirs):
                self._claim(mine, self.roots[theirs])
            return Pair(tensor, other, Basis.WEIGHTS)
        return None

    def _claim(self, tensor: Tensor, root: Tensor) -> None:
        """Pair for certain, in place of any tensor that only looked like the partner."""
        for rival in [pair for pair in self.pairs.values() if self.roots[pair.reference] is root]:
            if self._likeness.distance(rival.subject, root) < EXACT:
                return
            del self.pairs[rival.subject]
        self._add(Pair(tensor, root, Basis.STRUCTURE))

    def _by_values(self, tensor: Tensor) -> Pair | None:
        root = self.roots[tensor]
        for distance, other in self._likeness.nearest(root):
            if other in self.taken or not _same_kind(tensor, other) or self._likeness.is_claimed(other, distance, 1.01):
                continue
            if distance < EXACT or not _lacks_bias(tensor.producer, other.producer):
                return Pair(tensor, other, Basis.VALUES)
        return None

    def _unless_outdone(self, pair: Pair) -> Pair:
        """Tools that fuse ops hand a name on to another tensor."""
        better = self._by_values(pair.subject) if _op(pair.subject) != _op(pair.reference) else None
        if better is None or pair.layout.axes:
            return pair
        distance = self._likeness.distance
        return (
            better
            if distance(pair.subject, better.reference) * _FAR_BETTER < distance(pair.subject, pair.reference)
            else pair
        )

    def _through_activation(self, pair: Pair) -> Pair:
        """A quantiser drops a Relu or a Clip whose work its own range does."""
        tensor, distance = pair.subject, self._likeness.distance
        for reader in self._readers.get(self.roots[pair.reference], ()):
            other = reader.outputs[0] if reader.outputs and reader.node.kind is OpKind.ELEMENTWISE else None
            if other and other not in self.taken and distance(tensor, other) < 0.9 * distance(tensor, pair.reference):
                return pair if pair.layout.axes else Pair(tensor, other, Basis.STRUCTURE)
        return pair

    def _by_line(self, tensor: Tensor) -> Pair | None:
        if not self._alike or (line := _line(tensor.producer)) is None:
            return None
        if self._lines is None:
            self._lines = defaultdict(list)
            for execution in self.reference.executions:
                if key := _line(execution):
                    self._lines[key].append(execution)
        made = (each.outputs[tensor.slot] for each in self._lines.get(line, ()) if tensor.slot < len(each.outputs))
        other = next((each for each in made if each not in self.taken and each.shape == tensor.shape), None)
        return Pair(tensor, other, Basis.SOURCE) if other and self._best(tensor, [other]) else None

    def _pair_backwards(self, ours: Sequence[Tensor]) -> None:
        """What two like ops read in the same place belongs together, whatever it was made from."""
        for tensor in reversed(ours):
            pair = self.pairs.get(tensor)
            if not (pair and tensor.producer and pair.reference.producer and _op(tensor) == _op(pair.reference)):
                continue
            sources = tensor.sources(), pair.reference.sources()
            for mine, other in zip(*sources, strict=False) if len(sources[0]) == len(sources[1]) else ():
                free = mine not in self.pairs and other not in self.taken and is_comparable(mine)
                if free and mine.producer and mine.shape == other.shape and _same_kind(mine, other):
                    self._add(self._pair(mine, other, Basis.STRUCTURE))


def _outcomes(run: Run) -> list[Tensor]:
    """Its results, or if the program used none, whatever nothing read."""
    if run.results:
        return run.results
    read = {tensor for execution in run.executions for tensor in execution.inputs}
    return [each for each in run.tensors if each not in read and not each.slot and is_comparable(each)]


def _passed_on_from(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a copy of, through a quantise pair too."""
    if _meaning(tensor) is not OpKind.DEQUANTIZE or not (tensor.producer and tensor.producer.inputs):
        return copied_from(tensor)
    codes = tensor.producer.inputs[0]
    return codes.producer.inputs[0] if codes.producer and _meaning(codes) is OpKind.QUANTIZE else codes


def _is_code(tensor: Tensor) -> bool:
    """Quantised integers that an op computed. Those that only stand for a paired tensor add nothing."""
    return is_quantised(tensor) and not is_inexact(tensor.dtype) and _meaning(tensor) is OpKind.OTHER


def _lacks_bias(ours: Execution | None, theirs: Execution | None) -> bool:
    """A product whose bias comes in the next node looks much like one that has it."""
    if not (ours and theirs) or ours.node.op == theirs.node.op:
        return False
    if not (ours.node.kind is OpKind.MATMUL and len(ours.inputs) == 2 < len(theirs.inputs)):
        return False
    bias = theirs.inputs[2].statistics()
    return not (bias and bias.min == bias.max == 0)


def _same_kind(tensor: Tensor, other: Tensor) -> bool:
    return is_inexact(tensor.dtype) == is_inexact(other.dtype) and is_numeric(tensor) == is_numeric(other)


def _op(tensor: Tensor) -> str | None:
    return tensor.producer.node.op if tensor.producer else None


def _meaning(tensor: Tensor) -> OpKind | None:
    return tensor.producer.node.kind if tensor.producer else None


def _line(execution: Execution | None) -> tuple[str, int, str] | None:
    frame = execution.node.location() if execution else None
    return (frame.file, frame.line, execution.node.op) if frame and execution else None
