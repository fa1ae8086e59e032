"""Writes each dialect as a module of typed functions and op classes."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.machinery import PathFinder

from opreg.define.output import MARK, Output
from opreg.model.dialect import DialectSpec
from opreg.model.names import get_declaration_class_name
from opreg.model.spec import OpSpec
from opreg.runtime.generate.modules import OpNames, assign_module_names, emit_call, emit_op
from opreg.support.errors import OpregError
from opreg_codegen.python_declarations import emit_declarations

_IMPORTS_BY_PREFIX = {
    "builtins.": "import builtins",
    "math.": "import math",
    "typing.": "import typing",
    "abc.": "from collections import abc",
}
# An editable install puts these outside the site directories.
_OPREG_PACKAGES = ("opreg", "opreg_codegen", "opreg_ops")


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add one module per dialect to `output`."""
    for file_name, dialect, ops in output.group_by_dialect(specs, ".py"):
        _check_module_name(file_name.removesuffix(".py"), dialect, output.directory)
        output.files[file_name] = emit_dialect_module(ops, output, dialect)


def _check_module_name(name: str, dialect: DialectSpec, output_directory: str) -> None:
    """Reject a top-level module that would shadow a standard or installed one."""
    if os.path.isfile(os.path.join(output_directory, "__init__.py")):
        return
    if name in sys.stdlib_module_names:
        owner = "the standard library"
    elif name in _OPREG_PACKAGES or _is_installed(name):
        owner = "an installed package"
    else:
        return
    raise OpregError(
        f"{dialect.location}: {name}.py, the module of dialect {dialect.name!r}, would shadow the "
        f"module {name!r} of {owner}; generate it into a package (-o DIR, where DIR has an "
        "__init__.py), or rename the dialect"
    )


def _is_installed(name: str) -> bool:
    """Return True if a site directory has a module `name` that opreg did not generate."""
    site_directories = [
        path for path in sys.path if path.endswith(("site-packages", "dist-packages"))
    ]
    spec = PathFinder.find_spec(name, site_directories)
    if spec is None or spec.origin is None:
        return False
    with open(spec.origin, "rb") as file:
        return MARK.encode() not in file.read(1000)


def assign_op_names(ops: Sequence[OpSpec]) -> list[OpNames]:
    """Return the module-level names that the generated code gives each of `ops`."""
    dialects = {id(spec.declarations): spec.declarations for spec in ops}.values()
    declarations = [item for dialect in dialects if dialect for item in dialect.declarations]
    return assign_module_names(ops, map(get_declaration_class_name, declarations))


def get_exported_names(spec: OpSpec, names: OpNames) -> tuple[str, ...]:
    """Return the public names of one op: its function, its class and any outputs class."""
    return names.function, names.node, *([names.outputs] if len(spec.outputs) > 1 else [])


def emit_dialect_module(
    ops: Sequence[OpSpec], output: Output, dialect: DialectSpec | None = None
) -> str:
    """Return the source of a self-contained module for `ops`, which share one dialect."""
    dialect = dialect or output.get_dialect(ops[0].dialect, ops)
    get_relative_path = cache(output.get_relative_path)
    exported = list(map(get_declaration_class_name, dialect.declarations))
    sections = [emit_declarations(dialect, get_relative_path(dialect.location.file))]
    operators = []
    for spec, names in zip(ops, assign_op_names(ops), strict=True):
        defining_file = get_relative_path(spec.location.file)
        sections.append(emit_op(output.replace_functions_with_paths(spec), names, defining_file))
        exported += get_exported_names(spec, names)
        operators.append(names.operator)
    sections.append(emit_call("opreg.register_dialect", ["DIALECT", *operators], "", ""))
    return emit_module(f"The ops of the dialect {dialect.name}.", exported, sections)


def emit_module(
    doc: str, exported: Iterable[str], sections: Sequence[str], imports: Sequence[str] = ()
) -> str:
    """Join top-level `sections` under the header, imports and `__all__` of a generated module."""
    body = "\n\n\n".join(sections)
    lines = [
        f"# {MARK}",
        "# fmt: off",
        "# ruff: noqa",
        f'"""{doc}"""\n',
        *(statement for prefix, statement in _IMPORTS_BY_PREFIX.items() if prefix in body),
        "\nimport opreg",
        *imports,
        "\n__all__ = [",
        *(f"    {name!r}," for name in sorted(exported)),
        "]\n\n",
        body,
    ]
    return "\n".join(lines) + "\n"
