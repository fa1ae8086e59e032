"""Reads the schema strings of `TORCH_LIBRARY` blocks in C++ and CUDA sources."""

import re

from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader
from opreg_codegen.cpp.lexer import CPP_SUFFIXES

_SUFFIXES = (*CPP_SUFFIXES, ".cxx", ".cu", ".cuh", ".hip", ".mm", ".asc")
_LIBRARY_PATTERN = re.compile(rb"TORCH_LIBRARY(?!_IMPL)\w*\s*\(")


def _has_library(content: bytes) -> bool:
    return _LIBRARY_PATTERN.search(content) is not None


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    # Every load imports this module, and most never need the preprocessor.
    from opreg_codegen.torch.reader.ops import read_libraries

    read_libraries(path, content, loader)


READER = Reader(_SUFFIXES, _read_file, _has_library, is_vendor_format=True)
