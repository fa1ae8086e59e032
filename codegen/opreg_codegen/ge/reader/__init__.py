"""Reads GE's C++ definitions: REG_OP blocks and OpDef classes."""

import re
from collections.abc import Iterable, Sequence

from opreg.define.discovery import CombinedOp, Reader, TreeLayout
from opreg.define.loader import DefinitionLoader
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import CPP_SUFFIXES, decode_source
from opreg_codegen.ge.op_directory.layout import find_op_directory, list_omissions

# Separate patterns, because one that starts with a literal is searched many times faster.
_REG_OP_PATTERN = re.compile(rb"REG_OP\s*\(")
_OP_DEF_PATTERNS = (
    re.compile(rb"OP(?:_ADD|DEF|_AICORE_CONFIG)\s*\("),
    re.compile(rb"OpDef\s*(?:\{|\(\w+\)\s*\{)"),
)


def _has_op_def(content: bytes) -> bool:
    return any(pattern.search(content) for pattern in _OP_DEF_PATTERNS)


def _has_definitions(content: bytes) -> bool:
    if b"\0" in content[:4]:  # UTF-16 is recognized so that it is reported.
        content = content.replace(b"\0", b"")
    return _REG_OP_PATTERN.search(content) is not None or _has_op_def(content)


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    # Every load imports this module, and most never need the C++ evaluator.
    from opreg_codegen.ge.reader.op_def import read_op_defs
    from opreg_codegen.ge.reader.prototype import read_prototypes

    try:
        text = decode_source(content)
        if _REG_OP_PATTERN.search(content):
            read_prototypes(path, text, loader)
        if _has_op_def(content):
            read_op_defs(path, text, loader)
    except CppError as error:
        loader.problems.append(Problem(Location(path, error.line), str(error)))


def _combine_specs(specs: Sequence[OpSpec], root: str) -> Iterable[CombinedOp]:
    if not any(find_op_directory(spec.location.file) for spec in specs):
        return ()
    from opreg_codegen.ge.op_directory.completion import combine_specs  # Deferred, as above.

    return combine_specs(specs, root)


READER = Reader(
    CPP_SUFFIXES,
    _read_file,
    _has_definitions,
    is_vendor_format=True,
    layout=TreeLayout(list_omissions, _combine_specs),
)
