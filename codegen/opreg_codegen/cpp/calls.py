"""The fourth layer of the evaluator: calls of functions and methods."""

from collections.abc import Sequence
from functools import partial

from opreg.model.limits import MAX_NESTING
from opreg.support.messages import truncate_repr
from opreg_codegen.cpp import nodes, stdlib, values
from opreg_codegen.cpp.arithmetic import TYPE_NAMES
from opreg_codegen.cpp.declarations import TEMPLATE_PARAMETER_PREFIX
from opreg_codegen.cpp.environment import ExternalFunction
from opreg_codegen.cpp.errors import EVALUATION_ERRORS, ExecutionError, locate_error
from opreg_codegen.cpp.lexer import Token
from opreg_codegen.cpp.nodes import Expression, Type
from opreg_codegen.cpp.objects import CALL_STEPS
from opreg_codegen.cpp.parser import parse_expression, parse_type_argument
from opreg_codegen.cpp.scopes import Class, Function, Overloads, Scope
from opreg_codegen.cpp.statements import StatementExecutor
from opreg_codegen.cpp.strings import STRING_MUTATORS
from opreg_codegen.cpp.symbolic import Symbolic
from opreg_codegen.cpp.values import (
    Instance,
    NativeCall,
    NativeFunction,
    NativeObject,
    Reference,
    copy_value,
    count_elements,
)

_CASTS = frozenset({"static_cast", "reinterpret_cast", "const_cast"})
_CONTAINER_TYPES = frozenset({*stdlib.SEQUENCE_TYPES, *stdlib.SET_TYPES, *stdlib.MAP_TYPES, "pair"})


class CallDispatcher(StatementExecutor):
    last_return_line = 0
    """The line of the `return` statement that was executed last."""

    def _resolve_call(self, node: nodes.Call, scope: Scope) -> Reference:
        """Evaluate a call. The result is an lvalue if the callee returns a reference."""
        callee = node.callee
        if isinstance(callee, nodes.Member):
            result = self._call_method(callee, node, scope)
        elif isinstance(callee, nodes.Name):
            result = self._call_named_function(callee, node, scope)
        else:
            function = self._evaluate(callee, scope)
            result = self._call_function(function, self._resolve_arguments(node.arguments, scope))
        return result if isinstance(result, Reference) else Reference([result])

    def _resolve_arguments(self, arguments: list[Expression], scope: Scope) -> list[Reference]:
        references: list[Reference] = []
        for argument in arguments:
            if type(argument) is nodes.Unary and argument.operator == "...":
                if not isinstance(pack := self._evaluate(argument.operand, scope), tuple):
                    raise ValueError("opreg only expands a parameter pack that stands alone")
                references += pack
            else:
                references.append(self._resolve_reference(argument, scope))
        return references

    def _evaluate_template_argument(self, tokens: list[Token], scope: Scope) -> object:
        """Return a `Type`, or the value of a constant."""
        declared = parse_type_argument(tokens)
        symbol = self._find_name(nodes.Name(0, declared.qualifiers, declared.name, ()), scope)
        is_constant = tokens[0].kind == "number" or declared.name in self._environment.constants
        if is_constant or (symbol and not isinstance(symbol.load(), Type | Class)):
            return self._evaluate(parse_expression(tokens), scope)
        return self._resolve_type(declared, scope)[0]

    def _get_type_names(self, arguments: Sequence[list[Token]], scope: Scope) -> list[str]:
        """Return explicit template arguments as text, with one name for each arithmetic type."""
        names = []
        for tokens in filter(None, arguments):
            argument = self._evaluate_template_argument(tokens, scope)
            name = argument.name if isinstance(argument, Type) else str(argument)
            if name.startswith(TEMPLATE_PARAMETER_PREFIX):
                raise ValueError(f"opreg cannot deduce the type of {name}")
            names.append(TYPE_NAMES.get(self._environment.number_types.get(name, str), name))
        return names

    # Functions.

    def _call_named_function(self, callee: nodes.Name, call: nodes.Call, scope: Scope) -> object:
        name, environment = callee.identifier, self._environment
        if name in _CASTS:
            [target_tokens], [operand] = callee.template_arguments, call.arguments
            return self._convert_value(
                self._evaluate(operand, scope), parse_type_argument(target_tokens), scope
            )
        if name == "move" and len(call.arguments) == 1:
            return self._move_value(self._resolve_reference(call.arguments[0], scope))
        external = environment.find_function(name)
        if isinstance(external, NativeFunction) and external.is_logging:
            arguments = [self._resolve_log_argument(argument, scope) for argument in call.arguments]
            return self._call_external_function(external, callee, arguments, scope)
        is_external = external is not None and self._is_external_name(callee)
        declared = None if is_external else self._find_name(callee, scope)
        if declared is None and external is None and not self._is_external_type(name):
            this = self._look_up("this", scope)
            if isinstance(this, NativeObject) and (
                name in this.ignored_methods or this.has_method(name)
            ):
                return self._call_external_method(Reference([this]), name, call, scope)
            if (declared := self._find_linked_function(name, scope)) is None:
                raise ValueError(f"{name} is not defined in this file")
        arguments = self._resolve_arguments(call.arguments, scope)
        function = declared.load() if declared else external
        if isinstance(function, Overloads):
            if (selected := self._select_overload(function, arguments)) or external is None:
                explicit = [
                    self._evaluate_template_argument(a, scope)
                    for a in callee.template_arguments
                    if a
                ]
                return self._call_overload(selected, arguments, explicit)
            function = external
        if callable(function) or isinstance(function, NativeFunction):
            return self._call_external_function(function, callee, arguments, scope)
        if isinstance(function, Class) and not function.table.is_enum:
            return self._make_instance(function, arguments)
        target = Type(name, callee.template_arguments, qualifiers=callee.qualifiers)
        return self._construct_value(target, [argument.load() for argument in arguments], scope)

    def _is_external_type(self, name: str) -> bool:
        environment = self._environment
        return (
            name in _CONTAINER_TYPES
            or name in environment.number_types
            or name in environment.string_types
            or name in environment.classes
        )

    def _resolve_log_argument(self, argument: Expression, scope: Scope) -> Reference:
        call_depth = self._call_depth
        try:
            return self._resolve_reference(argument, scope)
        except EVALUATION_ERRORS:
            self._call_depth = call_depth
            return Reference(["?"])

    def _call_function(self, function: object, arguments: list[Reference], line: int = 0) -> object:
        """Call a function that is a value: a lambda, or the name of a function."""
        if isinstance(function, Overloads):
            result = self._call_overload(self._select_overload(function, arguments), arguments)
        elif callable(function) or isinstance(function, NativeFunction):
            callee = nodes.Name(line, (), "", ())
            result = self._call_external_function(function, callee, arguments, self._global_scope)
        else:
            raise ValueError(f"{truncate_repr(function)} is not a function")
        return result.load() if isinstance(result, Reference) else result

    def _call_overload(
        self,
        function: Function | None,
        arguments: list[Reference],
        template_arguments: Sequence[object] = (),
    ) -> object:
        if function is None:
            raise ValueError(
                f"no overload of the function accepts these {len(arguments)} arguments"
            )
        self._count_steps(CALL_STEPS)
        self._call_depth += 1
        if self._call_depth > MAX_NESTING:
            raise ExecutionError(f"calls are nested more than {MAX_NESTING} deep")
        scope = self._bind_parameters(function, arguments, template_arguments)
        jump = self._execute(function.body, scope)
        self._call_depth -= 1
        if jump is None or jump.value is None:
            return None
        self.last_return_line = jump.line
        if function.result_type is not None and function.result_type.is_reference:
            return jump.value
        values.check_not_moved_from(result := jump.value.load())
        return self._convert_value(result, function.result_type or nodes.AUTO, scope)

    def _call_external_function(
        self,
        function: ExternalFunction,
        callee: nodes.Name,
        arguments: list[Reference],
        scope: Scope,
    ) -> object:
        argument_values = [argument.load() for argument in arguments]
        for value in argument_values:
            values.check_not_moved_from(value)
        if not isinstance(function, NativeFunction):
            return function(*argument_values)
        type_names = self._get_type_names(callee.template_arguments, scope)
        call_function = partial(self._call_function, line=callee.line)
        return function.implementation(
            NativeCall(callee.identifier, callee.line, type_names, arguments, call_function)
        )

    def _move_value(self, source: Reference) -> object:
        values.check_not_moved_from(original := source.load())
        moved = original if isinstance(original, NativeObject) else copy_value(original)
        self._count_steps(count_elements(moved))
        source.store(values.mark_moved_from(original))
        return moved

    # Methods.

    def _call_method(self, callee: nodes.Member, call: nodes.Call, scope: Scope) -> object:
        reference = self._resolve_owner(callee, scope)
        owner, method = reference.load(), None
        if isinstance(owner, Instance):
            method = self._find_member(callee.name, self._get_class_scope(owner.definition, owner))
        elif isinstance(owner, NativeObject) and owner is self._look_up("this", scope):
            method = self._find_member(callee.name, scope)
        elif isinstance(owner, dict) and callee.name in owner:  # A pointer to a function.
            method = Reference(owner, callee.name)
        if method is None:
            return self._call_external_method(reference, callee.name, call, scope)
        arguments = self._resolve_arguments(call.arguments, scope)
        if not isinstance(overloads := method.load(), Overloads):
            return self._call_function(overloads, arguments, callee.line)
        explicit = [self._evaluate_template_argument(a, scope) for a in callee.template_arguments]
        return self._call_overload(self._select_overload(overloads, arguments), arguments, explicit)

    def _resolve_owner(self, member: nodes.Member, scope: Scope) -> Reference:
        """Return the object before `.` or `->`."""
        reference = self._resolve_reference(member.owner, scope)
        owner = reference.load()
        if owner is None:
            raise ExecutionError(f"{member.name} is accessed through a null pointer")
        values.check_not_moved_from(owner)
        return owner.dereference() if isinstance(owner, values.Pointer) else reference

    def _call_external_method(
        self, reference: Reference, name: str, call: nodes.Call, scope: Scope
    ) -> object:
        """Call a method of a native object, a string or a container."""
        owner, callee = reference.load(), call.callee
        if isinstance(owner, NativeObject) and name in owner.ignored_methods:
            return owner
        arguments = [self._evaluate(argument, scope) for argument in call.arguments]
        self._count_steps(count_elements(arguments))
        line = callee.line  # In a chain of calls, this is later than `call.line`.
        try:
            if isinstance(owner, NativeObject):
                if isinstance(callee, nodes.Member) and callee.template_arguments:
                    arguments += self._get_type_names(callee.template_arguments, scope)
                return owner.call_method(name, arguments, line)
            if isinstance(owner, str) and name in STRING_MUTATORS:
                reference.store(text := STRING_MUTATORS[name](owner, *arguments))
                values.check_length(len(text))
                return reference
            if isinstance(owner, Symbolic):  # It stands for a string that is not known.
                return owner if name == "c_str" else owner.__index__()
            if (method := stdlib.find_method(owner, name)) is None:
                raise ValueError(f"opreg does not evaluate the method {name}")
            return method(owner, *arguments)
        except EVALUATION_ERRORS as error:
            raise locate_error(error, line) from None
