"""Compares opreg's reading of the TORCH_LIBRARY schemas in a checkout with torch's own parser.

    python tools/compare_torch_schemas.py CHECKOUT...

The schemas are found with a regular expression, independently of opreg's C++ front end. The exit
status is 1 if an op that was read disagrees with torch, or if fewer than 95% of them are read.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from opreg.extension import DefinitionLoader
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.spec import OpSpec

_SUFFIXES = (".cpp", ".cc", ".cu", ".cuh", ".h", ".hpp")
_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEF_CALL = re.compile(rf"\.def\(\s*(?:TORCH_SELECTIVE_SCHEMA\(\s*)?((?:{_STRING}\s*)+)")
_PORT_KINDS = {"Tensor": "required", "Optional[Tensor]": "optional"}
_ATTR_TYPES = {"SymInt": "int", "SymBool": "bool", "number": "int | float", "Device": "str"}
_ATTR_TYPES |= {"ScalarType": "dtype", "Layout": "str", "MemoryFormat": "str"}
_RETURN_DTYPES = {"int": "int64", "float": "float64", "bool": "bool", "str": "string"}
_MIN_SHARE = 0.95


def iter_schemas(path: Path) -> Iterator[str]:
    """Yield the first argument of each `.def(` in a file with a TORCH_LIBRARY block."""
    text = path.read_text(errors="replace")
    if "TORCH_LIBRARY" in text:
        text = _COMMENT.sub(lambda match: match[1] or "", text).partition("PYBIND11_MODULE")[0]
        for match in _DEF_CALL.finditer(text):
            pieces = re.findall(_STRING, match[1])
            yield "".join(piece[1:-1] for piece in pieces).encode().decode("unicode_escape")


def format_attr_type(torch_type: Any) -> str:
    if isinstance(torch_type, torch.OptionalType):
        return f"{format_attr_type(torch_type.getElementType())} | None"
    if isinstance(torch_type, torch.ListType):
        return f"list[{format_attr_type(torch_type.getElementType())}]"
    return _ATTR_TYPES.get(str(torch_type), str(torch_type))


def describe_torch_schema(schema: Any) -> list[object]:
    """Return the inputs, attrs, refs and other outputs that torch's parser found."""
    inputs, attrs, refs, outputs = [], [], set(), []
    for argument in schema.arguments:
        if "Tensor" in str(argument.type):
            inputs.append((argument.name, _PORT_KINDS.get(str(argument.type), "dynamic")))
            if argument.alias_info and argument.alias_info.is_write:
                refs.add(argument.name)
            continue
        default, type_text = argument.default_value, format_attr_type(argument.real_type)
        if "dtype" in type_text and default is not None:
            default = str(torch.ops.aten.empty([0], dtype=default).dtype).removeprefix("torch.")
            if default not in ALL_DTYPES:  # opreg keeps the number of a dtype that it lacks.
                default, type_text = argument.default_value, "dtype | int"
        default = tuple(default) if isinstance(default, list) else default
        attrs.append((argument.name, type_text, not argument.has_default_value(), default))
    written_sets = [a.alias_info.before_set for a in schema.arguments if a.name in refs]
    for result in schema.returns:
        if "Tensor" not in str(result.type):
            element_type = format_attr_type(result.real_type).removeprefix("list[").rstrip("]")
            outputs.append(_RETURN_DTYPES.get(element_type, element_type))
        elif not (result.is_write and result.alias_info.before_set in written_sets):
            outputs.append(_PORT_KINDS.get(str(result.type), "dynamic"))
    return [inputs, attrs, refs, outputs]


def describe_spec(spec: OpSpec) -> list[object]:
    """Return the same as `describe_torch_schema`, for what opreg read."""
    outputs = [port for index, port in enumerate(spec.outputs) if index not in spec.refs]
    return [
        [(port.name, port.kind) for port in spec.inputs],
        [(attr.name, attr.type, attr.required, attr.default) for attr in spec.attrs],
        {spec.outputs[index].name for index in spec.refs},
        [port.dtype[0] if len(port.dtype) == 1 else port.kind for port in outputs],
    ]


def compare_checkout(checkout: Path) -> bool:
    """Print each schema that is unread or read differently, and return whether enough agree."""
    counts = {"agree": 0, "disagree": 0, "not read": 0, "without a schema": 0}
    for path in sorted(path for path in checkout.rglob("*") if path.suffix in _SUFFIXES):
        if not path.is_file() or not (schemas := list(iter_schemas(path))):
            continue
        loader = DefinitionLoader()
        loader.read(str(path))
        for text in schemas:
            name = text.partition("(")[0].strip().rpartition("::")[2]
            actual = [describe_spec(spec) for spec in loader.specs if spec.name == name]
            if "(" not in text:
                result = "without a schema"
            elif not actual:
                result = "not read"
            else:
                expected = describe_torch_schema(torch._C.parse_schema(text))  # noqa: SLF001
                result = "agree" if expected in actual else "disagree"
            counts[result] += 1
            if result != "agree":
                print(f"{path}: {name}: {result}")
    print(f"{checkout}: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    return not counts["disagree"] and counts["agree"] >= _MIN_SHARE * max(sum(counts.values()), 1)


if __name__ == "__main__":
    results = [compare_checkout(Path(argument)) for argument in sys.argv[1:]]
    sys.exit(__doc__ if not results else 0 if all(results) else 1)
