"""Ten times the usual size and more, each beside the same work at the usual size."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import opreg
from corpus import format_yaml, make_ops
from opreg_ops import ge
from timing import Row, measure_best


@opreg.reg_op("scale.Size").input("x", "int8[M, N]").output("y", "int8[0, M * N]")
def size(x):
    return np.empty((0, x.size), np.int8)


def _measure_shapes() -> Iterator[Row]:
    element = np.zeros((), np.int8)

    def call_with_new_shapes(rows: range) -> float:
        start = time.perf_counter()
        for row in rows:
            for column in range(1000):
                size(np.ndarray((row, column), np.int8, element, strides=(0, 0)))
        return (time.perf_counter() - start) / len(rows) / 1000

    first = call_with_new_shapes(range(10))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    later = call_with_new_shapes(range(10, 1010))
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10
    workload = f"Per call, a million distinct shapes; memory grows by {growth} MiB"
    yield Row(workload, later, "The first 10,000", first)


def _measure_threads() -> Iterator[Row]:
    x, calls = np.ones(8, np.float32), 160_000

    def call_on_threads(count: int) -> None:
        def call_repeatedly(_: int) -> None:
            for _ in range(calls // count):
                ge.mul(x, x)

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(call_repeatedly, range(count)))

    many, one = measure_best(3, partial(call_on_threads, 16), partial(call_on_threads, 1))
    yield Row("Per call, 16 threads calling one op", many / calls, "1 thread", one / calls)


def _measure_definitions() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for count in (20_000, 2_000):
            Path(directory, f"{count}.yaml").write_text(format_yaml(make_ops(count, count)))

        def run(command: str, count: int) -> None:
            Path(directory, "bench.py").unlink(missing_ok=True)
            arguments = [sys.executable, "-m", "opreg_codegen", *command.split(), f"{count}.yaml"]
            subprocess.run(arguments, cwd=directory, check=True, capture_output=True)

        for command in ("check", "show --json", "gen"):
            large, usual = measure_best(
                1, *(partial(run, command, count) for count in (20_000, 2_000))
            )
            yield Row(
                f"Per op, `opreg {command}` of 20,000", large / 20_000, "2,000", usual / 2_000
            )


def _time_stages(nodes: int) -> dict[str, float]:
    x, seconds = np.ones((1, 64), np.float32), {}

    def time_stage(stage, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[stage] = (time.perf_counter() - start) / nodes
        return result

    def chain(first):
        value = first
        for _ in range(nodes):
            value = ge.mul(value, first)
        return value

    graph = time_stage("tracing", opreg.trace, chain, opreg.TensorType("float32", ("N", 64)))
    time_stage("the first run", graph, x)
    time_stage("a later run", graph, x)
    text = time_stage("printing", opreg.ir.to_text, graph)
    time_stage("simplifying", opreg.ir.simplify, time_stage("parsing", opreg.ir.parse, text))
    return seconds


def _measure_graphs() -> Iterator[Row]:
    _, usual, large = map(_time_stages, (100, 20_000, 1_000_000))
    for stage, seconds in large.items():
        yield Row(f"Per node, {stage} of a million", seconds, "20,000", usual[stage])


def measure_rows() -> Iterator[Row]:
    for part in (_measure_shapes, _measure_threads, _measure_definitions, _measure_graphs):
        yield from part()
