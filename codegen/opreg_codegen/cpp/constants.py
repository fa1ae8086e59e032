"""Evaluates a constant expression outside any file, and converts it to the value of an attr."""

from opreg.model.attrs import AttrType, parse_attr_type
from opreg.model.dtypes import DTYPE_BY_CODE
from opreg.support.messages import truncate_repr
from opreg_codegen.cpp.environment import STANDARD_ENVIRONMENT, Environment
from opreg_codegen.cpp.evaluator import Evaluator
from opreg_codegen.cpp.lexer import Token, join_tokens
from opreg_codegen.cpp.nodes import Expression
from opreg_codegen.cpp.parser import parse_expression
from opreg_codegen.cpp.values import require_string

_VALUE_INITIALIZED: dict[str, object] = {"tensor": None, "named_attrs": {}, "bytes": b"", "str": ""}
"""The value of `{}` for each attr type that is not a number."""


def evaluate_constant(node: Expression, environment: Environment = STANDARD_ENVIRONMENT) -> object:
    """Evaluate an expression that uses only the names of `environment`."""
    return Evaluator([], environment).evaluate_expression(node)


def evaluate_default(
    tokens: list[Token], attr_type: str, environment: Environment = STANDARD_ENVIRONMENT
) -> object:
    """Evaluate `tokens` as the initializer of an attr of type `attr_type`.

    Raises:
        ValueError: `tokens` are not a supported constant expression. The message quotes them.
    """
    try:
        value = evaluate_constant(parse_expression(tokens), environment)
        return convert_attr_value(value, parse_attr_type(attr_type))
    except (ArithmeticError, RecursionError, TypeError, ValueError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        text = truncate_repr(join_tokens(tokens))
        raise ValueError(f"cannot evaluate the default {text}: {reason}") from None


def convert_attr_value(value: object, attr_type: AttrType) -> object:
    """Apply C++'s implicit conversion of `value` to `attr_type`.

    A value that does not convert is returned as it is, for the validation of the attr to report.
    """
    kind = attr_type.name
    if kind == "list":
        if not isinstance(value, list):
            raise ValueError(f"a list needs braces, got {truncate_repr(value)}")
        return [convert_attr_value(item, attr_type.parts[0]) for item in value]
    match value:
        case str():
            is_bytes = kind == "bytes"
            return value.encode(errors="surrogateescape") if is_bytes else require_string(value)
        case int() | float():
            return _convert_number(value, kind)
        case list() if not value:
            return _VALUE_INITIALIZED.get(kind, _convert_number(0, kind))
        case list():
            if kind == "bytes":
                return bytes(value)
            return convert_attr_value(value[0], attr_type) if len(value) == 1 else value
    raise ValueError(f"expected a value of type {attr_type}, got {truncate_repr(value)}")


def _convert_number(number: float, kind: str) -> object:
    if kind == "bool":
        return bool(number)
    if kind == "dtype" and isinstance(number, int) and number in DTYPE_BY_CODE:
        return DTYPE_BY_CODE[number]
    if kind == "int" and number == int(number):
        return int(number)
    if isinstance(number, float):
        return float(number)
    return number if isinstance(number, bool) else int(number)
