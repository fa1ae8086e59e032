"""Compiles the rule AST to Python functions.

The emitted source contains no text from the definition except the repr of constants.

Note [rule arguments]
    A compiled rule takes `attrs, dtypes, formats, *shapes, *values`: the value of each keyword of
    the signature; the dtype and the format of each input; the shape of each input; and the
    elements of each input that has `values: true`. A dynamic input has a tuple in each position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from opreg.infer.rules import operators
from opreg.infer.rules.functions import FUNCTIONS
from opreg.infer.rules.nodes import (
    Assignment,
    Call,
    CheckDim,
    Constant,
    DimBinding,
    Expression,
    MatchShape,
    Operation,
    OutputShape,
    Program,
    Require,
    Statement,
    Variable,
)
from opreg.infer.validity import ElementBounds
from opreg.model.dims import UNKNOWN
from opreg.model.spec import Port
from opreg.support.compiling import compile_source

type CompiledRule = Callable[..., Any]
"""See Note [rule arguments]."""

RUNTIME_NAMESPACE: Mapping[str, object] = {
    **operators.OPERATOR_FUNCTIONS,
    **{f"call_{name}": function.implementation for name, function in FUNCTIONS.items()},
    "UNKNOWN": UNKNOWN,
    "ConstraintError": operators.ConstraintError,
    "ElementBounds": ElementBounds,
    "list_tensor_indices": operators.list_tensor_indices,
    "map_items": operators.map_items,
    "unify_shapes": operators.unify_shapes,
}

_VARIABLE_TEMPLATES = {"dtype": "dtypes[{}]", "format": "formats[{}]", "attr": "attrs[{}]"}
_OPERATOR_TEMPLATES = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "floor_divide": "({} // {})",
    "modulo": "({} % {})",
    "negative": "(-{})",
    "is_none": "({} is None)",
    "is_not_none": "({} is not None)",
    "logical_and": "conditional({}, lambda: {}, lambda: False)",
    "logical_or": "conditional({}, lambda: True, lambda: {})",
    "conditional": "conditional({}, lambda: {}, lambda: {})",
    "get_shape": "{}",
    "unknown_if_none": "(UNKNOWN if {0} is None else {0})",
}
"""Every other operator is a call of the function that RUNTIME_NAMESPACE has under its name."""


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def get_binding_spans(
    match: MatchShape, format_variable: Callable[[Variable], str]
) -> tuple[list[Variable], int, list[tuple[DimBinding, str, str]]]:
    """Locate the bindings of a pattern in the matched shape, for the Python and C++ emitters.

    Returns:
        The variadic variables whose lengths must be known; the number of single dims; and each
        binding with its start and stop offset. An offset is a sum, in the syntax of both languages,
        of an integer, `len(variable)` terms and `flexible_length`.
    """
    sized_variables, spans = [], []
    single_count, terms, start = 0, [], "0"
    for index, binding in enumerate(match.bindings):
        if index == match.flexible_index:
            terms.append("flexible_length")
        elif binding.variable.type.list_depth:
            sized_variables.append(binding.variable)
            terms.append(f"len({format_variable(binding.variable)})")
        else:
            single_count += 1
        stop = " + ".join([*terms, str(single_count)] if single_count else terms)
        spans.append((binding, start, stop))
        start = stop
    return sized_variables, single_count, spans


class PythonEmitter:
    """Emits and compiles Python source. Subclasses add diagnostics and instrumentation."""

    namespace = RUNTIME_NAMESPACE

    def compile_shapes(self, program: Program, title: str) -> CompiledRule:
        """Compile a function that checks the inputs and returns the shape of each output."""
        outputs = [s.position for s in program.statements if isinstance(s, OutputShape)]
        return self._compile_program(program, [f"output_{index}" for index in outputs], title)

    def compile_element_bounds(self, program: Program, title: str) -> CompiledRule:
        """Compile a function that returns for each input None, or each tensor's bounds."""
        results = ["None"] * len(program.inputs)
        for position, bounds in program.element_bounds.items():
            shape = f"shape_{position}"
            is_dynamic = program.inputs[position].kind == "dynamic"
            tensor_count = f"len({shape})" if is_dynamic else f"{shape} is not None"
            sources = ", ".join(map(self.emit_expression, bounds))
            loop = f"for tensor_index_0 in range({tensor_count})"
            results[position] = f"[ElementBounds({sources}) {loop}]"
        return self._compile_program(program, results, title)

    def compile_expression(
        self, expression: Expression, inputs: Sequence[Port], title: str
    ) -> CompiledRule:
        """Compile an expression that reads no dims or lets. Input values default to UNKNOWN."""
        return self._compile_function(inputs, [f"return {self.emit_expression(expression)}"], title)

    def _compile_program(self, program: Program, results: list[str], title: str) -> CompiledRule:
        lines = []
        if program.dims:
            lines.append(" = ".join([*map(self.emit_expression, program.dims), "UNKNOWN"]))
        for statement in program.statements:
            lines += self.emit_statement(statement)
        lines.append(f"return ({''.join([f'{result}, ' for result in results])})")
        return self._compile_function(program.inputs, lines, title)

    def _compile_function(
        self, inputs: Sequence[Port], lines: list[str], title: str
    ) -> CompiledRule:
        parameters = [f"shape_{position}" for position in range(len(inputs))]
        parameters += [f"values_{i}=UNKNOWN" for i, port in enumerate(inputs) if port.values]
        header = f"def rule(attrs, dtypes, formats, {', '.join(parameters)}):"
        source = "\n    ".join([header, *lines]) + "\n"
        rule: CompiledRule = compile_source(source, title, dict(self.namespace))["rule"]
        return rule

    def emit_expression(self, node: Expression) -> str:
        emit = self.emit_expression
        if isinstance(node, Variable):
            template = _VARIABLE_TEMPLATES.get(node.role)
            return template.format(node.position) if template else f"{node.role}_{node.position}"
        if isinstance(node, Constant):
            return "UNKNOWN" if node.value is UNKNOWN else repr(node.value)
        if isinstance(node, Operation):
            return self.emit_operation(node, [emit(operand) for operand in node.operands])
        if isinstance(node, Call):
            return f"call_{node.function}({', '.join(map(emit, node.arguments))})"
        bodies = filter(None, (node.element, node.condition))
        lambdas = ", ".join([f"lambda {emit(node.variable)}: {emit(body)}" for body in bodies])
        return f"map_items({emit(node.iterable)}, {lambdas})"

    def emit_operation(self, node: Operation, operands: list[str]) -> str:
        if node.operator == "make_list":
            return f"({', '.join(operands)},)" if operands else "()"
        if node.operator == "concatenate":
            return f"({' + '.join(operands)})"
        if template := _OPERATOR_TEMPLATES.get(node.operator):
            return template.format(*operands)
        return f"{node.operator}({', '.join(operands)})"

    def emit_check(self, line: str) -> list[str]:
        """Emit one of the lines of a `MatchShape` that can fail."""
        return [line]

    def emit_statement(self, statement: Statement) -> list[str]:
        emit = self.emit_expression
        match statement:
            case MatchShape(shape, port) if port.kind == "dynamic":
                body = self._emit_match(statement, "tensor_shape")
                return [f"for tensor_shape in {emit(shape)}:", *indent_lines(body)]
            case MatchShape(shape):
                return self._emit_match(statement, emit(shape))
            case CheckDim(actual=actual, expected=expected):
                check = f"unify_shapes({emit(actual)}, {emit(expected)})"
                return [f"if {emit(actual)} is not UNKNOWN: {check}"]
            case Assignment(variable, value):
                return [f"{emit(variable)} = {emit(value)}"]
            case Require(condition):
                return [f"if ({emit(condition)}) is False: raise ConstraintError"]
            case OutputShape():
                return list(self._emit_output(statement))

    def _emit_match(self, match: MatchShape, shape: str) -> list[str]:
        sized_variables, single_count, spans = get_binding_spans(match, self.emit_expression)
        sized_names = [self.emit_expression(variable) for variable in sized_variables]
        guards = [f"{name} is not UNKNOWN" for name in (shape, *sized_names)]
        if match.port.kind == "optional":
            guards.append(f"{shape} is not None")
        if match.flexible_index is None:
            lines = self.emit_check(f"if len({shape}) != {single_count}: raise ConstraintError")
        else:
            lengths = [f"len({name})" for name in (shape, *sized_names)]
            lines = [f"flexible_length = {' - '.join(lengths)} - {single_count}"]
            lines += self.emit_check("if flexible_length < 0: raise ConstraintError")
        for (action, variable), start, stop in spans:
            name = self.emit_expression(variable)
            sizes = f"{shape}[{start}:{stop}]" if variable.type.list_depth else f"{shape}[{start}]"
            if action == "bind":
                lines.append(f"{name} = {sizes}")
            elif action == "unify":
                update = f"{name} = unify_shapes({name}, {sizes})"
                lines += self.emit_check(f"if {sizes} != {name}: {update}")
        return [f"if {' and '.join(guards)}:", *indent_lines(lines)]

    def _emit_output(self, output: OutputShape) -> Iterator[str]:
        name, shape = f"output_{output.position}", self.emit_expression(output.shape)
        if output.tensor_count is not None:
            indices = f"list_tensor_indices({self.emit_expression(output.tensor_count)})"
            shape = f"tuple([{shape} for tensor_index_0 in {indices}])"
        yield f"{name} = {shape}"
        if output.fallback is not None:
            yield f"if {name} is UNKNOWN: {name} = {self.emit_expression(output.fallback)}"
