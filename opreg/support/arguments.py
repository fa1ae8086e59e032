"""Helpers for op arguments: one tensor, None (absent), or a sequence (a dynamic port).

The helpers are generic over what stands for a tensor: an array, a type, a graph value or a slot.
"""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any


def map_argument(function: Callable[[Any], object], argument: object) -> Any:
    """Apply `function` to each tensor of `argument`. A sequence becomes a tuple."""
    if isinstance(argument, (tuple, list)):
        return tuple(map(function, argument))
    return None if argument is None else function(argument)


def flatten_argument(argument: object) -> tuple[Any, ...]:
    """Return the tensors of one argument."""
    if isinstance(argument, (tuple, list)):
        return tuple(argument)
    return () if argument is None else (argument,)


def flatten_arguments(arguments: Iterable[object]) -> list[Any]:
    """Return the tensors of all `arguments`, in order."""
    tensors: list[object] = []
    for argument in arguments:
        if isinstance(argument, (tuple, list)):
            tensors += argument
        elif argument is not None:
            tensors.append(argument)
    return tensors


def unflatten_arguments(arguments: Iterable[object], tensors: Iterable[object]) -> list[Any]:
    """Arrange `tensors` in the structure of `arguments`; the inverse of `flatten_arguments`."""
    remaining = iter(tensors)
    return [map_argument(lambda _: next(remaining), argument) for argument in arguments]


def unpack_results(ports: Sized, results: Any) -> Sequence[Any]:
    """Return one item per output port. A call returns a single output bare, and none as None."""
    return [results] if len(ports) == 1 else results or ()


def pack_results(results: Sequence[object]) -> object:
    """Return a single result bare, none as None and several as a tuple, as a kernel does."""
    return results[0] if len(results) == 1 else tuple(results) or None
