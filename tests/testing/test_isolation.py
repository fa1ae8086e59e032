"""Kernels that crash, hang or poison their process."""

import os
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

import opreg
from opreg.testing import conform, conform_all, session
from support import define_op

PORTS = "inputs: {x: 'float32[N]'}\noutputs: {y: 'float32[N]'}\n"
DEFINITION = """
dialect: acme
ops:
  Crashing: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "kernels:copy",
             kernels: {dsp: "kernels:crash"}}
  Unimportable: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "kernels:copy",
                 kernels: {dsp: "aborts:copy"}}
  NoReference: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "missing:copy",
                kernels: {dsp: "kernels:copy"}}
  Correct: {inputs: {x: "int8[N]"}, outputs: {y: "int8[N]"}, reference: "kernels:copy",
            kernels: {dsp: "kernels:copy"}}
"""
KERNELS = """
import ctypes, os, time

def copy(x):
    return x.copy()

def crash(x):
    if x.size == 0:
        print("from Python", end="")
        ctypes.CDLL(None).printf(b", from C")
        ctypes.string_at(0)
    return x.copy()

def hang(x):
    with open("pid.tmp", "w") as file:
        file.write(str(os.getpid()))
    os.rename("pid.tmp", "pid")
    time.sleep(600)
"""
COMMAND = [sys.executable, "-m", "opreg_codegen", "conform", "ops.yaml", "--level", "quick"]


@pytest.fixture(scope="module")
def copy_op():
    return define_op(PORTS, np.copy)


def make_faulty_kernel(op, run_fault):
    """Return a kernel that calls `run_fault` in one case, and the number of that case."""
    inputs = []
    conform(op, lambda x: inputs.append(x.tobytes()) or x.copy(), level="quick", case=1)
    return lambda x: run_fault() if x.tobytes() == inputs[0] else x.copy(), 1


def test_exit_with_status_0_fails_one_case_and_the_others_run(copy_op):
    kernel, number = make_faulty_kernel(copy_op, lambda: os._exit(0))
    report = conform(copy_op, kernel, level="quick", isolate=True)
    (failure,) = report.failures
    assert (failure.number, failure.check) == (number, "crash")
    assert failure.call.startswith("x=float32[")
    assert "the kernel crashed: the worker process exited with status 0" in failure.message
    assert len(report.passed) == len(conform(copy_op, "numpy", level="quick").passed) - 1


def test_hang_is_a_timeout_with_the_location(copy_op):
    report = conform(copy_op, lambda x: time.sleep(600), level="quick", timeout=0.3, case=0)
    (failure,) = report.failures
    assert (failure.number, failure.check) == (0, "timeout")
    assert re.search(r"within the timeout of 0.3 s \(at .*:\d+, in <lambda>\)", failure.message)


def test_sticky_error_fails_only_the_case_that_caused_it(copy_op):
    def poison_context():
        os.environ["POISONED"] = "1"
        raise RuntimeError("an illegal memory access was encountered")

    faulty_kernel, number = make_faulty_kernel(copy_op, poison_context)
    kernel = lambda x: poison_context() if "POISONED" in os.environ else faulty_kernel(x)  # noqa: E731
    (failure,) = conform(copy_op, kernel, level="quick", isolate=True).failures
    assert (failure.number, failure.check) == (number, "crash")
    assert "illegal memory access" in failure.message


def test_op_stops_after_the_limit_of_crashes(copy_op, monkeypatch):
    monkeypatch.setitem(session.MAX_LOST_WORKERS, "crash", 2)
    report = conform(copy_op, lambda x: os._exit(3), level="quick", isolate=True)
    assert [failure.number for failure in report.failures] == [0, 1]
    assert "cases left, because 2 cases failed the check 'crash'" in report.gaps[0].message


def test_reference_that_crashes_is_named():
    op = define_op(PORTS, lambda x: os._exit(1))
    (report,) = conform_all([op], np.copy, level="quick", case=0)
    assert report.failures[0].message.startswith("the reference crashed")


def test_kernel_that_cannot_be_serialized_is_an_error(copy_op):
    generator = (index for index in range(1))
    with pytest.raises(opreg.BackendError, match="could not be sent to the worker process"):
        conform(copy_op, lambda x: next(generator), isolate=True)


def test_command_reports_every_op_in_order_and_keeps_the_output_of_kernels(write):
    write("kernels.py", KERNELS)
    write("aborts.py", "import os\nos.abort()")
    write("ops.yaml", DEFINITION)
    options = ["--backend", "dsp", "--jobs", "2", "--junit", "a.xml", "--max-failures", "1"]
    process = subprocess.run([*COMMAND, *options], capture_output=True, text=True, timeout=100)
    assert (process.returncode, process.stderr) == (1, "")
    assert process.stdout.startswith("from Python, from C")
    assert "killed by SIGSEGV (at " in process.stdout
    assert "replay: opreg conform ops.yaml --op acme.Crashing --backend dsp" in process.stdout
    failures = {
        suite.get("name"): [failure.get("message") for failure in suite.iter("failure")]
        for suite in ElementTree.parse("a.xml").getroot()
    }
    crashing, unimportable, no_reference, correct = failures.values()
    assert [name.split()[0] for name in failures][::3] == ["acme.Crashing", "acme.Correct"]
    assert crashing[0].startswith("the kernel crashed")
    assert unimportable[0].startswith("the import of the kernel crashed")
    assert "cannot load missing:copy" in no_reference[0]
    assert correct == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_process_or_temporary_file(write, tmp_path, signal_number):
    write("kernels.py", KERNELS)
    write("ops.yaml", DEFINITION)
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [*COMMAND, "--op", "Correct", "--kernel", "kernels:hang"],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not os.path.exists("pid") and process.poll() is None:
            time.sleep(0.02)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert (len(children), process.returncode != 0) == (2, True)
    assert not any(child.is_running() for child in children)
    assert not any(temporary.iterdir())


def test_python_definition_is_read_again_in_the_worker(write, cli):
    source = """
import threading, opreg
LOCK = threading.Lock()  # It cannot be pickled.

@opreg.reg_op("acme.Locked").input("x", "int8[N]").output("y", "int8[N]")
def locked(x):
    return x.copy()

@locked.kernel("locking")
def run_locked(x):
    with LOCK:
        return x.copy()
"""
    assert cli("conform", write("ops.py", source), "--backend", "locking", "--case", 0)[0] == 0
