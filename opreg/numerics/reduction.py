"""Elementwise reduction of several arrays, first to last, rounding once."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.model.tensor_type import format_shape
from opreg.numerics.cast import convert_array, widen_array
from opreg.numerics.storage import NDArray, get_compute_dtype
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name

type Reduction = str | Callable[[NDArray, NDArray], NDArray]

_INTEGER_KINDS = ("bool", "int", "uint", "quantized")
_REAL_KINDS = (*_INTEGER_KINDS, "float")


class NamedReduction(NamedTuple):
    """The ufunc of a reduction, and the dtype kinds that it supports."""

    ufunc: np.ufunc
    dtype_kinds: tuple[str, ...]


REDUCTIONS = {
    "sum": NamedReduction(np.add, (*_REAL_KINDS, "complex")),
    "max": NamedReduction(np.maximum, _REAL_KINDS),
    "min": NamedReduction(np.minimum, _REAL_KINDS),
    "product": NamedReduction(np.multiply, (*_REAL_KINDS, "complex")),
    "average": NamedReduction(np.add, ("float", "complex")),
    "bitwise_and": NamedReduction(np.bitwise_and, _INTEGER_KINDS),
    "bitwise_or": NamedReduction(np.bitwise_or, _INTEGER_KINDS),
    "bitwise_xor": NamedReduction(np.bitwise_xor, _INTEGER_KINDS),
}

_BLOCK_SIZE = 1 << 16  # Elements. The accumulator of one block fits in the CPU cache.


def check_reduction(reduction: Reduction, dtype: str) -> None:
    """Raise CallError unless `reduction` is a function, or a name that supports `dtype`."""
    if callable(reduction):
        return
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise CallError(format_unknown_name("reduction", reduction, REDUCTIONS))
    if DTYPES[dtype].kind not in REDUCTIONS[reduction].dtype_kinds:
        raise CallError(f"there is no {reduction} of {dtype}")


def reduce_into(out: NDArray, parts: Sequence[NDArray], reduction: str, dtype: str) -> None:
    """Reduce the flat arrays `parts` into `out`, which may alias the first or second of them."""
    ufunc, compute_dtype = REDUCTIONS[reduction].ufunc, get_compute_dtype(dtype)
    with np.errstate(all="ignore"):
        for start in range(0, out.size, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            operands = (
                convert_array(part[block], dtype, compute_dtype)
                if compute_dtype != dtype
                else part[block]
                for part in parts
            )
            total = next(operands)
            accumulator = out[block] if compute_dtype == dtype else total
            for operand in operands:
                total = ufunc(total, operand, out=accumulator)
            if reduction == "average":
                total = _divide_by_count(total, len(parts), accumulator)
            if compute_dtype != dtype:
                out[block] = convert_array(total, compute_dtype, dtype)
            elif total is not accumulator:
                accumulator[...] = total


def _divide_by_count(total: NDArray, count: int, out: NDArray) -> NDArray:
    # Divide the components separately: complex division turns an infinity into NaN.
    real = total.real.dtype
    np.divide(total.view(real), count, out=out.view(real))
    return out


def reduce_with_function(
    parts: Sequence[NDArray], function: Callable[[NDArray, NDArray], NDArray], dtype: str
) -> NDArray:
    """Reduce with a user's `function`, which receives copies of `parts` in the compute dtype."""
    shape = parts[0].shape
    total = np.asarray(reduce(function, (widen_array(part.copy()) for part in parts)))
    if total.shape != shape:
        actual_shape = format_shape(total.shape)
        raise CallError(
            f"the reduction must keep the shape {format_shape(shape)}, got {actual_shape}"
        )
    if dtype == "string":
        return total.astype(np.dtypes.StringDType())
    if not np.can_cast(total.dtype, get_compute_dtype(dtype), "same_kind"):
        raise CallError(f"the reduction must keep the dtype {dtype}, got {total.dtype}")
    return convert_array(total, get_dtype_name(total.dtype), dtype)
