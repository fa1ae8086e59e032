"""Formats names, strings and records as TableGen, and values as the C++ inside it."""

import re
from collections.abc import Iterable, Mapping, Sequence

from opreg.graph.builtin_ops import MLIR_DIALECTS
from opreg.model.attrs import Attr, parse_attr_type
from opreg.model.declared import EnumSpec
from opreg.model.names import to_class_name, to_python_name
from opreg_codegen.cpp.formatting import CPP_KEYWORDS, format_number
from opreg_codegen.mlir.cpp import escape_line_splices, escape_string, to_camel_case
from opreg_codegen.mlir.keys import KEYS_FIELD, format_keys

WIDTH = 100
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"})
_UNWRITABLE = re.compile("[\0\r\ud800-\udfff]")


def get_record_prefix(dialect: str) -> str:
    """Return the prefix of record names, which mlir-tblgen strips through the first `_`."""
    return to_class_name(dialect).replace("_", "") or "X"


def get_namespace(dialect: str) -> str:
    """Return the fully qualified C++ namespace of `dialect`."""
    if dialect in MLIR_DIALECTS:
        return f"::mlir::{dialect}"
    return f"::{to_python_name(dialect)}{'_' * (dialect in CPP_KEYWORDS)}"


def format_string(text: str) -> str:
    """Return a TableGen string. A code block is not used, as its terminator cannot be escaped."""
    lines = re.findall(r".*\n|.+", _UNWRITABLE.sub("\ufffd", text.replace("\r\n", "\n"))) or [""]
    return "\n    ".join(f'"{line.translate(_ESCAPES)}"' for line in lines)


def format_doc(doc: str) -> str:
    return format_string(escape_line_splices(doc))


def make_doc_fields(doc: str) -> dict[str, str]:
    """Split `doc` into `summary`, a first paragraph of one line, and `description`."""
    summary, _, rest = doc.partition("\n\n")
    if "\n" in summary or summary != summary.strip() or rest != rest.strip():
        summary, rest = "", doc
    fields = {"summary": summary, "description": rest}
    return {name: format_doc(text) for name, text in fields.items() if text}


def format_list(opener: str, items: Sequence[str], closer: str, indent: str = "  ") -> str:
    """Format a bracketed list on one line if it is short, or else with one item on each line."""
    line = f"{opener}{', '.join(items)}{closer}".replace(" )", ")", not items)
    if len(line) < WIDTH - 20 and "\n" not in line:
        return line
    body = ",\n".join(f"{indent}  {item}" for item in items)
    return f"{opener.rstrip()}\n{body}\n{indent}{closer}"


def format_record(
    name: str, parent: str, fields: Mapping[str, str], keys: Mapping[str, object] | None = None
) -> str:
    """Return a `def` of the class `parent` that sets `fields`, and stores `keys` in `opregKeys`."""
    lines = [f"let {field} = {value};" for field, value in fields.items()]
    if keys is not None:
        text = format_string(format_keys(keys))
        separator = "\n    " if "\n" in text else " "
        lines.append(f"string {KEYS_FIELD} ={separator}{text};")
    body = "".join(f"  {line}\n" for line in lines)
    return f"def {name} : {parent} {{\n{body}}}"


def format_strings(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(format_string, texts))}]"


def get_enum_class(enum: EnumSpec) -> str:
    return f"{get_namespace(enum.dialect)}::{enum.name}"


def format_default(attr: Attr) -> str | None:
    """Return the default as C++, or None if there is none or C++ has no constant for it."""
    attr_type = parse_attr_type(attr.type.removesuffix(" | None"))
    element = attr_type.parts[0] if attr_type.name == "list" else attr_type
    if attr.default is None or element.name == "list":
        return None
    if attr.uses:
        enum = attr.uses[0]
        if not isinstance(enum, EnumSpec) or attr_type.parts:
            return None
        value = int(enum.convert(attr.default))
        names = [to_camel_case(case.name) for case in enum.cases if case.value == value]
        if enum.dialect in MLIR_DIALECTS:  # MLIR's C++ names the cases differently.
            names = []
        cpp_class = get_enum_class(enum)
        enumerator = f"{cpp_class}::{names[0]}" if names else f"static_cast<{cpp_class}>({value})"
        return str(value) if attr.storage else enumerator
    if element.name not in ("int", "float", "bool", "str") and element.kinds != {"int", "None"}:
        return None
    return _format_literal(attr.default)


def _format_literal(value: object) -> str:
    match value:
        case tuple():
            return f"{{{', '.join(map(_format_literal, value))}}}"
        case None:
            return "INT64_MIN"  # MLIR's sentinel for a dynamic entry.
        case str():
            return f'"{escape_string(value)}"'
        case int() | float():
            return format_number(value)
    return repr(value)
