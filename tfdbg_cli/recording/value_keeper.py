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
from tfdbg_cli.recording.evidence import Evidence
from tfdbg_cli.recording.format.arrays import CannotStore, bytes_on_disk, create_value_file
from tfdbg_cli.recording.format.encoding import Encoding
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

# Of the budget, for a run that is larger than all of it. Rewriting the budget at every step would be slow, and the
# first such run leaves room so that the next does not at once push it out.
_FIRST_SHARE, _LATER_SHARE = 7 / 8, 1 / 64


@dataclass
class _File:
    size: int
    last_run: int  # to use it


class _Weight(NamedTuple):
    array: weakref.ref[Value]
    file: str
    stored: pb.Value


class ValueKeeper:
    def __init__(self, folder: Folder, budget: int) -> None:
        self.outgrown = False  # whether the latest run was larger than the whole budget
        self._folder = folder
        self._budget = budget
        self._ever_outgrown = False
        self._files: OrderedDict[str, _File] = OrderedDict()  # least recently used first
        self._used = 0  # by those
        self._frozen: set[str] = set()
        self._weights: dict[int, _Weight] = {}  # a graph's weights are the same arrays in every run: by their ids

    def store_evidence(self, run: Run, encoding: Encoding, evidence: Evidence, *, budgeted: bool) -> None:
        """Whole, whatever its size."""
        if not (evidence.values or evidence.reruns):
            return
        name = f"evidence-{run.number:08d}.npz"
        stored, reruns = [], []
        with create_value_file(self._folder, name) as writer:
            for tensor, value in evidence.values.items():
                with suppress(CannotStore):
                    number = encoding.tensors.ids[tensor]
                    stored.append(pb.StoredValue(tensor_id=number, file=name, value=writer.add(f"t{number}", value)))
            for count, ((execution, digest), outputs) in enumerate(evidence.reruns.items()):
                values = [writer.add(f"rerun{count}.{slot}", value) for slot, value in enumerate(outputs)]
                number = encoding.executions.ids[execution]
                reruns.append(pb.Rerun(execution_id=number, inputs_sha256=digest, file=name, outputs=values))
        encoding.body.values.extend(stored)
        encoding.body.reruns.extend(reruns)
        if budgeted:
            self._count(name, evidence.values, run)

    def store(self, run: Run, encoding: Encoding, wanted: Sequence[Tensor], watched: Sequence[Tensor]) -> None:
        """As many of the values as there is room for, the first of them first."""
        done = {encoding.tensors.items[stored.tensor_id - 1] for stored in encoding.body.values}
        weights = set(run.graph.weights.values()) if run.graph.nodes else set()
        fresh = [
            tensor
            for tensor in dict.fromkeys((*watched, *wanted))
            if tensor in encoding.tensors.ids
            and tensor not in done
            and not (tensor in weights and self._reuse(run, encoding, tensor))
        ]
        in_use = takewhile(lambda file: file.last_run == run.number, reversed(self._files.values()))
        room = self._budget - sum(file.size for file in in_use)
        chosen = within(fresh, min(room, self._share(run) + sum(map(bytes_on_disk, watched))))
        self.shrink_to(self._budget - sum(map(bytes_on_disk, chosen)), sparing=run.number)
        self._write(run, encoding, "weights", [tensor for tensor in chosen if tensor in weights])
        self._write(run, encoding, "values", [tensor for tensor in chosen if tensor not in weights])

    def freeze(self) -> None:
        """What is on disk now stays, and later runs share what is left of the budget."""
        self._budget, self._used = self._budget - self._used, 0
        self._frozen.update(self._files)
        self._files.clear()

    def forget(self, number: int) -> None:
        """Drop what only this run, the oldest, used."""
        while self._files and self._oldest().last_run == number:
            self._remove_oldest()

    def shrink_to(self, size: int, sparing: int | None = None) -> None:
        while self._files and self._used > size and self._oldest().last_run != sparing:
            self._remove_oldest()

    def _oldest(self) -> _File:
        return next(iter(self._files.values()))

    def _remove_oldest(self) -> None:
        self._folder.remove(next(iter(self._files)))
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

    def _reuse(self, run: Run, encoding: Encoding, weight: Tensor) -> bool:
        known = self._weights.get(id(weight.held))
        if known is None or not (known.file in self._files or known.file in self._frozen):
            return False
        encoding.body.values.add(tensor_id=encoding.tensors.ids[weight], file=known.file, value=known.stored)
        if known.file in self._files:
            self._files.move_to_end(known.file)
            self._files[known.file].last_run = run.number
        return True

    def _write(self, run: Run, encoding: Encoding, kind: str, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        name, stored = f"{kind}-{run.number:08d}.npz", {}
        with create_value_file(self._folder, name) as writer:
            # Last first: recomputing a value also brings back those just before it.
            for tensor in reversed(tensors):
                if (value := tensor.value_or_none()) is not None:
                    with suppress(CannotStore):
                        stored[tensor] = writer.add(f"t{encoding.tensors.ids[tensor]}", value)
        self._count(name, stored, run)
        for tensor, message in stored.items():
            encoding.body.values.add(tensor_id=encoding.tensors.ids[tensor], file=name, value=message)
            if kind == "weights" and (array := tensor.held) is not None:
                gone = partial(self._weights.pop, id(array))
                self._weights[id(array)] = _Weight(weakref.ref(array, gone), name, message)


def within(tensors: Iterable[Tensor], room: int) -> list[Tensor]:
    """Each in turn, if it fits in what is left."""
    chosen = []
    for tensor in tensors:
        if (size := bytes_on_disk(tensor)) <= room:
            room -= size
            chosen.append(tensor)
    return chosen
