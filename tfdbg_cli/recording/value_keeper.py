"""Chooses which of a run's values go to disk, and drops older ones to stay within the budget."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.arrays import CannotStore, bytes_on_disk, create_value_file
from tfdbg_cli.recording.encoding import Encoding
from tfdbg_cli.recording.evidence import Evidence
from tfdbg_cli.recording.folder import Folder
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

# Of the budget, for a run that is larger than all of it. Rewriting the budget at every step would be slow, and the
# first such run leaves room so that the next does not at once push it out.
_FIRST_SHARE, _LATER_SHARE = 7 / 8, 1 / 64


@dataclass
class _File:
    size: int
    last_run: int
    # For a graph's weights, which are the same arrays in every run: where each is, by its id.
    arrays: dict[int, tuple[weakref.ref[Value], pb.Value]] = field(default_factory=dict)


class ValueKeeper:
    def __init__(self, folder: Folder, budget: int) -> None:
        self.outgrown = False  # whether the latest run was larger than the whole budget
        self._folder = folder
        self._budget = budget
        self._ever_outgrown = False
        self._files: dict[str, _File] = {}  # least recently used first
        self._frozen: dict[str, _File] = {}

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
            self._files[name] = _File(sum(map(bytes_on_disk, evidence.values)), run.number)

    def store(self, run: Run, encoding: Encoding, wanted: Sequence[Tensor]) -> None:
        """As many of the wanted values as there is room for, the first of them first."""
        done = {encoding.tensors.items[stored.tensor_id - 1] for stored in encoding.body.values}
        weights = set(run.graph.weights.values()) if run.graph.nodes else set()
        fresh = [
            tensor
            for tensor in dict.fromkeys(wanted)
            if tensor not in done and not (tensor in weights and self._reuse(run, encoding, tensor))
        ]
        chosen = within(fresh, self._allowance(run))
        self.shrink_to(self._budget - sum(map(bytes_on_disk, chosen)), sparing=run.number)
        self._write(run, encoding, "weights", [tensor for tensor in chosen if tensor in weights])
        self._write(run, encoding, "values", [tensor for tensor in chosen if tensor not in weights])

    def freeze(self) -> None:
        """What is on disk now stays, and later runs share what is left of the budget."""
        self._budget -= sum(file.size for file in self._files.values())
        self._frozen |= self._files
        self._files = {}

    def forget(self, number: int) -> None:
        """Drop what only this run, the oldest, used."""
        for name, file in list(self._files.items()):
            if file.last_run != number:
                break
            self._remove(name)

    def shrink_to(self, size: int, sparing: int | None = None) -> None:
        used = sum(file.size for file in self._files.values())
        for name, file in list(self._files.items()):
            if used <= size:
                break
            if file.last_run != sparing:
                used -= file.size
                self._remove(name)

    def _remove(self, name: str) -> None:
        self._folder.remove(name)
        del self._files[name]

    def _allowance(self, run: Run) -> int:
        self.outgrown = sum(map(bytes_on_disk, (*run.tensors, *run.stored()))) > self._budget
        room = self._budget - sum(file.size for file in self._files.values() if file.last_run == run.number)
        if self.outgrown:
            room = min(room, int(self._budget * (_LATER_SHARE if self._ever_outgrown else _FIRST_SHARE)))
        self._ever_outgrown |= self.outgrown
        return room

    def _reuse(self, run: Run, encoding: Encoding, weight: Tensor) -> bool:
        for files in (self._frozen, self._files):
            for name in reversed(files):
                known = files[name].arrays.get(id(weight.held))
                if known and known[0]() is weight.held:
                    encoding.body.values.add(tensor_id=encoding.tensors.ids[weight], file=name, value=known[1])
                    files[name] = files.pop(name)
                    files[name].last_run = run.number
                    return True
        return False

    def _write(self, run: Run, encoding: Encoding, kind: str, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        name, file = f"{kind}-{run.number:08d}.npz", _File(sum(map(bytes_on_disk, tensors)), run.number)
        stored = []
        with create_value_file(self._folder, name) as writer:
            # Last first: recomputing a value also brings back those just before it.
            for tensor in reversed(tensors):
                if (value := tensor.value_or_none()) is None:
                    continue
                with suppress(CannotStore):
                    number = encoding.tensors.ids[tensor]
                    message = writer.add(f"t{number}", value)
                    stored.append(pb.StoredValue(tensor_id=number, file=name, value=message))
                    if kind == "weights":
                        file.arrays[id(value)] = weakref.ref(value), message
        self._files[name] = file
        encoding.body.values.extend(stored)


def within(tensors: Iterable[Tensor], room: int) -> list[Tensor]:
    """Each in turn, if it fits in what is left."""
    chosen = []
    for tensor in tensors:
        if (size := bytes_on_disk(tensor)) <= room:
            room -= size
            chosen.append(tensor)
    return chosen
