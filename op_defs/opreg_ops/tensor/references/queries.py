"""The ops that read one dim or one element."""

from collections.abc import Sequence

import numpy as np

import opreg
from opreg.model.tensor_type import format_shape
from opreg.numerics.storage import NDArray


def dim(source: NDArray, index: NDArray) -> NDArray:
    return np.array(source.shape[index], np.int64)


def fold_dim(node: opreg.Node, constants: Sequence[NDArray | None]) -> list[NDArray] | None:
    shape, index = node.operands[0].shape or (), constants[1]
    if index is None or not 0 <= index < len(shape) or type(shape[int(index)]) is not int:
        return None
    return [np.array(shape[int(index)], np.int64)]


def get_empty_slice(node: opreg.Node, operands: Sequence[NDArray]) -> None:
    """Implement `SliceOpInterface.get_slice` for an op that reads no element."""


def _check_position(tensor: NDArray, indices: Sequence[NDArray]) -> list[int]:
    position = list(map(int, indices))
    if not all(0 <= index < size for index, size in zip(position, tensor.shape, strict=True)):
        raise opreg.CallError(f"{position} is outside the shape {format_shape(tensor.shape)}")
    return position


def extract(tensor: NDArray, indices: Sequence[NDArray]) -> NDArray:
    return np.array(tensor[tuple(_check_position(tensor, indices))], tensor.dtype)


def get_extracted_element(node: opreg.Node, operands: Sequence[NDArray]) -> tuple[range, ...]:
    return tuple(range(index, index + 1) for index in _check_position(operands[0], operands[1:]))
