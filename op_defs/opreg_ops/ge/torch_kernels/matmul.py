"""Matrix products."""

import torch
from torch import Tensor

import opreg
from opreg.backends.torch import TorchArrays
from opreg_ops._common.output_types import get_dtype, get_shape
from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, to_logical
from opreg_ops.ge.references.matmul import unpack_scale
from opreg_ops.ge.torch_kernels.quantization import quantize_values


def arrange_matrices(
    x1: Tensor, x2: Tensor, transpose_x1: bool, transpose_x2: bool
) -> tuple[Tensor, Tensor]:
    """Return the factors of the product. A rank-1 `x1` is a row, and a rank-1 `x2` a column."""
    left = x1[None] if x1.ndim == 1 else x1.mT if transpose_x1 else x1
    right = x2[:, None] if x2.ndim == 1 else x2.mT if transpose_x2 else x2
    return left, right


def _compute_affine(
    x1: Tensor, x2: TensorOrFormatted, bias: Tensor | None, transpose_x1: bool, transpose_x2: bool
) -> Tensor:
    """Return `x1 @ x2 + bias`."""
    left, right = widen_tensor(x1), widen_tensor(to_logical(x2))
    result = torch.matmul(*arrange_matrices(left, right, transpose_x1, transpose_x2))
    if bias is not None and bias.shape != (0,):
        result = result + widen_tensor(bias)
    return result.to(x1.dtype)


def mat_mul_v3(
    x1: Tensor,
    x2: TensorOrFormatted,
    bias: Tensor | None,
    offset_w: None,
    *,
    transpose_x1: bool,
    transpose_x2: bool,
    output_types: opreg.TensorType,
    **_: object,
) -> Tensor:
    return _compute_affine(x1, x2, bias, transpose_x1, transpose_x2).reshape(
        get_shape(output_types)
    )


def batch_mat_mul_v3(
    x1: Tensor,
    x2: TensorOrFormatted,
    bias: Tensor | None,
    offset_w: None,
    *,
    adj_x1: bool,
    adj_x2: bool,
    output_types: opreg.TensorType,
    **_: object,
) -> Tensor:
    return _compute_affine(x1, x2, bias, adj_x1, adj_x2).reshape(get_shape(output_types))


def compute_quantized_product(
    x1: Tensor, x2: TensorOrFormatted, bias: Tensor | None, transpose_x1: bool, transpose_x2: bool
) -> Tensor:
    """Return the unscaled product, plus `bias` if that is an integer."""
    left, right = arrange_matrices(x1, to_logical(x2), transpose_x1, transpose_x2)
    if x1.is_floating_point():
        return widen_tensor(left) @ widen_tensor(right)
    # CUDA has no general integer product, and float64 is exact.
    product = (left.double() @ right.double()).long().int()
    return product if bias is None or bias.is_floating_point() else product + bias


def unpack_scale_tensor(scale: Tensor, has_offset: bool) -> tuple[Tensor, Tensor | None]:
    """Return the float scale, and the offset of a packed `scale`."""
    if scale.is_floating_point():
        return scale, None
    arrays = TorchArrays()
    factor, offset = unpack_scale(arrays.to_host(scale), has_offset)
    return arrays.from_host(factor, scale), arrays.from_host(offset, scale)


def quant_batch_matmul_v3(
    x1: Tensor,
    x2: TensorOrFormatted,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    pertoken_scale: Tensor | None,
    *,
    transpose_x1: bool,
    transpose_x2: bool,
    output_types: opreg.TensorType,
    **_: object,
) -> Tensor:
    dtype = get_dtype(output_types)
    result = compute_quantized_product(x1, x2, bias, transpose_x1, transpose_x2)
    if dtype == "int32":
        return result
    scale, packed_offset = unpack_scale_tensor(scale, dtype == "int8" and offset is None)
    offset = packed_offset if offset is None else offset
    bias = bias if bias is not None and bias.is_floating_point() else None
    result = result * widen_tensor(scale)
    if pertoken_scale is not None:
        result = result * pertoken_scale[:, None]
    return quantize_values(
        sum((widen_tensor(term) for term in (bias, offset) if term is not None), result), dtype
    )
