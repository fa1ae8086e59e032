import os
import sys
import time
from functools import partial
from itertools import takewhile

import numpy as np
import psutil
import pytest

import opreg
from engines import (
    add_to_shared_job,
    every_engine,
    process_engines,
    run_in_one_job,
    run_on_first_ranks,
)
from opreg_ops import ccl, ge
from recorded import CCL_CASES, make_recorded_array
from support import T, expect_call_error, expect_error

CASES = {case["id"]: case for case in CCL_CASES}
UNEVEN = CASES.pop("allreduce/uneven_groups")


def get_world(case):
    return case["world"]["num_workers"], case["world"]["num_groups"]


def run_case(case, rank):
    return getattr(ccl, case["op"])(make_recorded_array(case["inputs"]["x"][rank]), **case["attrs"])


def run_traced(case, rank):
    x = make_recorded_array(case["inputs"]["x"][rank])
    op = partial(getattr(ccl, case["op"]), **case["attrs"])
    return opreg.trace(op, T(x.dtype, [f"d{axis}" for axis in range(x.ndim)]))(x)


def pass_barriers(rank):
    """Return the entry and exit times of a barrier of all ranks, then of one without rank 1."""
    x, times = np.zeros(1, opreg.numpy_dtype("int4")), []
    for info in (None, np.int32([1, 3, 0, 0, 0, -1, 1, 2, 0, 2, 3, -1])):
        time.sleep(0.05 * (rank == 2))
        entry_time = time.time()
        if info is None or rank != 1:
            assert ge.distribute_barrier(x, None, info, group="world", world_size=4) is x
            times.append((entry_time, time.time()))
    return times


def get_socket_addresses(test_process, rank):
    """Return the socket addresses of this rank, its supervisor and its launcher."""
    this = psutil.Process()
    ancestors = takewhile(lambda item: item.pid != test_process, [this, *this.parents()])
    sockets = [item for process in ancestors for item in process.net_connections("inet")]
    return {item.laddr.ip for item in sockets if item.laddr}


def sum_with_engine_libraries(rank):
    """Sum the ranks with each library that the engine initialized, as a kernel would."""
    sums = {}
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.COMM_WORLD.size > 1:
        sums["mpi"] = mpi.COMM_WORLD.allreduce(rank)
    if (torch := sys.modules.get("torch")) and torch.distributed.is_initialized():
        torch.distributed.all_reduce(total := torch.tensor(rank))
        sums["torch"] = total.item()
    return sums


get_outcomes = add_to_shared_job(
    {
        **{
            name: partial(run_on_first_ranks, *get_world(case), partial(run_case, case))
            for name, case in CASES.items()
        },
        "barriers": pass_barriers,
        "groups": lambda rank: ccl.allreduce(rank).item(),
        "own": sum_with_engine_libraries,
        "addresses": partial(get_socket_addresses, os.getpid()),
    }
)


def assert_as_recorded(case, results):
    if "error" in case:
        kind = (
            opreg.CommError if "differ" in case["id"] or "count" in case["id"] else opreg.CallError
        )
        assert [type(item) for item in results] == [kind] * get_world(case)[0]
    else:
        for result, expected in zip(results, case["outputs"], strict=True):
            np.testing.assert_array_equal(result, make_recorded_array(expected), strict=True)


@pytest.mark.parametrize("run", [run_case, run_traced])
@pytest.mark.parametrize("name", CASES)
def test_recorded_cases_on_threads(name, run):
    size, groups = get_world(CASES[name])
    (results,) = run_in_one_job("threads", size, [partial(run, CASES[name])], groups=groups)
    assert_as_recorded(CASES[name], results)


@process_engines
@pytest.mark.parametrize("name", CASES)
def test_recorded_cases_on_processes(engine, name):
    assert_as_recorded(CASES[name], get_outcomes(engine)[name][: get_world(CASES[name])[0]])


@every_engine
def test_allreduce_uses_equal_groups(engine):
    assert get_outcomes(engine)["groups"] == [1, 1, 5, 5]
    size, groups = get_world(UNEVEN)
    with expect_error(opreg.CommError, "3 ranks do not form 2 equal groups"):
        opreg.spawn(partial(run_case, UNEVEN), size, groups=groups, engine=engine)


def test_named_groups_do_not_change_the_default_group():
    assert opreg.spawn(ccl.allreduce, 3, groups={"pair": [0, 1]}) == [3, 3, 3]
    assert opreg.spawn(ccl.allreduce, 3, groups={"group": [[0, 2], [1]]}) == [2, 1, 2]


@every_engine
def test_barrier_blocks_until_all_ranks_arrive(engine):
    times = get_outcomes(engine)["barriers"]
    for round_index, ranks in enumerate([(0, 1, 2, 3), (0, 2, 3)]):
        entry_time, exit_times = zip(*(times[rank][round_index] for rank in ranks), strict=True)
        assert min(exit_times) >= max(entry_time)


@process_engines
def test_sockets_bind_only_to_loopback(engine):
    bound_addresses = set().union(*get_outcomes(engine)["addresses"])
    assert bound_addresses <= {"127.0.0.1", "::1"}
    assert bound_addresses or engine == "mpi"


@process_engines
def test_rank_can_call_the_engine_library_directly(engine):
    assert get_outcomes(engine)["own"] == [{engine: 6}] * 4


def test_result_types_and_dtype_constraints():
    x = T("bfloat16", ("N", 6))
    assert ccl.allgather.infer(x, num_workers=4) == T("bfloat16", ("4*N", 6))
    assert ccl.scatter_from_worker0.infer(x, num_workers=3, axis=-1) == T("bfloat16", ("N", 2))
    with expect_call_error("avg needs a float or complex dtype"):
        ccl.allreduce.infer(T("int32", (2,)), op_type="avg")
    with expect_call_error("complex numbers have no min or max"):
        ccl.allreduce.infer(T("complex64", (2,)), op_type="max")
    with expect_call_error("allgather: "):
        ccl.allgather.infer(T("float32", ()), num_workers=2)
