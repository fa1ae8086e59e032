"""The cost of a checked call over its bare kernel, beside torch's two ways to define an op."""

from collections.abc import Iterator

import numpy as np
import torch

import opreg
from opreg_ops import ge
from timing import Row, measure_best

CALLS = 20_000
COMPILED_CALLS = 2_000
_library = torch.library.Library("bench", "DEF")
_results = [None]


def scale(x, *, factor):
    return _results[0]


def norm(x1, x2, gamma, *, epsilon):
    return _results[0]


def torch_scale(x: torch.Tensor, *, factor: float) -> torch.Tensor:
    return _results[0]


def torch_norm(
    x1: torch.Tensor, x2: torch.Tensor, gamma: torch.Tensor, *, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return _results[0]


_FAKES = {
    torch_scale: lambda x, *, factor: torch.empty_like(x),
    torch_norm: lambda x1, x2, gamma, *, epsilon: (
        torch.empty_like(x1),
        x1.new_empty(*x1.shape[:-1], 1),
        torch.empty_like(x1),
    ),
}


def _register_peers(kernel):
    name = kernel.__name__
    _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _library.impl(name, kernel, "CPU")
    custom = torch.library.custom_op(f"bench_custom::{name}", kernel, mutates_args=())
    custom.register_fake(_FAKES[kernel])
    return getattr(torch.ops.bench, name).default, custom


def _get_width(rows):
    """Large tensors are empty, so that many thousands of shapes take no memory."""
    return 4 if rows <= 8 else 0


def _make_scale_case(make, rows):
    shape = (rows, _get_width(rows))
    return (make(shape),), make(shape)


def _make_norm_case(make, rows):
    shape = (rows, _get_width(rows), 64)
    inputs = make(shape), make(shape), make((64,))
    return inputs, (make(shape), make((*shape[:2], 1)), make(shape))


def _run_scale_cases(op, cases):
    for (x,), _results[0] in cases:
        op(x, factor=0.5)


def _run_norm_cases(op, cases):
    for (x1, x2, gamma), _results[0] in cases:
        op(x1, x2, gamma, epsilon=1e-5)


def measure_rows() -> Iterator[Row]:
    scale_op = opreg.reg_op("bench.Scale").datatype("T", "floating").input("x", "T[*B, N]")
    scale_op = scale_op.output("y", "T[*B, N]").attr("factor", float, min=0).register()
    for title, op, kernel, peer_kernel, case, loop in (
        ("1 input", scale_op, scale, torch_scale, _make_scale_case, _run_scale_cases),
        ("AddRmsNorm", ge.add_rms_norm, norm, torch_norm, _make_norm_case, _run_norm_cases),
    ):
        op.kernel("bench")(kernel)
        library, custom = _register_peers(peer_kernel)
        for workload, sizes, peer, peer_name, target in (
            ("Checked call", [8] * CALLS, library, "torch.library.Library", 0.25),
            ("Call with a new shape", range(CALLS), custom, "torch custom_op", 1),
        ):
            opreg_side = _make_cases(case, lambda shape: np.empty(shape, np.float32), sizes)
            peer_side = _make_cases(case, torch.empty, sizes)
            runs = [
                (op, opreg_side),
                (kernel, opreg_side),
                (peer, peer_side),
                (peer_kernel, peer_side),
            ]
            with opreg.backend("bench"):
                times = measure_best(7, *(lambda run=run, loop=loop: loop(*run) for run in runs))
            costs = (times[0] - times[1]) / CALLS, (times[2] - times[3]) / CALLS
            yield Row(f"{workload}, {title}", costs[0], peer_name, costs[1], target)

        op.kernel("torch")(kernel)
        tensors = _make_cases(case, torch.empty, [8] * CALLS)
        runs = [(op, tensors), (custom, tensors), (kernel, tensors)]
        *times, bare = measure_best(7, *(lambda run=run, loop=loop: loop(*run) for run in runs))
        opreg_side, peer_side = ((time - bare) / CALLS for time in times)
        yield Row(
            f"Checked call on torch tensors, {title}", opreg_side, "torch custom_op", peer_side, 0.5
        )

        # Whole calls of compiled functions, so that the guards count too.
        runs = [(_compile_call(function), tensors[:COMPILED_CALLS]) for function in (op, custom)]
        times = measure_best(7, *(lambda run=run, loop=loop: loop(*run) for run in runs))
        opreg_side, peer_side = (time / COMPILED_CALLS for time in times)
        yield Row(
            f"Call inside torch.compile, {title}", opreg_side, "torch custom_op", peer_side, 1
        )


def _compile_call(function):
    def call_function(*inputs, **attrs):
        results = function(*inputs, **attrs)
        return tuple(results) if isinstance(results, tuple) else results

    # Dynamo caches by code object, and would otherwise try the guards of the other functions first.
    call_function.__code__ = call_function.__code__.replace()
    return torch.compile(call_function, fullgraph=True)


def _make_cases(case, make, sizes):
    cases = {size: case(make, size) for size in set(sizes)}
    return [cases[size] for size in sizes]
