"""Draws the elements of inputs that have no `valid` rules. A row is a slice along the last axis."""

import math
from typing import Any, NamedTuple

import numpy as np

from opreg.model.dtypes import DTYPES
from opreg.numerics.cast import cast
from opreg.numerics.storage import NDArray, get_integer_range, numpy_dtype

INTEGER_RADIUS = 8
"""Integers without bounds are drawn from [-8, 8]."""
NON_FINITE_KINDS = ("special", "shared special", "masked rows")

_SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -0.0)
_STRINGS = ["", "a", "bc", "déf", "a longer string than the rest"]
# These have few mantissa bits, so that a float32 sum of any number of copies has no bias.
_CONSTANTS = (1.5, -2.0, 3.0, -0.75, 1.0)
_MIN_LONG_AXIS_SIZE = 512
_ABSORBED_SHARES = {"float16": 2.0**-6, "bfloat16": 2.0**-3}  # 32 roundings of each dtype.


class _FloatRange(NamedTuple):
    """The magnitudes at which a float dtype is tested."""

    huge: float
    """Its square overflows a 16-bit float, and fits in float32."""
    large_mean: float
    spread_exponents: tuple[int, ...]
    """A row with a large mean has the standard deviation `large_mean / 2**exponent`."""


_FLOAT_RANGES = {
    "float16": _FloatRange(2.0**8, 351, (8, 13, 11, 6)),
    "complex32": _FloatRange(2.0**4, 16, (4,)),
    "bfloat16": _FloatRange(2.0**30, 350, (6, 4, 8)),
    "float32": _FloatRange(2.0**30, 2.0**12, (12, 10, 13)),
    "float64": _FloatRange(2.0**30, 2.0**26, (26, 24, 27)),
}
_DEFAULT_FLOAT_RANGE = _FloatRange(16, 4, (3,))


def is_narrow_integer(dtype: str) -> bool:
    return DTYPES[dtype].kind in ("int", "uint") and (DTYPES[dtype].bits or 0) <= 16


class ElementSampler:
    """Draws the tensors of one call. Those of equal shape get their structure at equal indices."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._structure_seed = int(random.integers(2**32))

    def draw_array(
        self, kind: str, dtype: str, shape: tuple[int, ...], is_positive: bool
    ) -> NDArray:
        """Draw a tensor from the distribution `kind`; if `is_positive`, without negatives."""
        if dtype == "string":
            strings = np.array(_STRINGS, numpy_dtype(dtype))
            return strings[self._random.integers(0, len(strings), shape), ...].copy()
        if DTYPES[dtype].kind == "complex":
            if kind in NON_FINITE_KINDS:
                kind = "normal"  # Libraries disagree on complex infinities.
            real, imaginary = (self._draw_floats(kind, dtype, shape) for _ in range(2))
            return cast(real + 1j * imaginary, dtype)
        if DTYPES[dtype].kind != "float":
            return cast(self._draw_integers(kind, dtype, shape, is_positive), dtype)
        values = self._draw_floats(kind, dtype, shape)
        if (DTYPES[dtype].bits or 0) < 8:  # These have no NaN.
            values = np.nan_to_num(values)
        return cast(np.abs(values) if is_positive or dtype == "float8_e8m0fnu" else values, dtype)

    def draw_upstream(self, kind: str, dtype: str, shape: tuple[int, ...]) -> NDArray:
        """Draw the gradient of an output. It is small, so that sums of it fit in float16."""
        values = self._draw_floats(kind, "float32", shape) / 4
        if DTYPES[dtype].kind == "complex":
            values = values + 1j * self._draw_floats(kind, "float32", shape) / 4
        return cast(values, dtype)

    def _make_structure_random(self) -> np.random.Generator:
        """Return a generator that gives the same numbers for each tensor of the call."""
        return np.random.default_rng(self._structure_seed)

    def _draw_floats(self, kind: str, dtype: str, shape: tuple[int, ...]) -> NDArray:
        random, limits = self._random, _FLOAT_RANGES.get(dtype, _DEFAULT_FLOAT_RANGE)
        is_wide = dtype in ("float64", "complex128")
        storage: Any = np.float64 if is_wide else np.float32
        values: NDArray = np.array(random.standard_normal(shape, storage))
        rows = _view_rows(values)
        match kind if values.size else "":
            case "normal" | "positive mean":
                values += 0.5 * (kind == "positive mean")
                self._add_long_axis_structure(values, dtype)
            case "tiny":
                values *= 2.0**-10 if limits.huge < 2**30 or random.random() < 0.7 else 2.0**-30
            case "spread":  # Where softmax and tanh saturate, and where exp overflows.
                rows *= np.minimum(_cycle_by_row((4, 48, 8, 3), rows), limits.huge / 4)
            case "huge":
                values *= limits.huge
            case "ties":
                values[...] = np.rint(values * 2) / 2
            case "bounded":  # In the range of every dtype, and in the domain of most functions.
                return random.uniform(0.25, 0.99, shape)
            case "special":
                _insert_special_values(values, random)
            case "shared special":
                _insert_special_values(values, self._make_structure_random())
            case "negative rows":  # exp(-128) is 0 in float32.
                rows[...] = -_cycle_by_row((128, 4, limits.huge), rows) * (1 + np.abs(rows) / 4)
                rows[1::3, random.integers(rows.shape[1])] = -0.0  # Its bits are the least int.
            case "large mean":
                rows *= limits.large_mean / 2.0 ** _cycle_by_row(limits.spread_exponents, rows)
                rows += limits.large_mean
            case "peak":  # With indices of 0, this is a confident and right prediction.
                rows[:, :1] = math.log(rows.shape[1]) + _cycle_by_row((7.5, 10, 5), rows)
            case "masked rows":
                values[_make_row_mask(shape, self._make_structure_random())] = -np.inf
            case _:
                self._apply_repetition(kind, values, _CONSTANTS)
        return values

    def _add_long_axis_structure(self, values: NDArray, dtype: str) -> None:
        """In most calls, expose an error that the rounding of a long reduction would hide."""
        if max(values.shape, default=0) < _MIN_LONG_AXIS_SIZE:
            return
        choice = self._structure_seed % 5
        if choice < 2:
            _add_tail_outliers(values)
        elif choice < 4 and dtype in _ABSORBED_SHARES:
            _make_small_addends(values, _ABSORBED_SHARES[dtype], self._make_structure_random())

    def _draw_integers(
        self, kind: str, dtype: str, shape: tuple[int, ...], is_positive: bool
    ) -> NDArray:
        low, high = (0, 1) if dtype == "bool" else get_integer_range(dtype)
        extremes = low, high
        if kind in ("ties", "bounded"):
            low, high = 0, 1
        elif kind != "huge":
            low, high = max(low, -INTEGER_RADIUS), min(high, INTEGER_RADIUS)
        if kind == "negative rows" and low < 0:
            high = -1
        if is_positive and dtype != "bool":
            low, high = 1, max(high, 1)
        values = np.array(self._random.integers(low, high, shape, "i8" if low < 0 else "u8", True))
        if not values.size or is_positive:
            return values
        if kind == "huge":
            indices = self._make_structure_random().choice(values.size, min(values.size, 2), False)
            values.reshape(-1)[indices] = extremes[: indices.size]
        elif kind in ("largest magnitude", "largest integer") and is_narrow_integer(dtype):
            values[...] = max(extremes, key=abs) if kind == "largest magnitude" else extremes[1]
        elif kind in ("masked rows", "inverted mask"):  # Either value of a mask can exclude.
            is_masked = _make_row_mask(shape, self._make_structure_random())
            values[...] = is_masked if kind == "inverted mask" else ~is_masked
        else:
            self._apply_repetition(kind, values, (high, low, 1))
        return values

    def _apply_repetition(self, kind: str, values: NDArray, constants: tuple[float, ...]) -> None:
        rows = _view_rows(values)
        match kind if values.size else "":
            case "zero rows":
                _insert_zeros(values, self._make_structure_random())
            case "zeros":
                values[...] = 0
            case "constant rows":
                rows[...] = _cycle_by_row(constants, rows)
            case "constants":
                values[...] = constants[self._random.integers(len(constants))]


def _view_rows(values: NDArray) -> NDArray:
    return values.reshape(-1, values.shape[-1] if values.ndim and values.size else 1)


def _cycle_by_row(numbers: tuple[float, ...], rows: NDArray) -> NDArray:
    """Return a column that repeats `numbers`, with one for each row."""
    return np.resize(np.array(numbers, rows.dtype), (len(rows), 1))


def _add_tail_outliers(values: NDArray) -> None:
    """Make the last element of a long axis matter to a reduction, in every second slice."""
    for axis, size in enumerate(values.shape):
        if size >= _MIN_LONG_AXIS_SIZE:
            np.moveaxis(values, axis, 0)[-1:].flat[::2] = math.sqrt(size) / 2


def _make_small_addends(values: NDArray, share: float, random: np.random.Generator) -> None:
    """Start the longest axis with a dominant term, so that a 16-bit accumulator loses the others.

    The others add up to `share` of it, or more: in a sum of products, of elements or of
    exponentials, depending on the slice.
    """
    slices = np.moveaxis(values, int(np.argmax(values.shape)), -1)
    ratio = share / min(slices.shape[-1], 4096)  # float32 would lose smaller terms too.
    scales = np.array([8 * math.sqrt(ratio), 8 * ratio, 1])
    heads = np.array([8, 8, 1 - math.log(ratio)])
    count = math.prod(slices.shape[:-1])
    kinds = (np.arange(count) + (count < 3) * random.choice([0, 0, 1, 2])) % 3
    slices[...] = (1 + np.tanh(slices) / 2) * scales[kinds].reshape(*slices.shape[:-1], 1)
    slices[..., 0] = heads[kinds].reshape(slices.shape[:-1])


def _insert_special_values(values: NDArray, random: np.random.Generator) -> None:
    specials = random.permutation(_SPECIAL_VALUES)[: values.size]
    values.reshape(-1)[random.choice(values.size, specials.size, replace=False)] = specials


def _insert_zeros(values: NDArray, random: np.random.Generator) -> None:
    """Zero one slice across each axis, so that every reduction has an all-zero operand.

    Every third row also starts with a group of zeros, whose length is a power of two.
    """
    for axis, size in enumerate(values.shape):
        if size > 1:
            np.moveaxis(values, axis, 0)[random.integers(size)] = 0
    rows = _view_rows(values)
    rows[::3, : 2 ** max((rows.shape[1] - 1).bit_length() - 1, 0)] = 0
    if values.ndim > 1:
        rows[-1] = 0


def _make_row_mask(shape: tuple[int, ...], random: np.random.Generator) -> NDArray:
    """Mask in turn a long prefix, a whole row, nothing, a suffix and scattered elements."""
    mask = np.zeros(shape, bool)
    rows = _view_rows(mask)
    row_count, width = rows.shape
    rows[0::5, : width - 1 - random.integers(min(width, 3))] = True
    rows[1::5] = True
    rows[3::5, 1 + random.integers(width) :] = True
    rows[4::5] = random.random(rows[4::5].shape) < 0.5
    if row_count > 1 and width > 4:  # A whole column, for a reduction along another axis.
        rows[:, 1] = True
    return mask
