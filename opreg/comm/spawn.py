"""Starts the ranks of a job, or joins the job that a launcher has started."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from inspect import iscoroutinefunction
from typing import cast

from opreg.comm.communicator import Communicator, current_communicator
from opreg.comm.engines import ENGINES, THREADS
from opreg.comm.job import DEFAULT_TIMEOUT, Job, convert_numpy_values, make_group_table
from opreg.comm.launchers import LaunchedJob, detect_launched_job
from opreg.comm.runners import threads
from opreg.model.limits import MAX_RANKS
from opreg.support.errors import CommError
from opreg.support.messages import format_unknown_name, truncate_repr

_MAX_TIMEOUT_SECONDS = 1e9  # Python's locks reject much larger timeouts.

# These are imported on first use, because they import cloudpickle and subprocess.
_LAUNCHED_RUNNER = "opreg.comm.runners.launched"
_PROCESS_RUNNER = "opreg.comm.runners.processes"


def spawn[Result](
    function: Callable[[int], Result],
    world_size: int | None = None,
    *,
    groups: int | Mapping[str, Sequence[int] | Sequence[Sequence[int]]] = 1,
    engine: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[Result]:
    """Run `function(rank)` on each rank of a job, in the caller's `opreg.backend` scope.

    In a script that mpiexec, srun or torchrun has started, the ranks are that job's processes,
    unless `engine` is "threads".

    Args:
        function: The program of one rank.
        world_size: The number of ranks. Under a launcher it defaults to the launcher's.
        groups: The groups besides "world". A number G creates G equal groups of consecutive ranks,
            named "group". A mapping gives each name a list of ranks, or several disjoint lists of
            which a rank sees its own.
        engine: "threads" (the default), or "mpi" or "torch" for local processes.
        timeout: The maximum time that a collective waits, in seconds.

    Returns:
        The result of each rank, by rank.

    Raises:
        CommError: An argument is invalid, the ranks cannot be started, or a rank raised or died.
            In the last case the other ranks also get a CommError from their collectives.
    """
    if not callable(function):
        raise CommError(f"spawn: expected a function of the rank, got {truncate_repr(function)}")
    if engine is not None and engine not in ENGINES:
        raise CommError(f"spawn: {format_unknown_name('engine', engine, ENGINES)}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise CommError(f"spawn: timeout must be a positive number, got {truncate_repr(timeout)}")
    if iscoroutinefunction(function):
        raise CommError("spawn: the function cannot be async; call asyncio.run inside a plain one")
    requested_size = convert_numpy_values(world_size)
    launched = _find_job_to_join(engine, requested_size)
    size = launched.world_size if launched else requested_size
    if type(size) is not int or not 1 <= size <= MAX_RANKS:
        raise CommError(f"spawn: world_size must be 1 to {MAX_RANKS}, got {truncate_repr(size)}")
    job = Job(function, size, make_group_table(groups, size), min(timeout, _MAX_TIMEOUT_SECONDS))
    if launched:
        results = import_module(_LAUNCHED_RUNNER).run_job(job, launched)
    elif engine in (None, THREADS):
        results = threads.run_job(job)
    else:
        results = import_module(_PROCESS_RUNNER).run_job(job, engine)
    return cast("list[Result]", results)


def _find_job_to_join(engine: str | None, world_size: object) -> LaunchedJob | None:
    """Return the launcher's job, or None to start a new one. Raise if the arguments conflict."""
    launched = None if engine == THREADS or current_communicator.get() else detect_launched_job()
    # Clusters start even a single process through a launcher.
    if launched is None or (launched.world_size == 1 and world_size is not None):
        return None
    conflict = f"{launched.launcher} started this process as one of {launched.world_size}"
    if engine not in (None, launched.engine):
        raise CommError(f"spawn: engine is {engine!r}, but {conflict}")
    if world_size not in (None, launched.world_size):
        hint = "pass engine='threads' for a job inside each process"
        raise CommError(f"spawn: world_size is {truncate_repr(world_size)}, but {conflict}; {hint}")
    return launched


def communicator() -> Communicator:
    """Return the communicator of the running rank.

    Outside `spawn`, a script that mpiexec, srun or torchrun has started joins that job.

    Returns:
        The communicator.

    Raises:
        CommError: The calling thread is not a rank, or the launcher's job cannot be joined.
    """
    if current := current_communicator.get():
        return current
    if launched := detect_launched_job():
        current = import_module(_LAUNCHED_RUNNER).get_script_communicator(launched)
    if current is None:
        raise CommError("this thread is not a rank of a job; run it inside opreg.spawn")
    return current
