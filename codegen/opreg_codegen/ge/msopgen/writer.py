"""Writes each dialect as msopgen's JSON."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from opreg.define.output import MARK, Output, by_file
from opreg.model.attrs import Attr
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.limits import MAX_LIST_LENGTH
from opreg.model.spec import OpSpec
from opreg.support.messages import join_words, truncate_repr
from opreg_codegen.combinations import build_dtype_table, get_ports_by_name
from opreg_codegen.cpp.formatting import format_number, format_string_literal
from opreg_codegen.ge.msopgen.spellings import ATTR_TYPES, DTYPE_COLLECTIONS, PORT_SECTIONS
from opreg_codegen.ge.spellings import TOKEN_BY_DTYPE

_SPELLING_BY_ATTR_TYPE = {attr_type: name for name, attr_type in ATTR_TYPES.items()}
_SPELLING_BY_DTYPE = {"float32": "float", "float64": "double"}
_SUPPORTED_DTYPES = {*DTYPE_COLLECTIONS["basictype"], "bfloat16", "bool", "string", "resource"}
_SUPPORTED_DTYPES.add("uint1")
# What msopgen accepts as a default.
_REFUSED_CHARACTERS = re.compile(r"""[;'"()\n\r\t`]""")
_MAX_DEFAULT_LENGTH = 1024
# JSON has no raw newline inside a string, so this matches only an array of words.
_WORD_ARRAY = re.compile(r'\[\n\s*("\w+"(?:,\n\s*"\w+")*)\n\s*\]')


class _Cell(NamedTuple):
    dtype: str
    format: str


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add `DIALECT.json` to `output` for each dialect, with a warning for what it cannot hold."""
    for file_name, dialect_specs in by_file(specs, ".json").items():
        document = []
        for spec in dialect_specs:
            warnings: list[str] = []
            try:
                document.append(_make_op(spec, warnings))
            except ValueError as error:
                warnings = [f"it is left out: {error}"]
            output.warn(spec, *warnings)
        if document:
            document[0] = {"comment": MARK, **document[0]}  # msopgen ignores unknown keys.
            text = json.dumps(document, indent=2, ensure_ascii=False)
            text = _WORD_ARRAY.sub(lambda match: f"[{' '.join(match[1].split())}]", text)
            output.files[file_name] = f"{text}\n"


def _make_op(spec: OpSpec, warnings: list[str]) -> dict[str, object]:
    from opreg_codegen.ge.writer.interface import (
        convert_to_ge_spec,  # Reading need not load the writers.
    )

    if spec.regions:
        raise ValueError("msopgen has no regions")
    spec = convert_to_ge_spec(spec, warnings.append)
    rows = _expand_rows(spec)
    op: dict[str, object] = {"op": spec.name, "language": "cpp"}
    for key, section in PORT_SECTIONS.items():
        op[key] = [
            _make_port(port.name, port.kind, [row[port.name] for row in rows])
            for port in getattr(spec, section)
        ]
    op["attr"] = [_make_attr(attr, warnings) for attr in spec.attrs]
    features = {
        "shape rules": any(port.shape for port in spec.inputs + spec.outputs) or spec.infer,
        "inputs whose values are read": any(port.values for port in spec.inputs),
        "requirements": spec.require,
        "attr limits": any(attr.has_limits for attr in spec.attrs),
        "targets": spec.targets,
        "effects": spec.effect,
    }
    if unsupported := [feature for feature, is_used in features.items() if is_used]:
        warnings.append(f"msopgen's JSON has no {join_words(unsupported)}")
    if dtypes := {cell.dtype for row in rows for cell in row.values()} - _SUPPORTED_DTYPES:
        warnings.append(f"msopgen does not know {join_words(d for d in DTYPES if d in dtypes)}")
    return op


def _expand_rows(spec: OpSpec) -> list[dict[str, _Cell]]:
    """Return every combination explicitly, as the format has no independent lists."""
    ports = get_ports_by_name(spec)
    has_only_target_rows = not spec.rows and any(target.rows for target in spec.targets)
    rows: list[dict[str, _Cell]] = []
    for target in spec.targets if has_only_target_rows else [None]:
        for row in build_dtype_table(spec, target, ports).iter_expanded_rows():
            rows.append({cell.port: _Cell(cell.dtype, cell.format or ND) for cell in row})
            if len(rows) > MAX_LIST_LENGTH:
                raise ValueError(f"it has more than {MAX_LIST_LENGTH:,} combinations")
    return rows


def _make_port(name: str, kind: str, cells: list[_Cell]) -> dict[str, object]:
    return {
        "name": name,
        "param_type": kind,
        "format": [cell.format for cell in cells],
        "type": [_SPELLING_BY_DTYPE.get(cell.dtype, cell.dtype) for cell in cells],
    }


def _make_attr(attr: Attr, warnings: list[str]) -> dict[str, str]:
    if attr.type not in _SPELLING_BY_ATTR_TYPE:
        raise ValueError(f"attr {attr.name} is {attr.type}, and msopgen has no such type")
    kind = "required" if attr.required else "optional"
    entry = {"name": attr.name, "param_type": kind, "type": _SPELLING_BY_ATTR_TYPE[attr.type]}
    if attr.default is None:
        return entry
    is_string = attr.type == "str"  # msopgen adds the quotes.
    text = str(attr.default) if is_string else _format_default(attr.default, attr.type)
    subject = f"the default of attr {attr.name}, {truncate_repr(text)}"
    if _REFUSED_CHARACTERS.search(text) or len(text) > _MAX_DEFAULT_LENGTH:
        warnings.append(
            f"msopgen refuses {subject}: it must have at most {_MAX_DEFAULT_LENGTH:,} characters, "
            "and no quote, parenthesis, semicolon, tab or newline"
        )
    elif is_string and (text != text.strip() or "\\" in text):
        warnings.append(
            f"msopgen changes {subject}: it strips whitespace, and does not escape backslashes"
        )
    return entry | {"default_value": text}


def _format_default(value: object, attr_type: str) -> str:
    """Return `value` as C++, because msopgen pastes a default into its output unchanged."""
    if isinstance(value, tuple):
        return "{" + ", ".join(_format_default(item, attr_type) for item in value) + "}"
    if isinstance(value, str):
        return TOKEN_BY_DTYPE[value] if "dtype" in attr_type else format_string_literal(value)
    if isinstance(value, int | float):
        return format_number(value)
    raise ValueError(
        f"msopgen cannot express the default {truncate_repr(value)} of a {attr_type} attr"
    )
