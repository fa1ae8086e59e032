"""The time and peak memory of `conform` for one op of three dtypes, each in its own process."""

import resource
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import opreg
from timing import Row

FLOATS = ["float16", "bfloat16", "float32"]
MAX_STANDARD_SECONDS = 10.0
MAX_STANDARD_BYTES = 2 * 10**9


@(
    opreg.reg_op("bench.RmsNorm")
    .datatype("T", FLOATS)
    .input("x", "T[*B, H]")
    .input("weight", "T[H]")
    .output("y", "T[*B, H]")
    .require("H >= 1")
)
def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


@(
    opreg.reg_op("bench.MatMul")
    .datatype("T", FLOATS)
    .input("a", "T[M, K]")
    .input("b", "T[K, N]")
    .output("c", "T[M, N]")
)
def mat_mul(a, b):
    return a @ b


@(
    opreg.reg_op("bench.Attention")
    .datatype("T", FLOATS)
    .input("query", "T[B, H, Q, D]")
    .input("key", "T[B, H, K, D]")
    .input("value", "T[B, H, K, D]")
    .output("y", "T[B, H, Q, D]")
    .require("K >= 1 and D >= 1")
)
def attention(query, key, value):
    scores = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ value


OPS = {op.spec.name: op for op in (rms_norm, mat_mul, attention)}


def print_measurement(name: str, level: str) -> None:
    report = opreg.testing.conform(OPS[name], "numpy", level=level)
    assert report.ok, report
    peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(report.seconds, len(report.passed), peak_size * (1 if sys.platform == "darwin" else 1024))


def measure_rows() -> Iterator[Row]:
    for level in ("quick", "standard"):
        for name in OPS:
            output = subprocess.check_output([sys.executable, __file__, name, level], text=True)
            seconds, case_count, peak_bytes = map(float, output.split())
            assert peak_bytes <= MAX_STANDARD_BYTES, f"{name} needs {peak_bytes:,.0f} bytes"
            workload = (
                f"`conform` of {name}, {level}: {case_count:.0f} cases, "
                f"peak memory {peak_bytes / 10**6:.0f} MB"
            )
            limit = ("Ten seconds", MAX_STANDARD_SECONDS, 1) if level == "standard" else ()
            yield Row(workload, seconds, *limit)


if __name__ == "__main__":
    print_measurement(*sys.argv[1:])
