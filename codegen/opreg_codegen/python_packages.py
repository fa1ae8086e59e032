"""Writes each built-in dialect as a package of `opreg_ops` that imports its op families lazily.

An op's family is the name of the file that defines it.
"""

import os
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opreg.define.output import MARK, Output
from opreg.model.dialect import DialectSpec
from opreg.model.names import get_declaration_class_name
from opreg.model.spec import OpSpec
from opreg.runtime.generate.modules import OpNames, emit_call, emit_op
from opreg_codegen.python import assign_op_names, emit_module, get_exported_names
from opreg_codegen.python_declarations import emit_declarations


class _NamedOp(NamedTuple):
    spec: OpSpec
    names: OpNames

    @property
    def exported_names(self) -> tuple[str, ...]:
        return get_exported_names(self.spec, self.names)


def write_packages(specs: Sequence[OpSpec], output: Output) -> None:
    """Add DIALECT/__init__.py and DIALECT/_generated/FAMILY.py to `output`."""
    for package, dialect, ops in output.group_by_dialect(specs, ""):
        families: dict[str, list[_NamedOp]] = {}
        for op in map(_NamedOp, ops, assign_op_names(ops)):
            families.setdefault(Path(op.spec.location.file).stem, []).append(op)
        output.files[f"{package}/__init__.py"] = _emit_package(dialect, families)
        output.files[f"{package}/_generated/__init__.py"] = f"# {MARK}\n"
        for family, family_ops in families.items():
            source = _emit_family(dialect, family, family_ops)
            output.files[f"{package}/_generated/{family}.py"] = source


def _emit_family(dialect: DialectSpec, family: str, ops: Sequence[_NamedOp]) -> str:
    defining_file = posixpath.join("..", os.path.basename(ops[0].spec.location.file))
    declared = ["DIALECT", *map(get_declaration_class_name, dialect.declarations)]
    return emit_module(
        f"The ops of the family {family} of the dialect {dialect.name}.",
        [name for op in ops for name in op.exported_names],
        [emit_op(op.spec, op.names, defining_file) for op in ops],
        [emit_call(f"from opreg_ops.{dialect.name} import ", declared, "", "")],
    )


def _emit_package(dialect: DialectSpec, families: Mapping[str, Sequence[_NamedOp]]) -> str:
    exported = list(map(get_declaration_class_name, dialect.declarations))
    index_entries, static_imports = [], []
    for family, ops in families.items():
        names = [name for op in ops for name in op.exported_names]
        exported += names
        index_entries += [
            f"    {op.spec.qualified_name!r}: {(family, *op.exported_names)!r}," for op in ops
        ]
        module = f"opreg_ops.{dialect.name}._generated.{family}"
        static_imports.append(emit_call(f"from {module} import ", names, "", "    "))
    sections = [
        emit_declarations(dialect, os.path.basename(dialect.location.file)),
        "\n".join(["OPERATORS = LazyOperators(__name__, {", *index_entries, "})"]),
        "\n".join(
            [
                "if typing.TYPE_CHECKING:",
                *static_imports,
                "else:",
                "    __getattr__ = OPERATORS.load_attribute",
            ]
        ),
        "def __dir__() -> list[str]:\n    return ['DIALECT', *__all__]",
        "opreg.register_dialect(DIALECT)",
    ]
    return emit_module(
        f"The ops of the dialect {dialect.name}.",
        exported,
        sections,
        ["from opreg_ops._lazy import LazyOperators"],
    )
