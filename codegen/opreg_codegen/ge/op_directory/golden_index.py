"""Finds the goldens and input hooks that a Python file registers, without running it."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from opreg.support.errors import Location
from opreg_codegen.ge.infershape.discovery import read_source

type Role = Literal["golden", "inputs"]

_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_ROLE_BY_TABLE: dict[str, Role] = {"__golden__": "golden", "__input__": "inputs"}
_ROLE_BY_MEMBER: dict[str, Role] = {"golden": "golden", "customize_inputs": "inputs"}
_MARKER = re.compile(rb"__golden__|__input__|__spec__|TestSpec")
_TABLE = re.compile(rb"^(__golden__|__input__|__spec__)\s*=\s*\{(?:[^{}]|\{[^{}]*\})*\}", re.M)
_MODULE_ATTRIBUTES = frozenset({"__file__", "__builtins__", "__annotations__", "__class__"})


class Registration(NamedTuple):
    """A function that a file registers for an op."""

    role: Role
    op_name: str
    """As the file spells it."""
    attribute: str
    """A name in the module, or "Class.member"."""
    location: Location


def _parse_module(source: bytes) -> ast.Module:
    """Parse `source` or, if it is invalid, only its tables, so that a call reports the error."""
    with warnings.catch_warnings(action="ignore"):
        for text in (source, b"\n".join(match[0] for match in _TABLE.finditer(source))):
            with suppress(*_PARSE_ERRORS):
                return ast.parse(text)
    return ast.Module([], [])


def _iter_bindings(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for statement in body:
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name), *_])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield name, statement


def _read_table(statement: ast.stmt | None, section: str | None = None) -> dict[str, str]:
    """Return the entries of a dict display, or of the dict at its key `section`."""
    node = getattr(statement, "value", None)
    entries = _read_dict(node)
    if section is not None:
        entries = _read_dict(entries.get(section))
    return {
        key: value.id if isinstance(value, ast.Name) else str(value.value)
        for key, value in entries.items()
        if isinstance(value, ast.Name | ast.Constant)
    }


def _read_dict(node: ast.expr | None) -> dict[str, ast.expr]:
    if not isinstance(node, ast.Dict):
        return {}
    pairs = zip(node.keys, node.values, strict=True)
    return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}


def _list_members(class_name: str, bindings: dict[str, ast.stmt]) -> dict[str, ast.stmt]:
    """Return the members of a class, with those of its bases in the same file."""
    members: dict[str, ast.stmt] = {}
    pending, visited = [class_name], set()
    while pending:
        statement = None if pending[-1] in visited else bindings.get(pending[-1])
        visited.add(pending.pop())
        if isinstance(statement, ast.ClassDef):
            members = dict(_iter_bindings(statement.body)) | members
            pending += [base.id for base in statement.bases if isinstance(base, ast.Name)]
        elif isinstance(alias := getattr(statement, "value", None), ast.Name):
            pending.append(alias.id)
    return members


def find_registrations(path: str) -> list[Registration]:
    """Return what `path` registers for kernels, with the newer `__spec__` style first."""
    if not _MARKER.search(source := read_source(path)):
        return []
    bindings = dict(_iter_bindings(_parse_module(source).body))
    classes = _read_table(bindings.get("__spec__"))
    classes |= {
        name.removesuffix("TestSpec"): name
        for name in bindings
        if name.endswith("TestSpec") and name not in classes.values()
    }
    registrations = []
    for op_name, class_name in classes.items():
        members = _list_members(class_name, bindings)
        for member, role in _ROLE_BY_MEMBER.items():
            # The members of an imported class are unknown, but it must have a golden.
            if member in members or (role == "golden" and class_name not in bindings):
                location = Location(path, members[member].lineno if member in members else 0)
                registrations.append(
                    Registration(role, op_name, f"{class_name}.{member}", location)
                )
    for table, role in _ROLE_BY_TABLE.items():
        for op_name, name in _read_table(bindings.get(table), "kernel").items():
            location = Location(path, bindings.get(name, bindings[table]).lineno)
            registrations.append(Registration(role, op_name, name, location))
    return registrations


def find_undefined_names(path: str) -> dict[str, int]:
    """Return each global name that `path` reads and never binds, with the line of its first use."""
    source = read_source(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tables = [symtable.symtable(source.decode("utf-8-sig"), path, "exec")]
    except _PARSE_ERRORS:
        return {}
    if re.search(rb"import\s+\*|\bglobals\(\)|\bexec\(", source):
        return {}
    used, bound = set(), {*dir(builtins), *_MODULE_ATTRIBUTES}
    for table in tables:
        if "annotation" not in str(table.get_type()):
            tables += table.get_children()
            symbols = [symbol for symbol in table.get_symbols() if symbol.is_global()]
            used |= {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
            bound |= {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    lines: dict[str, int] = {}
    for node in ast.walk(_parse_module(source)) if used - bound else ():
        if isinstance(node, ast.Name) and node.id in used and node.id not in bound:
            lines[node.id] = min(node.lineno, lines.get(node.id, node.lineno))
    return lines
