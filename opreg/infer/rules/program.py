"""Builds the `Program` of an op: parses all of its rules and puts them in execution order."""

import ast
from collections.abc import Iterable, Mapping
from functools import lru_cache

from opreg.infer.rules.nodes import (
    ANY,
    INT,
    INT_LIST,
    IS_ANYTHING,
    IS_BOOL,
    IS_INT,
    IS_INT_LIST,
    IS_NUMBER,
    IS_NUMBER_OR_LIST,
    IS_STR,
    STR,
    TENSOR_INDEX,
    Assignment,
    CheckDim,
    Constant,
    DefinitionPath,
    DiagnosticContext,
    DimBinding,
    Expression,
    MatchShape,
    Operation,
    OutputShape,
    Program,
    Require,
    RuleType,
    Statement,
    TypeConstraint,
    Variable,
    iter_subexpressions,
)
from opreg.infer.rules.parser import PatternElement, RuleParser, build_list, parse_shape_pattern
from opreg.infer.rules.scope import Scope
from opreg.model.dims import UNKNOWN
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec, Port, Requirement
from opreg.model.syntax import parse_expression
from opreg.support.messages import join_words

DATA_DEPENDENT_DIM = Constant(UNKNOWN, INT)
"""`_` in the shape of an output."""

_UNKNOWN = Constant(UNKNOWN, ANY)
_OUTPUT_NAMES: dict[str, Expression] = {"_": DATA_DEPENDENT_DIM}
_DYNAMIC_INPUT_NAMES: dict[str, Expression] = {"i": TENSOR_INDEX}
_DYNAMIC_OUTPUT_NAMES = _DYNAMIC_INPUT_NAMES | _OUTPUT_NAMES
_SKIP_DIM = DimBinding("skip", Variable("dim", -1, "_", INT))
_SKIP_DIMS = DimBinding("skip", Variable("dim", -1, "_", INT_LIST))

type _References = Mapping[str, Expression]


def build_program(spec: OpSpec, signature: Signature, target: str | None = None) -> Program:
    """Parse the rules of `spec`, with the requirements of `target`. Errors go in the result."""
    return _ProgramBuilder(spec, signature, omits_trivial_statements=False).build_program(target)


def build_validation_program(spec: OpSpec, signature: Signature, target: str | None) -> Program:
    """Build a program for validation only, which is faster: it cannot be run.

    It has all errors, but lacks the statements that contain no expression to analyse: the pattern
    matches, and the outputs that only rearrange dims.
    """
    return _ProgramBuilder(spec, signature, omits_trivial_statements=True).build_program(target)


def list_type_rules(spec: OpSpec) -> list[tuple[DefinitionPath, str]]:
    """Return the path and text of each rule that gives a dtype or a format."""
    rules: list[tuple[DefinitionPath, str]]
    rules = [(("types", var.name, "rule"), var.rule) for var in spec.types if var.rule]
    rules += [(("outputs", p.name, "format"), p.format) for p in spec.outputs if p.format]
    return rules


def parse_type_rule(scope: Scope, path: DefinitionPath, text: str, position: int) -> Assignment:
    """Parse a dtype or format rule. Raise ValueError if it is invalid."""
    parser = RuleParser(scope)
    value = parser.parse(parse_expression(text), IS_STR)
    for node in iter_subexpressions(value):
        match node:
            case Operation("get_shape") | Variable("values"):
                raise ValueError("a dtype or format cannot depend on shapes or values")
    context = DiagnosticContext(path, text, parser.references)
    return Assignment(Variable("type", position, str(path[1]), STR), value, context)


class _ProgramBuilder:
    def __init__(self, spec: OpSpec, signature: Signature, omits_trivial_statements: bool) -> None:
        self._omits_trivial_statements = omits_trivial_statements
        self._spec = spec
        self._signature = signature
        self._scope = Scope(spec, signature)
        self._symbols = self._scope.symbols
        self._statements: list[Statement] = []
        self._errors: list[tuple[DefinitionPath, str]] = []
        self._dims: list[Variable] = []
        self._dim_origins: dict[str, str] = {}
        self._named_dims: dict[str | None, DimBinding] = {}
        """For each named dim, the binding of its later occurrences."""
        self._let_texts = dict(spec.let)
        self._lets: dict[str, Assignment] = {}
        self._unscheduled_lets: dict[str, Assignment] = {}
        self._deferred_checks: list[tuple[int, PatternElement, Variable]] = []
        """Pattern elements that are expressions: input position, element and matched sizes."""

    def build_program(self, target_name: str | None) -> Program:
        spec = self._spec
        type_rules = self._parse_type_rules()  # Before dims and lets enter the scope.
        self._match_inputs()
        for name, text in spec.let:
            self._define_let(name, text)
        self._add_requirements(spec.require, ("require",))
        for target in spec.targets:
            if target.name == target_name:
                self._add_requirements(target.require, ("targets", target.name, "require"))
        for check in self._deferred_checks:
            self._add_dim_check(*check)
        for position, port in enumerate(spec.outputs):
            self._add_output(position, port)
        bounds = {i: self._parse_bounds(port) for i, port in enumerate(spec.inputs) if port.valid}
        return Program(
            spec.inputs,
            tuple(self._statements),
            tuple(self._dims),
            self._dim_origins,
            self._lets,
            type_rules,
            bounds,
            tuple(self._errors),
        )

    def _append_statement(self, statement: Statement) -> None:
        if self._unscheduled_lets:
            self._schedule_lets(statement.context.references)
        self._statements.append(statement)

    def _schedule_lets(self, names: Iterable[str]) -> None:
        """Append the lets that `names` depend on, each after its own dependencies.

        A let runs just before its first use, so that earlier requirements can guard it. The search
        is iterative because a chain of lets can be longer than Python's recursion limit.
        """
        stack: list[str | Assignment] = [*reversed([*names])]
        while stack:
            entry = stack.pop()
            if not isinstance(entry, str):
                self._statements.append(entry)
            elif let := self._unscheduled_lets.pop(entry, None):
                stack += [let, *reversed([*let.context.references])]

    def _parse_rule(
        self,
        path: DefinitionPath,
        rule: str | ast.expr,
        constraint: TypeConstraint | None,
        implicit_names: _References | None = None,
    ) -> tuple[Expression, _References]:
        """Parse `rule`, as an output shape if `constraint` is None. Record an error, if any."""
        parser = RuleParser(self._scope, implicit_names)
        try:
            syntax = parse_expression(rule) if isinstance(rule, str) else rule
            node = parser.parse(syntax, constraint) if constraint else parser.parse_shape(syntax)
        except ValueError as error:
            self._errors.append((path, str(error)))
            return _UNKNOWN, {}
        return node, parser.references

    def _parse_type_rules(self) -> dict[str, Assignment]:
        rules: dict[str, Assignment] = {}
        for position, (path, text) in enumerate(list_type_rules(self._spec)):
            try:
                rules[text] = parse_type_rule(self._scope, path, text, position)
            except ValueError as error:
                self._errors.append((path, str(error)))
        return rules

    def _match_inputs(self) -> None:
        """Match the inputs in an order in which each has at most one unknown variadic length."""
        required: list[tuple[int, str]] = []
        others: list[tuple[int, str]] = []
        for position, port in enumerate(self._spec.inputs):
            try:
                if port.shape is not None:
                    _list_starred_elements(port.shape)  # Raises for a malformed pattern.
                    (required if port.kind == "required" else others).append((position, port.shape))
            except ValueError as error:
                self._errors.append((("inputs", port.name), str(error)))
        pending, symbols = required + others, self._symbols
        while pending:
            for entry in (*pending, pending[0]):  # If none is ready, the first reports the error.
                stars = _list_starred_elements(entry[1])
                unsized = [index for index, name in stars if name not in symbols]
                if len(unsized) < 2:
                    break
            pending.remove(entry)
            self._add_match(*entry, unsized)

    def _add_match(self, position: int, pattern: str, unsized_indices: list[int]) -> None:
        elements = parse_shape_pattern(pattern)
        port, symbols = self._spec.inputs[position], self._symbols
        if len(unsized_indices) > 1:
            stars = join_words(
                (f"*{ast.unparse(elements[i].syntax)}" for i in unsized_indices), "and"
            )
            message = f"cannot tell where {stars} meet; let another input fix the length of one"
            self._errors.append((("inputs", port.name), message))
        if self._omits_trivial_statements:
            for element in elements:
                self._bind_element(position, element)
            return
        variadic_indices = unsized_indices or [i for i, _ in _list_starred_elements(pattern)]
        references = {e.name: symbols[e.name] for e in elements if e.name in symbols and e.name}
        bindings = tuple([self._bind_element(position, element) for element in elements])
        shape = self._scope.get_shape_variable(position)
        context = _make_input_context(port, references)
        flexible_index = variadic_indices[0] if variadic_indices else None
        self._statements.append(MatchShape(shape, port, bindings, flexible_index, context))

    def _bind_element(self, position: int, element: PatternElement) -> DimBinding:
        is_variadic, name, syntax = element
        if name == "_":
            return _SKIP_DIMS if is_variadic else _SKIP_DIM
        port, dim_type = self._spec.inputs[position], INT_LIST if is_variadic else INT
        if binding := self._named_dims.get(name):
            if binding.variable.type is not dim_type:
                message = f"{name} is used both as one dim ({name}) and as several (*{name})"
                self._errors.append((("inputs", port.name), message))
            return binding
        if name and name not in self._symbols and name not in self._let_texts:
            first_binding, binding = _make_dim_bindings(len(self._dims), name, dim_type)
            self._symbols[name] = binding.variable
            self._named_dims[name] = binding
            self._dim_origins[name] = port.name
        else:
            first_binding, binding = _make_dim_bindings(len(self._dims), "", dim_type)
            if is_variadic and name in self._symbols:  # A list attr, whose length splits the shape.
                value, references = self._parse_rule(("inputs", port.name), syntax, IS_INT_LIST)
                context = _make_input_context(port, references)
                self._statements.append(Assignment(binding.variable, value, context))
                first_binding = binding
            else:
                self._deferred_checks.append((position, element, binding.variable))
        self._dims.append(binding.variable)
        return binding if port.kind == "dynamic" else first_binding

    def _add_dim_check(self, position: int, element: PatternElement, actual: Variable) -> None:
        port = self._spec.inputs[position]
        constraint = IS_INT_LIST if element.starred else IS_INT
        expected, references = self._parse_rule(("inputs", port.name), element.syntax, constraint)
        shape = self._scope.get_shape_variable(position)
        self._append_statement(
            CheckDim(shape, port, actual, expected, _make_input_context(port, references))
        )

    def _define_let(self, name: str, text: str) -> None:
        path = ("let", name)
        value, references = self._parse_rule(path, text, IS_ANYTHING)
        if name in self._symbols:
            self._errors.append((path, f"{name} is already an input, attr or dim"))
        variable = self._symbols[name] = Variable("let", len(self._lets), name, value.type)
        self._lets[name] = self._unscheduled_lets[name] = Assignment(
            variable,
            Operation("check_value_limits", (value,), value.type),
            DiagnosticContext(path, f"{name} is {text}", references),
        )

    def _add_requirements(self, requirements: Iterable[Requirement], path: DefinitionPath) -> None:
        for index, (text, message) in enumerate(requirements):
            condition, references = self._parse_rule((*path, index), text, IS_BOOL)
            description = f"{message} (requires {text})" if message else f"requires {text}"
            context = DiagnosticContext((*path, index), description, references)
            self._append_statement(Require(condition, context))

    def _add_output(self, position: int, port: Port) -> None:
        path, is_dynamic = ("outputs", port.name), port.kind == "dynamic"
        shape: Expression
        references: _References = {}
        tensor_count = fallback = None
        is_ref = position in self._spec.refs
        if is_ref:
            shape = self._scope.get_shape_variable(self._spec.refs[position])
        elif port.shape is None:
            shape = _UNKNOWN
        elif (items := self._find_rearranged_dims(port.shape)) is None:
            implicit_names = _DYNAMIC_OUTPUT_NAMES if is_dynamic else _OUTPUT_NAMES
            shape, references = self._parse_rule(path, port.shape, None, implicit_names)
            shape = Operation("check_shape", (shape,), INT_LIST)
        elif self._omits_trivial_statements and not is_dynamic:
            return
        else:
            shape = build_list(items, INT_LIST)
        if is_dynamic and not is_ref:
            if count_text := port.count or self._signature.count_keywords.get(position):
                tensor_count, count_references = self._parse_rule(
                    (*path, "count"), count_text, IS_INT
                )
                references = {**references, **count_references}
            else:
                shape = _UNKNOWN
        elif port.shape and not (is_ref or self._omits_trivial_statements):
            fallback = self._find_input_with_pattern(port.shape)
        description = f"output {port.name!r} is {port.shape or 'unshaped'}"
        context = DiagnosticContext(path, description, references)
        self._append_statement(OutputShape(position, shape, tensor_count, fallback, context))

    def _find_rearranged_dims(self, text: str) -> list[tuple[bool, Expression]] | None:
        """Return the items of a shape that only rearranges input dims, and so needs no check."""
        try:
            elements = parse_shape_pattern(text)
        except ValueError:
            return None
        items: list[tuple[bool, Expression]] = []
        for is_variadic, name, _ in elements:
            binding = self._named_dims.get(name)
            if binding is None or is_variadic != (binding.variable.type is INT_LIST):
                return None
            items.append((is_variadic, binding.variable))
        return items

    def _find_input_with_pattern(self, pattern: str) -> Variable | None:
        for position, port in enumerate(self._spec.inputs):
            if port.shape == pattern and port.kind == "required":
                return self._scope.get_shape_variable(position)
        return None

    def _parse_bounds(self, port: Port) -> tuple[Expression, ...]:
        assert port.valid is not None
        implicit_names = _DYNAMIC_INPUT_NAMES if port.kind == "dynamic" else {}

        def parse_bound(key: str, text: str | None, constraint: TypeConstraint) -> Expression:
            if not text:
                return _UNKNOWN
            path = ("inputs", port.name, "valid", key)
            bound, references = self._parse_rule(path, text, constraint, implicit_names)
            self._schedule_lets(references)
            return bound

        return (
            parse_bound("min", port.valid.min, IS_NUMBER_OR_LIST),
            parse_bound("max", port.valid.max, IS_NUMBER_OR_LIST),
            parse_bound("last", port.valid.last, IS_NUMBER),
            parse_bound("first", port.valid.first, IS_NUMBER),
        )


@lru_cache(maxsize=1024)
def _make_dim_bindings(position: int, name: str, dim_type: RuleType) -> tuple[DimBinding, ...]:
    """Return the "bind" and the "unify" binding of a new dim variable."""
    variable = Variable("dim", position, name, dim_type)
    return DimBinding("bind", variable), DimBinding("unify", variable)


@lru_cache(maxsize=4096)
def _list_starred_elements(pattern: str) -> tuple[tuple[int, str | None], ...]:
    """Return the index and the name of each variadic element of a shape pattern."""
    elements = enumerate(parse_shape_pattern(pattern))
    return tuple([(index, element.name) for index, element in elements if element.starred])


def _make_input_context(port: Port, references: _References) -> DiagnosticContext:
    subject = "each tensor of input" if port.kind == "dynamic" else "input"
    description = f"{subject} {port.name!r} must have shape {port.shape}"
    return DiagnosticContext(("inputs", port.name), description, references)
