"""Detects whether mpiexec, srun or torchrun started this process."""

import os
import sys
from typing import NamedTuple, Protocol

from opreg.support.errors import CommError

_MPI_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # MPICH and srun's PMI-2; Open MPI.
_MPI_VARIABLE_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_")
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_is_detection_disabled = False


class LaunchedJob(NamedTuple):
    """The job in which a launcher started this process."""

    launcher: str
    engine: str
    world_size: int


class ProcessGroup(Protocol):
    """The part of `torch.distributed.ProcessGroup` that identifies a rank."""

    def rank(self) -> int: ...

    def size(self) -> int: ...


def detect_launched_job() -> LaunchedJob | None:
    """Return the job that this process belongs to, if any. A default process group counts."""
    if _is_detection_disabled:
        return None
    group = get_torch_default_group()
    try:
        # torchrun has priority, because a cluster may have started it with MPI.
        if all(name in os.environ for name in _TORCH_VARIABLES):
            world_size = int(os.environ["WORLD_SIZE"]) if group is None else group.size()
            return LaunchedJob("torchrun", "torch", world_size)
        if mpi_job := _detect_mpi_job():
            return mpi_job
    except ValueError as error:
        raise CommError(f"the launcher's environment has no valid world size: {error}") from None
    return None if group is None else LaunchedJob("torch.distributed", "torch", group.size())


def get_torch_default_group() -> ProcessGroup | None:
    """Return torch's default process group, or None. This never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    return distributed.group.WORLD if distributed and distributed.is_available() else None


def _detect_mpi_job() -> LaunchedJob | None:
    for name in _MPI_SIZE_VARIABLES:
        if name in os.environ:
            return LaunchedJob("mpiexec", "mpi", int(os.environ[name]))
    # PMIx exports a namespace, a rank and the server's address, but no world size. Slurm's task
    # count applies only to Slurm's own namespaces: other launchers start their daemons with srun.
    namespace = os.environ.get("PMIX_NAMESPACE", "")
    if namespace.startswith("slurm.pmix.") and "SLURM_STEP_NUM_TASKS" in os.environ:
        return LaunchedJob("srun", "mpi", int(os.environ["SLURM_STEP_NUM_TASKS"]))
    if not namespace or not any(name.startswith("PMIX_SERVER_URI") for name in os.environ):
        return None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        return LaunchedJob("a PMIx launcher", "mpi", mpi.COMM_WORLD.Get_size())
    raise CommError(
        f"a PMIx launcher started this process (PMIX_NAMESPACE={namespace}) without exporting the "
        "world size; import mpi4py.MPI first to join its job, or pass engine='threads'"
    )


def is_launcher_variable(name: str) -> bool:
    """Return True if the environment variable would identify a child process as a rank."""
    return name in _TORCH_VARIABLES or name.startswith(_MPI_VARIABLE_PREFIXES)


def disable_launcher_detection() -> None:
    """Keep a rank that `spawn` started, and its children, from joining that job a second time."""
    global _is_detection_disabled
    _is_detection_disabled = True
    for name in list(filter(is_launcher_variable, os.environ)):
        del os.environ[name]
