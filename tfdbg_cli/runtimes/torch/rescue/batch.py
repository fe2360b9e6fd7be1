"""The batch of a held step: which of its tensors have rows, and the trials that show each row's part."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

import torch

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.core.samples import Ranking, Sample, Symptom
from tfdbg_cli.runtimes.torch.capture.values import to_value
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.runtimes.torch.rescue.loaders import Loaders
from tfdbg_cli.runtimes.torch.rescue.search import Outcome, Parts, Search, search_fault, search_spike
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.runtimes.torch.rescue.pending import PendingStep

_NOT_IN_GRADIENTS = (
    "In a trial, this batch's own loss and gradients are finite, so the fault lies elsewhere, such as in a buffer or "
    "on another rank. Rows that hold a NaN or an Inf come first."
)
_ESTIMATED = "A part marked ~ is an equal share of a group of rows that were tried together."


@dataclass
class MicroBatch:
    """The tensors that feed one backward pass, or several if the later ones have no data of their own."""

    number: int
    size: int
    natives: dict[str, torch.Tensor]  # those that have a row for each sample
    row_axis: int  # of a tensor that has two axes of that size

    @classmethod
    def of(cls, number: int, natives: Mapping[str, torch.Tensor]) -> MicroBatch | None:
        """The first tensor is the model's argument. Its rows come first, unless the others show that time does."""
        dense = {name: native for name, native in natives.items() if native.layout is torch.strided and native.ndim}
        dense = {name: native for name, native in dense.items() if native.numel()}
        if not dense:
            return None
        first, *others = dense.values()
        lengths = {len(other) for other in others}
        is_sequence = first.ndim == 3 or (first.ndim == 2 and not first.is_floating_point())
        row_axis = int(is_sequence and first.shape[1] in lengths and len(first) not in lengths)
        batch = cls(number, first.shape[row_axis], {}, row_axis)
        batch.natives = {name: native for name, native in dense.items() if batch.rows_first(native) is not None}
        return batch

    def rows_first(self, native: torch.Tensor) -> torch.Tensor | None:
        """A view with the rows on its first axis, or None if the tensor has no rows."""
        if self.row_axis and native.shape[1:2] == (self.size,):
            return native.transpose(0, 1)
        if len(native) == self.size:
            return native
        # Labels are often flattened from [rows, positions]. A float vector is more likely to be the classes' weights.
        if len(native) % self.size == 0 and native.ndim == 1 and not native.is_floating_point():
            return native.view(-1, self.size).T if self.row_axis else native.view(self.size, -1)
        return None

    def tables(self) -> dict[str, torch.Tensor]:
        tables = {name: self.rows_first(native) for name, native in self.natives.items()}
        return {name: table for name, table in tables.items() if table is not None}

    def rearranged(self, native: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        with unobserved():
            copy = native.clone()
            if (table := self.rows_first(copy)) is not None:
                table.copy_(table[list(rows)])
        return copy.requires_grad_(native.requires_grad)

    def nonfinite(self) -> dict[int, list[str]]:
        """The tensors that hold a NaN or an Inf, by row. An Inf that is in every row is a mask, and is left out."""
        found: dict[int, list[str]] = {}
        for name, table in self.tables().items():
            flat = table.reshape(self.size, -1)
            has_nan, has_inf = flat.isnan().any(dim=1), flat.isinf().any(dim=1)
            for row in (has_nan if has_inf.all() and self.size > 1 else has_nan | has_inf).nonzero().flatten().tolist():
                found.setdefault(row, []).append(name)
        return found


class TorchBatch:
    """The `HeldBatch` of a lightly watched PyTorch step."""

    def __init__(self, step: PendingStep, loaders: Loaders) -> None:
        self._step = step
        self._loaders = loaders
        self._trials = 0

    def values(self) -> dict[str, Value]:
        return {name: to_value(native) for name, native in self._step.batch}

    def rank(self, symptom: Symptom) -> Ranking:
        with unobserved():
            batches = self._micro_batches()
            nonfinite = [batch.nonfinite() for batch in batches]
            indices = [self._loaders.indices_of(list(batch.tables().values())) for batch in batches]
        self._trials = 0
        outcomes = self._trial(batches, {})
        if not all(outcome.is_finite for outcome in outcomes):
            symptom = Symptom.NONFINITE
        searches: dict[int, Search] = {}
        for position, (batch, outcome) in enumerate(zip(batches, outcomes, strict=True)):
            if symptom is not Symptom.NONFINITE:
                figure = attrgetter(symptom.value)
                searches[position] = search_spike(batch.size, figure(outcome), figure)
            elif not outcome.is_finite:
                searches[position] = search_fault(batch.size, nonfinite[position])
        found = self._run_searches(batches, searches)
        if symptom is Symptom.NONFINITE:
            total = sum(len(parts.by_row) for parts in found.values())
        else:
            total = sum(abs(getattr(outcome, symptom.value)) for outcome in outcomes)
        samples = []
        for position, batch in enumerate(batches):
            parts, keys = found.get(position, Parts()), indices[position]
            for row in range(batch.size):
                part = parts.by_row.get(row, 0.0) / (total or 1)
                index, names = keys[row] if keys else None, nonfinite[position].get(row, [])
                samples.append(Sample(row, batch.number, index, part, row in parts.estimated, names))
        samples.sort(key=lambda sample: (-sample.part, not sample.nonfinite))
        notes = [parts.note for parts in found.values() if parts.note]
        if not searches:
            notes.append(_NOT_IN_GRADIENTS)
        if any(sample.estimated for sample in samples):
            notes.append(_ESTIMATED)
        return Ranking(symptom, samples, list(dict.fromkeys(notes)))

    def _micro_batches(self) -> list[MicroBatch]:
        natives: dict[int, dict[str, torch.Tensor]] = {}
        for name, native in self._step.batch:
            natives.setdefault(self._step.micro_batch[name], {})[name] = native
        batches = [batch for number in sorted(natives) if (batch := MicroBatch.of(number, natives[number]))]
        if not batches:
            raise Unsupported("This step reads no tensor that has rows, apart from its weights.")
        return batches

    def _run_searches(self, batches: Sequence[MicroBatch], searches: Mapping[int, Search]) -> dict[int, Parts]:
        """Run the searches side by side. Each is keyed by the position of its micro-batch."""
        found: dict[int, Parts] = {}
        outcomes: Sequence[Outcome] = ()
        while True:
            wanted = {}
            for position, search in searches.items():
                if position not in found:
                    try:
                        wanted[position] = search.send(outcomes[position]) if outcomes else next(search)
                    except StopIteration as end:
                        found[position] = end.value
            if not wanted:
                return found
            outcomes = self._trial(batches, wanted)

    def _trial(self, batches: Sequence[MicroBatch], wanted: Mapping[int, Sequence[int]]) -> list[Outcome]:
        """Run the step with these rows in the micro-batches at these positions, and give each one's outcome."""
        changes = {name: (batches[at], rows) for at, rows in wanted.items() for name in batches[at].natives}

        def change(name: str, native: torch.Tensor) -> torch.Tensor:
            if name not in changes:
                return native
            batch, rows = changes[name]
            return batch.rearranged(native, rows)

        self._trials += 1
        report_progress("Trying rows", self._trials)
        trial = self._step.trial(change)
        with unobserved():
            losses = [float(loss.double().sum()) for loss in trial.losses]
        ends = [*(batch.number for batch in batches[1:]), len(losses)]
        passes = [slice(batch.number, end) for batch, end in zip(batches, ends, strict=True)]
        return [Outcome(sum(losses[own]), math.hypot(*trial.grad_norms[own])) for own in passes]
