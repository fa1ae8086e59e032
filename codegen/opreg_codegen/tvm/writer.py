"""Writes each dialect as a TVM header: an attrs struct, with its reflection, for each op."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

from opreg.define.output import MARK, Output, by_file
from opreg.model.attrs import INTEGER_STORAGE, Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec, to_definition_value
from opreg.model.limits import INT64_MIN
from opreg.model.names import make_unique_name, make_unique_names, to_class_name, to_field_name
from opreg.model.spec import OpSpec
from opreg.support.errors import OpregError, Problem
from opreg.support.messages import join_words
from opreg_codegen.cpp.formatting import CPP_KEYWORDS, format_string_literal
from opreg_codegen.tvm.comments import OPS_COMMENT_PREFIX, format_doc_comment
from opreg_codegen.tvm.spellings import ALIAS_KEY, CPP_TYPES, DL_TYPES, get_type_key, infer_op_name

_get_field_key = attrgetter("name", "type", "required", "default")
_LINE_WIDTH = 100
_RESERVED_NAMES = CPP_KEYWORDS.union(
    """char8_t char16_t char32_t co_await co_return co_yield errno linux unix stdin stdout stderr
    EOF NULL NAN INFINITY int32_t int64_t std tvm ffi tirx refl AttrsNode DLDataType
    RegisterReflection RuntimeTypeIndex""".split()  # noqa: SIM905
)
"""C++'s keywords, common macros, and the names that the header itself needs."""
_INCLUDES = {
    "ffi::Array<": "tvm/ffi/container/array.h",
    "ffi::Map<": "tvm/ffi/container/map.h",
    "ffi::Tensor": "tvm/ffi/container/tensor.h",
    "ffi::Variant<": "tvm/ffi/container/variant.h",
    "DLDataType": "tvm/ffi/dtype.h",
    "refl::": "tvm/ffi/reflection/registry.h",
    "AttrsNode": "tvm/relax/expr.h",
    "tirx::": "tvm/tirx/index_map.h",
    "std::numeric_limits<": "limits",
}


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add `DIALECT_attrs.h` to `output` for each dialect, with warnings for what it cannot hold."""
    for file_name, ops in by_file(specs, "_attrs.h").items():
        output.files[file_name] = _format_header(ops, output)


def _format_header(ops: Sequence[OpSpec], output: Output) -> str:
    dialect, groups = ops[0].dialect, _group_by_type_key(ops)
    output.problems += _iter_unsupported_warnings(ops)
    names = make_unique_names(
        (_to_identifier(key.rpartition(".")[2]) for key in groups), _RESERVED_NAMES
    )
    register = make_unique_name(f"Register{to_class_name(dialect).strip('_')}Attrs", names)
    body = "\n\n".join(
        [
            *(
                _format_struct(name, *group, output)
                for name, group in zip(names, groups.items(), strict=True)
            ),
            "/*! \\brief Call this once, in a TVM_FFI_STATIC_INIT_BLOCK. */\n"
            f"inline void {register}() {{\n"
            + "".join(f"  {name}::RegisterReflection();\n" for name in names)
            + "}",
        ]
    )
    # The structs of TVM's own ops are in tvm::relax, and any others must not collide with them.
    namespace = "tvm::relax"
    if dialect != "relax" and not all(key.startswith("relax.") for key in groups):
        namespace += f"::{make_unique_name(to_field_name(dialect), _RESERVED_NAMES)}"
    guard = f"OPREG_{dialect.upper()}_ATTRS_H_"
    includes = "".join(f"#include <{path}>\n" for use, path in _INCLUDES.items() if use in body)
    return (
        f"// {MARK}\n#ifndef {guard}\n#define {guard}\n\n{includes}\n"
        f"namespace {namespace} {{\n\n{body}\n\n}}  // namespace {namespace}\n\n"
        f"#endif  // {guard}\n"
    )


def _group_by_type_key(ops: Sequence[OpSpec]) -> dict[str, list[OpSpec]]:
    """Group the ops that need a struct by type key. The ops of a group share one struct."""
    groups: dict[str, list[OpSpec]] = {}
    aliased_keys = {key for spec in ops for name, key in spec.aliases if name == ALIAS_KEY}
    for spec in ops:
        key = get_type_key(spec)
        if ALIAS_KEY in dict(spec.aliases):
            groups.setdefault(key, []).append(spec)
        elif spec.attrs:
            groups[make_unique_name(key, aliased_keys | groups.keys())] = [spec]
    for key, (first, *others) in groups.items():
        for other in others:
            if list(map(_get_field_key, other.attrs)) != list(map(_get_field_key, first.attrs)):
                raise OpregError(
                    f"{other.location}: {other.name} and {first.name} have the type key {key}, "
                    "but their attrs differ"
                )
    return groups


def _iter_unsupported_warnings(ops: Sequence[OpSpec]) -> Iterator[Problem]:
    """Yield one warning per dialect for the features that no attrs struct can express."""
    features = {
        "ports, dtypes and shape rules": any(spec.inputs or spec.outputs for spec in ops),
        "requirements": any(spec.require for spec in ops),
        "subgraphs": any(spec.regions for spec in ops),
        "targets": any(spec.targets for spec in ops),
        "effects": any(spec.effect for spec in ops),
        "traits and interfaces": any(
            spec.traits or spec.interfaces or spec.parents for spec in ops
        ),
        "declarations": any(spec.declarations and spec.declarations.declarations for spec in ops),
    }
    if unsupported := [feature for feature, is_used in features.items() if is_used]:
        message = f"a TVM header holds only attrs; of {ops[0].dialect} it leaves out the "
        yield Problem(
            ops[0].location._replace(line=0), message + "; the ".join(unsupported), warning=True
        )
    if attrless_ops := [s.name for s in ops if not s.attrs and ALIAS_KEY not in dict(s.aliases)]:
        message = f"there is no struct for an op with no attrs: {join_words(attrless_ops, 'and')}"
        yield Problem(ops[0].location._replace(line=0), message, warning=True)


def _to_identifier(name: str) -> str:
    return to_field_name(re.sub(r"\W", "_", name, flags=re.ASCII))


def _format_struct(name: str, key: str, ops: Sequence[OpSpec], output: Output) -> str:
    spec = ops[0]
    members = make_unique_names(
        [to_field_name(a.name) if a.name[0] == "_" else a.name for a in spec.attrs],
        {*_RESERVED_NAMES, name},
    )
    declarations, calls = [], []
    for member, attr in zip(members, spec.attrs, strict=True):

        def add_warning(message: str, attr: Attr = attr) -> None:
            output.warn(spec, f"attr {attr.name!r} {message}")

        cpp_type, default = _translate_attr(attr, add_warning)
        declarations.append(f"  {cpp_type} {member};\n")
        calls.append(_format_def_field(attr, f"&{name}::{member}", default))
    qualified = [op.qualified_name for op in ops]
    lines = []
    if qualified != [infer_op_name(name, key)]:
        lines.append(OPS_COMMENT_PREFIX + ", ".join(qualified))
    if spec.doc:
        lines.append(format_doc_comment(spec.doc))
    info = [format_string_literal(key.encode()), name, "AttrsNode"]
    return "\n".join(
        [
            *lines,
            f"struct {name} : public AttrsNode {{\n{''.join(declarations)}",
            "  static void RegisterReflection() {",
            "    namespace refl = tvm::ffi::reflection;",
            f"    refl::ObjectDef<{name}>(){''.join(calls)};",
            "  }",
            f"  {_format_call('TVM_FFI_DECLARE_OBJECT_INFO_FINAL', info, 2)};",
            "};",
        ]
    )


def _format_call(head: str, arguments: Sequence[str], indent: int) -> str:
    """Format a call, on one line if it fits and no argument has several lines."""
    line = f"{head}({', '.join(arguments)})"
    if indent + len(line) < _LINE_WIDTH and "\n" not in line:
        return line
    margin = "\n" + " " * (indent + 4)
    return f"{head}({margin}" + ",\n".join(arguments).replace("\n", margin) + ")"


def _format_def_field(attr: Attr, pointer: str, default: str | None) -> str:
    doc_chunks = re.findall(r"(?s).{1,76}(?: |\Z)|.{1,76}", attr.doc)
    arguments = [f'"{attr.name}", {pointer}']
    if doc_chunks:
        literals = [format_string_literal(chunk.encode(errors="replace")) for chunk in doc_chunks]
        arguments.append("\n".join(literals))
    if default is not None:
        arguments.append(f"refl::DefaultValue({default})")
    return f"\n        {_format_call('.def_ro', arguments, 8)}"


def _translate_attr(attr: Attr, warn: Callable[[str], None]) -> tuple[str, str | None]:
    """Return the C++ type of `attr`, and its default if it has one."""
    attr_type = parse_attr_type(attr.type)
    if not attr.required and attr.default is None:
        attr_type = parse_attr_type(f"{attr.type} | None")
    attr_type = _replace_unsupported_types(attr_type, attr, warn)
    limits: dict[str, object] = {"min": attr.min, "max": attr.max, "choices": attr.choices or None}
    limits["width"] = attr.storage if INTEGER_STORAGE.get(attr.storage or "", 64) < 64 else None
    if unsupported := [name for name, limit in limits.items() if limit is not None]:
        warn(f"loses its {join_words(unsupported, 'and')}, which TVM's reflection cannot state")
    default = None
    try:
        if not attr.required:
            default = _format_literal(to_definition_value(attr.default), attr_type)
        elif attr.default is not None:
            raise ValueError("it is required, and in TVM a field with a default is not")
    except ValueError as error:
        warn(f"loses its default: {error}")
    return _format_type(attr_type), default


def _replace_unsupported_types(
    attr_type: AttrType, attr: Attr, warn: Callable[[str], None]
) -> AttrType:
    """Return `attr_type` with each type that TVM lacks replaced by str or object."""
    if attr_type.parts:
        parts = tuple(_replace_unsupported_types(part, attr, warn) for part in attr_type.parts)
        return parse_attr_type(str(attr_type._replace(parts=parts)))
    if attr_type.name in (*CPP_TYPES, "None"):
        return attr_type
    enums = [
        declaration.qualified_name for declaration in attr.uses if isinstance(declaration, EnumSpec)
    ]
    kind = "str" if attr_type.name in enums else "object"
    warn(f"is written as {CPP_TYPES[kind]}, as TVM has no type for {attr_type}")
    return AttrType(kind)


def _format_type(attr_type: AttrType) -> str:
    if attr_type.name == "list":
        return f"ffi::Array<{_format_type(attr_type.parts[0])}>"
    if attr_type.name != "union":
        return CPP_TYPES.get(attr_type.name, "ffi::Any")
    members = [_format_type(part) for part in attr_type.parts if part.name != "None"]
    if "ffi::Any" in members:
        return "ffi::Any"
    text = f"ffi::Variant<{', '.join(members)}>" if len(members) > 1 else members[0]
    return f"ffi::Optional<{text}>" if len(members) < len(attr_type.parts) else text


def _format_literal(value: object, attr_type: AttrType) -> str:
    attr_type = attr_type.match_union_member(value)[0] if attr_type.name == "union" else attr_type
    is_any = attr_type.name == "object"
    if value is None:
        return "nullptr"
    if attr_type.name == "dtype":
        if value not in DL_TYPES:
            raise ValueError(f"DLPack has no dtype {value}")
        return "DLDataType{{{}, {}, 1}}".format(*DL_TYPES[value])
    if type(value) is tuple:
        element = attr_type if is_any else attr_type.parts[0]
        items = ", ".join(_format_literal(item, element) for item in value)
        return f"ffi::Array<{_format_type(element)}>{{{items}}}"
    if isinstance(value, Mapping):
        pairs = [
            (_format_literal(k, AttrType("str")), _format_literal(v, AttrType("object")))
            for k, v in value.items()
        ]
        return f"{CPP_TYPES['named_attrs']}{{{', '.join(f'{{{k}, {v}}}' for k, v in pairs)}}}"
    if isinstance(value, str | bytes):
        content = value.encode() if isinstance(value, str) else value
        length = f", {len(content)}" if b"\0" in content or isinstance(value, bytes) else ""
        class_name = "String" if isinstance(value, str) else "Bytes"
        return f"ffi::{class_name}({format_string_literal(content)}{length})"
    if isinstance(value, float) and not math.isfinite(value):
        limit = "quiet_NaN" if math.isnan(value) else "infinity"
        return f"{'-' * (value < 0)}std::numeric_limits<double>::{limit}()"
    if isinstance(value, int | float):
        is_int64_min = type(value) is int and value == INT64_MIN
        return "std::numeric_limits<int64_t>::min()" if is_int64_min else repr(value).lower()
    raise ValueError(f"C++ has no literal for a value of type {attr_type}")
