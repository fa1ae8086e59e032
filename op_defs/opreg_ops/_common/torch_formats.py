"""Conversion of torch tensors between logical order and storage formats."""

import torch
from torch import Tensor

import opreg
from opreg.model import layouts
from opreg.model.dtypes import get_dtype_name
from opreg.numerics.remap import compute_destinations, decompose_into_blocks
from opreg_ops._common.torch_dtypes import view_as_bits, view_as_dtype

type TensorOrFormatted = Tensor | opreg.Formatted


def remap_tensor(
    tensor: Tensor, index_map: opreg.IndexMap, padding: Tensor | None = None
) -> Tensor:
    """Return a tensor with `result[index_map(i)] = tensor[i]`, and `padding` elsewhere."""
    shape = tuple(tensor.shape)
    stored = index_map.output_shape(shape)
    blocks = decompose_into_blocks(index_map, shape) if tensor.numel() else None
    if blocks is None or blocks.padded != shape:
        filled = tensor.new_zeros(blocks.padded if blocks else stored)
        if padding is not None:
            filled[...] = padding
        if blocks is None:
            filled.view(-1)[
                torch.from_numpy(compute_destinations(index_map, shape)).to(tensor.device)
            ] = tensor
            return filled
        filled[blocks.window] = tensor
        tensor = filled
    return tensor.reshape(blocks.split).permute(blocks.order).reshape(stored)


def get_format(tensor: TensorOrFormatted) -> str:
    return tensor.format if isinstance(tensor, opreg.Formatted) else "ND"


def from_logical(tensor: Tensor, format: str, c0: int | None = None) -> TensorOrFormatted:
    """Store a tensor that is in logical order in `format`."""
    if format == "ND":
        return tensor
    shape, c0 = tuple(tensor.shape), c0 or layouts.get_default_c0(get_dtype_name(tensor.dtype))
    if not tensor.numel():
        return opreg.Formatted(
            tensor.new_empty(layouts.compute_storage_shape(format, shape, c0)), format, shape
        )
    stored = remap_tensor(view_as_bits(tensor), layouts.make_layout_map(format, shape, c0))
    return opreg.Formatted(view_as_dtype(stored, tensor.dtype), format, shape)


def to_logical(tensor: TensorOrFormatted) -> Tensor:
    """Return the elements of a tensor in logical order, without padding."""
    if not isinstance(tensor, opreg.Formatted):
        return tensor
    stored: Tensor = tensor.data
    if 0 in tensor.shape:
        return stored.new_empty(tensor.shape)
    blocks = decompose_into_blocks(
        layouts.make_layout_map(tensor.format, tensor.shape, tensor.c0), tensor.shape
    )
    assert blocks is not None  # Every format is made of blocks.
    arranged = view_as_bits(stored).reshape([blocks.split[axis] for axis in blocks.order])
    inverse_order = sorted(range(len(blocks.order)), key=blocks.order.__getitem__)
    return view_as_dtype(
        arranged.permute(inverse_order).reshape(blocks.padded)[blocks.window], stored.dtype
    )
