"""For tests that run on every engine.

    outcomes = in_shared_job({"sum": ccl.allreduce})

    @every_engine
    def test_sum(engine):
        assert outcomes(engine)["sum"] == [1, 1, 5, 5]

Starting processes is slow, so `run_all` runs many functions in one job, and `in_shared_job` those
of all the test modules that have been collected.
"""

import time
from functools import cache
from importlib.util import find_spec

import psutil
import pytest

import opreg
from opreg.comm.communicator import current_communicator
from opreg.comm.job import make_group_table

needs_mpi = pytest.mark.skipif(not find_spec("mpi4py"), reason="needs mpi4py")
PROCESS_ENGINES = [pytest.param("mpi", marks=needs_mpi), "torch"]
ENGINES = ["threads", *PROCESS_ENGINES]
every_engine = pytest.mark.parametrize("engine", ENGINES)
process_engines = pytest.mark.parametrize("engine", PROCESS_ENGINES)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_exited(pids):
    """Wait up to 10 s, because a killed process does not exit immediately."""
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_in_one_job(engine, world_size, functions, **options):
    """Run all functions in one job. Return each one's result or opreg error, by rank.

    The job continues after an error that all members of a collective get, such as a call mismatch.
    """

    def call_catching_errors(function, rank):
        try:
            return function(rank)
        except opreg.OpregError as error:
            return error

    def run_rank(rank):
        return [call_catching_errors(function, rank) for function in functions]

    options.setdefault("timeout", 60)
    by_rank = opreg.spawn(run_rank, world_size, engine=engine, **options)
    return [list(results) for results in zip(*by_rank, strict=True)]


_shared_functions = []


@cache
def _run_shared_job(engine):
    return run_in_one_job(engine, 4, _shared_functions, groups=2)


def add_to_shared_job(functions):
    """Add named functions, on import, to each engine's job of 4 ranks in 2 groups.

    Returns a function of the engine, which gives what `run_all` would, by name.
    """
    start = len(_shared_functions)
    _shared_functions.extend(functions.values())
    return lambda engine: dict(zip(functions, _run_shared_job(engine)[start:], strict=False))


def run_on_first_ranks(world_size, groups, function, rank):
    """Run a function as a smaller job inside this one."""
    if rank >= world_size:
        return None
    link = opreg.communicator().channel
    token = current_communicator.set(opreg.Communicator(link, make_group_table(groups, world_size)))
    try:
        return function(rank)
    finally:
        current_communicator.reset(token)
