import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import opreg
from engines import (
    ENGINES,
    add_to_shared_job,
    every_engine,
    is_running,
    run_in_one_job,
    run_on_first_ranks,
)
from opreg import communicator
from opreg_ops import ccl
from support import expect_error, make_zeros

# For each: what ranks 0 and 2 call, what rank 1 calls, and what the error says of rank 1.
MISMATCHES = {
    "op": (ccl.allreduce, ccl.broadcast_from_worker0, "broadcast(float32[3], root=0)"),
    "dtype": (ccl.allreduce, lambda x: ccl.allreduce(x.view("i4")), "all_reduce(int32[3]"),
    "narrow dtype": (
        lambda x: ccl.allreduce(opreg.cast(x, "float16")),
        lambda x: ccl.allreduce(opreg.cast(x, "bfloat16")),
        "all_reduce(bfloat16[3]",
    ),
    "size": (
        ccl.allreduce,
        lambda x: ccl.allreduce(make_zeros(10**6)),
        "all_reduce(float32[1000000]",
    ),
    "shape": (ccl.allreduce, lambda x: ccl.allreduce(x[None]), "all_reduce(float32[1, 3]"),
    "attr": (
        ccl.allreduce,
        partial(ccl.allreduce, op_type="max"),
        "all_reduce(float32[3], reduction=max)",
    ),
    "attr without effect": (
        ccl.allreduce,
        partial(ccl.allreduce, in_group=False),
        "all_reduce(float32[3], reduction=sum) for ccl.allreduce(in_group=False)",
    ),
    "root": (
        lambda x: communicator().broadcast(x, root=0),
        lambda x: communicator().broadcast(x, root=1),
        "broadcast(float32[3], root=1)",
    ),
    "order": (
        lambda x: communicator().all_gather(x, (0, 1, 2)),
        lambda x: communicator().all_gather(x, (1, 0, 2)),
        "all_gather(float32[3], axis=0) in the order [1, 0, 2]",
    ),
    "even axis": (
        lambda x: communicator().all_gather(make_zeros(1, 2), uneven=True),
        lambda x: communicator().all_gather(make_zeros(2, 1), uneven=True),
        "all_gather(float32[?, 1]",
    ),
}


def call_mismatched(name, rank):
    return MISMATCHES[name][rank == 1](np.ones(3, "f4"))


get_results = add_to_shared_job(
    {name: partial(run_on_first_ranks, 3, 1, partial(call_mismatched, name)) for name in MISMATCHES}
    | {"after": partial(run_on_first_ranks, 3, 1, lambda rank: ccl.allreduce(rank))}
)


@every_engine
@pytest.mark.parametrize("name", MISMATCHES)
def test_mismatch_error_names_the_rank_on_every_member(engine, name):
    for error in get_results(engine)[name][:3]:
        assert isinstance(error, opreg.CommError)
        assert f"rank 1 called {MISMATCHES[name][2]}" in str(error)
        assert "but ranks 0 and 2 called" in str(error)


@every_engine
def test_collectives_work_after_a_mismatch(engine):
    assert get_results(engine)["after"] == [3, 3, 3, None]


def kill_this_rank():
    if threading.current_thread() is not threading.main_thread():
        sys.exit("a thread cannot be killed")
    os.kill(os.getpid(), signal.SIGKILL)


def block_rank():
    if threading.current_thread() is not threading.main_thread():
        return time.sleep(5)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return ctypes.PyDLL(None).sleep(100)  # It holds the GIL.


@every_engine
@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        (lambda: 1 / 0, 600, "rank 1 raised ZeroDivisionError"),
        (kill_this_rank, 600, r"rank 1 (was killed|raised SystemExit)"),
        (block_rank, 0.3, r"rank 1 did not call all_reduce.* within 0.3 s"),
    ],
    ids=["raises", "killed", "never arrives"],
)
def test_failure_ends_job_and_kills_all_processes(engine, fault, timeout, message, tmp_path):
    def run_rank(rank):
        if engine != "threads":
            helper = subprocess.Popen(["sleep", "1000"])
            (tmp_path / f"{rank}.pids").write_text(f"{os.getpid()} {os.getppid()} {helper.pid}")
        if rank == 1:
            return fault()
        try:
            return ccl.allreduce(make_zeros(10**5))
        except opreg.CommError as error:
            (tmp_path / "peer_error").write_text(str(error))
            raise

    with pytest.raises(opreg.CommError, match=message):
        opreg.spawn(run_rank, 2, engine=engine, timeout=timeout)
    assert "rank 1" in (tmp_path / "peer_error").read_text()
    pids = [int(pid) for file in tmp_path.glob("*.pids") for pid in file.read_text().split()]
    assert len(pids) == (0 if engine == "threads" else 6)
    assert not list(filter(is_running, pids))


def collect_errors(function, world_size, **options):
    """The distinct errors that the ranks get."""
    (results,) = run_in_one_job(options.pop("engine", "threads"), world_size, [function], **options)
    return {str(result) for result in results if isinstance(result, opreg.CommError)}


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_deadlock_is_detected_before_timeout(engine):
    def run_rank(rank):
        time.sleep(0.2 * (rank == 2))
        if rank == 0:
            return communicator().recv(make_zeros(1), 1)
        return communicator().barrier((rank, (rank + 1) % 3), call=f"pair {rank}")

    assert collect_errors(run_rank, 3, engine=engine, timeout=600) == {
        "rank 0 called recv(float32[1]), rank 1 called pair 1 and rank 2 called pair 2; "
        "each waits for the other"
    }


def test_slow_rank_is_not_reported_as_deadlock():
    def run_rank(rank):
        for step in range(3):
            time.sleep(0.12 * (rank == step))
            for pair in [(0, 1), (1, 2), (2, 0)]:
                if rank in pair:
                    communicator().barrier(pair)

    assert opreg.spawn(run_rank, 3) == [None] * 3


@pytest.mark.parametrize("late_rank", [0, 2])
def test_timeout_names_late_rank_whether_or_not_it_leads(late_rank):
    timed_out = threading.Event()

    def run_rank(rank):
        if rank == late_rank:
            return timed_out.wait()
        try:
            return communicator().barrier(timeout=0.2 if rank == 1 else 600)
        finally:
            timed_out.set()

    assert collect_errors(run_rank, 3) == {f"rank {late_rank} did not call barrier() within 0.2 s"}


def test_rank_that_arrives_after_timeout_raises():
    timed_out = threading.Event()

    def run_rank(rank):
        if rank == 0:
            timed_out.wait()
        with expect_error(opreg.CommError, "rank 0 did not call barrier() within 0.01 s"):
            communicator().barrier(timeout=0.01)
        timed_out.set()
        with expect_error(opreg.CommError, "rank 0 did not call barrier()"):
            communicator().send(make_zeros(1), 0)

    opreg.spawn(run_rank, 2)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ((1,), "rank 1 ended without sending for recv(float32[1])"),
        ("world", "ranks 1 and 2 ended without sending for recv(float32[1])"),
        ((0,), "rank 0 called recv(float32[1]), but has sent itself nothing"),
    ],
)
def test_recv_raises_when_no_sender_remains(sources, message):
    assert collect_errors(
        lambda rank: rank or communicator().recv_any(make_zeros(1), sources), 3
    ) == {message}


def test_message_is_received_after_sender_returns():
    def run_rank(rank):
        if rank == 2:
            return communicator().send(np.array(7), 0)
        time.sleep(0.05)
        return rank or communicator().recv_any(np.array(0))

    assert opreg.spawn(run_rank, 3)[0] == (2, 7)


def test_recv_times_out():
    def run_rank(rank):
        return time.sleep(0.5) if rank else communicator().recv(make_zeros(1), 1)

    assert collect_errors(run_rank, 2, timeout=0.1) == {
        "rank 1 did not send for recv(float32[1]) within 0.1 s"
    }
