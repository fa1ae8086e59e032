"""Input past each stated limit, and how long a whole `opreg` process takes to refuse it."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

MEMORY_CAP = 2**30


def _make_op_yaml(body: str) -> str:
    return f"dialect: big\nops:\n  Op:\n    inputs: {{x: 'int8[N]'}}\n    {body}\n"


def _make_shape_yaml(rule: str) -> str:
    return _make_op_yaml(f'outputs: {{y: "int8{rule}"}}\n    reference: "numpy:copy"')


def _make_doubling_chain(first: str, line: str) -> str:
    return first + "".join(line.format(n, n - 1) for n in range(1, 30))


_HEADER = "REG_OP(Op)\n.INPUT(x, TensorType({{{}}}))\n.OP_END_FACTORY_REG(Op)\n"
_NEGATE = '%0 = "arith.constant"() <{{value = {0} : {1}}}> : () -> {1}'

CASES = {
    "a large definition": ("check", "a.yaml", 65 * 2**20, "larger than 64 MiB"),
    "a large program": ("check", "a.mlir", 2**31, "larger than 512 MiB"),
    "nested YAML": ("check", "a.yaml", _make_op_yaml("doc: " + "[" * 10**6), "more than 64 deep"),
    "YAML aliases": (
        "check",
        "a.yaml",
        _make_doubling_chain("a0: &a0 [x, x]\n", "a{0}: &a{0} [*a{1}, *a{1}]\n")
        + _make_op_yaml("doc: *a29"),
        "1,000,000",
    ),
    "a long rule": (
        "check",
        "a.yaml",
        _make_shape_yaml("[" + "N + " * 10**6 + "1]"),
        "the limit is 2000",
    ),
    "a nested rule": (
        "check",
        "a.yaml",
        _make_shape_yaml("[" + "-" * 1900 + "N]"),
        "more than 64 deep",
    ),
    "9**9**9": ("run", "a.yaml", _make_shape_yaml("[9**9**9]"), "from 0 to 63"),
    "a long list in a rule": ("run", "a.yaml", _make_shape_yaml("[*ones(10**12)]"), "4096"),
    "loops in a rule": (
        "run",
        "a.yaml",
        _make_shape_yaml("[sum([sum([i * j for i in range(4096)]) for j in range(4096)])]"),
        "steps",
    ),
    "the rank of a result": ("run", "a.yaml", _make_shape_yaml("[*ones(65)]"), "the limit is 64"),
    "the size of a result": ("run", "a.yaml", _make_shape_yaml("[2**60]"), "too large to allocate"),
    "the rank of a type": (
        "check",
        "a.mlir",
        _NEGATE.format("dense<1>", f"tensor<{'1x' * 10**5}i8>"),
        "the limit is 64",
    ),
    "nested regions": ("check", "a.mlir", '"builtin.module"() ({' * 10**5, "more than 64 deep"),
    "a large constant": (
        "check",
        "a.mlir",
        _NEGATE.format("dense<1>", "tensor<1000000x1000000xi8>"),
        "268,435,456 elements",
    ),
    "aliases in a program": (
        "check",
        "a.mlir",
        _make_doubling_chain("#a0 = 1\n", "#a{0} = [#a{1}, #a{1}]\n")
        + '"ge.SoftmaxV2"() {axes = #a29} : () -> ()',
        "the aliases expand to more than",
    ),
    "macros": (
        "check",
        "a.h",
        _make_doubling_chain("#define M0 DT_INT8\n", "#define M{0} M{1}, M{1}\n")
        + _HEADER.format("M29"),
        "100,000",
    ),
    "nested JSON": ("check", "a.json", '[{"op": "Op", "input_desc": ' + "[" * 10**6, "deep"),
}
"""The command, the file's name, its text or its size, and a part of the message."""


def run_with_memory_limit(
    command: str, name: str, content: str | int
) -> subprocess.CompletedProcess[str]:
    def cap_memory() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_text(content if isinstance(content, str) else "")
        if isinstance(content, int):
            os.truncate(path, content)
        return subprocess.run(
            [sys.executable, "-m", "opreg_codegen", command, path],
            capture_output=True,
            text=True,
            preexec_fn=cap_memory,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves address space.
        )


def measure_rows() -> Iterator[object]:
    from timing import Row, measure_best

    times = {
        name: measure_best(2, partial(run_with_memory_limit, *case[:3]))[0]
        for name, case in CASES.items()
    }
    slowest = max(times, key=times.__getitem__)
    yield Row(f"The slowest of {len(times)} refusals: {slowest}", times[slowest], "A second", 1, 1)
