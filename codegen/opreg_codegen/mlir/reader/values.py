"""Evaluates the C++ text that is the default of an attribute or a parameter."""

import re

from opreg.model.attrs import parse_attr_type
from opreg.support.messages import truncate_repr
from opreg_codegen.cpp.constants import evaluate_default
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.lexer import DEFAULT_LEXER
from opreg_codegen.cpp.literals import parse_string
from opreg_codegen.mlir.cpp import strip_qualifiers
from opreg_codegen.mlir.reader.records import Record

_EMPTY_LIST = re.compile(r"\{\}|(ArrayRef|SmallVector)<.*>(\(\)|\{\})")
_NULL_VALUE = re.compile(r"nullopt|nullptr|(\w*Attr|\w*Type|Attribute|optional<.*>)?(\(\)|\{\})")


def get_case_spelling(case: Record) -> str:
    """Return the `str` of an enum case, which mlir-tblgen pastes into a C++ string literal."""
    return parse_string(f'"{case["str"]}"').decode()


def parse_default(code: str, attr_type: str, enum: Record | None = None) -> object:
    """Evaluate `code` as a value of `attr_type`, or of `enum`. Return None for a null value.

    Raises:
        ValueError: `code` is not a supported constant expression.
    """
    text, is_list = strip_qualifiers(code), attr_type.startswith("list")
    if is_list and _EMPTY_LIST.fullmatch(text):
        return []
    if _NULL_VALUE.fullmatch(text):
        return None
    tokens = DEFAULT_LEXER.tokenize_code(code)
    if enum is not None and not is_list:
        cases = {case["symbol"]: case["value"] for case in enum["enumerants"]}
        environment = Environment(constants=cases, enum_types=[enum["className"]])
        return evaluate_default(tokens, "int", environment)
    attr_type = attr_type.removesuffix(" | None")
    if not parse_attr_type(attr_type).kinds <= {"int", "float", "bool", "str"}:
        raise ValueError(f"cannot evaluate the default {truncate_repr(code)} of type {attr_type}")
    return evaluate_default(tokens, attr_type)
