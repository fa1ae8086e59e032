"""Where each format stores the elements of a logical tensor.

Logical shapes do not depend on the format: an image is (N, C, H, W) and a volume (N, C, D, H, W),
however they are stored.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opreg.model.dims import UNKNOWN, make_symbol
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.index_map import IndexMap
from opreg.support.errors import CallError
from opreg.support.messages import join_words

_FRACTAL_ROWS = 16  # The number of rows of one fractal block.

_LOGICAL_AXES = {4: "NCHW", 5: "NCDHW"}
PERMUTED_FORMATS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC")
_FIXED_C0 = {f"FRACTAL_NZ_C0_{c0}": c0 for c0 in (2, 4, 8, 16, 32)}
RANKS_BY_FORMAT = {
    **{name: [len(name)] for name in PERMUTED_FORMATS},
    "NC1HWC0": [4],
    "NDC1HWC0": [5],
    "FRACTAL_Z": [2, 4],
}
CONVERTIBLE_FORMATS = (ND, *RANKS_BY_FORMAT, "FRACTAL_NZ", *_FIXED_C0)


def get_default_c0(dtype: str) -> int:
    """Return the block width: 32 bytes of a dtype of at most 8 bits, otherwise 16 elements."""
    return {1: 256, 2: 128, 4: 64, 6: 32, 8: 32}.get(DTYPES[dtype].bits or 0, 16)


def get_logical_order(format: str) -> list[int]:
    """Return the permutation from the storage axes of a permuted format to logical order."""
    return [format.index(axis) for axis in _LOGICAL_AXES[len(format)]]


@lru_cache(maxsize=256)
def make_layout_map(format: str, shape: tuple[object, ...], c0: int) -> IndexMap:
    """Return the map from the logical indices of a tensor of `shape` to storage indices."""
    if format not in CONVERTIBLE_FORMATS:
        raise CallError(
            f"opreg does not know the layout of {format}, only "
            f"{join_words(CONVERTIBLE_FORMATS, 'and')}"
        )
    rank = len(shape)
    if rank not in RANKS_BY_FORMAT.get(format, [rank]) or (rank < 2 and format != ND):
        ranks = join_words(RANKS_BY_FORMAT.get(format, ["2 or more"]))
        raise CallError(f"{format} holds tensors of rank {ranks}, not {rank}")
    names = [f"_{axis}" for axis in range(rank)]
    return IndexMap.from_expressions(
        names,
        _compute_storage_index(
            format, [*map(make_symbol, names)], shape, _FIXED_C0.get(format, c0)
        ),
    )


def _compute_storage_index(
    format: str, index: list[Any], shape: Sequence[object], c0: int
) -> Sequence[object]:
    """Return the storage index of the element at the symbolic logical `index`."""
    if format == ND:
        return index
    if format in PERMUTED_FORMATS:
        return [index[_LOGICAL_AXES[len(format)].index(axis)] for axis in format]
    if format == "NC1HWC0":
        n, c, h, w = index
        return [n, c // c0, h, w, c % c0]
    if format == "NDC1HWC0":
        n, c, d, h, w = index
        return [n, d, c // c0, h, w, c % c0]
    if format == "FRACTAL_Z" and len(index) == 4:
        n, c, h, w = index
        return [
            (c // c0 * shape[2] + h) * shape[3] + w,
            n // _FRACTAL_ROWS,
            n % _FRACTAL_ROWS,
            c % c0,
        ]
    *batch, row, column = index[::-1] if format == "FRACTAL_Z" else index
    return [*batch, column // c0, row // _FRACTAL_ROWS, row % _FRACTAL_ROWS, column % c0]


@lru_cache(maxsize=256)
def compute_storage_shape(format: str, shape: tuple[Any, ...], c0: int) -> tuple[Any, ...]:
    """Return the shape of the array that stores a tensor. A dim may be symbolic or None."""
    sizes = tuple(UNKNOWN if dim is None else dim for dim in shape)
    stored = list(make_layout_map(format, sizes, c0).output_shape(sizes))
    if format == "FRACTAL_Z" and len(shape) == 4:  # Exact where H or W is zero, too.
        stored[0] = (sizes[1] + c0 - 1) // c0 * sizes[2] * sizes[3]
    return tuple(None if dim is UNKNOWN else dim for dim in stored)
