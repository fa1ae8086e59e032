"""The last layer of the evaluator: expressions and the public entry points."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import ClassVar

from opreg.model.limits import MAX_CPP_STEPS
from opreg.support.messages import format_suggestion
from opreg_codegen.cpp import nodes, values
from opreg_codegen.cpp.arithmetic import (
    STRUCT_CODES,
    EnumValue,
    NumberType,
    SizeType,
    apply_unary_operator,
    get_common_type,
)
from opreg_codegen.cpp.calls import CallDispatcher
from opreg_codegen.cpp.declarations import Namespace
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.errors import (
    EVALUATION_ERRORS,
    CppError,
    CppExecutionError,
    ExecutionError,
    locate_error,
)
from opreg_codegen.cpp.literals import parse_number, parse_string
from opreg_codegen.cpp.nodes import Expression, Type
from opreg_codegen.cpp.parser import parse_expression, parse_type_argument
from opreg_codegen.cpp.scopes import Function, Overloads, Scope
from opreg_codegen.cpp.strings import ConsoleStream
from opreg_codegen.cpp.symbolic import Symbolic, cast_number, get_number_type
from opreg_codegen.cpp.values import (
    NUMBER_CLASSES,
    Instance,
    Map,
    NativeObject,
    Pointer,
    Reference,
    Set,
    apply_operator,
    copy_value,
    count_elements,
    is_true,
    require_number,
)

_ACCESSORS = ("Get", "Is", "size", "at", "front", "back", "empty")
"""The prefixes of methods that are taken to have no side effect."""
_PURE_FUNCTIONS = (
    "static_cast",
    "min",
    "max",
    "abs",
    "ceil",
    "floor",
    "Ceil",
    "Floor",
    "numeric_limits",
)


class Evaluator(CallDispatcher):
    """Interprets the code of one translation unit.

    Args:
        tokens: The preprocessed tokens of the unit.
        environment: What its unread headers declare.
        linker: Finds the functions that the unit calls and does not define.

    The public methods raise `CppError` for code that is invalid or unsupported.
    """

    def construct_object(
        self, class_name: str, this: NativeObject, arguments: list[object], line: int
    ) -> None:
        """Run the constructor of the file's class `class_name`, whose base `this` implements."""
        with self._enter_evaluation(line):
            self._initialize_globals()
            definition = self._resolve_type(Type(class_name), self._global_scope)[1]
            if definition is None:
                raise ValueError(f"{class_name} is not a class of this file")
            self._run_constructor(definition, this, [Reference([value]) for value in arguments])

    def evaluate_expression(self, node: Expression, namespace: Namespace = ()) -> object:
        """Evaluate `node` at the scope of `namespace`, with `step_count` from zero."""
        self._step_count, self._max_step_count = 0, MAX_CPP_STEPS
        with self._enter_evaluation(node.line):
            return self._evaluate(node, self._global_scope._replace(namespace=namespace))

    def run_function(
        self,
        function: Expression,
        namespace: Namespace,
        arguments: list[object],
        max_step_count: int = MAX_CPP_STEPS,
    ) -> object:
        """Call the function that the expression `function` names, as a new process would.

        Global variables start at their initial values, and `step_count` at zero.
        """
        self._static_variables.clear()
        self._step_count, self._max_step_count = 0, max_step_count
        with self._enter_evaluation(function.line):
            callee = self._evaluate(function, self._global_scope._replace(namespace=namespace))
            references = [Reference([value]) for value in arguments]
            return self._call_function(callee, references, function.line)

    @property
    def step_count(self) -> int:
        """The work that evaluation has taken so far."""
        return self._step_count

    @contextmanager
    def _enter_evaluation(self, line: int) -> Iterator[None]:
        self._call_depth = 0
        try:
            yield
        except RecursionError:
            raise CppError(line, "the code is nested too deeply to evaluate") from None
        except EVALUATION_ERRORS as error:
            raise locate_error(error, line) from None

    def _initialize_globals(self) -> None:
        """Initialize all globals in order if one could modify another. Otherwise they are lazy."""
        side_effecting = self.file_table.find_side_effecting_variables()
        for variable in self.file_table.get_variables() if side_effecting else ():
            try:
                namespace = self.file_table.namespaces[id(variable)]
                self._find_reference(variable.name, self._global_scope, namespace)
            except EVALUATION_ERRORS as error:
                if variable.name in side_effecting:
                    raise locate_error(error, variable.line) from None

    # Expressions.

    def _evaluate(self, node: Expression, scope: Scope) -> object:
        self._step_count += 1
        try:
            value = self._EVALUATORS[type(node)](self, node, scope)
            if isinstance(value, list):
                values.check_not_moved_from(value)
        except EVALUATION_ERRORS as error:
            raise locate_error(error, node.line) from None
        return value

    def _evaluate_lvalue(self, node: Expression, scope: Scope) -> object:
        return self._resolve_reference(node, scope).load()

    def _evaluate_unparsed(self, node: nodes.Unparsed, scope: Scope) -> object:
        raise ValueError(node.message)

    def _evaluate_number(self, node: nodes.NumberLiteral, scope: Scope) -> object:
        return parse_number(node.text)

    def _evaluate_string(self, node: nodes.StringLiteral, scope: Scope) -> object:
        return b"".join(map(parse_string, node.texts)).decode(errors="surrogateescape")

    def _evaluate_constant_list(self, node: nodes.ConstantList, scope: Scope) -> object:
        return list(_look_up_constants(node.text, self._environment))

    def _evaluate_initializer_list(self, node: nodes.InitializerList, scope: Scope) -> object:
        items = [self._evaluate(item, scope) for item in node.items]
        self._count_steps(count_elements(items))
        return items

    def _evaluate_conversion(self, node: nodes.Conversion, scope: Scope) -> object:
        return self._convert_value(self._evaluate(node.operand, scope), node.type, scope)

    def _evaluate_construction(self, node: nodes.Construction, scope: Scope) -> object:
        arguments = [self._evaluate(argument, scope) for argument in node.arguments]
        return self._construct_value(node.type, arguments, scope)

    def _evaluate_name(self, node: nodes.Name, scope: Scope) -> object:
        if not node.template_arguments:
            return self._resolve_name(node, scope).load()
        if node.identifier == "is_same::value":
            left, right = self._get_type_names(node.template_arguments, scope)
            if "auto" in (left, right):
                raise ValueError("opreg only compares the types of numbers")
            return left == right
        if node.identifier != "sizeof":
            return self._resolve_name(node, scope).load()
        [tokens] = node.template_arguments
        declared = self._resolve_type(parse_type_argument(tokens), scope)[0]
        if declared.name in self._environment.number_types and not declared.is_pointer:
            return SizeType(_get_byte_count(self._environment.number_types[declared.name](0)))
        return SizeType(_get_byte_count(self._evaluate(parse_expression(tokens), scope)))

    def _evaluate_unary(self, node: nodes.Unary, scope: Scope) -> object:
        if node.operator == "&":
            return self._resolve_reference(node.operand, scope).get_address()
        if node.operator == "*":
            return self._resolve_reference(node, scope).load()
        operand = self._evaluate(node.operand, scope)
        if node.operator == "!":
            return not is_true(operand)
        if isinstance(number := require_number(operand), Symbolic):
            return apply_operator(
                *(("^", -1) if node.operator == "~" else (node.operator, 0)), number
            )
        return apply_unary_operator(node.operator, number)

    def _evaluate_binary(self, node: nodes.Binary, scope: Scope) -> object:
        match node:
            case nodes.Binary(
                operator="/",
                left=nodes.Name(identifier="sizeof", template_arguments=[array]),
                right=nodes.Name(identifier="sizeof"),
            ) if isinstance(items := self._evaluate(parse_expression(array), scope), list):
                return SizeType(len(items))
        left = self._evaluate(node.left, scope)
        if node.operator in ("&&", "||"):
            is_decided = is_true(left) == (node.operator == "||")
            return (
                node.operator == "||" if is_decided else is_true(self._evaluate(node.right, scope))
            )
        if isinstance(left, ConsoleStream):
            self._resolve_log_argument(node.right, scope)
            return left
        right = self._evaluate(node.right, scope)
        return right if node.operator == "," else apply_operator(node.operator, left, right)

    def _evaluate_assignment(self, node: nodes.Assignment, scope: Scope) -> object:
        value = self._evaluate(node.value, scope)
        target = self._resolve_reference(node.target, scope)
        old = target.load()
        new = apply_operator(node.operator, old, value) if node.operator else value
        self._count_steps(count_elements(new))
        if isinstance(old, NUMBER_CLASSES) and not isinstance(new, str):
            scalar = (new[0] if new else 0) if isinstance(new, list) else new
            target.store(cast_number(require_number(scalar), get_number_type(old)))
        elif old is None or isinstance(old, Pointer):
            target.store(self._convert_pointer(new, "void"))
        elif isinstance(old, NativeObject):
            old.assign(new, target)
        elif isinstance(old, Instance) and isinstance(new, list):
            target.store(self._make_instance(old.definition, [Reference([item]) for item in new]))
        elif isinstance(old, dict) and isinstance(new, list):
            target.store(copy_value(values.make_pair(*new)))
        elif isinstance(old, Map | Set) and type(new) is not type(old):
            raise ValueError("opreg does not assign a braced list to a map or a set")
        elif isinstance(old, list) and isinstance(new, list) and not isinstance(old, Map):
            # In place, as pointers into the container share only the list.
            old[:] = [values.make_element(old, item) for item in new]
        else:
            target.store(copy_value(new))
        return old if node.is_postfix else target.load()

    def _evaluate_lambda(self, node: nodes.Lambda, scope: Scope) -> object:
        closure, enclosing = scope.make_child(), scope
        copied_names = [name for name in node.captures if name.isidentifier()]
        while "=" in node.captures and enclosing.table is None and enclosing.parent is not None:
            copied_names += enclosing.references
            enclosing = enclosing.parent
        for name in copied_names:
            if name != "this" and f"&{name}" not in node.captures:
                closure.references[name] = Reference([copy_value(self._look_up(name, scope))])
        return Overloads([Function(node.parameters, node.result_type, node.body, closure)])

    # Lvalues.

    def _resolve_reference(self, node: Expression, scope: Scope) -> Reference:
        try:
            match node:
                case nodes.Name(template_arguments=()):
                    return self._resolve_name(node, scope)
                case nodes.Call():
                    return self._resolve_call(node, scope)
                case nodes.Member():
                    return self._resolve_member(node, scope)
                case nodes.Subscript():
                    return self._resolve_subscript(node, scope)
                case nodes.Conditional():
                    return self._resolve_conditional(node, scope)
                case nodes.Unary(operator="*"):
                    return _dereference(self._evaluate(node.operand, scope))
        except EVALUATION_ERRORS as error:
            raise locate_error(error, node.line) from None
        return Reference([self._evaluate(node, scope)])

    def _resolve_subscript(self, node: nodes.Subscript, scope: Scope) -> Reference:
        container, key = self._evaluate(node.container, scope), self._evaluate(node.key, scope)
        if isinstance(container, NativeObject):
            return container.get_item(key, node.line)
        if container is None or isinstance(container, Pointer):
            return _dereference(container and apply_operator("+", container, key))
        if not isinstance(container, Map):
            return values.get_element_reference(container, key)
        if container.make_default and not container.has_key(key):
            container.insert_pair(key, container.make_default())
        return Reference(container.get_pair(key), "second")

    def _resolve_member(self, node: nodes.Member, scope: Scope) -> Reference:
        owner = self._resolve_owner(node, scope).load()
        if isinstance(owner, Instance) and node.name in owner.aliases:
            return owner.aliases[node.name]
        if isinstance(owner, dict) and node.name in owner:
            return Reference(owner, node.name)
        is_this = isinstance(owner, NativeObject | Instance) and owner is self._look_up(
            "this", scope
        )
        if is_this and (reference := self._find_member(node.name, scope)):
            return reference
        if isinstance(owner, NativeObject) and node.name in self._environment.constants:
            return Reference([self._environment.constants[node.name]])  # A static member.
        raise ValueError(f"opreg does not know the member {node.name}")

    def _resolve_conditional(self, node: nodes.Conditional, scope: Scope) -> Reference:
        """Evaluate `?:`. A number is converted to the common type of the two operands."""
        selected, other = node.if_true, node.if_false
        if not is_true(self._evaluate(node.condition, scope)):
            selected, other = other, selected
        reference = self._resolve_reference(selected, scope)
        value = reference.load()
        if not isinstance(value, NUMBER_CLASSES):
            return reference
        own_type = get_number_type(value)
        if (
            own_type in (bool, EnumValue, str)
            or (other_type := self._infer_type(other, scope)) is own_type
        ):
            return reference
        return Reference([cast_number(value, get_common_type(own_type, other_type))])

    def _infer_type(self, node: Expression, scope: Scope) -> NumberType:
        """Return the type of the number `node`, which C++ does not evaluate."""
        match node:
            case (
                nodes.Conditional(if_true=left, if_false=right)
                | nodes.Binary(operator="+" | "-" | "*" | "/" | "%", left=left, right=right)
            ):
                return get_common_type(
                    self._infer_type(left, scope), self._infer_type(right, scope)
                )
            case nodes.Call(callee=nodes.Name() as callee):
                if number_type := self._get_result_type(callee, scope):
                    return number_type
        if not _is_pure(node):
            raise ValueError("opreg cannot tell the type of a number beside a call in `?:`")
        with suppress(CppExecutionError):
            return get_number_type(require_number(self._evaluate(node, scope)))
        return int  # The condition guards an invalid read. The other operand gives the type.

    def _get_result_type(self, callee: nodes.Name, scope: Scope) -> NumberType | None:
        """Return the declared arithmetic result type of a function or a cast, if it has one."""
        reference = self._find_name(callee, scope)
        if reference and isinstance(overloads := reference.load(), Overloads):
            declared = [function.result_type or nodes.AUTO for function in overloads]
        elif callee.identifier == "static_cast":
            declared = [parse_type_argument(callee.template_arguments[0])]
        else:
            declared = [Type(callee.identifier)]
        name, *others = {self._resolve_type(result, scope)[0].name for result in declared}
        return None if others else self._environment.number_types.get(name)

    _EVALUATORS: ClassVar[dict[type, Callable[..., object]]] = {
        **dict.fromkeys(
            [nodes.Member, nodes.Subscript, nodes.Conditional, nodes.Call], _evaluate_lvalue
        ),
        nodes.Name: _evaluate_name,
        nodes.NumberLiteral: _evaluate_number,
        nodes.StringLiteral: _evaluate_string,
        nodes.ConstantList: _evaluate_constant_list,
        nodes.InitializerList: _evaluate_initializer_list,
        nodes.Unary: _evaluate_unary,
        nodes.Binary: _evaluate_binary,
        nodes.Assignment: _evaluate_assignment,
        nodes.Conversion: _evaluate_conversion,
        nodes.Construction: _evaluate_construction,
        nodes.Lambda: _evaluate_lambda,
        nodes.Unparsed: _evaluate_unparsed,
    }


def _is_pure(node: Expression) -> bool:
    """Return whether evaluating `node` certainly has no side effect."""
    operands: list[Expression]
    match node:
        case nodes.Name() | nodes.NumberLiteral() | nodes.StringLiteral():
            return True
        case (
            nodes.Member(owner=operand)
            | nodes.Unary(operand=operand)
            | nodes.Conversion(operand=operand)
        ):
            operands = [operand]
        case nodes.Binary(left=left, right=right) | nodes.Subscript(container=left, key=right):
            operands = [left, right]
        case nodes.Conditional():
            operands = [node.condition, node.if_true, node.if_false]
        case nodes.Call(callee=nodes.Member(_, owner, name)) if name.startswith(_ACCESSORS):
            operands = [owner, *node.arguments]
        case nodes.Call(callee=nodes.Name(identifier=name)) if name.startswith(_PURE_FUNCTIONS):
            operands = node.arguments
        case _:
            return False
    return all(map(_is_pure, operands))


def _dereference(value: object) -> Reference:
    if value is None:
        raise ExecutionError("a null pointer is dereferenced")
    if isinstance(value, Pointer):
        return value.dereference()
    if isinstance(value, list | str):  # An array, or a C string.
        return values.get_element_reference(value, 0)
    return Reference([value])  # An object that stands for its own address.


def _get_byte_count(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_get_byte_count, value))
    if (code := STRUCT_CODES.get(get_number_type(value))) is None:
        raise ValueError("opreg only evaluates sizeof for numbers and their arrays")
    return struct.calcsize(code)


@lru_cache(maxsize=1024)
def _look_up_constants(text: str, environment: Environment) -> tuple[object, ...]:
    """Return the values in the text of a `constant_list` token."""
    constants, items = environment.constants, []
    for qualifier, name in re.findall(r"((?:\w+::)*)(\w+)", text):
        if name not in constants:
            raise ValueError(
                f"{qualifier}{name} does not exist{format_suggestion(name, constants)}"
            )
        items.append(constants[name])
    return tuple(items)
