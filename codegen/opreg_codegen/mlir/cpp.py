"""Handles the C++ that TableGen records hold as text: names, types, strings and method bodies."""

import re
from collections.abc import Callable
from typing import NoReturn

from opreg.model.names import to_class_name, to_function_name
from opreg.support.errors import UnsupportedError

CPP_BODY_REFERENCE = f"{__name__}:in_cpp"
"""Generated YAML stores this path, so the module and the function must keep their names."""

# A line that ends in a backslash would pull the next one into mlir-tblgen's `///` comment.
_LINE_SPLICE = re.compile(r"(\\|\?\?/)(?=[ \t]*$)", re.MULTILINE)
_ZERO_WIDTH_SPACE = "\u200b"
_ESCAPED_LINE_SPLICE = re.compile(rf"(\\|\?\?/){_ZERO_WIDTH_SPACE}(?=[ \t]*$)", re.MULTILINE)
_SPECIAL_BYTE = re.compile(rb"[^\w !#%&'()*+,\-./:;<=>@\[\]^`|~]")

_TYPE_BY_PATTERN = {
    r"u?int\d*(_t)?|unsigned(int)?|(unsigned)?long|size_t|APInt|IntegerAttr": "int",
    r"float|double|APFloat|FloatAttr": "float",
    r"bool|BoolAttr": "bool",
    r"string|String(Ref|Attr|Literal)": "str",
    r"(Shaped|Tensor|RankedTensor|Integer|Float)?Type|TypeAttr": "type",
    r"(Dense)?ElementsAttr": "tensor",
    r"Value|OpResult|BlockArgument|TypedValue<.*>": "value",
    r"OpOperand": "use",
    r"OpOperand\*": "use | None",
    r"Operation": "node",
    r"Operation\*": "node | None",
    r"Block\*?|Region\*?": "block",
    r"void": "None",
    r"DenseI\d+ArrayAttr": "list[int]",
    r"DenseF\d+ArrayAttr": "list[float]",
    r"DenseBoolArrayAttr": "list[bool]",
    r"(Value|Operand|Result)Range|(operand|result)_range|BlockArgListType": "list[value]",
    r"MutableOperandRange": "list[use]",
    r"TypeRange": "list[type]",
    r"iterator_range<iterator>": "list[node]",
}
_LIST = re.compile(r"(?:(?:Mutable)?ArrayRef|SmallVector(?:Impl)?|vector)<(.*?)(?:,\d+)?>")
_OPTIONAL = re.compile(r"(?:optional|FailureOr)<(.*)>")


def in_cpp(*args: object, **kwargs: object) -> NoReturn:
    """Raise UnsupportedError, in place of a method or materializer whose body is C++."""
    raise UnsupportedError(
        "the function's body is C++, which opreg does not run; write one in Python"
    )


def strip_qualifiers(cpp_type: str) -> str:
    """Return `cpp_type` without namespaces, `const`, `&` and whitespace."""
    return re.sub(r"\bconst\b|\w*::|[\s&]", "", cpp_type)


def translate_cpp_type(
    cpp_type: str, resolve_name: Callable[[str], str | None] = lambda _: None
) -> str | None:
    """Return opreg's type for `cpp_type`, or None. `resolve_name` maps a dialect's own types."""
    text = strip_qualifiers(cpp_type)
    if match := _LIST.fullmatch(text):
        element = translate_cpp_type(match[1], resolve_name)
        return element and f"list[{element}]"
    if match := _OPTIONAL.fullmatch(text):
        value_type = translate_cpp_type(match[1], resolve_name)
        return value_type and f"{value_type.removesuffix(' | None')} | None"
    matches = (name for pattern, name in _TYPE_BY_PATTERN.items() if re.fullmatch(pattern, text))
    return resolve_name(text) or next(matches, None)


def to_identifier(name: str) -> str:
    """Replace each character of `name` that an identifier cannot contain with `_`."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def to_camel_case(name: str) -> str:
    """Return the CamelCase name that `to_function_name` maps back to `name`, or else `name`."""
    joined = to_class_name(name.lower())
    return joined if to_function_name(joined) == name.lower() else name


def escape_string(text: str | bytes) -> str:
    """Escape `text` for a C++ string literal, including the `$` and braces of mlir-tblgen."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return _SPECIAL_BYTE.sub(lambda match: b"\\%03o" % match[0][0], data).decode()


def escape_line_splices(doc: str) -> str:
    """Add a zero-width space after each line splice, so `doc` can be a `///` comment."""
    return _LINE_SPLICE.sub(rf"\1{_ZERO_WIDTH_SPACE}", doc)


def unescape_line_splices(doc: str) -> str:
    """Undo `escape_line_splices`."""
    return _ESCAPED_LINE_SPLICE.sub(r"\1", doc)
