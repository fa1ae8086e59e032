"""Reads msopgen's JSON."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from opreg.define.builder import build_spec
from opreg.define.discovery import Reader
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, RawDefinition, find_line
from opreg.define.source_formats import Origin
from opreg.define.yaml_parser import parse_yaml
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND, get_format_name
from opreg.support.errors import Location, Problem
from opreg.support.messages import format_unknown_name, truncate_repr
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, decode_source
from opreg_codegen.ge.columns import Column, PortColumns, PortKey, add_ports
from opreg_codegen.ge.msopgen.spellings import ATTR_TYPES, DTYPE_COLLECTIONS, PORT_SECTIONS
from opreg_codegen.ge.sources import MSOPGEN
from opreg_codegen.ge.spellings import DTYPE_BY_TOKEN

# The first key of each holds the name.
_OP_KEYS = ("op", *PORT_SECTIONS, "attr", "language", "comment")
_PORT_KEYS = ("name", "param_type", "type", "format")
_ATTR_KEYS = ("name", "param_type", "type", "default_value")
_MARKER_KEYS = (b'"op', b"put_desc", b'"param_type')


class _Entry(NamedTuple):
    """The JSON object of an op, a port or an attr."""

    line: int
    name: str
    fields: dict[str, object]


def _has_definitions(content: bytes) -> bool:
    if b'put_desc"' not in content and b'"param_type"' not in content:
        return False
    # Two of the three keys suffice, so that a file with one misspelled key is reported.
    key_count = sum(re.search(key + rb'"\s*:', content) is not None for key in _MARKER_KEYS)
    return key_count >= 2 and b'"case_name"' not in content  # That marks msopst's test cases.


def _read_file(path: str, content: bytes, loader: DefinitionLoader) -> None:
    try:
        document = json.loads(text := decode_source(content))
    except CppError as error:
        loader.problems.append(Problem(Location(path), str(error)))
    except json.JSONDecodeError as error:
        location = Location(path, error.lineno)
        loader.problems.append(Problem(location, f"not valid JSON: {error.msg}"))
    except (ValueError, RecursionError):
        message = "not valid JSON: it is nested too deeply, or has a number that is too long"
        loader.problems.append(Problem(Location(path), message))
    else:
        # JSON is also YAML, and the YAML parser records lines.
        located = next(iter(parse_yaml(text.replace("\t", " ").encode(), path, [])), None)
        is_array = isinstance(document, list)
        for index, op in enumerate(document if is_array else [document]):
            _OpReader(path, located, (index,) if is_array else (), loader).read_op(op)


READER = Reader((".json",), _read_file, _has_definitions, is_vendor_format=True)


class _OpReader:
    def __init__(
        self, path: str, located: object, op_path: tuple[int, ...], loader: DefinitionLoader
    ) -> None:
        """`op_path` leads to the op in `located`, the document with its line numbers."""
        self._path, self._located, self._op_path, self._loader = path, located, op_path, loader
        self._op_name: str | None = None

    def read_op(self, value: object) -> None:
        data, line = LocatedDict(), self._get_line("op")
        try:
            op = self._read_entry(value, _OP_KEYS)
            self._op_name = op.name
            origin = Origin.of(self._path, line, MSOPGEN, data)
            definition = RawDefinition(self._loader.dialect or "ge", op.name, data, origin)
            ports = {}
            for key, section in PORT_SECTIONS.items():
                for port in self._iter_entries(op, key, _PORT_KEYS):
                    line = port.line
                    ports[PortKey(section, port.name)] = _read_port(port)
            add_ports(definition, ports, {}, self._loader.problems)
            for attr in self._iter_entries(op, "attr", _ATTR_KEYS):
                line = attr.line
                definition.add("attrs", attr.name, _read_attr(attr), line)
        except ValueError as error:
            self._add_diagnostic(error.line if isinstance(error, CppError) else line, str(error))
        else:
            if spec := build_spec(definition, self._loader.problems):
                self._loader.specs.append(spec)

    def _get_line(self, *keys: str | int) -> int:
        return find_line(self._located, (*self._op_path, *keys), 1)

    def _add_diagnostic(self, line: int, message: str, is_warning: bool = False) -> None:
        diagnostic = Problem(Location(self._path, line), message, self._op_name, is_warning)
        self._loader.problems.append(diagnostic)

    def _read_entry(self, value: object, keys: Sequence[str], *path: str | int) -> _Entry:
        if not isinstance(value, dict) or not isinstance(name := value.get(keys[0]), str):
            raise CppError(self._get_line(*path), f"expected an object with text under {keys[0]!r}")
        for key in value:
            if key not in keys:
                message = f"left out: {format_unknown_name('key', key, keys)}"
                self._add_diagnostic(self._get_line(*path, key), message, is_warning=True)
        return _Entry(self._get_line(*path, keys[0]), name.strip(), value)

    def _iter_entries(self, op: _Entry, key: str, keys: Sequence[str]) -> Iterator[_Entry]:
        values = op.fields.get(key) or []
        if not isinstance(values, list):
            raise CppError(
                self._get_line(key), f"{key!r} must be a list, got {truncate_repr(values)}"
            )
        names = set()
        for index, value in enumerate(values):
            entry = self._read_entry(value, keys, key, index)
            if entry.name in names:
                raise CppError(entry.line, f"{entry.name!r} is declared twice in {key!r}")
            names.add(entry.name)
            yield entry


def _get_strings(entry: _Entry, key: str, default: str | None = None) -> list[str]:
    """Return a field that is a string or a non-empty list of strings, as a list."""
    value = entry.fields.get(key) or default or []
    strings = [value] if isinstance(value, str) else value
    if not (strings and isinstance(strings, list) and all(isinstance(s, str) for s in strings)):
        raise ValueError(
            f"{entry.name}: {key!r} must be text or a list of it, got {truncate_repr(value)}"
        )
    return [text.strip() for text in strings]


def _get_choice(entry: _Entry, key: str, choices: Collection[str], default: str | None) -> str:
    choice = " ".join(_get_strings(entry, key, default)).lower()
    if choice not in choices:
        raise ValueError(f"{entry.name} has an {format_unknown_name(key, choice, choices)}")
    return choice


def _parse_dtype(text: object) -> str:
    name = str(text)
    return DTYPE_BY_TOKEN.get(name.upper()) or get_dtype_name(
        "float32" if name.lower() == "float" else name
    )


def _read_port(port: _Entry) -> PortColumns:
    kind = _get_choice(port, "param_type", ("required", "optional", "dynamic"), "required")
    types, formats = _get_strings(port, "type"), _get_strings(port, "format", ND)
    length = max(len(types), len(formats))
    if {len(types), len(formats)} - {1, length}:  # A single entry is broadcast.
        raise ValueError(f"{port.name} has {len(types)} types but {len(formats)} formats")
    pairs = zip(types * (length // len(types)), formats * (length // len(formats)), strict=True)
    cells = [
        (_parse_dtype(dtype), get_format_name(format_text))
        for type_text, format_text in pairs
        for dtype in DTYPE_COLLECTIONS.get(type_text.lower()) or type_text.split() or [type_text]
    ]
    dtype_entries, format_entries = zip(*cells, strict=True)
    return PortColumns(port.line, kind, Column(dtype_entries), Column(format_entries))


def _read_attr(attr: _Entry) -> dict[str, object]:
    attr_type = ATTR_TYPES[_get_choice(attr, "type", ATTR_TYPES, None)]
    is_required = (
        _get_choice(attr, "param_type", ("required", "optional"), "required") != "optional"
    )
    default = attr.fields.get("default_value")
    if isinstance(default, str) and attr_type != "str":
        default = _parse_default(default.strip(), attr_type) if default.strip() else None
    if "dtype" in attr_type and default is not None:
        default = (
            [*map(_parse_dtype, default)] if isinstance(default, list) else _parse_dtype(default)
        )
    data: dict[str, object] = {"type": attr_type, "required": is_required}
    if default is not None and not (is_required and default == ""):
        data["default"] = default
    return data


def _parse_default(text: str, attr_type: str) -> object:
    """Parse a default that is given as text, in JSON or C++ syntax."""
    from opreg_codegen.cpp.constants import evaluate_default  # Every load imports this module.

    if "dtype" in attr_type:
        return text if attr_type == "dtype" else re.findall(r"\w+", text)
    with suppress(ValueError, RecursionError):
        if attr_type == "float":
            return float(text)
        if not text.startswith("{"):
            return json.loads(text.lower() if "bool" in attr_type else text)
    try:
        return evaluate_default(DEFAULT_LEXER.tokenize_code(text), attr_type)
    except ValueError:
        raise ValueError(f"the default {truncate_repr(text)} is not a valid {attr_type}") from None
