"""Ops that rearrange whole tensors. Results may be views of inputs, which opreg then copies."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

import opreg
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.numerics.cast import make_array
from opreg.numerics.remap import remap_array
from opreg.numerics.storage import NDArray
from opreg_ops._common.output_types import get_shape


def concat(tensors: Sequence[NDArray], *, axis: int | None) -> NDArray:
    return np.concatenate(tensors, axis or 0)


def expand_dims(x: NDArray, *, output_types: opreg.TensorType, **_: object) -> NDArray:
    return x.reshape(get_shape(output_types)).copy()


squeeze = expand_dims


def layout_transform(
    x: NDArray, *, index_map: opreg.IndexMap, pad_value: float | None, **_: object
) -> NDArray:
    return remap_array(
        x,
        index_map,
        None if pad_value is None else make_padding(pad_value, get_dtype_name(x.dtype)),
    )


def make_padding(value: float, dtype: str) -> NDArray:
    """Convert `pad_value` to a rank-0 array, or raise CallError if `dtype` cannot hold it."""
    try:
        padding = make_array(value, dtype)
        stored_value = opreg.cast(padding, "float64").item()
    except opreg.CallError:
        pass
    else:
        # Rounding changes a float by at most 25%; a larger change is an overflow.
        is_rounded = DTYPES[dtype].kind in ("float", "complex") and abs(stored_value) < np.inf
        is_rounded = is_rounded and (abs(value) < 1 or abs(stored_value - value) <= abs(value) / 4)
        if stored_value == float(value) or value != value or is_rounded:
            return padding
    raise opreg.CallError(f"pad_value {value} does not fit {dtype}")


def permute_dims(x: NDArray, *, axes: Sequence[int] | None) -> NDArray:
    return x.transpose(axes).copy()


def split(x: NDArray, *, indices_or_sections: int | Sequence[int], axis: int) -> list[NDArray]:
    split_points = indices_or_sections
    if isinstance(split_points, int):
        split_points = [
            -(-x.shape[axis] // split_points) * section for section in range(1, split_points)
        ]
    leading_slices = (slice(None),) * (axis % x.ndim)
    return [
        x[(*leading_slices, slice(*bounds))].copy() for bounds in pairwise([0, *split_points, None])
    ]


def stack(tensors: Sequence[NDArray], *, axis: int | None) -> NDArray:
    leading_slices = (slice(None),) * ((axis or 0) % (tensors[0].ndim + 1))
    return np.concatenate(
        [tensor[(*leading_slices, None)] for tensor in tensors], len(leading_slices)
    )


def repeat(data: NDArray, *, repeats: int, axis: int | None) -> NDArray:
    return data.repeat(repeats, axis)


def tile(data: NDArray, *, output_types: opreg.TensorType, **_: object) -> NDArray:
    result = np.empty(get_shape(output_types), data.dtype)
    if result.size:
        sizes = (1,) * (result.ndim - data.ndim) + data.shape
        # Split each axis into (repeat, element). Drop axes of size 1, as NumPy limits the rank.
        axes = [
            a
            for n, size in zip(result.shape, sizes, strict=True)
            for a in ((n // size, 1), (size, size))
        ]
        target, source = zip(*[axis for axis in axes if axis[0] > 1] or [(1, 1)], strict=True)
        result.reshape(target)[...] = data.reshape(source)
    return result


def flip(data: NDArray, *, axis: int) -> NDArray:
    return data[(*(slice(None),) * (axis % data.ndim), slice(None, None, -1))].copy()


def meshgrid(tensors: Sequence[NDArray], *, indexing: str | None) -> list[NDArray]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    results = [np.empty([len(tensors[axis]) for axis in axes], t.dtype) for t in tensors]
    for result, tensor, axis in zip(results, tensors, axes, strict=True):
        result[...] = tensor.reshape((len(tensor),) + (1,) * (len(axes) - axis - 1))
    return results
