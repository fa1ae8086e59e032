import itertools
import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opreg
from opreg.model.dtypes import NAMED_SETS
from support import ROOT, expect_call_error

LOWBIT = json.loads((ROOT / "tests/data/lowbit.json").read_text("utf-8"))
NUMBERS = [name for name in NAMED_SETS["storable"] if name != "string"]


def get_codes(array):
    return array.view(f"u{array.itemsize}").tolist()


@pytest.mark.parametrize("dtype", ["hifloat8", "float4_e1m2", "float4_e2m1", "float8_e8m0"])
def test_recorded_codes_decode_bit_for_bit(dtype):
    expected = np.array(LOWBIT[dtype]["decode"], np.float32)
    decoded = opreg.cast(
        np.arange(len(expected), dtype="u1").view(opreg.numpy_dtype(dtype)), "float32"
    )
    is_number = ~np.isnan(expected)
    assert np.isnan(decoded[~is_number]).all()
    assert get_codes(decoded[is_number]) == get_codes(expected[is_number])
    assert get_codes(opreg.cast(expected, dtype)) == list(range(len(expected)))


@pytest.mark.parametrize("dtype", ["hifloat8", "float4_e1m2"])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_recorded_roundings(dtype, source):
    vectors = LOWBIT[dtype]["encode_vectors"]
    values = np.uint32([int(vector["f32_bits"], 16) for vector in vectors]).view(np.float32)
    assert get_codes(opreg.cast(values.astype(source), dtype)) == [
        vector["code"] for vector in vectors
    ]


def make_boundary_values():
    """Every rounding boundary of every small float, and a step to either side."""
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([bits - 1, bits, bits + 1, bits + 0x8000]).view(np.float32)
    return values[~np.isnan(values)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_encoding_agrees_with_torch(dtype):
    expected = torch.from_numpy(make_boundary_values()).to(getattr(torch, dtype)).float().numpy()
    assert get_codes(opreg.cast(opreg.cast(make_boundary_values(), dtype), "float32")) == get_codes(
        expected
    )


@pytest.mark.parametrize(
    "dtype", ["float6_e3m2fn", "float6_e2m3fn", "float4_e2m1fn", "float8_e8m0fnu"]
)
def test_encoding_agrees_with_ml_dtypes_within_range(dtype):
    limits = ml_dtypes.finfo(getattr(ml_dtypes, dtype))
    values = make_boundary_values()
    values = values[(values > max(float(limits.min), -9e9) * 2) & (values <= float(limits.max))]
    assert get_codes(opreg.cast(values, dtype)) == get_codes(values.astype(limits.dtype))
    assert opreg.cast(np.inf, dtype) == limits.max


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"])
@given(data=st.data())
def test_wide_values_next_to_a_tie_are_rounded_once(dtype, data):
    native = opreg.numpy_dtype(dtype)
    code = data.draw(st.integers(0, get_codes(np.array([ml_dtypes.finfo(native).max]))[0] - 1))
    neighbours = np.array([code, code + 1], f"u{native.itemsize}").view(native)
    tie = neighbours.astype(np.float64).mean()
    near = [np.nextafter(tie, 0), np.nextafter(tie, np.inf)]
    assert get_codes(opreg.cast(np.array(near), dtype)) == [code, code + 1]


@given(
    st.integers(-(2**63), 2**63 - 1)
    | st.builds(lambda a, d: (257 << a) + d, st.integers(0, 54), st.integers(-1, 1))
)
def test_large_integers_are_rounded_once(value):
    step = Fraction(2) ** max(abs(value).bit_length() - 8, 0)
    assert (
        int(opreg.cast(np.int64(value), "bfloat16").astype(np.float64))
        == round(value / step) * step
    )


def test_every_dtype_pair_preserves_representable_values():
    for source, target in itertools.product(NUMBERS, repeat=2):
        x = opreg.cast(np.ones((2, 3)), source)[:, ::2]
        y = opreg.cast(x, target)
        assert (y.dtype, np.shares_memory(x, y)) == (opreg.numpy_dtype(target), False)
        assert opreg.cast(y, "complex128").tolist() == [[1, 1]] * 2, (source, target)
        assert opreg.cast(x[0, 0, ...], target).shape == ()
        assert opreg.cast(x[:0], target).shape == (0, 2)


@pytest.mark.parametrize(
    ("dtype", "bits"), [("int4", 4), ("int2", 2), ("uint2", 2), ("uint1", 1), ("qint8", 8)]
)
def test_integers_wrap(dtype, bits):
    half = 0 if dtype[0] == "u" else 2 ** (bits - 1)
    values = range(-300, 300)
    wrapped = opreg.cast(opreg.cast(np.array(values), dtype), "int64")
    assert wrapped.tolist() == [(value + half) % 2**bits - half for value in values]


def test_float_to_integer_truncates():
    assert opreg.cast(opreg.cast([-8.9, -0.9, 7.9], "int4"), "int8").tolist() == [-8, 0, 7]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (8.0, "int4"),
        (-1.0, "uint8"),
        (2.0**63, "int64"),
        (np.inf, "int32"),
        (np.nan, "int8"),
        (np.nan, "float4_e1m2"),
        (np.nan, "float6_e2m3fn"),
    ],
)
def test_unrepresentable_value_is_rejected(value, dtype):
    with expect_call_error("cannot cast", dtype):
        opreg.cast(np.array([0, value]), dtype)


@pytest.mark.parametrize("dtype", ["string", "resource", "flaot16"])
def test_non_numeric_dtype_is_rejected(dtype):
    with expect_call_error("cast: "):
        opreg.cast(np.zeros(1), dtype)


def test_packing_is_little_endian_from_the_lowest_bit():
    assert opreg.pack(opreg.cast([1, -2, 7], "int4")).tolist() == [0xE1, 0x07]
    assert opreg.pack(opreg.cast([1, 0, 0, 1], "uint1")).tolist() == [0b1001]
    assert opreg.pack(np.array([1], ">u2")).tolist() == [1, 0]
    with expect_call_error("int4[3] takes 2 bytes, got 1"):
        opreg.unpack(b"\0", "int4", [3])


@given(st.sampled_from(NUMBERS), st.integers(0, 9), st.randoms())
def test_packed_bytes_are_one_little_endian_number(dtype, count, random):
    native, bits = opreg.numpy_dtype(dtype), opreg.model.dtypes.DTYPES[dtype].bits
    elements = [random.getrandbits(1 if dtype == "bool" else bits) for _ in range(count)]
    raw = b"".join(element.to_bytes(native.itemsize, "little") for element in elements)
    number = sum(element << (bits * index) for index, element in enumerate(elements))
    packed = opreg.pack(np.frombuffer(raw, native))
    assert packed.tobytes() == number.to_bytes(-(-count * bits // 8), "little")
    assert opreg.unpack(packed, dtype, [count]).tobytes() == raw
