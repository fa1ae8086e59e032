"""Lookup of the source line of an item in a definition."""

from functools import lru_cache
from typing import Any

from opreg.define.located_data import find_line
from opreg.define.yaml_parser import parse_yaml
from opreg.model.dialect import DialectSpec
from opreg.model.spec import OpSpec
from opreg.support.errors import Location


def locate_op_item(spec: OpSpec, *path: str) -> Location:
    """Return the location of an item such as ("attrs", "axis"), or else that of its op."""
    file, line = spec.location[:2]
    if (data := getattr(spec.location, "data", None)) is None:
        sections = (document.get("ops") or {} for document in _read_yaml_documents(file))
        data = next((ops[spec.name] for ops in sections if spec.name in ops), None)
    return Location(file, find_line(data, path, line))


def locate_dialect_item(dialect: DialectSpec, *path: str) -> Location:
    """Return the location of an item such as ("enums", "Mode"), or else that of its dialect."""
    file, line = dialect.location[:2]
    if (data := getattr(dialect.location, "data", None)) is None:
        documents = _read_yaml_documents(file)
        data = next((item for item in documents if item.get("dialect") == dialect.name), None)
    return Location(file, find_line(data, path, line))


def read_lines(file: str) -> list[str]:
    """Return the lines of `file`."""
    return _read_bytes(file).decode(errors="replace").replace("\r\n", "\n").split("\n")


@lru_cache(maxsize=4)
def _parse_documents(file: str, content: bytes) -> list[dict[str, Any]]:
    return [
        document
        for document in parse_yaml(content, file, [])
        if isinstance(document, dict) and isinstance(document.get("ops") or {}, dict)
    ]


def _read_yaml_documents(file: str) -> list[dict[str, Any]]:
    is_yaml = file.lower().endswith((".yaml", ".yml"))
    return _parse_documents(file, _read_bytes(file)) if is_yaml else []


def _read_bytes(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read()
    except OSError:  # An installed dialect need not include its definition file.
        return b""
