"""Copies arrays into a graph as constants."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from opreg.device.tensors import get_array_family, get_tensor_type, to_host
from opreg.graph.builder import Builder
from opreg.graph.builtin_ops import CONSTANT_OP, load_node_class
from opreg.graph.scope import current_scope, enter_scope
from opreg.graph.values import Block, Value
from opreg.model.formats import ND
from opreg.model.ir_types import Opaque
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import get_storage, map_storage
from opreg.numerics.inputs import to_plain_array
from opreg.numerics.storage import NDArray
from opreg.support.errors import CallError


def add_constant(block: Block, tensor: object, declared_type: TensorType | None = None) -> Value:
    """Append a constant that holds a read-only copy of `tensor`."""
    copy = map_storage(_copy_read_only, _convert_to_host(block, tensor))
    try:
        result_type = declared_type or get_tensor_type(copy)
    except ValueError as error:
        raise CallError(f"constant: {error}") from None
    node_class = load_node_class(CONSTANT_OP)
    return Builder(block).add_node(node_class, (), (copy, result_type), (result_type,)).results[0]


def capture_constant(
    block: Block, tensor: object, declared_type: TensorType | None = None
) -> Value:
    """Return a graph value unchanged, and convert an array to a constant of `block`.

    An array that is used again reuses its constant, unless its elements have changed since.
    """
    if isinstance(tensor, Value):
        return tensor
    if isinstance(tensor, Opaque):
        with enter_scope(current_scope().with_recording(block)):
            value: Value = tensor.as_value()
        return value
    key, host_tensor = (id(tensor), declared_type), _convert_to_host(block, tensor)
    cached = block.captured_constants.get(key)
    if (
        cached is None
        or cached.node.block is not block
        or not is_bitwise_equal(cached.constant_value, host_tensor)
    ):
        cached = block.captured_constants[key] = add_constant(block, host_tensor, declared_type)
    return cached


def _convert_to_host(block: Block, tensor: object) -> object:
    """Convert to NumPy, and record a tensor whose gradient the copy in `block` would lose."""
    if type(tensor) is np.ndarray:
        return tensor
    if get_array_family(tensor) is None:
        return map_storage(partial(to_plain_array, caller="constant"), tensor)
    if getattr(storage := get_storage(tensor), "requires_grad", False):
        block.root.gradient_sources[id(storage)] = storage
    return to_host(tensor)


def _copy_read_only(array: NDArray) -> NDArray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def make_content_key(tensor: Any) -> Hashable:
    """Return a key that is equal for two NumPy tensors if and only if they are bitwise equal."""
    array = get_storage(tensor)
    elements = tuple(array.ravel().tolist()) if array.dtype.hasobject else array.tobytes()
    return tensor.dtype, tensor.shape, getattr(tensor, "format", ND), elements


def is_bitwise_equal(left: object, right: object) -> bool:
    """Return whether `left` is not None, and has the type and the bits of `right`."""
    return left is not None and make_content_key(left) == make_content_key(right)
