"""Packs arrays into the bytes that a device stores, and unpacks them."""

import math
from collections.abc import Sequence

import numpy as np

from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.tensor_type import TensorType
from opreg.numerics.inputs import to_plain_array
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import CallError
from opreg.support.messages import format_count


def _get_bit_width(dtype: object) -> int:
    name = get_dtype_name(numpy_dtype(dtype))
    if (bits := DTYPES[name].bits) is None:
        raise CallError(f"dtype {name} has no fixed width, and cannot be packed")
    return bits


def compute_packed_size(count: int, dtype: object) -> int:
    """Return the number of bytes that `count` packed elements occupy."""
    return -(-count * _get_bit_width(dtype) // 8)


def _regroup_bits(codes: NDArray, width: int, new_width: int, count: int) -> NDArray:
    """Split a stream of `width`-bit codes, lowest bit first, into `count` codes of `new_width`."""
    word_bits = math.lcm(width, new_width)
    per_word = word_bits // width
    words: NDArray = np.zeros(-(-codes.size // per_word), np.uint8 if word_bits == 8 else np.uint32)
    for index in range(per_word):
        part = codes[index::per_word]
        words[: part.size] |= (part & (2**width - 1)).astype(words.dtype) << (index * width)
    result = np.empty((words.size, word_bits // new_width), np.uint8)
    for index in range(result.shape[1]):
        result[:, index] = (words >> (index * new_width)) & (2**new_width - 1)
    return result.reshape(-1)[:count]


def pack(array: object) -> NDArray:
    """Serialize the elements of an array in row-major, little-endian order.

    Sub-byte elements are packed from the lowest bit, so the first of two int4 values is the low
    nibble. The last byte is padded with zeros.

    Args:
        array: A NumPy array.

    Returns:
        A new flat uint8 array.

    Raises:
        CallError: The dtype has no fixed width, or `array` is masked.
    """
    array = to_plain_array(array, "pack")
    bits = _get_bit_width(
        array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else array.dtype
    )
    if array.dtype.kind in "iufc":
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    raw = array.flatten().view(np.uint8)
    if bits >= 8:
        return raw
    return _regroup_bits(raw, bits, 8, compute_packed_size(array.size, array.dtype))


def unpack(data: object, dtype: object, shape: Sequence[int]) -> NDArray:
    """Invert `pack`.

    Args:
        data: Bytes, or an array of uint8 or int8.
        dtype: The dtype of the packed elements.
        shape: The shape of the result.

    Returns:
        A new NumPy array.

    Raises:
        CallError: `data` is not bytes, or its size does not match `dtype` and `shape`.
    """
    bits, declared = _get_bit_width(dtype), TensorType(dtype, shape)
    if isinstance(data, bytes | bytearray):
        data = np.frombuffer(data, np.uint8)
    raw = to_plain_array(data, "unpack")
    if raw.dtype not in (np.uint8, np.int8) or not declared.is_static:
        raise CallError(f"unpack takes bytes and a shape of integers, got {raw.dtype} and {shape}")
    count = math.prod(shape)
    if raw.size != (size := compute_packed_size(count, dtype)):
        raise CallError(f"unpack: {declared} takes {format_count(size, 'byte')}, got {raw.size}")
    raw = raw.flatten().view(np.uint8)
    codes = raw if bits >= 8 else _regroup_bits(raw, 8, bits, count)
    return codes.view(numpy_dtype(dtype)).reshape(shape)
