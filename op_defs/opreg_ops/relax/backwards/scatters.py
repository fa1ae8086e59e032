"""Ops that write by index. Elements that tie for a minimum or maximum share its gradient."""

import torch
from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_gradients import (
    Gradients,
    Shape,
    cast_gradient,
    reduce_gradient,
    split_overwritten_gradient,
)
from opreg_ops._common.torch_indexing import (
    flatten_coordinates,
    flatten_element_indices,
    flatten_slice_indices,
    make_arange,
)
from opreg_ops.relax.torch_kernels import scatters


def _compute_partial_derivatives(
    values: Tensor, targets: Tensor, size: int, reduction: str
) -> Tensor:
    """Differentiate the reduction of the `values` of each of `size` targets by each value."""

    def reduce_groups(terms: Tensor, name: str) -> Tensor:
        """Return, for each term, the reduction of all terms with its target."""
        groups = terms.new_zeros(size).scatter_reduce(0, targets, terms, name, include_self=False)
        return groups[targets]

    if reduction == "mul":
        is_zero = values == 0
        factors = torch.where(is_zero, 1, values).to(
            torch.promote_types(values.dtype, torch.float64)
        )
        has_other_zero = reduce_groups(is_zero.long(), "sum") > is_zero
        return torch.where(has_other_zero, 0, reduce_groups(factors, "prod") / factors).conj()
    is_used = torch.ones_like(targets, dtype=torch.bool)
    if reduction != "mean":
        is_used = (values == reduce_groups(values, f"a{reduction}")) | values.isnan()
    return is_used.to(values.dtype) / reduce_groups(is_used.long(), "sum")


def _compute_scatter_gradients(
    gradient: Tensor, data: Tensor, positions: Tensor, updates: Tensor, reduction: str
) -> Gradients:
    if reduction == "update" or not updates.numel():
        grad_data, grad_updates = split_overwritten_gradient(gradient, positions, updates.shape)
        return {"data": grad_data, "updates": grad_updates}
    positions, size = positions.flatten(), data.numel()
    width = updates.numel() // len(positions)
    positions = (positions[:, None] * width + make_arange(width, 0, positions)).flatten()
    grad_data = widen_tensor(gradient).flatten()
    grad_updates = grad_data[positions]
    if reduction != "add":
        values = torch.cat([widen_tensor(data).flatten(), widen_tensor(updates).flatten()])
        targets = torch.cat([make_arange(size, 0, positions), positions])
        derivatives = _compute_partial_derivatives(values, targets, size, reduction)
        grad_data, grad_updates = grad_data * derivatives[:size], grad_updates * derivatives[size:]
    return {
        "data": cast_gradient(grad_data.view(data.shape), data.dtype),
        "updates": cast_gradient(grad_updates.view(updates.shape), data.dtype),
    }


def scatter_elements(
    grad_result: Tensor,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int,
    reduction: str,
) -> Gradients:
    positions = flatten_element_indices(data.shape, indices, axis)
    return _compute_scatter_gradients(grad_result, data, positions, updates, reduction)


def scatter_nd(
    grad_result: Tensor, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str
) -> Gradients:
    positions = flatten_slice_indices(data.shape[: indices.shape[-1]], indices)
    return _compute_scatter_gradients(grad_result, data, positions, updates, reduction)


def index_put(
    grad_result: Tensor, indices: tuple[Tensor, ...], values_shape: Shape, *, accumulate: bool
) -> Gradients:
    positions = flatten_coordinates(grad_result, indices)
    if accumulate:
        grad_data, grad_values = grad_result, widen_tensor(grad_result).flatten()[positions]
    else:
        grad_data, grad_values = split_overwritten_gradient(grad_result, positions, positions.shape)
    return {
        "data": grad_data,
        "values": reduce_gradient(grad_values, values_shape, grad_result.dtype),
    }


def slice_scatter(
    grad_result: Tensor, start: Tensor, end: Tensor, step: Tensor, *, axis: int
) -> Gradients:
    grad_src = scatters.view_slice(grad_result, start, end, step, axis)
    zeros = torch.zeros_like(grad_src)
    grad_input = scatters.slice_scatter(grad_result, zeros, start, end, step, axis=axis)
    return {"input_tensor": grad_input, "src": grad_src}


def one_hot(grad_result: Tensor, indices: Tensor, *, depth: int, axis: int) -> Gradients:
    hits, gradient = scatters.make_one_hot_mask(indices, depth, axis), widen_tensor(grad_result)
    return {
        "on_value": cast_gradient(torch.where(hits, gradient, 0).sum(), grad_result.dtype),
        "off_value": cast_gradient(torch.where(hits, 0, gradient).sum(), grad_result.dtype),
    }
