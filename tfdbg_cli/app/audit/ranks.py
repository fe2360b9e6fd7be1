"""Brings every rank's report to rank 0 through files, so that the job's own collectives are left alone."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from platformdirs import user_cache_path

from tfdbg_cli.analysis.audit.result import RankReport
from tfdbg_cli.app.ranks.board import JOB_VARIABLES

WAIT_SECONDS = 60
_POLL_SECONDS = 0.02


class Mailbox:
    """One rank's end of the exchange. Make it before the program starts.

    The files are in the user's cache folder, which the machines of a cluster usually share. Rank 0 makes the job's
    folder, and removes it when it has read the reports.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        job = hashlib.sha256(repr([os.environ.get(name) for name in JOB_VARIABLES]).encode()).hexdigest()[:16]
        self._folder = user_cache_path("tfdbg") / f"audit-{job}"
        self._file(rank).unlink(missing_ok=True)  # an earlier job that was killed may have left it
        if rank == 0:
            self._folder.mkdir(parents=True, exist_ok=True)

    def send(self, report: RankReport) -> bool:
        """Returns false if rank 0 is out of reach, as on another machine with its own cache folder."""
        partial = self._file(self.rank).with_suffix(".partial")
        try:
            partial.write_text(json.dumps(asdict(report)), encoding="utf-8")
        except FileNotFoundError:
            return False
        partial.replace(self._file(self.rank))
        return True

    def wait_until_read(self) -> None:
        """A rank that leaves while another is still in the last collective would make that one raise."""
        _wait_for(lambda: not self._file(self.rank).exists(), WAIT_SECONDS)

    def collect(self, seconds: float) -> dict[int, RankReport]:
        """For rank 0: the reports of the other ranks that come within this time."""
        files = {rank: self._file(rank) for rank in range(1, self.ranks)}
        _wait_for(lambda: all(file.exists() for file in files.values()), seconds)
        reports = {}
        for rank, file in files.items():
            with suppress(FileNotFoundError):
                reports[rank] = RankReport.from_fields(json.loads(file.read_text(encoding="utf-8")))
                file.unlink()
        with suppress(OSError):  # a late report has just come
            self._folder.rmdir()
        return reports

    def _file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.json"


def _wait_for(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
