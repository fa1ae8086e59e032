"""Collectives of two ranks on each engine, beside gloo and mpi4py.

opreg compares the ranks' calls and allocates its result each time. The peers do neither: they
write into buffers that were made once.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

import opreg
from opreg_ops import ccl
from timing import Row, measure_best

RANKS, ROUNDS = 2, 7
SIZES = {"1 KiB": (1 << 10, 200), "16 MiB": (16 << 20, 5)}  # Bytes of input, and calls a round.
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
TARGETS = {
    ("all_reduce", "1 KiB", "mpi", "gloo"): 0.5,
    ("all_reduce", "16 MiB", "mpi", "gloo"): 0.5,
    ("all_reduce", "16 MiB", "mpi", "mpi4py"): 1.5,
}


def make_opreg_calls(x):
    communicator = opreg.communicator()
    return {
        "all_reduce": partial(ccl.allreduce, x),
        "all_gather": partial(ccl.allgather, x, num_workers=RANKS),
        "reduce_scatter": partial(communicator.reduce_scatter, x),
        "all_to_all": partial(communicator.all_to_all, x),
    }


def make_mpi4py_calls(x):
    from mpi4py.MPI import COMM_WORLD

    reduced, gathered, chunk = np.empty_like(x), np.tile(x, RANKS), x[::RANKS].copy()
    return {
        "all_reduce": partial(COMM_WORLD.Allreduce, x, reduced),
        "all_gather": partial(COMM_WORLD.Allgather, x, gathered),
        "reduce_scatter": partial(COMM_WORLD.Reduce_scatter_block, x, chunk),
        "all_to_all": partial(COMM_WORLD.Alltoall, x, reduced),
    }


def make_gloo_calls(x):
    import torch
    from torch import distributed

    x = torch.from_numpy(x)
    reduced, gathered, chunk = torch.zeros_like(x), x.repeat(RANKS), x[::RANKS].clone()
    return {
        "all_reduce": partial(distributed.all_reduce, torch.zeros_like(x)),
        "all_gather": partial(distributed.all_gather_single, gathered, x),
        "reduce_scatter": partial(distributed.reduce_scatter_single, chunk, x),
        "all_to_all": partial(distributed.all_to_all_single, reduced, x),
    }


def repeat_call(function, count):
    for _ in range(count):
        function()


def measure_collectives(libraries, rank):
    """For each collective and size, the seconds that a call takes with each library."""
    seconds = {}
    for size, (length, count) in SIZES.items():
        x = np.random.default_rng(rank).standard_normal(length // 4, np.float32)
        calls = [library(x) for library in libraries]
        for name in COLLECTIVES:
            best = measure_best(
                ROUNDS, *(partial(repeat_call, entry[name], count) for entry in calls)
            )
            seconds[name, size] = [entry / count for entry in best]
    return seconds


def measure_with_peers(directory, rank):
    """In the MPI engine's processes, so that all three take turns."""
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{directory}/store", world_size=RANKS, rank=rank)
    try:
        return measure_collectives([make_opreg_calls, make_gloo_calls, make_mpi4py_calls], rank)
    finally:
        distributed.destroy_process_group()


def measure_rows() -> Iterator[Row]:
    if not find_spec("mpi4py") or not find_spec("torch"):
        print("skipped the collectives: install mpi4py, mpich and torch", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as directory:
        seconds = {
            "mpi": opreg.spawn(partial(measure_with_peers, directory), RANKS, engine="mpi")[0]
        }
    for engine in ("torch", "threads"):
        seconds[engine] = opreg.spawn(
            partial(measure_collectives, [make_opreg_calls]), RANKS, engine=engine
        )[0]
    for name in COLLECTIVES:
        for size in SIZES:
            _, gloo, mpi4py = seconds["mpi"][name, size]
            pairings = [("mpi", "mpi4py", mpi4py), *((engine, "gloo", gloo) for engine in seconds)]
            for engine, peer, peer_seconds in pairings:
                opreg_seconds, target = (
                    seconds[engine][name, size][0],
                    TARGETS.get((name, size, engine, peer)),
                )
                yield Row(
                    f"{name} of {size}, engine {engine}", opreg_seconds, peer, peer_seconds, target
                )
