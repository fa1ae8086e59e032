"""Applies an index map, or its inverse, to the elements of an array."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opreg.model.index_map import IndexMap, get_digit_extent
from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError


class BlockDecomposition(NamedTuple):
    """An index map as a pad, a reshape to `split`, a transpose by `order` and a final reshape."""

    padded: tuple[int, ...]
    window: tuple[slice, ...]
    """The region of the padded array that holds the elements."""
    split: tuple[int, ...]
    order: tuple[int, ...]


@lru_cache(maxsize=256)
def decompose_into_blocks(index_map: IndexMap, shape: tuple[int, ...]) -> BlockDecomposition | None:
    """Decompose a map that only splits axes and reorders the digits. Return None for others.

    Applying the decomposition needs no index array.
    """
    max_indices = {name: dim - 1 for name, dim in zip(index_map.indices, shape, strict=False)}
    digits_by_base = index_map.find_digits(shape)
    by_index = {str(base - base.terms.get((), 0)): base for base in digits_by_base or ()}
    if (
        not digits_by_base
        or len(by_index) < len(digits_by_base)
        or by_index.keys() != max_indices.keys()
    ):
        return None
    digits, padded, window = [], [], []
    for name, dim in zip(index_map.indices, shape, strict=True):
        shift = by_index[name].terms.get((), 0)
        axis_digits = [
            (digit, get_digit_extent(digit, max_indices))
            for digit in reversed(digits_by_base[by_index[name]])
        ]
        digits += axis_digits
        padded.append(math.prod(size for _, size in axis_digits))
        window.append(slice(shift, shift + dim))
    order = sorted(range(len(digits)), key=lambda i: (digits[i][0].axis, -digits[i][0].scale))
    strides = [1] * len(index_map.outputs)
    for digit, size in (digits[position] for position in reversed(order)):
        if size > 1 and digit.scale != strides[digit.axis]:
            return None  # The digits overlap, or leave gaps.
        strides[digit.axis] *= size
    return BlockDecomposition(
        tuple(padded), tuple(window), tuple(size for _, size in digits), tuple(order)
    )


def compute_destinations(index_map: IndexMap, shape: tuple[int, ...]) -> NDArray:
    """Return the flat output index of each element. Raise CallError if two are equal."""
    stored = index_map.output_shape(shape)
    flat = np.zeros(shape, np.intp)
    for position, size in zip(index_map(*np.indices(shape, sparse=True)), stored, strict=True):
        flat *= size
        flat += position
    ordered = np.sort(flat, axis=None)
    if (is_collision := ordered[1:] == ordered[:-1]).any():
        first, second = np.argwhere(flat == ordered[is_collision.argmax()])[:2].tolist()
        raise CallError(
            f"index map {index_map} is not injective: {first} and {second} map to the same index"
        )
    return flat


def check_injective(index_map: IndexMap, shape: tuple[int, ...]) -> None:
    """Raise CallError if `index_map` sends two elements of `shape` to one index."""
    if 0 not in shape and decompose_into_blocks(index_map, shape) is None:
        compute_destinations(index_map, shape)


def _make_padded(shape: tuple[int, ...], dtype: np.dtype, padding: NDArray | None) -> NDArray:
    return np.zeros(shape, dtype) if padding is None else np.full(shape, padding, dtype)


def remap_array(array: NDArray, index_map: IndexMap, padding: NDArray | None = None) -> NDArray:
    """Return a new array with `result[index_map(i)] = array[i]`, and `padding` or 0 elsewhere."""
    stored = index_map.output_shape(array.shape)
    blocks = decompose_into_blocks(index_map, array.shape) if array.size else None
    if blocks is None:
        result = _make_padded(stored, array.dtype, padding)
        if array.size:
            result.reshape(-1)[compute_destinations(index_map, array.shape)] = array
        return result
    if blocks.padded != array.shape:
        padded = _make_padded(blocks.padded, array.dtype, padding)
        padded[blocks.window] = array
        array = padded
    result = np.empty(stored, array.dtype)
    arranged = array.reshape(blocks.split).transpose(blocks.order)
    result.reshape(arranged.shape)[...] = arranged
    return result


def restore_array(stored: NDArray, index_map: IndexMap, shape: tuple[int, ...]) -> NDArray:
    """Invert `remap_array`, and return a new array of `shape`."""
    if 0 in shape:
        return np.empty(shape, stored.dtype)
    blocks = decompose_into_blocks(index_map, shape)
    if blocks is None:
        return np.asarray(stored.take(compute_destinations(index_map, shape)), stored.dtype)
    padded = np.empty(blocks.padded, stored.dtype)
    arranged = padded.reshape(blocks.split).transpose(blocks.order)
    arranged[...] = stored.reshape(arranged.shape)
    return padded if blocks.padded == shape else padded[blocks.window].copy()
