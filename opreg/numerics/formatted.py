"""Arrays tagged with a storage format, and conversion between formats."""

from __future__ import annotations

__lazy_modules__ = ["opreg.numerics.inputs", "opreg.numerics.remap"]

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.model import layouts
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND, get_format_name
from opreg.model.tensor_type import TensorType, format_shape
from opreg.numerics.inputs import check_unmasked, to_plain_array
from opreg.numerics.remap import remap_array, restore_array
from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr


class Formatted:
    """An array tagged with its storage format and its logical shape.

    `np.asarray` returns the storage.

    Args:
        data: The storage, an array of any backend. In a blocked format, its last dim is C0.
        format: A format other than ND.
        shape: The logical shape. It is optional for a format that only permutes axes, and
            required for a blocked one, whose padding hides the sizes.

    Raises:
        CallError: `data` is not a plain array, `format` is unknown or ND, or `shape` is missing
            or does not match `data`.
    """

    __slots__ = ("data", "format", "shape")

    data: Any
    format: str
    shape: tuple[int, ...]

    def __init__(self, data: Any, format: str, shape: Sequence[int] | None = None) -> None:
        if isinstance(data, Formatted) or not hasattr(data, "shape"):
            raise CallError(f"Formatted: data must be a plain array, got {truncate_repr(data)}")
        check_unmasked(data, "Formatted")
        self.data, self.format, stored = data, _parse_format(format), tuple(data.shape)
        if self.format == ND:
            raise CallError("Formatted: a plain array is already in ND")
        if shape is None and self.format not in layouts.PERMUTED_FORMATS:
            raise CallError(f"Formatted: give the logical shape of an array in {self.format}")
        if shape is None:
            layouts.make_layout_map(self.format, stored, 0)  # Checks the rank.
            shape = [stored[axis] for axis in layouts.get_logical_order(self.format)]
        declared: Any = TensorType("bool", shape)
        if not declared.is_static:
            raise CallError(f"Formatted: the shape must be integers, got {truncate_repr(shape)}")
        self.shape = declared.shape
        if self.format in layouts.CONVERTIBLE_FORMATS:
            expected = layouts.compute_storage_shape(self.format, self.shape, self.c0)
            if stored != expected:
                raise CallError(
                    f"Formatted: {format_shape(self.shape)} in {self.format} is stored as "
                    f"{format_shape(expected)}, but the array is {format_shape(stored)}"
                )

    @property
    def dtype(self) -> Any:
        """The dtype of `data`."""
        return self.data.dtype

    @property
    def c0(self) -> int:
        """The width of a block, in a blocked format."""
        return max(self.data.shape[-1:], default=1) or 1

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Formatted({self.data!r}, {self.format!r}, {self.shape})"


def get_storage(tensor: object) -> Any:
    """Return the storage of a formatted tensor. Return any other value unchanged."""
    return tensor.data if type(tensor) is Formatted else tensor


def map_storage(function: Callable[[Any], object], tensor: object) -> Any:
    """Apply a shape-preserving `function` to the storage of `tensor`, keeping its format."""
    if type(tensor) is not Formatted:
        return function(tensor)
    return _make_unchecked(function(tensor.data), tensor.format, tensor.shape)


def _make_unchecked(data: object, format: str, shape: tuple[int, ...]) -> Formatted:
    tensor = object.__new__(Formatted)
    tensor.data, tensor.format, tensor.shape = data, format, shape
    return tensor


def _parse_format(spelling: str) -> str:
    try:
        return get_format_name(spelling)
    except ValueError as error:
        raise CallError(str(error)) from None


def to_format(tensor: object, format: str, *, c0: int | None = None) -> Any:
    """Copy a NumPy tensor into another format, with zeros for padding.

    Args:
        tensor: A `Formatted`, or a plain array, which is in ND and so in logical order.
        format: The target format.
        c0: The block width. By default it depends on the dtype.

    Returns:
        A plain array for ND, and otherwise a `Formatted`.

    Raises:
        CallError: A format's layout is unknown or does not allow the tensor's rank, `c0` is not
            positive, or `tensor` is masked.
    """
    format = _parse_format(format)
    if c0 is not None and (type(c0) is not int or c0 < 1):
        raise CallError(f"to_format: c0 must be a positive integer, got {truncate_repr(c0)}")
    if isinstance(tensor, Formatted):
        index_map = layouts.make_layout_map(tensor.format, tensor.shape, tensor.c0)
        logical = restore_array(np.asarray(tensor.data), index_map, tensor.shape)
    else:
        logical = np.array(to_plain_array(tensor, "to_format"), copy=True if format == ND else None)
    if format == ND:
        return logical
    try:
        c0 = c0 or layouts.get_default_c0(get_dtype_name(logical.dtype))
    except ValueError as error:
        raise CallError(f"to_format: {error}") from None
    if logical.size:
        stored = remap_array(logical, layouts.make_layout_map(format, logical.shape, c0))
    else:
        stored = np.zeros(layouts.compute_storage_shape(format, logical.shape, c0), logical.dtype)
    return _make_unchecked(stored, format, logical.shape)
