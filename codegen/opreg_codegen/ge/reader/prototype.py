"""Converts REG_OP blocks to op specs."""

from collections.abc import Callable
from functools import partial

from opreg.define.builder import build_spec
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.source_formats import Origin
from opreg.support.errors import Location, Problem
from opreg.support.messages import format_unknown_name
from opreg_codegen.cpp.constants import evaluate_default
from opreg_codegen.cpp.lexer import Token, join_tokens
from opreg_codegen.ge.comments import parse_doc_comment
from opreg_codegen.ge.environment import GRAPH_ENVIRONMENT
from opreg_codegen.ge.reader.blocks import Block, Clause, iter_blocks
from opreg_codegen.ge.reader.port_types import WarnFunction, find_type_variable, parse_dtype_set
from opreg_codegen.ge.sources import REG_OP
from opreg_codegen.ge.spellings import ATTR_TYPES, DTYPE_BY_TOKEN, TOKEN_BY_DTYPE, repair_dtype

_CLAUSES: dict[str, tuple[str, dict[str, bool]]] = {
    "INPUT": ("inputs", {}),
    "OPTIONAL_INPUT": ("inputs", {"optional": True}),
    "DYNAMIC_INPUT": ("inputs", {"dynamic": True}),
    "OUTPUT": ("outputs", {}),
    "DYNAMIC_OUTPUT": ("outputs", {"dynamic": True}),
    "ATTR": ("attrs", {"required": False}),
    "REQUIRED_ATTR": ("attrs", {"required": True}),
    "GRAPH": ("regions", {}),
    "DYNAMIC_GRAPH": ("regions", {"dynamic": True}),
    "DATATYPE": ("types", {}),
}
"""For each clause, the section of the definition that it adds to and the keys that it implies."""
_ATTR_TYPE_BY_LOWER_CASE = {name.lower(): name for name in ATTR_TYPES}


def read_prototypes(path: str, text: str, loader: DefinitionLoader) -> None:
    """Add the ops of the REG_OP blocks in `text`, and their diagnostics, to `loader`."""
    for block in iter_blocks(path, text, loader.defines, loader.problems):
        reader = _BlockReader(block, path, loader.dialect or "ge")
        loader.problems += reader.diagnostics
        is_valid = all(diagnostic.warning for diagnostic in reader.diagnostics)
        if is_valid and (spec := build_spec(reader.definition, loader.problems)):
            loader.specs.append(spec)


class _BlockReader:
    def __init__(self, block: Block, path: str, dialect: str) -> None:
        data = LocatedDict()
        origin = Origin.of(path, block.line, REG_OP, data, block.comment)
        self.definition = RawDefinition(dialect, block.name, data, origin)
        self.diagnostics: list[Problem] = []
        self._variable_names = {
            clause.arguments[0].text.strip('"')
            for clause in block.clauses
            if clause.keyword == "DATATYPE" and clause.arguments
        }
        for clause in block.clauses:
            try:
                self._read_clause(clause)
            except ValueError as error:
                self._add_diagnostic(clause.line, str(error), is_warning=False)
        self._complete_type_variables()
        self._add_docs(block.comment)

    def _add_diagnostic(self, line: int, message: str, is_warning: bool) -> None:
        location = Location(self.definition.location.file, line)
        self.diagnostics.append(Problem(location, message, self.definition.name, is_warning))

    def _read_clause(self, clause: Clause) -> None:
        if clause.keyword not in _CLAUSES:
            raise ValueError(format_unknown_name("clause", clause.keyword, _CLAUSES))
        section, implied_keys = _CLAUSES[clause.keyword]
        name_tokens, tokens = _partition_at_comma(clause.arguments)
        if len(name_tokens) != 1 or (section == "regions") == bool(tokens):
            expected = "a name" if section == "regions" else "a name, a comma and a type"
            raise ValueError(f"{clause.keyword} takes {expected}")
        name = name_tokens[0].text.strip('"')

        def add_warning(line: int, message: str) -> None:
            self._add_diagnostic(line, f"{clause.keyword} {name}: {message}", is_warning=True)

        for macro in dict.fromkeys([token.macro for token in clause.arguments if token.macro]):
            add_warning(clause.line, f"{macro} is read as this file's #define gives it")
        item: dict[str, object] = dict(implied_keys)
        try:
            if section == "attrs":
                is_required = implied_keys["required"]
                item |= _read_attr(tokens, is_required, partial(add_warning, clause.line))
            elif section == "types":
                item |= _read_type_variable(tokens, clause.line, add_warning)
            elif section != "regions":
                variable = find_type_variable(tokens, self._variable_names)
                item["type"] = variable or parse_dtype_set(tokens, clause.line, add_warning)
        except ValueError as error:
            raise ValueError(f"{clause.keyword} {name}: {error}") from None
        if diagnostic := self.definition.add(section, name, item, clause.line):
            self.diagnostics.append(diagnostic)

    def _complete_type_variables(self) -> None:
        """Apply GE's rules: DATATYPE is optional, and a variable with no input reads an attr."""
        data = self.definition.data
        input_variables, output_variables = (
            [port["type"] for port in data.get(section, {}).values() if type(port["type"]) is str]
            for section in ("inputs", "outputs")
        )
        for name in input_variables + output_variables:
            if name not in data.get("types", ()):
                self.definition.add("types", name, {}, self.definition.location.line)
        for name, variable in data.get("types", {}).items():
            attr_type = data.get("attrs", {}).get(name, {}).get("type")
            is_unbound = name not in input_variables and "promote" not in variable
            if is_unbound and attr_type in ("dtype", "int"):
                variable["attr"] = name

    def _add_docs(self, comment: str) -> None:
        data = self.definition.data
        item_keys = {(section, name) for section in data for name in data[section]}
        docs = parse_doc_comment(comment, item_keys)
        for (section, name), doc in docs.item_docs.items():
            data[section][name]["doc"] = doc
        data["doc"] = docs.op_doc


def _partition_at_comma(tokens: list[Token]) -> tuple[list[Token], list[Token]]:
    """Return the tokens before the first comma and those after it."""
    index = next((i for i, token in enumerate(tokens) if token.text == ","), len(tokens))
    return tokens[:index], tokens[index + 1 :]


def _read_attr(
    tokens: list[Token], is_required: bool, warn: Callable[[str], None]
) -> dict[str, object]:
    """Read `Type` or `Type, default`."""
    type_tokens, default_tokens = _partition_at_comma(tokens)
    type_text = join_tokens(type_tokens)
    type_name = _ATTR_TYPE_BY_LOWER_CASE.get(type_text.lower())
    if type_name is None:
        raise ValueError(format_unknown_name("type", type_text, ATTR_TYPES))
    if type_name != type_text:
        warn(f"{type_text} is not a GE attr type; read as {type_name}")
    attr_type = ATTR_TYPES[type_name]
    if is_required and default_tokens:
        raise ValueError("a required attr takes no default; did you mean ATTR?")
    if not default_tokens:
        if not is_required:
            warn("the default is missing; read as an optional attr with no default")
        return {"type": attr_type}
    repaired_tokens = [_repair_dtype_token(token, warn) for token in default_tokens]
    default = evaluate_default(repaired_tokens, attr_type, GRAPH_ENVIRONMENT)
    return {"type": attr_type, "default": default}


def _repair_dtype_token(token: Token, warn: Callable[[str], None]) -> Token:
    is_unknown_dtype = token.text[:3].upper() == "DT_" and token.text not in DTYPE_BY_TOKEN
    if is_unknown_dtype and (dtype := repair_dtype(token.text)):
        warn(f"{token.text} is not a GE dtype; read as {dtype}")
        return token._replace(text=TOKEN_BY_DTYPE[dtype])
    return token


def _read_type_variable(tokens: list[Token], line: int, warn: WarnFunction) -> dict[str, object]:
    """Read the second argument of DATATYPE."""
    words = [t.text.strip('"') for t in tokens if t.kind != "punctuation" and t.text != "ge"]
    match words:
        case ["Promote", *operands]:
            return {"promote": operands}
        case ["OrderedTensorTypeList", *_]:
            raise ValueError("OrderedTensorTypeList is not supported")
        case ["ListTensorType", *_]:
            start = [token.text.strip('"') for token in tokens].index("ListTensorType") + 2
            return {"dtypes": parse_dtype_set(tokens[start:-1], line, warn), "per_tensor": True}
    return {"dtypes": parse_dtype_set(tokens, line, warn)}
