"""Chooses which of a run's values go to disk, and drops older ones to stay within the budget."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.evidence import FaultEvidence
from tfdbg_cli.recording.format.arrays import CannotStore, bytes_on_disk, create_value_file
from tfdbg_cli.recording.format.encoding import EncodedRun
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

# The share of the budget given to a run whose values exceed all of it. The first such run gets most. Later ones get
# little, because rewriting the whole budget at every step would be slow and would push the first one out.
_FIRST_SHARE, _LATER_SHARE = 7 / 8, 1 / 64


@dataclass
class _File:
    size: int
    last_run: int  # the number of the latest run that refers to it


class _Weight(NamedTuple):
    array: weakref.ref[Value]
    file: str
    stored: pb.Value


class ValueFiles:
    """The .npz files of one rank. It writes them, and deletes the least recently used to stay within the budget."""

    def __init__(self, folder: Folder, budget: int) -> None:
        self.outgrown = False  # whether the latest run was larger than the whole budget
        self.folder = folder
        self._budget = budget
        self._ever_outgrown = False
        self._files: OrderedDict[str, _File] = OrderedDict()  # least recently used first
        self._used = 0  # the bytes in `_files`
        self._frozen: set[str] = set()
        self._weights: dict[int, _Weight] = {}  # by the id of the array, which is the same in every run of a graph

    def store_evidence(self, run: Run, encoded: EncodedRun, evidence: FaultEvidence, *, budgeted: bool) -> None:
        """Write all of the evidence, whatever its size. If `budgeted`, it may be deleted later like other values."""
        if not (evidence.values or evidence.reruns):
            return
        name = f"evidence-{run.number:08d}.npz"
        stored, reruns = [], []
        with create_value_file(self.folder, name) as writer:
            for tensor, value in evidence.values.items():
                with suppress(CannotStore):
                    number = encoded.tensors.ids[tensor]
                    stored.append(pb.StoredValue(tensor_id=number, file=name, value=writer.add(f"t{number}", value)))
            for count, ((execution, digest), outputs) in enumerate(evidence.reruns.items()):
                values = [writer.add(f"rerun{count}.{slot}", value) for slot, value in enumerate(outputs)]
                number = encoded.executions.ids[execution]
                reruns.append(pb.Rerun(execution_id=number, inputs_sha256=digest, file=name, outputs=values))
        encoded.body.values.extend(stored)
        encoded.body.reruns.extend(reruns)
        if budgeted:
            self._count(name, evidence.values, run)

    def store(
        self, run: Run, encoded: EncodedRun, wanted: Sequence[Tensor], watched: Sequence[Tensor], whole_budget: bool
    ) -> None:
        """Write as many values as there is room for, preferring the watched ones and then the earlier in `wanted`."""
        if not (wanted or watched):
            return
        done = {encoded.tensors.items[stored.tensor_id - 1] for stored in encoded.body.values}
        weights = set(run.graph.weights.values()) if run.graph.nodes else set()
        fresh = [
            tensor
            for tensor in dict.fromkeys((*watched, *wanted))
            if tensor in encoded.tensors.ids
            and tensor not in done
            and not (tensor in weights and self._reuse(run, encoded, tensor))
        ]
        in_use = takewhile(lambda file: file.last_run == run.number, reversed(self._files.values()))
        room = self._budget - sum(file.size for file in in_use)
        share = self._budget if whole_budget else self._share(run)
        chosen = fit_within(fresh, min(room, share + sum(map(bytes_on_disk, watched))))
        self.shrink_to(self._budget - sum(map(bytes_on_disk, chosen)), sparing=run.number)
        self._write(run, encoded, "weights", [tensor for tensor in chosen if tensor in weights])
        self._write(run, encoded, "values", [tensor for tensor in chosen if tensor not in weights])

    def freeze(self) -> None:
        """Never delete the files that are on disk now. Later runs share what is left of the budget."""
        self._budget, self._used = self._budget - self._used, 0
        self._frozen.update(self._files)
        self._files.clear()

    def forget(self, number: int) -> None:
        """Delete the files that no run after this one uses. It must be the oldest run."""
        while self._files and self._oldest().last_run == number:
            self._remove_oldest()

    def shrink_to(self, size: int, sparing: int | None = None) -> None:
        while self._files and self._used > size and self._oldest().last_run != sparing:
            self._remove_oldest()

    def _oldest(self) -> _File:
        return next(iter(self._files.values()))

    def _remove_oldest(self) -> None:
        self.folder.remove(next(iter(self._files)))
        self._used -= self._files.popitem(last=False)[1].size

    def _count(self, name: str, tensors: Iterable[Tensor], run: Run) -> None:
        if name not in self._files:
            self._files[name] = _File(sum(map(bytes_on_disk, tensors)), run.number)
            self._used += self._files[name].size

    def _share(self, run: Run) -> int:
        self.outgrown = sum(map(bytes_on_disk, (*run.tensors, *run.stored()))) > self._budget
        share = (_LATER_SHARE if self._ever_outgrown else _FIRST_SHARE) if self.outgrown else 1
        self._ever_outgrown |= self.outgrown
        return int(self._budget * share)

    def _reuse(self, run: Run, encoded: EncodedRun, weight: Tensor) -> bool:
        """Point the run at an earlier run's copy of this weight. False if there is none on disk."""
        known = self._weights.get(id(weight.cached_value))
        if known is None or not (known.file in self._files or known.file in self._frozen):
            return False
        encoded.body.values.add(tensor_id=encoded.tensors.ids[weight], file=known.file, value=known.stored)
        if known.file in self._files:
            self._files.move_to_end(known.file)
            self._files[known.file].last_run = run.number
        return True

    def _write(self, run: Run, encoded: EncodedRun, kind: str, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        name, stored = f"{kind}-{run.number:08d}.npz", {}
        with create_value_file(self.folder, name) as writer:
            # Go backwards, because recomputing a value also brings back those just before it.
            for tensor in reversed(tensors):
                if (value := tensor.value_or_none()) is not None:
                    with suppress(CannotStore):
                        stored[tensor] = writer.add(f"t{encoded.tensors.ids[tensor]}", value)
        self._count(name, stored, run)
        for tensor, message in stored.items():
            encoded.body.values.add(tensor_id=encoded.tensors.ids[tensor], file=name, value=message)
            if kind == "weights" and (array := tensor.cached_value) is not None:
                gone = partial(self._weights.pop, id(array))
                self._weights[id(array)] = _Weight(weakref.ref(array, gone), name, message)


def fit_within(tensors: Iterable[Tensor], room: int) -> list[Tensor]:
    """The tensors that fit in `room` bytes, taken in order. One that does not fit is skipped."""
    chosen = []
    for tensor in tensors:
        if (size := bytes_on_disk(tensor)) <= room:
            room -= size
            chosen.append(tensor)
    return chosen
