"""Every built-in op on the NumPy backend, beside onnx.reference, onnxruntime and torch."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnxruntime
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

from opreg.support.arguments import flatten_arguments, map_argument
from timing import Row, format_duration, measure_best
from workloads import iter_workloads

SIZES = {"64 elements": 8, "1M elements": 1000}


def _make_onnx_peers(workload):
    op_type, attributes, count, *rest = workload.onnx
    feeds = {f"in{i}": array for i, array in enumerate(rest[0] if rest else workload.inputs)}
    expected = flatten_arguments([workload.op(*workload.inputs, **workload.attrs)])[:count]
    results = {f"out{i}": array for i, array in enumerate(expected)}

    def make_value_infos(arrays):
        to_onnx = helper.np_dtype_to_tensor_dtype
        return [
            helper.make_tensor_value_info(n, to_onnx(a.dtype), a.shape) for n, a in arrays.items()
        ]

    node = helper.make_node(op_type, list(feeds), list(results), **attributes)
    graph = helper.make_graph([node], "one", make_value_infos(feeds), make_value_infos(results))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for peer_result, result in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(peer_result, result, 1e-3, 1e-3)  # So that the work is the same.
    evaluator = ReferenceEvaluator(model)

    def evaluate():  # It returns views where it can, and ours must be copies.
        return [
            r.copy() if np.may_share_memory(r, feeds["in0"]) else r
            for r in evaluator.run(None, feeds)
        ]

    return {"onnx.reference": evaluate, "onnxruntime": partial(session.run, None, feeds)}


def _as_torch(tensor):
    return torch.from_numpy(tensor.copy()) if isinstance(tensor, np.ndarray) else tensor


def _measure_workload(workload, rounds):
    calls = {"opreg": partial(workload.op, *workload.inputs, **workload.attrs)}
    if workload.onnx:
        calls |= _make_onnx_peers(workload)
    if workload.torch:
        calls["torch"] = partial(
            workload.torch, *[map_argument(_as_torch, tensor) for tensor in workload.inputs]
        )
    times = {}
    for name, call in list(calls.items()):
        start = time.perf_counter()
        call()
        if (once := time.perf_counter() - start) > 0.2:  # Too slow to be worth more rounds.
            times[name] = once
            del calls[name]
    # Each runs several times in a row, or it would find the cache full of another's data.
    turns = [
        {name: measure_best(rounds, call)[0] for name, call in calls.items()} for _ in range(3)
    ]
    return times | {name: min(turn[name] for turn in turns) for name in calls}


def measure_rows() -> Iterator[Row]:
    columns = ["opreg", "onnx.reference", "onnxruntime", "torch"]
    table = [f"| Op | {' | '.join(columns)} |", "|---|--:|--:|--:|--:|"]
    for size, n in SIZES.items():
        measured = [
            (workload, _measure_workload(workload, 100 if n < 100 else 6))
            for workload in iter_workloads(n)
        ]
        for workload, times in measured:
            name = workload.op.spec.qualified_name + f" ({workload.variant})" * bool(
                workload.variant
            )
            cells = [
                format_duration(times[column]) if column in times else "" for column in columns
            ]
            table += [f"| {name} | {' | '.join(cells)} |"] * (n > 100)
        shared = [(workload, times) for workload, times in measured if workload.onnx]
        means = [
            geometric_mean(t[name] for w, t in shared if w.is_indexing) for name in columns[::2]
        ]
        title = f"Gathers, scatters and one-hot, {size}, geometric mean"
        yield Row(title, means[0], "onnxruntime", means[1], 1 if n > 100 else None)
        workload, times = max(shared, key=lambda pair: pair[1]["opreg"] / pair[1]["onnx.reference"])
        title = f"The op furthest behind, {size}: {workload.op.spec.qualified_name}"
        yield Row(
            title,
            times["opreg"],
            "onnx.reference",
            times["onnx.reference"],
            1.1 if n > 100 else None,
        )
    print(*table, sep="\n")
