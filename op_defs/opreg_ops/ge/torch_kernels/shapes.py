"""Concatenation and format conversion. Results may be views of inputs, which opreg then copies."""

import torch
from torch import Tensor

import opreg
from opreg.model.layouts import PERMUTED_FORMATS, get_logical_order
from opreg_ops._common.torch_dtypes import run_on_bits
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, to_logical


@run_on_bits
def concat_v2(x: tuple[Tensor, ...], concat_dim: Tensor, **_: object) -> Tensor:
    return torch.cat(x, int(concat_dim.item()))


def trans_data(
    src: TensorOrFormatted, *, src_format: str, dst_format: str, **_: object
) -> TensorOrFormatted:
    if isinstance(src, Tensor) and src_format in PERMUTED_FORMATS:
        src = src.permute(get_logical_order(src_format))
    result = from_logical(to_logical(src), dst_format)
    if isinstance(result, opreg.Formatted):
        result.data = result.data.contiguous()  # Materialize the permutation in memory.
    return result
