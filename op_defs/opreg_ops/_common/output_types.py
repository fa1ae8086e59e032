"""Accessors for the `output_types` argument of a kernel, which is static during a call."""

from typing import cast

from opreg import TensorType


def get_shape(output_type: TensorType) -> tuple[int, ...]:
    return cast("tuple[int, ...]", output_type.shape)


def get_dtype(output_type: TensorType) -> str:
    return cast("str", output_type.dtype)
