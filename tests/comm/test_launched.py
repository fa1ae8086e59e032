"""Scripts that mpiexec or torchrun has started."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import opreg
from engines import needs_mpi, process_engines, wait_until_exited
from opreg.comm.runners.processes import find_gforker, make_local_environment
from support import expect_error

START = """
    import os, sys, time
    import numpy as np
    import opreg
    from opreg_ops import ccl

    with open("pids", "a") as file:
        file.write(f"{os.getpid()} ")
"""


@pytest.fixture
def launch_script(write, tmp_path):
    """Runs a script on two ranks, with nothing listening beyond loopback."""

    def launch_script(engine, body):
        script = [sys.executable, write("script.py", START + body)]
        environment = make_local_environment(engine)
        if engine == "mpi":
            command = [find_gforker(), "-n", "2", *script]
        else:
            from torch.distributed import TCPStore

            # torchrun's own store would listen on every interface, so the ranks get this one.
            listener = socket.create_server(("127.0.0.1", 0))
            host, port = listener.getsockname()
            launch_script.store = TCPStore(
                host, port, is_master=True, master_listen_fd=listener.detach()
            )
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            command = [
                *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
                *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=test"),
                *(f"--rdzv-endpoint={tmp_path}/rendezvous", f"--local-addr={host}", "--no-python"),
                *(f"--log-dir={tmp_path}/logs", "env", "TORCHELASTIC_USE_AGENT_STORE=True"),
                *(f"MASTER_ADDR={host}", f"MASTER_PORT={port}", *script),
            ]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=120
        )
        pids = list(map(int, (tmp_path / "pids").read_text().split()))
        assert len(pids) == 2
        wait_until_exited(pids)  # gforker does not wait for those that it kills.
        return process

    yield launch_script
    launch_script.store = None


@process_engines
def test_launched_script_joins_job(launch_script, engine):
    body = """
    def run_rank(rank):
        opreg.communicator().send(np.array("never received"), 1 - rank)
        return os.getpid(), ccl.allreduce(np.full(100_000, rank + 1.0))[-1]

    def exchange_ranks(rank):
        opreg.communicator().send(np.array(rank), 1 - rank)
        return opreg.communicator().recv(np.array(0), 1 - rank), ccl.allreduce(rank + 1)

    def call_from_thread(rank):
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            return str(pool.submit(ccl.allreduce, 1).exception())

    pids, sums = zip(*opreg.spawn(run_rank, 2))
    assert len(set(pids)) == 2 and os.getpid() in pids and sums == (3, 3)
    assert opreg.spawn(exchange_ranks, groups=2) == [(1, 1), (0, 2)]
    assert opreg.spawn(lambda rank: os.getpid(), 3, engine="threads") == [os.getpid()] * 3
    assert all("not a rank of a job" in text for text in opreg.spawn(call_from_thread, groups=2))
    rank = opreg.communicator().rank
    sys.stdout.write(f"{rank} {ccl.allgather(np.array([rank]), num_workers=2)}\\n")
    if "mpi4py" in sys.modules:
        sys.modules["mpi4py.MPI"].Finalize()
    time.sleep(0.3 * rank)
    """
    process = launch_script(engine, body)
    assert process.returncode == 0, process.stderr
    assert sorted(process.stdout.splitlines()) == ["0 [0 1]", "1 [0 1]"]


@process_engines
def test_caught_timeout_still_fails_launched_job(launch_script, engine):
    body = """
    try:
        opreg.spawn(lambda rank: time.sleep(1000) if rank else ccl.allreduce(1), timeout=0.3)
    except opreg.CommError:
        pass
    """
    process = launch_script(engine, body)
    assert process.returncode != 0
    assert "rank 1 did not call all_reduce" in process.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ccl.allreduce(1 // opreg.communicator().rank)", "rank 0 raised ZeroDivisionError"),
        (
            "opreg.spawn(lambda rank: rank or ccl.allreduce(1))",
            "rank 1 called no further collective",
        ),
    ],
)
def test_early_exit_of_a_rank_fails_launched_job(launch_script, body, message):
    process = launch_script("mpi", f"    {body}\n")
    assert process.returncode != 0
    assert message in process.stderr


def test_arguments_that_conflict_with_launcher_raise(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    with expect_error(
        opreg.CommError, "world_size is 2, but mpiexec started this process as one of 4"
    ):
        opreg.spawn(print, 2)
    with expect_error(opreg.CommError, "engine is 'torch', but mpiexec started"):
        opreg.spawn(print, 4, engine="torch")
    monkeypatch.setenv("PMI_SIZE", "1")
    assert opreg.spawn(str, 2) == ["0", "1"]


def test_srun_with_pmix_is_a_launcher(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert opreg.spawn(str, 2) == ["0", "1"]  # Without PMIx, the tasks are independent.
    monkeypatch.setenv("PMIX_NAMESPACE", "slurm.pmix.17.0")
    with expect_error(opreg.CommError, "world_size is 2", "this process as one of 4"):
        opreg.spawn(print, 2)


def test_pmix_launcher_without_a_world_size_needs_initialized_mpi(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")  # Counts the launcher's daemons.
    monkeypatch.setenv("PMIX_NAMESPACE", "prterun-node-1@1")
    monkeypatch.setenv("PMIX_SERVER_URI4", "")
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    with expect_error(opreg.CommError, "without exporting the world size"):
        opreg.spawn(print, 2)
    assert opreg.spawn(str, 2, engine="threads") == ["0", "1"]
    world = SimpleNamespace(Get_size=lambda: 8)
    mpi = SimpleNamespace(Is_initialized=lambda: True, Is_finalized=lambda: False, COMM_WORLD=world)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi)
    with expect_error(opreg.CommError, "this process as one of 8"):
        opreg.spawn(print, 2)


def test_ranks_follow_a_reinitialized_default_group(write, tmp_path):
    body = """
    import torch.distributed as dist

    index, communicators = int(sys.argv[1]), []
    store = dist.FileStore("store", -1)
    for name, rank, size in [("a", index, 2), ("b", 1 - index, 2), (f"c{index}", 0, 1)]:
        prefixed = dist.PrefixStore(name, store)
        dist.init_process_group("gloo", store=prefixed, rank=rank, world_size=size)
        communicators.append(opreg.communicator())
        assert (communicators[-1].rank, communicators[-1].world_size) == (rank, size)
        assert ccl.allgather(np.int32([rank]), num_workers=size).tolist() == list(range(size))
        assert opreg.spawn(lambda _: rank) == list(range(size))
        dist.destroy_process_group()
    try:
        communicators[0].barrier()
    except opreg.CommError as error:
        print(error)
    """
    command = [sys.executable, write("script.py", START + body)]
    options = {"env": make_local_environment("torch"), "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        for process in processes:
            assert "was replaced" in process.communicate(timeout=120)[0]
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()
