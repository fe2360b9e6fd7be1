"""Decides which tensor of the reference each tensor of the subject should equal."""

from collections.abc import Sequence

from tfdbg_cli.analysis.diff.layout import Layout, size_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.partners import PartnerSearch, is_comparable
from tfdbg_cli.analysis.diff.similarity import EXACT, NEAR, UNKNOWN, best_layout
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run


class Pairing:
    """Pairs two runs when it is constructed: feeds first, then tensors in running order, then results.

    `pairs` maps a subject tensor to its pair, and `results` has the pairs of the runs' results. A tensor may have no
    partner, and several may share one, as a tensor and its quantised copy do. Most pairs are guesses, so later stages
    delete those that turn out to be wrong.
    """

    def __init__(self, subject: Run, reference: Run) -> None:
        self.subject, self.reference = subject, reference
        self._search = PartnerSearch(subject, reference)
        self.pairs, self.taken, self.originals = self._search.pairs, self._search.taken, self._search.originals
        self._pair_feeds()
        for count, tensor in enumerate(self._search.sought):
            report_progress("Pairing", count, len(self._search.sought))
            if tensor not in self.pairs and (pair := self._search.partner_of(tensor)):
                self._search.add(pair)
        self.results = self._pair_results()
        self._search.pair_backwards()

    def drop_wrong_guesses(self) -> None:
        """Delete guessed pairs whose values are far apart. Call it only when the runs are known to agree."""
        for pair in list(self.pairs.values()):
            guessed = pair.paired_by is not PairedBy.NAME and pair.subject.producer and not pair.is_result
            if guessed and not pair.layout.axes and not pair.layout.scale:
                distance = self._search.similarity.distance(pair.subject, pair.reference)
                if distance != UNKNOWN and distance > NEAR:
                    del self.pairs[pair.subject]

    def _pair_feeds(self) -> None:
        for pair in self._pair_lists(list(self.subject.feeds.values()), list(self.reference.feeds.values())):
            self._search.add(pair)

    def _pair_results(self) -> list[Pair]:
        ours, theirs = (_outcomes(run) for run in (self.subject, self.reference))
        results = self._pair_lists(ours, theirs)
        for pair in results:
            pair.is_result = True
            if earlier := self.pairs.get(pair.subject):  # its earlier partner was not the final result
                self.taken.discard(earlier.reference)
            self._search.add(pair)
        return results

    def _pair_lists(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Pair]:
        """Pair feeds or results: by name, then as the data flow has paired them, then by values, and last by order."""
        found: dict[Tensor, Pair] = {}
        free = dict.fromkeys(theirs)

        def settle(tensor: Tensor, other: Tensor | None, paired_by: PairedBy) -> None:
            if other in free and other and tensor not in found:
                del free[other]
                # If the shapes are equal, no other layout is tried: a result with swapped axes is simply wrong.
                fits = size_of(tensor) == size_of(other) and tensor.shape != other.shape
                found[tensor] = Pair(tensor, other, paired_by, best_layout(tensor, other)[1] if fits else Layout())

        by_name = {other.name: other for other in theirs}
        by_original = {self.originals[other]: other for other in theirs}
        for tensor in ours:
            if self._search.names_match or not tensor.producer or tensor.version:
                settle(tensor, by_name.get(tensor.name), PairedBy.NAME)
        if len(ours) == len(theirs) and self._search.same_runtime and not self.subject.graph.nodes:
            for tensor, other in zip(ours, theirs, strict=True):
                settle(tensor, other if tensor.shape == other.shape else None, PairedBy.ORDER)
        for tensor in ours:
            if pair := self.pairs.get(tensor):
                settle(tensor, by_original.get(self.originals[pair.reference]), pair.paired_by)
        for tensor in (tensor for tensor in ours if tensor not in found):
            equal = (other for other in free if self._search.similarity.distance(tensor, other) < EXACT)
            settle(tensor, next(equal, None), PairedBy.VALUES)
        for tensor in (tensor for tensor in ours if tensor not in found):
            settle(tensor, next((other for other in free if size_of(other) == size_of(tensor)), None), PairedBy.ORDER)
        left = [tensor for tensor in ours if tensor not in found]
        if len(left) == len(free):
            for tensor, other in zip(left, list(free), strict=True):
                settle(tensor, other, PairedBy.ORDER)
        return [found[tensor] for tensor in dict.fromkeys(ours) if tensor in found]


def _outcomes(run: Run) -> list[Tensor]:
    """A run's results or, if it has none, the tensors that no node reads."""
    if run.results:
        return run.results
    read = {tensor for execution in run.executions for tensor in execution.inputs}
    return [tensor for tensor in run.tensors if tensor not in read and not tensor.slot and is_comparable(tensor)]
