"""Checks the elements of an input against the `valid` constraints of its port."""

from typing import Any, NamedTuple

import numpy as np

from opreg.model.dims import UNKNOWN
from opreg.model.spec import Port
from opreg.numerics.storage import NDArray
from opreg.support.messages import join_words


class ElementBounds(NamedTuple):
    """The values of the rules of `valid` for one tensor; UNKNOWN for an omitted rule."""

    min: Any = UNKNOWN
    max: Any = UNKNOWN
    last: Any = UNKNOWN
    first: Any = UNKNOWN


def find_element_violation(port: Port, array: NDArray, bounds: ElementBounds) -> str | None:
    """Describe the first constraint of `port.valid` that `array` violates, or return None."""
    assert port.valid is not None
    minimum, maximum, last, first = bounds
    if not array.size:
        return None if last is UNKNOWN or last == 0 else f"must end with {last}, but is empty"
    sentinels, flat = port.valid.sentinels, array.reshape(-1)
    is_sentinel = (
        np.logical_or.reduce([array == value for value in sentinels]) if sentinels else None
    )
    checks = ((minimum, "least", np.greater_equal), (maximum, "most", np.less_equal))
    for bound, relation, compare in checks:
        if bound is UNKNOWN:
            continue
        is_valid = compare(array, bound) | is_sentinel if sentinels else compare(array, bound)
        if not is_valid.all():
            index = np.argwhere(~is_valid)[0].tolist()
            limit = bound[index[-1]] if isinstance(bound, tuple) else bound
            allowed = join_words([f"at {relation} {limit}", *map(str, sentinels)])
            return f"must be {allowed}, but has {array[tuple(index)]} at {index}"
    regular = flat if is_sentinel is None else flat[~is_sentinel.reshape(-1)]
    if port.valid.sorted and (regular[1:] < regular[:-1]).any():
        return "must not decrease"
    if port.valid.unique and np.unique(regular).size < regular.size:
        return "must not hold a value twice"
    if first is not UNKNOWN and flat[0] != first:
        return f"must start with {first}, not {flat[0]}"
    return None if last is UNKNOWN or flat[-1] == last else f"must end with {last}, not {flat[-1]}"
