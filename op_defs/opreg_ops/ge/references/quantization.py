"""Quantization of floats to narrow dtypes."""

import numpy as np

import opreg
from opreg.model.dtypes import DTYPE_BY_CODE, DTYPES
from opreg.numerics.storage import NDArray, get_integer_range
from opreg_ops._common.numpy_math import ignore_float_errors
from opreg_ops.ge.references.norms import add_rms_norm

MAX_VALUES = {"int8": 127, "int4": 7, "hifloat8": 32768, "float8_e5m2": 57344, "float8_e4m3fn": 448}
_ROUNDINGS: dict[str, np.ufunc] = {
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Trunc": np.trunc,
}


def quantize_values(values: NDArray, dtype: str, rounding: str = "Round") -> NDArray:
    """Round and saturate to an integer `dtype`, overwriting `values`.

    For a float `dtype`, return `values` unchanged: opreg rounds the results of a reference.
    """
    if DTYPES[dtype].kind == "float":
        return values
    _ROUNDINGS[rounding](values, out=values)
    return opreg.cast(values.clip(*get_integer_range(dtype), out=values), dtype)


@ignore_float_errors
def ascend_quant(
    x: NDArray, *, scale: float, offset: float, sqrt_mode: bool, round_mode: str, dst_type: int
) -> NDArray:
    values = x * scale
    if sqrt_mode:
        values *= scale
    values += offset
    return quantize_values(values, DTYPE_BY_CODE[dst_type], round_mode)


@ignore_float_errors
def dynamic_quant(
    x: NDArray, smooth_scales: NDArray | None, group_index: NDArray | None, *, dst_type: int
) -> tuple[NDArray, NDArray]:
    if group_index is not None and smooth_scales is not None:
        sizes = np.diff(group_index, prepend=0)
        smooth_scales = smooth_scales.repeat(sizes, 0).reshape(x.shape)
    if smooth_scales is not None:
        x = x * smooth_scales
    dtype = DTYPE_BY_CODE[dst_type]
    scale = np.abs(x).max(-1, initial=0) / MAX_VALUES[dtype]
    return quantize_values(x / np.where(scale == 0, 1, scale)[..., None], dtype), scale


@ignore_float_errors
def add_rms_norm_quant(
    x1: NDArray,
    x2: NDArray,
    gamma: NDArray,
    scales1: NDArray,
    scales2: NDArray | None,
    zero_points1: NDArray | None,
    zero_points2: NDArray | None,
    beta: NDArray | None,
    *,
    epsilon: float,
    div_mode: bool,
    dst_type: int,
    **_: object,
) -> tuple[NDArray, NDArray, NDArray]:
    norm, _rstd, x = add_rms_norm(x1, x2, gamma, epsilon=epsilon)
    if beta is not None:
        norm += beta

    def quantize_norm(scales: NDArray | None, zero_points: NDArray | None) -> NDArray:
        if scales is None:
            values = np.zeros(1, norm.dtype)
        else:
            values = norm / scales if div_mode else norm * scales
        if zero_points is not None:
            values += zero_points.astype(values.dtype)
        return quantize_values(values, DTYPE_BY_CODE[dst_type])

    return quantize_norm(scales1, zero_points1), quantize_norm(scales2, zero_points2), x
