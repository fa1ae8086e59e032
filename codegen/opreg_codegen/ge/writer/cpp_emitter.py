"""Translates the rule AST to C++ that calls opreg_rules.h.

That header implements each operator and built-in function of `opreg.infer.rules` under its name.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib.resources import files

from opreg.infer.rules.functions import FUNCTIONS
from opreg.infer.rules.nodes import (
    TENSOR_INDEX,
    Assignment,
    Call,
    CheckDim,
    Comprehension,
    Constant,
    Expression,
    MatchShape,
    Operation,
    OutputShape,
    Require,
    Statement,
    Variable,
    iter_subexpressions,
)
from opreg.infer.rules.python_emitter import get_binding_spans, indent_lines
from opreg.model.dims import UNKNOWN
from opreg_codegen.cpp.formatting import format_string_literal
from opreg_codegen.ge.writer.text import format_braced_list

_INFIX_OPERATORS = {"add": " + ", "subtract": " - ", "multiply": " * ", "concatenate": " + "}
_LAZY_OPERATORS = ("conditional", "logical_and", "logical_or")
_IDENTITY_OPERATORS = ("get_shape", "check_value_limits")  # C++ arithmetic checks for overflow.
_SPECIAL_LITERALS = {
    "inf": "HUGE_VAL",
    "-inf": "-HUGE_VAL",
    "nan": "NAN",
    str(-(2**63)): "INT64_MIN",
    "None": "make_none()",
}


@cache
def read_runtime_template() -> str:
    """Return the Jinja template of opreg_rules.h."""
    return files(__package__).joinpath("opreg_rules.h.jinja").read_text("utf-8")


@cache
def _list_runtime_functions() -> frozenset[str]:
    return frozenset(re.findall(r"(?m)^inline (?:Value|bool) (\w+)\(", read_runtime_template()))


def format_constant(value: object) -> str:
    """Format a rule constant or an attr value as an argument of type `Value`."""
    if value is UNKNOWN:
        return "make_unknown()"
    if isinstance(value, tuple):
        return f"make_list({format_braced_list(map(format_constant, value))})"
    if isinstance(value, str):
        return format_string_literal(value)
    if isinstance(value, bool):
        return str(value).lower()
    return _SPECIAL_LITERALS.get(repr(value), repr(value))


class CppEmitter:
    """Emits rules as C++. Its methods raise ValueError for a rule that the runtime lacks.

    Args:
        declare_variable: Returns the C++ name of a variable, and declares it on first use.
        declare_output: The same for the shape of the output at a position.
    """

    def __init__(
        self, declare_variable: Callable[[Variable], str], declare_output: Callable[[int], str]
    ) -> None:
        self._declare_variable = declare_variable
        self._declare_output = declare_output

    def emit_statement(self, statement: Statement) -> list[str]:
        """Return the lines of C++ that execute `statement`."""
        emit = self.emit_expression
        match statement:
            case MatchShape(shape, port) if port.kind == "dynamic":
                loop = f"for (const Value& tensor_shape : {emit(shape)}.items)"
                return _format_block(loop, self._emit_match(statement, "tensor_shape"))
            case MatchShape(shape):
                return self._emit_match(statement, emit(shape))
            case CheckDim(actual=actual, expected=expected):
                check = f"unify_shapes({emit(actual)}, {emit(expected)})"
                return [f"if (!is_unknown({emit(actual)})) {check};"]
            case Assignment(variable, value):
                return [f"{emit(variable)} = {emit(value)};"]
            case Require(condition):
                return [f"if (is_false({emit(condition)})) fail_rule();"]
            case OutputShape():
                return list(self._emit_output(statement))

    def _emit_match(self, match: MatchShape, shape: str) -> list[str]:
        sized_variables, single_count, spans = get_binding_spans(match, self.emit_expression)
        lists = [shape, *map(self.emit_expression, sized_variables)]
        if match.flexible_index is None:
            lines = [f"if ({shape}.size() != {single_count}) fail_rule();"]
        else:
            lengths = " - ".join(f"{name}.size()" for name in lists)
            lines = [f"const int64_t flexible_length = {lengths} - {single_count};"]
            lines.append("if (flexible_length < 0) fail_rule();")
        for (action, variable), start, stop in spans:
            if action == "skip":
                continue
            name = self.emit_expression(variable)
            is_variadic = variable.type.list_depth
            sizes = (
                f"get_slice({shape}, {start}, {stop})"
                if is_variadic
                else f"get_item({shape}, {start})"
            )
            value = sizes if action == "bind" else f"unify_shapes({name}, {sizes})"
            lines.append(f"{name} = {value};")
        return _format_block(f"if ({' && '.join(f'has_items({name})' for name in lists)})", lines)

    def _emit_output(self, output: OutputShape) -> Iterator[str]:
        name = self._declare_output(output.position)
        if output.tensor_count is None:
            yield f"{name} = {self.emit_expression(output.shape)};"
        else:
            indices = f"list_tensor_indices({self.emit_expression(output.tensor_count)})"
            yield f"{name} = map_items({indices}, {self._emit_lambda(output.shape, TENSOR_INDEX)});"
        if output.fallback is not None:
            yield f"if (is_unknown({name})) {name} = {self.emit_expression(output.fallback)};"

    def emit_expression(self, node: Expression) -> str:
        """Return a C++ expression for `node`."""
        match node:
            case Constant(value):
                return format_constant(value)
            case Variable():
                return self._declare_variable(node)
            case Operation():
                return self._emit_operation(node)
            case Call(function, arguments):
                sources = list(map(self.emit_expression, arguments))
                is_variadic = FUNCTIONS[function].is_variadic
                return _format_call(
                    function, [format_braced_list(sources)] if is_variadic else sources
                )
            case Comprehension(element, variable, iterable, condition):
                bodies = filter(None, (element, condition))
                lambdas = [self._emit_lambda(body, variable) for body in bodies]
                return _format_call("map_items", [self.emit_expression(iterable), *lambdas])

    def _emit_operation(self, node: Operation) -> str:
        operator, operands, _ = node
        if operator in _IDENTITY_OPERATORS:
            return self.emit_expression(operands[0])
        if operator in _INFIX_OPERATORS:
            return _INFIX_OPERATORS[operator].join(map(self._emit_infix_operand, operands))
        if operator in _LAZY_OPERATORS:
            branches = map(self._emit_lambda, operands[1:])
            return _format_call(operator, [self.emit_expression(operands[0]), *branches])
        sources = list(map(self.emit_expression, operands))
        return _format_call(
            operator, [format_braced_list(sources)] if operator == "make_list" else sources
        )

    def _emit_infix_operand(self, node: Expression) -> str:
        source = self.emit_expression(node)
        if isinstance(node, Constant):
            return f"Value({source})"  # Two bare literals would use C++'s own arithmetic.
        is_infix = isinstance(node, Operation) and node.operator in _INFIX_OPERATORS
        return f"({source})" if is_infix else source

    def _emit_lambda(self, body: Expression, parameter: Variable | None = None) -> str:
        declaration = ""
        if parameter is not None:
            is_used = parameter in iter_subexpressions(body)  # -Wextra warns of an unused name.
            name = f" {self._declare_variable(parameter)}" if is_used else ""
            declaration = f"(const Value&{name})"
        return f"[&]{declaration} {{ return {self.emit_expression(body)}; }}"


def _format_call(function: str, arguments: list[str]) -> str:
    if function not in _list_runtime_functions():
        raise ValueError(f"{function} is not implemented in C++")
    return f"{function}({', '.join(arguments)})"


def _format_block(header: str, lines: list[str]) -> list[str]:
    return [f"{header} {{", *indent_lines(lines), "}"]
