"""Quantization. An integer output has no gradient, and rounding to a float dtype is a cast."""

import torch
from torch import Tensor

from opreg.model.dtypes import DTYPE_BY_CODE
from opreg_ops._common.torch_dtypes import widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, get_format, to_logical
from opreg_ops._common.torch_gradients import Gradients, add_rows, reduce_gradient
from opreg_ops.ge.backwards.norms import compute_rms_norm_gradients
from opreg_ops.ge.references.quantization import MAX_VALUES
from opreg_ops.ge.torch_kernels.norms import compute_rms_norm
from opreg_ops.ge.torch_kernels.quantization import get_row_groups, select_smooth_scales


def ascend_quant(
    grad_y: TensorOrFormatted | None, x_dtype: torch.dtype, *, scale: float, sqrt_mode: bool
) -> Gradients:
    if grad_y is None:
        return {"x": None}
    gradient = widen_tensor(to_logical(grad_y)) * (scale * scale if sqrt_mode else scale)
    return {"x": from_logical(gradient.to(x_dtype), get_format(grad_y))}


def dynamic_quant(
    grad_y: Tensor | None,
    grad_scale: Tensor,
    x: Tensor,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    *,
    dst_type: int,
) -> Gradients:
    if not x.numel():
        return {"x": None, "smooth_scales": None}
    factors = select_smooth_scales(x, smooth_scales, group_index)
    values = widen_tensor(x) * factors
    largest, max_value = values.abs().amax(-1, keepdim=True), MAX_VALUES[DTYPE_BY_CODE[dst_type]]
    is_largest = values.abs() == largest
    grad_of_largest = values.sign() * is_largest / is_largest.sum(-1, keepdim=True)
    grad_values = grad_of_largest * (grad_scale[..., None] / max_value)
    if grad_y is not None:
        gradient, divisor = widen_tensor(grad_y), torch.where(largest == 0, max_value, largest)
        projection = (gradient * (values / divisor)).sum(-1, keepdim=True)
        grad_values = grad_values + (gradient - grad_of_largest * projection) * max_value / divisor
    gradients: Gradients = {"x": (grad_values * factors).to(x.dtype)}
    if smooth_scales is not None:
        grad_factors, shape = grad_values * x, smooth_scales.shape
        if group_index is not None:
            grad_factors = add_rows(grad_factors, get_row_groups(x, group_index), shape, 1)
        gradients["smooth_scales"] = reduce_gradient(grad_factors, shape, x.dtype)
    return gradients


def add_rms_norm_quant(
    grad_y1: Tensor | None,
    grad_y2: Tensor | None,
    grad_x: Tensor,
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    scales2: Tensor | None,
    zero_points1: Tensor | None,
    zero_points2: Tensor | None,
    beta: Tensor | None,
    *,
    epsilon: float,
    div_mode: bool,
    needs_grad: frozenset[str],
) -> Gradients:
    gradients: Gradients = dict.fromkeys(needs_grad)
    if grad_y1 is None:
        return gradients | {"x1": grad_x, "x2": grad_x}
    x = widen_tensor(x1) + x2
    norm, rstd = compute_rms_norm(x, gamma, epsilon)
    norm = norm if beta is None else norm + beta
    grad_norm = torch.zeros_like(norm)
    branches = [(1, grad_y1, scales1, zero_points1), (2, grad_y2, scales2, zero_points2)]
    for number, grad_y, scales, zero_points in branches:
        if scales is None or grad_y is None:
            continue
        gradient = widen_tensor(grad_y)
        scaled = gradient / scales if div_mode else gradient * scales
        grad_norm = grad_norm + scaled
        grad_scales = -scaled * (norm / scales) if div_mode else gradient * norm
        gradients[f"scales{number}"] = reduce_gradient(grad_scales, scales.shape, scales.dtype)
        if zero_points is not None and (name := f"zero_points{number}") in needs_grad:
            gradients[name] = reduce_gradient(gradient, zero_points.shape, zero_points.dtype)
    grad_sum, gradients["gamma"] = compute_rms_norm_gradients(grad_norm, 0, x, gamma, rstd)
    gradients["x1"] = gradients["x2"] = (grad_sum + grad_x).to(x1.dtype)
    gradients["beta"] = reduce_gradient(grad_norm, gamma.shape, gamma.dtype)
    return gradients
