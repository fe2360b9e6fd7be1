"""Writes a job's health log in batches, so that a tiny step stays cheap and a kill loses little, and reads it back."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.decoding import MALFORMED, by_id, optional
from tfdbg_cli.recording.format.encoding import valid_utf8
from tfdbg_cli.recording.format.folder import Folder
from tfdbg_cli.trace.health import HealthEntry, HealthLog, StepHealth, earlier_entries, put
from tfdbg_cli.trace.run import Run, RunKind

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0  # seconds between batches
_PAUSE_OVER_WRITING = 50  # so a slow store takes 2% of the job's time
_SHARE_AT_RISK = 8  # a young job writes sooner, and so never has more than an eighth of its steps unwritten
_MOST_FILES, _MOST_BYTES = 128, 16 << 20  # of batches, before the whole log replaces them
_READING_ATTEMPTS = 5


class HealthWriter:
    """Adds a small file for each batch of steps. Now and then it replaces them all with one file of the thinned log.

    Without `values`, only the curves are written, rounded: the norm of a weight with one element would be that element.
    """

    def __init__(self, folder: Folder, values: bool, log: HealthLog | None = None) -> None:
        self.log = log or HealthLog()
        self.folder, self._values = folder, values
        self._training: list[HealthEntry] = []  # not yet written
        self._evaluation: list[HealthEntry] = []
        self._oldest_file = self._next_file = 1
        self._bytes_in_batches = 0
        self._added = self._added_at_last_write = 0
        self._is_slow_store = False
        self._next_write = 0.0

    def add(self, run: Run) -> None:
        """Log a run's figures, and write a batch if one is due. Raises OSError if that fails; a later one makes up."""
        if (entry := self.log.add(run)) is None:
            return
        self._training += earlier_entries(run)
        put(self._training if run.kind is RunKind.TRAINING else self._evaluation, entry)
        self._added += 1 + len(run.earlier_health)
        much_at_risk = (self._added - self._added_at_last_write) * _SHARE_AT_RISK >= self._added
        if time.monotonic() >= self._next_write or (much_at_risk and not self._is_slow_store):
            self.flush()

    def flush(self) -> None:
        if self._added == self._added_at_last_write:
            return
        self._added_at_last_write = self._added
        # The last step goes into the next batch too, since some of its figures may come late.
        training, self._training = self._training, self._training[-1:]
        evaluation, self._evaluation = self._evaluation, []
        content = self._encode(training, evaluation, replaces_earlier=False)
        began = time.monotonic()
        try:
            self._write(content)
        finally:
            now = time.monotonic()
            pause = (now - began) * _PAUSE_OVER_WRITING
            self._is_slow_store = pause > 10 * _SHORTEST_PAUSE
            self._next_write = now + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._bytes_in_batches += len(content)
        if self._next_file - self._oldest_file >= _MOST_FILES or self._bytes_in_batches >= _MOST_BYTES:
            self.write_whole_log()

    def write_whole_log(self) -> None:
        if not (self.log.training or self.log.evaluation):
            return
        self._write(self._encode(self.log.training, self.log.evaluation, replaces_earlier=True))
        replaced, self._oldest_file = range(self._oldest_file, self._next_file - 1), self._next_file - 1
        self._bytes_in_batches = 0
        for number in replaced:
            self.folder.remove(layout.health_file(number))

    def _write(self, content: bytes) -> None:
        self.folder.write(layout.health_file(self._next_file), content)
        self._next_file += 1

    def _encode(
        self, training: Iterable[HealthEntry], evaluation: Iterable[HealthEntry], replaces_earlier: bool
    ) -> bytes:
        batch = pb.HealthBatch(replaces_earlier=replaces_earlier, stride=self.log.stride)
        list_ids: dict[tuple[str, ...], int] = {}

        def fill(message: pb.ByWeight, names: tuple[str, ...], figures: Iterable[float]) -> None:
            message.name_list_id = list_ids.setdefault(names, len(list_ids) + 1)
            message.figures.extend(figures)

        for table, entries in ((batch.training, training), (batch.evaluation, evaluation)):
            for step, run_number, health, batches in entries:
                curves = health.loss, health.lr, health.grad_norm
                loss, lr, grad_norm = curves if self._values else map(_rounded, curves)
                message = table.add(step=step, run_number=run_number, loss=loss, lr=lr, grad_norm=grad_norm)
                if health.skipped or health.recomputed or batches > 1:
                    message.skipped, message.recomputed = health.skipped, health.recomputed
                    message.more_batches = batches - 1
                if not self._values:
                    continue
                if health.names:
                    fill(message.grad_norms, health.names, health.grad_norms)
                if health.weight_norms:
                    fill(message.weight_norms, tuple(health.weight_norms), health.weight_norms.values())
                if health.update_ratios:
                    fill(message.update_ratios, tuple(health.update_ratios), health.update_ratios.values())
                if health.dead_units:
                    fill(message.dead_units, tuple(health.dead_units), health.dead_units.values())
        for names in list_ids:
            batch.name_lists.add(names=map(valid_utf8, names))
        return layout.seal(batch)


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else float(f"{figure:.3g}")


class RecordedHealth(NamedTuple):
    log: HealthLog
    notes: list[str]  # on what is missing


def read_health(folder: Folder) -> RecordedHealth:
    """The log as it is on disk now. A damaged file is passed over with a note."""
    for _ in range(_READING_ATTEMPTS - 1):
        with suppress(layout.Gone):  # the job has just replaced its files
            return _read(folder)
    return _read(folder)


def _read(folder: Folder) -> RecordedHealth:
    log, notes = HealthLog(), []
    batches: list[tuple[list[HealthEntry], list[HealthEntry]]] = []
    for name in reversed(layout.health_files(folder.names())):
        try:
            batch = layout.parse(pb.HealthBatch, layout.unseal(folder, name).head, folder, name)
            batches.append(_decode(batch))
        except layout.Gone:
            raise
        except (BadInput, *MALFORMED):
            notes.append(f"{name} is damaged, so the steps that it held are missing.")
            continue
        log.stride = max(log.stride, batch.stride)
        if batch.replaces_earlier:
            break
    for training, evaluation in reversed(batches):
        for entries, added in ((log.training, training), (log.evaluation, evaluation)):
            for entry in added:
                put(entries, entry)
    return RecordedHealth(log, notes)


def _decode(batch: pb.HealthBatch) -> tuple[list[HealthEntry], list[HealthEntry]]:
    name_lists: Sequence[tuple[str, ...]] = [tuple(listed.names) for listed in batch.name_lists]

    def by_name(message: pb.ByWeight) -> Mapping[str, float] | None:
        if not message.name_list_id:
            return None
        return dict(zip(by_id(name_lists, message.name_list_id), message.figures, strict=True))

    def entry(message: pb.HealthEntry) -> HealthEntry:
        norms = message.grad_norms
        names = by_id(name_lists, norms.name_list_id) if norms.name_list_id else ()
        if len(names) != len(norms.figures):
            raise ValueError("a norm for each name")
        health = StepHealth(
            optional(message, "loss"),
            optional(message, "lr"),
            optional(message, "grad_norm"),
            names,
            list(norms.figures),
            message.skipped,
            by_name(message.weight_norms),
            by_name(message.update_ratios),
            by_name(message.dead_units),
            message.recomputed,
        )
        return HealthEntry(message.step, message.run_number, health, message.more_batches + 1)

    return list(map(entry, batch.training)), list(map(entry, batch.evaluation))
