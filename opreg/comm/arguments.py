"""Validates the arguments of collectives, and formats the calls that members compare."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import index

import numpy as np

from opreg.comm.channel import Ranks, get_cached_dtype_name
from opreg.model.ir_types import Undefined
from opreg.numerics.reduction import Reduction, check_reduction
from opreg.numerics.storage import NDArray
from opreg.runtime.agreement import current_collective
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr


@lru_cache(maxsize=1024)
def normalize_ranks(members: Ranks, world_size: int) -> Ranks:
    """Return `members` as ints. Raise TypeError or ValueError unless they are distinct ranks."""
    ranks = tuple(map(index, members))
    if len(set(ranks)) < len(ranks) or not 0 <= min(ranks) <= max(ranks) < world_size:
        raise ValueError
    return ranks


def require_array(x: object) -> NDArray:
    """Return `x` as an array. Raise CallError unless it is a NumPy array or scalar."""
    if type(x) is not np.ndarray and not isinstance(x, np.generic | Undefined):
        raise CallError(f"a communicator takes NumPy arrays, got {type(x).__name__}")
    return np.asarray(x)  # An undefined value raises an error that says why it is undefined.


def normalize_axis(axis: int, x: NDArray) -> int:
    """Return `axis` as a non-negative index. Raise CallError if `x` has no such axis."""
    ndim = require_array(x).ndim
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise CallError(f"{format_array_type(x)} has no axis {truncate_repr(axis)}")
    return int(axis) % ndim


def normalize_sizes(sizes: Sequence[int] | None) -> list[int] | None:
    try:
        return None if sizes is None else list(map(index, sizes))
    except TypeError:
        raise CallError(f"sizes must be integers, got {truncate_repr(sizes)}") from None


def get_reduction_name(reduction: Reduction, x: NDArray) -> str:
    """Return the name by which members compare `reduction`. Raise unless it applies to `x`."""
    check_reduction(reduction, get_cached_dtype_name(x.dtype))
    if isinstance(reduction, str):
        return reduction
    return f"function {getattr(reduction, '__name__', type(reduction).__name__)}"


def split_array(
    x: NDArray, axis: int, count: int, sizes: Sequence[int] | None = None
) -> list[NDArray]:
    """Split `x` along `axis` into `count` views, which are equal or have `sizes`."""
    length = x.shape[axis]
    lengths = [length // count] * count if sizes is None else sizes
    if len(lengths) != count or sum(lengths) != length or min(lengths) < 0:
        chunks = "equal chunks" if sizes is None else f"chunks of sizes {truncate_repr(sizes)}"
        raise CallError(
            f"axis {axis} of {format_array_type(x)} cannot be split into {count} {chunks}"
        )
    leading = (slice(None),) * axis
    return [x[(*leading, slice(*bounds))] for bounds in pairwise(accumulate(lengths, initial=0))]


def format_array_type(x: NDArray, uneven_axis: int | None = None) -> str:
    """Format the dtype and shape of `x`, with "?" for the size of `uneven_axis`."""
    if uneven_axis is None:
        return f"{get_cached_dtype_name(x.dtype)}{list(x.shape)}"
    dims = ("?" if axis == uneven_axis else str(size) for axis, size in enumerate(x.shape))
    return f"{get_cached_dtype_name(x.dtype)}[{', '.join(dims)}]"


def format_call(
    call: str, method: str, x: NDArray, uneven_axis: int | None = None, **arguments: object
) -> str:
    """Format the text that must be equal on all members of a collective."""
    keywords = "".join([f", {key}={item}" for key, item in arguments.items() if item is not None])
    text = f"{method}({format_array_type(x, uneven_axis)}{keywords})"
    return f"{text} for {call}" if (call := call or current_collective.get()) else text
