"""Reads the folder that one process wrote. Nothing is read before it is asked for."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import overload
from weakref import WeakValueDictionary

from tfdbg_cli.core.errors import BadInput, ValueMissing
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.arrays import digest_of, read_value
from tfdbg_cli.recording.format.decoding import MALFORMED, DecodedRun, by_id, kind_from_phases, optional, run_kind
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.recording.format.layout import RunFile
from tfdbg_cli.trace.model import Alias, Execution, Tensor
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.values import Value


class LazyAliases(Sequence[Alias]):
    """Aliases of tensors in another run's file, which is opened only if they are looked at."""

    def __init__(self, find: Callable[[], Sequence[Alias]]) -> None:
        self._find = find

    @cached_property
    def _found(self) -> Sequence[Alias]:
        return self._find()

    def __len__(self) -> int:
        return len(self._found)

    def __iter__(self) -> Iterator[Alias]:
        return iter(self._found)

    @overload
    def __getitem__(self, index: int) -> Alias: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Alias]: ...
    def __getitem__(self, index: int | slice) -> Alias | Sequence[Alias]:
        return self._found[index]


class RankReader:
    """Reads one rank's runs, or all the runs of a job that has no ranks. A damaged file raises Damaged.

    `on_load` is called with the executions of each run that is read, to link them to other ranks.
    """

    def __init__(
        self, folder: Folder, rank: int | None, on_load: Callable[["RankReader", Sequence[Execution]], None]
    ) -> None:
        self.folder = folder
        self.rank = rank
        self.list_files()
        self._on_load = on_load
        self._heads: dict[int, pb.RunHead] = {}
        self._runs: WeakValueDictionary[int, Run] = WeakValueDictionary()
        self._latest: deque[Run] = deque(maxlen=4)  # keeps the last few runs read in `_runs`
        self._sources: dict[str, Sequence[str]] = {}

    def list_files(self) -> None:
        """Call again to catch up with a job that still runs."""
        self.names = self.folder.names()
        self.files = {file.number: file for file in layout.run_files(self.names)}

    @cached_property
    def ending(self) -> pb.Ending | None:
        name = layout.ENDING_FILE
        if name not in self.names:
            return None
        return layout.parse(pb.Ending, layout.unseal(self.folder, name).head, self.folder, name)

    @cached_property
    def header(self) -> pb.Header:
        name = layout.HEADER_FILE
        if name not in self.names:
            raise layout.Damaged(self.folder, name, "is missing")
        return layout.parse(pb.Header, layout.unseal(self.folder, name).head, self.folder, name)

    def head(self, file: RunFile) -> pb.RunHead:
        if file.number not in self._heads:
            self._unseal(file)
        return self._heads[file.number]

    def body(self, file: RunFile) -> pb.RunBody:
        return layout.parse(pb.RunBody, self._unseal(file).body, self.folder, file.name)

    def kind(self, file: RunFile) -> RunKind:
        """A run's kind. The body is read only if the head has no kind, and the answer is then kept in the head."""
        if not self.head(file).kind:
            self.head(file).kind = kind_from_phases(self.body(file))
        return run_kind(self.head(file).kind)

    def run(self, file: RunFile) -> Run:
        """The run in a file. While any caller still refers to it, the same object is returned."""
        if (run := self._runs.get(file.number)) is None:
            body = self.body(file)
            try:
                run = self._runs[file.number] = self._decode(self.head(file), body)
            except MALFORMED:
                raise layout.Damaged(self.folder, file.name, "contradicts itself") from None
            self._latest.append(run)
        return run

    def _unseal(self, file: RunFile) -> pb.Envelope:
        envelope = layout.unseal(self.folder, file.name)
        if file.number not in self._heads:
            self._heads[file.number] = layout.parse(pb.RunHead, envelope.head, self.folder, file.name)
        return envelope

    def _decode(self, head: pb.RunHead, body: pb.RunBody) -> Run:
        decoded = DecodedRun(head, body, self.rank)
        run = decoded.run
        absent = _withheld if self.header.values_withheld else _not_kept
        for tensor, message in zip(decoded.tensors, body.tensors, strict=True):
            tensor.load = absent
            # Only an edge to an earlier run is followed, so that a damaged file cannot make a cycle.
            if (made_in := optional(message, "made_in")) and made_in.run_number < head.number:
                tensor.aliases = LazyAliases(partial(self._earlier, made_in.run_number, made_in.position, tensor.slot))
        for stored in body.values:
            by_id(decoded.tensors, stored.tensor_id).load = partial(self._load, stored)
        reruns: dict[int, dict[bytes, pb.Rerun]] = {}
        for rerun in body.reruns:
            reruns.setdefault(rerun.execution_id, {})[rerun.inputs_sha256] = rerun
        for number, known in reruns.items():
            by_id(decoded.executions, number).rerun = partial(self._rerun, known)
        # List even the files that were not copied. Otherwise they would be read from this machine, and might differ.
        run.sources = {frame.file: () for frame in body.frames}
        run.sources |= {source.path: self._source(source.file, run) for source in body.sources}
        if self.header.values_withheld:
            run.notice("Recorded with --no-values: statistics are rounded, and absent where they would be elements.")
        self._on_load(self, decoded.executions)
        return run

    def _load(self, stored: pb.StoredValue, tensor: Tensor) -> Value:
        return read_value(self.folder, stored.file, stored.value, tensor.name)

    def _rerun(self, known: dict[bytes, pb.Rerun], inputs: Sequence[Value]) -> Sequence[Value]:
        if (rerun := known.get(digest_of(inputs))) is None:
            raise ValueMissing("A recording cannot run an op again.")
        return [read_value(self.folder, rerun.file, output, "a replayed op") for output in rerun.outputs]

    def _earlier(self, number: int, position: int, slot: int) -> Sequence[Alias]:
        try:
            return [Alias(self.run(self.files[number]).executions[position].outputs[slot])]
        except (LookupError, BadInput):  # the flight recorder has dropped that run
            return ()

    def _source(self, name: str, run: Run) -> Sequence[str]:
        if name not in self._sources:
            if not layout.DATA_FILE.fullmatch(name):
                raise ValueError(name)
            try:
                self._sources[name] = self.folder.read(name).decode(errors="replace").split("\n")[:-1]
            except OSError:
                run.notice(f"{name} is missing from the recording, so some source cannot be shown.")
                return ()
        return self._sources[name]


def _withheld(tensor: Tensor) -> Value:
    raise ValueMissing(f"The value of {tensor.name} is not in this recording, which was made with --no-values.")


def _not_kept(tensor: Tensor) -> Value:
    raise ValueMissing(f"The value of {tensor.name} was not recorded. A larger --budget, or a watch, would keep it.")
