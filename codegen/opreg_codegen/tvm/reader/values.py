"""Converts the C++ type and default of a TVM field to an attr type and value."""

from collections.abc import Callable

from opreg.model.attrs import AttrType, parse_attr_type
from opreg.model.limits import MAX_NESTING
from opreg.support.messages import truncate_repr
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.constants import convert_attr_value, evaluate_constant
from opreg_codegen.cpp.lexer import Token, join_tokens
from opreg_codegen.cpp.nodes import Expression
from opreg_codegen.cpp.parser import Parser, parse_expression
from opreg_codegen.tvm.spellings import ATTR_TYPES, DL_TYPES

_LIST_TYPES = {"Array", "List", "vector"}
_UNION_TYPES = {"Variant", "variant"}
_OPTIONAL_TYPES = {"Optional", "optional"}
_MAP_TYPES = {"Map", "Dict"}
_DTYPE_TYPES = {"DLDataType", "DataType"}
_WRAPPER_TYPES = {*ATTR_TYPES, *_UNION_TYPES, *_OPTIONAL_TYPES, "StringToDLDataType"}
"""The constructors whose value is their last argument. IntImm and FloatImm take a dtype first."""
_NULL_CONSTANTS = {"nullopt", "NullOpt", "nullptr"}
_DTYPE_BY_DL_TYPE = {dl_type: name for name, dl_type in DL_TYPES.items()}


def parse_field_type(tokens: list[Token], warn: Callable[[str], None]) -> AttrType:
    """Return the attr type for a C++ type. An unknown type becomes `object`, with a warning."""
    if sum(token.text == "<" for token in tokens) > MAX_NESTING:
        raise ValueError(f"its type has more than {MAX_NESTING} templates")
    return parse_attr_type(_format_attr_type(tokens, warn))


def _format_attr_type(tokens: list[Token], warn: Callable[[str], None]) -> str:
    parser = Parser(tokens)
    cpp_type = parser.parse_type()
    if cpp_type and parser.is_at_end and not cpp_type.is_reference:
        name, arguments = cpp_type.name, cpp_type.arguments
        if name in ATTR_TYPES and not arguments:
            return ATTR_TYPES[name]
        if name in _LIST_TYPES and len(arguments) == 1:
            return f"list[{_format_attr_type(arguments[0], warn)}]"
        if name in _UNION_TYPES | _OPTIONAL_TYPES and arguments:
            members = [_format_attr_type(argument, warn) for argument in arguments]
            return " | ".join([*members, "None"] if name in _OPTIONAL_TYPES else members)
        if (
            name in _MAP_TYPES
            and arguments
            and _format_attr_type(arguments[0], _ignore_warning) == "str"
        ):
            return "named_attrs"
    warn(f"opreg has no type for {join_tokens(tokens).replace(',', ', ')}; read as object")
    return "object"


def _ignore_warning(message: str) -> None:
    pass


def evaluate_field_value(tokens: list[Token], attr_type: AttrType) -> object:
    """Evaluate a default or a bound. Raise ValueError if it is not a supported constant."""
    try:
        value = _evaluate_node(parse_expression(tokens))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot evaluate {truncate_repr(join_tokens(tokens))}: {error}") from None
    return _convert_to_bool(value) if attr_type.kinds - {"None"} == {"bool"} else value


def _convert_to_bool(value: object) -> object:
    """Convert integers, which TVM accepts for a bool field."""
    if isinstance(value, list):
        return list(map(_convert_to_bool, value))
    return bool(value) if isinstance(value, int) else value


def _evaluate_node(node: Expression) -> object:
    """Evaluate TVM's constructors, and leave all other expressions to the C++ evaluator."""
    match node:
        case nodes.InitializerList():
            return [_evaluate_node(item) for item in node.items]
        case nodes.Name() if node.identifier in _NULL_CONSTANTS:
            return None
        case nodes.Call(callee=nodes.Name(qualifiers=[*_, "DataType"], identifier=name)):
            code = f"kDL{name}".replace("BFloat", "Bfloat")
            return None if name == "Void" else _evaluate_dtype(code, node.arguments)
        case nodes.Call(callee=nodes.Name(identifier=name)) if _is_tvm_constructor(name):
            return _evaluate_constructor(name, node.arguments, has_braces=False)
        case nodes.Conversion(type=nodes.Type(name), operand=nodes.InitializerList(items=items)):
            if _is_tvm_constructor(name):
                return _evaluate_constructor(name, items, has_braces=True)
    return convert_attr_value(evaluate_constant(node), AttrType("object"))


def _is_tvm_constructor(name: str) -> bool:
    is_arithmetic_type = name.islower() and ATTR_TYPES.get(name) in ("int", "float", "bool")
    is_known = name in _WRAPPER_TYPES | _LIST_TYPES | _MAP_TYPES or name == "NullValue"
    return is_known and not is_arithmetic_type


def _evaluate_constructor(name: str, arguments: list[Expression], has_braces: bool) -> object:
    if name == "NullValue" or (name in ("Any", "DataType", *_OPTIONAL_TYPES) and not arguments):
        return None
    if name in _DTYPE_TYPES and len(arguments) > 1 and isinstance(arguments[0], nodes.Name):
        return _evaluate_dtype(arguments[0].identifier, arguments[1:])
    if name in ("String", "Bytes", "string"):  # A second argument is the length.
        text = evaluate_constant(arguments[0]) if arguments else ""
        if isinstance(text, str):
            return convert_attr_value(text, AttrType("bytes" if name == "Bytes" else "str"))
    elif name in _LIST_TYPES | _MAP_TYPES or ATTR_TYPES.get(name) == "list[int]":
        values = [_evaluate_node(argument) for argument in arguments]
        elements: object = values
        if values and not has_braces:  # Parentheses must enclose a single initializer list.
            elements = values[0] if len(values) == 1 else None
        match elements:
            case list(items) if name not in _MAP_TYPES:
                return items
            case list(pairs) if all(map(_is_named_value, pairs)):
                return dict(pairs)
    elif arguments and not (name in _DTYPE_TYPES and len(arguments) > 1):
        return _evaluate_node(arguments[-1])
    raise ValueError(f"unsupported arguments for the constructor of {name}")


def _is_named_value(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)


def _evaluate_dtype(code: str, arguments: list[Expression]) -> str | None:
    """Return the dtype for a DLPack type code and the `bits` and `lanes` in `arguments`."""
    numbers = [_evaluate_node(argument) for argument in arguments]
    if code == "kDLBool" and len(numbers) < 2:  # DataType::Bool(lanes)
        numbers.insert(0, 8)
    bits, lanes, *_ = *numbers, 1, 1
    if code == "kDLOpaqueHandle" and not bits:
        return None
    if not isinstance(bits, int) or (code, bits) not in _DTYPE_BY_DL_TYPE or lanes != 1:
        raise ValueError(
            f"opreg has no dtype of code {code}, {truncate_repr(bits)} "
            f"bits and {truncate_repr(lanes)} lanes"
        )
    return _DTYPE_BY_DL_TYPE[code, bits]
