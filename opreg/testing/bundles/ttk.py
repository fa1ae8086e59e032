"""Writes cases as a kernel table of ops-test-kit (TTK), with their inputs and goldens."""

import csv
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from opreg.device.tensors import get_tensor_type
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.layouts import PERMUTED_FORMATS, RANKS_BY_FORMAT
from opreg.model.names import to_cann_name
from opreg.numerics.cast import cast
from opreg.numerics.formatted import get_storage, to_format
from opreg.numerics.packing import pack
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_argument, map_argument
from opreg.support.errors import CallError
from opreg.testing.cases.records import Case, HostTensor

TABLE_FILE = "cases.csv"
DATA_DIRECTORY = "data"
_MAX_NAME_LENGTH = 100  # TTK hashes a case name of more than 120 characters.

type _Argument = HostTensor | tuple[HostTensor, ...] | None


def write_ttk_cases(operator: Operator[Any], cases: Iterable[Case], directory: Path) -> int:
    """Write the table and one data directory for each case. Return the number of cases."""
    op_name, rows = to_cann_name(operator.spec.name), []
    for case in cases:
        name = f"{op_name[:_MAX_NAME_LENGTH]}_{case.number:04}"
        inputs = [None if _is_empty_list(argument) else argument for argument in case.call.inputs]
        goldens = _get_goldens(operator, case)
        _write_tensors(directory / DATA_DIRECTORY / name, "input", inputs)
        _write_tensors(directory / DATA_DIRECTORY / name, "golden", goldens)
        rows.append(
            {"testcase_name": name, "op_name": op_name}
            | _describe_tensors("input", inputs)
            | _describe_tensors("output", goldens)
            | {"attributes": repr(_get_attributes(operator, case)), "remark": case.scenario.name}
        )
    with open(directory / TABLE_FILE, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return len(rows)


def _is_empty_list(argument: _Argument) -> bool:
    """A table has no spelling for an empty dynamic port: `()` is the shape of a scalar."""
    return isinstance(argument, tuple) and not argument


def _get_goldens(operator: Operator[Any], case: Case) -> list[_Argument]:
    """Return the rounded goldens of each output port."""
    goldens: list[_Argument] = []
    for port in operator.spec.outputs:
        tensors = tuple(
            to_format(cast(output.golden, output.dtype), output.format)
            for output in case.expected
            if output.name.partition("[")[0] == port.name
        )
        goldens.append(None if not tensors else tensors if port.kind == "dynamic" else tensors[0])
    return goldens


def _write_tensors(
    directory: Path, role: Literal["input", "golden"], arguments: Sequence[_Argument]
) -> None:
    """Write one file for each tensor, and an empty marker file for each absent port."""
    directory.mkdir(parents=True, exist_ok=True)
    slots = [tensor for argument in arguments for tensor in flatten_argument(argument) or (None,)]
    for index, tensor in enumerate(slots):
        if tensor is None:
            (directory / f"{role}_{index}_none.bin").touch()
            continue
        stem = f"{role}_{index}_{get_tensor_type(tensor).dtype}"
        if role == "golden":
            stem += f"__shape_{'x'.join(map(str, get_storage(tensor).shape)) or 'scalar'}"
        (directory / f"{stem}.bin").write_bytes(pack(tensor).tobytes())


def _describe_tensors(
    side: Literal["input", "output"], arguments: Sequence[_Argument]
) -> dict[str, str]:
    columns: dict[str, Callable[[HostTensor], object]] = {
        "shapes": lambda tensor: get_storage(tensor).shape,
        "dtypes": lambda tensor: get_tensor_type(tensor).dtype,
        "formats": lambda tensor: get_tensor_type(tensor).format,
        "ori_shapes": lambda tensor: _get_origin(tensor)[0],
        "ori_formats": lambda tensor: _get_origin(tensor)[1],
    }
    return {
        f"{side}_{name}": repr(tuple(map_argument(describe, argument) for argument in arguments))
        for name, describe in columns.items()
    }


def _get_origin(tensor: HostTensor) -> tuple[tuple[int, ...], str]:
    """Return the shape and format of `tensor` before any blocking."""
    format = get_tensor_type(tensor).format
    if format == ND or format in PERMUTED_FORMATS:
        return get_storage(tensor).shape, format
    image_formats = {4: "NCHW", 5: "NCDHW"} if format in RANKS_BY_FORMAT else {}
    return tuple(tensor.shape), image_formats.get(len(tensor.shape), ND)


def _get_attributes(operator: Operator[Any], case: Case) -> dict[str, object]:
    """Return the attrs, and the values of each input that the shape rule reads."""
    attributes: dict[str, object] = {}
    keywords = operator.signature.keywords
    for keyword in list(keywords)[: len(operator.spec.attrs)]:
        attr, value = keywords[keyword], case.call.attrs[keyword]
        if not attr.kinds <= {"int", "float", "bool", "str", "dtype", "None"}:
            raise CallError(
                f"{operator.spec.name}: a TTK table cannot hold attr {attr.name!r}, "
                f"which is {attr.type}"
            )
        if value is not None:
            attributes[attr.name] = _convert_attr(value, is_dtype="dtype" in attr.kinds)
    for port, argument in zip(operator.spec.inputs, case.call.inputs, strict=True):
        if port.values and argument is not None:
            attributes[port.name] = map_argument(lambda tensor: tensor.tolist(), argument)
    return attributes


def _convert_attr(value: object, is_dtype: bool) -> object:
    if isinstance(value, tuple):
        return [_convert_attr(item, is_dtype) for item in value]
    return DTYPES[value].code if is_dtype and isinstance(value, str) else value
