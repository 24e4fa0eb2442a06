"""Reads this process's rank from the variables that torchrun, accelerate, srun or mpirun set."""

import os
import re
import subprocess
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from burnish.errors import BurnishError

_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID")
_PORTS = range(20000, 30000)  # These are below Linux's ephemeral ports.

# These are each launcher's variables for the rank, world size, local rank and local world size.
_OPEN_MPI, _MVAPICH = (
    tuple(f"{prefix}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    for prefix in ("OMPI", "MV2")
)
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")  # MPICH and Intel MPI
_OTHER_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
    tuple(f"JSM_NAMESPACE_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    # These launchers do not set the world size, so the user must.
    ("PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("PMI_ID", "WORLD_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    *((rank, "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE") for rank in ("PMIX_RANK", "ALPS_APP_PE")),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def current_launch() -> Launch:
    """Returns this process's ranks, even if a script initialised torch.distributed without a launcher."""
    launch = read_launch(os.environ)
    distributed = sys.modules.get("torch.distributed")
    if launch.size == 1 and distributed and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
        return Launch(rank, size, rank, size)
    return launch


def read_launch(environment: Mapping[str, str]) -> Launch:
    """Checks torchrun's variables first, then mpirun's, since both often run inside srun."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return _read(environment, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    for names in (_OPEN_MPI, _MVAPICH):
        if names[0] in environment:
            return _read(environment, *names)
    # srun may set PMI_RANK too, but then Slurm's own variables are more complete.
    if "PMI_RANK" in environment and "MPI_LOCALRANKID" in environment:
        return _read(environment, *_HYDRA)
    if "SLURM_STEP_NUM_TASKS" in environment:
        return _read(
            environment, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
        )
    # A batch script's own shell sees the job's task count, but is not one of the tasks.
    if "SLURM_PROCID" in environment and environment.get("ENVIRONMENT") != "BATCH":
        return _read(environment, "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_TASKS_PER_NODE")
    for names in _OTHER_LAUNCHERS:
        if names[0] in environment:
            return _read(environment, *names)
    if environment.get("LOCAL_RANK", "0") not in ("", "0", "-1") and "WORLD_SIZE" in environment:
        raise BurnishError(
            "The variables LOCAL_RANK and WORLD_SIZE show several processes, but not which one this is. "
            "Set RANK in each, or start them with torchrun."
        )
    return Launch()


def _read(environment: Mapping[str, str], *names: str) -> Launch:
    def number(name: str, default: int) -> int:
        # Slurm writes the tasks of each node as "8(x2),4".
        found = re.fullmatch(r"(\d+)([(,].*)?", environment.get(name, str(default)))
        if found is None:
            raise BurnishError(f"The variable {name} is {environment[name]!r}, but must be a whole number.")
        return int(found[1])

    rank, size = number(names[0], 0), number(names[1], 1)
    if rank >= size and names[1] not in environment:
        raise BurnishError(
            f"The variable {names[0]} is {rank}, so this is one of several processes, but nothing says how "
            f"many. Set {names[1]} to their number, or start them with torchrun."
        )
    if rank >= size:
        raise BurnishError(f"The variable {names[0]} is {rank}, but must be below {names[1]}, {size}.")
    return Launch(rank, size, number(names[2], rank), number(names[3], size))


def cores_per_rank(ranks_on_machine: int) -> int:
    return max((os.cpu_count() or 1) // ranks_on_machine, 1)


def rendezvous_address(launch: Launch, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns MASTER_ADDR and MASTER_PORT, which srun and mpirun do not set."""
    job = "".join(environment.get(name, "") for name in _JOB_NAMES)
    port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    return {
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_machine(launch, environment),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def _first_machine(launch: Launch, environment: Mapping[str, str]) -> str:
    if launch.local_size == launch.size:
        return "127.0.0.1"
    advice = "Set MASTER_ADDR to the name of rank 0's machine, as in `mpirun -x MASTER_ADDR=$(hostname)`."
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    if not nodes:
        raise BurnishError(f"The ranks are on several machines, and no rendezvous address is set. {advice}")
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise BurnishError(f"scontrol cannot list the job's machines ({error}). {advice}") from error
