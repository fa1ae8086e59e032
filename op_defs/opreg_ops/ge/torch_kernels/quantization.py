"""Quantization of floats to narrow dtypes."""

import torch
from torch import Tensor

import opreg
from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.numerics.storage import get_integer_range
from opreg_ops._common.output_types import get_dtype
from opreg_ops._common.torch_dtypes import cast_tensor, widen_tensor
from opreg_ops._common.torch_formats import TensorOrFormatted, from_logical, to_logical
from opreg_ops.ge.references.quantization import MAX_VALUES
from opreg_ops.ge.torch_kernels.norms import compute_rms_norm


def quantize_values(values: Tensor, dtype: str, rounding: str = "Round") -> Tensor:
    if DTYPES[dtype].kind != "float":
        values = getattr(values, rounding.lower())().clamp(*get_integer_range(dtype))
    return cast_tensor(values, dtype)


def ascend_quant(
    x: TensorOrFormatted,
    *,
    scale: float,
    offset: float,
    sqrt_mode: bool,
    round_mode: str,
    output_types: opreg.TensorType,
    **_: object,
) -> TensorOrFormatted:
    values = widen_tensor(to_logical(x)) * scale
    if sqrt_mode:
        values = values * scale
    return from_logical(
        quantize_values(values + offset, get_dtype(output_types), round_mode), output_types.format
    )


def get_row_groups(x: Tensor, group_index: Tensor) -> Tensor:
    """Return the group of each row of `x`."""
    rows = torch.arange(x.shape[:-1].numel(), device=x.device)
    return torch.bucketize(rows, group_index.long().contiguous(), right=True)


def select_smooth_scales(
    x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None
) -> Tensor | int:
    """Return the factor by which DynamicQuant first multiplies `x`."""
    if smooth_scales is None:
        return 1
    if group_index is not None:
        smooth_scales = smooth_scales[get_row_groups(x, group_index)].reshape(x.shape)
    return widen_tensor(smooth_scales)


def dynamic_quant(
    x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, *, dst_type: int
) -> tuple[Tensor, Tensor]:
    values, dtype = widen_tensor(x), DTYPE_BY_CODE[dst_type]
    if smooth_scales is not None:
        values = values * select_smooth_scales(x, smooth_scales, group_index)
    largest = values.abs().amax(-1) if x.shape[-1] else values.sum(-1)
    scale = largest / MAX_VALUES[dtype]
    return quantize_values(values / torch.where(scale == 0, 1, scale)[..., None], dtype), scale


def add_rms_norm_quant(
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
    dst_type: int,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    x = widen_tensor(x1) + widen_tensor(x2)
    norm = compute_rms_norm(x, gamma, epsilon)[0]
    if beta is not None:
        norm = norm + widen_tensor(beta)
    results = []
    for scales, zero_points in ((scales1, zero_points1), (scales2, zero_points2)):
        values = norm.new_zeros(1)
        if scales is not None:
            values = norm / widen_tensor(scales) if div_mode else norm * widen_tensor(scales)
        shifted = values if zero_points is None else values + zero_points.float()
        results.append(quantize_values(shifted, DTYPE_BY_CODE[dst_type]))
    return results[0], results[1], x.to(x1.dtype)
