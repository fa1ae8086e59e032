"""`opreg diff` on a tree of the size of a CANN repository, beside grep reading the same files."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from corpus import format_yaml, make_ops
from timing import Row, measure_best

OPS, OTHER_FILES = 700, 20_000
KERNEL = (
    "static inline void Compute(int count) { for (int i = 0; i < count; ++i) Step(i); }\n" * 120
)


def measure_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        run = partial(subprocess.run, check=True, cwd=directory, capture_output=True)
        opreg = [sys.executable, "-m", "opreg_codegen"]
        Path(directory, "ops.yaml").write_text(format_yaml(make_ops(OPS)))
        run([*opreg, "gen", "ops.yaml", "--to", "ge", "-o", "tree"])
        op_directories = sorted(Path(directory, "tree").glob("*/op_host"))
        for number in range(OTHER_FILES):
            (op_directories[number % len(op_directories)] / f"kernel_{number}.cpp").write_text(
                KERNEL
            )
        seconds, peer_seconds = measure_best(
            3,
            partial(run, [*opreg, "diff", "tree"], check=False),
            partial(run, ["grep", "-rlE", "REG_OP|OP_ADD", "tree"]),
        )
    yield Row(
        f"`opreg diff` of {OPS} ops among {OTHER_FILES:,} other files",
        seconds,
        "grep -r",
        peer_seconds,
    )
