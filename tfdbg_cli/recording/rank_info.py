"""Learns a process's place in its job from the variables that its launcher set."""

import os
from dataclasses import dataclass

UNKNOWN_SIZE = 0

# The variables for the rank and the job's size. The innermost launcher comes first: mpirun may itself run under SLURM.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("SLURM_PROCID", "SLURM_NPROCS"),
)


@dataclass(frozen=True)
class RankInfo:
    """A process's rank in its job, and which attempt at the job this is."""

    rank: int | None = None
    world_size: int = 1
    restarts: int | None = None  # by torchrun; None under any other launcher
    requeues: int | None = None  # by SLURM

    @classmethod
    def of_this_process(cls) -> "RankInfo":
        if assigned := _assigned.get(os.getpid()):
            return assigned
        return cls(*_rank_and_size(), _count("TORCHELASTIC_RESTART_COUNT"), _count("SLURM_RESTART_COUNT"))

    def assign(self) -> None:
        """For a process whose parent told it its rank, and set no variable."""
        _assigned[os.getpid()] = self

    @property
    def attempt(self) -> str:
        """Empty for the first. After a requeue torchrun counts from 0 again, so it then takes both counts: `1.0`."""
        if self.requeues and self.restarts is not None:
            return f"{self.requeues}.{self.restarts}"
        return str(self.requeues or self.restarts or "")


_assigned: dict[int, RankInfo] = {}  # by process id, so that a fork does not inherit one


def _rank_and_size() -> tuple[int | None, int]:
    rank, size = _count("RANK"), _count("WORLD_SIZE")
    if rank is not None and size:
        return rank, size
    is_alone = False
    for rank_variable, size_variable in _LAUNCHERS:
        launched_rank, launched_size = _count(rank_variable), _count(size_variable)
        if launched_rank is not None and launched_size:
            if launched_size > 1:
                return launched_rank, launched_size
            is_alone = True  # unless the one task has started ranks of its own
            break
    if (local_rank := _count("LOCAL_RANK")) is not None:
        node = _count("GROUP_RANK") or _count("NODE_RANK") or 0
        if rank is None:
            rank = node * (_count("LOCAL_WORLD_SIZE") or 0) + local_rank
        return rank, size or UNKNOWN_SIZE
    rank = _count("PMIX_RANK") if "PMIX_RANK" in os.environ else _count("SLURM_PROCID")
    return (None, 1) if rank is None or is_alone else (rank, size or UNKNOWN_SIZE)


def _count(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
