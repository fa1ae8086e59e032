"""Evaluates the contract of an op on concrete or partial assignments."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from opreg.infer import validity
from opreg.infer.checker import ResolvedCall, RuleValues, get_rule_arguments
from opreg.infer.rules.diagnostics import RuleViolationError
from opreg.infer.rules.nodes import Statement
from opreg.infer.rules.operators import RULE_FAILURES, ConstraintError
from opreg.infer.selection import Argument
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import promote_all_dtypes
from opreg.model.formats import ND
from opreg.model.tensor_type import TensorType
from opreg.support.arguments import flatten_argument, flatten_arguments
from opreg.support.errors import CallError
from opreg.testing.cases.conditions import Condition
from opreg.testing.cases.instrumented_rule import InstrumentedRule, compile_partial_rule
from opreg.testing.cases.rule_facts import list_references
from opreg.testing.cases.space import Assignment, SearchSpace, Variable
from opreg.testing.cases.values import can_satisfy_bounds, make_literal_array

_ALL_RULES_PASSED = 10**6


class ConstraintViolation(NamedTuple):
    """Why an assignment is not a usable case."""

    kind: Literal["selection", "rule", "opaque", "condition"]
    """The failed check: dtypes, formats and attrs; a rule; an `infer` function, `valid` or the
    rank of a format; or the condition of a coverage target."""
    progress: int
    """The ordinal of the failed check."""
    conflict_variables: list[Variable]
    """The variables that the failed check depends on."""
    description: str


class Evaluator:
    """Checks assignments. `rule` records the operands of the latest check."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self._program = space.checker.rule.program
        self.rule = InstrumentedRule(self._program, space.spec.qualified_name)
        self._run_partially = compile_partial_rule(self._program, space.spec.qualified_name)
        self._conflicts: dict[tuple[int, ...], list[Variable]] = {}
        self._resolved_calls: dict[str, ResolvedCall | str] = {}
        self._possibilities: dict[str, bool] = {}

    def _resolve_call(self, assignment: Assignment, types: list[Argument]) -> ResolvedCall | str:
        """Check the dtypes, formats and attrs. Return the error message if they are invalid."""
        key = repr([assignment[variable] for variable in self.space.options])
        if key not in self._resolved_calls:
            keywords = list(self.space.get_keywords(assignment).values())
            try:
                self._resolved_calls[key] = ResolvedCall(self.space.checker, types, keywords)
            except CallError as error:
                self._resolved_calls[key] = _strip_op_name(error)
        return self._resolved_calls[key]

    def is_possible(self, fixed_values: Mapping[Variable, Any]) -> bool:
        """Return True unless the rules reject the fixed values when everything else is unknown."""
        if (key := repr(fixed_values)) not in self._possibilities:
            self._possibilities[key] = self._run_on_unknowns(fixed_values)
        return self._possibilities[key]

    def _run_on_unknowns(self, fixed_values: Mapping[Variable, Any]) -> bool:
        space = self.space
        for variable in space.spec.types:
            parts = [fixed_values.get(Variable("dtype", name), "") for name in variable.promotes]
            if parts and all(parts) and promote_all_dtypes(parts) not in variable.dtypes:
                return False
        names = space.checker.signature.keywords
        keywords = [fixed_values.get(Variable("attr", name), UNKNOWN) for name in names]
        dtypes, formats, shapes = list[object](), list[object](), list[object]()
        for port in space.spec.inputs:
            is_present = fixed_values.get(Variable("present", port.name))
            is_open = port.kind == "dynamic" or (port.kind == "optional" and is_present is None)
            dtype = fixed_values.get(space.get_dtype_variable(port), UNKNOWN)
            format = fixed_values.get(Variable("format", port.name), UNKNOWN)
            is_known = not is_open and is_present is not False
            dtypes.append(dtype if is_known else UNKNOWN)
            formats.append(format if is_known else UNKNOWN)
            shapes.append(None if is_present is False else UNKNOWN)
        try:
            self._run_partially(keywords, dtypes, formats, *shapes)
        except ConstraintError:
            return False
        except RULE_FAILURES:
            pass  # The rule needs the value of an attr that is unknown here.
        return True

    def find_violation(
        self, assignment: Assignment, condition: Condition | None = None
    ) -> ConstraintViolation | None:
        """Return the first violation of the assignment, or None if it is a usable case."""
        space = self.space
        self.rule.recorded_operands.clear()
        types = space.get_input_types(assignment)
        resolved_call = self._resolve_call(assignment, types)
        if isinstance(resolved_call, str):
            return ConstraintViolation("selection", 0, list(space.options), resolved_call)
        rule_arguments = get_rule_arguments(space.spec, types)
        try:
            holds = self.rule.run(condition, *resolved_call.rule_context, *rule_arguments)
        except RuleViolationError as error:
            conflicts = self._get_conflict_variables(assignment, error.statement)
            description = error.statement.context.description
            return ConstraintViolation("rule", error.check_number, conflicts, description)
        if condition and not holds:
            conflicts = self._get_conflict_variables(assignment, condition.statement)
            description = condition.statement.context.description
            return ConstraintViolation("condition", _ALL_RULES_PASSED, conflicts, description)
        if not (reason := self._find_generation_error(resolved_call, types, rule_arguments)):
            return None
        variables = [v for v in assignment if v.role in ("attr", "values")]
        variables += space.get_size_variables(assignment)
        return ConstraintViolation("opaque", _ALL_RULES_PASSED, variables, reason)

    def count_elements(self, assignment: Assignment) -> list[int]:
        """Return the element count of each tensor of a valid call, ignoring dims of size 0."""
        types = self.space.get_input_types(assignment)
        resolved_call = self._resolve_call(assignment, types)
        assert isinstance(resolved_call, ResolvedCall)
        return count_tensor_elements([*types, *resolved_call.infer_types(types)])

    def compute_element_bounds(
        self, types: list[Argument], attrs: Mapping[str, object]
    ) -> Sequence[Sequence[validity.ElementBounds] | None]:
        """Return the bounds of `valid` for each tensor of a valid call."""
        if not self._program.element_bounds:
            return [None] * len(types)
        resolved_call = ResolvedCall(self.space.checker, types, list(attrs.values()))
        return resolved_call.compute_element_bounds(get_rule_arguments(self.space.spec, types))

    def _find_generation_error(
        self, resolved_call: ResolvedCall, types: list[Argument], rule_arguments: RuleValues
    ) -> str | None:
        """Return why no inputs can be generated for a call that the rules accept, or None."""
        try:
            count_tensor_elements([*types, *resolved_call.infer_types(types)])
            bounds = resolved_call.compute_element_bounds(rule_arguments)
        except CallError as error:
            return _strip_op_name(error)
        for port, argument, port_bounds in zip(self.space.spec.inputs, types, bounds, strict=True):
            tensors = flatten_argument(argument)
            is_literal = self.space.has_literal_values(port)
            if is_literal and not all(map(_are_values_representable, tensors)):
                return f"the values of input {port.name!r} must fit its dtype"
            for tensor, own in zip(tensors, port_bounds or (), strict=False):
                if (
                    validity.find_element_violation(port, make_literal_array(tensor), own)
                    if is_literal
                    else not can_satisfy_bounds(port, tensor, own)
                ):
                    return f"input {port.name!r} must satisfy its `valid` rules"
        return None

    def _get_conflict_variables(
        self, assignment: Assignment, statement: Statement
    ) -> list[Variable]:
        key = (id(statement), *self.space.count_tensors(assignment))
        if key not in self._conflicts:
            variables = self._iter_conflict_variables(assignment, statement)
            self._conflicts[key] = list(dict.fromkeys(v for v in variables if v in assignment))
        return self._conflicts[key]

    def _iter_conflict_variables(
        self, assignment: Assignment, statement: Statement
    ) -> Iterator[Variable]:
        """Yield the search variables on which the result of `statement` depends."""
        space, python_names = self.space, self.space.checker.signature.inputs
        for reference in list_references(self._program, statement):
            name, _, member = reference.partition(".")
            yield from (Variable(role, name) for role in ("attr", "dim", "dims"))
            for python_name, port in zip(python_names, space.spec.inputs, strict=True):
                if name not in (python_name, port.name):
                    continue
                yield from (Variable(role, port.name) for role in ("present", "count"))
                if member == "dtype":
                    yield space.get_dtype_variable(port)
                elif member == "format":
                    yield Variable("format", port.name)
                else:
                    yield from [Variable("values", port.name)] * space.has_literal_values(port)
                    yield from space.get_size_variables(assignment, [port])


def count_tensor_elements(types: Sequence[Argument]) -> list[int]:
    """Return the stored element count of each static tensor, ignoring dims of size 0.

    Raises:
        CallError: The format of a tensor does not allow its rank.
    """
    shapes: list[Any] = [
        t.shape if t.format == ND else t.storage_shape
        for t in flatten_arguments(types)
        if t.is_static
    ]
    return [prod(filter(None, shape or ())) for shape in shapes]


def _strip_op_name(error: CallError) -> str:
    return str(error).partition(": ")[2] or str(error)


def _are_values_representable(tensor: TensorType) -> bool:
    try:
        make_literal_array(tensor)
    except (CallError, ValueError):
        return False
    return True
