"""Encodes the contract of an op as SMT constraints on its search variables."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from opreg.infer.rules import nodes
from opreg.infer.validity import ElementBounds
from opreg.model.attrs import iter_leaves, parse_attr_type
from opreg.model.dims import UNKNOWN
from opreg.model.formats import ND
from opreg.model.spec import Port, Row
from opreg.model.tensor_type import TensorType
from opreg.numerics.storage import get_integer_range
from opreg.support.errors import CallError
from opreg.testing.cases.evaluation import count_tensor_elements
from opreg.testing.cases.rule_facts import iter_expressions
from opreg.testing.cases.smt.interpreter import SymbolicInterpreter
from opreg.testing.cases.smt.symbolic_values import (
    SymbolicList,
    concatenate_lists,
    is_false,
    is_identical,
    make_list,
    select_value,
)
from opreg.testing.cases.smt.terms import (
    Boolean,
    Number,
    conjoin,
    disjoin,
    imply,
    is_at_most,
    is_between,
    is_equal,
    is_less,
    negate,
)
from opreg.testing.cases.smt.validity import require_valid_elements
from opreg.testing.cases.smt.variables import (
    AttrEncoder,
    EncodedVariable,
    FiniteVariable,
    IntegerVariable,
    ListVariable,
    Priority,
    UnionVariable,
)
from opreg.testing.cases.space import SearchSpace, Variable

_SEARCHED_KINDS = {"int", "float", "bool", "str", "None"}


class EncodedTensor(NamedTuple):
    port: Port
    tensor_index: int
    is_present: Boolean
    shape: SymbolicList


class Constraint(NamedTuple):
    description: str
    condition: Boolean


class ContractEncoding:
    """The constraints that every valid call within the limits of the search space satisfies.

    Attributes:
        variables: The SMT variable of each search variable.
        tensors: Each tensor that a call can have.
        constraints: The constraints, each with the rule that it comes from.
        interpreter: Evaluates expressions after all rules have run.
    """

    def __init__(self, space: SearchSpace) -> None:
        self._space, self._program = space, space.checker.rule.program
        self.variables: dict[Variable, EncodedVariable] = {}
        self.tensors: list[EncodedTensor] = []
        self.constraints: list[Constraint] = []
        self.interpreter = SymbolicInterpreter(space.max_length)
        self._operations = self.interpreter.operations
        constants = [
            n.value for n in iter_expressions(self._program) if isinstance(n, nodes.Constant)
        ]
        for variable in space.options:
            self.variables[variable] = self._encode_option(variable, constants)
        for position, name in enumerate(space.checker.signature.keywords):
            self.interpreter.values["attr", position] = self.variables[Variable("attr", name)].value
        for position, port in enumerate(space.spec.inputs):
            self._encode_input(position, port)
            self._add_constraint(f"input {port.name!r} must suit its dtype and format")
        self._encode_selection()
        for statement in self._program.statements:
            self._encode_statement(statement)
            self._add_constraint(statement.context.description)
        for position, bounds in self._program.element_bounds.items():
            port = space.spec.inputs[position]
            for tensor in (t for t in self.tensors if t.port.name == port.name):
                self.interpreter.values["tensor_index", 0] = tensor.tensor_index
                with self._operations.enter_path(tensor.is_present):
                    values = ElementBounds(*map(self.interpreter.evaluate, bounds))
                    elements = self.interpreter.values.get(("values", position))
                    require_valid_elements(self._operations, port, tensor.shape, elements, values)
            self._add_constraint(f"input {port.name!r} must satisfy its `valid` rules")

    def _add_constraint(self, description: str) -> None:
        if (condition := self._operations.take_requirements()) is not True:
            self.constraints.append(Constraint(description, condition))

    def _make_name(self) -> str:
        return f"v{len(self.variables)}"

    def _encode_option(self, variable: Variable, constants: list[object]) -> EncodedVariable:
        space, name, options = self._space, self._make_name(), self._space.options[variable]
        if variable.role == "count":
            return IntegerVariable(name, Priority.LENGTH, 0, space.max_tensors)
        if variable.role in ("dtype", "format") or variable in space.row_variables:
            return FiniteVariable(name, options, Priority.DTYPE)
        attr = space.checker.signature.keywords[variable.name] if variable.role == "attr" else None
        if (
            attr is None
            or variable.name not in space.attrs_in_rules
            or attr.kinds - _SEARCHED_KINDS
        ):
            return FiniteVariable(name, options, Priority.MODE)
        numbers = sorted({float(c) for c in constants if type(c) in (int, float)})  # type: ignore[arg-type]
        candidates = [leaf for option in options for leaf in iter_leaves(option)]
        candidates += [constant for constant in constants if isinstance(constant, str)]
        if "float" in attr.kinds and numbers:
            midpoints = [(low + high) / 2 for low, high in pairwise(numbers)]
            candidates += [*numbers, *midpoints, numbers[0] - 1, numbers[-1] + 1]
        encoder = AttrEncoder(attr, candidates, space.max_length)
        encoded = encoder.encode_type(name, parse_attr_type(attr.type))
        if any(option is None for option in options) and encoded.has_value(None) is False:
            absent = FiniteVariable(f"{name}_none", [None], Priority.MODE)
            return UnionVariable(f"{name}_optional", [encoded, absent])
        return encoded

    def _encode_size(self, variable: Variable) -> SymbolicList:
        """Return the sizes under one element of a pattern."""
        if variable not in self.variables:
            name = self._make_name()
            if variable.role == "dim":
                self.variables[variable] = IntegerVariable(name, Priority.EXACT_SIZE, 0)
            else:
                names = [f"{name}_{index}" for index in range(self._space.max_length)]
                sizes = [IntegerVariable(item, Priority.EXACT_SIZE, 0) for item in names]
                self.variables[variable] = ListVariable(name, sizes)
        value = self.variables[variable].value
        return value if isinstance(value, SymbolicList) else make_list([value])

    def _encode_input(self, position: int, port: Port) -> None:
        space, values = self._space, self.interpreter.values
        is_present: Boolean = True
        count: Number = 1
        if port.kind == "optional":
            is_present = self.variables[Variable("present", port.name)].has_value(True)
        elif port.kind == "dynamic":
            count = self._operations.get_number(self.variables[Variable("count", port.name)].value)
        tensors = [
            self._encode_tensor(port, index, conjoin(is_present, is_less(index, count)))
            for index in range(space.max_tensors if port.kind == "dynamic" else 1)
        ]
        self.tensors += tensors
        dtype = self.variables[space.get_dtype_variable(port)].value
        format = self.variables[Variable("format", port.name)].value
        if port.kind == "dynamic":
            values["shape", position] = SymbolicList(count, tuple([t.shape for t in tensors]))
            values["dtype", position] = SymbolicList(count, (dtype,) * len(tensors))
            values["format", position] = SymbolicList(count, (format,) * len(tensors))
            return
        values["shape", position] = select_value(is_present, tensors[0].shape, None)
        values["dtype", position] = select_value(is_present, dtype, UNKNOWN)
        values["format", position] = select_value(is_present, format, UNKNOWN)
        if space.has_literal_values(port):
            elements = self._encode_elements(tensors[0])
            values["values", position] = select_value(is_present, elements, UNKNOWN)

    def _encode_tensor(self, port: Port, index: int, is_present: Boolean) -> EncodedTensor:
        space, variable = self._space, Variable("format", port.name)
        parts = map(self._encode_size, space.get_pattern_variables(port, index))
        shape = concatenate_lists(*parts)
        max_rank = max(space.max_length, len(space.get_pattern_variables(port)))
        with self._operations.enter_path(is_present):
            self._operations.require(is_at_most(shape.length, max_rank))
            for format in (format for format in space.options[variable] if format != ND):
                ranks = [rank for rank in range(max_rank + 1) if _allows_rank(format, rank)]
                has_rank = disjoin(*[is_equal(shape.length, rank) for rank in ranks])
                self._operations.require(
                    imply(self.variables[variable].has_value(format), has_rank)
                )
        shape = SymbolicList(shape.length, shape.items[:max_rank])
        return EncodedTensor(port, index, is_present, shape)

    def _encode_elements(self, tensor: EncodedTensor) -> object:
        """Return the elements of an input that rules read."""
        operations, name, capacity = self._operations, self._make_name(), self._space.max_length
        elements = [IntegerVariable(f"{name}_{i}", Priority.EXACT_NUMBER) for i in range(capacity)]
        variable = ListVariable(name, elements)
        self.variables[Variable("values", tensor.port.name)] = variable
        count = operations.get_number(operations.apply("prod", tensor.shape))
        is_encoded: Boolean = True
        if any(not v.position for v in self._space.get_pattern_variables(tensor.port)):
            is_encoded = is_at_most(count, capacity)  # Other inputs may need the dim to be large.
        with operations.enter_path(tensor.is_present):
            has_length = is_equal(variable.value.length, count)
            operations.require(imply(is_encoded, has_length))
            operations.require(disjoin(is_encoded, is_equal(variable.value.length, capacity)))
        dtype_variable = self._space.get_dtype_variable(tensor.port)
        for dtype in self._space.options[dtype_variable]:
            if "int" in dtype or dtype == "bool":
                low, high = (0, 1) if dtype == "bool" else get_integer_range(dtype)
                in_range = conjoin(*[is_between(low, item.value, high) for item in elements])
                operations.require(imply(self.variables[dtype_variable].has_value(dtype), in_range))
        return select_value(is_encoded, variable.value, UNKNOWN)

    def _encode_selection(self) -> None:
        """Encode the rows and the dtype rules. The solver learns the rest from rejected calls."""
        space, operations = self._space, self._operations
        if rows := space.checker.selector.rows:
            operations.require(disjoin(*[conjoin(*self._iter_cell_conditions(r)) for r in rows]))
            self._add_constraint("the dtypes and formats must form a row")
        for type_variable in (v for v in space.spec.types if v.rule):
            dtype = self.interpreter.evaluate(
                self._program.type_rules[type_variable.rule or ""].value
            )
            allowed = operations.apply("contains", dtype, make_list(type_variable.dtypes))
            operations.require(negate(is_false(allowed)))
            for tensor in (t for t in self.tensors if t.port.dtype == type_variable.name):
                with operations.enter_path(tensor.is_present):
                    own = self.variables[space.get_dtype_variable(tensor.port)]
                    operations.require_equal(dtype, own.value)
            self._add_constraint(f"{type_variable.name} is {type_variable.rule}")

    def _iter_cell_conditions(self, row: Row) -> Iterator[Boolean]:
        users: dict[Variable, list[Boolean]] = {}
        for tensor in (tensor for tensor in self.tensors if not tensor.tensor_index):
            port = tensor.port
            for variable in (self._space.get_dtype_variable(port), Variable("format", port.name)):
                users.setdefault(variable, []).append(tensor.is_present)
        for variable, value in self._space.convert_row(row).items():
            matches = self.variables[variable].has_value(value)
            if variable in users:
                yield imply(disjoin(*users[variable]), matches)
            else:
                yield disjoin(matches, self.variables[variable].has_value(None))

    def _encode_statement(self, statement: nodes.Statement) -> None:
        if not isinstance(statement, nodes.MatchShape):
            self.interpreter.execute(statement)
            return
        values = self.interpreter.values
        for tensor in (t for t in self.tensors if t.port.name == statement.port.name):
            variables = self._space.get_pattern_variables(tensor.port, tensor.tensor_index)
            for (action, dim), variable in zip(statement.bindings, variables, strict=True):
                if action != "skip":
                    old, new = values.get(("dim", dim.position), UNKNOWN), self.variables[variable]
                    with self._operations.enter_path(tensor.is_present):
                        self._operations.require_equal(old, new.value)
                    is_new = conjoin(tensor.is_present, is_identical(old, UNKNOWN))
                    values["dim", dim.position] = select_value(is_new, new.value, old)


def _allows_rank(format: str, rank: int) -> bool:
    try:
        count_tensor_elements([TensorType.create_unchecked("float16", (1,) * rank, format)])
    except CallError:
        return False
    return True
