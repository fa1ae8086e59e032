import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opreg import IndexMap
from opreg.numerics.remap import remap_array, restore_array
from support import expect_call_error

INVERTIBLE = [
    "(i, j) -> (j, i)",
    "(i, j) -> (j // 4, i, j % 4)",
    "(i, j) -> (i // 4, i // 2 % 2, j, i % 2)",
    "(i, j) -> (i // 6, i % 6 // 2, i % 2, j)",
    "(i, j) -> ((i + 1) // 4, j, (i + 1) % 4)",
    "(i, j) -> (i * 7 + j)",
    "(i, j) -> ((i * 7 + j) // 4, (i * 7 + j) % 4)",
    "(i, j) -> (i // 2 * 7 + j, 0, i % 2)",
    "(i, j) -> (i % 8, j)",
]
shapes = st.tuples(st.integers(0, 7), st.integers(0, 7))


def evaluate_map(text, index):
    """Apply the map with Python's own arithmetic."""
    output = eval(text.partition("->")[2], dict(zip("ij", index, strict=True)))
    return output if isinstance(output, tuple) else (output,)


@pytest.mark.parametrize("text", [*INVERTIBLE, "(i, j) -> (i + j, j)", "(i, j) -> (i, i, j)"])
@given(shapes)
def test_remap_and_restore_follow_the_map(text, shape):
    x = np.arange(1, 1 + shape[0] * shape[1]).reshape(shape)
    stored = remap_array(x, IndexMap(text), np.array(-1))
    expected = np.full(IndexMap(text).output_shape(shape), -1)
    for index in itertools.product(*map(range, shape)):
        expected[evaluate_map(text, index)] = x[index]
    np.testing.assert_array_equal(stored, expected, strict=True)
    np.testing.assert_array_equal(restore_array(stored, IndexMap(text), shape), x, strict=True)


@pytest.mark.parametrize("text", INVERTIBLE)
@given(shapes.filter(all))
def test_inverse_round_trips(text, shape):
    inverse = IndexMap(text).inverse(shape)
    for index in itertools.product(*map(range, shape)):
        assert inverse(*evaluate_map(text, index)) == index


@pytest.mark.parametrize(
    "text", ["(i, j) -> (i // 2, j)", "(i, j) -> (i * 2 + j)", "(i, j) -> (i)"]
)
def test_non_injective_map_is_rejected(text):
    with expect_call_error("is not injective", "map to the same index"):
        remap_array(np.zeros((3, 3)), IndexMap(text))
    with expect_call_error("has no inverse on [3, 3]"):
        IndexMap(text).inverse((3, 3))


def test_lambda_equals_its_text_form():
    assert IndexMap(lambda n, c: (n, c // 4, c % 4)) == IndexMap("(n,c)->(n,c//4,c%4)")


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("i // 4", "expected text such as"),
        ("(i, i) -> (i)", "distinct names"),
        ("(row) -> (rows)", "did you mean 'row'?"),
        ("(i, j) -> (i * j)", "by integers"),
        ("(i, j) -> (i // j)", "by integers"),
        ("(i) -> (i // 0)", "divides by zero"),
        ("(i) -> (open('x'))", "is not made of names"),
        (lambda *i: i, "must name each index"),
        (lambda i: 0 if i > 1 else i, "cannot trace"),
        (lambda i: i / 2, "by integers"),
    ],
)
def test_invalid_definition_is_rejected(definition, message):
    with expect_call_error(message):
        IndexMap(definition)
