"""Runs as a sequence that can be listed and searched without building each run."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import overload

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.recording.evidence import trouble_of
from tfdbg_cli.recording.format.decoding import MALFORMED, by_id, decode_statistics, optional
from tfdbg_cli.recording.format.layout import ENDING_FILE, Damaged, Gone, RunFile
from tfdbg_cli.recording.health_files import RecordedHealth, read_health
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

    def place_in_job(self, position: int) -> tuple[RunKind, int | None]:
        """The run's kind and step."""
        run = self.at(position)
        return run.kind, run.step

    def statistics(self, position: int, name: str) -> Statistics | None:
        """The statistics of the last tensor with that name, if they are known without running anything again."""
        run = self.at(position)
        found = run.named(name) or ([run.variables[name]] if name in run.variables else [])
        return found[-1].statistics() if found and (found[-1].stats or found[-1].cached_value is not None) else None

    def recorded_health(self, rank: int | None) -> RecordedHealth | None:
        """None unless these are the runs of a recording."""
        return None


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


def why_unreadable(error: BadInput) -> str:
    """A few words on a recorded run that could not be read."""
    if isinstance(error, Gone):
        return "the running job has dropped it"
    return f"it is damaged: {error.brief}" if isinstance(error, Damaged) else str(error).rstrip(".")


def pairs_by_step(first: Runs, second: Runs) -> list[tuple[int, int]]:
    """The positions of the runs that do the same work in two jobs, even if one of them was resumed.

    They have the same rank, kind and step, and the same place among the runs that share those. The list is empty if the
    jobs share no step, or if one does not count steps.
    """
    theirs = _positions_by_step(second)
    pairs = [(position, theirs[key]) for key, position in _positions_by_step(first).items() if key in theirs]
    return pairs if any(first.place_in_job(position)[1] is not None for position, _ in pairs) else []


def counterpart_in(runs: Sequence[Run], run: Run) -> Run | None:
    """The run of another job to compare with: the one of the same kind and step, or else of the same number."""
    listed = as_runs(runs)
    positions = _positions_by_step(listed) if run.step is not None else {}
    position = positions.get((run.rank, run.kind, run.step, 1))
    same_number = find_run(runs, run.number, run.rank)
    if position is None or (same_number and (same_number.kind, same_number.step) == (run.kind, run.step)):
        return same_number
    return listed[position]


def _positions_by_step(runs: Runs) -> dict[tuple[int | None, RunKind, int | None, int], int]:
    positions = {}
    seen = Counter[tuple[int | None, RunKind, int | None]]()
    for position in range(len(runs)):
        with suppress(Gone):
            place = runs.identity(position)[1], *runs.place_in_job(position)
            seen[place] += 1
            positions[*place, seen[place]] = position
    return positions


class RecordedRuns(Runs):
    """The runs of a recording, ordered by number and then by rank."""

    def __init__(self, readers: Sequence[RankReader]) -> None:
        self.readers = readers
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

    def place_in_job(self, position: int) -> tuple[RunKind, int | None]:
        reader, file = self.entries[position]
        return reader.kind(file), optional(reader.head(file), "step")

    def statistics(self, position: int, name: str) -> Statistics | None:
        reader, file = self.entries[position]
        body = reader.body(file)
        others = [*(named.tensor_id for named in (*body.feeds, *body.weights)), *body.result_ids]
        try:
            for number in (*range(body.own_tensors, 0, -1), *others):
                if body.tensors[number - 1].name == name:
                    return decode_statistics(body.tensors[number - 1])
            for variable in body.variables:
                if variable.name == name:
                    return decode_statistics(by_id(body.tensors, variable.tensor_id))
        except MALFORMED:
            raise Damaged(reader.folder, file.name, "contradicts itself") from None
        return None

    @property
    def is_light(self) -> bool:
        """Whether most steps left only their health figures."""
        return (self.entries[0][0] if self.entries else self.readers[0]).header.light

    def recorded_health(self, rank: int | None) -> RecordedHealth:
        reader = next((reader for reader in self.readers if reader.rank == rank), self.readers[0])
        log, notes = read_health(reader.folder)
        if reader.header.values_withheld:
            notes.append("Recorded with --no-values: the curves are rounded, and the figures by weight are left out.")
        if not (log.training or reader.header.writes_ending):
            notes.append("This recording has no health figures: an earlier tfdbg made it, or it holds only saved runs.")
        return RecordedHealth(log, notes)


def caught_up(runs: Sequence[Run]) -> Sequence[Run]:
    """The same runs or, for a job that is still being recorded, those that it has on disk by now."""
    if not isinstance(runs, RecordedRuns):
        return runs
    for reader in runs.readers:
        if ENDING_FILE not in reader.names:
            with suppress(OSError):
                reader.list_files()
    return RecordedRuns(runs.readers)
