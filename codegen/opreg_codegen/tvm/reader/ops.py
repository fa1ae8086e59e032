"""Converts attrs structs to op specs."""

from collections.abc import Iterator
from functools import partial

from opreg.define.builder import build_spec
from opreg.define.loader import DefinitionLoader
from opreg.define.located_data import LocatedDict, RawDefinition
from opreg.define.source_formats import ASPECTS, Origin, Source
from opreg.model.attrs import Attr, AttrType
from opreg.support.errors import Location, Problem
from opreg_codegen.cpp.errors import CppError
from opreg_codegen.cpp.lexer import decode_source
from opreg_codegen.cpp.translation_unit import preprocess_file
from opreg_codegen.tvm.comments import CommentIndex
from opreg_codegen.tvm.reader.structs import Field, Struct, find_attrs_structs, parse_string_tokens
from opreg_codegen.tvm.reader.values import evaluate_field_value, parse_field_type
from opreg_codegen.tvm.spellings import ALIAS_KEY, infer_op_name

# Most of TVM's defaults are in its Python functions, so a field without one may still have one.
ATTRS_HEADER = Source(
    "TVM attrs", ASPECTS - {"attrs", "attr_types", "dtype_attrs", "unions", "defaults", "float64"}
)

_ATTR_KEY_BY_TRAIT = {
    **dict.fromkeys(["DefaultValue", "default_value", "set_default"], "default"),
    "set_lower_bound": "min",
    "set_upper_bound": "max",
}
_IGNORED_TRAITS = {"Metadata", "repr", "compare", "hash", "init", "kw_only", "AttachFieldFlag"}
_IGNORED_TRAITS |= {"SEqHashDef", "SEqHashIgnore"}
"""The traits that do not constrain a field's values."""


def read_attrs_header(path: str, content: bytes, loader: DefinitionLoader) -> None:
    """Add the ops of a header, and their diagnostics, to `loader`."""
    try:
        text = decode_source(content)
        structs = find_attrs_structs(preprocess_file(path, text, loader.defines))
    except CppError as error:
        loader.problems.append(Problem(Location(path, error.line), str(error)))
        return
    comments = CommentIndex(text)
    for struct in structs:
        if struct.line in comments.include_lines:  # It is read from its own file.
            continue
        op_names = comments.get_op_names(struct.line)
        for qualified_name in op_names or [infer_op_name(struct.name, struct.type_key)]:
            dialect, _, name = qualified_name.partition(".")
            reader = _StructReader(struct, loader.dialect or dialect, name, path, comments)
            loader.problems += reader.diagnostics
            is_valid = all(diagnostic.warning for diagnostic in reader.diagnostics)
            if is_valid and (spec := build_spec(reader.definition, loader.problems)):
                loader.specs.append(spec)


class _StructReader:
    def __init__(
        self, struct: Struct, dialect: str, name: str, path: str, comments: CommentIndex
    ) -> None:
        data = LocatedDict()
        self.definition = RawDefinition(
            dialect, name, data, Origin.of(path, struct.line, ATTRS_HEADER, data)
        )
        self.diagnostics: list[Problem] = []
        self._comments = comments
        data["doc"] = comments.get_doc(struct.line)
        if struct.type_key is None:
            self._add_diagnostic(struct.line, f"{struct.name} declares no type key")
        else:
            data["aliases"] = {ALIAS_KEY: struct.type_key}
        for error in [error for owner in struct.hierarchy for error in owner.errors]:
            self._add_diagnostic(error.line, str(error), is_warning=False)
        for field in self._iter_fields(struct):
            try:
                attr = self._read_attr(field)
            except ValueError as error:
                self._add_diagnostic(field.line, f"field {field.name}: {error}", is_warning=False)
            else:
                if diagnostic := self.definition.add("attrs", field.name, attr, field.member.line):
                    self.diagnostics.append(diagnostic)

    def _add_diagnostic(self, line: int, message: str, is_warning: bool = True) -> None:
        location = Location(self.definition.location.file, line)
        self.diagnostics.append(Problem(location, message, self.definition.name, is_warning))

    def _iter_fields(self, struct: Struct) -> Iterator[Field]:
        """Yield the reflected fields, or all the members if reflection is in another file."""
        fields = [field for owner in struct.hierarchy for field in owner.fields]
        yield from fields
        reflected_ids = {id(field.member) for field in fields}
        unreflected = {name: m for name, m in struct.members.items() if id(m) not in reflected_ids}
        if unreflected and not struct.is_reflected:
            message = "its reflection is in another file, so defaults are missing"
            self._add_diagnostic(struct.line, message)
            yield from (
                Field(member.line, name, member, []) for name, member in unreflected.items()
            )
        elif not struct.errors:
            for name, member in unreflected.items():
                message = f"member {name} is left out, as it has no reflection"
                self._add_diagnostic(member.line, message)

    def _read_attr(self, field: Field) -> dict[str, object]:
        def add_warning(line: int, message: str) -> None:
            self._add_diagnostic(line, f"field {field.name}: {message}")

        member = field.member
        attr_type = parse_field_type(member.type_tokens, partial(add_warning, member.line))
        attr: dict[str, object] = {"type": str(attr_type)}
        attr["doc"] = self._comments.get_doc(member.line)
        for trait, arguments in field.traits:
            if trait == "describe" and (doc := parse_string_tokens(arguments)) is not None:
                attr["doc"] = doc
            elif trait == "describe":
                add_warning(field.line, "its doc is not a string literal, and is left out")
            elif trait in _ATTR_KEY_BY_TRAIT:
                try:
                    value = evaluate_field_value(arguments, attr_type)
                    attr[_ATTR_KEY_BY_TRAIT[trait]] = _validate_value(value, attr_type)
                except ValueError as error:
                    add_warning(field.line, f"{trait} is left out: {error}")
            elif trait not in _IGNORED_TRAITS:
                add_warning(field.line, f"{trait} is not understood, and is left out")
        return attr


def _validate_value(value: object, attr_type: AttrType) -> object:
    try:
        return None if value is None else Attr("", str(attr_type)).validate_value(value)
    except ValueError as error:
        raise ValueError(f"it {error}") from None
