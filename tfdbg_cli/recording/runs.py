"""Runs as a sequence that can be listed and searched without building each run."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from tfdbg_cli.recording.evidence import trouble_of
from tfdbg_cli.recording.format.decoding import MALFORMED, decode_statistics, optional
from tfdbg_cli.recording.format.layout import Damaged, RunFile
from tfdbg_cli.recording.reader import RankReader
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.statistics import Statistics


@dataclass(frozen=True)
class RunSummary:
    """What the list of runs shows of one run. A recording has it without decoding the run."""

    runtime: str
    label: str | None
    finished: bool
    error: str | None
    trouble: str  # such as "NaN in loss"; empty if every result is finite
    kind: RunKind
    step: int | None
    ended: float | None = None  # seconds since 1970


class Runs(Sequence[Run]):
    """Runs, oldest first. Each method takes a position in the sequence, not a run's number.

    Only `at` and `__len__` must be written. A subclass overrides the others if it can answer without building the run.
    """

    @abstractmethod
    def at(self, position: int) -> Run: ...

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | Sequence[Run]:
        positions = range(len(self))[index]
        return self.at(positions) if isinstance(positions, int) else [self.at(position) for position in positions]

    def identity(self, position: int) -> tuple[int, int | None]:
        """The run's number and rank."""
        run = self.at(position)
        return run.number, run.rank

    def outline(self, position: int) -> RunSummary:
        run = self.at(position)
        return RunSummary(run.runtime.name, run.label, run.finished, run.error, trouble_of(run), run.kind, run.step)

    def statistics(self, position: int, name: str) -> Statistics | None:
        """The statistics of the last tensor with that name, if they are known without running anything again."""
        found = self.at(position).named(name)
        return found[-1].statistics() if found and (found[-1].stats or found[-1].cached_value is not None) else None


class _KeptRuns(Runs):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs

    def __len__(self) -> int:
        return len(self._runs)

    def at(self, position: int) -> Run:
        return self._runs[position]


def as_runs(runs: Sequence[Run]) -> Runs:
    return runs if isinstance(runs, Runs) else _KeptRuns(runs)


def find_run(runs: Sequence[Run], number: int, rank: int | None = None) -> Run | None:
    """The run with this number and rank. If no rank is given, the lowest rank that has such a run is used."""
    listed = as_runs(runs)
    for position in range(len(listed)):
        found_number, found_rank = listed.identity(position)
        if found_number == number and rank in (None, found_rank):
            return listed[position]
    return None


class RecordedRuns(Runs):
    """The runs of a recording, ordered by number and then by rank."""

    def __init__(self, readers: Sequence[RankReader]) -> None:
        self.entries: list[tuple[RankReader, RunFile]] = [
            (reader, file) for reader in readers for file in reader.files.values()
        ]
        self.entries.sort(key=lambda entry: entry[1].number)

    def __len__(self) -> int:
        return len(self.entries)

    def at(self, position: int) -> Run:
        reader, file = self.entries[position]
        return reader.run(file)

    def identity(self, position: int) -> tuple[int, int | None]:
        reader, file = self.entries[position]
        return file.number, reader.rank

    def outline(self, position: int) -> RunSummary:
        reader, file = self.entries[position]
        head = reader.head(file)
        label, error, step, ended = (optional(head, field) for field in ("label", "error", "step", "ended"))
        return RunSummary(head.runtime, label, head.finished, error, head.trouble, reader.kind(file), step, ended)

    def statistics(self, position: int, name: str) -> Statistics | None:
        reader, file = self.entries[position]
        body = reader.body(file)
        others = [*(named.tensor_id for named in (*body.feeds, *body.weights)), *body.result_ids]
        try:
            for number in (*range(body.own_tensors, 0, -1), *others):
                if body.tensors[number - 1].name == name:
                    return decode_statistics(body.tensors[number - 1])
        except MALFORMED:
            raise Damaged(reader.folder, file.name, "contradicts itself") from None
        return None
