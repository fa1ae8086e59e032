"""`KeyTable`: the keys of one kind of mapping in a definition, and what is derived from them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from opreg.define.located_data import KeyPath
from opreg.define.value_types import (
    FunctionFormatter,
    InlineMapping,
    ParseContext,
    ValueType,
    replace_null,
)

forbid_extra_keys = with_config(ConfigDict(extra="forbid"))

_SAME_AS_NAME = ""


def allow_null(schema: Any) -> BeforeValidator:
    """Return a validator by which null stands for an empty mapping of `schema`."""
    return BeforeValidator(replace_null, json_schema_input_type=schema | None)


def allow_short_form(schema: Any, key: str, short_type: Any) -> BeforeValidator:
    """Return a validator by which a `short_type` value stands for `{key: value}` of `schema`."""

    def expand_short_form(value: object) -> object:
        return value if isinstance(value, dict) else {} if value is None else {key: value}

    return BeforeValidator(expand_short_form, json_schema_input_type=short_type | schema | None)


@dataclass(slots=True)
class Key:
    """One key of a definition.

    Attributes:
        name: Its spelling in YAML and in the decorator.
        type: How its value is validated, parsed and serialized.
        description: One sentence for the JSON Schema and the decorator's docstring.
        field: The field of the spec record that holds it: `name` by default, or None if the key
            has no field of its own.
        diff: "generic" reports any change between two of opreg's own definitions, "dedicated"
            leaves the key to code in `opreg_codegen.diff`, and "ignored" is for keys that callers
            cannot observe.
        is_inherited: Whether an op takes the value from the files that it extends.
    """

    name: str
    type: ValueType[Any, Any]
    description: str = ""
    field: str | None = _SAME_AS_NAME
    diff: Literal["generic", "dedicated", "ignored"] = "generic"
    is_inherited: bool = True

    def __post_init__(self) -> None:
        if self.field == _SAME_AS_NAME:
            self.field = self.name
        if self.type.is_function:  # Functions are no part of a contract.
            self.diff, self.is_inherited = "ignored", False

    @property
    def annotation(self) -> object:
        """The pydantic annotation of its value, with the description."""
        if not self.description:
            return self.type.annotation
        return Annotated[self.type.annotation, Field(description=self.description)]


class KeyTable:
    """The keys of one kind of mapping, in the order in which YAML is written.

    Attributes:
        schema: A TypedDict of the keys, for pydantic.
        by_field: The keys that have a field of their own, by the name of that field.
    """

    def __init__(self, schema_name: str, *keys: Key) -> None:
        self._keys = keys
        self.by_field = {key.field: key for key in keys if key.field}
        self._parsers = {
            key.name: (field, key.type.parse_data)
            for field, key in self.by_field.items()
            if not key.type.is_structured
        }
        make_typed_dict: Callable[..., type] = TypedDict  # type: ignore[assignment]
        annotations = {key.name: key.annotation for key in keys}
        self.schema = forbid_extra_keys(make_typed_dict(schema_name, annotations, total=False))

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def parse_fields(
        self, data: Mapping[str, object], base: object, path: KeyPath, context: ParseContext
    ) -> dict[str, Any]:
        """Return the field values for the keys of validated `data`, structured keys aside.

        `base` is the record that is inherited, or None.
        """
        fields = {}
        for name, value in data.items():
            if name in self._parsers:
                field, parse = self._parsers[name]
                fields[field] = parse(value, getattr(base, field, None), (*path, name), context)
        return fields

    def to_yaml(
        self,
        record: object,
        base: object,
        overrides: Mapping[str, object],
        format_function: FunctionFormatter = str,
    ) -> dict[str, object]:
        """Return the YAML mapping of the fields in which `record` differs from `base`.

        `overrides` gives the data of keys that the caller serializes itself; None omits the key.
        """
        data = {}
        for key in self._keys:
            value = overrides.get(key.name)
            if key.field and key.name not in overrides:
                value = getattr(record, key.field)
                is_default = value is None or value == getattr(base, key.field)
                value = None if is_default else key.type.to_yaml(value, format_function)
            if value is not None:
                data[key.name] = value
        return data

    def to_json(self, record: object, /, **overrides: object) -> dict[str, object]:
        """Return every field of `record` but its functions, with `overrides` by field name."""
        return overrides | {
            field: key.type.to_json(getattr(record, field))
            for field, key in self.by_field.items()
            if field not in overrides and not key.type.is_function
        }


class Record[Value](ValueType[Mapping[str, object], Value | None]):
    """A nested mapping with a key table of its own, stored as an instance of `record_class`."""

    has_clause = False

    def __init__(self, record_class: Callable[..., Value], keys: KeyTable) -> None:
        super().__init__(keys.schema)
        self._record_class, self._keys = record_class, keys

    def parse_data(
        self, data: Mapping[str, object], inherited: object, path: KeyPath, context: ParseContext
    ) -> Value:
        return self._record_class(**self._keys.parse_fields(data, None, path, context))

    def to_yaml(self, value: Value | None, format_function: FunctionFormatter) -> object:
        return InlineMapping(self._keys.to_yaml(value, self._record_class(), {}, format_function))

    def to_json(self, value: Value | None) -> object:
        return None if value is None else self._keys.to_json(value)
