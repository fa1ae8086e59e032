"""Ranks as processes. What the engines share is tested on MPI, which starts fastest."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import opreg
from engines import needs_mpi, run_in_one_job, wait_until_exited
from opreg_ops import relax
from support import T, define_op, expect_error

pytestmark = needs_mpi

SCRIPT = """
    import dataclasses, os, sys
    import numpy as np
    import opreg
    from opreg_ops import ccl, relax

    @dataclasses.dataclass
    class Result:
        values: list

    @opreg.reg_op("script.Scale").input("x", "float32[N]").output("y", "float32[N]")
    def scale(x):
        return x * factor

    @relax.flip.kernel("npu")
    def flip_on_npu(x, *, axis):
        return x[::-1] + 100

    factor, loaded = 3, opreg.load("defs/ops.yaml")
    opreg.load("defs/private.py")

    def run_rank(rank):
        x = ccl.allgather(np.float32([rank + 1]), num_workers=2)
        print("rank", rank, "of", sys.argv[1])
        os.unclosed = open(f"unclosed{rank}", "w")
        os.unclosed.write("flushed at exit")
        ops = [scale, opreg.get("script.Scale"), loaded.negate, opreg.get("private.Square")]
        assert ops[0] is ops[1]
        return Result([op(x).tolist() for op in ops] + [relax.flip(x, axis=0).tolist()])

    with opreg.backend("npu", fallback=True):
        results = opreg.spawn(run_rank, 2, engine="mpi")
    assert results == [Result([[3, 6], [3, 6], [-1, -2], [1, 4], [102, 101]])] * 2, results
"""


def test_script_without_main_guard_sends_its_ops_and_backend_scope(write):
    write("defs/kernels.py", "def negate(x):\n    return -x\n")
    write(
        "defs/ops.yaml",
        """
        dialect: acme
        ops:
          Negate: {inputs: {x: float32}, outputs: {y: float32}, reference: "kernels:negate"}
        """,
    )
    write(
        "defs/private.py",
        """
        import opreg

        def product(a, b):
            return a * b

        @opreg.reg_op("private.Square").input("x", "float32").output("y", "float32")
        def square(x):
            return product(x, x)
        """,
    )
    command = [sys.executable, write("script.py", SCRIPT), "two"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    assert sorted(process.stdout.splitlines()) == ["rank 0 of two", "rank 1 of two"]
    with open("unclosed1") as file:
        assert file.read() == "flushed at exit"


def test_graphs_op_classes_and_named_results_are_serialized():
    op = define_op(
        "inputs: {x: 'float32[N]'}\noutputs: {low: 'float32[N]', high: 'float32[N]'}",
        lambda x: (x - 1, x + 1),
    )
    node_class = op.operator.node_class
    graph = opreg.trace(
        lambda x: relax.concat([op(x).low, node_class(x).high]), T("float32", ["N"])
    )
    x = np.float32([5])
    assert graph(x).tolist() == [4, 6]  # The compiled code must not prevent pickling.
    lock = threading.Lock()
    spec = opreg.reg_op("unserializable.Op").input("x", "float32").output("y", "float32")
    spec(lambda x: lock and x)
    user_gelu = (
        opreg.reg_op("ge.Gelu").input("x", "float32").output("y", "float32")(lambda x: x * 9)
    )
    gelu_graph = opreg.trace(user_gelu, x)
    graph_results, traced, named_results, unserializable, nested, same_name = run_in_one_job(
        "mpi",
        2,
        [
            lambda rank: graph(x + rank).tolist(),
            lambda rank: opreg.trace(lambda v: node_class(v).high, T("float32", [1]))(x).item(),
            lambda rank: op(x),
            lambda rank: opreg.get("unserializable.Op"),
            lambda rank: opreg.spawn(lambda inner: opreg.communicator().world_size, 3),
            lambda rank: [user_gelu(x).item(), gelu_graph(x).item()],
        ],
    )
    assert (graph_results, traced, nested) == ([[4, 6], [5, 7]], [6, 6], [[3, 3, 3]] * 2)
    assert same_name == [[45, 45]] * 2
    assert (named_results[1].low, named_results[1].high) == (4, 6)
    assert "op unserializable.Op could not be sent to the worker process" in str(unserializable[0])


def test_long_message_progresses_while_sender_computes(tmp_path, monkeypatch):
    monkeypatch.setenv("MPIR_CVAR_CH4_CMA_ENABLE", "0")  # As in containers that forbid it.

    def run_rank(rank):
        x = np.arange(10**6)
        if rank == 1:
            total = opreg.communicator().recv(x, 0).sum()
            (tmp_path / "received").touch()
            return total
        opreg.communicator().send(x, 1)
        deadline = time.monotonic() + 30
        while not (tmp_path / "received").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return (tmp_path / "received").exists()

    assert opreg.spawn(run_rank, 2, engine="mpi") == [True, 499_999_500_000]


def test_long_messages_and_arrays_are_sent_in_chunks(monkeypatch):
    # A job that is started from a task of a PMIx launcher must not inherit its variables.
    monkeypatch.setenv("PMIX_NAMESPACE", "slurm.pmix.1.0")
    monkeypatch.setenv("PMIX_RANK", "0")

    def run_rank(rank):
        from opreg.comm.transports import mpi

        communicator, sizes = opreg.communicator(), []
        transport = communicator.channel._transport
        world = transport._world

        class RecordingWorld:
            def __getattr__(self, name):
                return getattr(world, name)

            def Isend(self, buffer, *arguments):
                sizes.append(len(buffer))
                return world.Isend(buffer, *arguments)

        mpi._MAX_SEND_BYTES, transport._world = 1000, RecordingWorld()
        arrays = [np.arange(size, dtype=np.uint8) for size in (5000, 1, *range(800, 1000), 2**18)]
        for x in arrays:
            communicator.send(x, 1 - rank)
        for x in arrays:
            np.testing.assert_array_equal(communicator.recv(x, 1 - rank), x)
        for x in (arrays[0], arrays[-1]):
            np.testing.assert_array_equal(communicator.all_gather(x), np.tile(x, 2))
        return max(sizes)

    assert opreg.spawn(run_rank, 2, engine="mpi") == [1000, 1000]


def test_backend_that_cannot_be_serialized_is_not_replaced():
    backend = opreg.Backend("locked")
    backend.lock = threading.Lock()
    opreg.register_backend(backend)
    op = define_op("inputs: {x: int64}\noutputs: {y: int64}", np.negative)
    op.kernel("locked")(np.positive)
    with opreg.backend("locked"), expect_error(opreg.CommError, "'locked'", "could not be sent"):
        opreg.spawn(lambda rank: op(np.array([1])), 1, engine="mpi")


def test_unserializable_function_or_result_raises():
    lock = threading.Lock()
    with expect_error(
        opreg.CommError, "the function, or something that it uses, cannot be sent", "lock"
    ):
        opreg.spawn(lambda rank: lock, 2, engine="mpi")
    with expect_error(opreg.CommError, "the result of rank 1 cannot be sent to another process"):
        opreg.spawn(lambda rank: rank and threading.Lock(), 2, engine="mpi")


def test_cause_includes_worker_traceback():
    class KeywordOnlyError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    def raise_error(rank):
        raise KeyError("k") if rank else KeywordOnlyError(code=7)

    with expect_error(opreg.CommError, "rank 1 raised KeyError") as error:
        opreg.spawn(lambda rank: rank and raise_error(rank), 2, engine="mpi")
    assert isinstance(error.value.__cause__, KeyError)
    assert ", in raise_error\n" in error.value.__cause__.__notes__[0]
    with expect_error(opreg.CommError, "rank 0 raised KeywordOnlyError: code 7"):
        opreg.spawn(raise_error, 1, engine="mpi")


def test_missing_library_or_launcher_raises(monkeypatch):
    monkeypatch.setattr("opreg.comm.runners.processes.find_gforker", lambda: "false")
    with expect_error(opreg.CommError, "the launcher of rank 0 has ended"):
        opreg.spawn(print, 2, engine="mpi")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with expect_error(
        opreg.CommError, "mpi4py is not installed; install opreg with its extra `mpi`"
    ):
        opreg.spawn(print, 2, engine="mpi")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_are_killed_with_parent(write, signal_number):
    script = """
        import ctypes, opreg, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        opreg.spawn(lambda rank: print("up") or ctypes.PyDLL(None).sleep(100), 2, engine="mpi")
    """
    command = [sys.executable, write("script.py", script)]
    pipe, environment = subprocess.PIPE, os.environ | {"TMPDIR": os.getcwd()}
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment) as caller:
        assert [caller.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
        descendants = psutil.Process(caller.pid).children(recursive=True)
        mapped_paths = {region.path for process in descendants for region in process.memory_maps()}
        caller.send_signal(signal_number)
        caller.communicate(timeout=60)
    assert caller.returncode != 0
    assert len(descendants) == 5  # The launcher, and a supervisor for each rank.
    wait_until_exited([process.pid for process in descendants])
    assert not [
        path for path in mapped_paths if path.startswith("/dev/shm") and os.path.exists(path)
    ]


def test_threads_import_no_engine():
    program = (
        "import sys, opreg, numpy; from opreg_ops import ccl;"
        "opreg.spawn(lambda rank: ccl.allreduce(numpy.ones(1)), 2);"
        "print({'torch', 'mpi4py', 'cloudpickle'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_declarations_and_long_graphs_are_serialized():
    mode = opreg.reg_dialect("declared_in_test").enum("Mode", {"up": 0, "down": 1})

    @(
        opreg.reg_op("declared_in_test.Step")
        .input("x", "int64[]")
        .output("y", "int64[]")
        .attr("mode", "Mode", "up")
    )
    def step(x, *, mode):
        return x + (1 if str(mode) == "up" else -1)

    def apply_steps(x):
        for _ in range(2000):
            x = step(x)
        return step(x, mode=mode.DOWN)

    graph = opreg.trace(apply_steps, T("int64", ()))

    def run_rank(rank):
        declared = opreg.dialect("declared_in_test").find("Mode").python_class
        return graph(np.array(0)).item(), declared is mode, mode.DOWN

    assert opreg.spawn(run_rank, 1, engine="mpi") == [(1999, True, mode.DOWN)]
