"""The first layer of the evaluator: scopes and name lookup."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opreg.model.limits import MAX_CPP_STEPS
from opreg.support.messages import format_suggestion
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.declarations import (
    FunctionDefinition,
    Namespace,
    Symbol,
    SymbolTable,
    TemplateParameters,
    index_declarations,
)
from opreg_codegen.cpp.environment import Environment
from opreg_codegen.cpp.errors import ExecutionError
from opreg_codegen.cpp.lexer import Token
from opreg_codegen.cpp.nodes import AUTO, Expression, Statement, Type, Variable
from opreg_codegen.cpp.parser import Parser
from opreg_codegen.cpp.values import Instance, Reference, copy_value

type Linker = Callable[[str], Iterator[SymbolTable]]
"""Yields the other translation units that may define a name."""


class Scope(NamedTuple):
    references: dict[str, Reference]
    parent: Scope | None = None
    table: SymbolTable | None = None
    """For a class or a file, the symbols that are bound on first use."""
    namespace: Namespace = ()

    def make_child(self) -> Scope:
        return Scope({}, self, None, self.namespace)

    def get_file_scope(self) -> Scope:
        return self if self.parent is None else self.parent.get_file_scope()


class Class(NamedTuple):
    """The value of the name of a class or an enum."""

    table: SymbolTable
    scope: Scope
    """The scope of its declaration."""


class Function(NamedTuple):
    """A function, method or lambda, with the scope that it closes over."""

    parameters: list[Variable]
    result_type: Type | None
    body: Statement
    scope: Scope
    member_initializers: tuple[Variable, ...] = ()
    template_parameters: TemplateParameters = ()


class Overloads(tuple[Function, ...]):
    """The value of a function's name, or of a lambda."""


class NameResolver(ABC):
    def __init__(
        self, tokens: list[Token], environment: Environment, linker: Linker | None = None
    ) -> None:
        self.file_table = index_declarations(tokens)
        self._environment = environment
        self._linker = linker
        self._global_scope = Scope({}, None, self.file_table)
        self._linked_scopes: dict[SymbolTable, Scope] = {}
        self._parsed_functions: dict[int, Function] = {}
        self._local_tables: dict[int, SymbolTable] = {}
        self._class_scopes: dict[tuple[SymbolTable, object], Scope] = {}
        self._constants: dict[int, Reference] = {}
        self._static_variables: dict[int, Reference] = {}
        """The mutable globals and statics. Like `_constants`, it is keyed by `id(variable)`."""
        self._step_count = self._call_depth = 0
        self._max_step_count = MAX_CPP_STEPS

    @abstractmethod
    def _evaluate(self, node: Expression, scope: Scope) -> object: ...

    @abstractmethod
    def _resolve_reference(self, node: Expression, scope: Scope) -> Reference:
        """Return the lvalue that `node` denotes, or a new temporary if it is an rvalue."""

    @abstractmethod
    def _declare_variable(
        self, variable: Variable, scope: Scope, source: Reference | None = None
    ) -> None: ...

    def _count_steps(self, count: int) -> None:
        self._step_count += count
        if self._step_count > self._max_step_count:
            limit = self._max_step_count
            raise ExecutionError(f"the code takes more than {limit:,} steps to evaluate")

    def _get_class_scope(
        self, definition: Class, this: object, outer: Scope | None = None
    ) -> Scope:
        """Return the scope of a class, in which `this` is the current object.

        Its ancestors are the scopes of the base classes, then `outer` or that of its declaration.
        """
        table, parent = definition.table, outer or definition.scope
        is_cached = not isinstance(this, Instance)
        if is_cached and (scope := self._class_scopes.get((table, this))):
            return scope
        references = {"this": Reference([this])}
        if isinstance(this, Instance):
            fields = [name for name in this if name in table.symbols]
            references |= {name: this.aliases.get(name) or Reference(this, name) for name in fields}
        for base in self._get_bases(definition):
            parent = self._get_class_scope(base, this, parent)
        scope = Scope(references, parent, table, definition.scope.namespace)
        if is_cached:
            self._class_scopes[table, this] = scope
        return scope

    def _get_bases(self, definition: Class) -> list[Class]:
        """Return the base classes that the code defines."""
        bases = [self._look_up(name, definition.scope) for name in definition.table.bases]
        return [b for b in bases if isinstance(b, Class) and b.table is not definition.table]

    def _find_reference(
        self, name: str, start: Scope, qualifiers: Namespace = ()
    ) -> Reference | None:
        scope: Scope | None = start
        while scope is not None:
            if name in scope.references:
                return scope.references[name]
            if scope.table is not None and name in scope.table.symbols:
                return self._bind_symbol(name, scope, start.namespace, qualifiers)
            scope = scope.parent
        return None

    def _look_up(self, name: str, scope: Scope) -> object:
        """Return the value of `name`, or None if the file does not declare it."""
        reference = self._find_reference(name, scope)
        return None if reference is None else reference.load()

    def _find_member(self, name: str, scope: Scope) -> Reference | None:
        """Look `name` up as `this->name`, which local variables do not shadow."""
        while scope.parent is not None and scope.table is None:
            scope = scope.parent
        return self._find_reference(name, scope)

    def _bind_symbol(
        self, name: str, scope: Scope, context: Namespace, qualifiers: Namespace
    ) -> Reference:
        """Return the symbol `name` of the table of `scope`, for a use inside `context`."""
        assert scope.table is not None
        symbols = scope.table.select_symbols(name, context, qualifiers)
        functions = [symbol for symbol in symbols if isinstance(symbol, FunctionDefinition)]
        if len(functions) == len(symbols):
            return Reference([Overloads([self._parse_function(f, name, scope) for f in functions])])
        if len(symbols) > 1:
            raise ValueError(f"{name} is defined more than once, and opreg cannot choose")
        symbol = symbols[0]
        if isinstance(symbol, SymbolTable):
            return Reference([Class(symbol, _enter_namespace(scope, symbol))])
        if not isinstance(symbol, Variable):
            return Reference([symbol])
        variables = self._constants if symbol.type.is_const else self._static_variables
        if (reference := variables.get(id(symbol))) is None:
            self._declare_variable(symbol, inner := _enter_namespace(scope, symbol))
            reference = inner.references[name]
            if scope.parent is None or symbol.type.is_static:
                variables[id(symbol)] = reference
            else:
                scope.references[name] = reference
        return reference

    def _parse_function(self, definition: FunctionDefinition, name: str, scope: Scope) -> Function:
        if (function := self._parsed_functions.get(id(definition))) is None:
            parser = Parser(definition.tokens)
            parameters, initializers = parser.parse_parameters(), []
            has_initializers = definition.result_type is None
            while parser.peek().text != "{" and not parser.is_at_end:
                if parser.consume().text in (":", ",") and has_initializers:
                    if parser.peek(1).text == "::":  # The namespace of a base class.
                        parser.position += 2
                    initializers.append(parser.parse_declarator(AUTO))
            function = self._parsed_functions[id(definition)] = Function(
                _add_default_arguments(parameters, name, scope),
                definition.result_type,
                parser.parse_statement(),
                scope,
                tuple(initializers),
                definition.template_parameters,
            )
        return function._replace(scope=_enter_namespace(scope, definition))

    def _find_linked_function(self, name: str, scope: Scope) -> Reference | None:
        """Return a function that another translation unit defines."""
        for table in self._linker(name) if self._linker else ():
            if any(isinstance(s, FunctionDefinition) for s in table.symbols.get(name, ())):
                file_scope = self._linked_scopes.setdefault(table, Scope({}, None, table))
                return self._bind_symbol(name, file_scope, scope.namespace, ())
        return None

    def _is_external_name(self, node: nodes.Name) -> bool:
        """Return whether `node` is qualified with a namespace of the environment."""
        return not self._environment.namespaces.isdisjoint(node.qualifiers[:2])

    def _find_name(self, node: nodes.Name, scope: Scope) -> Reference | None:
        """Return the declaration of the code that a possibly qualified name refers to."""
        name, qualifiers = node.identifier, node.qualifiers
        if not qualifiers:
            return self._find_reference(name, scope)
        owner = self._find_reference(qualifiers[-1], scope, qualifiers[:-1])
        if owner is not None and isinstance(definition := owner.load(), Class):
            this = None if definition.table.is_enum else self._look_up("this", scope)
            return self._find_reference(name, self._get_class_scope(definition, this))
        file_scope = scope.get_file_scope()._replace(namespace=scope.namespace)
        return self._find_reference(name, file_scope, qualifiers)

    def _resolve_name(self, node: nodes.Name, scope: Scope) -> Reference:
        name, constants = node.identifier, self._environment.constants
        if name not in constants:
            reference = self._find_name(node, scope) or self._find_linked_function(name, scope)
            if reference is not None:
                return reference
            if (function := self._environment.find_function(name)) is not None:
                return Reference([function])
            hint = format_suggestion(name, constants)
            raise ValueError(f"{name} is not defined in this file{hint}")
        reference = None if self._is_external_name(node) else self._find_name(node, scope)
        if reference is None:
            return Reference([copy_value(constants[name])])
        if not node.qualifiers:
            self._check_unambiguous(name, reference.load(), scope)
        return reference

    def _check_unambiguous(self, name: str, value: object, start: Scope) -> None:
        """Refuse a name of the file that could also mean a constant of the environment."""
        scope = start
        while scope.parent is not None:
            if name in scope.references or (scope.table and name in scope.table.symbols):
                return
            scope = scope.parent
        # A container cannot be confused with an external constant of the same name.
        if scope.table and isinstance(value, int) and value != self._environment.constants[name]:
            [symbol] = scope.table.select_symbols(name, start.namespace, ())
            namespace = scope.table.namespaces[id(symbol)]
            if not namespace or namespace != start.namespace[: len(namespace)]:
                raise ValueError(
                    f"{name} is defined both in this file and in a header; write its namespace"
                )


def _enter_namespace(scope: Scope, symbol: Symbol) -> Scope:
    """Return a child of `scope` for evaluating the declaration `symbol` of its table."""
    assert scope.table is not None
    return Scope({}, scope, None, scope.table.namespaces[id(symbol)] or scope.namespace)


def _add_default_arguments(parameters: list[Variable], name: str, scope: Scope) -> list[Variable]:
    """Give the parameters of a definition the default arguments of its prototype."""
    for tokens in scope.table.prototypes.get(name, ()) if scope.table else ():
        declared = Parser(tokens).parse_parameters()
        if [p.type.name for p in declared] == [p.type.name for p in parameters]:
            pairs = zip(parameters, declared, strict=True)
            return [own._replace(initializer=other.initializer) for own, other in pairs]
    return parameters
