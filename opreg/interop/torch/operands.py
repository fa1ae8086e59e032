"""Splits nested arguments into the operands of a torch op, and a template that rebuilds them."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from opreg.model.index_map import IndexMap
from opreg.runtime.gradients import TensorPlaceholder
from opreg.runtime.inputs import MISSING
from opreg.support.compiling import compile_source

type Template = tuple[Any, ...]
"""A tag and its fields. Dynamo passes only plain tuples to functions that run at trace time.

    ("operand", schema type)            ("constant", value)        ("default",)
    ("tuple", *items)                   ("dict", keys, *values)    ("placeholder", shape, dtype)
"""

GROUPED_TYPES = ("Tensor", "SymInt", "float")

_objects: dict[str, object] = {}
"""The constants that have no literal, by their `repr`."""


def _get_schema_type(value: object) -> str | None:
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, SymInt) or type(value) is int:
        return "SymInt"
    return "float" if isinstance(value, SymFloat) or type(value) is float else None


def extract_operands(value: Any, operands: list[Any], joins_lists: bool = True) -> Template:
    """Append the tensors and numbers of `value` to `operands`, and return its template.

    Dynamo traces this. With `joins_lists`, a list of one schema type is a single operand.
    """
    if (schema_type := _get_schema_type(value)) is not None:
        operands.append(value)
        return ("operand", schema_type)
    if value is None or isinstance(value, (bool, str)):
        return ("constant", value)
    if isinstance(value, (list, torch.Size)) or type(value) is tuple:
        types = [_get_schema_type(item) for item in value]
        if joins_lists and types and types[0] and all(item == types[0] for item in types):
            operands.append(list(value))
            return ("operand", types[0] + "[]")
        return ("tuple", *[extract_operands(item, operands, joins_lists) for item in value])
    if isinstance(value, dict):
        items = [extract_operands(item, operands, joins_lists) for item in value.values()]
        return ("dict", tuple(value), *items)
    if isinstance(value, TensorPlaceholder):
        shape = extract_operands(value.shape, operands, joins_lists)
        return ("placeholder", shape, ("constant", value.dtype))
    if value is MISSING:
        return ("default",)
    return ("constant", str(value) if isinstance(value, IndexMap) else value)


def group_operands(operands: Sequence[object]) -> list[list[Any]]:
    """Return the operands of each of GROUPED_TYPES."""
    return [[item for item in operands if _get_schema_type(item) == name] for name in GROUPED_TYPES]


def iter_leaves(template: Template) -> Iterator[Template]:
    """Yield the operands, constants and defaults of `template`, in order."""
    if template[0] in ("tuple", "placeholder", "dict"):
        for item in template[2 if template[0] == "dict" else 1 :]:
            yield from iter_leaves(item)
    else:
        yield template


def format_template(template: Template) -> str:
    """Return text that identifies `template`, also in another process that traced the same call."""
    return repr(_replace_objects(template))


def _replace_objects(template: Template) -> Template:
    tag, *fields = template
    if tag == "constant":
        (value,) = fields
        if isinstance(value, torch.dtype):
            return ("dtype", str(value).removeprefix("torch."))
        if value is not None and type(value) not in (bool, str, bytes):
            _objects[repr(value)] = value
            return ("object", repr(value))
    elif tag == "dict":
        return (tag, fields[0], *map(_replace_objects, fields[1:]))
    elif tag in ("tuple", "placeholder"):
        return (tag, *map(_replace_objects, fields))
    return template


@lru_cache(maxsize=1024)
def compile_template(text: str, is_grouped: bool = False) -> Callable[..., Any]:
    """Return the function that rebuilds the value of a template from its operands.

    Args:
        text: The result of `format_template`.
        is_grouped: Whether the function takes one list for each of GROUPED_TYPES, and not one
            argument per operand.
    """
    namespace: dict[str, object] = {"MISSING": MISSING, "TensorPlaceholder": TensorPlaceholder}
    counters: defaultdict[str, Iterator[int]] = defaultdict(count)

    def emit_constant(value: object) -> str:
        name = f"constant_{len(namespace)}"
        namespace[name] = value
        return name

    def emit_items(items: Sequence[Template]) -> str:
        return "".join(f"{emit_value(item)}, " for item in items)

    def emit_value(template: Template) -> str:
        match template:
            case ("operand", schema_type):
                group = f"[{GROUPED_TYPES.index(schema_type)}]" if is_grouped else ""
                return f"operands{group}[{next(counters[group])}]"
            case ("tuple", *items):
                return f"({emit_items(items)})"
            case ("placeholder", *items):
                return f"TensorPlaceholder({emit_items(items)})"
            case ("dict", keys, *items):
                return f"dict(zip({emit_constant(keys)}, ({emit_items(items)})))"
            case ("dtype", name):
                return emit_constant(getattr(torch, name))
            case ("object", key):
                return emit_constant(_objects[key])
            case ("constant", value):
                return emit_constant(value)
        return "MISSING"

    source = f"def rebuild(*operands):\n    return {emit_value(ast.literal_eval(text))}\n"
    rebuild: Callable[..., Any] = compile_source(source, "torch operands", namespace)["rebuild"]
    return rebuild
