"""Opens a recording, a folder that TensorFlow's tfdbg v1 dumped, or a checkpoint."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.ending import crash_of, unseen_by
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.folder import Folder, open_folder, reason
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.recording.ranks import link_collectives
from tfdbg_cli.recording.reader import RankReader
from tfdbg_cli.recording.runs import RecordedRuns
from tfdbg_cli.recording.state_files import recorded_states
from tfdbg_cli.recording.tfdbg_v1.dumps import DumpedRuns, is_dump
from tfdbg_cli.trace.checkpoints import is_checkpoint_path, open_checkpoint
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.trace.run import Capability, Run, Runtime

_OPENING_ATTEMPTS = 20


@dataclass(frozen=True)
class Recording:
    runs: Sequence[Run]  # oldest first; each is read when it is asked for
    first_shown: Run  # the faulty run, or else the last whole one; its `unseen` has what the recording lacks
    crash: str | None = None  # the exception or the exit status that the job failed with
    is_light: bool = False  # of most steps it has only the health figures

    def health(self) -> HealthLog | None:
        """The figures of the rank that is shown first."""
        return self.runs.recorded_health(self.first_shown.rank).log if isinstance(self.runs, RecordedRuns) else None

    def rank_states(self) -> list[RankState]:
        """Where each rank was when it last reported."""
        return recorded_states(self.runs.readers) if isinstance(self.runs, RecordedRuns) else []


def open_recording(path_or_url: str) -> Recording:
    """Open a folder or an fsspec URL. Raises BadInput if it holds no run that can be read."""
    folder = open_folder(path_or_url)
    try:
        names = [] if os.path.isfile(path_or_url) else folder.names()
        if not _is_ours(names) and os.path.exists(path_or_url) and is_checkpoint_path(Path(path_or_url)):
            weights = open_checkpoint(Path(path_or_url))
            return Recording([weights], weights)
        if names == [layout.LAUNCHER_FOLDER]:  # no rank got as far as recording
            folder = folder.child(layout.LAUNCHER_FOLDER)
            names = folder.names()
        if not _is_ours(names) and (restarts := layout.restart_folders(names)):  # the first attempt made no run
            folder = folder.child(restarts[-1])
            names = folder.names()
        if _is_ours(names):
            for _ in range(_OPENING_ATTEMPTS - 1):
                with suppress(layout.Gone):  # a job that still runs has dropped a run since it was listed
                    return _open(folder, names)
            return _open(folder, names)
        if is_dump(folder, names):
            runs = DumpedRuns(folder, names)
            return Recording(runs, runs.first_shown())
    except OSError as error:
        raise BadInput(f"Cannot open the recording {folder.location}: {reason(error)}.") from None
    raise BadInput(f"{folder.location} holds no recording. `tfdbg record -o DIR TARGET` makes one.")


def _is_ours(names: list[str]) -> bool:
    return layout.HEADER_FILE in names or any(map(layout.RANK_FOLDER.fullmatch, names)) or bool(layout.run_files(names))


def _open(folder: Folder, names: list[str]) -> Recording:
    readers: list[RankReader] = []
    link = partial(link_collectives, readers)
    ranks = sorted((int(match[1]), match[0]) for match in filter(None, map(layout.RANK_FOLDER.fullmatch, names)))
    readers += [RankReader(folder.child(name), rank, link) for rank, name in ranks] or [RankReader(folder, None, link)]
    header = next((reader for reader in readers if reader.files), readers[0]).header
    if not ranks and header.HasField("rank"):
        readers[0].rank = header.rank
    runs = RecordedRuns(readers)
    if runs:
        shown = _first_shown(runs)
    elif any(layout.STATE_FILE in reader.names for reader in readers):  # a job can hang before its first run is over
        shown = Run(Runtime("no runtime", Capability.NONE), label="no run had finished", finished=True)
        shown.missed(Unseen("any run", "The recording holds no run: none had finished.", cut_short=True))
    else:
        raise BadInput(f"The recording {folder.location} holds no run: the job ended before one had finished.")
    if layout.LAUNCHER_FOLDER in names and layout.run_files((launcher := folder.child(layout.LAUNCHER_FOLDER)).names()):
        shown.missed(Unseen("the launcher's runs", f"The process that started the ranks is in {launcher.location}."))
    for unseen in unseen_by(readers):
        shown.missed(unseen)
    if (present := sum(bool(reader.files) for reader in readers)) < header.world_size:
        reason = f"Only {present:,} of the job's {counted(header.world_size, 'rank')} can be seen here."
        shown.missed(Unseen(counted(header.world_size - present, "rank"), reason))
    for name in layout.restart_folders(names):
        shown.notice(f"The job was restarted; that attempt is in {folder.child(name).location}.")
    return Recording(runs, shown, crash_of(readers), header.light)


def _first_shown(runs: RecordedRuns) -> Run:
    if faults := [(reader, file) for reader, file in runs.entries if file.is_fault]:
        reader, file = _first_fault(faults)
        return reader.run(file)
    damage: list[BadInput] = []
    newest_first = sorted(runs.entries, key=lambda entry: -entry[1].number)
    unfinished = None
    for reader, file in newest_first:
        try:
            run = reader.run(file)
        except layout.Damaged as error:
            damage.append(error)
            continue
        if damage:
            run.missed(Unseen("a damaged run", f"{damage[0]} This is the last run that is whole.", cut_short=True))
        if run.finished:
            return run
        unfinished = unfinished or run
    if unfinished is None:
        raise damage[0]
    return unfinished


def _first_fault(faults: Sequence[tuple[RankReader, layout.RunFile]]) -> tuple[RankReader, layout.RunFile]:
    """The earliest of the ranks' first faults, which is the one that caused the others."""
    heads = {}
    for reader, file in faults:
        with suppress(layout.Damaged):
            heads[reader, file] = reader.head(file)
    if not heads:
        return faults[0]

    def order(entry: tuple[RankReader, layout.RunFile]) -> tuple[int, float]:
        sent = (collective.sequence for collective in heads[entry].collectives if collective.sent_nonfinite)
        return entry[1].number, min(sent, default=math.inf)

    first = min(heads, key=order)
    # When one rank raises, the others raise later because it has gone, so the first to end is the cause.
    raised = [entry for entry, head in heads.items() if head.HasField("error")]
    return min(raised, key=lambda entry: heads[entry].ended) if first in raised else first
