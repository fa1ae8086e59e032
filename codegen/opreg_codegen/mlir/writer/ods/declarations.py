"""Writes a dialect's record, and those of its enums, attributes, types and interfaces."""

import ast
from collections.abc import Callable, Iterator, Sequence

from opreg.model.assembly import FormatElement, is_bare_list, parse_format
from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DialectSpec, InterfaceSpec
from opreg.model.names import to_function_name
from opreg.model.syntax import parse_expression
from opreg_codegen.cpp.formatting import CPP_KEYWORDS
from opreg_codegen.mlir.cpp import escape_string, to_camel_case, translate_cpp_type
from opreg_codegen.mlir.writer.ods.ports import strip_type_suffix
from opreg_codegen.mlir.writer.ods.text import (
    format_default,
    format_doc,
    format_list,
    format_record,
    format_string,
    format_strings,
    get_enum_class,
    get_namespace,
    get_record_prefix,
    make_doc_fields,
)
from opreg_codegen.yaml import serialize_attr

ReportFunction = Callable[[str, str], None]
"""Takes the name of a declaration, and a feature of it that ODS cannot express."""

_CPP_TYPES = {
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "str": "::llvm::StringRef",
    "dtype": "::mlir::Type",
    "type": "::mlir::Type",
    "tensor": "::mlir::ElementsAttr",
    "value": "::mlir::Value",
    "use": "::mlir::OpOperand *",
    "node": "::mlir::Operation *",
    "block": "::mlir::Block *",
    "list[use]": "::mlir::MutableOperandRange",
    "list[node]": "::llvm::iterator_range<::mlir::Block::iterator>",
    "None": "void",
}


def iter_declaration_records(
    dialect: DialectSpec, report_unsupported: ReportFunction
) -> Iterator[str]:
    """Yield the record of `dialect`, then those of its declarations."""
    yield _format_dialect(dialect, report_unsupported)
    for enum in dialect.enums:
        yield from _iter_enum_records(enum)
    for declaration in dialect.attributes + dialect.types:
        yield _format_parametric(declaration, report_unsupported)
    for interface in dialect.interfaces:
        yield _format_interface(interface, report_unsupported)


def _format_dialect(dialect: DialectSpec, report_unsupported: ReportFunction) -> str:
    fields = {
        "name": format_string(dialect.name),
        "cppNamespace": format_string(get_namespace(dialect.name)),
    }
    fields |= make_doc_fields(dialect.doc)
    if depends := [
        dependency.name
        for dependency in dialect.depends
        if dependency.name not in ("core", "builtin")
    ]:
        classes = (
            f"{get_namespace(n)}::{'SCF' if n == 'scf' else get_record_prefix(n)}Dialect"
            for n in depends
        )
        fields["dependentDialects"] = format_strings(classes)
    flags = {
        "useDefaultAttributePrinterParser": dialect.enums or dialect.attributes,
        "useDefaultTypePrinterParser": dialect.types,
        "hasConstantMaterializer": dialect.materializer,
    }
    fields |= {name: "1" for name, is_set in flags.items() if is_set}
    if dialect.materializer:
        report_unsupported(dialect.name, "the materializer's body")
    keys: dict[str, object] = {"depends": tuple(dependency.name for dependency in dialect.depends)}
    keys |= {"properties": dialect.properties}
    return format_record(f"{get_record_prefix(dialect.name)}_Dialect", "Dialect", fields, keys)


def _iter_enum_records(enum: EnumSpec) -> Iterator[str]:
    record_prefix = get_record_prefix(enum.dialect)
    name = f"{record_prefix}_{enum.name}"
    width = "I32" if all(0 <= case.value < 2**31 for case in enum.cases) else "I64"
    kind = f"{width}BitEnumAttr" if enum.flags else f"{width}EnumAttr"
    cases = [
        f"{kind}Case<{format_string(to_camel_case(c.name))}, {c.value}, "
        f"{format_string(escape_string(c.spelling))}>"
        for c in enum.cases
    ]
    fields = {"cppNamespace": format_string(get_namespace(enum.dialect)), "genSpecializedAttr": "0"}
    fields |= {"description": format_doc(enum.doc)}
    if enum.flags:
        fields |= {
            "separator": '", "',
            "printBitEnumPrimaryGroups": "1",
        }
    docs = {to_camel_case(case.name): {"doc": case.doc} for case in enum.cases if case.doc}
    parent = format_list(f'{kind}<{format_string(enum.name)}, "", [', cases, "]>", "")
    yield format_record(f"{name}Enum", parent, fields, {"cases": docs} if docs else {})
    parent = f"EnumAttr<{record_prefix}_Dialect, {name}Enum, {format_string(enum.mnemonic)}>"
    yield format_record(f"{name}Attr", parent, {"assemblyFormat": format_string(enum.format)})


def _format_parametric(declaration: ParametricSpec, report_unsupported: ReportFunction) -> str:
    record_prefix, is_type = get_record_prefix(declaration.dialect), declaration.role == "type"
    items, keys = [], {}
    bare_lists = set(_iter_bare_lists(parse_format(declaration.format, declaration.parameters)))
    for parameter in declaration.parameters:
        attr_type = parse_attr_type(parameter.type.removesuffix(" | None"))
        cpp_type = _format_parameter_type(attr_type, parameter, parameter.name in bare_lists)
        items.append(f"{_format_parameter(parameter, cpp_type)}:${parameter.name}")
        read_back = Attr(parameter.name, translate_cpp_type(cpp_type) or "", doc=parameter.doc)
        if parameter != read_back:
            data = serialize_attr(parameter._replace(doc=""))
            keys[parameter.name] = data if isinstance(data, dict) else {"type": data}
        if parameter.has_limits:
            report_unsupported(declaration.name, f"the limits of {parameter.name}")
        if parameter.default not in (None, ()) and not _format_parameter_default(
            parameter, cpp_type
        ):
            report_unsupported(declaration.name, f"the default of {parameter.name}")
    fields = {"mnemonic": format_string(declaration.mnemonic)} | make_doc_fields(declaration.doc)
    if items:
        fields["parameters"] = format_list("(ins ", items, ")")
    fields["assemblyFormat"] = format_string(declaration.format)
    suffix, name = (
        ("Type", strip_type_suffix(declaration.name)) if is_type else ("Attr", declaration.name)
    )
    name_key = {"name": declaration.name} if name != declaration.name else {}
    return format_record(
        f"{record_prefix}_{declaration.name}{suffix}",
        f"{suffix}Def<{record_prefix}_Dialect, {format_string(name)}>",
        fields,
        name_key | ({"parameters": keys} if keys else {}),
    )


def _iter_bare_lists(elements: Sequence[FormatElement]) -> Iterator[str]:
    for index, (kind, text, parts) in enumerate(elements):
        if kind == "group":
            yield from _iter_bare_lists(parts)
        elif kind == "parameter" and is_bare_list(elements, index):
            yield text


def _format_parameter_type(attr_type: AttrType, parameter: Attr, is_bare: bool) -> str:
    """Return the C++ type of a parameter. Only an ArrayRef prints without brackets."""
    if attr_type.name == "list":
        if is_bare:
            element = _format_parameter_type(attr_type.parts[0], parameter, is_bare=False)
            return f"::llvm::ArrayRef<{element.replace('llvm::StringRef', 'mlir::StringAttr')}>"
        width = (parameter.storage or "i64").replace("index", "i64").upper()
        is_dense = attr_type.parts[0].name == "int"
        return f"::mlir::Dense{width}ArrayAttr" if is_dense else "::mlir::ArrayAttr"
    if parameter.uses:
        declaration = parameter.uses[0]
        if isinstance(declaration, EnumSpec):
            return get_enum_class(declaration)
        return f"{get_namespace(declaration.dialect)}::{declaration.name}Attr"
    return "::mlir::FloatAttr" if attr_type.name == "float" else _CPP_TYPES[attr_type.name]


def _format_parameter_default(parameter: Attr, cpp_type: str) -> str | None:
    default = format_default(parameter)
    if default is None or cpp_type.startswith(("::llvm::ArrayRef<", "::mlir::ArrayAttr")):
        return None
    if cpp_type == "::mlir::FloatAttr":
        return f"{cpp_type}::get(::mlir::Float64Type::get($_ctxt), {default})"
    return f"{cpp_type}::get($_ctxt, {default})" if cpp_type.endswith("ArrayAttr") else default


def _format_parameter(parameter: Attr, cpp_type: str) -> str:
    doc, default = format_doc(parameter.doc), _format_parameter_default(parameter, cpp_type)
    if cpp_type.startswith("::llvm::ArrayRef<"):
        element = format_string(cpp_type.removeprefix("::llvm::ArrayRef<")[:-1])
        return f"{'' if parameter.required else 'Optional'}ArrayRefParameter<{element}, {doc}>"
    if cpp_type == "::llvm::StringRef":
        fallback = "" if parameter.required else default or '""'
        return f"StringRefParameter<{doc}, {format_string(fallback)}>"
    if parameter.required:
        return f"AttrOrTypeParameter<{format_string(cpp_type)}, {doc}>"
    if default:
        return f"DefaultValuedParameter<{format_string(cpp_type)}, {format_string(default)}, {doc}>"
    is_nullable = cpp_type.endswith(("Attr", "::Type"))
    stored_type = cpp_type if is_nullable else f"std::optional<{cpp_type}>"
    return f"OptionalParameter<{format_string(stored_type)}, {doc}>"


def _format_interface(interface: InterfaceSpec, report_unsupported: ReportFunction) -> str:
    methods, keys = [], {}
    for method in interface.methods:
        name = to_camel_case(method.name)
        name = name[0].lower() + name[1:] + "_" * (name.lower() in CPP_KEYWORDS)
        arguments = {
            argument + "_" * (argument in CPP_KEYWORDS): _format_method_type(type_name)
            for argument, type_name in method.arguments
        }
        returns = _format_method_type(method.returns)
        items = ", ".join(
            f"{format_string(cpp_type)}:${argument_name}"
            for argument_name, cpp_type in arguments.items()
        )
        signature = f"{format_string(returns)}, {format_string(name)}"
        head = f"InterfaceMethod<{format_doc(method.doc)},\n      {signature}"
        methods.append(f"{head}, (ins {items})>" if items else f"{head}>")
        original = {
            "name": method.name,
            "arguments": dict(method.arguments),
            "returns": method.returns,
        }
        read_back = {
            "name": to_function_name(name),
            "arguments": {
                argument_name: translate_cpp_type(cpp) or "any"
                for argument_name, cpp in arguments.items()
            },
            "returns": translate_cpp_type(returns) or "any",
        }
        if differing := {key: value for key, value in original.items() if value != read_back[key]}:
            keys[to_function_name(name)] = differing
        if method.default:
            report_unsupported(interface.name, f"the default of {method.name}")
    if interface.verify:
        report_unsupported(interface.name, "the verifier")
    fields = {
        "cppNamespace": format_string(get_namespace(interface.dialect)),
        "description": format_doc(interface.doc),
        "methods": format_list("[", methods, "]"),
    }
    name = f"{get_record_prefix(interface.dialect)}_{interface.name}Interface"
    parent = f"OpInterface<{format_string(interface.name)}>"
    return format_record(name, parent, fields, {"methods": keys} if keys else {})


def _format_method_type(kind: str) -> str:
    if kind in _CPP_TYPES:
        return _CPP_TYPES[kind]
    match parse_expression(kind):
        case ast.Subscript(slice=element):
            return f"::llvm::SmallVector<{_format_method_type(ast.unparse(element))}>"
        case ast.BinOp(left=left, right=ast.Constant(value=None)):
            inner = _format_method_type(ast.unparse(left))
            return inner if inner.endswith("*") else f"std::optional<{inner}>"
    return "::llvm::Any"
