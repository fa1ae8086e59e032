"""The search space of an op's cases: the variables of a call, and the types that they give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg.infer.checker import Checker
from opreg.infer.rules.nodes import Variable as RuleVariable
from opreg.infer.rules.parser import parse_shape_pattern
from opreg.infer.selection import Argument
from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.dtypes import ALL_DTYPES, DTYPES, NAMED_SETS
from opreg.model.formats import ND
from opreg.model.layouts import CONVERTIBLE_FORMATS
from opreg.model.spec import OpSpec, Port, Row
from opreg.model.tensor_type import TensorType
from opreg.support.messages import truncate_repr
from opreg.testing.cases.rule_facts import find_required_length, iter_expressions

_DEFAULT_MAX_TENSORS, _DEFAULT_MAX_LENGTH = 5, 8
_LENGTH_LIMIT = 16
_MAX_LITERAL_ELEMENTS = 4096
_MIN_LENGTHS = {-1: 1, 0: 2, -2: 3, 1: 4}
"""For each searched axis of a variadic dim: the least length at which it is not an earlier one."""


class Variable(NamedTuple):
    """One degree of freedom of a call.

    Its repr is part of the search's random seeds, so renaming a field changes the generated cases.
    """

    role: str
    """dtype, format, present, count, attr or values; or dim or dims, for one size or several."""
    name: str
    position: tuple[int, ...] = ()
    """For an unnamed size: the index of the tensor, and that of the pattern element."""

    def describe_value(self, value: object) -> str:
        """Return a phrase such as "axis=1", or "" for the default format."""
        name = self.name.strip()
        match self.role:
            case "present":
                return f"{'' if value else 'no '}input {name!r}"
            case "count":
                return f"len({name})={value}"
            case "format":
                return "" if value == ND else f"{name}.format={value}"
        return f"{name}={value}" if self.role == "dtype" else f"{name}={truncate_repr(value)}"


type Assignment = dict[Variable, Any]
"""A value for each variable."""


class Dimension(NamedTuple):
    """One size that cases take to large values: a dim, or one axis of a variadic dim."""

    label: str
    variable: Variable
    axis: int | None
    ports: tuple[str, ...]
    """The inputs that have it."""

    @property
    def min_length(self) -> int:
        return 0 if self.axis is None else _MIN_LENGTHS[self.axis]

    @property
    def is_primary(self) -> bool:
        """Whether it is not an inner axis of a variadic dim."""
        return self.axis in (None, -1, 0)

    def get_size(self, assignment: Assignment) -> int | None:
        sizes = assignment.get(self.variable)
        if self.axis is None or sizes is None:
            return sizes
        return sizes[self.axis] if len(sizes) >= self.min_length else None

    def set_size(self, assignment: Assignment, size: int) -> Assignment:
        """Return a copy of the assignment with this size. A variadic dim gains axes as needed."""
        if self.axis is None:
            return assignment | {self.variable: size}
        sizes = list(assignment[self.variable])
        sizes[:0] = [2] * (self.min_length - len(sizes))
        sizes[self.axis] = size
        return assignment | {self.variable: tuple(sizes)}


_DTYPE_SAMPLES = ("float32", "float16", "int32")
_SAMPLES: dict[str, list[object]] = {
    "int": [0, 1, 2, 3, -1, -2],
    "float": [0.5, 2.5, 0.001, 0.0, -1.5],
    "bool": [False, True],
    "str": ["a"],
    "bytes": [b"a"],
    "dtype": [*_DTYPE_SAMPLES],
    "tensor": [np.array([1, 2], np.float32)],
    "named_attrs": [{}],
    "None": [None],
}


def list_samples(attr_type: AttrType, choices: tuple[object, ...]) -> list[object]:
    """Return typical values of an attr type."""
    if attr_type.name == "union":
        return [value for part in attr_type.parts for value in list_samples(part, choices)]
    if attr_type.name != "list":
        return (
            list(choices)
            if choices and attr_type.name != "None"
            else _SAMPLES.get(attr_type.name, [])
        )
    items = list_samples(attr_type.parts[0], choices) * 4
    return [[], items[:1], items[4:5], items[1::-1], items[1:3], items[1:4], items[2::-1]]


class SearchSpace:
    """The variables of the calls of one op on one target."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.spec = spec = checker.spec
        self.options: dict[Variable, list[Any]] = {}
        """The candidate values of each variable that is not a size."""
        self.row_variables: list[Variable] = []
        """The variables that make up a dtype and format row."""
        program = checker.rule.program
        tensor_count, length = (find_required_length(program, flag) for flag in (True, False))
        self.max_tensors = min(max(_DEFAULT_MAX_TENSORS, tensor_count + 1), _LENGTH_LIMIT)
        self.max_length = min(max(_DEFAULT_MAX_LENGTH, length + 1), _LENGTH_LIMIT)
        """The greatest rank, and the greatest length of a list attr."""
        self.is_truncated = max(tensor_count, length) >= _LENGTH_LIMIT
        """Whether a rule demands a list that is longer than any in the space."""
        self.data_spec = _release_unread_values(checker)
        """The spec in which only the inputs whose elements the search chooses have `values`."""
        self._literal_ports = {port.name for port in self.data_spec.inputs if port.values}
        self._size_variables: dict[tuple[str, int], list[Variable]] = {}
        for port in spec.inputs:
            self._add_port(port)
        self._presence_variables = [v for v in self.options if v.role in ("present", "count")]
        self._all_size_variables: dict[tuple[int, ...], list[Variable]] = {}
        outputs = {name: index for index, name in checker.signature.dtype_keywords.items()}
        for name, attr in checker.signature.keywords.items():
            variable = Variable("attr", name)
            dtype_sets = [var.dtypes for var in spec.types if var.attr == attr.name]
            dtype_sets += (
                [checker.selector.get_allowed_dtypes(spec.outputs[outputs[name]])]
                if name in outputs
                else []
            )
            self.options[variable] = self._list_attr_candidates(
                attr, dtype_sets[0] if dtype_sets else None
            )
            self.row_variables += [variable] * bool(dtype_sets)

    def _add_port(self, port: Port) -> None:
        dtypes = [
            d for d in self.checker.selector.get_allowed_dtypes(port) if d in NAMED_SETS["storable"]
        ]
        formats = [
            f for f in self.checker.selector.get_allowed_formats(port) if f in CONVERTIBLE_FORMATS
        ]
        for variable, options in (
            (self.get_dtype_variable(port), dtypes),
            (Variable("format", port.name), formats),
        ):
            self.options[variable] = [
                o for o in self.options.get(variable, options) if o in options
            ]
            if port.kind != "optional" and variable not in self.row_variables:
                self.row_variables.append(variable)
        if port.kind == "optional":
            self.options[Variable("present", port.name)] = [False, True]
        elif port.kind == "dynamic":
            self.options[Variable("count", port.name)] = [2, 1, 3, _DEFAULT_MAX_TENSORS]

    def _list_attr_candidates(self, attr: Attr, dtypes: tuple[str, ...] | None) -> list[object]:
        if dtypes is not None:
            storable = [d for d in dtypes if d in NAMED_SETS["storable"]]
            storable = list(_DTYPE_SAMPLES) if dtypes == ALL_DTYPES else storable
            return filter_valid_values(
                attr, [DTYPES[d].code if attr.type == "int" else d for d in storable]
            )
        candidates = [attr.default] * (not attr.required) + list(attr.examples)
        if not attr.examples:
            candidates += list_samples(parse_attr_type(attr.type), attr.choices)
            candidates += [
                limit for limit in (attr.min, attr.max) if limit is not None and abs(limit) < 1e4
            ]
        return filter_valid_values(attr, candidates)

    @staticmethod
    def get_dtype_variable(port: Port) -> Variable:
        return Variable("dtype", port.dtype if isinstance(port.dtype, str) else f"{port.name} ")

    def get_pattern_variables(self, port: Port, tensor: int = 0) -> list[Variable]:
        """Return the variable of each element of the port's shape pattern."""
        if (port.name, tensor) not in self._size_variables:
            named_dims = self.checker.rule.program.dim_origins
            self._size_variables[port.name, tensor] = [
                Variable("dims" if starred else "dim", name or "")
                if name in named_dims
                else Variable("dims" if starred else "dim", port.name, (tensor, element_index))
                for element_index, (starred, name, _) in enumerate(
                    parse_shape_pattern(port.shape or "[*_]")
                )
            ]
        return self._size_variables[port.name, tensor]

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The sizes that the patterns do not compute from others."""
        labels: dict[Variable, str] = {}
        ports: dict[Variable, tuple[str, ...]] = {}
        for port in self.spec.inputs:
            elements = parse_shape_pattern(port.shape or "[*_]")
            for index, variable in enumerate(self.get_pattern_variables(port)):
                if not variable.position:
                    labels[variable] = variable.name
                elif elements[index].name == "_" and not self.has_literal_values(port):
                    labels[variable] = f"{port.name}.{index}" if elements[1:] else port.name
                ports[variable] = (*ports.get(variable, ()), port.name)
        return [
            Dimension(
                label if axis is None else f"{label}[{axis}]", variable, axis, ports[variable]
            )
            for variable, label in labels.items()
            for axis in (_MIN_LENGTHS if variable.role == "dims" else [None])
        ]

    @cached_property
    def mode_variables(self) -> list[Variable]:
        """The optional inputs, and the attrs that have a few discrete values."""
        keywords = self.checker.signature.keywords
        return [
            variable
            for variable in self.options
            if variable.role == "present"
            or (
                variable.role == "attr"
                and variable not in self.row_variables
                and (keywords[variable.name].choices or keywords[variable.name].type == "bool")
            )
        ]

    @cached_property
    def attrs_in_rules(self) -> set[str]:
        """The keywords that some rule reads."""
        nodes = iter_expressions(self.checker.rule.program)
        return {n.name for n in nodes if isinstance(n, RuleVariable) and n.role == "attr"}

    def has_literal_values(self, port: Port) -> bool:
        """Return whether the search chooses the elements of an input."""
        return port.name in self._literal_ports

    def get_size(self, assignment: Assignment, dimension: Dimension) -> int | None:
        """Return the size of a dim, or None if no input of the call has it."""
        is_used = dimension.variable in self.get_size_variables(assignment)
        return dimension.get_size(assignment) if is_used else None

    def get_tensor_indices(self, assignment: Mapping[Variable, Any], port: Port) -> range:
        """Return the indices of the tensors that `port` has under the assignment."""
        if port.kind == "required":
            return range(1)
        is_present = assignment.get(Variable("present", port.name), True)
        return range(assignment.get(Variable("count", port.name), 1) if is_present else 0)

    def count_tensors(self, assignment: Assignment) -> tuple[int, ...]:
        """Return the number of tensors of each optional or dynamic input."""
        return tuple([assignment[variable] for variable in self._presence_variables])

    def get_size_variables(
        self, assignment: Assignment, ports: Iterable[Port] | None = None
    ) -> list[Variable]:
        """Return the size variables of the tensors of `ports`; by default, of all inputs."""
        if ports is not None:
            return [
                v
                for p in ports
                for i in self.get_tensor_indices(assignment, p)
                for v in self.get_pattern_variables(p, i)
            ]
        if (key := self.count_tensors(assignment)) not in self._all_size_variables:
            self._all_size_variables[key] = self.get_size_variables(assignment, self.spec.inputs)
        return self._all_size_variables[key]

    def get_input_types(self, assignment: Assignment) -> list[Argument]:
        """Return the type of each input."""
        types: list[Argument] = []
        for port in self.spec.inputs:
            tensor_types = tuple(
                self._make_tensor_type(assignment, port, i)
                for i in self.get_tensor_indices(assignment, port)
            )
            types.append(
                tensor_types
                if port.kind == "dynamic"
                else tensor_types[0]
                if tensor_types
                else None
            )
        return types

    def _make_tensor_type(self, assignment: Assignment, port: Port, tensor: int) -> TensorType:
        shape: tuple[int, ...] = ()
        for variable in self.get_pattern_variables(port, tensor):
            shape += assignment[variable] if variable.role == "dims" else (assignment[variable],)
        values = None
        if self.has_literal_values(port):
            values = tuple(
                islice(
                    cycle(assignment[Variable("values", port.name)]),
                    min(prod(shape), _MAX_LITERAL_ELEMENTS),
                )
            )
        format = assignment.get(Variable("format", port.name), ND)
        return TensorType.create_unchecked(
            assignment[self.get_dtype_variable(port)], shape, format, values
        )

    def convert_row(self, row: Row) -> Assignment:
        """Return the values that select a declared row."""
        spec, signature = self.spec, self.checker.signature
        cells = {name: (dtype, format) for name, dtype, format in row}
        fixed_values: Assignment = {}
        for port in (port for port in spec.inputs if port.name in cells):
            fixed_values[self.get_dtype_variable(port)], format = cells[port.name]
            if format or not port.formats:
                fixed_values[Variable("format", port.name)] = format or ND
        for index, port in enumerate(spec.outputs):
            if port.name not in cells:
                continue
            dtype = cells[port.name][0]
            if index in signature.dtype_keywords:
                fixed_values[Variable("attr", signature.dtype_keywords[index])] = dtype
            source = (
                spec.get_type_variable(port.dtype).attr if isinstance(port.dtype, str) else None
            )
            for name, attr in signature.keywords.items():
                if attr.name == source:
                    fixed_values[Variable("attr", name)] = (
                        DTYPES[dtype].code if attr.type == "int" else dtype
                    )
        return fixed_values

    def get_keywords(self, assignment: Assignment) -> dict[str, Any]:
        return {
            name: assignment[Variable("attr", name)] for name in self.checker.signature.keywords
        }


def _release_unread_values(checker: Checker) -> OpSpec:
    """Clear `values` on the inputs with `valid` that no rule reads, such as a vendor's offsets."""
    spec, nodes = checker.spec, iter_expressions(checker.rule.program)
    read = {n.position for n in nodes if isinstance(n, RuleVariable) and n.role == "values"}
    inputs = tuple(
        port._replace(values=False) if port.valid and not spec.infer and index not in read else port
        for index, port in enumerate(spec.inputs)
    )
    return spec if inputs == spec.inputs else replace(spec, inputs=inputs)


def filter_valid_values(attr: Attr, candidates: Iterable[object]) -> list[Any]:
    """Return the distinct candidates that `attr` accepts, normalized."""
    values_by_repr = {}
    for candidate in candidates:
        with suppress(ValueError):
            value = attr.validate_value(candidate)
            values_by_repr[repr(value)] = value
    return list(values_by_repr.values())
