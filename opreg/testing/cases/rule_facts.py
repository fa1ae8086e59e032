"""What the case search reads off the rules of an op: constants, list lengths and dependencies."""

from collections.abc import Iterator

from opreg.infer.rules.nodes import (
    Assignment,
    Call,
    CheckDim,
    Constant,
    Expression,
    MatchShape,
    Operation,
    OutputShape,
    Program,
    Require,
    Statement,
    Variable,
    iter_subexpressions,
)


def get_statement_expression(statement: Statement) -> Expression:
    """Return the expression that `statement` evaluates."""
    match statement:
        case Require(node) | Assignment(value=node) | CheckDim(expected=node):
            return node
        case MatchShape(shape) | OutputShape(shape=shape):
            return shape


def iter_expressions(program: Program) -> Iterator[Expression]:
    """Yield every expression of the rules, with its subexpressions."""
    for statement in (*program.statements, *program.type_rules.values()):
        yield from iter_subexpressions(get_statement_expression(statement))
    for bounds in program.element_bounds.values():
        for bound in bounds:
            yield from iter_subexpressions(bound)


def find_required_length(program: Program, of_tensor_lists: bool) -> int:
    """Return the greatest length that a rule demands of a list, or of a list of tensors."""
    lengths = [0]
    for node in iter_expressions(program):
        match node:
            case Operation("equal", (left, right)):
                pairs = [(left, right), (right, left)]
            case Operation("contains", (subject, Operation("make_list", items))):
                pairs = [(subject, item) for item in items]
            case Operation("less" | "less_equal", (left, right)):
                pairs = [(right, left)]
            case _:
                continue
        for pair in pairs:
            match pair:
                case (Call("len", (operand,)), Constant(int(length))):
                    if (operand.type.scalar == "tensor") == of_tensor_lists:
                        lengths.append(length)
                case (Variable(), Operation("make_list", elements)) if not of_tensor_lists:
                    lengths.append(len(elements))
    return max(lengths)


def list_references(program: Program, statement: Statement) -> list[str]:
    """List each `name` or `name.property` that `statement` reads, directly or through lets."""
    stack = [statement.port.name] if isinstance(statement, MatchShape | CheckDim) else []
    stack += reversed([*statement.context.references])
    references: dict[str, None] = {}
    while stack:
        if (name := stack.pop()) not in references:
            references[name] = None
            if let := program.lets.get(name):
                stack += reversed([*let.context.references])
    return list(references)
