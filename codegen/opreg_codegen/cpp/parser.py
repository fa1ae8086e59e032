"""A recursive-descent parser for C++ types, expressions and statements."""

from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES
from opreg_codegen.cpp.cursor import END, TokenCursor
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import DEFAULT_LEXER, Token, join_tokens
from opreg_codegen.cpp.nodes import AUTO, Expression, Statement, Type, Variable

_SPECIFIERS = frozenset(
    {"const", "constexpr", "static", "inline", "explicit", "virtual", "typename", "enum", "mutable"}
    | {"volatile", "struct", "thread_local"}
)
_TYPE_SUFFIXES = _SPECIFIERS | {"*", "&", "&&", "..."}
_INTEGER_MODIFIERS = frozenset({"unsigned", "signed", "long", "short"})
_INTEGER_BITS = {"char": 8, "short": 16, "long": 64}
_BINARY_OPERATORS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {
    operator: level
    for level, operators in enumerate(_BINARY_OPERATORS, 1)
    for operator in operators.split()
}
_ASSIGNMENT_OPERATORS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<="})
_UNSUPPORTED_KEYWORDS = frozenset({"goto", "new", "delete", "try"})
_TYPE_DECLARATION_KEYWORDS = frozenset({"struct", "class", "enum", "typedef", "using"})


def parse_expression(tokens: list[Token]) -> Expression:
    """Parse all of `tokens` as one expression."""
    parser = Parser(tokens)
    expression = parser.parse_expression()
    if not parser.is_at_end:
        raise parser.make_syntax_error("the end of the expression")
    return expression


def parse_type_argument(tokens: list[Token]) -> Type:
    """Parse a template argument as a type, or return `auto` if it is none."""
    return Parser(tokens).parse_type() or AUTO


class Parser(TokenCursor):
    """Each `parse_` method consumes one construct, or raises `CppError`."""

    def _parse_list[T](self, parse_item: Callable[[], T], closing: str) -> list[T]:
        """Parse comma-separated items through the bracket `closing`."""
        items = []
        while not self.consume_if(closing):
            items.append(parse_item())
            if not self.consume_if(",") and self.peek().text != closing:
                raise self.make_syntax_error(f"',' or {closing!r}")
        return items

    # Names, types and declarations.

    def parse_qualified_name(self) -> list[str]:
        """Return the components of a name such as `std::vector`."""
        self.consume_if("::")
        components = [self.consume().text]
        while self.peek().text == "::" and (token := self.peek(1)).kind == "name":
            components.append(token.text)
            self.position += 2
        return components

    def parse_type(self) -> Type | None:
        """Parse what could be a type. Without a symbol table, any name could be one."""
        start = self.position
        while (token := self.peek()).text in _SPECIFIERS or token.text == "[" == self.peek(1).text:
            self.consume_balanced()
        if token.kind != "name" and token.text != "::":
            return None
        *qualifiers, name = self.parse_qualified_name()
        if name in _INTEGER_MODIFIERS:
            name = self._parse_arithmetic_type(name)
        elif name == "decltype" and self.peek().text == "(":
            name = AUTO.name
            self.consume_group()
        prefix = {token.text for token in self.tokens[start : self.position]}
        arguments = self.consume_template_arguments() or ()
        if arguments and self.peek().text == "::":  # A member type, such as an iterator.
            self.parse_qualified_name()
            name, arguments = AUTO.name, ()
        suffixes = set()
        while self.peek().text in _TYPE_SUFFIXES:
            suffixes.add(self.consume().text)
        return Type(
            name,
            arguments,
            is_reference="&" in suffixes or "&&" in suffixes,
            is_static="static" in prefix,
            is_const="const" in prefix or "constexpr" in prefix or "const" in suffixes,
            is_pointer="*" in suffixes and name != "char",
            is_pack="..." in suffixes,
            qualifiers=tuple(qualifiers),
        )

    def _parse_arithmetic_type(self, first_word: str) -> str:
        """Parse the rest of a type such as `unsigned long int`, and return its <cstdint> name."""
        if self.consume_if("double"):
            return "double"
        words = {first_word}
        while self.peek().text in (*_INTEGER_MODIFIERS, "int", "char"):
            words.add(self.consume().text)
        bits = next((bits for word, bits in _INTEGER_BITS.items() if word in words), 32)
        return f"uint{bits}_t" if "unsigned" in words else f"int{bits}_t"

    def parse_declarator(self, declared_type: Type) -> Variable:
        """Parse the name, array bounds and initializer that follow `declared_type`."""
        line = self.peek().line
        name = self.consume().text if self.peek().kind == "name" else ""
        bounds, bindings = [], []
        if not name and declared_type.name == "auto" and self.peek().text == "[":
            bindings = join_tokens(self.consume_group()).split(",")
        while self.peek().text == "[":
            bounds.append(self.consume_group())
        if bounds and declared_type.name != "char":
            is_plain = not (declared_type.is_pointer or declared_type.arguments)
            element = [Token("name", declared_type.name if is_plain else "auto", line)]
            for bound in reversed(bounds[1:]):
                array, opening, comma, closing = DEFAULT_LEXER.tokenize_code("array<,>", line)
                element = [array, opening, *element, comma, *bound, closing]
            arguments = (element, bounds[0]) if bounds[0] else (element,)
            declared_type = declared_type._replace(
                name="array", arguments=arguments, is_reference=False, is_pointer=False
            )
        initializer = None
        if self.consume_if("=") or self.peek().text[0] == "{":
            initializer = self.parse_expression()
        elif self.consume_if("("):
            values = self._parse_list(self.parse_expression, ")")
            initializer = nodes.Construction(line, declared_type, values)
        return Variable(line, name, declared_type, initializer, tuple(bindings))

    def _parse_parameter(self) -> Variable:
        if (parameter_type := self.parse_type()) is None:
            raise self.make_syntax_error("a parameter")
        if self.peek().text == "(" and self.peek(1).text in ("&", "*"):  # An array or a function.
            name = self.consume_group()[-1]
            while self.peek().text in ("[", "("):
                self.consume_group()
            return Variable(name.line, name.text, AUTO._replace(is_reference=True), None)
        is_array = self.peek(1).text == "["
        parameter = self.parse_declarator(parameter_type)
        if is_array:
            return parameter._replace(type=parameter_type._replace(is_pointer=True))
        return parameter

    def parse_parameters(self) -> list[Variable]:
        self.expect("(")
        parameters = self._parse_list(self._parse_parameter, ")")
        return [parameter for parameter in parameters if parameter.type != Type("void")]

    def parse_variables(self) -> list[Variable]:
        """Parse a declaration up to its `;`. If none comes next, consume nothing and return []."""
        start = self.position
        declared_type = self.parse_type()
        is_binding = declared_type and declared_type.name == "auto" and self.peek().text == "["
        if declared_type is None or not (self.peek().kind == "name" or is_binding):
            self.position = start
            return []
        variables = [self.parse_declarator(declared_type)]
        while self.consume_if(","):
            is_pointer = self.consume_if("*") and declared_type.name != "char"
            next_type = declared_type._replace(
                is_pointer=is_pointer, is_reference=self.consume_if("&")
            )
            variables.append(self.parse_declarator(next_type))
        return variables

    # Statements.

    def parse_statement(self) -> Statement:
        token = self.peek()
        if token.text in _UNSUPPORTED_KEYWORDS:
            raise CppError(token.line, f"opreg does not evaluate {token.text!r}")
        if token.text in _TYPE_DECLARATION_KEYWORDS and self._is_type_declaration():
            start = self.position
            while self.consume_balanced() and self.peek(-1).text != ";":
                pass
            return nodes.TypeDeclaration(token.line, self.tokens[start : self.position])
        if (parse := self._STATEMENT_PARSERS.get(token.text)) is not None:
            self.position += 1
            return parse(self, token)
        variables = self.parse_variables()
        statement = nodes.Declaration(token.line, variables) if variables else self._parse_commas()
        self.expect(";")
        return statement

    def _is_type_declaration(self) -> bool:
        """Distinguish `struct S {...};` from the variable `struct S s;`."""
        return self.peek().text not in ("struct", "enum") or not (
            self.peek(1).text != "class" and self.peek(1).kind == self.peek(2).kind == "name"
        )

    def _parse_commas(self) -> nodes.ExpressionStatement:
        expressions = [self.parse_expression()]
        while self.consume_if(","):
            expressions.append(self.parse_expression())
        return nodes.ExpressionStatement(expressions[0].line, expressions)

    def _parse_optional_expression(self, terminator: str) -> Expression | None:
        expression = None if self.peek().text == terminator else self.parse_expression()
        self.expect(terminator)
        return expression

    def _parse_condition(self) -> Expression:
        self.expect("(")
        condition = self.parse_expression()
        self.expect(")")
        return condition

    def _parse_block(self, opening: Token) -> Statement:
        statements = []
        while not self.consume_if("}"):
            statements.append(self.parse_statement())
        return nodes.Block(opening.line, statements)

    def _parse_if(self, keyword: Token) -> Statement:
        self.consume_if("constexpr")
        self.expect("(")
        start = self.position
        is_declaration = (
            self.parse_type() and self.peek().kind == "name" and self.peek(1).text == "="
        )
        self.position = start
        variables = self.parse_variables() if is_declaration else []
        if variables and not self.consume_if(";"):
            condition: Expression = nodes.Name(keyword.line, (), variables[0].name, ())
        else:
            condition = self.parse_expression()
        self.expect(")")
        then_branch = self.parse_statement()
        else_branch = self.parse_statement() if self.consume_if("else") else None
        statement = nodes.If(keyword.line, condition, then_branch, else_branch)
        if not variables:
            return statement
        return nodes.Block(keyword.line, [nodes.Declaration(keyword.line, variables), statement])

    def _parse_do_while(self, keyword: Token) -> Statement:
        body = self.parse_statement()
        self.expect("while")
        condition = self._parse_condition()
        self.expect(";")
        return nodes.Loop(keyword.line, None, condition, None, body, is_do_while=True)

    def _parse_for(self, keyword: Token) -> Statement:
        self.expect("(")
        start = self.position
        variables = self.parse_variables()
        if variables and self.consume_if(":"):
            container = self.parse_expression()
            self.expect(")")
            return nodes.RangeFor(keyword.line, variables[0], container, self.parse_statement())
        self.position = start
        initializer, condition = self.parse_statement(), self._parse_optional_expression(";")
        step = None if self.peek().text == ")" else self._parse_commas()
        self.expect(")")
        return nodes.Loop(keyword.line, initializer, condition, step, self.parse_statement())

    def _parse_while(self, keyword: Token) -> Statement:
        return nodes.Loop(keyword.line, None, self._parse_condition(), None, self.parse_statement())

    def _parse_switch(self, keyword: Token) -> Statement:
        subject, body = self._parse_condition(), self.parse_statement()
        if not isinstance(body, nodes.Block):
            raise CppError(body.line, "the body of a switch must be in braces")
        return nodes.Switch(keyword.line, subject, body.statements)

    def _parse_case_label(self, keyword: Token) -> Statement:
        return nodes.CaseLabel(keyword.line, self._parse_optional_expression(":"))

    def _parse_jump(self, keyword: Token) -> Statement:
        return nodes.Jump(keyword.line, keyword.text, self._parse_optional_expression(";"))

    def _skip_statement(self, token: Token) -> Statement:
        """Skip through `;`, for a statement whose operands are never evaluated."""
        text = token.text
        while text not in (";", END.text):
            text = self.consume().text
        return nodes.Throw(token.line) if token.text == "throw" else nodes.Block(token.line, [])

    # Expressions.

    def parse_expression(self) -> Expression:
        node = self._parse_binary(1)
        token = self.peek()
        if token.text == "?":
            self.position += 1
            if_true = self.parse_expression()
            self.expect(":")
            return nodes.Conditional(token.line, node, if_true, self.parse_expression())
        if token.text in _ASSIGNMENT_OPERATORS:
            self.position += 1
            return nodes.Assignment(token.line, token.text[:-1], node, self.parse_expression())
        if token.text == "...":
            self.position += 1
            return nodes.Unary(token.line, token.text, node)
        return node

    def _parse_binary(self, min_precedence: int) -> Expression:
        node = self._parse_unary()
        while (precedence := _PRECEDENCE.get(self.peek().text, 0)) >= min_precedence:
            token = self.consume()
            node = nodes.Binary(token.line, token.text, node, self._parse_binary(precedence + 1))
        return node

    def _parse_unary(self) -> Expression:
        token = self.peek()
        if token.text in ("++", "--"):
            self.position += 1
            return _make_increment(token, self._parse_unary(), is_postfix=False)
        if token.text in ("-", "+", "!", "~", "*", "&"):
            self.position += 1
            return nodes.Unary(token.line, token.text, self._parse_unary())
        node = self._parse_primary(token)
        while (token := self.peek()).text in (".", "->", "(", "[", "++", "--"):
            self.position += 1
            if token.text == "(":
                node = nodes.Call(node.line, node, self._parse_call_arguments())
            elif token.text == "[":
                node = nodes.Subscript(token.line, node, self.parse_expression())
                self.expect("]")
            elif token.text in ("++", "--"):
                node = _make_increment(token, node, is_postfix=True)
            else:
                self.consume_if("template")
                name = self.consume().text
                node = nodes.Member(
                    token.line, node, name, self._parse_explicit_template_arguments()
                )
        return node

    def _parse_call_arguments(self) -> list[Expression]:
        """Parse through `)`. A syntax error is deferred, as the callee may ignore its arguments."""
        opening = self.position - 1
        try:
            return self._parse_list(self.parse_expression, ")")
        except CppError as error:
            self.position = opening
            with suppress(CppError):
                if all(token.kind != "directive" for token in self.consume_group()):
                    return [nodes.Unparsed(error.line, str(error))]
            raise

    def _parse_explicit_template_arguments(self) -> tuple[list[Token], ...]:
        """Consume `<...>` only if `(` or `{` follows it. Otherwise `<` is a comparison."""
        if self.peek().text != "<":
            return ()
        start = self.position
        arguments = self.consume_template_arguments()
        if arguments is None or self.peek().text[0] not in "({":
            self.position = start
            return ()
        return arguments

    def _parse_primary(self, token: Token) -> Expression:
        """Parse the primary expression that starts with `token`, the next token."""
        if token.kind == "name" or token.text == "::":
            return self._parse_name(token)
        if token.text == "[":
            return self._parse_lambda(token.line)
        if token.kind not in ("number", "string", "constant_list") and token.text not in ("(", "{"):
            raise self.make_syntax_error("a value")
        self.position += 1
        if token.kind == "string":
            texts = [token.text]
            while self.peek().kind == "string":
                texts.append(self.consume().text)
            return nodes.StringLiteral(token.line, tuple(texts))
        if token.kind == "constant_list":
            return nodes.ConstantList(token.line, token.text)
        if token.kind == "number":
            return nodes.NumberLiteral(token.line, token.text)
        if token.text == "{":
            return nodes.InitializerList(token.line, self._parse_list(self.parse_expression, "}"))
        return self._parse_parenthesized(token.line)

    def _parse_parenthesized(self, line: int) -> Expression:
        """Parse a C-style cast or a parenthesized expression, after its `(`."""
        start = self.position
        cast_type = self.parse_type()
        if cast_type and self.consume_if(")"):
            # `(name) - 1` is a subtraction, unless `name` is a built-in type.
            is_builtin = cast_type.name in (*ARITHMETIC_TYPES, "void") or cast_type.is_pointer
            if is_builtin or self.peek().kind in ("name", "number"):
                return nodes.Conversion(line, cast_type, self._parse_unary())
        self.position = start
        expression = self.parse_expression()
        while self.consume_if(","):
            expression = nodes.Binary(line, ",", expression, self.parse_expression())
        self.expect(")")
        return expression

    def _parse_name(self, first: Token) -> Expression:
        *qualifiers, identifier = [""] * (first.text == "::") + self.parse_qualified_name()
        if identifier in ("numeric_limits", "is_same", "is_same_v"):
            arguments = self.consume_template_arguments() or ()
            member = self.parse_qualified_name()[-1] if self.peek().text == "::" else "value"
            identifier = f"{identifier.removesuffix('_v')}::{member}"
            return nodes.Name(first.line, tuple(qualifiers), identifier, arguments)
        if identifier == "sizeof" and self.peek().text == "(":
            return nodes.Name(first.line, (), identifier, (self.consume_group(),))
        arguments = self._parse_explicit_template_arguments()
        if (token := self.peek()).text[0] == "{":
            operand = self._parse_primary(token)
            return nodes.Conversion(
                first.line, Type(identifier, arguments, qualifiers=(*qualifiers,)), operand
            )
        return nodes.Name(first.line, tuple(qualifiers), identifier, arguments)

    def _parse_lambda(self, line: int) -> Expression:
        captures = join_tokens(self.consume_group()).split(",")
        parameters = self.parse_parameters() if self.peek().text == "(" else []
        while self.consume_if("mutable") or self.consume_if("noexcept"):
            pass
        result_type = self.parse_type() if self.consume_if("->") else None
        return nodes.Lambda(line, captures, parameters, result_type, self.parse_statement())

    _STATEMENT_PARSERS: ClassVar[dict[str, Callable[["Parser", Token], Statement]]] = {
        "{": _parse_block,
        "if": _parse_if,
        "for": _parse_for,
        "while": _parse_while,
        "do": _parse_do_while,
        "switch": _parse_switch,
        **dict.fromkeys(["case", "default"], _parse_case_label),
        **dict.fromkeys(["return", "break", "continue"], _parse_jump),
        **dict.fromkeys([";", "static_assert", "throw"], _skip_statement),
    }


def _make_increment(operator: Token, target: Expression, is_postfix: bool) -> Expression:
    one = nodes.NumberLiteral(operator.line, "1")
    return nodes.Assignment(operator.line, operator.text[0], target, one, is_postfix)
