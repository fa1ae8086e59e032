"""The ops that create a tensor or change its type."""

from collections.abc import Sequence

import numpy as np

import opreg
from opreg.model.tensor_type import format_shape
from opreg.numerics.storage import NDArray
from opreg_ops._common.mixed_lists import check_operand_count, merge_operands


def infer_empty(sizes: Sequence[object], *, result_type: opreg.TensorType | None) -> None:
    if result_type is None or result_type.shape is None or result_type.dtype is None:
        raise ValueError(f"the result must be declared with a dtype and a rank, got {result_type}")
    check_operand_count(f"the result's type {result_type}", result_type.shape, sizes)


def empty(dynamicSizes: Sequence[NDArray], *, result_type: opreg.TensorType) -> NDArray:
    shape = merge_operands(result_type.shape or (), dynamicSizes)
    if min(shape, default=0) < 0:
        raise opreg.CallError(f"a size cannot be negative, got {format_shape(shape)}")
    return np.zeros(shape, opreg.numpy_dtype(result_type.dtype))


def infer_splat(
    input: object, sizes: Sequence[object], *, aggregate_type: opreg.TensorType | None
) -> None:
    infer_empty(sizes, result_type=aggregate_type)


def splat(
    input: NDArray, dynamicSizes: Sequence[NDArray], *, aggregate_type: opreg.TensorType
) -> NDArray:
    result = empty(dynamicSizes, result_type=aggregate_type)
    result[...] = input
    return result


def cast(source: NDArray, *, dest_type: object) -> NDArray:
    return source.copy()
