"""Converts the arguments of the numeric functions to NumPy arrays without losing information."""

import sys

import numpy as np

from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError

_MAX_EXACT_INTEGER = 2**53  # In float64.


def to_plain_array(value: object, caller: str) -> NDArray:
    """Like `np.asarray`, but raise CallError where that would drop a mask or round an integer."""
    array = to_unmasked_array(value, caller)
    if not may_have_rounded_integers(value, array):
        return array
    elements = np.array(value, object)
    is_integer = [np.asarray(element).dtype.kind in "biu" for element in elements.flat]
    if all(is_integer) and array.min() >= 0:
        return elements.astype(np.uint64)
    for element, rounded, is_int in zip(elements.flat, array.real.flat, is_integer, strict=True):
        if is_int and int(element) != int(rounded):
            raise CallError(
                f"{caller}: no dtype holds the integer {element} and the other elements exactly; "
                "convert them with opreg.cast"
            )
    return array


def to_unmasked_array(value: object, caller: str) -> NDArray:
    """Like `np.asarray`, but raise CallError if `value` is ragged or has a mask."""
    check_unmasked(value, caller)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise CallError(f"{caller}: {error}") from None


def check_unmasked(value: object, caller: str) -> None:
    """Raise CallError if `value` is a masked array, or a nested list that contains one."""
    if type(value) is np.ndarray or "numpy.ma" not in sys.modules:
        return
    pending, visited = [[value]], set()
    while pending:
        items = pending.pop()
        item_types = set(map(type, items))
        if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
            raise CallError(
                f"{caller}: a masked array would lose its mask; pass array.filled(value)"
            )
        if any(issubclass(item_type, list | tuple) for item_type in item_types):
            for item in items:
                if isinstance(item, list | tuple) and id(item) not in visited:
                    visited.add(id(item))
                    pending.append(list(item))


def may_have_rounded_integers(value: object, array: NDArray) -> bool:
    """Return True if NumPy may have rounded integers of the sequence `value` to make `array`.

    NumPy promotes uint64 with a signed integer, and any 64-bit integer with a float, to float64.
    """
    if array.dtype.kind not in "fc" or hasattr(value, "dtype") or not array.ndim:
        return False
    return bool((np.abs(array.real) >= _MAX_EXACT_INTEGER).any())
