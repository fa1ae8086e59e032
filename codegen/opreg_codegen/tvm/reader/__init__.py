"""Reads each attrs struct of a TVM header as an op that has attrs and no ports."""

import re

from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader
from opreg_codegen.cpp.lexer import CPP_SUFFIXES

_ATTRS_PATTERN = re.compile(
    rb"Attrs(?:Node(?:ReflAdapter)?\s*(?:<[\w:\s]*>\s*)?[{,]|\s*>\s*\(\s*\)\s*\.def_r)"
    rb"|A\0t\0t\0r\0s\0N\0o"  # UTF-16 is recognized so that it is reported.
)


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    # Every load imports this module, and most never need the C++ evaluator.
    from opreg_codegen.tvm.reader.ops import read_attrs_header

    read_attrs_header(path, content, loader)


READER = Reader(CPP_SUFFIXES, _read_file, _ATTRS_PATTERN.search, is_vendor_format=True)
