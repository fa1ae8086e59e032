"""The variants of an op's compiled shape rule that the case search runs."""

from collections import deque
from collections.abc import Callable

from opreg.infer.rules.diagnostics import DiagnosticEmitter
from opreg.infer.rules.nodes import MatchShape, Operation, OutputShape, Program, Statement
from opreg.infer.rules.operators import evaluate_or_unknown
from opreg.infer.rules.python_emitter import CompiledRule, PythonEmitter
from opreg.testing.cases.conditions import Condition, list_conditions

_COMPARISON_FUNCTIONS = (
    *("equal", "less", "less_equal", "contains"),
    *("unify_shapes", "call_broadcast"),
)
_MAX_RECORDED_OPERANDS = 8


class InstrumentedRule(DiagnosticEmitter):
    """Gives the case search candidate values: a random size rarely meets a constant or a divisor.

    Attributes:
        conditions: The conditions of the rules.
        recorded_operands: The most recent operands of comparisons, and the most recent divisors.
    """

    def __init__(self, program: Program, op_name: str) -> None:
        super().__init__()
        self.conditions = list_conditions(program)
        self._condition_indices = {id(item): index for index, item in enumerate(self.conditions)}
        self.recorded_operands: deque[object] = deque(maxlen=_MAX_RECORDED_OPERANDS)
        functions = {name: self.namespace[name] for name in _COMPARISON_FUNCTIONS}
        functions["record_divisor"] = lambda divisor: divisor
        wrappers = {name: self._wrap_function(f) for name, f in functions.items() if callable(f)}
        self.namespace = {**self.namespace, **wrappers}
        results = [f"lambda: {self.emit_expression(item.expression)}" for item in self.conditions]
        self._run = self._compile_program(program, results, f"instrumented rule of {op_name}")

    def run(self, condition: Condition | None, *arguments: object) -> bool:
        """Run the rule, and return whether `condition` holds.

        Raises:
            RuleViolationError: The call is invalid.
        """
        tests = self._run(*arguments)
        if condition is None:
            return True
        self.recorded_operands.clear()
        return evaluate_or_unknown(tests[self._condition_indices[id(condition)]]) is True

    def emit_operation(self, node: Operation, operands: list[str]) -> str:
        if node.operator in ("floor_divide", "modulo"):
            operands = [operands[0], f"record_divisor({operands[1]})"]
        return super().emit_operation(node, operands)

    def _wrap_function(self, function: Callable[..., object]) -> Callable[..., object]:
        def record_operands(*operands: object) -> object:
            self.recorded_operands.extend(operands)
            return function(*operands)

        return record_operands

    def get_recorded_shapes(self) -> list[tuple[int, ...]]:
        """Return the recorded operands that are static shapes."""
        lists = [operand for operand in self.recorded_operands if isinstance(operand, tuple)]
        return [items for items in lists if all(type(dim) is int and dim >= 0 for dim in items)]


class _PartialEmitter(PythonEmitter):
    """Treats an UNKNOWN input or attr as one that may also be None, or hold any tensor count."""

    def emit_operation(self, node: Operation, operands: list[str]) -> str:
        source = super().emit_operation(node, operands)
        if node.operator in ("is_none", "is_not_none"):
            return f"(UNKNOWN if {operands[0]} is UNKNOWN else {source})"
        return source

    def emit_statement(self, statement: Statement) -> list[str]:
        is_skipped = isinstance(statement, MatchShape | OutputShape)
        return [] if is_skipped else super().emit_statement(statement)

    def compile_checks(self, program: Program, title: str) -> CompiledRule:
        return self._compile_program(program, [], title)


def compile_partial_rule(program: Program, op_name: str) -> CompiledRule:
    """Compile a rule that raises ConstraintError only if no values of its unknowns satisfy it."""
    return _PartialEmitter().compile_checks(program, f"partial rule of {op_name}")


def compile_dim_rule(program: Program, op_name: str) -> CompiledRule:
    """Compile a rule that returns the value of each of `program.dims`."""
    return _DimEmitter().compile_dims(program, f"dims of {op_name}")


class _DimEmitter(PythonEmitter):
    def compile_dims(self, program: Program, title: str) -> CompiledRule:
        return self._compile_program(program, list(map(self.emit_expression, program.dims)), title)
