"""IR text beside xDSL, and forall beside the same loop in NumPy."""

import io
import random
from collections.abc import Iterator
from functools import partial

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith as xdsl_arith
from xdsl.dialects import builtin, func
from xdsl.dialects import tensor as xdsl_tensor
from xdsl.parser import Parser
from xdsl.printer import Printer

import opreg
from opreg_ops import arith, ge, loops, tensor
from timing import Row, measure_best


def _build_uniform_ops(count, x):
    y = x
    for _ in range(count):
        y = arith.addf(y, x)
    return y


def _build_varied_ops(count, x):
    """Constants and slices, whose attrs and types seldom recur."""
    rng, results = random.Random(count), []
    for _ in range(count // 4):
        offset = opreg.constant(rng.randrange(10**6), "index")
        tile = tensor.extract_slice(
            x,
            [arith.muli(offset, offset)],
            static_offsets=[None, rng.randrange(32)],
            static_sizes=[rng.randrange(1, 64), rng.randrange(1, 32)],
            static_strides=[1, 1],
        )
        results.append(arith.mulf(tile, tile))
    return results[-1]


def _measure_text() -> Iterator[Row]:
    context = Context()
    for dialect in (builtin.Builtin, func.Func, xdsl_arith.Arith, xdsl_tensor.Tensor):
        context.load_dialect(dialect)

    def parse_in_xdsl(text):
        module = Parser(context, text).parse_module()
        module.verify()
        return module

    def print_in_xdsl(module):
        Printer(io.StringIO(), print_generic_format=True).print_op(module)

    for name, function in (("alike", _build_uniform_ops), ("varied", _build_varied_ops)):
        for count, rounds in ((40, 50), (4000, 3)):
            graph = opreg.trace(partial(function, count), opreg.TensorType("float32", (64, 64)))
            text = opreg.ir.to_text(graph)
            times = measure_best(
                rounds,
                partial(opreg.ir.to_text, opreg.ir.parse(text)),
                partial(print_in_xdsl, parse_in_xdsl(text)),
                partial(opreg.ir.parse, text),
                partial(parse_in_xdsl, text),
            )
            for verb, seconds, peer_seconds in (
                ("print", *times[:2]),
                ("parse and verify", *times[2:]),
            ):
                workload = f"IR {verb} per op, {count:,} {name} ops"
                yield Row(workload, seconds / count, "xDSL", peer_seconds / count, 0.2)


def _trace_tiled_loop(op, size, side):
    def body(i, j, x, out):
        out[i : i + side, j : j + side] = op(x[i : i + side, j : j + side])

    tiles = range(0, size, side)
    return opreg.trace(
        lambda x, out: loops.forall(body, tiles, tiles, ins=x, outs=out),
        *[opreg.TensorType("float32", (size, size))] * 2,
    )


def _square_matrix(tile):
    return ge.mat_mul_v3(tile, tile)


def _run_on_threads(count, graph, *arrays):
    with loops.threads(count):
        graph(*arrays)


def _run_in_numpy(side, x, out):
    out = out.copy()
    for i in range(0, len(x), side):
        for j in range(0, len(x), side):
            tile = x[i : i + side, j : j + side]
            out[i : i + side, j : j + side] = tile * tile


def _measure_loops() -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    out = np.ones_like(x)
    squares = _trace_tiled_loop(lambda tile: arith.mulf(tile, tile), 4096, 64)
    times = measure_best(
        7, partial(_run_on_threads, 1, squares, x, out), partial(_run_in_numpy, 64, x, out)
    )
    yield Row("forall over 4,096 tiles of 64 MB", times[0], "The loop in NumPy", times[1], 2)
    # The matrix product is compute-bound, and Gelu is mostly memory-bound.
    for name, op, target in (("matrix product", _square_matrix, 0.9), ("Gelu", ge.gelu, None)):
        heavy = _trace_tiled_loop(op, 4096, 512)
        times = measure_best(
            5, *(partial(_run_on_threads, count, heavy, x, out) for count in (2, 1))
        )
        workload = f"forall of 64 {name} tiles on 2 threads"
        yield Row(workload, times[0], "The same on 1", times[1], target)


def measure_rows() -> Iterator[Row]:
    yield from _measure_text()
    yield from _measure_loops()
