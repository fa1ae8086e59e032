"""Conformance of collectives."""

import os

import numpy as np
import pytest

import opreg
from engines import needs_mpi
from opreg import communicator
from opreg.testing import conform
from opreg_ops import ge
from support import define_op, expect_call_error, expect_error

MEAN = """
types: {T: [float16, float32]}
inputs: {x: "T[N]"}
attrs:
  group: str
  size: {type: int, min: 1}
outputs: {y: "T[N]"}
effect: collective
"""


def compute_mean(x, *, group, size):
    if size != len(communicator().group(group)):
        raise opreg.CommError("size must count the group")
    return communicator().all_reduce(x, group) / size


@pytest.fixture(scope="module")
def op():
    return define_op(MEAN, compute_mean)


def compute_ring_mean(x, *, group, size, steps=None):
    """Compute a correct mean, with another summation order on each rank."""
    members = communicator().group(group)
    position, total, received = members.index(communicator().rank), x.astype("f4"), x
    for _ in range(size - 1 if steps is None else steps):
        communicator().send(received, members[(position + 1) % size])
        received = communicator().recv(x, members[position - 1])
        total += received
    return (total / size).astype(x.dtype)


@pytest.mark.parametrize(("ranks", "groups", "size"), [(4, None, 2), (5, None, 5), (6, 2, 3)])
def test_correct_kernel_passes_with_rank_count_attr(op, ranks, groups, size):
    report = conform(
        op, compute_ring_mean, ranks=ranks, groups=groups, level="quick", dims={"N": [4099]}
    )
    assert report.ok
    assert all("size must count the group" in skip.message for skip in report.skips)
    assert all(f"size={size}" in outcome.call for outcome in report.passed)
    assert {outcome.scenario for outcome in report.passed} >= {"empty", "strided"}
    assert 4099 in report.largest_sizes.values()


def return_local_input(x, *, group, size):
    return x.copy()


def ignore_group(x, *, group, size):
    return communicator().all_reduce(x, reduction="average")


def negate_on_last_rank(x, **attrs):
    y = compute_ring_mean(x, **attrs)
    return -y if communicator().rank == 3 else y


def mutate_input(x, **attrs):
    y = compute_ring_mean(x, **attrs)
    x *= communicator().rank != 1
    return y


def raise_on_one_rank(x, *, group, size):
    return compute_mean(x, group=group, size=size // (communicator().rank != 2))


def skip_collective(x, *, group, size):
    return compute_mean(x, group=group, size=size) if communicator().rank else x.copy()


def receive_without_send(x, *, group, size):
    return communicator().recv(x, communicator().rank ^ 1)


@pytest.mark.parametrize(
    ("kernel", "check", "message"),
    [
        (return_local_input, "numbers", "out of tolerance"),
        (ignore_group, "numbers", "out of tolerance"),
        (negate_on_last_rank, "numbers", "on rank 3, output 'y'"),
        (mutate_input, "inputs", "on rank 1, input 'x' was changed"),
        (raise_on_one_rank, "call", "on rank 2, a valid call raised"),
        (skip_collective, "call", "rank 0 called no further collective in case 0"),
        (receive_without_send, "call", "each waits for the other"),
    ],
)
def test_planted_bugs(op, kernel, check, message):
    (failure,) = conform(op, kernel, case=0).failures
    assert failure.check == check
    assert message in failure.message
    assert "x=float16[1]" in failure.call  # It was shrunk.


def test_moved_data_must_be_exact():
    def perturb_result(x):
        return np.nextafter(communicator().broadcast(x, root=0), np.inf)

    body = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}\neffect: collective\n"
    op = define_op(body + "moves_data: true", lambda x: communicator().broadcast(x, root=0))
    assert conform(op, perturb_result, case=0).failures
    assert conform(op, "numpy", case=0).ok


@needs_mpi
def test_process_engine_runs_all_cases_in_one_job_despite_failures(op, tmp_path):
    def compute_mean_with_mpi(x, *, group, size):
        from mpi4py import MPI

        (tmp_path / str(os.getpid())).touch()
        if x.dtype == np.float16 and x.size == 1:
            raise ValueError("not that")
        return (MPI.COMM_WORLD.allreduce(x.astype("f4")) / size).astype(x.dtype)

    report = conform(op, compute_mean_with_mpi, ranks=2, engine="mpi", level="quick")
    assert len(list(tmp_path.iterdir())) == 2
    assert len(report.passed) > 20
    assert report.failures
    assert all("x=float16[1]," in failure.call for failure in report.failures)


@needs_mpi
def test_kernel_crash_is_reported(op):
    report = conform(op, lambda x, **attrs: os._exit(9), ranks=1, engine="mpi", case=0)
    assert [failure.message for failure in report.failures] == [
        "the job failed: rank 0 exited with status 9"
    ]


def test_barrier_ignores_generated_timeouts():
    report = conform(ge.distribute_barrier, "numpy", ranks=2, level="quick")
    assert report.ok
    assert any("time_out=" in outcome.call for outcome in report.passed)


def test_cli_prints_replay_command_with_ranks(cli, write):
    write("mine.py", "def own(x):\n    return x.copy()\n")
    arguments = ["ccl.broadcast_from_worker0", "--kernel", "mine:own", "--ranks", "3"]
    status, out, _ = cli("conform", *arguments, "--case", "0", "--no-isolate")
    assert status == 1
    assert (
        "replay: opreg conform ccl.broadcast_from_worker0 --kernel mine:own --seed 0 --ranks 3"
        in out
    )
    assert cli("conform", *arguments[:-1], "1", "--case", "0", "--no-isolate")[0] == 0


def test_invalid_jobs_raise_and_stateful_ops_are_skipped(op, tmp_path):
    with expect_call_error("4 ranks do not form 3 equal groups"):
        conform(op, compute_ring_mean, groups=3)
    with expect_call_error("unknown engine 'mip'"):
        conform(op, compute_ring_mean, engine="mip")
    with expect_error(opreg.CallError, "a bundle is for one device"):
        opreg.testing.write_bundle(op, tmp_path / "bundle")
    stateful = define_op("inputs: {x: int8}\noutputs: {y: int8}\neffect: stateful", np.negative)
    assert "effect 'stateful'" in conform(stateful, "numpy").skips[0].message
