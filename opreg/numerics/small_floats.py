"""Floats of eight bits or fewer, converted by table look-up."""

from functools import cache

import numpy as np

from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import CallError

_BLOCK_SIZE = 1 << 15  # Elements. The temporaries of one block fit in the CPU cache.
_NO_CODE = 0xFF  # Marks NaN in the tables of types that have none; those use six bits at most.

# For each prefix of a hifloat8's seven low bits: the widths of its exponent and mantissa.
_HIFLOAT8_FIELDS = {"11": (4, 1), "10": (3, 2), "01": (2, 3), "001": (1, 3), "0001": (0, 3)}
_HIFLOAT8_INFINITY = 0x6F
_HIFLOAT8_NAN = 0x80


def _decode_hifloat8_magnitude(code: int) -> float:
    """Decode the low seven bits. The code of infinity decodes to the finite value it replaces."""
    bits = f"{code:07b}"
    for prefix, (exponent_width, mantissa_width) in _HIFLOAT8_FIELDS.items():
        if bits.startswith(prefix):
            field = bits[len(prefix) :][:exponent_width]
            exponent = int(f"1{field[1:]}", 2) * (-1 if field[0] == "1" else 1) if field else 0
            return float(2.0**exponent * (1 + int(bits[-mantissa_width:], 2) / 2**mantissa_width))
    return 2.0 ** (code - 23) if code else 0.0


@cache
def get_decode_table(name: str) -> NDArray:
    """Return the float32 value of each of the 256 codes of the dtype `name`."""
    codes = np.arange(256, dtype=np.uint8)
    if name == "hifloat8":
        magnitudes = np.array([_decode_hifloat8_magnitude(code) for code in range(128)], np.float32)
        magnitudes[_HIFLOAT8_INFINITY] = np.inf
        values = np.concatenate([magnitudes, -magnitudes])
        values[_HIFLOAT8_NAN] = np.nan
        return values
    if name == "float4_e1m2":
        return np.array((codes & 7) * np.where(codes & 8, -0.25, 0.25), np.float32)
    return codes.view(numpy_dtype(name)).astype(np.float32)


def _encode_hifloat8(values: NDArray) -> NDArray:
    magnitudes = np.array([_decode_hifloat8_magnitude(code) for code in range(128)])
    order = np.argsort(magnitudes)
    midpoints = (magnitudes[order[:-1]] + magnitudes[order[1:]]) / 2
    codes = order[np.searchsorted(midpoints, np.abs(values), side="right")]  # Ties away from zero.
    signed = codes | np.where((values < 0) & (codes != 0), 0x80, 0)
    return np.asarray(np.where(np.isnan(values), _HIFLOAT8_NAN, signed))


def _encode_directly(values: NDArray, name: str) -> NDArray:
    """Return the codes of `values` without a table. This builds the encode tables."""
    if name == "hifloat8":
        return _encode_hifloat8(values)
    decode_table = get_decode_table(name)
    if not np.isinf(decode_table).any():
        values = np.clip(values, -np.nanmax(decode_table), np.nanmax(decode_table))
    if name == "float4_e1m2":
        codes = np.rint(np.abs(values) * 4).astype(np.uint8) | (np.signbit(values) * 8)
    elif name == "float8_e8m0fnu":
        # It has no zero, so its least value is the nearest; ties go up, as in torch.
        exponents = np.frexp(np.maximum(values.astype(np.float64), decode_table[0]) * (4 / 3))[1]
        codes = np.where(values >= 0, exponents + 126, 0xFF)
    else:
        codes = values.astype(numpy_dtype(name)).view(np.uint8)
    return np.asarray(codes if _has_nan(name) else np.where(np.isnan(values), _NO_CODE, codes))


@cache
def _get_encode_table(name: str, width: int) -> NDArray:
    """Return the code of each 16-bit key: a float16, or the high half of a float32."""
    keys = np.arange(1 << 16, dtype=np.uint32)
    bits = keys.astype(np.uint16) if width == 2 else keys << 16
    with np.errstate(all="ignore"):
        return _encode_directly(bits.view(f"f{width}").astype(np.float32), name).astype(np.uint8)


def _round_to_odd_high_half(bits: NDArray) -> NDArray:
    """Return the high 16 bits of float32 `bits`, made odd if the low 16 are not zero.

    This keeps each value on the same side of every rounding boundary of a narrower float.
    """
    keys = bits & 0xFFFF
    keys += 0xFFFF
    keys |= bits
    keys >>= 16
    return keys


def apply_table(table: NDArray, keys: NDArray) -> NDArray:
    """Return `table[keys]` for in-range unsigned keys. 32-bit keys are first reduced to 16."""
    flat = keys.reshape(-1)
    result = np.empty(keys.shape, table.dtype)
    flat_result = result.reshape(-1)
    for start in range(0, flat.size, _BLOCK_SIZE):
        block = flat[start : start + _BLOCK_SIZE]
        block = _round_to_odd_high_half(block) if block.itemsize == 4 else block
        table.take(block, out=flat_result[start : start + _BLOCK_SIZE], mode="wrap")
    return result


def encode_floats(values: NDArray, name: str) -> NDArray:
    """Round float16 or float32 values to the small float `name`."""
    table = _get_encode_table(name, values.itemsize)
    codes = apply_table(table, values.view(f"u{values.itemsize}"))
    if not _has_nan(name) and codes.max(initial=0) == _NO_CODE:
        raise CallError(f"cannot cast NaN to {name}, which has no NaN")
    return codes.view(numpy_dtype(name))


@cache
def _has_nan(name: str) -> bool:
    return bool(np.isnan(get_decode_table(name)).any())
