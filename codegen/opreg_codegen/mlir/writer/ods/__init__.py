"""Writes each dialect as one TableGen file for mlir-tblgen."""

import re
from collections.abc import Sequence
from importlib.resources import files

from opreg.define.output import MARK, Output
from opreg.model.dialect import DialectSpec
from opreg.model.names import make_unique_names, to_class_name
from opreg.model.spec import OpSpec
from opreg_codegen.mlir.keys import KEYS_FIELD
from opreg_codegen.mlir.writer.common import make_warnings
from opreg_codegen.mlir.writer.ods.declarations import iter_declaration_records
from opreg_codegen.mlir.writer.ods.ops import OpWriter
from opreg_codegen.mlir.writer.ods.ports import PortTypes

_KEYS_COMMENT = (
    f"{KEYS_FIELD} holds what ODS cannot state, for opreg to read back. MLIR ignores it."
)
_INCLUDES = ("IR/EnumAttr", "IR/OpBase", "IR/SymbolInterfaces", "Interfaces/SideEffectInterfaces")


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add `DIALECT.td` to `output` for each dialect, with warnings for what ODS cannot express."""
    for file_name, dialect, ops in output.group_by_dialect(specs, ".td"):
        output.files[file_name] = _format_file(dialect, ops, output)


def _format_file(dialect: DialectSpec, ops: Sequence[OpSpec], output: Output) -> str:
    def report_unsupported(name: str, feature: str) -> None:
        output.problems += make_warnings(dialect.location, name, "ODS", [feature])

    declared = list(iter_declaration_records(dialect, report_unsupported))
    names = [f"{to_class_name(spec.name).lstrip('_') or 'X'}Op" for spec in ops]
    names = make_unique_names(names, [declaration.name for declaration in dialect.declarations])
    classes = {spec.qualified_name: name for spec, name in zip(ops, names, strict=True)}
    types, records = PortTypes(dialect.name), []
    for spec in ops:
        writer = OpWriter(spec, classes, types, output)
        records.append(writer.format_record())
        output.problems += make_warnings(spec.location, spec.name, "ODS", writer.unsupported)
    body = "\n\n".join([*declared, *types.definitions, *records])
    used = set(re.findall(r"\bOpreg_\w+(?=<)", body))
    helpers = [
        _add_include_guard(f"OPREG_CLASS_{name.removeprefix('Opreg_').upper()}", text)
        for text in files(__name__).joinpath("classes.td").read_text("utf-8").strip().split("\n\n")
        if (name := re.findall(r"class (\w+)", text)[0]) in used
    ]
    includes = "\n".join(f'include "mlir/{name}.td"' for name in _INCLUDES)
    content = "\n\n".join(["", includes, *helpers, body, ""])[1:-1]
    guarded_content = _add_include_guard(f"OPREG_{dialect.name}_TD", content)
    return f"// {MARK}\n// {_KEYS_COMMENT}\n{guarded_content}\n"


def _add_include_guard(macro: str, text: str) -> str:
    return f"#ifndef {macro}\n#define {macro}\n{text}\n#endif"
