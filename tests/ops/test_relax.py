import warnings
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import opreg
from opreg.model.dtypes import NAMED_SETS
from opreg.support.arguments import flatten_arguments, map_argument
from opreg_ops import relax
from recorded import RELAX_CASES, make_recorded_array
from support import T, expect_call_error, make_zeros


def run_eagerly(op, inputs, attrs):
    return op(**inputs, **attrs)


def run_traced(op, inputs, attrs, symbolic=False):
    """Runs the op in a graph, whose dims are each a symbol of their own if `symbolic`."""
    arrays = flatten_arguments(inputs.values())
    types = [
        T(a.dtype, [f"d{i}_{j}" for j in range(a.ndim)] if symbolic else a.shape)
        for i, a in enumerate(arrays)
    ]

    def function(*values):
        values = iter(values)
        return op(
            **{name: map_argument(lambda _: next(values), x) for name, x in inputs.items()}, **attrs
        )

    return opreg.trace(function, *types)(*arrays)


def run_symbolically(op, inputs, attrs):
    return run_traced(op, inputs, attrs, symbolic=True)


def assert_same(results, expected):
    for result, expected_result in zip(flatten_arguments([results]), expected, strict=True):
        np.testing.assert_array_equal(result, expected_result, strict=True)


@pytest.mark.parametrize("run", [run_eagerly, run_traced, run_symbolically])
@pytest.mark.parametrize("case", RELAX_CASES, ids=lambda case: case["id"])
def test_recorded_cases(case, run):
    op = getattr(relax, case["op"])
    inputs = {
        name: map_argument(make_recorded_array, data) for name, data in case["inputs"].items()
    }
    if "error" in case:
        with expect_call_error(f"{case['op']}: "):
            run(op, inputs, case["attrs"])
    else:
        assert_same(run(op, inputs, case["attrs"]), map(make_recorded_array, case["outputs"]))


def _run_split(a, count, x, sizes=None):
    cuts = count if sizes is None else list(accumulate(sizes.tolist()))[:-1]
    return relax.split(x, indices_or_sections=cuts, axis=a.get("axis", 0))


def _run_one_hot(a, count, indices, depth, values):
    indices, depth = indices.astype(np.int64), int(depth.item())
    wrapped = np.where(indices < 0, indices + depth, indices)
    return relax.one_hot(
        wrapped, values[1, ...], values[0, ...], depth=depth, axis=a.get("axis", -1)
    )


def _get_reduction(a):
    return a.get("reduction", b"none").decode().replace("none", "update")


def _run_scatter(a, count, *inputs):
    return relax.scatter_elements(*inputs, axis=a.get("axis", 0), reduction=_get_reduction(a))


# Each takes the node's attributes, its number of outputs, and its inputs.
FROM_ONNX = {
    "Concat": lambda a, _, *xs: relax.concat(xs, axis=a["axis"]),
    "Unsqueeze": lambda a, _, x, axes: relax.expand_dims(x, axis=axes.tolist()),
    "Squeeze": lambda a, _, x, axes: relax.squeeze(x, axis=axes.tolist()),
    "Transpose": lambda a, _, x: relax.permute_dims(x, axes=a.get("perm")),
    "Split": _run_split,
    "Tile": lambda a, _, x, repeats: relax.tile(x, repeats=repeats.tolist()),
    "ReverseSequence": lambda a, _, x, lengths: relax.reverse_sequence(
        x, lengths, seq_axis=a.get("time_axis", 0), batch_axis=a.get("batch_axis", 1)
    ),
    "GatherElements": lambda a, _, x, i: relax.gather_elements(x, i, axis=a.get("axis", 0)),
    "GatherND": lambda a, _, x, i: relax.gather_nd(
        x, i.astype("i8"), batch_dims=a.get("batch_dims", 0)
    ),
    "ScatterElements": _run_scatter,
    "Scatter": _run_scatter,
    "ScatterND": lambda a, _, *inputs: relax.scatter_nd(*inputs, reduction=_get_reduction(a)),
    "OneHot": _run_one_hot,
}


@cache
def load_onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    single = [
        case for case in cases if len(case.model.graph.node) == 1 and "expanded" not in case.name
    ]
    return [case for case in single if case.model.graph.node[0].op_type in FROM_ONNX]


def test_onnx_node_tests():
    passed = 0
    for case in load_onnx_cases():
        (node,) = case.model.graph.node
        attrs = {
            attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
        }
        if node.op_type == "ScatterND" and _get_reduction(attrs) == "mean":
            continue  # Relax has no such reduction.
        ((inputs, outputs),) = case.data_sets
        results = FROM_ONNX[node.op_type](attrs, len(outputs), *map(np.asarray, inputs))
        for result, expected_result in zip(flatten_arguments([results]), outputs, strict=True):
            assert (result.dtype, result.shape) == (expected_result.dtype, expected_result.shape), (
                case.name
            )
            assert result.tobytes() == expected_result.tobytes(), case.name
        passed += 1
    assert passed >= 81


@pytest.mark.parametrize("dtype", NAMED_SETS["storable"])
def test_every_dtype_is_moved_like_an_index_tensor(dtype):
    positions = np.arange(6).reshape(2, 3)
    if dtype == "string":
        x = np.array(["a" * (n + 1) for n in range(6)], opreg.numpy_dtype(dtype)).reshape(2, 3)
    else:
        x = opreg.cast(positions + 1, dtype)
    index = np.array([[1, 0, 1]])
    for move in (
        lambda t: relax.concat([t, t], axis=1),
        lambda t: relax.stack([t, t], axis=-1),
        lambda t: relax.squeeze(relax.expand_dims(t, axis=[0, 2]), axis=0),
        lambda t: relax.layout_transform(t, index_map="(i, j) -> (j * 2 + i)"),
        lambda t: relax.split(relax.permute_dims(t), indices_or_sections=2)[0],
        lambda t: relax.tile(relax.repeat(relax.flip(t, axis=1), repeats=2), repeats=[2, 1]),
        lambda t: relax.reverse_sequence(t, np.array([3, 2])),
        lambda t: relax.gather_elements(t, index),
        lambda t: relax.gather_nd(t, np.array([1, 2])),
        lambda t: relax.index_put(t, [index, index], t[0]),
        lambda t: relax.meshgrid([t[0], t[1]], indexing="xy")[1],
        lambda t: relax.scatter_elements(t, index, t[:1, ::-1]),
        lambda t: relax.scatter_nd(t, np.array([[0]]), t[1:]),
        lambda t: relax.slice_scatter(t, t[:, 1:], 0, 3, 2, axis=1),
        lambda t: relax.one_hot(index, t[0, 1, ...], t[1, 2, ...], depth=2),
    ):
        result, expected = move(x), x.reshape(-1)[move(positions), ...]
        assert (result.dtype, result.tolist()) == (x.dtype, expected.tolist())


def test_scatter_does_not_truncate_strings():
    assert relax.scatter_nd(np.array(["a"]), np.array([[0]]), np.array(["long"])) == "long"


@pytest.mark.parametrize("reduction", ["add", "mul", "mean", "min", "max"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64"])
def test_reductions_with_many_duplicates_agree_with_torch(reduction, dtype):
    random = np.random.default_rng(0)
    data, updates = (random.integers(-2, 3, shape).astype(dtype) for shape in [(3, 5), (2, 12)])
    indices = random.integers(0, 5, updates.shape)
    widened = [
        torch.from_numpy(a).to(torch.float64 if "f" in dtype else torch.int64)
        for a in (data, updates)
    ]
    name = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}.get(reduction, reduction)
    expected = widened[0].scatter_reduce(1, torch.from_numpy(indices), widened[1], name).numpy()
    result = relax.scatter_elements(data, indices, updates, axis=1, reduction=reduction)
    assert_same(result, [expected.astype(dtype)])


@pytest.mark.parametrize("values", [[2**63 - 1] * 3, [-(2**63), -5, 1], [2**64 - 1, 2**64 - 2, 7]])
def test_the_mean_of_integers_does_not_overflow(values):
    first, *rest = np.array(values, np.uint64 if max(values) >= 2**63 else np.int64)
    result = relax.scatter_elements(first[None], np.array([0, 0]), np.array(rest), reduction="mean")
    assert result.item() == sum(values) // 3


def test_narrow_floats_are_summed_before_they_are_rounded():
    ones = opreg.cast(np.ones(300), "bfloat16")
    assert relax.index_put(ones[:1], [np.zeros(299, int)], ones[1:], accumulate=True) == 300


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_narrow_and_unsigned_indices(dtype):
    data = np.arange(300)
    assert relax.gather_elements(data, np.array([127], dtype)) == 127
    last = np.array([-1]).astype(dtype)
    if dtype == "uint64":
        with expect_call_error("18446744073709551615 at [0], which is out of range for size 300"):
            relax.gather_elements(data, last)
    else:
        assert relax.gather_elements(data, last) == (255 if dtype == "uint8" else 299)


def test_symbolic_shapes():
    x, y = T("int8", ("n", 3)), T("int8", ("m", 3))
    assert relax.concat.infer([x, y]).shape == ("m + n", 3)
    assert relax.repeat.infer(x, repeats=2).shape == ("6*n",)
    assert relax.tile.infer(x, repeats=[2, 2, 3]).shape == (2, "2*n", 9)
    assert relax.squeeze.infer(x).shape is None
    blocked = relax.layout_transform.infer(x, index_map=lambda i, j: (i // 4, j, i % 4))
    assert blocked.shape == ("(n + 3) // 4", 3, 4)
    pieces = relax.split.infer(x, indices_or_sections=[2, 5])
    assert [piece.shape[0].substitute({"n": 4}) for piece in pieces] == [2, 2, 0]
    assert relax.gather_nd.infer(x, T("int64", (5, "k"))).shape is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: relax.tile(make_zeros(4), repeats=[2**25, 2**25]),
        lambda: relax.repeat(make_zeros(4), repeats=2**62),
        lambda: relax.one_hot(np.arange(4), 1.0, 0.0, depth=2**50),
        lambda: relax.tile(make_zeros(0, 1, 1), repeats=[1, 2**40, 2**40]),
        lambda: relax.layout_transform(make_zeros(2), index_map=lambda i: (i // 2**50, i % 2**50)),
    ],
)
def test_a_result_that_is_too_large_is_refused(call):
    with pytest.raises(opreg.CallError, match=r"too large to allocate|is no shape"):
        call()


@pytest.mark.parametrize(
    ("dtype", "pad_value"),
    [("int8", 128), ("uint8", -1), ("bool", 2), ("float16", 1e6), ("float4_e1m2", 9)],
)
def test_out_of_range_pad_value_is_rejected(dtype, pad_value):
    with expect_call_error(f"pad_value {pad_value} does not fit {dtype}"):
        relax.layout_transform(
            make_zeros(1, dtype=dtype), index_map="i -> i % 2", pad_value=pad_value
        )


def test_separators_are_kept_on_the_node():
    def function(x):
        attrs = {"axis_separators": [1], "input_axis_separators": []}
        return relax.layout_transform(x, index_map=lambda i: (i // 2, i % 2), **attrs)

    (node,) = opreg.trace(function, T("int8", (4,))).nodes
    assert (node.axis_separators, node.input_axis_separators) == ((1,), ())
    assert str(node.index_map) == "(i) -> (i // 2, i % 2)"
    with expect_call_error("axis_separators = [3]"):
        relax.layout_transform(make_zeros(4), index_map="i -> i", axis_separators=[3])
