"""Pointer arithmetic on torch tensors, as a device kernel does it.

Offsets count elements from a tensor's first one, and may leave the tensor. To keep the process
intact, a load outside the underlying allocation returns 0 and a store there is discarded.
"""

import torch


def compute_offsets(shape, strides):
    """Return the int64 offset of each element of a tensor with this `shape` and `strides`."""
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets


def _resolve_offsets(tensor, offsets):
    """Return the allocation of `tensor`, `offsets` as indices into it, and which are in range."""
    element_count = tensor.untyped_storage().nbytes() // tensor.itemsize
    indices = offsets.long() + tensor.storage_offset()
    is_in_range = (indices >= 0) & (indices < element_count)
    return tensor.as_strided((element_count,), (1,), 0), indices, is_in_range


def load_elements(tensor, offsets):
    allocation, indices, is_in_range = _resolve_offsets(tensor, offsets)
    if not allocation.numel():
        return tensor.new_zeros(offsets.shape)
    return allocation[indices * is_in_range].masked_fill(~is_in_range, 0)


def store_elements(tensor, offsets, values):
    allocation, indices, is_in_range = _resolve_offsets(tensor, offsets)
    allocation[indices[is_in_range]] = values[is_in_range]


def check_vector_alignment(tensor, offsets):
    """Raise as CUDA does if a 16-byte access at any of `offsets` is misaligned."""
    if ((tensor.data_ptr() + offsets * tensor.itemsize) % 16).any():
        raise RuntimeError("CUDA error: misaligned address")


def check_grid_y(block_count):
    """Raise as CUDA does if `block_count` exceeds the limit of gridDim.y."""
    if block_count > 65_535:
        raise RuntimeError("CUDA error: invalid configuration argument")
