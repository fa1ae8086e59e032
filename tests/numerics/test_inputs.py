"""Lists and masked arrays as arguments of the numeric functions."""

import numpy as np
import pytest

import opreg
from support import expect_call_error

MASKED = np.ma.array(np.uint8([[1, 99]]), mask=[[False, True]])


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([2**63 + 1, 1], "uint64", [2**63 + 1, 1]),
        ([[2**64 - 1], [1]], "uint64", [[2**64 - 1], [1]]),
        ([2**63 + 1, -1], "int64", [1 - 2**63, -1]),
        ([2**53 + 1, 0.5], "int64", [2**53 + 1, 0]),
        ([np.uint64([2**63 + 1]), np.int64([-1])], "uint8", [[1], [255]]),
        # Just above a tie of float32, which rounding to float64 first would turn into the tie.
        ([2**63 + 2**39 + 1, 1], "float32", [2**63 + 2**40, 1]),
        ([1e300, 1], "float32", [np.inf, 1]),
    ],
)
def test_cast_converts_each_list_element_from_its_exact_value(values, dtype, expected):
    result = opreg.cast(values, dtype)
    assert (result.dtype, result.tolist()) == (dtype, expected)


def test_functions_without_a_target_dtype_never_round_integers():
    assert opreg.to_format([2**63 + 1, 1], "ND").tolist() == [2**63 + 1, 1]
    assert opreg.pack([2**63 + 1, 1]).tobytes() == b"\1\0\0\0\0\0\0\x80\1" + bytes(7)
    assert opreg.to_format([2**60, 0.5], "ND").tolist() == [2**60, 0.5]
    with expect_call_error("pack: no dtype holds the integer 9223372036854775809"):
        opreg.pack([2**63 + 1, -1])


@pytest.mark.parametrize("value", [MASKED, [MASKED], ([1, np.ma.masked],)], ids=repr)
@pytest.mark.parametrize(
    "function",
    [
        lambda value: opreg.cast(value, "float32"),
        lambda value: opreg.to_format(value, "FRACTAL_NZ"),
        lambda value: opreg.to_format(value, "ND"),
        opreg.pack,
        lambda value: opreg.unpack(value, "uint8", [2]),
    ],
)
def test_masked_array_is_rejected(function, value):
    with expect_call_error("a masked array would lose its mask"):
        function(value)


def test_formatted_rejects_masked_data():
    with expect_call_error("Formatted: a masked array would lose its mask"):
        opreg.Formatted(MASKED.reshape(1, 1, 1, 2), "NHWC")
