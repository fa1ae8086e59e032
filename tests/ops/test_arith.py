from itertools import product

import numpy as np
import pytest

import opreg
from mlir import needs_mlir, run_mlir_opt, run_with_mlir_runner
from opreg import ir
from opreg_ops import arith, tensor
from support import T, expect_call_error, expect_error, make_zeros

INTEGERS = [-(2**31) + 1, -7, -2, -1, 1, 3, 8, 2**31 - 1]
FLOATS = [-np.inf, -2.5, -0.0, 0.0, 1e-3, 3.0, 1e38, np.inf, np.nan]


def make_all_pairs(values, dtype):
    return list(np.array(list(product(values, values)), dtype).T.copy())


def as_int32(flags):
    return arith.extui(flags, out_dtype="int32")


def apply_integer_ops(a, b):
    names = "addi subi muli divsi divui floordivsi ceildivsi remsi remui minsi maxsi andi ori xori"
    low, bits = arith.trunci(a, out_dtype="bool"), arith.andi(b, np.full(b.shape, 31, np.int32))
    other = arith.trunci(b, out_dtype="bool")
    narrow = arith.trunci(a, out_dtype="int8")
    return [
        *(getattr(arith, name)(a, b) for name in names.split()),
        *(as_int32(arith.cmpi(a, b, predicate=item)) for item in arith.CmpIPredicate),
        arith.select(arith.cmpi(a, b, predicate="slt"), b, a),
        arith.extsi(narrow, out_dtype="int32"),
        arith.extui(narrow, out_dtype="int32"),
        *(op(a, b) for op in (arith.minui, arith.maxui)),
        *(op(a, bits) for op in (arith.shli, arith.shrsi, arith.shrui)),
        *(as_int32(arith.cmpi(low, other, predicate=item)) for item in arith.CmpIPredicate),
        arith.extsi(low, out_dtype="int32"),
        *(op(x, out_dtype="float32") for op in (arith.sitofp, arith.uitofp) for x in (a, low)),
    ]


def apply_float_ops(a, b):
    return [
        *(
            getattr(arith, n)(a, b)
            for n in ("addf", "subf", "mulf", "divf", "minimumf", "maximumf")
        ),
        *(as_int32(arith.cmpf(a, b, predicate=item)) for item in arith.CmpFPredicate),
        arith.negf(a),
        arith.remf(a, b),
        arith.truncf(arith.extf(a, out_dtype="float64"), out_dtype="float32"),
    ]


def apply_tensor_ops(a, b):
    last = arith.subi(tensor.dim(a, 0), 1)
    corner = tensor.splat(tensor.extract(a, [last]), aggregate_type=T("float32", (2,)))
    backwards = {"static_offsets": [None], "static_sizes": [2], "static_strides": [2]}
    return [
        tensor.insert_slice(corner, b, [arith.subi(last, 2)], **backwards),
        arith.fptosi(a, out_dtype="int32"),
        tensor.splat(arith.index_cast(last, out_type="int32"), aggregate_type=T("int32", (1,))),
    ]


@needs_mlir
def test_every_op_agrees_with_mlir_runner():
    cases = [
        (apply_integer_ops, make_all_pairs(INTEGERS, np.int32)),
        (apply_float_ops, make_all_pairs(FLOATS, np.float32)),
        (apply_tensor_ops, [np.float32([-1.75, 0, 2.5, 9]), np.float32([1, 2, 3, 4])]),
    ]
    calls = [(opreg.trace(function, *arrays), arrays) for function, arrays in cases]
    for (graph, arrays), expected in zip(calls, run_with_mlir_runner(calls), strict=True):
        round_tripped = ir.parse(run_mlir_opt(ir.to_text(graph)))["main"]
        for actual, reparsed, bits in zip(
            graph(*arrays), round_tripped(*arrays), expected, strict=True
        ):
            expected_values = bits.view(actual.dtype)
            np.testing.assert_equal((actual, reparsed), (expected_values, expected_values))
            assert (np.signbit(actual) == np.signbit(expected_values))[actual == actual].all()
    used = {type(node) for graph, _ in calls for node in graph.block.nodes}
    assert {
        getattr(arith, name).operator.node_class for name in arith.__all__ if name.islower()
    } <= used


def test_python_number_takes_the_scalar_type_of_the_other_operand():
    graph = opreg.trace(lambda i, f: (arith.addi(i, 2), arith.mulf(f, 0.5)), "index", "float16")
    assert [str(value.type) for value in graph.outputs] == ["index", "float16"]
    assert "<{value = 2 : index}>" in ir.to_text(graph)
    assert [item.item() for item in graph(3, 5.0)] == [5, 2.5]


@pytest.mark.parametrize(
    ("function", "types", "message"),
    [
        (
            arith.addi,
            ("index", "int64"),
            "matching types and shapes, but lhs is index, rhs is int64",
        ),
        (arith.addi, ("int32", T("int32", ())), "matching types and shapes"),
        (arith.addf, (T("float32", (None,)), T("float32", (3,))), "matching types and shapes"),
        (arith.addf, (T("float32", (2,)), T("float32", (3,))), "'rhs' must have shape"),
        (arith.addf, ("index", "index"), "must be float16"),
        (lambda x: tensor.dim(x, x), (T("int64", ()),), "must be an index, got int64[]"),
        (lambda i: i == 0, ("index",), "cannot be compared while it is traced"),
        (lambda x: tensor.dim(x, 1), (T("int8", (2,)),), "requires 0 <= index.value < len(S)"),
        (lambda n: tensor.empty([n], result_type=T("int8", (2,))), ("index",), "leaves 0 numbers"),
    ],
)
def test_invalid_operands_are_rejected_while_tracing(function, types, message):
    with expect_call_error(message):
        opreg.trace(function, *types)


def test_undefined_behavior_in_mlir_raises():
    with expect_call_error("divsi: division by zero"):
        arith.divsi(np.int32([1]), np.int32([0]))
    with expect_call_error("[2] is outside the shape [2]"):
        tensor.extract(make_zeros(2), [2])
    slice_attrs = {"static_offsets": [0], "static_sizes": [None], "static_strides": [1]}
    with expect_call_error("the slice has the sizes [2], so its tensor cannot have the shape [1]"):
        tensor.insert_slice(make_zeros(1), make_zeros(3), [], [2], **slice_attrs)
    assert tensor.insert_slice(make_zeros(0), make_zeros(0), [], [0], **slice_attrs).shape == (0,)
    with expect_call_error("a size cannot be negative"):
        tensor.empty([-1], result_type=T("int8", (None,)))
    with expect_call_error("output 'dest' must have shape [2], but is declared as float32[3]"):
        tensor.cast(make_zeros(2), dest_type=T("float32", (3,)))
    with expect_error(opreg.DefinitionError, "int8 is not wider than int32"):
        ir.verify(opreg.trace(lambda x: arith.extsi(x, out_dtype="int8"), "int32"))


def test_slices_support_negative_strides_and_rank_reduction():
    x = np.arange(12, dtype=np.int8).reshape(3, 4)
    slice_attrs = {"static_offsets": [None, 3], "static_sizes": [1, 4], "static_strides": [1, -1]}
    row = tensor.extract_slice(x, [2], **slice_attrs, result_type=T("int8", (4,)))
    assert row.tolist() == [11, 10, 9, 8] and not np.shares_memory(row, x)
    assert tensor.insert_slice(row, x, [0], **slice_attrs)[0].tolist() == [8, 9, 10, 11]
    graph = opreg.trace(lambda x: tensor.extract_slice(x, [1], **slice_attrs), x)
    assert not np.shares_memory(graph(x), x)
