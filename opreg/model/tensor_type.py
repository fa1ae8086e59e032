"""The type of a tensor: its dtype, logical shape and format."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, NoReturn, Self, SupportsIndex

from opreg.model.dims import UNKNOWN, Dim, Unknown, compare_less_equal, parse_size
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND, get_format_name
from opreg.model.layouts import compute_storage_shape, get_default_c0
from opreg.model.limits import INT64_MAX, MAX_RANK
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr

type Shape = tuple[int | Dim | None, ...]


class TensorType:
    """An immutable, hashable tensor type.

    Args:
        dtype: A dtype's name, a NumPy or torch dtype, or None if the dtype is still open.
        shape: The dims, or None for an unknown rank. A dim is an int, text such as "N" or
            "2*N + 1", or None (also -1) for an unknown size.
        format: The name of the memory layout.
        values: The flattened elements of a small input whose values a shape rule reads.

    Attributes:
        text: The result of `str`. Types are equal if their texts are, so it is a cheap cache key.

    Raises:
        CallError: An argument is invalid, or `values` does not match `shape`.
    """

    __slots__ = ("dtype", "format", "shape", "text", "values")

    dtype: str | None
    shape: Shape | None
    format: str
    values: tuple[Any, ...] | None
    text: str

    def __init__(
        self,
        dtype: object,
        shape: Iterable[object] | None = None,
        format: str = ND,
        *,
        values: Iterable[object] | None = None,
    ) -> None:
        try:
            name = None if dtype is None or isinstance(dtype, Unknown) else get_dtype_name(dtype)
            dims = None if shape is None or isinstance(shape, Unknown) else _normalize_shape(shape)
            layout = get_format_name(format)
            elements = None if values is None else _normalize_values(values, dims)
        except (TypeError, ValueError) as error:
            raise CallError(f"TensorType: {error}") from None
        self._set_fields(name, dims, layout, elements)

    @classmethod
    def create_unchecked(
        cls,
        dtype: str | None,
        shape: Shape | None,
        format: str = ND,
        values: tuple[object, ...] | None = None,
    ) -> TensorType:
        """Create a type from fields that are already in normal form, without validating them."""
        instance = object.__new__(cls)
        instance._set_fields(dtype, shape, format, values)
        return instance

    def _set_fields(
        self, dtype: str | None, shape: Shape | None, format: str, values: object
    ) -> None:
        text = f"{dtype or '?'}{format_shape(shape)}"
        if format != ND:
            text += f" {format}"
        if values is not None:
            text += f" = {values}"
        assign = object.__setattr__
        assign(self, "dtype", dtype)
        assign(self, "shape", shape)
        assign(self, "format", format)
        assign(self, "values", values)
        assign(self, "text", text)

    @property
    def rank(self) -> int | None:
        """The number of dims, or None if it is unknown."""
        return None if self.shape is None else len(self.shape)

    @property
    def storage_shape(self) -> Shape | None:
        """The shape of the array that stores such a tensor, with the dtype's default C0."""
        if self.format == ND or self.shape is None or self.dtype is None:
            return self.shape if self.format == ND else None
        return compute_storage_shape(self.format, self.shape, get_default_c0(self.dtype))

    @property
    def is_static(self) -> bool:
        """Whether the dtype and every size are known."""
        shape = self.shape
        return bool(self.dtype) and shape is not None and all(type(dim) is int for dim in shape)

    # Note [explicitly signed types]
    # MLIR distinguishes `si32` from the signless `i32`, while both hold int32 elements. A type
    # parsed from `si32` has the dtype int32 and the text "sint32...". So it is compatible with the
    # signless type but not equal to it, and it is printed as it was read.

    @property
    def is_explicitly_signed(self) -> bool:
        """Whether IR text spells the element type as MLIR's `si32` rather than `i32`."""
        return self.text.startswith("sint")

    def with_explicit_sign(self, is_signed: bool = True) -> Self:
        """Return this type of a signed integer dtype, with `is_explicitly_signed` set as given."""
        if is_signed == self.is_explicitly_signed:
            return self
        copy = object.__new__(type(self))
        copy._set_fields(self.dtype, self.shape, self.format, self.values)
        object.__setattr__(copy, "text", f"s{self.text}" if is_signed else self.text[1:])
        return copy

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a TensorType is immutable")

    def __reduce__(self) -> tuple[object, ...]:
        if self.is_explicitly_signed:
            return TensorType.with_explicit_sign, (self.with_explicit_sign(False),)
        return TensorType.create_unchecked, (self.dtype, self.shape, self.format, self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        dims = [str(dim) if isinstance(dim, Dim) else dim for dim in self.shape or ()]
        shape = None if self.shape is None else tuple(dims)
        format = "" if self.format == ND else f", {self.format!r}"
        values = "" if self.values is None else f", values={self.values}"
        sign = ".with_explicit_sign()" if self.is_explicitly_signed else ""
        return f"TensorType({self.dtype!r}, {shape}{format}{values}){sign}"


def format_shape(shape: Any) -> str:
    """Format a shape as "[2, N, ?]", or as "[...]" if its rank is unknown."""
    if shape is None or shape is UNKNOWN:
        return "[...]"
    return f"[{', '.join(['?' if dim is None else str(dim) for dim in shape])}]"


def _normalize_shape(shape: Iterable[object]) -> Shape:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise ValueError(f"shape must be a sequence of dims, got {truncate_repr(shape)}")
    dims = tuple(map(_normalize_dim, shape))
    if len(dims) > MAX_RANK:
        raise ValueError(f"the rank is {len(dims)}; the limit is {MAX_RANK}")
    return dims


def _normalize_dim(argument: object) -> int | Dim | None:
    if type(argument) is int and 0 <= argument <= INT64_MAX:
        return argument
    size = parse_size(argument) if isinstance(argument, str) else argument
    if size is None or isinstance(size, Unknown):
        return None
    dim: int | Dim
    if isinstance(size, Dim):
        dim = size if type(size) is Dim else Dim(size.terms)  # Not a TracedDim.
    elif isinstance(size, bool) or not isinstance(size, SupportsIndex):
        raise ValueError(f"a dim must be an int, a name or None, got {truncate_repr(argument)}")
    elif (dim := operator.index(size)) == -1:
        return None
    if compare_less_equal(0, dim) is False or compare_less_equal(dim, INT64_MAX) is False:
        raise ValueError(
            f"the dim {truncate_repr(argument)} is out of range; "
            "write None for an unknown dim or rank"
        )
    return dim


def _normalize_values(values: Iterable[object], shape: Shape | None) -> tuple[object, ...]:
    elements = tuple(value.item() if hasattr(value, "item") else value for value in values)
    sizes = [dim for dim in shape or () if isinstance(dim, int)]
    if shape is None or len(sizes) < len(shape) or math.prod(sizes) != len(elements):
        raise ValueError(f"{len(elements)} values do not fill the shape {format_shape(shape)}")
    return elements
