"""Indexes the declarations of a file. Function bodies are parsed later, on first use."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES
from opreg_codegen.cpp.cursor import END, split_arguments
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import Token
from opreg_codegen.cpp.nodes import (
    AUTO,
    ENUM_TYPE,
    Binary,
    Expression,
    Name,
    NumberLiteral,
    Type,
    Variable,
)
from opreg_codegen.cpp.parser import Parser

TEMPLATE_PARAMETER_PREFIX = "the template parameter "
"""The prefix keeps a template parameter that is not bound from resolving to another name."""

_SKIPPED_TOKENS = frozenset({";", ":", "public", "protected", "private"})


type TemplateParameters = tuple[tuple[str, Type | None], ...]
"""The name and the default type of each."""


class FunctionDefinition(NamedTuple):
    result_type: Type | None
    """None for a constructor."""
    tokens: list[Token]
    """From the `(` that opens the parameters through the body."""
    template_parameters: TemplateParameters = ()


class MacroCall(NamedTuple):
    """A top-level call of a macro that the translation unit does not define."""

    line: int
    name: str
    arguments: list[list[Token]]
    chained_calls: list[Token]
    """The `.method(...)` calls that follow it."""
    namespace: tuple[str, ...]


type Symbol = Variable | FunctionDefinition | SymbolTable | Type
"""A `SymbolTable` is a class or an enum, and a `Type` is the target of an alias."""

type Namespace = tuple[str, ...]


@dataclass(eq=False)
class SymbolTable:
    """The members of a class, or of all the namespaces of a file merged into one."""

    line: int = 0
    bases: list[str] = field(default_factory=list)
    symbols: dict[str, list[Symbol]] = field(default_factory=dict)
    """Every declaration of each name."""
    macro_calls: list[MacroCall] = field(default_factory=list)
    name: str = ""
    is_enum: bool = False
    namespaces: dict[int, Namespace] = field(default_factory=dict)
    """The named namespaces around each symbol, by its id."""
    current_namespace: Namespace = ()
    """The namespace of the symbols that are being added."""
    namespace_aliases: dict[str, Namespace] = field(default_factory=dict)
    prototypes: dict[str, list[list[Token]]] = field(default_factory=dict)
    """The parameter lists of function declarations that have default arguments."""

    def add_symbol(self, name: str, symbol: Symbol) -> None:
        self.symbols.setdefault(name, []).append(symbol)
        self.namespaces[id(symbol)] = self.current_namespace

    def select_symbols(self, name: str, context: Namespace, qualifiers: Namespace) -> list[Symbol]:
        """Return the declarations of `name` that `qualifiers::name` can mean inside `context`.

        Using-directives are not tracked, so a name that no enclosing namespace declares can mean
        each of its declarations.
        """
        symbols = self.symbols[name]
        if len(symbols) == 1:
            return symbols
        if qualifiers:
            qualifiers = (
                *self.namespace_aliases.get(qualifiers[0], qualifiers[:1]),
                *qualifiers[1:],
            )
        for depth in range(len(context), -1, -1):
            expected = tuple(filter(None, context[:depth] + qualifiers))
            if matches := [s for s in symbols if self.namespaces[id(s)] == expected]:
                return matches
        suffix = slice(-len(qualifiers), None)
        return [s for s in symbols if self.namespaces[id(s)][suffix] == qualifiers] or symbols

    def get_variables(self) -> list[Variable]:
        return [s for symbols in self.symbols.values() for s in symbols if isinstance(s, Variable)]

    def find_side_effecting_variables(self) -> set[str]:
        """Return the names of the variables whose initializers could modify another variable."""
        variables = self.get_variables()
        mutable_names = {variable.name for variable in variables if not variable.type.is_const}
        if not mutable_names:
            return set()
        hazardous_names = mutable_names | {
            name for name, symbols in self.symbols.items() if type(symbols[0]) is not Variable
        }
        return {
            variable.name
            for variable in variables
            if mutable_names - {variable.name}
            and hazardous_names & {variable.type.name, *_iter_identifiers(variable.initializer)}
        }


def _iter_identifiers(tree: object) -> Iterator[str]:
    """Yield the identifier of every `Name` in a syntax tree."""
    if isinstance(tree, Name):
        yield tree.identifier
    elif isinstance(tree, tuple | list):
        for child in tree:
            yield from _iter_identifiers(child)


def index_declarations(tokens: list[Token]) -> SymbolTable:
    """Return the symbols of a translation unit. Template parameters are renamed in `tokens`."""
    table, parser = SymbolTable(), Parser(tokens)
    while not parser.is_at_end:
        _read_members(parser, table)
    return table


def _read_members(parser: Parser, table: SymbolTable) -> None:
    """Read declarations through the `}` that closes a class or namespace."""
    template_parameters: TemplateParameters = ()
    while (token := parser.consume()).text != "}" and token.kind != END.kind:
        if token.text == "template":
            template_parameters = _rename_template_parameters(parser)
            continue
        if token.text == "namespace" or (token.text == "extern" and parser.peek(1).text == "{"):
            _read_namespace(parser, table)
        elif token.text in ("class", "struct") and parser.peek(1).text in (":", "{", "final"):
            _read_class(parser, table)
        elif token.kind != "directive" and token.text not in _SKIPPED_TOKENS:
            parser.position = start = parser.position - 1
            try:
                _read_declaration(parser, table, template_parameters)
            except CppError:  # A later use of its name is reported as undefined.
                parser.position = start
                _skip_declaration(parser)
        template_parameters = ()


def _read_namespace(parser: Parser, table: SymbolTable) -> None:
    names, outer = [], table.current_namespace
    while (token := parser.consume()).text not in ("{", ";", END.text):
        names += [token.text] if token.kind == "name" else []
    if token.text == "{":
        table.current_namespace = (*outer, *names)
        _read_members(parser, table)
        table.current_namespace = outer
    elif names:
        table.namespace_aliases[names[0]] = tuple(names[1:])


def _rename_template_parameters(parser: Parser) -> TemplateParameters:
    """Consume a template's parameter list, and prefix those names throughout its declaration."""
    names: dict[str, Type | None] = {}
    for parameter in parser.consume_template_arguments() or ():
        head = list(takewhile(lambda token: token.text != "=", parameter))
        if head[1:] and head[-1].kind == "name" and head[-2].text != "::":
            names[head[-1].text] = Parser(parameter, len(head) + 1).parse_type()
    tokens = parser.tokens
    _skip_declaration(end := Parser(tokens, parser.position))
    for index in range(parser.position, min(end.position, len(tokens))):
        token = tokens[index]
        if token.text in names and tokens[index - 1].text not in (".", "->", "::"):
            tokens[index] = token._replace(text=TEMPLATE_PARAMETER_PREFIX + token.text)
    return tuple([(TEMPLATE_PARAMETER_PREFIX + name, default) for name, default in names.items()])


def _read_enum(parser: Parser, table: SymbolTable) -> None:
    """Read an enum after its keyword. Each enumerator becomes a constant."""
    is_scoped = parser.consume_if("class") or parser.consume_if("struct")
    name = parser.consume().text if parser.peek().kind == "name" else ""
    if parser.consume_if(":"):
        parser.parse_type()
    parser.expect("{")
    members = SymbolTable(parser.peek().line, name=name, is_enum=True)
    value: Expression = NumberLiteral(members.line, "0")
    while not parser.consume_if("}"):
        if (token := parser.peek()).kind != "name":
            raise parser.make_syntax_error("an enumerator")
        parser.position += 1
        if parser.consume_if("="):
            value = parser.parse_expression()
        enumerator = Variable(
            token.line, token.text, Type(ENUM_TYPE, is_static=True, is_const=True), value
        )
        members.add_symbol(token.text, enumerator)
        parser.consume_if(",")
        value = Binary(token.line, "+", value, NumberLiteral(token.line, "1"))
    if name:
        table.add_symbol(name, members)
    for enumerator in () if is_scoped else members.get_variables():
        table.add_symbol(enumerator.name, enumerator)


def _read_class(parser: Parser, table: SymbolTable) -> None:
    name = parser.consume()
    members = SymbolTable(name.line, name=name.text)
    while (token := parser.consume()).text not in ("{", END.text):
        if token.kind == "name" and parser.peek().text in (",", "{", "<") and token.text != "final":
            members.bases.append(token.text)
    _read_members(parser, members)
    table.add_symbol(name.text, members)


def _read_declaration(
    parser: Parser, table: SymbolTable, template_parameters: TemplateParameters
) -> None:
    start = parser.position
    if parser.peek().text == "using" and parser.peek(2).text == "=":
        name = parser.peek(1).text
        parser.position += 3
        target = parser.parse_type()
        table.add_symbol(name, target if target and parser.peek().text == ";" else AUTO)
        _skip_declaration(parser)
    elif parser.consume_if("typedef"):
        alias = next(iter(parser.parse_variables()), None)
        if alias is None or alias.initializer is not None:
            raise parser.make_syntax_error("a type and its alias")
        table.add_symbol(alias.name, alias.type)
    elif parser.consume_if("enum"):
        _read_enum(parser, table)
    elif not _read_function(parser, table, template_parameters):
        parser.position = start
        variables = parser.parse_variables()
        parser.expect(";")
        for variable in variables:
            table.add_symbol(variable.name, variable)


def _read_function(
    parser: Parser, table: SymbolTable, template_parameters: TemplateParameters
) -> bool:
    """Read a function definition, a prototype or a macro call. Return False for anything else."""
    line, result_type = parser.peek().line, parser.parse_type()
    if result_type is None or result_type.name in ("using", "typedef", "class", "struct", "friend"):
        raise parser.make_syntax_error("a declaration")
    has_result_type = parser.peek().text != "("  # A constructor or a macro has none.
    if has_result_type:
        *_, owner, name = "", *parser.parse_qualified_name()
    else:
        owner, name = parser.peek(-3).text if parser.peek(-2).text == "::" else "", result_type.name
    parser.consume_template_arguments()  # A specialization counts as an overload.
    if parser.peek().text != "(":
        return False
    start, arguments = parser.position, parser.consume_group()
    if parser.peek().text in ("{", ":", "->", "const", "noexcept", "override"):
        _skip_declaration(parser)
        if parser.peek(-1).text == "}":
            tokens = parser.tokens[start : parser.position]
            function = FunctionDefinition(
                result_type if has_result_type else None, tokens, template_parameters
            )
            classes = [s for s in table.symbols.get(owner, ()) if isinstance(s, SymbolTable)]
            (classes[0] if classes else table).add_symbol(name, function)
        return True
    if not has_result_type:
        chain_start = parser.position
        while parser.peek().text == "." and parser.peek(2).text == "(":
            parser.position += 2
            parser.consume_group()
        chain = parser.tokens[chain_start : parser.position]
        split = split_arguments(arguments, is_macro=True)
        table.macro_calls.append(MacroCall(line, name, split, chain, table.current_namespace))
        return True
    if arguments and not _is_parameter_list(arguments):
        return False
    if any(token.text == "=" for token in arguments):
        table.prototypes.setdefault(name, []).append(parser.tokens[start : parser.position])
    return True


def _is_parameter_list(tokens: list[Token]) -> bool:
    """Distinguish the prototype `T f(U u);` from the variable `T v(n, x);`."""
    parser = Parser(tokens)
    first_type = parser.parse_type()
    if first_type is None:
        return False
    name, following = first_type.name, parser.peek()
    is_builtin = name in ("void", "char", *ARITHMETIC_TYPES) and following.text != "("
    # `A * b` is a parameter if A is spelled as a class, and otherwise a product.
    is_class = name[0].isupper() and not name.isupper()
    is_indirect = first_type.is_pointer or first_type.is_reference
    return (
        is_builtin
        or first_type.is_const
        or (is_indirect and is_class)
        or (following.kind == "name" and not first_type.is_pointer)
    )


def _skip_declaration(parser: Parser) -> None:
    """Skip through the next `;` or function body."""
    while (text := parser.peek().text) not in ("}", END.text):
        if text in ("(", "{"):
            parser.consume_group()
        else:
            parser.position += 1
        if text == ";" or (text == "{" and parser.peek().text not in (",", "{", "(")):
            return
