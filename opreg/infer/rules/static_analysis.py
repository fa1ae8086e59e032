"""Finds rules that fail for every call, by evaluating them with all inputs and attrs UNKNOWN.

An error in a branch or loop that some call can avoid is not reported.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add

from opreg.infer.rules.diagnostics import describe_evaluation_error
from opreg.infer.rules.functions import FUNCTIONS
from opreg.infer.rules.nodes import (
    Assignment,
    Call,
    CheckDim,
    Comprehension,
    Constant,
    DefinitionPath,
    Expression,
    Operation,
    OutputShape,
    Program,
    Require,
    Statement,
    Variable,
)
from opreg.infer.rules.operators import (
    OPERATOR_FUNCTIONS,
    RULE_FAILURES,
    check_shape,
    list_tensor_indices,
)
from opreg.infer.rules.parser import parse_shape_pattern
from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN

_DIVISIONS = frozenset(["divide", "floor_divide", "modulo", "ceil_div"])
_PARTIAL_OPERATORS = _DIVISIONS | {"get_slice"}
_LAZY_OPERATORS = frozenset(["conditional", "logical_and", "logical_or"])


def find_evaluation_errors(program: Program) -> Iterator[tuple[DefinitionPath, str]]:
    """Yield the path and a message for each rule of `program` that can never be evaluated."""
    if not (program.statements or program.lets or program.type_rules or program.element_bounds):
        return
    evaluator = _PartialEvaluator(program)
    statements: list[Statement] = [*program.lets.values(), *program.type_rules.values()]
    statements += [s for s in program.statements if type(s) is not Assignment]
    for statement in statements:
        try:
            evaluator.run_statement(statement)
        except RULE_FAILURES as error:
            yield statement.context.path, _format_error(error, statement.context.description)
    for position, bounds in program.element_bounds.items():
        name = program.inputs[position].name
        for key, bound in zip(ElementBounds._fields, bounds, strict=True):
            try:
                evaluator.evaluate(bound)
            except RULE_FAILURES as error:
                yield ("inputs", name, "valid", key), _format_error(error, f"{key} of {name!r}")


def _format_error(error: Exception, description: str) -> str:
    return f"{description}, which can never be evaluated: {describe_evaluation_error(error)}"


class _PartialEvaluator:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._let_values: dict[Variable, object] = {}

    def run_statement(self, statement: Statement) -> None:
        if isinstance(statement, OutputShape):
            if statement.tensor_count is not None:
                tensor_count = self.evaluate(statement.tensor_count)
                if isinstance(tensor_count, int) and not list_tensor_indices(tensor_count):
                    return
            self.evaluate(statement.shape)
        elif isinstance(statement, Require):
            self.evaluate(statement.condition)
        elif isinstance(statement, Assignment):
            self._let_values[statement.variable] = self.evaluate(statement.value)
        elif isinstance(statement, CheckDim):
            expected = self.evaluate(statement.expected)
            check_shape(expected if statement.actual.type.list_depth else (expected,))

    def evaluate(self, node: Expression) -> object:
        if type(node) is Variable:
            return self._let_values.get(node, UNKNOWN) if self._let_values else UNKNOWN
        if type(node) is Constant:
            return node.value
        if type(node) is Operation:
            return self._evaluate_operation(node)
        if isinstance(node, Call):
            arguments = [self.evaluate(argument) for argument in node.arguments]
            _check_constant_operands(node.function, arguments)
            return FUNCTIONS[node.function].implementation(*arguments)
        assert isinstance(node, Comprehension)
        return self._evaluate_comprehension(node)

    def _evaluate_operation(self, node: Operation) -> object:
        operator, operand_nodes, _ = node
        if operator in _LAZY_OPERATORS:
            return self._evaluate_branches(node)
        operands = list(map(self.evaluate, operand_nodes))
        if function := OPERATOR_FUNCTIONS.get(operator):
            if operator == "get_member":
                return UNKNOWN
            if operator in _PARTIAL_OPERATORS:
                _check_constant_operands(operator, operands)
            return function(*operands)
        if operator == "make_list":
            return tuple(operands)
        if operator == "concatenate":
            return reduce(add, operands)
        return self._get_declared_shape(node.operands[0]) if operator == "get_shape" else UNKNOWN

    def _get_declared_shape(self, tensor: Expression) -> object:
        """Return a shape of unknown dims if `tensor` is a required input of a fixed rank."""
        if not isinstance(tensor, Variable) or tensor.role != "shape":
            return UNKNOWN
        elements = parse_shape_pattern(self._program.inputs[tensor.position].shape or "[*_]")
        return UNKNOWN if any(e.starred for e in elements) else (UNKNOWN,) * len(elements)

    def _evaluate_branches(self, node: Operation) -> object:
        condition, *branches = node.operands
        truth = self.evaluate(condition)
        if node.operator != "conditional":
            if truth is (node.operator == "logical_and"):
                return self.evaluate(branches[0])
            return truth
        if truth is not UNKNOWN:
            return self.evaluate(branches[0 if truth else 1])
        try:
            self.evaluate(branches[0])
        except RULE_FAILURES:
            self.evaluate(branches[1])
        return UNKNOWN

    def _evaluate_comprehension(self, node: Comprehension) -> object:
        """Evaluate the body once, for an unknown item, to keep the cost linear in the rule."""
        items = self.evaluate(node.iterable)
        if isinstance(items, tuple) and items:
            self.evaluate(node.condition or node.element)
        return UNKNOWN


def _check_constant_operands(name: str, operands: list[object]) -> None:
    """Raise the errors that the run time defers while another operand is UNKNOWN."""
    if name in _DIVISIONS:
        if operands[1] == 0:
            raise ZeroDivisionError
    elif name == "range" and len(operands) > 3:
        raise ValueError(f"range takes at most 3 arguments, got {len(operands)}")
    elif (name, len(operands)) in (("range", 3), ("get_slice", 4)) and operands[-1] == 0:
        raise ValueError("the step is 0")
    elif name in ("take", "remove", "replace", "insert", "reduce"):
        axes = operands[1] if isinstance(operands[1], tuple) else ()
        constant_axes = [axis for axis in axes if axis is not UNKNOWN]
        if len(set(constant_axes)) < len(constant_axes):
            raise ValueError(f"axes {list(axes)} name one axis twice")
