"""The syntax tree of C++ expressions and statements."""

from __future__ import annotations

from typing import NamedTuple

from opreg_codegen.cpp.lexer import Token


class Type(NamedTuple):
    name: str
    """Without its namespace. A built-in array is named `array`, like `std::array`."""
    arguments: tuple[list[Token], ...] = ()
    """The template arguments, unparsed, as each may be a type or an expression."""
    is_reference: bool = False
    is_static: bool = False
    is_const: bool = False
    is_pointer: bool = False
    """False for `char*`, which is a string."""
    is_pack: bool = False
    """Whether it declares a parameter pack."""
    qualifiers: tuple[str, ...] = ()


AUTO = Type("auto")
ENUM_TYPE = "an enum"
"""The name of the type of the enumerators that the code defines."""


class Variable(NamedTuple):
    """The declaration of a variable, a field or a parameter."""

    line: int
    name: str
    type: Type
    initializer: Expression | None
    bindings: tuple[str, ...] = ()
    """The names of a structured binding."""


# Expressions.


class NumberLiteral(NamedTuple):
    line: int
    text: str


class StringLiteral(NamedTuple):
    line: int
    texts: tuple[str, ...]
    """The adjacent literals, with their quotes."""


class ConstantList(NamedTuple):
    """A `constant_list` token; see `Lexer`."""

    line: int
    text: str


class InitializerList(NamedTuple):
    line: int
    items: list[Expression]


class Name(NamedTuple):
    """`a::b::identifier<...>`. A leading `::` is an empty qualifier."""

    line: int
    qualifiers: tuple[str, ...]
    identifier: str
    template_arguments: tuple[list[Token], ...]


class Member(NamedTuple):
    """`owner.name` or `owner->name`."""

    line: int
    owner: Expression
    name: str
    template_arguments: tuple[list[Token], ...] = ()


class Subscript(NamedTuple):
    line: int
    container: Expression
    key: Expression


class Call(NamedTuple):
    line: int
    callee: Expression
    arguments: list[Expression]


class Unary(NamedTuple):
    """A prefix operator, or the `...` that expands a parameter pack."""

    line: int
    operator: str
    operand: Expression


class Binary(NamedTuple):
    line: int
    operator: str
    left: Expression
    right: Expression


class Conditional(NamedTuple):
    """`condition ? if_true : if_false`."""

    line: int
    condition: Expression
    if_true: Expression
    if_false: Expression


class Assignment(NamedTuple):
    """`target = value`, a compound assignment, or an increment or decrement."""

    line: int
    operator: str
    """`+` for `+=` and `++`, and empty for `=`."""
    target: Expression
    value: Expression
    is_postfix: bool = False


class Conversion(NamedTuple):
    """`(type)operand`, or `type{...}` with the braced list as `operand`."""

    line: int
    type: Type
    operand: Expression


class Construction(NamedTuple):
    """The initializer of `type name(arguments)`."""

    line: int
    type: Type
    arguments: list[Expression]


class Lambda(NamedTuple):
    line: int
    captures: list[str]
    parameters: list[Variable]
    result_type: Type | None
    body: Statement


class Unparsed(NamedTuple):
    """The arguments of a call that did not parse. Evaluating the node raises `message`."""

    line: int
    message: str


type Expression = (
    NumberLiteral
    | StringLiteral
    | ConstantList
    | InitializerList
    | Name
    | Member
    | Subscript
    | Call
    | Unary
    | Binary
    | Conditional
    | Assignment
    | Conversion
    | Construction
    | Lambda
    | Unparsed
)

# Statements.


class Block(NamedTuple):
    line: int
    statements: list[Statement]


class Declaration(NamedTuple):
    line: int
    variables: list[Variable]


class TypeDeclaration(NamedTuple):
    """A local class, enum or alias, unparsed."""

    line: int
    tokens: list[Token]


class ExpressionStatement(NamedTuple):
    line: int
    expressions: list[Expression]
    """The operands of the comma operator."""


class If(NamedTuple):
    line: int
    condition: Expression
    then_branch: Statement
    else_branch: Statement | None


class Loop(NamedTuple):
    """`for (initializer; condition; step)`, `while (condition)` or `do ... while`."""

    line: int
    initializer: Statement | None
    condition: Expression | None
    step: Statement | None
    body: Statement
    is_do_while: bool = False


class RangeFor(NamedTuple):
    line: int
    variable: Variable
    container: Expression
    body: Statement


class Switch(NamedTuple):
    line: int
    subject: Expression
    statements: list[Statement]


class CaseLabel(NamedTuple):
    line: int
    value: Expression | None
    """None for `default`."""


class Jump(NamedTuple):
    line: int
    keyword: str
    """`return`, `break` or `continue`."""
    value: Expression | None


class Throw(NamedTuple):
    line: int


type Statement = (
    Block
    | Declaration
    | TypeDeclaration
    | ExpressionStatement
    | If
    | Loop
    | RangeFor
    | Switch
    | CaseLabel
    | Jump
    | Throw
)
