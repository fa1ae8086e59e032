"""Concatenation and format conversion. Results may be views of inputs, which opreg then copies."""

from collections.abc import Sequence

import numpy as np

from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg.numerics.storage import NDArray


def concat_v2(x: Sequence[NDArray], concat_dim: NDArray, **_: object) -> NDArray:
    return np.concatenate(x, concat_dim.item())


def trans_data(src: NDArray, *, src_format: str, input_formats: tuple[str], **_: object) -> NDArray:
    """Return `src` in logical order. opreg converts formatted inputs and the result itself."""
    is_plain_storage = input_formats[0] == "ND" and src_format in PERMUTED_FORMATS
    return src.transpose(get_logical_order(src_format)) if is_plain_storage else src
