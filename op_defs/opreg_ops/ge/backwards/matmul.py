"""Matrix products."""

import torch
from torch import Tensor

from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, get_format, to_logical
from opreg_ops._common.torch_gradients import Gradients, Shape, reduce_gradient
from opreg_ops.ge.torch_kernels.matmul import (
    arrange_matrices,
    compute_quantized_product,
    unpack_scale_tensor,
)


def _compute_product_gradients(
    gradient: Tensor,
    x1: Tensor,
    x2: TensorOrFormatted,
    transposes: tuple[bool, bool],
    needs_grad: frozenset[str],
) -> Gradients:
    """`gradient` is widened, and has the dims that a rank-1 operand removes from the output."""
    logical_x2 = to_logical(x2)
    left, right = arrange_matrices(widen_tensor(x1), widen_tensor(logical_x2), *transposes)
    gradients: Gradients = {}
    if "x1" in needs_grad:
        grad_left = reduce_gradient(gradient @ right.mT, left.shape, x1.dtype)
        gradients["x1"] = _restore_operand(grad_left, x1, transposes[0])
    if "x2" in needs_grad:
        if (
            right.ndim == 2 and left.shape[:-1] == gradient.shape[:-1]
        ):  # Sum the batch in one product.
            left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
        grad_right = reduce_gradient(left.mT @ gradient, right.shape, logical_x2.dtype)
        grad_x2 = _restore_operand(grad_right, logical_x2, transposes[1])
        gradients["x2"] = from_logical(grad_x2, get_format(x2), getattr(x2, "c0", None))
    return gradients


def _restore_operand(gradient: Tensor, operand: Tensor, is_transposed: bool) -> Tensor:
    """Invert `arrange_matrices` for one operand."""
    return gradient.flatten() if operand.ndim == 1 else gradient.mT if is_transposed else gradient


def _compute_affine_gradients(
    grad_y: Tensor,
    x1: Tensor,
    x2: TensorOrFormatted,
    bias_shape: Shape | None,
    bias_dtype: torch.dtype,
    transposes: tuple[bool, bool],
    needs_grad: frozenset[str],
) -> Gradients:
    gradient, x2_rank = widen_tensor(grad_y), len(x2.shape)
    if (x1.ndim == 1) != (x2_rank == 1):
        gradient = gradient.unsqueeze(-1 if x2_rank == 1 else -2)
    gradients = _compute_product_gradients(gradient, x1, x2, transposes, needs_grad)
    gradients["bias"] = None
    if "bias" in needs_grad and bias_shape not in (None, (0,)):
        gradients["bias"] = reduce_gradient(gradient, bias_shape, bias_dtype)
    return gradients


def mat_mul_v3(
    grad_y: Tensor,
    x1: Tensor,
    x2: TensorOrFormatted,
    bias_shape: Shape | None,
    bias_dtype: torch.dtype,
    *,
    transpose_x1: bool,
    transpose_x2: bool,
    needs_grad: frozenset[str],
) -> Gradients:
    transposes = (transpose_x1, transpose_x2)
    return _compute_affine_gradients(grad_y, x1, x2, bias_shape, bias_dtype, transposes, needs_grad)


def batch_mat_mul_v3(
    grad_y: Tensor,
    x1: Tensor,
    x2: TensorOrFormatted,
    bias_shape: Shape | None,
    bias_dtype: torch.dtype,
    *,
    adj_x1: bool,
    adj_x2: bool,
    needs_grad: frozenset[str],
) -> Gradients:
    transposes = (adj_x1, adj_x2)
    return _compute_affine_gradients(grad_y, x1, x2, bias_shape, bias_dtype, transposes, needs_grad)


def quant_batch_matmul_v3(
    grad_y: Tensor | None,
    x1: Tensor,
    x2: TensorOrFormatted,
    scale: Tensor,
    bias: Tensor | None,
    pertoken_scale: Tensor | None,
    *,
    transpose_x1: bool,
    transpose_x2: bool,
    needs_grad: frozenset[str],
) -> Gradients:
    if grad_y is None:
        return dict.fromkeys(needs_grad)
    gradient, transposes = widen_tensor(grad_y), (transpose_x1, transpose_x2)
    column_scale = widen_tensor(unpack_scale_tensor(scale, has_offset=False)[0])
    row_scale = 1 if pertoken_scale is None else pertoken_scale[:, None]
    grad_product = gradient * column_scale * row_scale
    gradients = _compute_product_gradients(grad_product, x1, x2, transposes, needs_grad)
    if bias is not None and "bias" in needs_grad:
        gradients["bias"] = reduce_gradient(gradient, bias.shape, bias.dtype)
    if needs_grad & {"scale", "pertoken_scale"}:
        weighted = gradient * compute_quantized_product(x1, x2, bias, *transposes)
        if "scale" in needs_grad:
            gradients["scale"] = reduce_gradient(weighted * row_scale, scale.shape, scale.dtype)
        if pertoken_scale is not None:
            gradients["pertoken_scale"] = reduce_gradient(
                (weighted * column_scale).sum(-1), pertoken_scale.shape, pertoken_scale.dtype
            )
    return gradients
