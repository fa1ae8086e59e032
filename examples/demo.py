"""From definitions to running ops: what `make demo` shows."""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import opreg
from opreg_ops import ge


def print_step(title):
    print(f"\n== {title}", flush=True)


def run_command(*arguments):
    print("$ opreg", *arguments, flush=True)
    program = [sys.executable, "-m", "opreg_codegen", *arguments]
    subprocess.run(program, check=True, cwd=Path(__file__).parent)


print_step("Check a definition and a REG_OP header")
run_command("check", "ops.yaml", "row_scale_proto.h")
run_command("show", "ops.yaml", "--op", "RowScale")

print_step("Generate typed functions and op classes, and trace a graph with them")
with tempfile.TemporaryDirectory() as output_directory:
    run_command("gen", "ops.yaml", "-o", output_directory)
    sys.path.insert(0, output_directory)
    acme = importlib.import_module("acme")


def block(x, gamma):
    normalised = ge.AddRmsNorm(x, x, gamma, epsilon=1e-5)
    return acme.swi_glu(normalised.y)


graph = opreg.trace(block, opreg.TensorType("float16", ("N", 4)), opreg.TensorType("float16", (4,)))
x, gamma = np.float16([[1, 2, 3, 4], [0, -1, 0, 1]]), np.ones(4, np.float16)
print(graph, graph(x, gamma), sep="\n")

print_step("Run AddRmsNorm")
y, rstd, _ = ge.add_rms_norm(x, x, gamma)
print(f"y =\n{y}\nrstd =\n{rstd}")

print_step("A call that breaks the contract is refused")
try:
    ge.add_rms_norm(x, x, gamma.astype(np.float32))
except opreg.CallError as error:
    print(f"CallError: {error}")
else:
    sys.exit("the call was not refused")

print_step("Pass a barrier on 4 ranks")
start = time.monotonic()


def run_rank(rank):
    time.sleep(0.1 * rank)
    arrived = time.monotonic() - start
    ge.distribute_barrier(np.zeros(1, np.float16), group="world", world_size=4)
    return f"rank {rank} arrived at {arrived:.1f} s and left at {time.monotonic() - start:.1f} s"


print(*opreg.spawn(run_rank, world_size=4), sep="\n")
