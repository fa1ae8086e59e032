"""Ops that read by index."""

from torch import Tensor

from opreg_ops._common.torch_gradients import Gradients, Shape, add_rows
from opreg_ops._common.torch_indexing import flatten_element_indices
from opreg_ops.relax.torch_kernels import gathers


def gather_elements(
    grad_result: Tensor, data_shape: Shape, indices: Tensor, *, axis: int
) -> Gradients:
    positions = flatten_element_indices(data_shape, indices, axis)
    return {"data": add_rows(grad_result, positions, data_shape, len(data_shape))}


def gather_nd(
    grad_result: Tensor, data_shape: Shape, indices: Tensor, *, batch_dims: int
) -> Gradients:
    positions, leading_rank = gathers.locate_gathered_rows(data_shape, indices, batch_dims)
    return {"data": add_rows(grad_result, positions, data_shape, leading_rank)}


def reverse_sequence(
    grad_result: Tensor, seq_lengths: Tensor, *, seq_axis: int, batch_axis: int
) -> Gradients:
    axes = {"seq_axis": seq_axis, "batch_axis": batch_axis}
    return {"data": gathers.reverse_sequence(grad_result, seq_lengths, **axes)}
