import numpy as np
import pytest
import torch

import opreg
from opreg_ops import ge
from support import T, expect_call_error, make_zeros

UNDECIDED_CONDITIONS = [
    "x.shape[0] == 2",
    "2 == x.shape[0]",
    "x.shape[0] != 2",
    "x.shape[0] == 2.0",
    "x.shape[0] == np.int64(2)",
    "x.shape[0] % 2 == 0",
    "-x.shape[0] + 1 == -1",
    "4 // x.shape[0] == 2",
    "x.shape[0] / 2 == 1",
    "x.shape[0] == y.shape[0]",
    "x.shape[0] in (1, 2)",
    "x.shape[0] in {1, 2}",
    "2 in x.shape",
    "x.shape == (2, 4)",
    "x.shape != y.shape",
    "x.shape.count(2)",
    "x.shape[0]",
    "not x.shape[0]",
    "x.shape[0] < 3",
    "ge.add(x, x).shape[0] == 2",
]


def evaluate_condition(condition, x, y):
    return bool(eval(condition, {"np": np, "ge": ge, "x": x, "y": y}))


def evaluate_in_trace(condition, *types):
    results = []
    opreg.trace(lambda x, y: results.append(evaluate_condition(condition, x, y)), *types)
    return results[0]


@pytest.mark.parametrize("dims", [("N", "M"), (None, None)], ids=["symbolic", "unknown"])
@pytest.mark.parametrize("condition", UNDECIDED_CONDITIONS)
def test_undecided_condition_raises(condition, dims):
    with pytest.raises(TypeError, match="is not known until"):
        evaluate_in_trace(condition, *(T("float32", (dim, 4)) for dim in dims))


@pytest.mark.parametrize("condition", ["x.shape == (2,)", "x.shape", "x.dtype == 'float32'"])
def test_condition_on_unknown_rank_or_dtype_raises(condition):
    with pytest.raises(TypeError, match="is not known until"):
        evaluate_in_trace(condition, T(None), T(None))


@pytest.mark.parametrize(
    "condition",
    [
        "x.shape[0] == y.shape[0]",
        "x.shape == y.shape",
        "x.shape[1] == 4",
        "x.shape[0] * 2 == 7",
        "x.shape[0] + 1 != y.shape[0]",
        "x.shape[0] * 2 % 2 == 0",
        "len(x.shape) == 2",
        "x.dtype == np.float32",
        "x.dtype != np.float32",
        "x.dtype == np.float16",
        "x.dtype in ('float32', 'int8')",
        "x.dtype == y.dtype",
    ],
)
def test_decided_condition_matches_arrays(condition):
    expected = evaluate_condition(condition, make_zeros(3, 4), make_zeros(3, 4))
    assert evaluate_in_trace(condition, *[T("float32", ("N", 4))] * 2) is expected


def test_traced_dtype_equals_torch_dtype():
    opreg.trace(lambda x: None if x.dtype == torch.float32 else 1 / 0, make_zeros(1))


def test_condition_in_a_region_raises():
    def branch(x):
        return x if x.shape[0] == 1 else ge.add(x, x)

    with pytest.raises(TypeError, match="N == 1 is not known until the graph runs"):
        opreg.trace(
            lambda x: ge.if_(x, [x], then_branch=branch, else_branch=branch), T("float32", ("N",))
        )


@pytest.mark.parametrize("value_type", [T("int8", ("N", None, 2)), T(None)])
def test_traced_shape_and_dtype_build_a_plain_type(value_type):
    types = []
    graph = opreg.trace(lambda x: types.append(T(x.dtype, x.shape)), value_type)
    assert types == [value_type]
    assert hash(types[0].shape) == hash(graph.inputs[0].shape) == hash(value_type.shape)


def test_comparing_a_value_with_an_array_raises():
    with expect_call_error("cannot be compared while it is traced"):
        opreg.trace(lambda x: x == make_zeros(1), make_zeros(1))
