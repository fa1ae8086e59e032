"""The workloads that an op's definition names in its `workloads` key, and their variations."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg.model.spec import OpSpec
from opreg.model.workload import Workload, WorkloadTensor
from opreg.runtime.operator import Operator
from opreg.support.errors import DefinitionWarning
from opreg.support.messages import format_count
from opreg.testing.cases.descriptions import describe_workload
from opreg.testing.cases.input_hooks import apply_input_hook
from opreg.testing.cases.records import Call
from opreg.testing.cases.space import SearchSpace
from opreg.testing.cases.values import generate_inputs
from opreg.workloads.binding import BoundWorkload, bind_workloads, list_tensors
from opreg.workloads.own_files import bind_on_any_target, read_own_workloads

MAX_ELEMENTS_BY_LEVEL = {"quick": 2**14, "standard": 2**20, "exhaustive": math.inf}
"""The size of the largest input of a row that each level runs."""
_VARIED_SIZES = (2, 7, 33, 257)
_VARIED_ROW_COUNT = 2


class OwnWorkloads(NamedTuple):
    """The rows of an op's tables."""

    valid: list[BoundWorkload]
    invalid: list[BoundWorkload]
    """The rows that violate the contract on every target."""
    other_target_count: int = 0
    """The number of rows that are valid only on another target."""


class WorkloadPlan(NamedTuple):
    """The use of an op's own rows in one conformance test."""

    cases: list[BoundWorkload]
    invalid: list[BoundWorkload]
    omissions: list[str]
    """Describes each group of valid rows that does not run."""


def bind_own_workloads(
    operator: Operator[Any], target: str | None, rows: Sequence[Workload] | None = None
) -> OwnWorkloads:
    """Check `rows`, by default all of the op's own, against its contract on `target`."""
    rows = read_own_workloads(operator.spec) if rows is None else rows
    bound_rows = bind_workloads(operator, rows, target)
    invalid = [
        bound
        for bound in bound_rows
        if bound.error and not bind_on_any_target(operator, bound.workload)
    ]
    valid = [bound for bound in bound_rows if not bound.error]
    return OwnWorkloads(valid, invalid, len(rows) - len(valid) - len(invalid))


def count_elements(bound: BoundWorkload) -> int:
    """Return the number of elements in the largest tensor of a valid workload."""
    arguments = [*bound.inputs, *(bound.workload.outputs or ())]
    sizes = [math.prod(tensor.shape) for item in arguments for tensor in list_tensors(item)]
    return max(sizes, default=0)


def plan_own_workloads(operator: Operator[Any], target: str | None, level: str) -> WorkloadPlan:
    """Return what a conformance test at `level` does with the op's own rows."""
    if not operator.spec.workloads:
        return WorkloadPlan([], [], [])
    rows = bind_own_workloads(operator, target)
    selected = _select_rows(rows.valid, level)
    omissions = []
    if count := len(rows.valid) - len(selected):
        omissions.append(f"{format_count(count, 'table row')} too large for the {level} level")
    if count := rows.other_target_count:
        omissions.append(f"{format_count(count, 'table row')} for another target")
    variations = _list_variations(operator, selected, target)
    return WorkloadPlan([*selected, *variations], rows.invalid, omissions)


def _select_rows(rows: Sequence[BoundWorkload], level: str) -> list[BoundWorkload]:
    """Return the rows within the size limit of `level`, or else the smallest row."""
    selected = [row for row in rows if count_elements(row) <= MAX_ELEMENTS_BY_LEVEL[level]]
    return selected or sorted(rows, key=count_elements)[:1]


def needs_workloads(spec: OpSpec) -> bool:
    """Return whether the contract says too little about valid inputs to generate calls from it."""
    if not spec.workloads or any(port.shape for port in spec.inputs):
        return False
    has_rules = spec.infer is None and all(port.shape for port in spec.outputs)
    has_free_attrs = any(attr.kinds - {"float", "bool"} for attr in spec.attrs)
    return not has_rules or has_free_attrs or len(spec.inputs) > 1


def _list_variations(
    operator: Operator[Any], rows: Sequence[BoundWorkload], target: str | None
) -> list[BoundWorkload]:
    """Return valid variations of the smallest rows: other dtypes and, given a rule, other sizes."""
    spec = operator.spec
    smallest = sorted(filter(count_elements, rows), key=count_elements)
    variations = list(_vary_dtypes(operator, smallest, target))
    if any(port.shape for port in spec.outputs) and not any(port.values for port in spec.inputs):
        varied_rows = [row for row in smallest if _get_leading_size(row) > 1]
        variations += [
            variation for row in varied_rows[:_VARIED_ROW_COUNT] for variation in _vary_sizes(row)
        ]
    with warnings.catch_warnings(action="ignore", category=DefinitionWarning):
        return [bound for bound in bind_workloads(operator, variations, target) if not bound.error]


def _make_variation(
    row: BoundWorkload, label: str, changes: Sequence[Callable[[WorkloadTensor], WorkloadTensor]]
) -> Workload:
    inputs = tuple(
        change(item) if isinstance(item, WorkloadTensor) else item and tuple(map(change, item))
        for item, change in zip(row.inputs, changes, strict=True)
    )
    name = f"{row.workload.name} {label}".strip()
    return row.workload._replace(
        inputs=inputs, attrs=row.attrs, outputs=None, name=name, is_table_row=False
    )


def _get_leading_size(row: BoundWorkload) -> int:
    tensors = [tensor for argument in row.inputs for tensor in list_tensors(argument)]
    has_values = any(tensor.values is not None for tensor in tensors)
    is_float = all("float" in tensor.dtype for tensor in tensors)  # Integers may be indices.
    return (
        tensors[0].shape[0] if tensors and tensors[0].shape and is_float and not has_values else 0
    )


def _vary_sizes(row: BoundWorkload) -> Iterator[Workload]:
    """Replace the first input's leading size wherever it occurs, so equal dims stay equal."""
    old_size = _get_leading_size(row)

    def resize_tensor(size: int, tensor: WorkloadTensor) -> WorkloadTensor:
        shape = tuple(size if dim == old_size else dim for dim in tensor.shape)
        return tensor._replace(shape=shape, strides=None)

    for size in _VARIED_SIZES:
        changes = [partial(resize_tensor, size)] * len(row.inputs)
        variation = _make_variation(row, f"with size {size} for {old_size}", changes)
        resized = row._replace(inputs=tuple(variation.inputs), workload=variation)  # type: ignore[arg-type]
        if size != old_size and count_elements(resized) <= MAX_ELEMENTS_BY_LEVEL["standard"]:
            yield variation


def _vary_dtypes(
    operator: Operator[Any], rows: Sequence[BoundWorkload], target: str | None
) -> Iterator[Workload]:
    """Give the smallest row each combination of input dtypes that no row has."""
    names = [port.name for port in operator.spec.inputs]

    def select_present(row: BoundWorkload, dtypes: dict[str, str]) -> tuple[str, ...]:
        return tuple(dtypes.get(n, "") for n, item in zip(names, row.inputs, strict=True) if item)

    covered = {tuple(list_tensors(x)[0].dtype for x in row.inputs if x) for row in rows}
    for cells in operator.get_checker(target).selector.rows if rows else ():
        dtypes = {cell.port: cell.dtype for cell in cells}
        if all(name in dtypes for name in names) and not any(
            select_present(row, dtypes) in covered for row in rows
        ):
            covered.add(key := select_present(rows[0], dtypes))
            changes = [partial(_change_dtype, dtypes[name]) for name in names]
            variation = _make_variation(rows[0], f"in {', '.join(dict.fromkeys(key))}", changes)
            names_of_dtypes = operator.signature.dtype_keywords
            outputs = operator.spec.outputs
            keywords = {name: dtypes.get(outputs[i].name) for i, name in names_of_dtypes.items()}
            yield variation._replace(attrs={**variation.attrs, **keywords})


def _change_dtype(dtype: str, tensor: WorkloadTensor) -> WorkloadTensor:
    if dtype == tensor.dtype:
        return tensor
    is_same_kind = ("float" in dtype) == ("float" in tensor.dtype)
    value_range = None if "float" in dtype or not is_same_kind else tensor.value_range
    return tensor._replace(dtype=dtype, value_range=value_range, required_values=())


def list_input_dtypes(row: BoundWorkload) -> list[str]:
    return [tensor.dtype for argument in row.inputs for tensor in list_tensors(argument)]


def generate_call(
    operator: Operator[Any], row: BoundWorkload, target: str | None, random: np.random.Generator
) -> Call:
    """Return the call of a valid row, with inputs in its ranges that the input hook has seen."""
    space = SearchSpace(operator.get_checker(target))
    workload = row.workload._replace(inputs=row.inputs, attrs=row.attrs)
    description = describe_workload(space, workload)
    inputs = generate_inputs(operator.spec, description.types, None, "bounded", random, row.inputs)
    return Call(apply_input_hook(operator, description, inputs, target, random), description.attrs)
