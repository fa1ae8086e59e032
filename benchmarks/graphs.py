"""Building a graph beside TVM's BlockBuilder, and running it beside onnx.reference."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import relax, tirx

import opreg
from timing import Row, measure_best


@(
    opreg.reg_op("bench.Add")
    .datatype("T", "floating")
    .input("a", "T[*A]")
    .input("b", "T[*B]")
    .output("c", "T[*broadcast(A, B)]")
)
def add(a, b):
    return np.add(a, b)


def _build_chain(op, nodes, x):
    y = x
    for _ in range(nodes):
        y = op(y, x)
    return y


def _build_class_chain(nodes, x):
    y, node_class = x, add.operator.node_class
    for _ in range(nodes):
        y = node_class(y, x).c
    return y


def _build_in_tvm(nodes):
    builder = relax.BlockBuilder()
    y = x = relax.Var("x", relax.TensorType((tirx.Var("N", "int64"), 64), "float32"))
    with builder.function("main", [x]):
        for _ in range(nodes):
            y = builder.emit(relax.op.add(y, x))
        builder.emit_func_output(y)


def _make_onnx_evaluator(nodes):
    make = onnx.helper
    chain = [make.make_node("Add", [f"v{i}", "v0"], [f"v{i + 1}"]) for i in range(nodes)]
    ends = [
        make.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, ["N", 64]) for i in (0, nodes)
    ]
    return ReferenceEvaluator(make.make_model(make.make_graph(chain, "chain", ends[:1], ends[1:])))


def measure_rows() -> Iterator[Row]:
    traced = opreg.TensorType("float32", ("N", 64))
    x = np.ones((1, 64), np.float32)
    for nodes, rounds in ((100, 200), (20_000, 7)):
        by_function, by_class, peer_seconds = measure_best(
            rounds,
            partial(opreg.trace, partial(_build_chain, add, nodes), traced),
            partial(opreg.trace, partial(_build_class_chain, nodes), traced),
            partial(_build_in_tvm, nodes),
        )
        for interface, seconds in (("functions", by_function), ("op classes", by_class)):
            workload = f"Graph building per node, {nodes:,} nodes by {interface}"
            yield Row(workload, seconds / nodes, "TVM BlockBuilder", peer_seconds / nodes, 0.5)

        seconds, kernel_seconds, peer_seconds, peer_kernel_seconds = measure_best(
            rounds,
            partial(opreg.trace(partial(_build_chain, add, nodes), traced), x),
            partial(_build_chain, add.spec.reference, nodes, x),
            partial(_make_onnx_evaluator(nodes).run, None, {"v0": x}),
            partial(_build_chain, np.add, nodes, x),
        )
        costs = (seconds - kernel_seconds) / nodes, (peer_seconds - peer_kernel_seconds) / nodes
        yield Row(
            f"Graph run per node, {nodes:,} nodes", costs[0], "onnx.reference", costs[1], 0.05
        )
