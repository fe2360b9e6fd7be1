"""Finds the job that `tfdbg attach` was pointed at."""

import os
from contextlib import suppress
from pathlib import Path

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.service import jobs
from tfdbg_cli.service.jobs import Job

_WHERE_TO_LOOK = "It must be yours, run on this machine, and have been started under tfdbg. (tfdbg attach lists them)"


def find_job(target: str, rank: int | None = None) -> Job:
    """`target` is a job's process or one that started it, its recording, or the folder that it runs in."""
    running = jobs.running_jobs()
    found = _of_process(running, int(target)) if target.isdecimal() else []
    found = found or _of_folder(running, target)
    if not found:
        what = f"is process {target}" if target.isdecimal() else f"records to {target}, or runs there"
        raise BadInput(f"No job {what}. {_WHERE_TO_LOOK}")
    if len({job.identity for job in found}) > 1:
        raise BadInput(f"{target} fits several jobs. Give one's process: {', '.join(str(job.pid) for job in found)}.")
    if rank is not None:
        return jobs.with_rank(found[0], rank)
    return next((job for job in jobs.ranks_of(found[0]) if job.has_prompt), found[0])


def _of_process(running: list[Job], pid: int) -> list[Job]:
    return [job for job in running if job.pid == pid] or [job for job in running if pid in _ancestors(job)]


def _ancestors(job: Job) -> list[int]:
    """A launcher such as torchrun or srun may be several processes above the job."""
    pids = [job.parent]
    with suppress(OSError):
        while pids[-1] > 1:
            pids.append(int(Path(f"/proc/{pids[-1]}/stat").read_text().rpartition(")")[2].split()[1]))
    return [pid for pid in pids if pid > 1]


def _of_folder(running: list[Job], target: str) -> list[Job]:
    place = target.rstrip("/") if "://" in target else os.path.realpath(target)
    recording = [job for job in running if job.recording and job.recording.rstrip("/") == place]
    return recording or [job for job in running if job.directory == place]
