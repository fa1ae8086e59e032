"""The typed AST of the rule language: immutable types, expressions and statements.

Note [rule values]
    A list is a tuple, a tensor is its shape, a dtype or format is its name, and an absent input is
    None. Any value may be UNKNOWN, and an integer may be a symbolic `Dim`. Conditions are
    three-valued: True, False or UNKNOWN. Evaluation raises only if it would raise for every value
    of the unknowns.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from opreg.infer.rules.record import Record
from opreg.model.spec import Port


class RuleType(NamedTuple):
    """The static type of an expression: a scalar type inside `list_depth` levels of lists."""

    scalar: str
    """One of int, float, bool, str, none, tensor, index_map, symbol and any."""
    list_depth: int = 0

    @property
    def element_type(self) -> "RuleType":
        """The type of a list's elements. A scalar type is its own element type."""
        return RuleType(self.scalar, self.list_depth - 1) if self.list_depth else self

    @property
    def list_type(self) -> "RuleType":
        return RuleType(self.scalar, self.list_depth + 1)

    def __str__(self) -> str:
        return "list[" * self.list_depth + self.scalar + "]" * self.list_depth


ANY, NONE, BOOL = RuleType("any"), RuleType("none"), RuleType("bool")
INT, FLOAT, STR, TENSOR = RuleType("int"), RuleType("float"), RuleType("str"), RuleType("tensor")
ANY_LIST, INT_LIST = ANY.list_type, INT.list_type


class TypeConstraint(NamedTuple):
    """The types that an operand, an argument or a whole rule may have."""

    description: str
    types: tuple[RuleType, ...] | None
    """None allows every type."""
    allows_every_list: bool = False

    def accepts(self, actual: RuleType) -> bool:
        if self.types is None or actual in self.types:
            return True
        return self.allows_every_list and actual.list_depth > 0


IS_ANYTHING = TypeConstraint("any value", None)
IS_INT = TypeConstraint("an integer", (INT, ANY))
IS_NUMBER = TypeConstraint("a number", (INT, FLOAT, ANY))
IS_BOOL = TypeConstraint("a condition", (BOOL, ANY))
IS_STR = TypeConstraint("a string", (STR, ANY))
IS_TENSOR = TypeConstraint("a tensor", (TENSOR,))
IS_INDEX_MAP = TypeConstraint("an index map", (RuleType("index_map"), ANY))
IS_LIST = TypeConstraint("a list", (ANY,), allows_every_list=True)
IS_SIZED = TypeConstraint("a list or a string", (STR, ANY), allows_every_list=True)
IS_INT_LIST = TypeConstraint("a list of integers", (INT_LIST, ANY, ANY_LIST))
IS_BOOL_LIST = TypeConstraint("a list of conditions", (BOOL.list_type, ANY, ANY_LIST))
IS_INT_OR_LIST = TypeConstraint("an integer or a list of integers", (INT, INT_LIST, ANY, ANY_LIST))
IS_NUMBER_OR_LIST = TypeConstraint(
    "a number or a list of numbers", (INT, FLOAT, INT_LIST, FLOAT.list_type, ANY, ANY_LIST)
)

type Expression = Constant | Variable | Operation | Call | Comprehension


class Constant(Record):
    value: object
    """A number, a string, None, or UNKNOWN (which is what `_` in an output shape becomes)."""
    type: RuleType


type Role = Literal[
    "shape",  # Of input `position`. For a dynamic input, the first three roles are lists.
    "dtype",
    "format",
    "values",
    "attr",  # Keyword `position` of the signature.
    "dim",  # Bound by a `MatchShape`: one size, or a list of sizes.
    "let",
    "type",  # The result of a dtype or format rule.
    "loop",  # Bound by the comprehension at nesting level `position`.
    "tensor_index",  # `i`: the index of a tensor in a dynamic port.
]


class Variable(Record):
    """A value that is identified by its role and position."""

    role: Role
    position: int
    name: str
    """The name in the definition; empty for the size of an unnamed pattern element."""
    type: RuleType


type Operator = Literal[
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "modulo",
    "power",
    "negative",
    "equal",  # `!=` is logical_not of equal; `>` and `>=` swap the operands of the next two.
    "less",
    "less_equal",
    "contains",  # (element, list)
    "is_none",
    "is_not_none",
    "logical_not",
    "logical_and",  # These three evaluate their later operands lazily.
    "logical_or",
    "conditional",  # (condition, value if true, value if false)
    "make_list",
    "concatenate",
    "get_item",  # (list, index)
    "get_slice",  # (list, start, stop, step); an omitted bound is the constant None.
    "list_indices",  # [0, ..., len(list) - 1]
    "get_shape",  # (tensor)
    "get_only_element",  # `x.value`, from the list `x.values`.
    "get_member",  # (attr value, constant member name)
    "get_enum_spelling",
    "unknown_if_none",  # Wraps an optional input, so that rules about an absent one are undecided.
    "check_number",  # Wraps an operand of arithmetic whose static type is `any`.
    "check_value_limits",  # Wraps the value of a `let`.
    "check_shape",  # Wraps a computed output shape.
]


class Operation(Record):
    operator: Operator
    operands: tuple[Expression, ...]
    type: RuleType


class Call(Record):
    function: str
    """A key of `functions.FUNCTIONS`."""
    arguments: tuple[Expression, ...]
    type: RuleType


class Comprehension(Record):
    """`[element for variable in iterable if condition]`."""

    element: Expression
    variable: Variable
    iterable: Expression
    condition: Expression | None
    type: RuleType


type DefinitionPath = tuple[str | int, ...]


class DiagnosticContext(Record):
    """Where a statement comes from, and what to report if it fails."""

    path: DefinitionPath
    description: str
    references: Mapping[str, Expression]
    """Each `name` or `name.property` that the rule reads, in order of first use."""


type Statement = MatchShape | CheckDim | Assignment | Require | OutputShape


class DimBinding(Record):
    """What matching does with the sizes under one element of a shape pattern."""

    action: Literal["bind", "unify", "skip"]
    """Assign the sizes to `variable`, unify them with its current value, or ignore them."""
    variable: Variable
    """Its type is a list if the element is variadic."""


class MatchShape(Record):
    """Match each tensor of an input against a pattern. Skipped if a needed length is unknown."""

    shape: Variable
    port: Port
    bindings: tuple[DimBinding, ...]
    flexible_index: int | None
    """The variadic binding that takes the remaining dims. Other variadic lengths are known."""
    context: DiagnosticContext


class CheckDim(Record):
    """Require that the sizes bound for a pattern element such as `2 * N` equal its value."""

    shape: Variable
    port: Port
    actual: Variable
    expected: Expression
    context: DiagnosticContext


class Assignment(Record):
    variable: Variable
    value: Expression
    context: DiagnosticContext


class Require(Record):
    """Fail if the condition is False. UNKNOWN passes."""

    condition: Expression
    context: DiagnosticContext


class OutputShape(Record):
    position: int
    shape: Expression
    tensor_count: Expression | None
    """If set, the result is a list: `shape` for each value of TENSOR_INDEX below this count."""
    fallback: Variable | None
    """An input with the same pattern, whose shape is the result where `shape` is UNKNOWN."""
    context: DiagnosticContext


TENSOR_INDEX = Variable("tensor_index", 0, "i", INT)


class Program(Record):
    """All rules of one op on one target."""

    inputs: tuple[Port, ...]
    statements: tuple[Statement, ...]
    """In execution order. A `let` precedes its first use, and an unused one is left out."""
    dims: tuple[Variable, ...]
    """Every variable with the role "dim". Each is UNKNOWN until a statement binds it."""
    dim_origins: Mapping[str, str]
    """For each named dim, the name of the input that binds it first."""
    lets: Mapping[str, Assignment]
    """Every `let`, in definition order."""
    type_rules: Mapping[str, Assignment]
    """The dtype and format rules, by their text. They read no dims, lets, shapes or values."""
    element_bounds: Mapping[int, tuple[Expression, ...]]
    """By input position, the rules of `valid` in the order of `ElementBounds`, or UNKNOWN."""
    errors: tuple[tuple[DefinitionPath, str], ...]
    """Syntax and type errors. A program that has any must not be run."""


def iter_subexpressions(root: Expression) -> Iterator[Expression]:
    """Yield `root` and every expression inside it."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        match node:
            case Operation(operands=children) | Call(arguments=children):
                pending += children
            case Comprehension(element, _, iterable, condition):
                pending += filter(None, (element, iterable, condition))
