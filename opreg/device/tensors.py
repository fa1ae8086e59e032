"""Operations on a tensor of any array family, formatted or plain."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.device.arrays import Arrays
from opreg.device.backend import find_array_owner
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.spec import Port
from opreg.model.tensor_type import TensorType
from opreg.numerics.cast import make_array, widen_array
from opreg.numerics.formatted import Formatted, get_storage, map_storage, to_format
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_argument
from opreg.support.errors import CallError
from opreg.support.messages import truncate_repr

NUMBER_DTYPE_KINDS: dict[type, tuple[str, ...]] = {
    bool: ("bool",),
    int: ("int", "uint", "float", "complex"),
    float: ("float", "complex"),
    complex: ("complex",),
}
"""The kinds of dtype that can hold each type of Python number, narrowest type first."""

DEFAULT_NUMBER_DTYPES: dict[type, str] = {
    bool: "bool",
    int: "int64",
    float: "float64",
    complex: "complex128",
}


def get_array_family(tensor: object) -> Arrays | None:
    """Return the family of `tensor`, or None if it is not an array."""
    array_type: type = type(get_storage(tensor))
    owner = None if array_type.__module__ == "builtins" else find_array_owner(array_type)
    return None if owner is None else owner.arrays


def to_host(tensor: object) -> Any:
    """Convert `tensor` to NumPy, keeping its format. The result may share its memory."""
    arrays = get_array_family(tensor)
    if arrays is None:
        return map_storage(np.asarray, tensor)
    return map_storage(arrays.to_host, tensor)


def copy_tensor(tensor: object) -> Any:
    """Copy an array of any family. Return any other value unchanged."""
    arrays = get_array_family(tensor)
    return tensor if arrays is None else map_storage(arrays.copy, tensor)


def move_like(tensor: object, others: Iterable[object]) -> Any:
    """Convert a NumPy tensor to the family and device of the first array in `others`."""
    for other in others:
        if (arrays := get_array_family(other)) is not None:
            return map_storage(partial(arrays.from_host, like=get_storage(other)), tensor)
    return tensor


def block_gradients(
    description: str,
    inputs: Sequence[object],
    outputs: Sequence[object],
    mutated: Sequence[object] = (),
) -> list[Any]:
    """Return `outputs`, changed so that differentiating them by `inputs` raises BackendError.

    Call this after computing `outputs`, or writing the inputs in `mutated`, outside autograd.
    """
    results = list(outputs)
    for arrays in dict.fromkeys(map(get_array_family, inputs)):
        if arrays is not None:
            results = arrays.block_gradients(description, inputs, results, mutated)
    return results


def get_tensor_type(tensor: Any) -> TensorType:
    """Return the type of an array, a graph value or an opaque value, or a type itself.

    Raises:
        ValueError: `tensor` is none of these, or opreg does not have its dtype.
    """
    if isinstance(declared := getattr(tensor, "type", tensor), TensorType):
        return declared
    arrays = get_array_family(tensor)
    if arrays is None:
        raise ValueError(f"{type(tensor).__name__} {truncate_repr(tensor)} is not a tensor")
    format = tensor.format if type(tensor) is Formatted else ND
    return TensorType.create_unchecked(arrays.dtype_name(tensor.dtype), tuple(tensor.shape), format)


def read_values(array: Any) -> Any:
    """Return the elements of `array` as a flat tuple, or UNKNOWN if it is absent or too large."""
    if type(array) is not np.ndarray:
        if get_array_family(array) is None:
            return UNKNOWN
        array = to_format(to_host(array), ND)
    if array.size > MAX_LIST_LENGTH:
        return UNKNOWN
    return tuple((array if array.dtype.kind in "biu" else widen_array(array)).ravel().tolist())


def get_named_tensors(ports: Sequence[Port], arguments: Sequence[object]) -> dict[str, Any]:
    """Map "name", or "name[index]" for a dynamic port, to each tensor of `arguments`."""
    return {
        f"{port.name}[{index}]" if port.kind == "dynamic" else port.name: tensor
        for port, argument in zip(ports, arguments, strict=True)
        for index, tensor in enumerate(flatten_argument(argument))
    }


def try_make_array(numbers: object, dtype: str) -> NDArray | None:
    """Convert `numbers` to an array of `dtype`; return None if one is out of its range."""
    try:
        return make_array(numbers, dtype)
    except CallError:
        return None


def as_tensor(value: object, dtype: str | None) -> Any:
    """Convert a scalar or an ndarray subclass to a plain array; return other values unchanged.

    A Python number takes `dtype` if that kind of dtype can hold it.
    """
    if (kinds := NUMBER_DTYPE_KINDS.get(type(value))) is not None:
        if dtype is None or DTYPES[dtype].kind not in kinds:
            dtype = DEFAULT_NUMBER_DTYPES[type(value)]
        array = try_make_array(value, dtype)
        return value if array is None else array
    # Converting a masked array would drop its mask.
    is_plain = isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask")
    return np.asarray(value) if is_plain else value
