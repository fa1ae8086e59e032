"""Derives from the rules of an op the conditions under which its kernels differ.

These are both outcomes of each branch, each member of a set, the boundary of each inequality, the
ratios of sizes that must divide, and the kinds of broadcast.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from opreg.infer.rules.nodes import (
    BOOL,
    INT,
    Call,
    Comprehension,
    Constant,
    Expression,
    Operation,
    Operator,
    Program,
    Require,
    Statement,
    Variable,
    iter_subexpressions,
)
from opreg.testing.cases.rule_facts import get_statement_expression


class Condition(NamedTuple):
    """A predicate on valid calls, which some case must satisfy unless the contract forbids it."""

    expression: Expression
    statement: Statement
    """The rule that it is derived from."""
    kind: str
    """branch, member, boundary, ratio or broadcast."""

    @property
    def description(self) -> str:
        return f"a {self.kind} of the rule `{self.statement.context.description}`"


type _Finding = tuple[str, Expression]


def list_conditions(program: Program) -> list[Condition]:
    """Return the distinct conditions of all rules, in the order of the rules."""
    conditions: dict[Expression, Condition] = {}
    for statement in program.statements:
        root = get_statement_expression(statement)
        for kind, expression in _iter_findings(root, isinstance(statement, Require)):
            if any(isinstance(node, Variable) for node in iter_subexpressions(expression)):
                conditions.setdefault(expression, Condition(expression, statement, kind))
    # `i` exists only while a dynamic output is computed.
    return [c for c in conditions.values() if not _reads_tensor_index(c.expression)]


def _reads_tensor_index(expression: Expression) -> bool:
    nodes = iter_subexpressions(expression)
    return any(isinstance(node, Variable) and node.role == "tensor_index" for node in nodes)


def _test(operator: Operator, *operands: Expression | int) -> Expression:
    nodes = [Constant(item, INT) if isinstance(item, int) else item for item in operands]
    return Operation(operator, tuple(nodes), BOOL)


def _compute(operator: Operator, operand: Expression, constant: int) -> Expression:
    return Operation(operator, (operand, Constant(constant, INT)), INT)


def _conjoin(*tests: Expression) -> Expression:
    return reduce(lambda left, right: _test("logical_and", left, right), tests)


def _negate(test: Expression) -> Expression:
    return _test("logical_not", test)


def _iter_guarded(guard: Expression, node: Expression, is_asserted: bool) -> Iterator[_Finding]:
    for kind, expression in _iter_findings(node, is_asserted):
        yield kind, _conjoin(guard, expression)


def _iter_findings(node: Expression, is_asserted: bool) -> Iterator[_Finding]:
    """Yield the conditions inside `node`. If it `is_asserted`, it is true in every valid call."""
    match node:
        case Operation("logical_and", (left, right)):
            yield from _iter_findings(left, is_asserted)
            if is_asserted:
                yield from _iter_findings(right, True)
            else:
                yield from _iter_guarded(left, right, False)
        case Operation("logical_or", (left, right)):
            yield from _iter_findings(left, False)
            yield from _iter_guarded(_negate(left), right, is_asserted)
        case Operation("conditional", (test, if_true, if_false)):
            yield from _iter_findings(test, False)
            yield from _iter_guarded(test, if_true, is_asserted)
            yield from _iter_guarded(_negate(test), if_false, is_asserted)
        case Operation("logical_not", _) if is_asserted:
            pass
        case Operation("logical_not" | "check_value_limits", (operand,)):
            yield from _iter_findings(operand, False)
        case Call("all", (Comprehension() as loop,)) if is_asserted:
            yield from _iter_loop_findings(loop, True)
        case Comprehension():
            yield from _iter_loop_findings(node, False)
        case _:
            if node.type == BOOL and not is_asserted:
                yield from (("branch", node), ("branch", _negate(node)))
            yield from _iter_relations(node)
            match node:
                case Operation(operands=children) | Call(arguments=children):
                    for child in children:
                        yield from _iter_findings(child, False)


def _iter_loop_findings(loop: Comprehension, is_asserted: bool) -> Iterator[_Finding]:
    yield from _iter_findings(loop.iterable, False)
    for kind, test in _iter_findings(loop.element, is_asserted):
        tests = Comprehension(test, loop.variable, loop.iterable, loop.condition, BOOL.list_type)
        yield kind, Call("any", (tests,), BOOL)


def _iter_relations(node: Expression) -> Iterator[_Finding]:
    match node:
        case Operation("contains", (element, Operation("make_list", items))):
            yield from (("member", _test("equal", element, item)) for item in items)
        case Operation("less_equal", (left, right)) if left.type == right.type == INT:
            yield from (("boundary", _test(name, left, right)) for name in ("equal", "less"))
        case Operation("less", (left, right)) if left.type == right.type == INT:
            yield "boundary", _test("equal", _compute("add", left, 1), right)
        case Call("min" | "max", (left, right)):
            yield from (("branch", _test("less", *pair)) for pair in ((left, right), (right, left)))
        case Operation("modulo", (dividend, Constant(int(divisor)))):
            yield "ratio", _test("equal", dividend, 3 * divisor)
        case Operation("modulo", (dividend, divisor)) if node.type == INT:
            is_multiple = _test("less", 1, divisor)
            yield "ratio", _conjoin(_test("equal", divisor, 1), _test("less", 1, dividend))
            for ratio in (1, 2, 3):
                multiple = _compute("multiply", divisor, ratio)
                yield "ratio", _conjoin(is_multiple, _test("equal", dividend, multiple))
        case Call("broadcast", (left, right)):
            lengths = [Call("len", (shape,), INT) for shape in (left, right)]
            grows = [_negate(_test("equal", node, shape)) for shape in (left, right)]
            for test in grows:
                yield "broadcast", _conjoin(_test("equal", *lengths), test)
            yield "broadcast", _conjoin(*grows)
            yield "broadcast", _negate(_test("equal", *lengths))
