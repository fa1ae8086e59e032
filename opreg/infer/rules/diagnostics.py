"""Reports which rule a call violates, and with which values.

The function that serves calls tracks nothing. When it fails, the same arguments go to a second
function, compiled by `DiagnosticEmitter`, whose statements raise `RuleViolationError`. Rules are
pure, so both functions fail in the same statement.
"""

from collections.abc import Mapping

from opreg.infer.rules.nodes import CheckDim, MatchShape, Statement, Variable
from opreg.infer.rules.operators import RULE_FAILURES, ConstraintError, evaluate_or_unknown
from opreg.infer.rules.python_emitter import RUNTIME_NAMESPACE, PythonEmitter, indent_lines
from opreg.model.dims import UNKNOWN
from opreg.model.tensor_type import format_shape
from opreg.support.messages import join_words, truncate_repr

_MAX_SHOWN_ITEMS = 16


class RuleViolationError(ValueError):
    """A statement of a program failed.

    Attributes:
        statement: The statement.
        check_number: The failed check's ordinal in the program, from 1. A pattern has several.
        cause: ConstraintError if the rule does not hold; else why it could not be evaluated.
        actual_shape: The shape that was being matched, if the statement is part of a pattern.
        reference_values: The value of each of `statement.context.references`.
    """

    def __init__(
        self,
        statement: Statement,
        check_number: int,
        cause: Exception,
        actual_shape: object,
        *reference_values: object,
    ) -> None:
        self.statement = statement
        self.check_number = check_number
        self.cause = cause
        self.actual_shape = actual_shape
        self.reference_values = reference_values

    def format_message(self, dim_origins: Mapping[str, str]) -> str:
        """Describe the rule and its operands. `dim_origins` is that of the program."""
        _, description, references = self.statement.context
        clauses = []
        for (name, node), value in zip(references.items(), self.reference_values, strict=True):
            if value is not UNKNOWN:
                verb = "has shape" if node.type.scalar == "tensor" else "="
                origin = f" (from {dim_origins[name]})" if name in dim_origins else ""
                clauses.append(f"{name} {verb} {_format_value(value)}{origin}")
        operands = join_words(clauses, "and") if clauses else ""
        where_clause = operands and f", where {operands}"
        if not isinstance(self.cause, ConstraintError):
            return f"{describe_evaluation_error(self.cause)}: {description}{where_clause}"
        if isinstance(self.statement, MatchShape | CheckDim):
            return f"{description}{where_clause}; got {_format_value(self.actual_shape)}"
        return description + (operands and f", but {operands}")


def describe_evaluation_error(error: Exception) -> str:
    return "division by zero" if isinstance(error, ZeroDivisionError) else str(error)


def _format_value(value: object) -> str:
    if not isinstance(value, tuple):
        return truncate_repr(value)
    ellipsis = ["..."] if len(value) > _MAX_SHOWN_ITEMS else []
    return format_shape([*map(_format_value, value[:_MAX_SHOWN_ITEMS]), *ellipsis])


class DiagnosticEmitter(PythonEmitter):
    """Emits a function that raises RuleViolationError. One instance compiles one program."""

    def __init__(self) -> None:
        self._statements: list[Statement] = []
        self._check_count = 0
        self.namespace = {
            **RUNTIME_NAMESPACE,
            "RULE_FAILURES": RULE_FAILURES,
            "RuleViolationError": RuleViolationError,
            "evaluate_or_unknown": evaluate_or_unknown,
            "statements": self._statements,
        }

    def emit_check(self, line: str) -> list[str]:
        return [self._emit_next_check_number(), line]

    def _emit_next_check_number(self) -> str:
        self._check_count += 1
        return f"current_check = {self._check_count}"

    def emit_statement(self, statement: Statement) -> list[str]:
        body = [self._emit_next_check_number(), *super().emit_statement(statement)]
        arguments = [f"statements[{len(self._statements)}]", "current_check", "error"]
        self._statements.append(statement)
        if isinstance(statement, MatchShape) and statement.port.kind == "dynamic":
            body.insert(0, "tensor_shape = UNKNOWN")
            arguments.append("tensor_shape")
        elif isinstance(statement, MatchShape | CheckDim):
            arguments.append(self.emit_expression(statement.shape))
        else:
            arguments.append("None")
        for node in statement.context.references.values():
            source = self.emit_expression(node)
            is_infallible = isinstance(node, Variable)
            arguments.append(source if is_infallible else f"evaluate_or_unknown(lambda: {source})")
        return [
            "try:",
            *indent_lines(body),
            "except RULE_FAILURES as error:",
            f"    raise RuleViolationError({', '.join(arguments)}) from None",
        ]
