"""Gather and in-place scatter."""

from torch import Tensor

from opreg_ops._common.torch_gradients import Gradients, Shape, add_rows, split_overwritten_gradient
from opreg_ops._common.torch_indexing import flatten_slice_indices
from opreg_ops.ge.torch_kernels.indexing import locate_gathered_rows


def gather_v2(
    grad_y: Tensor, x_shape: Shape, indices: Tensor, axis: Tensor, *, batch_dims: int
) -> Gradients:
    positions, leading_rank = locate_gathered_rows(x_shape, indices, axis, batch_dims, wrap=True)
    return {"x": add_rows(grad_y, positions, x_shape, leading_rank)}


def scatter_nd_update(grad_var: Tensor, indices: Tensor, updates_shape: Shape) -> Gradients:
    positions = flatten_slice_indices(grad_var.shape[: indices.shape[-1]], indices)
    grad_old_var, grad_updates = split_overwritten_gradient(grad_var, positions, updates_shape)
    return {"var": grad_old_var, "updates": grad_updates}
