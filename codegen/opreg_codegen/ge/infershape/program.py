"""Parses a source file, and runs the functions that it registers."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from opreg.model.limits import MAX_CPP_STEPS
from opreg.support.errors import Location
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.cursor import TokenCursor, split_arguments
from opreg_codegen.cpp.declarations import (
    FunctionDefinition,
    Namespace,
    SymbolTable,
    index_declarations,
)
from opreg_codegen.cpp.errors import CppError, CppExecutionError
from opreg_codegen.cpp.evaluator import Evaluator
from opreg_codegen.cpp.lexer import SourceLine, Token, join_tokens
from opreg_codegen.cpp.parser import parse_expression
from opreg_codegen.cpp.preprocessor import Defines
from opreg_codegen.cpp.translation_unit import (
    IncludeOptions,
    PreprocessedFile,
    preprocess_with_includes,
)
from opreg_codegen.cpp.values import make_pointer, require_integer
from opreg_codegen.ge.infershape import discovery
from opreg_codegen.ge.infershape.context import (
    CURRENT_CONTEXT,
    GRAPH_SUCCESS,
    InferShapeContext,
    LogMessage,
)
from opreg_codegen.ge.infershape.library import (
    INFERSHAPE_ENVIRONMENT,
    TOOLKIT_HEADERS,
    TOOLKIT_MACROS,
)
from opreg_codegen.ge.infershape.node_values import encode_attr

_REGISTRATION_MACROS = ("IMPL_OP_INFERSHAPE", "IMPL_OP")
_DEFINES: Defines = {
    **dict.fromkeys(["__linux__", "__GNUC__", "BUILD_OPEN_PROJECT"], "1"),
    **dict.fromkeys(["__ANDROID__", "ANDROID", "_WIN32", "_MSC_VER"]),
    "__cplusplus": "201703L",
}
"""The host code of an open CANN tree is built for Linux, with these macros."""


class RegisteredFunction(NamedTuple):
    expression: nodes.Expression
    namespace: Namespace


@dataclass
class Registration:
    """What a file registers for one op."""

    infer_shape: RegisteredFunction | None = None
    infer_dtype: RegisteredFunction | None = None
    copies_first_dtype: bool = False
    value_inputs: list[int] = field(default_factory=list)
    """The IR indices of the inputs whose elements the functions read."""
    data_dependent_outputs: list[int] = field(default_factory=list)
    private_attrs: list[object] = field(default_factory=list)
    """The defaults of the attrs that follow those of the prototype."""


def _preprocess_source(path: str) -> PreprocessedFile:
    directories = discovery.list_include_directories(path)
    options = IncludeOptions(directories, TOOLKIT_MACROS, TOOLKIT_HEADERS)
    return preprocess_with_includes(path, _DEFINES, options)


@lru_cache(maxsize=32)
def _index_linked_source(path: str, _version: int) -> SymbolTable:
    return index_declarations(_preprocess_source(path).tokens)


class Program:
    """A source file with its headers. The sources beside those are read when a call needs them.

    Raises:
        CppError: The file cannot be read or preprocessed.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.step_count = 0
        """The evaluation steps of the last run."""
        try:
            tokens, self.headers = _preprocess_source(path)
            self._evaluator = Evaluator(tokens, INFERSHAPE_ENVIRONMENT, self._iter_linked_tables)
        except RecursionError:
            raise CppError(0, "the code is nested too deeply to evaluate") from None
        self._linked_sources: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def _iter_linked_tables(self, name: str) -> Iterator[SymbolTable]:
        if name not in self._linked_sources:
            paths = discovery.list_linked_sources(self.path, self.headers)
            self._linked_sources[name] = [
                p for p in paths if name.encode() in discovery.read_source(p)
            ]
        for path in self._linked_sources[name]:
            yield _index_linked_source(path, os.stat(path).st_mtime_ns)

    def get_location(self, line: int) -> Location:
        """Return the location of a line of this file or of one that it uses."""
        return get_location(line, self.path)

    def read_registration(self, op_name: str) -> Registration:
        """Return what IMPL_OP_INFERSHAPE, IMPL_OP or the op's OpDef registers for it."""
        registration, table = Registration(), self._evaluator.file_table
        for call in table.macro_calls:
            if call.name in _REGISTRATION_MACROS and join_tokens(call.arguments[0]) == op_name:
                self._read_clauses(call.chained_calls, call.namespace, registration)
        for op_def in table.symbols.get(op_name, ()):
            if isinstance(op_def, SymbolTable) and "OpDef" in op_def.bases:
                for constructor in op_def.symbols.get(op_name, ()):
                    if isinstance(constructor, FunctionDefinition):
                        self._read_clauses(
                            constructor.tokens, table.namespaces[id(op_def)], registration
                        )
        return registration

    def _read_clauses(
        self, tokens: list[Token], namespace: Namespace, registration: Registration
    ) -> None:
        def evaluate_argument(argument: list[Token]) -> object:
            return self._evaluator.evaluate_expression(parse_expression(argument), namespace)

        def evaluate_indices(argument: list[Token]) -> list[int]:
            if not isinstance(indices := evaluate_argument(argument), list):
                raise CppError(argument[0].line, "expected a list of indices")
            return list(map(require_integer, indices))

        cursor = TokenCursor(tokens)
        while not cursor.is_at_end:
            name = cursor.consume().text.removeprefix("Set")
            if not name[:1].isupper() or cursor.peek().text != "(":
                continue
            arguments = cursor.consume_group()
            if name == "InferShape":
                registration.infer_shape = RegisteredFunction(
                    parse_expression(arguments), namespace
                )
            elif name == "InferDataType":
                registration.infer_dtype = RegisteredFunction(
                    parse_expression(arguments), namespace
                )
            elif name == "InferOutDataTypeSameWithFirstInput":
                registration.copies_first_dtype = True
            elif name == "InputsDataDependency":
                registration.value_inputs += evaluate_indices(arguments)
            elif name == "OutputShapeDependOnCompute" and arguments:
                registration.data_dependent_outputs += evaluate_indices(arguments)
            elif name == "PrivateAttr":
                defaults = map(evaluate_argument, split_arguments(arguments)[1:])
                registration.private_attrs.append(encode_attr(next(defaults, None)))

    def run_function(
        self,
        function: RegisteredFunction,
        context: InferShapeContext,
        max_step_count: int = MAX_CPP_STEPS,
    ) -> LogMessage | None:
        """Run `function` on `context`, and return None or the reason why it failed.

        Raises:
            CppError: The code is unsupported, or has undefined behavior.
        """
        with self._lock:
            token = CURRENT_CONTEXT.set(context)
            try:
                status = self._evaluator.run_function(
                    *function, [make_pointer(context)], max_step_count
                )
            finally:
                CURRENT_CONTEXT.reset(token)
                self.step_count = self._evaluator.step_count
            if status is None:
                raise CppExecutionError(function.expression.line, "the function returns no status")
            if status == GRAPH_SUCCESS:
                return None
            line = self._evaluator.last_return_line or function.expression.line
        return context.errors[0] if context.errors else LogMessage(line, "it returns a failure")


def get_location(line: int, default_file: str) -> Location:
    return Location(line.file if isinstance(line, SourceLine) else default_file, int(line))


def _get_version(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


@lru_cache(maxsize=64)
def _load_version(path: str, _version: tuple[int, int]) -> tuple[Program, list[tuple[int, int]]]:
    program = Program(path)
    return program, list(map(_get_version, program.headers))


def load_program(path: str) -> Program:
    """Return the program of `path`. It is parsed again if the file or a header has changed."""
    program, header_versions = _load_version(path, _get_version(path))
    if header_versions == list(map(_get_version, program.headers)):
        return program
    _load_version.cache_clear()
    return _load_version(path, _get_version(path))[0]
