"""Parses the Python literals in the cells of a case table. Nothing is evaluated."""

import ast
import math
import warnings
from functools import lru_cache

from opreg.support.messages import truncate_repr

_NAMED_CONSTANTS = {"true": True, "false": False, "none": None, "nan": math.nan, "inf": math.inf}


@lru_cache(maxsize=4096)
def parse_literal(text: str) -> object:
    """Return the value of `text`, with lists as tuples. The result is cached: do not modify it.

    Besides Python's literals it accepts `nan`, `inf`, `float("inf")` and a spreadsheet's `TRUE`.

    Raises:
        ValueError: `text` is not such a literal.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as an invalid escape sequence.
            return _convert_node(ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        reason = error.msg
    except (RecursionError, MemoryError):
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot read {truncate_repr(text)}: {reason}")


def _convert_node(node: ast.expr | None) -> object:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | bytes() | None as value):
            return value
        case ast.Tuple(elts=elements) | ast.List(elts=elements):
            return tuple(map(_convert_node, elements))
        case ast.Dict(keys=keys, values=values):
            names = list(map(_convert_node, keys))
            if not all(isinstance(name, str) for name in names):
                raise ValueError("the keys of a dict must be strings")
            return dict(zip(names, map(_convert_node, values), strict=True))
        case ast.Name(id=name) if name.lower() in _NAMED_CONSTANTS:
            return _NAMED_CONSTANTS[name.lower()]
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))], keywords=[]):
            return float(text)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if isinstance(number := _convert_node(operand), int | float):
                return -number if isinstance(sign, ast.USub) else number
    raise ValueError(f"{truncate_repr(ast.unparse(node) if node else '**')} is not a literal")
