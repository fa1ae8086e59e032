"""Converts the `def` calls of a file to specs."""

import re
from bisect import bisect_right
from itertools import accumulate

from opreg.define.loader import DefinitionLoader
from opreg.interop.torch.function_schema import SchemaError, parse_schema
from opreg.interop.torch.translation import translate_schema
from opreg.model.spec import OpSpec
from opreg.support.errors import Location, Problem
from opreg_codegen.cpp.cursor import TokenCursor, make_undecided_error, split_arguments
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import Token, decode_source, join_tokens
from opreg_codegen.cpp.literals import parse_string
from opreg_codegen.torch.reader.blocks import DefCall, iter_def_calls

_BUILD_MACRO = "TORCH_EXTENSION_NAME"
_DEFAULT_NAMESPACE = "torch_extension"
_SCHEMA_WRAPPERS = ("TORCH_SELECTIVE_SCHEMA", "schema", "parseSchema")
_OP_NAME = re.compile(r"\s*(?:\w+::)?([\w.]+)")


def read_libraries(path: str, content: bytes, loader: DefinitionLoader) -> None:
    """Add the ops of the file's `TORCH_LIBRARY` blocks, and its diagnostics, to `loader`."""
    try:
        calls = list(iter_def_calls(path, decode_source(content), loader.defines, loader.problems))
    except CppError as error:
        loader.problems.append(Problem(Location(path, error.line), str(error)))
        return
    specs: dict[OpSpec, None] = {}  # Two branches of an `#if` often define the same op.
    for call in calls:
        try:
            if spec := _read_op(path, call, loader):
                specs.setdefault(spec)
        except CppError as error:
            loader.problems.append(Problem(Location(path, error.line), str(error)))
    loader.specs += specs


def _read_op(path: str, call: DefCall, loader: DefinitionLoader) -> OpSpec | None:
    literals = _get_string_literals(call)
    pieces = [_decode_literal(token) for token in literals]
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))

    def get_line(offset: int) -> int:
        index = min(bisect_right(ends, offset), len(literals) - 1)
        is_raw = literals[index].text.startswith("R") and not literals[index].macro
        start = ends[index] - len(pieces[index])
        return literals[index].line + (text.count("\n", start, offset) if is_raw else 0)

    try:
        schema = parse_schema(text)
    except SchemaError as error:
        name = match[1] if (match := _OP_NAME.match(text)) else None
        loader.problems.append(Problem(Location(path, get_line(error.offset)), str(error), name))
        return None
    dialect = schema.namespace or _evaluate_namespace(
        call.namespace, loader.dialect or _DEFAULT_NAMESPACE
    )
    location = Location(path, call.line)
    translation = translate_schema(schema, dialect, location, loader.problems, get_line)
    return translation.spec if translation else None


def _get_string_literals(call: DefCall) -> list[Token]:
    """Return the adjacent literals that form the schema, from inside any wrapper."""
    tokens = call.schema
    for token in tokens:
        if token.kind == "directive":
            raise make_undecided_error(token, "inside the schema")
    start = next((i for i, token in enumerate(tokens) if token.kind == "string"), len(tokens))
    wrappers = [token.text for token in tokens[:start] if token.kind == "name"]
    literals = tokens
    if wrappers and set(wrappers) <= {*_SCHEMA_WRAPPERS, "torch", "jit"}:
        ends = (i for i in range(start, len(tokens)) if tokens[i].text in (",", ")"))
        literals = tokens[start : next(ends, len(tokens))]
    if not literals or any(token.kind != "string" for token in literals):
        other = next((token.text for token in literals if token.kind != "string"), "nothing")
        raise CppError(call.line, f"the schema must consist of string literals, found {other!r}")
    return literals


def _decode_literal(token: Token) -> str:
    try:
        return parse_string(token.text).decode()
    except ValueError as error:
        raise CppError(token.line, str(error)) from None


def _evaluate_namespace(tokens: list[Token], default: str) -> str:
    """Evaluate a name, or a macro such as `CONCAT(a, b)` from a header, which joins names."""
    if len(tokens) > 1 and "CAT" in tokens[0].text and tokens[1].text == "(":
        arguments = split_arguments(TokenCursor(tokens, 1).consume_group(), is_macro=True)
        tokens = [
            token
            for argument in arguments
            for token in argument
            if token.kind != "punctuation" and not ("CAT" in token.text and len(argument) > 1)
        ]
    return join_tokens(tokens).replace(_BUILD_MACRO, default) or default
