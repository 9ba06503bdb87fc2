"""What torchrun, srun and mpirun tell a process through its environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from autopar.base.errors import OptionError


class _LauncherVariables(NamedTuple):
    """The names of a launcher's environment variables."""

    name: str
    rank: str
    ranks: str
    local_rank: str
    ranks_on_host: str


# mpirun inside an allocation starts its own helpers with srun, so it comes first.
_LAUNCHERS = (
    _LauncherVariables("mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _LauncherVariables("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _LauncherVariables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


def translate_launcher() -> None:
    """Give a process that srun or mpirun started the variables that torchrun would have."""
    env = os.environ
    found = [each for each in _LAUNCHERS if each.rank in env and each.ranks in env]
    # srun may set MPI's rank and size too, but not the rest.
    launcher = max(found, key=lambda each: each.local_rank in env, default=None)
    if is_launched() or (launcher and int(env[launcher.ranks]) == 1):
        return
    if launcher is None:
        if "SLURM_PROCID" in env and int(env.get("SLURM_NTASKS", 1)) > 1:
            raise OptionError(
                f"SLURM gave this job {env['SLURM_NTASKS']} tasks, but this process is not a task of srun, and would "
                "train alone. Start the script with srun or torchrun; for one rank, set RANK=0 WORLD_SIZE=1."
            )
        return
    ranks = env[launcher.ranks]
    # SLURM lists the tasks of all hosts, as in "8(x4)".
    on_host = re.fullmatch(r"(\d+)(\(x\d+\))?", env.get(launcher.ranks_on_host, ""))
    if "MASTER_ADDR" not in env and not (on_host and on_host[1] == ranks):
        raise OptionError(
            f"{launcher.name} started {ranks} ranks, which need an address to meet at. "
            "Set MASTER_ADDR to the host of rank 0, and MASTER_PORT to a free port there."
        )
    env.update(RANK=env[launcher.rank], WORLD_SIZE=ranks)
    env.setdefault("LOCAL_RANK", env.get(launcher.local_rank, env[launcher.rank]))
    env.setdefault("LOCAL_WORLD_SIZE", on_host[1] if on_host else ranks)
    env.setdefault("MASTER_ADDR", "127.0.0.1")
    env.setdefault("MASTER_PORT", str(20_000 + int(env.get("SLURM_JOB_ID", 9500)) % 10_000))


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launchers_host(rank: int) -> int:
    return rank // int(os.environ.get("LOCAL_WORLD_SIZE", rank + 1))
