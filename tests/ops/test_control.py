import pickle
from functools import partial

import numpy as np
import pytest
import torch

import opreg
from mlir import needs_mlir, run_mlir_opt
from opreg import ir
from opreg_ops import ge, tensor
from support import T, define_op, expect_call_error, make_zeros

X = np.float32([1, 2])
add_one = define_op("inputs: {x: 'float32[N]'}\noutputs: {x: }", lambda x: x + 1)


def select_branch(cond, x, y):
    return ge.if_(cond, [x], then_branch=lambda x: ge.add(x, y), else_branch=lambda x: y)[0]


def double_repeatedly(count, x):
    def body(count, x):
        return ge.add(count, -1), ge.concat_v2([x, x], 0)

    return ge.while_([count, x], cond=lambda count, x: count, body=body)[1]


def select_case(index, x):
    return ge.case(index, [x], branches=[lambda x: x, lambda x: ge.mul(x, x)])[0]


CALLS = [
    (select_branch, (np.array(True), X, X * 10), [11, 22]),
    (select_branch, (np.array(0.0), X, X * 10), [10, 20]),
    (select_branch, (np.array([False]), X, X), [2, 4]),
    (select_branch, (np.zeros(0), X, X), [1, 2]),
    (double_repeatedly, (np.array(2), X), [1, 2] * 4),
    (double_repeatedly, (np.array(0), X), [1, 2]),
    (select_case, (np.array(0, np.int32), X), [1, 2]),
    (select_case, (np.array(1, np.int32), X), [1, 4]),
]


@pytest.mark.parametrize(("function", "arrays", "expected"), CALLS)
def test_eager_traced_inlined_parsed_and_pickled_results_agree(function, arrays, expected):
    graph = opreg.trace(function, *arrays)
    parsed = ir.parse(ir.to_text(graph))["main"]
    for run in (
        graph,
        graph,
        opreg.trace(graph, *arrays),
        parsed,
        pickle.loads(pickle.dumps(graph)),
    ):
        result = run(*arrays)
        assert result.tolist() == expected
        assert not any(np.shares_memory(result, array) for array in arrays)
    assert function(*arrays).tolist() == expected
    assert graph(*map(torch.tensor, arrays)).tolist() == expected


@needs_mlir
def test_regions_round_trip_through_mlir_opt():
    graphs = {
        f"f{i}": opreg.trace(function, *arrays) for i, (function, arrays, _) in enumerate(CALLS)
    }
    module = ir.parse(run_mlir_opt(str(ir.Module(**graphs))))
    for name, (_, arrays, expected) in zip(graphs, CALLS, strict=True):
        assert ir.run(module, name, *arrays).tolist() == expected


def test_result_types_cover_every_path():
    vector, flag = T("float32", ("N",)), T("bool", ())
    assert str(opreg.trace(select_branch, flag, vector, vector).outputs[0].type) == "float32[N]"
    assert str(opreg.trace(double_repeatedly, T("int64", ()), X).outputs[0].type) == "float32[?]"
    (node,) = opreg.trace(select_branch, flag, vector, vector).nodes
    assert [type(item) for item in node.then_branch.nodes[:-1]] == [ge.Add]


def test_retracing_a_loop_body_leaves_no_stale_uses():
    def function(count, x):
        return ge.while_([x], cond=lambda _: count, body=lambda v: ge.concat_v2([v, x], 0))

    graph = opreg.trace(function, T("int64", ()), X)
    assert [type(use.node) for use in graph.inputs[1].uses] == [ge.ConcatV2, ge.While]


def test_ref_is_updated_only_by_the_branch_taken():
    def function(cond, x):
        ge.if_(cond, [], then_branch=lambda: add_one(x) is None or (), else_branch=lambda: ())
        return ge.add(x, x)

    graph = opreg.trace(function, T("bool", ()), X)
    ir.simplify(graph)
    assert [graph(flag, X.copy()).tolist() for flag in (True, False)] == [[4, 6], [2, 4]]


def test_inconsistent_regions_are_rejected():
    def cast(x):
        return ge.cast(x, dst_type=1)

    def trace_on_x(function):
        return opreg.trace(function, X)

    with expect_call_error("must agree on 'output', but yield (float32[2]) and (float16[2])"):
        trace_on_x(lambda x: ge.if_(x, [x], then_branch=lambda x: x, else_branch=cast))
    with expect_call_error("'body' must return 1 value, one per argument"):
        trace_on_x(lambda x: ge.while_([x], cond=lambda x: x, body=lambda x: (x, x)))
    with expect_call_error(
        "'body' must return the types of its arguments; got float32[2] and float16[2]"
    ):
        trace_on_x(lambda x: ge.while_([x], cond=lambda x: x, body=cast))
    with expect_call_error("body must return the dtypes of its arguments"):
        ge.while_([X], cond=lambda x: x, body=cast)
    with expect_call_error("branch_index must be 0 to 1, got 2"):
        select_case(2, make_zeros(1))
    leaked = []
    with expect_call_error("a value of another trace"):
        trace_on_x(
            lambda x: (
                ge.if_(x, [x], then_branch=lambda x: leaked.append(x), else_branch=lambda x: None),
                ge.add(x, leaked[0]),
            )
        )


increment = opreg.reg_op("control.increment").input("x", "int32").output("x")(lambda x: x + 1)


def test_update_in_a_region_invalidates_a_constant():
    def update_in_branch(matrix):
        axes = opreg.constant(np.int32([0]))
        ge.if_(True, [axes], then_branch=increment, else_branch=lambda axes: axes)
        return tensor.dim(ge.reduce_sum(matrix, axes), 0)

    def update_in_loop(matrix):
        axes = opreg.constant(np.int32([0]))

        def body(count, size):
            size = tensor.dim(ge.reduce_sum(matrix, axes), 0)
            increment(axes)
            return ge.add(count, -1), size

        start = [np.array(2), opreg.constant(0, "index")]
        return ge.while_(start, cond=lambda count, size: count, body=body)[1]

    for function in (update_in_branch, update_in_loop):
        graph = opreg.trace(function, make_zeros(2, 3))
        module = ir.parse(ir.to_text(graph))
        ir.simplify(graph)
        ir.simplify(module)
        assert graph(make_zeros(2, 3)) == ir.run(module, "main", make_zeros(2, 3)) == 2


def test_captured_array_is_never_updated_or_aliased():
    captured = np.int32([0])
    for inputs, select_branch in (([captured], increment), ([], lambda: increment(captured))):
        with expect_call_error("updates in place an array that the graph captured"):
            opreg.trace(
                partial(ge.if_, True, inputs, then_branch=select_branch, else_branch=select_branch)
            )
    (result,) = ge.if_(True, [], then_branch=lambda: captured, else_branch=lambda: captured)
    assert captured == 0 and not np.shares_memory(result, captured)
