import threading
import time

import numpy as np
import pytest

import opreg
from opreg.model.dtypes import DTYPES
from opreg_ops import ge
from support import T, expect_call_error, expect_error, make_zeros

ACCEPTED = """bfloat16 float16 float32 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
float8_e5m2 float8_e4m3fn float4_e1m2 float4_e2m1fn hifloat8 int4"""
WITHOUT_RANK_1 = np.int32([1, 3, 0, 0, 0, -1, 1, 2, 0, 2, 3, -1])


def call_barrier(*inputs, group="world", world_size=4):
    return ge.distribute_barrier(make_zeros(1), *inputs, group=group, world_size=world_size)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exactly_18_dtypes_are_accepted_and_returned_unchanged(dtype):
    if dtype not in ACCEPTED.split():
        with expect_call_error(f"got {dtype}"):
            ge.distribute_barrier.infer(T(dtype), group="world", world_size=2)
        return
    x = np.frombuffer(bytes(range(16)), opreg.numpy_dtype(dtype))
    results = opreg.spawn(lambda _: ge.distribute_barrier(x, group="world", world_size=2), 2)
    assert all(result is x for result in results)


@pytest.mark.parametrize("traced", [False, True])
def test_barrier_blocks_until_all_ranks_arrive(traced):
    def wait_at_barrier(x):
        ge.distribute_barrier(x, group="world", world_size=4)

    call = opreg.trace(wait_at_barrier, T("float32")) if traced else wait_at_barrier
    arrived = []

    def on_rank(rank):
        counts = []
        for _ in range(3):
            time.sleep(0.01 * rank)
            arrived.append(rank)
            call(make_zeros(1))
            counts.append(len(arrived))
        return counts

    for counts in opreg.spawn(on_rank, 4):
        assert all(count >= minimum for count, minimum in zip(counts, (4, 8, 12), strict=True))


def test_a_removed_rank_is_not_waited_for_and_does_not_wait():
    arrived = []

    def on_rank(rank):
        time.sleep(0.05 * (rank == 3))
        arrived.append(rank)
        call_barrier(None, WITHOUT_RANK_1)
        return 3 in arrived

    assert opreg.spawn(lambda rank: rank == 1 or on_rank(rank), 4) == [True] * 4
    assert (
        opreg.spawn(lambda rank: rank != 1 or call_barrier(None, WITHOUT_RANK_1).size, 4) == [1] * 4
    )


def test_elastic_info_counts_ranks_within_the_group_and_can_be_off():
    groups = {"ep": [4, 3, 2, 1]}
    opreg.spawn(
        lambda r: r in (0, 3) or call_barrier(None, WITHOUT_RANK_1, group="ep"), 5, groups=groups
    )
    disabled = np.int32([0, *WITHOUT_RANK_1[1:]])
    with expect_error(opreg.CommError, "rank 1 ended without calling DistributeBarrier"):
        opreg.spawn(lambda rank: rank == 1 or call_barrier(None, disabled), 4)


def test_mismatched_active_ranks_report_a_deadlock():
    with expect_error(opreg.CommError, "each waits for the other"):
        opreg.spawn(lambda rank: call_barrier(None, WITHOUT_RANK_1 if rank > 1 else None), 4)


@pytest.mark.parametrize(
    ("time_out", "job_timeout"),
    [(np.int32([50_000]), 600), (np.int32([0]), 0.05), (None, 0.05), (np.int32([10**9]), 0.05)],
)
def test_time_out_is_in_microseconds_and_capped_by_the_job_timeout(time_out, job_timeout):
    timed_out = threading.Event()

    def on_rank(rank):
        if rank == 1:
            return timed_out.wait()
        try:
            return call_barrier(time_out, world_size=2)
        finally:
            timed_out.set()

    with expect_error(opreg.CommError, "rank 1 did not call DistributeBarrier", "within 0.05 s"):
        opreg.spawn(on_rank, 2, timeout=job_timeout)


def test_invalid_arguments_are_rejected():
    with expect_call_error("'time_out' must be int32, got int64"):
        call_barrier(np.int64([1]))
    with expect_call_error("[4 + 2 * world_size], where world_size = 4; got [8]"):
        call_barrier(None, make_zeros(8, dtype="int32"))
    with expect_call_error("counts 2 active ranks, but its first map keeps 3"):
        call_barrier(None, np.int32([1, 2, *WITHOUT_RANK_1[2:]]))
    with expect_call_error("must be inverses"):
        call_barrier(None, np.int32([*WITHOUT_RANK_1[:8], 0, 1, 2, -1]))
    with expect_call_error("1 to 127 bytes"):
        call_barrier(group="组" * 43)
    with opreg.backend(target="ascend910_93"), expect_call_error("2 <= world_size <= 384"):
        call_barrier(world_size=385)
    with expect_error(opreg.CommError, "run it inside opreg.spawn"):
        call_barrier()
    with expect_error(opreg.CommError, "world_size is 4, but group 'world' has 2"):
        opreg.spawn(lambda rank: call_barrier(), 2)
