"""Type-checks the Python syntax tree of one rule and converts it to the rule AST."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar

from opreg.infer.rules.functions import FUNCTIONS
from opreg.infer.rules.nodes import (
    ANY,
    ANY_LIST,
    BOOL,
    FLOAT,
    INT,
    INT_LIST,
    IS_ANYTHING,
    IS_BOOL,
    IS_INT,
    IS_INT_LIST,
    IS_LIST,
    IS_NUMBER,
    IS_TENSOR,
    NONE,
    STR,
    TENSOR,
    Call,
    Comprehension,
    Constant,
    Expression,
    Operation,
    Operator,
    Role,
    RuleType,
    TypeConstraint,
    Variable,
)
from opreg.infer.rules.record import Record
from opreg.infer.rules.scope import Scope
from opreg.model.dtypes import DTYPES, format_unknown_dtype
from opreg.model.formats import FORMATS
from opreg.model.limits import INT64_MAX, MAX_LOOP_NESTING
from opreg.model.syntax import parse_expression
from opreg.support.messages import format_count, format_unknown_name

_NONE = Constant(None, NONE)
_LITERAL_TYPES = {int: INT, float: FLOAT, bool: BOOL, str: STR, type(None): NONE}
_ARITHMETIC_OPERATORS: dict[type, Operator] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
    ast.Pow: "power",
}
_TYPE_PROPERTIES: dict[str, Role] = {"dtype": "dtype", "format": "format"}


class PatternElement(Record):
    """One element of a shape pattern: a name, the wildcard `_`, or an expression."""

    starred: bool
    name: str | None
    syntax: ast.expr


@lru_cache(maxsize=4096)
def parse_shape_pattern(pattern: str) -> tuple[PatternElement, ...]:
    """Split a pattern such as "[*B, 2 * N]" into its elements, without resolving names."""
    tree = parse_expression(pattern)
    if not isinstance(tree, ast.List):
        raise ValueError(f"a shape is a list of dims in brackets, got {pattern!r}")
    elements = []
    for item in tree.elts:
        syntax = item.value if isinstance(item, ast.Starred) else item
        elements.append(PatternElement(syntax is not item, getattr(syntax, "id", None), syntax))
    return tuple(elements)


class RuleParser:
    """Parses the expressions of one rule. Every method raises ValueError for an invalid one.

    Attributes:
        references: Each `name` or `name.property` of the scope that has been read.
    """

    def __init__(
        self, scope: Scope, implicit_names: Mapping[str, Expression] | None = None
    ) -> None:
        """`implicit_names`, such as `i` and `_`, apply where the scope lacks the name."""
        self.references: dict[str, Expression] = {}
        self._scope = scope
        self._implicit_names = implicit_names or {}
        self._loop_names: dict[str, Expression] = {}
        self._loop_depth = 0

    def parse(self, syntax: ast.expr, constraint: TypeConstraint = IS_ANYTHING) -> Expression:
        """Convert `syntax`, whose type must satisfy `constraint`."""
        parse_node = self._PARSE_METHODS.get(type(syntax))
        if parse_node is None:
            raise ValueError(f"{ast.unparse(syntax)!r} is not allowed in a rule")
        node = parse_node(self, syntax)
        if not constraint.accepts(node.type):
            text, hint = ast.unparse(syntax), ""
            if node.type == TENSOR:
                hint = f"; write {text}.shape"
            elif node.type == INT_LIST and constraint is IS_INT:
                hint = f"; write *{text} for all of its dims"
            expected = constraint.description
            raise ValueError(f"{text!r} is {node.type}, where {expected} is needed{hint}")
        return node

    def parse_shape(self, syntax: ast.expr) -> Expression:
        """Convert the shape rule of an output."""
        if isinstance(syntax, ast.List):
            return self._parse_list(syntax, IS_INT, IS_INT_LIST)
        return self.parse(syntax, IS_LIST)

    def _resolve_name(self, name: str) -> Expression:
        symbols = self._scope.symbols
        node = self._loop_names.get(name) or symbols.get(name) or self._implicit_names.get(name)
        if node is None:
            candidates = {**self._implicit_names, **symbols, **self._loop_names}
            message = format_unknown_name(
                "name", name, [other for other in candidates if other != "_"]
            )
            if name.isupper() and "did you mean" not in message:
                message += "; an input must have it as a dim by itself"
            raise ValueError(message)
        return node

    def _parse_constant(self, syntax: ast.Constant) -> Expression:
        value = syntax.value
        if type(value) not in _LITERAL_TYPES:
            raise ValueError(f"{ast.unparse(syntax)!r} is not allowed in a rule")
        if isinstance(value, int | float) and abs(value) > INT64_MAX:
            raise ValueError("a number in a rule must fit in 64 bits")
        return Constant(value, _LITERAL_TYPES[type(value)])

    def _parse_name(self, syntax: ast.Name) -> Expression:
        name = syntax.id
        if name in self._scope.symbols and name not in self._loop_names:
            node = self.references[name] = self._scope.symbols[name]
            return node
        if name in ("true", "false"):  # YAML's spelling.
            return Constant(name == "true", BOOL)
        return self._resolve_name(name)

    def _parse_attribute(self, syntax: ast.Attribute) -> Expression:
        owner_name = syntax.value.id if isinstance(syntax.value, ast.Name) else None
        if owner_name and (node := self._parse_named_property(owner_name, syntax.attr)):
            if owner_name not in self._loop_names:
                self.references[f"{owner_name}.{syntax.attr}"] = node
            return node
        is_type_property = syntax.attr in _TYPE_PROPERTIES
        if is_type_property and owner_name and self._resolve_name(owner_name).type.list_depth:
            text = f"{owner_name}[0].{syntax.attr}"
            raise ValueError(f"{owner_name!r} is a list, where a tensor is needed; write {text}")
        # The dtype of `x` does not depend on its shape, so `x` itself is not a reference.
        references = self.references
        self.references = {} if is_type_property and owner_name else references
        tensor = self.parse(syntax.value, IS_TENSOR)
        self.references = references
        if is_type_property:
            return self._project_tensors(tensor, _TYPE_PROPERTIES[syntax.attr])
        shape = Operation("get_shape", (tensor,), INT_LIST)
        if syntax.attr == "shape":
            return shape
        if syntax.attr == "rank":
            return Call("len", (shape,), INT)
        if syntax.attr in ("value", "values"):
            text = ast.unparse(syntax)
            raise ValueError(f"to read {text}, declare that input with 'values: true'")
        properties = ["shape", "rank", *_TYPE_PROPERTIES]
        if owner_name and self._scope.find_values_variable(owner_name):
            properties += ["values", "value"]
        raise ValueError(format_unknown_name("property", syntax.attr, properties))

    def _parse_named_property(self, name: str, property_name: str) -> Expression | None:
        """Convert the values of an input or a member of an attr; return None for anything else."""
        owner = self._resolve_name(name)
        is_dialect_attr = isinstance(owner, Operation) and owner.operator == "get_enum_spelling"
        if is_dialect_attr or owner.type == RuleType("symbol"):
            return Operation("get_member", (owner, Constant(property_name, STR)), ANY)
        if property_name not in ("value", "values") or name in self._loop_names:
            return None
        values = self._scope.find_values_variable(name)
        if values is None or property_name == "values":
            return values
        return Operation("get_only_element", (values,), values.type.element_type)

    def _project_tensors(self, node: Expression, role: Role) -> Expression:
        """Rewrite an expression that selects tensors to select their dtypes or formats instead."""
        result_type = RuleType("str", node.type.list_depth)
        match node:
            case Variable("shape", position, name):
                projected = Variable(role, position, name, result_type)
                self.references[f"{name}.{role}"] = projected
                return projected
            case Operation("unknown_if_none", (tensor,)):
                return self._project_tensors(tensor, role)
            case Operation("get_item" | "get_slice" as operator, (tensors, *indices)):
                operands = (self._project_tensors(tensors, role), *indices)
                return Operation(operator, operands, result_type)
            case Operation("conditional", (condition, *branches)):
                projections = [self._project_tensors(branch, role) for branch in branches]
                return Operation("conditional", (condition, *projections), result_type)
            case Operation("make_list" | "concatenate" as operator, operands):
                projections = [self._project_tensors(operand, role) for operand in operands]
                return Operation(operator, tuple(projections), result_type)
        raise ValueError(
            f"cannot read .{role} through a let, a function or a comprehension's result; "
            f"read it from the input, as in x.{role} or xs[0].{role}"
        )

    def _parse_number(self, syntax: ast.expr) -> Expression:
        node = self.parse(syntax, IS_NUMBER)
        return Operation("check_number", (node,), ANY) if node.type == ANY else node

    def _parse_unary(self, syntax: ast.UnaryOp) -> Expression:
        if isinstance(syntax.op, ast.Not):
            return Operation("logical_not", (self.parse(syntax.operand, IS_BOOL),), BOOL)
        if isinstance(syntax.op, ast.Invert):
            raise ValueError("'~' is not allowed in a rule")
        operand = self._parse_number(syntax.operand)
        if isinstance(syntax.op, ast.UAdd):
            return operand
        if isinstance(operand, Constant) and isinstance(operand.value, int | float):
            return Constant(-operand.value, operand.type)
        return Operation("negative", (operand,), operand.type)

    def _parse_arithmetic(self, syntax: ast.BinOp) -> Expression:
        left, right = self._parse_number(syntax.left), self._parse_number(syntax.right)
        operator = _ARITHMETIC_OPERATORS.get(type(syntax.op))
        if operator is None:
            raise ValueError(f"the operator in {ast.unparse(syntax)!r} is not allowed in a rule")
        is_float = operator == "divide" or FLOAT in (left.type, right.type)
        return Operation(operator, (left, right), FLOAT if is_float else INT)

    def _parse_logical(self, syntax: ast.BoolOp) -> Expression:
        operator: Operator = "logical_and" if isinstance(syntax.op, ast.And) else "logical_or"
        return _join_conditions(operator, [self.parse(value, IS_BOOL) for value in syntax.values])

    def _parse_comparison_chain(self, syntax: ast.Compare) -> Expression:
        lefts = [syntax.left, *syntax.comparators]
        links = map(self._parse_comparison, lefts, syntax.ops, syntax.comparators)
        return _join_conditions("logical_and", list(links))

    def _parse_comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Expression:
        if isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            operands = (self._parse_number(left), self._parse_number(right))
            return Operation(
                "less" if isinstance(operator, ast.Lt | ast.Gt) else "less_equal",
                operands if isinstance(operator, ast.Lt | ast.LtE) else operands[::-1],
                BOOL,
            )
        if isinstance(operator, ast.Is | ast.IsNot):
            if not isinstance(right, ast.Constant) or right.value is not None:
                raise ValueError("'is' compares with None alone; write == for anything else")
            subject = self.parse(left)
            if isinstance(subject, Operation) and subject.operator == "unknown_if_none":
                (subject,) = subject.operands
            is_negated = isinstance(operator, ast.IsNot)
            return Operation("is_not_none" if is_negated else "is_none", (subject,), BOOL)
        test = self._parse_equality(left, right, isinstance(operator, ast.In | ast.NotIn))
        is_negated = isinstance(operator, ast.NotEq | ast.NotIn)
        return Operation("logical_not", (test,), BOOL) if is_negated else test

    def _parse_equality(self, left: ast.expr, right: ast.expr, is_membership: bool) -> Expression:
        first = self.parse(left)
        second = self.parse(right, IS_LIST if is_membership else IS_ANYTHING)
        types = (first.type, second.type.element_type if is_membership else second.type)
        if types[0] != types[1] and _join_types(types) == ANY and ANY not in types:
            raise ValueError(f"{types[0]} and {types[1]} are never equal")
        self._check_string_literals(left, right)
        self._check_string_literals(right, left)
        return Operation("contains" if is_membership else "equal", (first, second), BOOL)

    def _check_string_literals(self, subject: ast.expr, literals: ast.expr) -> None:
        """Reject a comparison such as `x.dtype == 'flaot16'`, which would always be false."""
        for literal in getattr(literals, "elts", [literals]):
            if not isinstance(literal, ast.Constant) or not isinstance(text := literal.value, str):
                continue
            match subject:
                case ast.Attribute(attr="dtype") if text not in DTYPES:
                    raise ValueError(format_unknown_dtype(text))
                case ast.Attribute(attr="format") if text not in FORMATS:
                    raise ValueError(format_unknown_name("format", text, FORMATS))
                case ast.Name(id=name) if name not in self._loop_names:
                    choices = self._scope.get_string_choices(name)
                    if choices and text not in choices:
                        raise ValueError(format_unknown_name(f"value of {name}", text, choices))

    def _parse_conditional(self, syntax: ast.IfExp) -> Expression:
        condition = self.parse(syntax.test, IS_BOOL)
        if_true, if_false = self.parse(syntax.body), self.parse(syntax.orelse)
        result_type = _join_types((if_true.type, if_false.type))
        return Operation("conditional", (condition, if_true, if_false), result_type)

    def _parse_list(
        self,
        syntax: ast.List | ast.Tuple,
        element_constraint: TypeConstraint = IS_ANYTHING,
        starred_constraint: TypeConstraint = IS_LIST,
    ) -> Expression:
        items = []
        for item in syntax.elts:
            if isinstance(item, ast.Starred):
                items.append((True, self.parse(item.value, starred_constraint)))
            else:
                items.append((False, self.parse(item, element_constraint)))
        if element_constraint is IS_INT:
            return build_list(items, INT_LIST)
        types = [node.type.element_type if is_starred else node.type for is_starred, node in items]
        return build_list(items, _join_types(types).list_type)

    def _parse_subscript(self, syntax: ast.Subscript) -> Expression:
        items, index = self.parse(syntax.value, IS_LIST), syntax.slice
        if not isinstance(index, ast.Slice):
            operands = (items, self.parse(index, IS_INT))
            return Operation("get_item", operands, items.type.element_type)
        bounds = (index.lower, index.upper, index.step)
        nodes = [self.parse(bound, IS_INT) if bound else _NONE for bound in bounds]
        return Operation("get_slice", (items, *nodes), items.type)

    def _parse_comprehension(self, syntax: ast.ListComp | ast.GeneratorExp) -> Expression:
        loop, *further_loops = syntax.generators
        if further_loops or loop.is_async or not isinstance(loop.target, ast.Name):
            raise ValueError("a comprehension in a rule has one 'for' and one variable")
        if self._loop_depth == MAX_LOOP_NESTING:
            raise ValueError(f"comprehensions nest at most {MAX_LOOP_NESTING} deep")
        name, iterable = loop.target.id, self.parse(loop.iter, IS_LIST)
        variable = Variable("loop", self._loop_depth, name, iterable.type.element_type)
        item: Expression = variable
        if iterable.type.scalar == "tensor" and (role := _find_type_property(syntax, name)):
            # A tensor's value is only its shape, so loop over indices to reach its dtype as well.
            variable = Variable("loop", self._loop_depth, name, INT)
            item = Operation("get_item", (iterable, variable), item.type)
            iterable = Operation("list_indices", (self._project_tensors(iterable, role),), INT_LIST)
        outer_names = self._loop_names
        self._loop_names = outer_names | {name: item}
        self._loop_depth += 1
        element = self.parse(syntax.elt)
        conditions = [self.parse(condition, IS_BOOL) for condition in loop.ifs]
        self._loop_names = outer_names
        self._loop_depth -= 1
        condition = _join_conditions("logical_and", conditions) if conditions else None
        return Comprehension(element, variable, iterable, condition, element.type.list_type)

    def _parse_call(self, syntax: ast.Call) -> Expression:
        name = syntax.func.id if isinstance(syntax.func, ast.Name) else ast.unparse(syntax.func)
        if name not in FUNCTIONS:
            raise ValueError(format_unknown_name("function", name, FUNCTIONS))
        if syntax.keywords:
            raise ValueError(f"{name} takes its arguments by position")
        function = FUNCTIONS[name]
        parameters = function.parameters
        if function.is_variadic:
            parameters *= max(len(syntax.args), 1)
        if len(parameters) != len(syntax.args):
            expected = format_count(len(parameters), "argument")
            raise ValueError(f"{name} takes {expected}, got {len(syntax.args)}")
        arguments = tuple(map(self.parse, syntax.args, parameters))
        if isinstance(function.result, RuleType):
            return Call(name, arguments, function.result)
        if function.result == "first_argument":
            return Call(name, arguments, arguments[0].type)
        element_types = [argument.type.element_type for argument in arguments]
        return Call(name, arguments, _join_types(element_types))

    _PARSE_METHODS: ClassVar[dict[type, Callable[..., Expression]]] = {
        ast.Attribute: _parse_attribute,
        ast.BinOp: _parse_arithmetic,
        ast.BoolOp: _parse_logical,
        ast.Call: _parse_call,
        ast.Compare: _parse_comparison_chain,
        ast.Constant: _parse_constant,
        ast.GeneratorExp: _parse_comprehension,
        ast.IfExp: _parse_conditional,
        ast.List: _parse_list,
        ast.ListComp: _parse_comprehension,
        ast.Name: _parse_name,
        ast.Subscript: _parse_subscript,
        ast.Tuple: _parse_list,
        ast.UnaryOp: _parse_unary,
    }
    """The syntax that rules may use. Every other node type is rejected."""


def build_list(items: Iterable[tuple[bool, Expression]], list_type: RuleType) -> Expression:
    """Build `[a, *b, c]` from (is starred, expression) pairs."""
    segments: list[Expression] = []
    elements: tuple[Expression, ...] = ()
    for is_starred, node in items:
        if not is_starred:
            elements += (node,)
            continue
        if elements:
            segments.append(Operation("make_list", elements, list_type))
            elements = ()
        segments.append(node)
    if elements or not segments:
        segments.append(Operation("make_list", elements, list_type))
    if len(segments) == 1 and segments[0].type == list_type:
        return segments[0]
    return Operation("concatenate", tuple(segments), list_type)


def _join_types(types: Iterable[RuleType]) -> RuleType:
    """Return the most specific type that covers all of `types`, ignoring None."""
    distinct_types = set(types) - {NONE}
    if len(distinct_types) > 1:
        distinct_types.discard(ANY_LIST)
    if len(distinct_types) == 1:
        return distinct_types.pop()
    return FLOAT if distinct_types == {INT, FLOAT} else ANY


def _join_conditions(operator: Operator, conditions: Sequence[Expression]) -> Expression:
    """Build a balanced tree, so that a long chain stays within the compilers' nesting limits."""
    if len(conditions) == 1:
        return conditions[0]
    middle = len(conditions) // 2
    left = _join_conditions(operator, conditions[:middle])
    return Operation(operator, (left, _join_conditions(operator, conditions[middle:])), BOOL)


def _find_type_property(syntax: ast.expr, name: str) -> Role | None:
    """Return "dtype" or "format" if `syntax` reads that property of an expression of `name`."""
    for node in ast.walk(syntax):
        if isinstance(node, ast.Attribute) and node.attr in _TYPE_PROPERTIES:
            names = {part.id for part in ast.walk(node.value) if isinstance(part, ast.Name)}
            if name in names:
                return _TYPE_PROPERTIES[node.attr]
    return None
