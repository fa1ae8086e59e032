"""Ops that rearrange whole tensors. Results may be views of inputs, which opreg then copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

import opreg
from opreg.backends.torch import TorchArrays
from opreg.model.dtypes import get_dtype_name
from opreg_ops._common.output_types import get_shape
from opreg_ops._common.torch_dtypes import run_on_bits, view_as_bits, view_as_dtype
from opreg_ops._common.torch_formats import remap_tensor
from opreg_ops.relax.references.shapes import make_padding


@run_on_bits
def concat(tensors: tuple[Tensor, ...], *, axis: int | None) -> Tensor:
    return torch.cat(tensors, axis or 0)


def expand_dims(x: Tensor, *, output_types: opreg.TensorType, **_: object) -> Tensor:
    return x.view(get_shape(output_types))


squeeze = expand_dims


def layout_transform(
    x: Tensor, *, index_map: opreg.IndexMap, pad_value: float | None, **_: object
) -> Tensor:
    padding = None
    if pad_value is not None:
        padding = view_as_bits(
            TorchArrays().from_host(make_padding(pad_value, get_dtype_name(x.dtype)), x)
        )
    return view_as_dtype(remap_tensor(view_as_bits(x), index_map, padding), x.dtype)


def permute_dims(x: Tensor, *, axes: tuple[int, ...] | None) -> Tensor:
    return x.permute(tuple(reversed(range(x.ndim))) if axes is None else axes)


def split(
    x: Tensor, *, axis: int, output_types: Sequence[opreg.TensorType], **_: object
) -> Sequence[Tensor]:
    return torch.split_with_sizes(
        x, [get_shape(output_type)[axis] for output_type in output_types], axis
    )


@run_on_bits
def stack(tensors: tuple[Tensor, ...], *, axis: int | None) -> Tensor:
    return torch.stack(tensors, axis or 0)


@run_on_bits
def repeat(data: Tensor, *, repeats: int, axis: int | None) -> Tensor:
    return data.repeat_interleave(repeats, axis)


@run_on_bits
def tile(data: Tensor, *, repeats: int | tuple[int, ...]) -> Tensor:
    return data.tile((repeats,) if isinstance(repeats, int) else repeats)


@run_on_bits
def flip(data: Tensor, *, axis: int) -> Tensor:
    return data.flip(axis)


def meshgrid(tensors: tuple[Tensor, ...], *, indexing: str | None) -> Sequence[Tensor]:
    return torch.meshgrid(*tensors, indexing=indexing or "ij")
