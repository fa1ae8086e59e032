"""Each command as a whole process, and each Python entry point, on small inputs."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import opreg
from opreg.support.plugins import find_plugins
from opreg_ops import ge, loops
from timing import Row, measure_best

ROOT = Path(__file__).parents[1]
COMMANDS = [
    "--help",
    "check examples/ops.yaml",
    "check a.mlir",
    "list ge",
    "show ge.AddRmsNorm",
    "diff examples/soft_cap",
    "run ge.AddRmsNorm",
    "run a.mlir",
    "conform examples/ops.yaml --op SwiGlu --backend numpy --level quick",
    "bundle examples/ops.yaml --op SwiGlu -o out --level quick",
]


def _measure_commands() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(ROOT / "examples", Path(directory, "examples"))
        shutil.copy(ROOT / "tests/data/mlir/v01_forall_tiles.mlir", Path(directory, "a.mlir"))
        environment = os.environ | {"PYTHONPYCACHEPREFIX": directory, "PYTHONDONTWRITEBYTECODE": ""}

        def run(*arguments: str) -> None:
            shutil.rmtree(Path(directory, "out"), ignore_errors=True)
            command = [sys.executable, *arguments]
            process = subprocess.run(command, env=environment, cwd=directory, capture_output=True)
            assert process.returncode == (arguments[2:3] == ("diff",)), process.stderr

        def time_command(command: str) -> list[float]:
            opreg_side = partial(run, "-m", "opreg_codegen", *command.split())
            return measure_best(4, opreg_side, partial(run, "-c", "import numpy"))

        for command in COMMANDS:
            opreg_side, peer_seconds = time_command(command)
            yield Row(
                f"`opreg {command.partition(' --op')[0]}`", opreg_side, "import numpy", peer_seconds
            )
        times = {
            to: time_command(f"gen examples/ops.yaml --to {to} -o out")
            for to in find_plugins("writers")
        }
        for word, pick in (("fastest", min), ("slowest", max)):
            to = pick(times, key=times.__getitem__)
            workload = f"`opreg gen`, the {word} of {len(times)} formats: {to}"
            yield Row(workload, times[to][0], "import numpy", times[to][1])


def _measure_entry_points() -> Iterator[Row]:
    x, sizes = np.ones((8, 64), np.float32), count(1)

    def block(x):
        return ge.gelu(ge.add_rms_norm(x, x, np.ones(64, np.float32)).y)

    def make_new_type():
        return opreg.TensorType("float32", (f"{next(sizes)} * N", 64))

    def copy_row(i, x, out):
        out[i] = x[i]

    graph = opreg.trace(block, x)
    text = opreg.ir.to_text(graph)
    module = opreg.ir.parse(text)
    entry_points = {
        "`opreg.load` of 2 ops and a header": partial(opreg.load, ROOT / "examples/ops.yaml"),
        "`op.infer` of a new symbolic type": lambda: ge.gelu.infer(make_new_type()),
        "`opreg.trace` of 2 ops on a new type": lambda: opreg.trace(block, make_new_type()),
        "The same, with its first run": lambda: opreg.trace(block, x)(x),
        "`opreg.ir.to_text` of that graph": partial(opreg.ir.to_text, graph),
        "`opreg.ir.parse` of that text": partial(opreg.ir.parse, text),
        "`opreg.ir.run` of that module": partial(opreg.ir.run, module, "main", x),
        "`opreg.export_onnx` of that graph": partial(opreg.export_onnx, graph),
        "`loops.forall` of 8 rows, built and run": partial(
            loops.forall, copy_row, 8, ins=x, outs=x
        ),
        "`opreg.cast` of 512 elements to hifloat8": partial(opreg.cast, x, "hifloat8"),
        "`opreg.spawn` of 4 threads": partial(opreg.spawn, int, 4),
        "`opreg.spawn` of 2 MPI processes": partial(opreg.spawn, int, 2, engine="mpi"),
        "`opreg.testing.conform` of ge.Gelu, quick": partial(
            opreg.testing.conform, ge.gelu, "numpy", level="quick"
        ),
    }
    for workload, function in entry_points.items():
        is_slow = "MPI" in workload or "conform" in workload
        yield Row(workload, measure_best(2 if is_slow else 30, function)[0])


def measure_rows() -> Iterator[Row]:
    yield from _measure_commands()
    yield from _measure_entry_points()
