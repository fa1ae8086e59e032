import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from opreg.model.dtypes import DTYPES, NAMED_SETS, get_dtype_name, promote_dtypes

IN_TORCH = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
IN_TORCH += " complex32 complex64 complex128"


def test_promotion_matches_torch_on_common_dtypes():
    for left, right in itertools.product(IN_TORCH.split(), repeat=2):
        expected = torch.promote_types(getattr(torch, left), getattr(torch, right))
        assert f"torch.{promote_dtypes(left, right)}" == str(expected)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("uint16", "uint16", "uint16"),
        ("uint16", "int32", None),
        ("uint32", "uint64", None),
        ("uint32", "float64", None),
        ("uint16", "complex64", "complex64"),
        ("uint64", "complex64", "complex128"),
        ("float8_e5m2", "float32", None),
        ("int4", "int4", "int4"),
    ],
)
def test_promotion_of_other_dtypes_follows_ge(left, right, expected):
    assert promote_dtypes(left, right) == promote_dtypes(right, left) == expected


def test_every_ge_number_names_one_dtype():
    assert sorted(dtype.code for dtype in DTYPES.values()) == [n for n in range(43) if n != 5]


def test_named_set_sizes_match_ge():
    sizes = {"RealNumberType": 12, "OrdinaryType": 16, "NumberType": 18, "BasicType": 20}
    assert {name: len(set(NAMED_SETS[name])) for name in sizes} == sizes


@pytest.mark.parametrize(
    "spelling",
    [
        "bfloat16",
        "BF16",
        "BFloat16",
        ml_dtypes.bfloat16,
        np.dtype(ml_dtypes.bfloat16),
        torch.bfloat16,
    ],
)
def test_dtype_spellings_are_normalized(spelling):
    assert get_dtype_name(spelling) == "bfloat16"


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("float", "float32 or float64"), (int, "int32 or int64"), ("flaot16", "'float16'")],
)
def test_ambiguous_or_unknown_spelling_suggests_a_dtype(spelling, message):
    with pytest.raises(ValueError, match=message):
        get_dtype_name(spelling)
