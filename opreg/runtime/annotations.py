"""The types that generated signatures are annotated with."""

from typing import Any, Protocol


class Array(Protocol):
    """An array of any backend."""

    @property
    def shape(self) -> Any:
        """The size of each dimension."""

    @property
    def dtype(self) -> Any:
        """The array library's own dtype object."""


class _DTypeObject(Protocol):
    """A NumPy or torch dtype."""

    @property
    def itemsize(self) -> int: ...


type Tensor = Any
"""An array of any backend, a graph value or, for an input of rank 0, a scalar."""

type DTypeLike = str | type | _DTypeObject
"""A dtype's name, a NumPy scalar type, or a NumPy or torch dtype."""
