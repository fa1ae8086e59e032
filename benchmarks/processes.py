"""Whole processes: start-up, and `opreg gen` beside mlir-tblgen."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from corpus import format_tablegen, format_yaml, make_ops
from timing import Row, measure_best

FIRST_CALL = """
import numpy as np
from opreg_ops import ge
x = np.ones((4, 8), np.float32)
ge.add_rms_norm(x, x, x[0])
"""
# The process reports its own peak, as a child of this one would inherit ours.
GENERATE = """
import atexit, pathlib, re
from opreg_codegen.cli import main
status = pathlib.Path("/proc/self/status")
if status.exists():
    atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


def measure_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        # Both sides run from cached bytecode, as they would once installed.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": directory, "PYTHONDONTWRITEBYTECODE": ""}
        run = partial(
            subprocess.run, check=True, env=environment, cwd=directory, capture_output=True
        )
        seconds, peer_side = measure_best(
            20,
            partial(run, [sys.executable, "-c", FIRST_CALL]),
            partial(run, [sys.executable, "-c", "import numpy"]),
        )
        yield Row("Start-up to the first built-in call", seconds, "import numpy", peer_side, 1.4)

        tblgen = shutil.which("mlir-tblgen-22")
        if tblgen is None:
            print("skipped `opreg gen`: install mlir-22-tools and libmlir-22-dev", file=sys.stderr)
            return
        ops = make_ops(2_000)
        Path(directory, "ops.yaml").write_text(format_yaml(ops))
        Path(directory, "ops.td").write_text(format_tablegen(ops))
        include = Path(tblgen).resolve().parents[1] / "include"

        def generate():
            Path(directory, "bench.py").unlink(missing_ok=True)
            return run([sys.executable, "-c", GENERATE, "gen", "ops.yaml"]).stdout.split()[-1]

        peer_side = partial(
            run, [tblgen, "-gen-op-defs", f"-I{include}", "ops.td", "-o", "ops.inc"]
        )
        seconds, peer_side = measure_best(5, generate, peer_side)
        peak = f", {int(kibibytes) >> 10} MiB" if (kibibytes := generate()).isdigit() else ""
        yield Row(f"`opreg gen` of 2,000 ops{peak}", seconds, "mlir-tblgen", peer_side, 2.5)
