"""Converts an attr to the ODS constraint that accepts what `opreg.ir.to_text` prints for it."""

from typing import NamedTuple

from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec
from opreg_codegen.mlir.cpp import escape_string
from opreg_codegen.mlir.writer.common import is_dense
from opreg_codegen.mlir.writer.ods.text import (
    format_default,
    format_string,
    format_strings,
    get_namespace,
    get_record_prefix,
)

_SIMPLE_CONSTRAINTS = {
    "bool": "BoolAttr",
    "str": "StrAttr",
    "named_attrs": "DictionaryAttr",
    "symbol": "FlatSymbolRefAttr",
    "type": "TypeAttr",
    "function_type": "TypeAttrOf<FunctionType>",
    "tensor": "ElementsAttr",
    "verbatim": "AnyAttr",
}
_SUBSTITUTES = {"bytes": "StrAttr", "index_map": "StrAttr", "dtype": "TypeAttr", "None": "UnitAttr"}
_ARRAYS = {
    "BoolAttr": "BoolArrayAttr",
    "StrAttr": "StrArrayAttr",
    "TypeAttr": "TypeArrayAttr",
    "I32Attr": "I32ArrayAttr",
    "I64Attr": "I64ArrayAttr",
    "F32Attr": "F32ArrayAttr",
    "F64Attr": "F64ArrayAttr",
}


class AttrConstraint(NamedTuple):
    """The ODS constraint of an attr, and the features of the attr that it omits."""

    constraint: str
    is_lossless: bool
    """Whether reading the constraint gives the attr again, without `opregKeys`."""
    unsupported: list[str]


def make_attr_constraint(attr: Attr, dialect: str) -> AttrConstraint:
    """Return the constraint of `attr`, for an op of `dialect`."""
    if attr.storage == "unit":
        return AttrConstraint("UnitAttr", not (attr.alias or attr.examples or attr.required), [])
    # An optional attr that is None is left out of the text.
    is_omitted = not attr.required and attr.default is None
    attr_type = parse_attr_type(attr.type.removesuffix(" | None") if is_omitted else attr.type)
    constraint = _format_constraint(attr_type, attr, dialect, is_outermost=True)
    limits, has_all_limits = _format_limits(attr)
    if limits:
        constraint = f"ConfinedAttr<{constraint}, [{', '.join(limits)}]>"
    default = None if attr.required or attr_type.name == "union" else format_default(attr)
    if default is not None:
        constraint = f"DefaultValuedAttr<{constraint}, {format_string(default)}>"
    elif not attr.required:
        constraint = f"OptionalAttr<{constraint}>"
    is_default_preserved = (default is None) == (attr.default is None)
    unsupported = {
        "limits": not has_all_limits,
        "default": not is_default_preserved and not attr.required,
        "symbol's op": attr.refers,
        "type": "AnyAttr" in constraint.replace("AnyAttrOf", "") and attr.type != "verbatim",
    }
    is_lossless = (
        _is_type_lossless(parse_attr_type(attr.type), attr, dialect)
        and is_default_preserved
        and not (any(unsupported.values()) or attr.alias or attr.examples)
    )
    features = [f"the {name} of {attr.name}" for name, is_lost in unsupported.items() if is_lost]
    return AttrConstraint(constraint, is_lossless, features)


def _is_type_lossless(attr_type: AttrType, attr: Attr, dialect: str) -> bool:
    if attr.storage not in (None, "i8", "i16", "i32", "f32"):
        return attr.storage == "index" and attr_type.name == "int"
    if attr_type.name == "list":
        is_verbatim = attr_type.kinds == {"verbatim"}
        return not is_verbatim and _is_type_lossless(attr_type.parts[0], attr, dialect)
    is_own = attr_type.name.startswith(f"{dialect}.") and not attr.storage
    return is_own or attr_type.name in (*_SIMPLE_CONSTRAINTS, "int", "float")


def _format_constraint(attr_type: AttrType, attr: Attr, dialect: str, is_outermost: bool) -> str:
    if attr_type.name == "union":
        parts = [_format_constraint(part, attr, dialect, is_outermost) for part in attr_type.parts]
        return f"AnyAttrOf<[{', '.join(dict.fromkeys(parts))}]>"
    if attr_type.name == "list":
        if is_outermost and is_dense(attr):
            is_known = attr.storage != "index"
            return f"Dense{(attr.storage or 'i64').upper()}ArrayAttr" if is_known else "AnyAttr"
        element = _format_constraint(attr_type.parts[0], attr, dialect, is_outermost=False)
        return _ARRAYS.get(element, f'TypedArrayAttrBase<{element}, "array attribute">')
    if attr.storage == "result":
        return "AnyAttr"  # A number, or dense elements.
    if attr_type.name == "float":
        return f"{(attr.storage or 'f64').upper()}Attr"
    if attr_type.name == "int" or (attr.storage and "." in attr_type.name):
        return f"{(attr.storage or 'i64').capitalize()}Attr"
    owner, _, name = attr_type.name.partition(".")
    if owner == dialect and name:
        return f"{get_record_prefix(dialect)}_{name}Attr"
    if name:
        return f'Opreg_OtherAttr<"{get_namespace(owner)}::{name}Attr">'
    return _SIMPLE_CONSTRAINTS.get(attr_type.name) or _SUBSTITUTES.get(attr_type.name, "AnyAttr")


def _format_limits(attr: Attr) -> tuple[list[str], bool]:
    """Return the constraints for the attr's limits, and whether they express all of them."""
    kind = attr.type.removesuffix(" | None") if attr.default is None else attr.type
    enum = attr.uses[0] if attr.uses and attr.storage else None
    if isinstance(enum, EnumSpec):
        if enum.flags or kind != enum.qualified_name:
            return [], False
        return [f"IntIsOneOf<{[case.value for case in enum.cases]}>"], True
    bounds = {"IntMinValue": attr.min, "IntMaxValue": attr.max}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    if kind == "str" and attr.choices:
        choices = format_strings(f'"{escape_string(choice)}"' for choice in attr.choices)
        return [f"Opreg_StrIsOneOf<{choices}>"], True
    if kind != "int" or not all(
        type(bound) is int and abs(bound) < 2**63 for bound in bounds.values()
    ):
        return [], not (bounds or attr.choices)
    limits = [f"{name}<{bound}>" for name, bound in bounds.items()]
    if attr.choices:
        limits.append(f"IntIsOneOf<{list(attr.choices)}>")
    return limits, True
