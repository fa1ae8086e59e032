"""Chooses shapes for the inputs that `opreg run` generates, from their shape patterns."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opreg.model.dims import evaluate_size_expression
from opreg.model.spec import Port
from opreg.model.syntax import parse_expression
from opreg.support.arguments import flatten_argument

DEFAULT_DIM_SIZE = 4
"""The size of a dim that nothing determines."""
_DEFAULT_SHAPE = (2, 4)
_WILDCARD = "_"


class _PatternElement(NamedTuple):
    expression: ast.expr
    is_variadic: bool

    @property
    def name(self) -> str:
        return self.expression.id if isinstance(self.expression, ast.Name) else _WILDCARD


def _parse_pattern(port: Port) -> list[_PatternElement]:
    return [
        _PatternElement(node.value, True)
        if isinstance(node, ast.Starred)
        else _PatternElement(node, False)
        for node in getattr(parse_expression(port.shape or "[]"), "elts", [])
    ]


def get_dim_names(port: Port) -> list[str]:
    return [element.name for element in _parse_pattern(port) if element.name != _WILDCARD]


def choose_shapes(
    ports: Sequence[Port],
    known_shapes: Sequence[tuple[Port, Sequence[int]]],
    values: Mapping[str, object],
    variadic_rank: int,
) -> dict[str, list[int]]:
    """Return a shape for each of `ports`, by name.

    Named dims come from `values`, or else from `known_shapes`. An unbound variadic dim has
    `variadic_rank` entries.
    """
    dims = dict(values)
    patterns = [(_parse_pattern(port), shape) for port, shape in known_shapes]
    patterns.sort(key=lambda item: sum(element.is_variadic for element in item[0]))
    for pattern, shape in patterns:
        _bind_dims(pattern, list(shape), dims, variadic_rank)
    shapes = {}
    for port in ports:
        if port.shape is not None:
            shapes[port.name] = [
                size
                for element in _parse_pattern(port)
                for size in _evaluate_element(element, dims, variadic_rank)
            ]
        elif port.values:
            shapes[port.name] = [1]
        else:
            shapes[port.name] = list(known_shapes[0][1] if known_shapes else _DEFAULT_SHAPE)
    return shapes


def _bind_dims(
    pattern: Sequence[_PatternElement], shape: list[int], dims: dict[str, Any], variadic_rank: int
) -> None:
    """Add the dims of `shape` to `dims`. The first unbound variadic dim takes the extra axes."""
    axis_counts = [
        len(flatten_argument(dims.get(element.name, [0] * variadic_rank)))
        if element.is_variadic
        else 1
        for element in pattern
    ]
    for index, element in enumerate(pattern):
        if element.is_variadic and element.name not in dims:
            axis_counts[index] = max(0, axis_counts[index] + len(shape) - sum(axis_counts))
            break
    for element, axis_count in zip(pattern, axis_counts, strict=True):
        sizes, shape = shape[:axis_count], shape[axis_count:]
        if element.name != _WILDCARD and len(sizes) == axis_count:
            dims.setdefault(element.name, sizes if element.is_variadic else sizes[0])


def _evaluate_element(
    element: _PatternElement, dims: Mapping[str, Any], variadic_rank: int
) -> list[int]:
    if element.is_variadic:
        return list(flatten_argument(dims.get(element.name, [DEFAULT_DIM_SIZE] * variadic_rank)))
    try:
        return [
            evaluate_size_expression(
                element.expression, lambda name: dims.get(name, DEFAULT_DIM_SIZE)
            )
        ]
    except (ArithmeticError, TypeError, ValueError):
        return [DEFAULT_DIM_SIZE]
