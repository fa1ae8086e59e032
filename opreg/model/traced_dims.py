"""The dims and dtypes that a traced function reads from `value.shape` and `value.dtype`.

A trace records only the branch that Python takes. So a comparison here either gives the result
that it would give for every array of the type, or raises UndecidedError. The dims of a
`TensorType` compare by structure instead, and an unknown one is None.
"""

from collections.abc import Callable, Iterable
from numbers import Integral, Number
from typing import Any

from opreg.model.dims import Dim, Unknown, compare_equal, raise_undecided
from opreg.model.dtypes import get_dtype_name
from opreg.support.errors import UndecidedError


def _make_undecided_error(left: object, right: object) -> UndecidedError:
    return UndecidedError(
        f"{left} == {right} is not known until the graph runs, and a trace cannot branch on it; "
        "trace with a static type, or branch with an op such as ge.if_"
    )


def _make_traced_method(name: str) -> Callable[..., object]:
    """Return Dim's arithmetic method `name`, with its result converted to a traced dim."""
    method = getattr(Dim, name)

    def apply_method(*operands: object) -> object:
        return _to_traced_dim(method(*operands))

    return apply_method


class TracedDim(Dim):
    """A symbolic size. It still equals its own text."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Number | Dim | Unknown):
            return super().__eq__(other)
        if isinstance(other, Number):
            other = int(other) if isinstance(other, Integral) else Unknown()
        result = compare_equal(self, other)
        if isinstance(result, Unknown):
            raise _make_undecided_error(self, other)
        return result

    __hash__ = raise_undecided  # A lookup in a set or dict would silently miss.


for _operation in ("add", "sub", "mul", "floordiv", "mod", "truediv"):
    for _name in (f"__{_operation}__", f"__r{_operation}__"):
        setattr(TracedDim, _name, _make_traced_method(_name))
setattr(TracedDim, "__neg__", _make_traced_method("__neg__"))  # noqa: B010


class TracedUnknown(Unknown):
    """An unknown size, shape or dtype."""

    def _create_unknown(self, *_: object) -> Unknown:
        return TracedUnknown()  # A new object, because containers compare by identity first.

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _create_unknown
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _create_unknown
    __truediv__ = __rtruediv__ = _create_unknown
    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __len__ = __getitem__ = raise_undecided
    __hash__ = raise_undecided

    def __eq__(self, other: object) -> bool:
        if other is None:  # None is how a TensorType spells an unknown.
            return True
        raise _make_undecided_error(self, other)


class TracedDType(str):
    """A dtype's name that also equals the dtype as NumPy or torch spells it, as an array's does."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        try:
            return str.__eq__(self, get_dtype_name(other))
        except ValueError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _to_traced_dim(dim: object) -> object:
    if isinstance(dim, Dim):
        return TracedDim(dim.terms)
    return TracedUnknown() if dim is None or isinstance(dim, Unknown) else dim


def to_traced_shape(shape: Iterable[object] | None) -> Any:
    """Convert the shape of a TensorType. Static dims stay ints."""
    return TracedUnknown() if shape is None else tuple(map(_to_traced_dim, shape))


def to_traced_dtype(dtype: str | None) -> Any:
    """Convert the dtype of a TensorType."""
    return TracedUnknown() if dtype is None else TracedDType(dtype)
