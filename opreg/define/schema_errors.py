"""Translation of pydantic's validation errors into messages about the definition."""

from collections.abc import Iterator
from typing import get_args, get_type_hints, is_typeddict

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from opreg.define.located_data import KeyPath
from opreg.define.schema import DialectFileData, FileData
from opreg.define.yaml_parser import QUOTE_HINT
from opreg.support.messages import format_unknown_name, truncate_repr

_EXPECTED_BY_ERROR_TYPE = {
    "string_type": "text",
    "bool_type": "true or false",
    "int_type": "a number",
    "float_type": "a number",
    "dict_type": "a mapping",
    "list_type": "a list",
}
_UNION_MEMBERS = ("int", "float", "str")


def describe_errors(error: ValidationError, schema: type) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and a message for each entry that failed validation against `schema`."""
    reported_paths = set()
    for details in error.errors(include_url=False):
        path = details["loc"]
        is_type_error = details["type"] in _EXPECTED_BY_ERROR_TYPE
        if is_type_error and len(path) > 1 and path[-1] in _UNION_MEMBERS:
            path = path[:-1]  # pydantic reports each member of a union separately.
        if path not in reported_paths:
            reported_paths.add(path)
            yield path, _format_error(details, path, schema)


def _format_error(details: ErrorDetails, path: KeyPath, schema: type) -> str:
    error_type, value = details["type"], details["input"]
    dotted_path = ".".join(key for key in path if isinstance(key, str))
    if error_type == "extra_forbidden":
        message = format_unknown_name("key", path[-1], _get_allowed_keys(schema, path[:-1]))
        if value is None and "did you mean" not in message:
            message += "; quote text that has a comma inside {...}"
        return message
    if error_type == "missing":
        return f"the key {dotted_path!r} is missing"
    if error_type == "string_type" and ({"type", "shape"} & {*path[2:3]} or "require" in path):
        return f"{dotted_path} must be text, got {truncate_repr(value)}; {QUOTE_HINT}"
    if expected := _EXPECTED_BY_ERROR_TYPE.get(error_type):
        return f"{dotted_path or 'a definition'} must be {expected}, got {truncate_repr(value)}"
    if error_type == "literal_error":
        return f"{dotted_path} must be {details['ctx']['expected']}, got {truncate_repr(value)}"
    return f"{dotted_path}: {details['msg']}"


def _get_allowed_keys(schema: type, path: KeyPath) -> list[str]:
    """Return the keys of the TypedDict that `path` leads to from `schema`."""
    current = DialectFileData if schema is FileData else schema
    for key in path:
        is_record = is_typeddict(current)
        current = get_type_hints(current)[str(key)] if is_record else get_args(current)[-1]
    return list(get_type_hints(current))
