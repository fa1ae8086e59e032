import inspect
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg.support.caches import MAX_CACHE_ENTRIES
from opreg_ops import ge
from support import define_op, expect_call_error, expect_error, make_zeros

SAME = "types: {T: any}\ninputs: {x: 'T[*S]'}\noutputs: {y: 'T[*S]'}\n"


def define_attr_op(declaration):
    """An op, and the values of its attr that its reference has seen."""
    seen = []
    return define_op(f"attrs: {{a: {declaration}}}", lambda *, a: seen.append(a)), seen


@pytest.mark.parametrize(
    ("declaration", "argument", "normal", "wrong"),
    [
        ("int", np.int8(1), 1, [True, 1.0, "1", None, 2**63]),
        ("float", 1, 1.0, [True, "1", 10**400]),
        ("bool", np.True_, True, [1, "true"]),
        ("str", "a", "a", [b"a", 1]),
        ("bytes", bytearray(b"a"), b"a", ["a"]),
        ("dtype", np.float16, "float16", ["flaot16", 1, float]),
        ("'list[int]'", [1, 2], (1, 2), [(True, 2), [1.0, 2], 1, "12"]),
        ("'list[list[int]]'", [[1], ()], ((1,), ()), [[1], [[True], []]]),
        ("'list[float]'", (1, 2.5), (1.0, 2.5), [[None]]),
        ("int | None", None, None, [1.0]),
        ("float | int", 1, 1, ["1"]),
        ("'int | list[int]'", range(2), (0, 1), [[0.0]]),
        ("named_attrs", {"k": [1]}, opreg.NamedAttrs({"k": (1,)}), [{1: 2}, {"k": object()}]),
        ("{type: float, min: 0, max: 1}", 1, 1.0, [-0.1, 1.1, math.nan]),
        ("{type: 'list[int]', min: 1}", [1], (1,), [[1, 0]]),
        ("{type: str, choices: [no, on]}", "on", "on", ["off", True]),
        ("{type: int, required: false}", None, None, ["a"]),
    ],
)
def test_attrs_are_checked_even_when_an_equal_value_is_cached(declaration, argument, normal, wrong):
    op, seen = define_attr_op(declaration)
    op(a=normal)
    op(a=argument)
    assert [repr(value) for value in seen] == [repr(normal)] * 2
    for value in wrong:
        with expect_call_error("Op: attr 'a' must be"):
            op(a=value)


def test_kernel_gets_signed_zero_and_nan_of_each_call():
    op, seen = define_attr_op("'float | list[float]'")
    plain, seen_plain = define_attr_op("float")
    for value in (0.0, -0.0, math.nan, float("nan"), 0.0):
        op(a=[value])
        plain(a=value)
    assert str(seen_plain) == str([value for (value,) in seen]) == "[0.0, -0.0, nan, nan, 0.0]"


def test_tensor_attrs_are_never_cached():
    op, seen = define_attr_op("{type: tensor, default: {dtype: int8, shape: [2], data: [1, 2]}}")
    op()
    op(a=np.int8([3, 4]))
    op(a=np.int8([5, 6]))
    assert [array.tolist() for array in seen] == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        (2, {}, "missing input 'gamma'"),
        (4, {}, "takes 3 inputs, got 4; attrs are passed by keyword"),
        (3, {"epsilonn": 1}, "unknown input or attr 'epsilonn'; did you mean 'epsilon'?"),
    ],
)
@pytest.mark.parametrize("function", [ge.add_rms_norm, ge.add_rms_norm.infer])
def test_wrong_arguments_are_both_call_and_type_errors(function, inputs, attrs, message):
    with expect_call_error("AddRmsNorm: ", message) as error:
        function(*[make_zeros(2)] * inputs, **attrs)
    assert isinstance(error.value, TypeError)


def test_missing_attr_is_named():
    with expect_call_error("Op: missing attr 'a'"):
        define_attr_op("int")[0]()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (None, "must be a tensor, got None"),
        ([1.0], "must be a tensor, got list"),
        (np.ma.zeros(2), "must be a tensor, got MaskedArray"),
        (opreg.TensorType("int8", (2,)), "must be a tensor, got TensorType"),
        (np.zeros(2, object), "unknown dtype 'object'"),
        (np.zeros(2, np.dtype("f4").newbyteorder()), "byte order"),
    ],
)
def test_non_tensor_input_is_refused(argument, message):
    with expect_call_error("input 'x'", message):
        define_op(SAME, np.copy)(argument)


def test_scalars_take_the_dtype_of_their_variable():
    op = define_op(
        "types: {T: any}\ninputs: {x: T, s: 'T[]', n: 'int32[]'}\noutputs: {y: T}",
        lambda x, s, n: x + s * n,
    )
    assert op(np.int8([1]), 2, 3).tolist() == [7]
    assert op(np.float16([1]), 2, np.int32(3)).dtype == np.float16
    assert op(1.5, 2.0, 1).dtype == np.float64
    for scalar in (1.5, 300, True):
        with expect_call_error("input 's' must be int8, got"):
            op(np.int8([1]), scalar, 1)
    with expect_call_error("s is float64, but x set T to float32"):
        op(make_zeros(1), np.float64(1), 1)


def test_optional_inputs_keep_their_positions():
    op = define_op(
        "inputs: {a: {optional: true}, b: any, c: {optional: true}}\noutputs: {y: 'int64[2]'}",
        lambda a, b, c: np.array([a is None, c is None], int),
    )
    assert str(inspect.signature(op)) == "(a, b, c=None)"
    assert op(None, make_zeros(1)).tolist() == op(b=make_zeros(1)).tolist() == [1, 1]
    assert op(make_zeros(1), make_zeros(1), c=make_zeros(1)).tolist() == [0, 0]


def test_dynamic_ports_and_a_count_from_the_caller():
    op = define_op(
        "inputs: {xs: {dynamic: true}}\noutputs: {ys: {type: float32, dynamic: true}}",
        lambda xs, *, ys_count: np.array_split(np.concatenate(xs), ys_count),
    )
    parts = op([make_zeros(2), make_zeros(4)], ys_count=3)
    assert type(parts) is tuple
    assert [part.shape for part in parts] == [(2,)] * 3
    with expect_call_error("input 'xs' must be a list of tensors, got ndarray"):
        op(make_zeros(2, 2), ys_count=1)


def test_subgraphs_reach_the_kernel():
    op = define_op(SAME + "regions: {body: }", lambda x, *, body: body(x))
    assert op(np.float32([1]), body=np.negative) == -1
    with expect_call_error("attr 'body' must be graph"):
        op(make_zeros(1), body=1)


def test_outputs_never_share_memory_with_each_other():
    op = define_op("outputs: {a: float32, b: float32}", lambda: (make_zeros(2),) * 2)
    assert not np.shares_memory(*op())


def test_references_compute_in_float32_and_round_once():
    op = define_op(SAME, lambda x: (x + 2048) - 2048)
    assert op(np.float16([1])) == 1  # In float16, 2049 is 2048.
    just_above_a_tie = 1 + 2.0**-8 + 2.0**-30
    op = define_op("outputs: {y: 'bfloat16[]'}", lambda: just_above_a_tie)
    assert float(op()) == 1 + 2.0**-7


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (
            (make_zeros(4, 2880), make_zeros(1)),
            "output 'y' must have shape [4, 3072], got [4, 2880]",
        ),
        (
            (make_zeros(4, 3072, dtype="float64"), make_zeros(1)),
            "output 'y' must be float32, got float64",
        ),
        ((make_zeros(4, 3072), [0.0]), "output 'z' must be an array, got list"),
        ((make_zeros(4, 3072),), "must return 2 outputs, got 1"),
        (make_zeros(2, 1), "must return 2 outputs, got ndarray"),
    ],
)
def test_kernel_results_are_checked_on_first_call(returned, message):
    op = define_op("inputs: {x: 'float32[M]'}\noutputs: {y: 'float32[M, 3072]', z: 'float32[1]'}")
    op.kernel("npu")(lambda x: returned)
    with opreg.backend("npu"), expect_error(opreg.BackendError, "Op: on backend 'npu'", message):
        op(make_zeros(4))


def test_lossy_cast_of_reference_result_raises():
    with expect_error(opreg.BackendError, "must be int8, got float64"):
        define_op("outputs: {y: int8}", lambda: np.array([1.5]))()
    with expect_call_error("output 'y': cannot cast 300.0 to int8"):
        define_op("outputs: {y: int8}", lambda: np.array([300.0]))()


class TestRefs:
    DEFINITION = "types: {T: any}\ninputs: {x: 'T[N]', d: 'T[N]'}\noutputs: {x: }"

    @pytest.mark.parametrize("dtype", [np.float32, np.float16])
    @pytest.mark.parametrize(
        "reference",
        [
            lambda x, d: x + d,
            lambda x, d: np.add(x, d, out=x),
            lambda x, d: x.__setitem__(..., x + d),
        ],
    )
    def test_ref_is_updated_and_returned(self, reference, dtype):
        x = np.ones(4, dtype)
        view = x[::2]
        assert define_op(self.DEFINITION, reference)(view, np.ones(2, dtype)) is view
        assert x.tolist() == [2, 1, 2, 1]

    def test_refused_call_leaves_ref_unchanged(self):
        x, op = make_zeros(2), define_op(self.DEFINITION, lambda x, d: np.add(x, 1, out=x))
        with expect_call_error("'d' must have shape [N]"):
            op(x, make_zeros(3))
        x.flags.writeable = False
        with expect_call_error("'x' is updated in place, but is read-only"):
            op(x, make_zeros(2))
        assert not x.any()

    def test_other_output_can_be_old_value_of_ref(self):
        op = define_op("inputs: {x: float32}\noutputs: {x: , old: float32}", lambda x: (x + 1, x))
        assert [array.tolist() for array in op(make_zeros(1))] == [[1], [0]]


def test_caches_are_bounded_and_safe_under_threads():
    op = define_op(SAME, np.negative)
    with ThreadPoolExecutor(8) as pool:
        sizes = range(3 * MAX_CACHE_ENTRIES)
        assert list(pool.map(lambda size: len(op(make_zeros(size, 0))), sizes)) == list(sizes)
    assert len(op.operator.plan_cache.plans) <= MAX_CACHE_ENTRIES + 8


def test_arrays_ops_and_results_survive_pickling():
    x = pickle.loads(pickle.dumps(np.ones(2, np.float32)))
    result = pickle.loads(pickle.dumps(ge.add_rms_norm))(x, x, x)
    assert pickle.loads(pickle.dumps(result)).x.tolist() == [2, 2]


def test_first_built_in_call_defers_expensive_imports():
    program = """
import sys, numpy as np
from opreg_ops import ge
ge.add_rms_norm(*[np.ones(2, np.float16)] * 3)
print(*sorted({"pydantic", "yaml", "ml_dtypes", "click", "importlib.metadata"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == []
