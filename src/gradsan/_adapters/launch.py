"""This process's place in a job of several, as its launcher tells it. Nothing here talks to another process."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

# The variables for the rank and the number of ranks: torchrun's, Open MPI's and Slurm's.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
_MOST_DIGITS = 7  # no job has ten million ranks, and each rank looks for the report of every other


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    neighbours: range  # the ranks on this machine; all of them where the launcher does not say
    job: str  # the same on all ranks; another run of the same command may have it too
    agent: str | None  # torchrun's folder for this run on this machine
    attempt: int  # how often torchrun has restarted the ranks


def launch() -> Launch | None:
    for rank_name, size_name in _LAUNCHERS:
        rank, size = _number(rank_name), _number(size_name)
        if rank is None or size is None:
            continue
        if size < 2 or rank >= size:
            return None
        local_rank, local_size = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
        neighbours = range(size)
        if rank_name == "RANK" and local_rank is not None and local_size and local_rank < local_size:
            neighbours = range(rank - local_rank, rank - local_rank + local_size)
        job = " ".join(os.environ.get(name, "") for name in _JOB).strip()
        return Launch(rank, size, neighbours, job, _agent(), _number("TORCHELASTIC_RESTART_COUNT") or 0)
    return None


def current_place() -> tuple[int, int] | None:
    """The rank, and the number of ranks. None in a process that is not one of several."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        size = int(group.get_world_size())
        return (int(group.get_rank()), size) if size > 1 else None
    return (job.rank, job.size) if (job := launch()) else None


def current_rank() -> int | None:
    place = current_place()
    return None if place is None else place[0]


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS else None


def _agent() -> str | None:
    """The error file is `FOLDER/attempt_N/LOCAL_RANK/error.json`."""
    attempt = os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
    return os.path.dirname(os.path.abspath(attempt)) if os.path.basename(attempt).startswith("attempt_") else None
