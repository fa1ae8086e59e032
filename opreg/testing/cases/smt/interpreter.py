"""Evaluates the rule AST on symbolic values."""

from opreg.infer.rules.nodes import (
    Assignment,
    Call,
    CheckDim,
    Comprehension,
    Constant,
    Expression,
    Operation,
    OutputShape,
    Require,
    Role,
    Variable,
)
from opreg.model.dims import UNKNOWN
from opreg.testing.cases.smt.operations import SymbolicOperations
from opreg.testing.cases.smt.symbolic_values import (
    SymbolicList,
    compare_values,
    filter_items,
    is_false,
    is_identical,
    is_true,
    list_alternatives,
    make_list,
    merge_values,
    select_value,
)
from opreg.testing.cases.smt.terms import Boolean, conjoin, disjoin, negate

_MAX_CHECKED_OUTPUTS = 5
_MAX_UNROLLED_ITEMS = 20_000
"""In all comprehensions of a contract. Further ones are left to the concrete check."""
_IDENTITY_OPERATORS = ("get_shape", "check_value_limits", "get_enum_spelling")


class SymbolicInterpreter:
    """Runs statements. `operations` collects the conditions under which they succeed.

    Attributes:
        values: The value of each variable, by role and position. A missing one is UNKNOWN.
    """

    def __init__(self, max_length: int) -> None:
        self.operations = SymbolicOperations(max_length)
        self.values: dict[tuple[Role, int], object] = {}
        self._unrolled_item_count = 0

    def execute(self, statement: Assignment | CheckDim | Require | OutputShape) -> None:
        operations = self.operations
        match statement:
            case Assignment(variable, value):
                self.values[variable.role, variable.position] = self.evaluate(value)
            case Require(condition):
                operations.require(negate(is_false(self.evaluate(condition))))
            case CheckDim(actual=actual, expected=expected):
                sizes = self.evaluate(actual)
                with operations.enter_path(negate(is_identical(sizes, UNKNOWN))):
                    operations.require_equal(sizes, self.evaluate(expected))
            case OutputShape(shape=shape, tensor_count=None):
                self.evaluate(shape)
            case OutputShape(shape=shape, tensor_count=tensor_count) if tensor_count:
                count = self.evaluate(tensor_count)
                operations.require(negate(is_false(operations.apply("less_equal", 0, count))))
                for index in range(_MAX_CHECKED_OUTPUTS):
                    self.values["tensor_index", 0] = index
                    self._evaluate_if(is_true(operations.apply("less", index, count)), shape)

    def encode_condition(self, expression: Expression) -> Boolean:
        """Return the condition that `expression` evaluates to True without an error."""
        holds = is_true(self.evaluate(expression))
        return conjoin(holds, self.operations.take_requirements())

    def evaluate(self, node: Expression) -> object:
        match node:
            case Constant(value):
                return value
            case Variable(role, position):
                return self.values.get((role, position), UNKNOWN)
            case Call(function, arguments):
                return self.operations.apply(function, *map(self.evaluate, arguments))
            case Comprehension() if self._unrolled_item_count > _MAX_UNROLLED_ITEMS:
                return UNKNOWN
            case Comprehension():
                return merge_values(
                    (guard, self._map_items(node, guard, items))
                    for guard, items in list_alternatives(self.evaluate(node.iterable))
                )
            case Operation("logical_and", (test, if_true)):
                return self._select_branch(test, if_true, Constant(False, node.type))
            case Operation("logical_or", (test, if_false)):
                return self._select_branch(test, Constant(True, node.type), if_false)
            case Operation("conditional", (test, if_true, if_false)):
                return self._select_branch(test, if_true, if_false)
        return self._apply_operator(node, list(map(self.evaluate, node.operands)))

    def _apply_operator(self, node: Operation, operands: list[object]) -> object:
        match node.operator:
            case "make_list":
                return make_list(operands)
            case "equal":
                return compare_values(*operands)
            case "is_none":
                return is_identical(operands[0], None)
            case "is_not_none":
                return negate(is_identical(operands[0], None))
            case "unknown_if_none":
                alternatives = list_alternatives(operands[0])
                return merge_values((g, UNKNOWN if v is None else v) for g, v in alternatives)
            case name if name in _IDENTITY_OPERATORS:
                return operands[0]
        return self.operations.apply(node.operator, *operands)

    def _evaluate_if(self, guard: Boolean, node: Expression) -> object:
        with self.operations.enter_path(guard):
            return UNKNOWN if guard is False else self.evaluate(node)

    def _select_branch(self, test: Expression, if_true: Expression, if_false: Expression) -> object:
        condition = self.evaluate(test)
        guards = (is_true(condition), is_false(condition))
        if (is_unknown := is_identical(condition, UNKNOWN)) is False:
            values = list(map(self._evaluate_if, guards, (if_true, if_false)))
            return select_value(guards[0], *values)
        # Under an unknown condition both branches run, and their errors are ignored.
        values = []
        for guard, branch in zip(guards, (if_true, if_false), strict=True):
            with self.operations.enter_path(guard):
                values.append(self.evaluate(branch))
        is_common = conjoin(is_unknown, is_true(compare_values(*values)))
        known = select_value(guards[1], values[1], values[0])
        return select_value(disjoin(is_common, negate(is_unknown)), known, UNKNOWN)

    def _map_items(self, node: Comprehension, guard: Boolean, items: object) -> object:
        if not isinstance(items, SymbolicList):
            self.operations.require(items is UNKNOWN or negate(guard))
            return UNKNOWN
        self._unrolled_item_count += len(list(items.iter_items()))
        results = []
        is_unknown: Boolean = False
        for is_kept, item in items.iter_items():
            self.values["loop", node.variable.position] = item
            if node.condition is not None:
                test = self._evaluate_if(conjoin(guard, is_kept), node.condition)
                is_unknown = disjoin(is_unknown, conjoin(is_kept, is_identical(test, UNKNOWN)))
                is_kept = conjoin(is_kept, is_true(test))
            results.append((is_kept, self._evaluate_if(conjoin(guard, is_kept), node.element)))
        if node.condition is None:
            return SymbolicList(items.length, tuple([result for _, result in results]))
        return select_value(is_unknown, UNKNOWN, filter_items(results))
