"""Reads OpDef classes, by evaluating their constructors on the builders of op_def.h."""

from dataclasses import replace

from opreg.define.builder import build_spec
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.source_formats import Origin
from opreg.support.errors import Location, Problem
from opreg_codegen.cpp import nodes
from opreg_codegen.cpp.declarations import MacroCall, SymbolTable
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.evaluator import Evaluator
from opreg_codegen.cpp.lexer import Lexer, Token, join_tokens
from opreg_codegen.cpp.parser import parse_expression
from opreg_codegen.cpp.translation_unit import preprocess_file
from opreg_codegen.ge.columns import Column, ColumnSource, add_ports
from opreg_codegen.ge.reader.builders import OP_DEF_ENVIRONMENT, OpAICoreConfig, OpDef
from opreg_codegen.ge.sources import BARE_CPU_OP_DEF, OP_DEF

_ADD_MACRO, _CONFIG_MACRO = "OP_ADD", "REGISTER_OP_AICORE_CONFIG"
_LEXER = Lexer(r"ge::(?:DT|FORMAT)_\w++")  # Most of an OpDef is lists of these.


def read_op_defs(path: str, text: str, loader: DefinitionLoader) -> None:
    """Add the ops of the OpDefs in `text`, and their diagnostics, to `loader`.

    Raises:
        CppError: The file as a whole cannot be preprocessed or indexed.
    """
    try:
        tokens = preprocess_file(path, text, loader.defines, _LEXER)
        evaluator = Evaluator(tokens, OP_DEF_ENVIRONMENT)
    except RecursionError:
        raise CppError(0, "the code is nested too deeply to evaluate") from None
    for name, line in _find_op_classes(path, tokens, evaluator.file_table, loader.problems).items():
        try:
            op_def, data = _evaluate_op_def(evaluator, name, line), LocatedDict()
            source = BARE_CPU_OP_DEF if op_def.is_cpu_only and not op_def.attrs else OP_DEF
            definition = RawDefinition(
                loader.dialect or "ge", name, data, Origin.of(path, line, source, data)
            )
            _populate_definition(definition, op_def, loader.problems)
        except CppError as error:
            loader.problems.append(Problem(Location(path, error.line), str(error), name))
        else:
            if spec := build_spec(definition, loader.problems):
                loader.specs.append(spec)


def _find_op_classes(
    path: str, tokens: list[Token], table: SymbolTable, diagnostics: list[Problem]
) -> dict[str, int]:
    """Return the line of each class to read, and report the registrations that are not read."""

    def add_diagnostic(line: int, message: str, op_name: str | None = None) -> None:
        """Add an error about the file, or a warning about the op `op_name`."""
        diagnostics.append(Problem(Location(path, line), message, op_name, op_name is not None))

    class_lines = {
        name: symbol.line
        for name, symbols in table.symbols.items()
        for symbol in symbols
        if isinstance(symbol, SymbolTable) and "OpDef" in symbol.bases
    }
    registrations = [call for call in table.macro_calls if call.name == _ADD_MACRO]
    registration_lines = {call.line for call in registrations}
    for line in [token.line for token in tokens if token.text == _ADD_MACRO]:
        if line not in registration_lines:
            add_diagnostic(line, f"opreg cannot read the declaration before this {_ADD_MACRO}")
    if registrations:
        call_lines = {_get_argument(call, 0): call.line for call in registrations}
        class_lines = {name: class_lines.get(name, line) for name, line in call_lines.items()}
    else:
        for name, line in class_lines.items():
            add_diagnostic(line, f"{_ADD_MACRO}({name}) is missing, so GE does not know it", name)
    for call in table.macro_calls:
        if call.name == _CONFIG_MACRO and (name := _get_argument(call, 0)) not in class_lines:
            chip = _get_argument(call, 1)
            message = f"the config of {chip} is not read, as the OpDef is in another file"
            add_diagnostic(call.line, message, name)
        elif "OPDEF" in call.name:
            add_diagnostic(call.line, f"the macro {call.name} is not defined in this file")
    return class_lines


def _get_argument(call: MacroCall, index: int) -> str:
    return join_tokens(call.arguments[index]) if index < len(call.arguments) else ""


def _evaluate_op_def(evaluator: Evaluator, name: str, line: int) -> OpDef:
    op_def = OpDef()
    evaluator.construct_object(name, op_def, [name], line)
    for call in evaluator.file_table.macro_calls:
        if call.name == _CONFIG_MACRO and _get_argument(call, 0) == name:
            function = parse_expression(call.arguments[-1])
            config = evaluator.evaluate_expression(nodes.Call(call.line, function, []))
            if not isinstance(config, OpAICoreConfig):
                function_name = join_tokens(call.arguments[-1])
                raise CppError(call.line, f"{function_name} does not return an OpAICoreConfig")
            op_def.ai_core.call_method("AddConfig", [_get_argument(call, 1), config], call.line)
    return op_def


def _populate_definition(
    definition: RawDefinition, op_def: OpDef, diagnostics: list[Problem]
) -> None:
    ports = op_def.ports
    if op_def.is_cpu_only:  # The lists of a CPU kernel are independent sets, and not columns.
        ports = {
            key: replace(port, dtypes=_to_set(port.dtypes), formats=_to_set(port.formats))
            for key, port in ports.items()
        }
    add_ports(definition, ports, op_def.ai_core.chips, diagnostics)
    for name, attr in op_def.attrs.items():
        definition.add("attrs", name, attr.data, attr.declaration_line)
    definition.data["doc"] = "\n\n".join(op_def.doc_paragraphs)
    if op_def.mc2.has_group:
        definition.data["effect"] = "collective"


def _to_set(source: ColumnSource) -> ColumnSource:
    if isinstance(source, Column):
        return Column(tuple(dict.fromkeys(source.entries)), is_list=True)
    return source
