"""Ops that rearrange whole tensors."""

from itertools import chain

import torch
from torch import Tensor

import opreg
from opreg.numerics.remap import compute_destinations
from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_gradients import Gradients, Shape, cast_gradient, reduce_gradient
from opreg_ops.relax.torch_kernels import shapes


def concat(grad_result: Tensor, tensors_shape: tuple[Shape, ...], *, axis: int | None) -> Gradients:
    sizes = [shape[axis or 0] for shape in tensors_shape]
    return {"tensors": torch.split_with_sizes(grad_result, sizes, axis or 0)}


def expand_dims(grad_result: Tensor, x_shape: Shape) -> Gradients:
    return {"x": grad_result.reshape(x_shape)}


squeeze = expand_dims


def layout_transform(
    grad_result: Tensor, x_shape: Shape, *, index_map: opreg.IndexMap
) -> Gradients:
    destinations = torch.from_numpy(compute_destinations(index_map, x_shape))
    gradient = widen_tensor(grad_result).flatten()[destinations.to(grad_result.device)]
    return {"x": cast_gradient(gradient.reshape(x_shape), grad_result.dtype)}


def permute_dims(grad_result: Tensor, *, axes: tuple[int, ...] | None) -> Gradients:
    identity = tuple(range(grad_result.ndim))
    return {"x": grad_result.movedim(identity, identity[::-1] if axes is None else axes)}


def split(grad_results: tuple[Tensor, ...], *, axis: int) -> Gradients:
    return {"x": shapes.concat(grad_results, axis=axis)}


def stack(grad_result: Tensor, *, axis: int | None) -> Gradients:
    return {"tensors": grad_result.unbind(axis or 0)}


def repeat(grad_result: Tensor, data_shape: Shape, *, repeats: int, axis: int | None) -> Gradients:
    end = len(data_shape) if axis is None else axis % len(data_shape) + 1
    copies = widen_tensor(grad_result).reshape(*data_shape[:end], repeats, *data_shape[end:])
    return {"data": cast_gradient(copies.sum(end), grad_result.dtype)}


def tile(grad_result: Tensor, data_shape: Shape, *, repeats: int | tuple[int, ...]) -> Gradients:
    counts = (repeats,) if isinstance(repeats, int) else repeats
    counts, sizes = ((1,) * (grad_result.ndim - len(part)) + part for part in (counts, data_shape))
    tiles = grad_result.reshape([*chain(*zip(counts, sizes, strict=True))])
    one_tile_shape = [*chain(*((1, size) for size in sizes))]
    return {"data": reduce_gradient(tiles, one_tile_shape, tiles.dtype).reshape(data_shape)}


def flip(grad_result: Tensor, *, axis: int) -> Gradients:
    return {"data": shapes.flip(grad_result, axis=axis)}


def meshgrid(grad_results: tuple[Tensor, ...], *, indexing: str | None) -> Gradients:
    gradients = []
    for index, gradient in enumerate(grad_results):
        axis = 1 - index if indexing == "xy" and index < 2 and gradient.ndim > 1 else index
        shape = [size if dim == axis else 1 for dim, size in enumerate(gradient.shape)]
        gradients.append(reduce_gradient(gradient, shape, gradient.dtype).flatten())
    return {"tensors": gradients}
