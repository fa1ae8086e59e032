"""opreg's own workload format, version 1: one JSON object for each line."""

import json
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from opreg.define.json_values import to_json_value
from opreg.model.dtypes import get_dtype_name
from opreg.model.formats import ND, get_format_name
from opreg.model.limits import INT64_MAX, MAX_RANK, MAX_WORKLOADS
from opreg.model.workload import (
    NON_FINITE_NAMES,
    Element,
    Workload,
    WorkloadArgument,
    WorkloadTensor,
)
from opreg.support.errors import CallError, DefinitionError, DefinitionWarning, Location, Problem
from opreg.support.messages import format_unknown_name, truncate_repr

VERSION = 1
_MAX_PROBLEMS = 20


def _parse_element(value: object) -> Element:
    if isinstance(value, bool | int | float):
        return value
    if value in NON_FINITE_NAMES:
        return float(str(value))
    raise ValueError(f"expected a number, got {truncate_repr(value)}")


type _Element = Annotated[Element, PlainValidator(_parse_element)]
type _Sizes = Annotated[list[Annotated[int, Field(ge=0, le=INT64_MAX)]], Field(max_length=MAX_RANK)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _TensorEntry(_Entry):
    dtype: Annotated[str, AfterValidator(get_dtype_name)]
    shape: _Sizes
    format: Annotated[str, AfterValidator(get_format_name)] = ND
    strides: list[Annotated[int, Field(ge=-INT64_MAX, le=INT64_MAX)]] | None = None
    value_range: Annotated[list[_Element], Field(min_length=2, max_length=2)] | None = None
    required_values: list[_Element] = []
    values: list[_Element] | None = None

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise ValueError(f"strides {self.strides} do not have the rank of shape {self.shape}")
        if self.values is not None and len(self.values) != math.prod(self.shape):
            raise ValueError(f"{len(self.values)} values do not fill shape {self.shape}")
        if self.value_range and self.value_range[0] > self.value_range[1]:
            raise ValueError(f"value_range {self.value_range} must be [minimum, maximum]")
        return self


class _CallEntry(_Entry):
    version: int = VERSION
    op: Annotated[str, Field(min_length=1)]
    inputs: object
    attrs: dict[str, object] = {}
    outputs: list[object] | None = None
    count: Annotated[int, Field(ge=1)] = 1
    name: str = ""
    targets: list[str] = []


def parse_workloads(path: str, content: bytes) -> list[Workload]:
    """Parse the file `path`. Raise a DefinitionError that names each invalid line."""
    workloads: list[Workload] = []
    problems: list[Problem] = []
    lines = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix("\ufeff").strip()):  # Joined files have inner BOMs.
            continue
        location = Location(path, number)
        if len(workloads) == MAX_WORKLOADS:
            message = f"a file may have at most {MAX_WORKLOADS} workloads"
            raise DefinitionError(Problem(location, message))
        try:
            workloads.append(_parse_line(line)._replace(location=location))
        except ValueError as error:
            if workloads and number == len(lines) and _is_truncated(line):
                message = "the last line is truncated, and is ignored"
                warning = Problem(location, message, warning=True)
                warnings.warn(str(warning), DefinitionWarning, stacklevel=3)
                break
            problems.append(Problem(location, str(error)))
            if len(problems) == _MAX_PROBLEMS:
                problems.append(Problem(location, "too many errors; later lines are not read"))
                break
    if problems:
        raise DefinitionError(*problems)
    return workloads


def _is_truncated(line: str) -> bool:
    """Return whether `line` is a proper prefix of a JSON object."""
    try:
        from_json(line)
    except ValueError as error:
        return line.startswith("{") and str(error).startswith("EOF")
    return False


def _make_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"key {key!r} occurs twice")
        members[key] = value
    return members


def _parse_line(line: str) -> Workload:
    try:
        document = json.loads(line, object_pairs_hook=_make_object)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object on each line: {error.msg} (column {error.colno})"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if isinstance(document, dict) and (version := document.get("version", VERSION)) != VERSION:
        raise ValueError(f"format version {truncate_repr(version)} is unknown; expected {VERSION}")
    entry = _validate_entry(_CallEntry, document, "")
    inputs: dict[str, WorkloadArgument] | tuple[WorkloadArgument, ...]
    if isinstance(entry.inputs, dict):
        inputs = {key: _parse_argument(item, f"inputs.{key}") for key, item in entry.inputs.items()}
    elif isinstance(entry.inputs, list):
        inputs = _parse_arguments(entry.inputs, "inputs")
    else:
        raise ValueError(f"inputs: expected an object or a list, got {truncate_repr(entry.inputs)}")
    outputs = None if entry.outputs is None else _parse_arguments(entry.outputs, "outputs")
    return Workload(
        entry.op,
        inputs,
        entry.attrs,
        outputs,
        entry.count,
        entry.name,
        targets=tuple(entry.targets),
    )


def _parse_arguments(items: Iterable[object], key: str) -> tuple[WorkloadArgument, ...]:
    return tuple(_parse_argument(item, f"{key}.{index}") for index, item in enumerate(items))


def _parse_argument(value: object, key: str) -> WorkloadArgument:
    if isinstance(value, list):
        return tuple(_parse_tensor(item, f"{key}.{index}") for index, item in enumerate(value))
    return None if value is None else _parse_tensor(value, key)


def _parse_tensor(value: object, key: str) -> WorkloadTensor:
    fields: dict[str, Any] = {
        name: tuple(item) if isinstance(item, list) else item
        for name, item in _validate_entry(_TensorEntry, value, key)
    }
    return WorkloadTensor(**fields)


def _validate_entry[Entry: _Entry](model: type[Entry], value: object, key: str) -> Entry:
    """Validate the JSON value at `key`, or raise a ValueError for its first error."""
    if not isinstance(value, dict):
        message = f"expected a JSON object, got {truncate_repr(value)}"
    elif unknown := [name for name in value if name not in model.model_fields]:
        message = format_unknown_name("key", unknown[0], model.model_fields)
    else:
        try:
            return model.model_validate(value)
        except ValidationError as error:
            details = error.errors()[0]
        key = ".".join(filter(None, [key, *map(str, details["loc"])]))
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "missing":
            message = "this key is required"
        elif details["type"] != "value_error":
            message = f"{message[0].lower()}{message[1:]}, got {truncate_repr(details['input'])}"
    raise ValueError(f"{key}: {message}" if key else message)


def format_workload(workload: Workload) -> str:
    """Return the line of `workload`, in ASCII and with its newline.

    Raises:
        CallError: The line could not be read back.
    """
    inputs = workload.inputs
    document = {
        "version": VERSION,
        "op": workload.op,
        "inputs": {name: _serialize_argument(item) for name, item in inputs.items()}
        if isinstance(inputs, Mapping)
        else _serialize_argument(tuple(inputs)),
    }
    optional = {
        "attrs": to_json_value(workload.attrs) or None,
        "outputs": _serialize_argument(workload.outputs),
        "count": None if workload.call_count == 1 else workload.call_count,
        "name": workload.name or None,
        "targets": list(workload.targets) or None,
    }
    document |= {key: value for key, value in optional.items() if value is not None}
    try:
        if workload.error:
            raise ValueError(workload.error)
        _parse_line(line := json.dumps(document))
    except (TypeError, ValueError) as error:
        raise CallError(f"cannot write a workload of {workload.op}: {error}") from None
    return line + "\n"


def _serialize_argument(argument: WorkloadArgument | tuple[WorkloadArgument, ...]) -> object:
    if not isinstance(argument, WorkloadTensor):
        return None if argument is None else list(map(_serialize_argument, argument))
    defaults = WorkloadTensor._field_defaults
    return {
        key: to_json_value(value)
        for key, value in argument._asdict().items()
        if key not in defaults or value != defaults[key]
    }
