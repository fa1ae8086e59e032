import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from opreg.model.dims import UNKNOWN, Dim, compare_equal, compare_less_equal, parse_size
from support import T, expect_call_error

expressions = st.recursive(
    st.sampled_from("NMK") | st.integers(-4, 9).map("({})".format),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=8,
)
sizes = st.fixed_dictionaries({name: st.integers(0, 12) for name in "NMK"})


def evaluate_in_python(text, values):
    try:
        return eval(text, dict(values))
    except ZeroDivisionError:
        assume(False)


@given(expressions, sizes)
def test_normal_form_preserves_the_value(text, values):
    expected, size = evaluate_in_python(text, values), parse_size(text)
    assert evaluate_in_python(str(size), values) == expected
    assert (size.substitute(values) if isinstance(size, Dim) else size) == expected
    assert parse_size(str(size)) == size


@given(expressions, expressions, sizes)
def test_decided_comparison_holds_for_all_sizes(left, right, values):
    left_value, right_value = evaluate_in_python(left, values), evaluate_in_python(right, values)
    assert compare_equal(parse_size(left), parse_size(right)) in (
        UNKNOWN,
        left_value == right_value,
    )
    assert compare_less_equal(parse_size(left), parse_size(right)) in (
        UNKNOWN,
        left_value <= right_value,
    )


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("N + M - N", "M"),
        ("(N + 1) * (N - 1)", "N*N - 1"),
        ("(4*N + 6) // 2", "2*N + 3"),
        ("N * M // M", "N"),
        ("(2*N + 1) % 2", 1),
        ("min(N, N + 1)", "N"),
        ("(N % 4) // 4", 0),
    ],
)
def test_expression_simplifies_to_normal_form(text, normal):
    assert parse_size(text) == normal


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [("N", "M", UNKNOWN), ("N", "N + 1", False), ("2*N", "7", False), ("N + N", "2*N", True)],
)
def test_equality_is_three_valued(left, right, expected):
    assert compare_equal(parse_size(left), parse_size(right)) is expected


def test_tensor_type_is_immutable_and_hashable():
    t = T("FP16", ["N", "1 + N", None, -1, 4], "fractal_nz")
    assert (t.dtype, t.shape, t.format) == ("float16", ("N", "N + 1", None, None, 4), "FRACTAL_NZ")
    assert str(t) == "float16[N, N + 1, ?, ?, 4] FRACTAL_NZ"
    assert pickle.loads(pickle.dumps(t)) == eval(repr(t), {"TensorType": T}) == t
    assert len({T("int8", ()), T("int8"), T("int8", ())}) == 2
    with pytest.raises(AttributeError):
        t.dtype = "int8"


@pytest.mark.parametrize("shape", [(-2,), (1.5,), (True,), "N", 4, ("N +",), ("9**9",), (1,) * 65])
def test_invalid_shape_raises(shape):
    with expect_call_error("TensorType"):
        T("int8", shape)
