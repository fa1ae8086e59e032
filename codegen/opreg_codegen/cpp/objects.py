"""The second layer of the evaluator: declarations, conversions and constructors."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.arithmetic import EnumValue
from opreg_codegen.cpp.declarations import TEMPLATE_PARAMETER_PREFIX, FunctionDefinition
from opreg_codegen.cpp.errors import EVALUATION_ERRORS, CppError, locate_error
from opreg_codegen.cpp.lexer import Token
from opreg_codegen.cpp.nodes import ENUM_TYPE, Statement, Type, Variable
from opreg_codegen.cpp.overloads import deduce_types, select_overload
from opreg_codegen.cpp.parser import parse_expression, parse_type_argument
from opreg_codegen.cpp.scopes import Class, Function, NameResolver, Overloads, Scope
from opreg_codegen.cpp.stdlib import (
    MAP_TYPES,
    SEQUENCE_TYPES,
    SET_TYPES,
    elide_braces,
    make_enum_vector,
    make_vector,
)
from opreg_codegen.cpp.symbolic import Symbolic, cast_number
from opreg_codegen.cpp.values import (
    NUMBER_CLASSES,
    Instance,
    Map,
    NativeObject,
    Pointer,
    Reference,
    Set,
    TypedList,
    check_length,
    check_not_moved_from,
    copy_value,
    count_elements,
    decay_array_address,
    is_true,
    make_pair,
    make_pointer,
    reinterpret_pointer,
    require_number,
    require_string,
)

CALL_STEPS = 10
"""What a call or a loop iteration counts towards MAX_CPP_STEPS."""


class ObjectFactory(NameResolver):
    @abstractmethod
    def _execute(self, node: Statement, scope: Scope) -> object: ...

    def _declare_variable(
        self, variable: Variable, scope: Scope, source: Reference | None = None
    ) -> None:
        """Add `variable` to `scope`, initialized from `source` or else from its initializer."""
        if source is None and variable.initializer is not None:
            try:
                source = self._resolve_reference(variable.initializer, scope)
            except EVALUATION_ERRORS as error:
                raise locate_error(error, variable.line) from None
        if source is None:
            value = self._construct_value(variable.type, [], scope)
        else:
            check_not_moved_from(original := source.load())
            value = self._convert_value(original, variable.type, scope)
            if variable.type.is_reference and (value is original or _is_same_type(value, original)):
                self._bind_variable(variable, source, scope)
                return
        self._count_steps(count_elements(value))
        self._bind_variable(variable, Reference([copy_value(value)]), scope)

    def _bind_variable(self, variable: Variable, reference: Reference, scope: Scope) -> None:
        scope.references[variable.name] = reference
        if variable.bindings:
            parts = reference.load()
            keys = list(parts) if isinstance(parts, dict) else range(len(variable.bindings))
            for name, key in zip(variable.bindings, keys, strict=True):
                scope.references[name] = Reference(parts, key)

    def _bind_parameters(
        self,
        function: Function,
        arguments: list[Reference],
        template_arguments: Sequence[object] = (),
    ) -> Scope:
        """Return the scope of a call of `function`."""
        scope = function.scope.make_child()
        defaults = dict(function.template_parameters)
        for name, value in zip(defaults, template_arguments, strict=False):
            scope.references[name] = Reference([value])
        for index, parameter in enumerate(function.parameters):
            if parameter.type.is_pack:
                scope.references[parameter.name] = Reference([tuple(arguments[index:])])
                break
            argument = arguments[index] if index < len(arguments) else None
            for name, deduced in deduce_types(parameter.type, argument.load()) if argument else ():
                if name in defaults:
                    scope.references.setdefault(name, Reference([deduced]))
            self._declare_variable(_drop_dependent_length(parameter), scope, argument)
        for name, default in defaults.items():
            if default is not None:
                scope.references.setdefault(name, Reference([default]))
        return scope

    def _select_overload(self, overloads: Overloads, arguments: list[Reference]) -> Function | None:
        """Return the overload that a call selects, or None if none accepts `arguments`."""
        return select_overload(overloads, arguments, self._resolve_type, self._environment)

    def _resolve_type(self, declared: Type, scope: Scope) -> tuple[Type, Class | None]:
        """Return the type behind any alias, and its definition if it is a class of the code."""
        name = nodes.Name(0, declared.qualifiers, declared.name, ())
        reference = None if self._is_external_name(name) else self._find_name(name, scope)
        symbol = reference and reference.load()
        if isinstance(symbol, Type) and symbol.name != declared.name:
            is_pointer = declared.is_pointer or symbol.is_pointer
            return self._resolve_type(symbol._replace(is_pointer=is_pointer), scope)
        if not isinstance(symbol, Class):
            return declared, None
        return (
            (declared._replace(name=ENUM_TYPE), None)
            if symbol.table.is_enum
            else (declared, symbol)
        )

    # Conversions.

    def _convert_value(self, value: object, target: Type, scope: Scope) -> object:
        """Return the result of initializing a `target` from `value`, which may be a braced list."""
        if target.name == "auto" and not target.is_pointer:
            return value
        target, definition = self._resolve_type(target, scope)
        name, environment = target.name, self._environment
        if target.is_pointer:
            return self._convert_pointer(value, name)
        if (number_type := environment.number_types.get(name)) is not None:
            scalar = (value[0] if value else 0) if isinstance(value, list) else value
            if name == "bool":
                return is_true(scalar)
            return cast_number(require_number(scalar), number_type)
        if name.startswith(TEMPLATE_PARAMETER_PREFIX) and _is_arithmetic(value):
            raise ValueError(f"opreg cannot deduce the type of {name}")
        if name in ("pair", "tuple") and isinstance(value, list | dict):
            items = list(value.values() if isinstance(value, dict) else value)
            for index, argument in enumerate(target.arguments):
                items[index : index + 1] = [
                    self._make_converter(argument, scope)(items[index] if value else [])
                ]
            return items if name == "tuple" else make_pair(*items)
        if not isinstance(value, list) or name == "auto":
            return value
        if definition is not None:
            return self._make_instance(definition, [Reference([item]) for item in value])
        if name in SEQUENCE_TYPES and target.arguments:
            return self._make_sequence(value, target, scope)
        if name in environment.classes or name in environment.string_types:
            return self._construct_value(target, value, scope)
        if name in MAP_TYPES and not isinstance(value, Map):
            return self._make_map(value, target, scope)
        if name in SET_TYPES and not isinstance(value, Set):
            return self._make_set(value, target, scope)
        return value

    def _convert_pointer(self, value: object, pointee_name: str) -> object:
        if isinstance(value, list):  # An array decays to a pointer, and `{p}` is `p`.
            value = (
                Pointer(value, 0) if isinstance(value, TypedList) else value[0] if value else None
            )
        if isinstance(value, NativeObject | Instance):
            return make_pointer(value)
        if isinstance(value, Pointer) and pointee_name in self._environment.number_types:
            value = decay_array_address(value)
            return reinterpret_pointer(value, self._environment.number_types[pointee_name])
        return None if type(value) is int and value == 0 else value

    def _make_set(self, items: list[object], target: Type, scope: Scope) -> Set:
        if len(target.arguments) != 1:
            raise ValueError("opreg does not evaluate a set with a custom comparator")
        result = Set()
        result.convert_element = self._make_converter(target.arguments[0], scope)
        for item in elide_braces(items):
            self._count_steps(len(result))
            result.insert_element(item)
        return result

    def _make_converter(self, argument: list[Token], scope: Scope) -> Callable[[object], object]:
        """Return the conversion to the type that the template argument `argument` names."""
        return partial(self._convert_value, target=parse_type_argument(argument), scope=scope)

    def _make_map(self, pairs: list[object], target: Type, scope: Scope) -> Map:
        if len(target.arguments) > 2:
            raise ValueError("opreg does not evaluate a map with a custom comparator")
        result = Map()
        result.convert_element = self._make_converter(target.arguments[1], scope)
        result.make_default = partial(
            self._construct_value, parse_type_argument(target.arguments[1]), [], scope
        )
        for pair in pairs:
            self._count_steps(len(result))
            match pair:
                case [key, value] | {"first": key, "second": value}:
                    result.insert_pair(key, value)
                case _:
                    raise ValueError("each item of a map's initializer must be a pair")
        return result

    def _make_sequence(self, items: list[object], target: Type, scope: Scope) -> list[object]:
        element_type = parse_type_argument(target.arguments[0])
        length = self._evaluate_array_length(target, scope)
        if (
            is_enum := element_type.name in self._environment.enum_types
            and not element_type.is_pointer
        ):
            items = make_enum_vector(items)  # The common case needs no conversion of each item.
        else:
            if element_type.name in self._environment.number_types and not element_type.is_pointer:
                items = elide_braces(items)
            elif length not in (1, None) and len(items) == 1 and isinstance(items[0], list):
                items = items[0]  # The double braces of std::array.
            items = [self._convert_value(item, element_type, scope) for item in items]
        padding_count = max((length or 0) - len(items), 0)
        self._count_steps(padding_count)
        padding = [self._construct_value(element_type, [], scope) for _ in range(padding_count)]
        sequence = TypedList(items + padding)
        if not is_enum:
            sequence.convert_element = self._make_converter(target.arguments[0], scope)
        return sequence

    def _evaluate_array_length(self, target: Type, scope: Scope) -> int | None:
        if target.name != "array" or len(target.arguments) < 2:
            return None
        return check_length(self._evaluate(parse_expression(target.arguments[1]), scope))

    # Constructors.

    def _construct_value(self, target: Type, arguments: list[object], scope: Scope) -> object:
        """Return `target(arguments...)`."""
        target, definition = self._resolve_type(target, scope)
        name, environment = target.name, self._environment
        if target.is_pointer:
            return self._convert_pointer(arguments[0] if arguments else None, name)
        if definition is not None:
            return self._make_instance(definition, [Reference([value]) for value in arguments])
        if name == "vector":
            return self._make_vector(arguments, target, scope)
        if name in environment.classes:
            constructor = environment.classes[name]
            is_copy = len(arguments) == 1 and type(arguments[0]) is constructor
            return copy_value(arguments[0]) if is_copy else constructor(*arguments)
        if name in environment.string_types or name == "char":
            if arguments and isinstance(arguments[0], Symbolic):
                return arguments[0]
            return "".join(map(require_string, arguments))
        is_standard = name in (*SEQUENCE_TYPES, *MAP_TYPES, *SET_TYPES, "pair", "tuple", "auto")
        if not is_standard and name not in environment.number_types:
            raise ValueError(f"{name} is not defined in this file")
        return self._convert_value(
            arguments[0] if len(arguments) == 1 else arguments, target, scope
        )

    def _make_vector(self, arguments: list[object], target: Type, scope: Scope) -> object:
        match arguments:
            case [int(length)] if target.arguments:
                element_type = parse_type_argument(target.arguments[0])
                arguments = [length, self._construct_value(element_type, [], scope)]
        return self._convert_value(copy_value(make_vector(*arguments)), target, scope)

    def _make_instance(self, definition: Class, arguments: list[Reference]) -> Instance:
        """Construct an object of a class of the code, or initialize it as an aggregate."""
        table = definition.table
        original = arguments[0].load() if len(arguments) == 1 else None
        if isinstance(original, Instance) and original.definition.table is table:
            return original
        self._count_steps(CALL_STEPS)
        instance = Instance(definition)
        if table.name in table.symbols:
            self._initialize_fields(definition, instance, [])
            self._run_constructor(definition, instance, arguments)
        else:
            self._initialize_fields(definition, instance, arguments)
        return instance

    def _initialize_fields(
        self, definition: Class, instance: Instance, sources: list[Reference]
    ) -> None:
        table, bases = definition.table, self._get_bases(definition)
        if len(bases) != len(table.bases) or (bases and sources):
            raise ValueError(f"opreg does not evaluate the base classes of {table.name}")
        for base in bases:
            self._initialize_fields(base, instance, [])
        fields = [member for member in table.get_variables() if not member.type.is_static]
        if len(sources) > len(fields):
            raise ValueError(
                f"{table.name} has {len(fields)} fields, got {len(sources)} initializers"
            )
        scope = self._get_class_scope(definition, instance)
        for field, source in zip_longest(fields, sources):
            if field.type.is_reference and source is None:
                instance[field.name] = None  # A member initializer binds it.
            else:
                self._set_field(instance, field, source, scope)

    def _set_field(
        self, instance: Instance, field: Variable, source: Reference | None, scope: Scope
    ) -> None:
        self._declare_variable(field, inner := scope.make_child(), source)
        reference = inner.references[field.name]
        instance[field.name] = None if field.type.is_reference else reference.load()
        if field.type.is_reference:
            instance.aliases[field.name] = reference
        scope.references[field.name] = instance.aliases.get(field.name) or Reference(
            instance, field.name
        )

    def _run_constructor(
        self, definition: Class, this: NativeObject | Instance, arguments: list[Reference]
    ) -> None:
        class_scope, name = self._get_class_scope(definition, this), definition.table.name
        overloads = Overloads(
            self._parse_function(symbol, name, class_scope)
            for symbol in definition.table.symbols.get(name, ())
            if isinstance(symbol, FunctionDefinition)
        )
        if (constructor := self._select_overload(overloads, arguments)) is None:
            if arguments or isinstance(this, NativeObject):
                raise ValueError(f"the constructor of {name} is not in this file")
            return  # It is defaulted.
        scope = self._bind_parameters(constructor, arguments)
        initializers = {member.name: member for member in constructor.member_initializers}
        for base in self._get_bases(definition):
            member = initializers.get(base.table.name)
            if member is not None or isinstance(this, Instance):
                self._run_constructor(base, this, self._resolve_initializer(member, scope))
        for field in definition.table.get_variables():
            if field.name in initializers:
                self._run_member_initializer(
                    initializers[field.name], field, this, class_scope, scope
                )
        if name in initializers:
            self._run_constructor(
                definition, this, self._resolve_initializer(initializers[name], scope)
            )
        self._execute(constructor.body, scope)

    def _resolve_initializer(self, member: Variable | None, scope: Scope) -> list[Reference]:
        """Evaluate the arguments of a member initializer."""
        match member and member.initializer:
            case nodes.Construction(arguments=arguments) | nodes.InitializerList(items=arguments):
                return [self._resolve_reference(argument, scope) for argument in arguments]
        return []

    def _run_member_initializer(
        self, member: Variable, field: Variable, this: object, class_scope: Scope, scope: Scope
    ) -> None:
        if not isinstance(this, Instance):
            raise CppError(member.line, f"opreg does not evaluate the initializer of {member.name}")
        sources = self._resolve_initializer(member, scope)
        if not field.type.is_reference:
            value: object = [source.load() for source in sources]
            if isinstance(member.initializer, nodes.Construction):
                value = self._construct_value(field.type, [s.load() for s in sources], scope)
            sources = [Reference([value])]
        self._set_field(this, field, sources[0], class_scope)


def _is_arithmetic(value: object) -> bool:
    """Return whether `value` is a number whose type can affect the result of an operator."""
    return isinstance(value, NUMBER_CLASSES) and not isinstance(value, bool | EnumValue)


def _is_same_type(converted: object, original: object) -> bool:
    """Return whether a conversion only rebuilt a container, so that a reference binds to it."""
    return isinstance(original, list | dict) and type(converted) is type(original)


def _drop_dependent_length(parameter: Variable) -> Variable:
    """Make an array whose length is a template parameter take the length of its argument."""
    match parameter.type:
        case Type("array", (element, [length])) if length.text.startswith(
            TEMPLATE_PARAMETER_PREFIX
        ):
            return parameter._replace(type=parameter.type._replace(arguments=(element,)))
    return parameter
