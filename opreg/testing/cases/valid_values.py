"""Draws the elements of inputs that have `valid` rules: indices, lengths, offsets and the like."""

from math import prod
from typing import Any

import numpy as np

from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN
from opreg.model.spec import Port, Valid
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import cast
from opreg.numerics.storage import NDArray, get_integer_range, numpy_dtype
from opreg.testing.cases.distributions import INTEGER_RADIUS

_TILE_SIZES = (16, 64, 128, 256)


def _get_element_range(dtype: str, bounds: ElementBounds, unique_count: int) -> tuple[Any, Any]:
    """Return the inclusive range to draw from. A bound may have one value for each last index."""
    dtype_min, dtype_max = _get_dtype_range(dtype)
    span = max(2 * INTEGER_RADIUS, 2 * unique_count)
    fixed = [value for value in (bounds.first, bounds.last) if value is not UNKNOWN]
    if bounds.min is not UNKNOWN:
        minimum = np.maximum(bounds.min, max(dtype_min, -(2**62)))
    else:
        start = -INTEGER_RADIUS if bounds.max is UNKNOWN else np.subtract(bounds.max, span)
        minimum = np.maximum(np.minimum(start, min(fixed, default=start)), dtype_min)
    if (maximum := bounds.max) is UNKNOWN:
        maximum = np.maximum(minimum + span, max(fixed, default=minimum))
    return minimum, np.minimum(maximum, min(dtype_max, 2**62))


def _get_dtype_range(dtype: str) -> tuple[float, float]:
    if dtype == "bool":
        return 0, 1
    return get_integer_range(dtype) if "int" in dtype else (-np.inf, np.inf)


def _get_draw_range(valid: Valid, dtype: str, count: int, bounds: ElementBounds) -> tuple[Any, Any]:
    minimum, maximum = _get_element_range(dtype, bounds, count * valid.unique)
    if valid.sorted and bounds.first is not UNKNOWN and bounds.first not in valid.sentinels:
        minimum = np.maximum(minimum, bounds.first)
    if valid.sorted and bounds.last is not UNKNOWN and bounds.last not in valid.sentinels:
        maximum = np.minimum(maximum, bounds.last)
    return minimum, maximum


def _list_sentinels(valid: Valid, dtype: str) -> list[float]:
    """Return the sentinels that `dtype` holds exactly."""
    low, high = _get_dtype_range(dtype)
    in_range = [value for value in valid.sentinels if low <= value <= high]
    return [value for value in in_range if cast(cast(value, dtype), "float64") == value]


def can_satisfy_bounds(port: Port, tensor_type: TensorType, bounds: ElementBounds) -> bool:
    """Return whether an input of `tensor_type` can satisfy the `valid` rules of `port`."""
    assert port.valid is not None
    valid, dtype, sizes = port.valid, tensor_type.dtype or "", list[Any](tensor_type.shape or ())
    if not (count := prod(sizes)):
        return bounds.last is UNKNOWN or bounds.last == 0
    minimum, maximum = _get_draw_range(valid, dtype, count, bounds)
    fixed = [value for value in (bounds.first, bounds.last) if value is not UNKNOWN]
    regular = [value for value in fixed if value not in valid.sentinels]
    if not all(np.max(minimum) <= value <= np.min(maximum) for value in regular):
        return False
    if len(fixed) == 2 and count == 1 and fixed[0] != fixed[1]:
        return False
    if len(regular) == 2 and count > 1 and valid.unique and fixed[0] == fixed[1]:
        return False
    if valid.unique and not (valid.sentinels and _list_sentinels(valid, dtype)):
        return bool(np.min(maximum) - np.max(minimum) + 1 >= count)
    return bool(np.min(maximum - minimum) >= 0)


def draw_valid_array(
    port: Port,
    tensor_type: TensorType,
    bounds: ElementBounds,
    kind: str,
    restriction: str,
    random: np.random.Generator,
) -> NDArray:
    """Draw elements that satisfy the `valid` rules of `port`.

    Args:
        port: The input.
        tensor_type: Its type, with a static shape.
        bounds: The values of its rules.
        kind: "minimum", "maximum" or "sentinels" for a tensor that has only those, as far as the
            rules allow. Any other kind mixes them with values from the whole range.
        restriction: "non-negative" to omit negative values other than the minimum itself, or
            "positive" to omit that and the sentinels too.
        random: The source of the elements.
    """
    assert port.valid is not None
    valid, dtype, shape = (
        port.valid,
        tensor_type.dtype or "",
        tuple[Any, ...](tensor_type.shape or ()),
    )
    if not (count := prod(shape)):
        return np.zeros(shape, numpy_dtype(dtype))
    minimum, maximum = _get_draw_range(valid, dtype, count, bounds)
    sentinels = [] if restriction == "positive" else _list_sentinels(valid, dtype)
    if restriction and np.min(maximum) >= (count - 1) * valid.unique:
        if restriction == "non-negative" and np.ndim(minimum) == 0 and minimum < 0:
            sentinels += [] if valid.unique or valid.sorted else [minimum]
        minimum = np.maximum(minimum, 0)
    if valid.unique:
        flat = _draw_unique(int(np.max(minimum)), int(np.min(maximum)), count, bounds, random)
        flat = np.append(flat, _list_sentinels(valid, dtype)[:1] * (count - flat.size) or flat[:0])
    else:
        flat = _draw_with_repeats(minimum, maximum, shape, dtype, kind, random).reshape(-1)
    if valid.sorted:
        flat = np.sort(flat)
    if sentinels:
        _insert_sentinels(flat, sentinels, kind, random)
    for index, value in ((0, bounds.first), (-1, bounds.last)):
        if value is not UNKNOWN:
            if valid.unique and value not in valid.sentinels:
                flat[flat == value] = flat[index]
            flat[index] = value
    return cast(flat.reshape(shape), dtype)


def _draw_unique(
    minimum: int, maximum: int, count: int, bounds: ElementBounds, random: np.random.Generator
) -> NDArray:
    """Draw up to `count` distinct values that include `first`, `last` and the range's ends."""
    size = maximum - minimum + 1
    candidates = (bounds.first, bounds.last, *random.permutation([minimum, maximum]))
    required = [
        value for value in candidates if value is not UNKNOWN and minimum <= value <= maximum
    ]
    values = np.append(required, minimum + random.choice(size, min(count, size), replace=False))
    first_indices = np.sort(np.unique(values, return_index=True)[1])
    return random.permutation(values[first_indices[:count]])


def _draw_with_repeats(
    minimum: Any,
    maximum: Any,
    shape: tuple[int, ...],
    dtype: str,
    kind: str,
    random: np.random.Generator,
) -> NDArray:
    is_integer = "int" in dtype or dtype == "bool"
    if is_integer:
        minimum, maximum = np.ceil(minimum).astype("i8"), np.floor(maximum).astype("i8")
        values = np.array(random.integers(minimum, maximum, shape, endpoint=True))
        # A length at a multiple of a tile size, or next to one, ends on a full or a minimal tile.
        tiles = random.choice(_TILE_SIZES, shape)
        near_tile = values // tiles * tiles + random.integers(-1, 2, shape)
        is_usable = (values >= tiles) & (near_tile >= minimum) & (near_tile <= maximum)
        values = np.where(is_usable & (random.random(shape) < 0.25), near_tile, values)
    else:
        minimum, maximum = _round_inward(minimum, maximum, dtype)
        values = np.array(random.uniform(minimum, maximum, shape))
    choices = np.array(random.integers(0, 8, shape).clip(max=2))
    if values.size > 2:
        first, second, third = random.choice(values.size, 3, replace=False)
        choices.flat[[first, second, third]] = 0, 1, 2
        if values.size > 4 and np.ndim(minimum) == np.ndim(maximum) == 0:
            # A repeated index collides in a scatter, and a repeated offset is an empty segment.
            copy_index = np.setdiff1d(range(4), [first, second, third])[0]
            values.flat[copy_index], choices.flat[copy_index] = values.flat[third], 2
    if kind in ("minimum", "maximum"):
        choices[...] = kind == "maximum"
    return np.array(np.choose(choices, [minimum, maximum, values]))


def _round_inward(minimum: Any, maximum: Any, dtype: str) -> tuple[Any, Any]:
    """Move each bound that would round to outside the range by a step or two to the inside."""
    bounds = []
    for bound, sign in ((np.asarray(minimum, float), 1), (np.asarray(maximum, float), -1)):
        candidate, step = bound, np.spacing(np.abs(bound))
        while (is_outside := sign * (cast(cast(candidate, dtype), "float64") - bound) < 0).any():
            candidate, step = np.where(is_outside, candidate + sign * step, candidate), step * 2
            if (step > np.abs(np.subtract(maximum, minimum))).all():
                break
        bounds.append(np.clip(candidate, minimum, maximum))
    return bounds[0], bounds[1]


def _insert_sentinels(
    flat: NDArray, sentinels: list[float], kind: str, random: np.random.Generator
) -> None:
    """Replace a quarter of the elements or, for the kind "sentinels", all of them."""
    if kind in ("minimum", "maximum"):
        return
    count = flat.size if kind == "sentinels" else max(flat.size // 4, min(flat.size - 1, 1))
    indices = random.permutation(flat.size)
    # The least and the greatest element are the last to be replaced.
    order = np.argsort(np.isin(indices, [flat.argmin(), flat.argmax()]), kind="stable")
    flat[indices[order[:count]]] = np.resize(random.permutation(sentinels), count)
