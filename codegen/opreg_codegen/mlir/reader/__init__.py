"""Reads a TableGen file, or the JSON that `llvm-tblgen --dump-json` made of one."""

import re
from codecs import BOM_UTF8

from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader

_DUMP = re.compile(rb'"!tablegen_json_version"\s*:')
# LLVM's own .td files describe processors, and have none of these.
_ODS = re.compile(rb'include\s*"mlir/|:\s*Dialect\b|\blet\s+(arguments|results|mnemonic)\s*=')
_DEFINITION = re.compile(rb"(?:\A|[\r\n;{}])[ \t]*+defm?\s+\w")


def _has_definitions(content: bytes) -> bool:
    if content.removeprefix(BOM_UTF8).lstrip()[:1] == b"{":
        return bool(_DUMP.search(content)) and b'"TypeConstraint"' in content
    return bool(_ODS.search(content) and _DEFINITION.search(content))


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    from opreg_codegen.mlir.reader.files import read_file  # Deferred for start-up time.

    read_file(path, content, loader)


READER = Reader((".td", ".json"), _read_file, _has_definitions, is_vendor_format=True)
