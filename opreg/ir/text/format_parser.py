"""Parses the parameters of a dialect's type, attribute or enum by its assembly format."""

import re
from collections.abc import Callable, Sequence

from opreg.ir.text import dense
from opreg.ir.text.attribute_values import to_attr_value
from opreg.ir.text.cursor import Cursor
from opreg.model.assembly import IDENTIFIER, FormatElement, is_bare_list, parse_format
from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.support.messages import format_unknown_name

_NUMBER_DTYPES = {"int": "int64", "float": "float64"}


class FormatParser:
    """Parses one instance of `declaration`, whose mnemonic has been consumed."""

    def __init__(
        self,
        cursor: Cursor,
        declaration: EnumSpec | ParametricSpec,
        parse_attribute: Callable[[], object],
    ) -> None:
        self._cursor = cursor
        self._declaration = declaration
        self._parse_attribute = parse_attribute
        self._parameters = {parameter.name: parameter for parameter in declaration.parameters}
        self._values: dict[str, object] = {}

    def parse_instance(self, start: int) -> object:
        """Parse the parameters and return the instance. `start` is the position for errors."""
        declaration = self._declaration
        self._parse_elements(parse_format(declaration.format, declaration.parameters))
        is_enum = isinstance(declaration, EnumSpec)
        try:
            return declaration.convert(self._values["value"] if is_enum else self._values)
        except ValueError as error:
            self._cursor.raise_error(f"{declaration.qualified_name}: {error}", start)

    def _accept_literal(self, text: str) -> bool:
        if re.match(IDENTIFIER, text):
            return self._cursor.accept_keyword(text)
        return self._cursor.accept_literal(text.strip())

    def _parse_elements(self, elements: Sequence[FormatElement]) -> None:
        for index, (kind, text, parts) in enumerate(elements):
            if kind == "literal" and not self._accept_literal(text):
                self._cursor.raise_expected(repr(text))
            elif kind == "parameter":
                self._parse_parameter(text, is_bare_list(elements, index))
            elif kind == "group":
                start = self._cursor.position
                is_present = self._accept_literal(parts[0].text)
                self._cursor.position = start
                self._parse_elements(parts if is_present else ())
            elif kind == "struct":
                self._parse_struct([part.text for part in parts])

    def _parse_struct(self, names: Sequence[str]) -> None:
        cursor, is_first = self._cursor, True
        while True:
            start = cursor.position
            name = (is_first or cursor.accept_literal(",")) and cursor.accept_identifier()
            if not name or not cursor.accept_literal("="):
                cursor.position = start
                return
            missing = [candidate for candidate in names if candidate not in self._values]
            if name not in missing:
                cursor.raise_error(format_unknown_name("parameter", name, missing), start)
            self._parse_parameter(name, is_bare=False)
            is_first = False

    def _parse_parameter(self, name: str, is_bare: bool) -> None:
        parameter = self._parameters[name]
        value_type = parse_attr_type(parameter.type).members[0]  # `T` of `T | None`.
        self._values[name] = self._parse_value(parameter, value_type, is_bare)

    def _parse_value(self, parameter: Attr, value_type: AttrType, is_bare: bool = False) -> object:
        cursor = self._cursor
        enums = [used for used in parameter.uses if isinstance(used, EnumSpec)]
        if value_type.name == "list" or (is_bare and any(enum.flags for enum in enums)):
            return self._parse_list(parameter, value_type, is_bare)
        if enums:
            return cursor.parse_name(f"a case of {value_type.name}")
        if value_type.name in _NUMBER_DTYPES:
            start = cursor.skip_whitespace()
            token = dense.parse_number(cursor)
            return dense.decode_scalar_at(
                cursor, start, token, _NUMBER_DTYPES[value_type.name]
            ).item()
        return to_attr_value(self._parse_attribute(), value_type.kinds)

    def _parse_list(self, parameter: Attr, list_type: AttrType, is_bare: bool) -> list[object]:
        """Parse a list, or the cases of a flags enum."""
        cursor = self._cursor
        item_type = list_type.parts[0] if list_type.parts else list_type
        if not is_bare:
            cursor.parse_literal("[")
            return cursor.parse_list(lambda: self._parse_value(parameter, item_type), "]")
        if list_type.parts and cursor.peek_character() in ">)]":
            return []
        items = [self._parse_value(parameter, item_type)]
        while cursor.accept_literal(","):
            items.append(self._parse_value(parameter, item_type))
        return items
