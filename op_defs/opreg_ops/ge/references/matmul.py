"""Matrix products."""

import numpy as np

import opreg
from opreg.model.dtypes import DTYPE_BY_CODE
from opreg.numerics.storage import NDArray
from opreg_ops._common.numpy_math import ignore_float_errors, multiply_matrices
from opreg_ops._common.output_types import get_shape
from opreg_ops.ge.references.quantization import quantize_values


@ignore_float_errors
def _compute_affine(
    x1: NDArray, x2: NDArray, bias: NDArray | None, transpose_x1: bool, transpose_x2: bool
) -> NDArray:
    """Return `x1 @ x2 + bias`, treating a rank-1 `x1` as a row and a rank-1 `x2` as a column."""
    left = x1[None] if x1.ndim == 1 else x1.mT if transpose_x1 else x1
    right = x2[:, None] if x2.ndim == 1 else x2.mT if transpose_x2 else x2
    result = multiply_matrices(left, right)
    if bias is None or bias.shape == (0,):
        return result
    # Batch dims of the bias may enlarge the result.
    return np.asarray(np.add(result, bias, out=result if bias.ndim <= 2 else None))


def mat_mul_v3(
    x1: NDArray,
    x2: NDArray,
    bias: NDArray | None,
    offset_w: None,
    *,
    transpose_x1: bool,
    transpose_x2: bool,
    output_types: opreg.TensorType,
    **_: object,
) -> NDArray:
    return _compute_affine(x1, x2, bias, transpose_x1, transpose_x2).reshape(
        get_shape(output_types)
    )


def batch_mat_mul_v3(
    x1: NDArray,
    x2: NDArray,
    bias: NDArray | None,
    offset_w: None,
    *,
    adj_x1: bool,
    adj_x2: bool,
    output_types: opreg.TensorType,
    **_: object,
) -> NDArray:
    return _compute_affine(x1, x2, bias, adj_x1, adj_x2).reshape(get_shape(output_types))


def unpack_scale(packed: NDArray, may_have_offset: bool) -> tuple[NDArray, NDArray]:
    """Split each 64-bit word into its float32 scale and its 9-bit signed offset."""
    words = packed.astype(np.uint64)
    scale = (words & 0xFFFFE000).astype(np.uint32).view(np.float32)
    offset = ((words >> 37) & 0x1FF).astype(np.int16)
    if offset.any() and not may_have_offset:
        raise opreg.CallError(
            "scale has a packed offset, which requires an int8 result and no 'offset' input"
        )
    return scale, (offset ^ 0x100) - 0x100


@ignore_float_errors
def quant_batch_matmul_v3(
    x1: NDArray,
    x2: NDArray,
    scale: NDArray,
    offset: NDArray | None,
    bias: NDArray | None,
    pertoken_scale: NDArray | None,
    *,
    dtype: int,
    transpose_x1: bool,
    transpose_x2: bool,
    **_: object,
) -> NDArray:
    output_dtype = DTYPE_BY_CODE[dtype]
    if x1.dtype.kind == "i":
        # BLAS has no integer product. One block of int8 products sums to at most 2**24, which
        # float32 holds exactly.
        left, right = x1.astype(np.float32), x2.astype(np.float32)
        product = _compute_affine(left, right, None, transpose_x1, transpose_x2)
        if bias is not None and bias.dtype.kind == "i":
            product, bias = product.astype(np.int64).astype(np.int32) + bias, None
    else:
        product = _compute_affine(x1, x2, None, transpose_x1, transpose_x2)
    if output_dtype == "int32":
        return product.astype(np.int64).astype(np.int32)
    if scale.dtype.kind != "f":
        scale, packed_offset = unpack_scale(scale, output_dtype == "int8" and offset is None)
        offset = packed_offset if offset is None else offset
    result: NDArray = product * scale
    if pertoken_scale is not None:
        result *= pertoken_scale[:, None]
    for term in (bias, offset):
        if term is not None:
            result += term
    return quantize_values(result, output_dtype)
