"""Conversion between any two dtypes, rounding once."""

__lazy_modules__ = ["opreg.numerics.inputs"]

from functools import cache, lru_cache

import numpy as np

from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.numerics import small_floats
from opreg.numerics.inputs import check_unmasked, may_have_rounded_integers, to_unmasked_array
from opreg.numerics.storage import (
    NDArray,
    get_compute_dtype,
    get_integer_range,
    is_native,
    numpy_dtype,
)
from opreg.support.errors import CallError

_MIN_TABLE_LOOKUP_SIZE = 2048  # Elements. For fewer, NumPy's own conversion is faster.


def cast(array: object, dtype: object) -> NDArray:
    """Convert values to another dtype, rounding once.

    A float rounds to nearest, and overflows to infinity or, if `dtype` has none, to its largest
    value. Conversion to an integer truncates a float and wraps an integer. Conversion to a real
    dtype drops the imaginary part.

    Args:
        array: A NumPy array, a number or a nested list of numbers.
        dtype: A dtype name, or a NumPy, ml_dtypes or torch dtype.

    Returns:
        A new NumPy array.

    Raises:
        CallError: A dtype is not numeric, `array` is masked, a float is outside the range of an
            integer `dtype`, or a value is NaN and `dtype` has no NaN.
    """
    values = array if type(array) is np.ndarray else to_unmasked_array(array, "cast")
    try:
        source, target = _get_numeric_dtype_name(values.dtype), _get_numeric_dtype_name(dtype)
    except (TypeError, ValueError) as error:
        raise CallError(f"cast: {error}") from None
    if values is not array and may_have_rounded_integers(array, values):
        return _convert_mixed_elements(np.array(array, object), target)
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return convert_array(values, source, target)


def _convert_mixed_elements(elements: NDArray, target: str) -> NDArray:
    """Convert an object array of numbers, each from its own dtype and not from a common one."""
    flat = elements.reshape(-1)
    indices_by_dtype: dict[np.dtype, list[int]] = {}
    for index, element in enumerate(flat):
        indices_by_dtype.setdefault(np.asarray(element).dtype, []).append(index)
    result = np.empty(flat.shape, numpy_dtype(target))
    for source, indices in indices_by_dtype.items():
        result[indices] = cast(flat[indices].astype(source), target)
    return result.reshape(elements.shape)


def widen_array(array: NDArray) -> NDArray:
    """Convert `array` to its compute dtype. Return `array` itself if it has that dtype."""
    name = get_dtype_name(array.dtype)
    compute_dtype = get_compute_dtype(name)
    return array if compute_dtype == name else convert_array(array, name, compute_dtype)


def make_array(numbers: object, dtype: str) -> NDArray:
    """Convert Python numbers to an array. Raise CallError for an integer outside `dtype`."""
    kind = DTYPES[dtype].kind
    check_unmasked(numbers, f"conversion to {dtype}")
    try:
        if kind in ("float", "complex", "bool"):
            return cast(np.array(numbers, kind), dtype)
        integers = np.array(numbers, get_compute_dtype(dtype))
    except (OverflowError, TypeError, ValueError) as error:
        raise CallError(str(error)) from None
    low, high = get_integer_range(dtype)
    if integers.size and not low <= int(integers.min()) <= int(integers.max()) <= high:
        raise CallError(f"{dtype} holds {low} to {high}")
    return cast(integers, dtype)


@lru_cache(maxsize=256)
def _get_numeric_dtype_name(dtype: object) -> str:
    name = get_dtype_name(dtype)
    if DTYPES[name].kind in ("string", "opaque"):
        raise ValueError(f"dtype {name} holds no numbers")
    return name


def convert_array(values: NDArray, source: str, target: str) -> NDArray:
    """Like `cast`, for an array in native byte order whose dtype name `source` is known."""
    if source == target:
        return values.copy()
    if not values.ndim:  # NumPy's functions would return scalars.
        return convert_array(values.reshape(1), source, target).reshape(())
    if not is_native(source) or (source == "float16" and values.size > _MIN_TABLE_LOOKUP_SIZE):
        values = _decode_values(values, source)
        if get_compute_dtype(source) == target:
            return values
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        return _encode_values(values, target)


def _decode_values(values: NDArray, source: str) -> NDArray:
    """Return the values as a new array in the compute dtype of `source`."""
    _, kind, bits, _ = DTYPES[source]
    if kind == "quantized":
        return values[source].copy()
    if kind == "float" and bits and bits <= 8:
        return small_floats.apply_table(
            small_floats.get_decode_table(source), values.view(np.uint8)
        )
    if source == "float16":  # The table is three times as fast as NumPy's conversion.
        return small_floats.apply_table(_get_float16_table(), values.view(np.uint16))
    return values.astype(get_compute_dtype(source))


@cache
def _get_float16_table() -> NDArray:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _encode_values(values: NDArray, target: str) -> NDArray:
    """Convert values of a native NumPy dtype to `target`."""
    kind = DTYPES[target].kind
    if kind == "bool":
        return values.astype(bool)
    if target == "complex32":
        halves = np.stack([values.real.astype(np.float16), values.imag.astype(np.float16)], -1)
        return np.ascontiguousarray(halves).view(numpy_dtype(target))[..., 0]
    if kind != "complex":
        values = values.real
    if kind not in ("float", "complex"):
        return _convert_to_integer(values, target)
    if is_native(target):
        return values.astype(target)
    if target == "bfloat16":
        return _round_to_odd_float32(values).astype(numpy_dtype(target))
    exact = values if values.dtype == np.float16 else _round_to_odd_float32(values)
    return small_floats.encode_floats(exact, target)


def _convert_to_integer(values: NDArray, target: str) -> NDArray:
    low, high = get_integer_range(target)
    if values.dtype.kind == "f" and values.size:
        # Python compares floats with big integers exactly, and NumPy does not.
        for extreme in (float(values.min()), float(values.max())):
            if not low - 1 < extreme < high + 1:
                raise CallError(f"cannot cast {extreme} to {target}, which holds {low} to {high}")
    integers = values.astype(get_compute_dtype(target))
    if mask := _get_sub_byte_mask(target):
        integers &= mask
    return integers if is_native(target) else integers.view(numpy_dtype(target))


@cache
def _get_sub_byte_mask(name: str) -> int:
    bits = DTYPES[name].bits or 8
    return (1 << bits) - 1 if bits < 8 else 0


def _round_to_odd_float32(values: NDArray) -> NDArray:
    """Convert to float32, rounding inexact values to the neighbor with an odd mantissa.

    Rounding the result to any narrower float then equals rounding the original value once.
    """
    if values.dtype == np.float32 or values.itemsize <= 2:
        return values.astype(np.float32, copy=False)
    if values.dtype.kind != "f" and values.itemsize == 8:
        is_large = np.abs(values.astype(np.float64)) >= 2.0**53
        low_bits = values & 0xFFF
        values = np.where(is_large & (low_bits != 0), (values - low_bits) | 0x800, values)
    exact = values.astype(np.float64, copy=False)
    rounded = exact.astype(np.float32)
    rounded_away, is_inexact = np.abs(rounded) > np.abs(exact), rounded != exact
    bits = rounded.view(np.uint32)
    bits -= rounded_away
    bits |= is_inexact
    return rounded
