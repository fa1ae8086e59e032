"""The value types of definition keys: how each is validated, parsed, serialized and compared."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from opreg.define.consistency import find_function_error
from opreg.define.located_data import KeyPath
from opreg.define.type_strings import normalize_rule
from opreg.model.dialect import Function
from opreg.model.formats import get_format_name
from opreg.model.index_map import IndexMap
from opreg.model.spec import Requirement, TensorValue

type FunctionFormatter = Callable[[Function | None], str | None]
"""Converts a function of a spec to the "module:function" that an output file must contain."""


def wrap_string(value: object) -> object:
    """Convert a lone string to a list of one string."""
    return [value] if isinstance(value, str) else value


def replace_null(value: object) -> object:
    """Convert a null value, such as that of `inputs:` with no entries, to an empty mapping."""
    return {} if value is None else value


NULL_AS_EMPTY = BeforeValidator(replace_null)
Strings = Annotated[
    list[StrictStr], BeforeValidator(wrap_string, json_schema_input_type=str | list[str])
]
DocString = Annotated[StrictStr, BeforeValidator(lambda text: "" if text is None else text)]
FunctionName = Annotated[Any, Field(json_schema_extra={"type": "string"})]


class InlineMapping(dict[str, object]):
    """A mapping that the YAML writer prints in flow style."""


class ParseContext(ABC):
    """Receives the errors found while validated data is converted to spec fields."""

    has_invalid_rule = False
    """Whether a rule could not be parsed, so that checking the others would give false errors."""

    @abstractmethod
    def report_error(self, path: KeyPath, message: str) -> None:
        """Report an error at the entry that `path` leads to."""

    def parse_rule[Result](
        self, path: KeyPath, parse: Callable[[str], Result], text: object, fallback: Result
    ) -> Result:
        """Return `parse(str(text))`, or report its ValueError and return `fallback`."""
        try:
            return parse(str(text))
        except ValueError as error:
            self.report_error(path, str(error))
            self.has_invalid_rule = True
            return fallback


class ValueType[Data, Value]:
    """A key's value type. This base class stores and serializes the validated data unchanged.

    `Data` is the type after schema validation, and `Value` the type of the spec field.

    Args:
        annotation: The pydantic annotation that validates the data and gives its JSON Schema.
    """

    is_structured: ClassVar[bool] = False
    is_function: ClassVar[bool] = False
    has_clause: ClassVar[bool] = True
    """Whether `make_clause_data` applies, so that `OpBuilder` gets a method for the key."""
    clause_help: ClassVar[str] = "Takes the value."

    def __init__(self, annotation: object) -> None:
        self.annotation = annotation

    def parse_data(
        self, data: Data, inherited: Value | None, path: KeyPath, context: ParseContext
    ) -> object:
        """Return the field value for `data`. `inherited` is the value from `extends`, if any."""
        return data

    def to_yaml(self, value: Value, format_function: FunctionFormatter) -> object:
        """Return the YAML data that parses back to `value`."""
        return value

    def to_json(self, value: Value) -> object:
        """Return `value` as `opreg show --json` prints it."""
        return value

    def make_clause_data(self, arguments: Sequence[object], previous: Data | None) -> object:
        """Return the data for a decorator clause. `previous` is that of an earlier such clause.

        Raises:
            TypeError: The number of `arguments` is wrong.
        """
        if len(arguments) != 1:
            raise TypeError(f"takes 1 argument, got {len(arguments)}")
        return arguments[0]

    def are_equivalent(self, old: Value, new: Value) -> bool:
        """Return whether `opreg diff` treats two values as equal."""
        return old == new

    def is_breaking_change(self, old: Value, new: Value) -> bool:
        """Return whether the change from `old` to `new` can break a caller."""
        return True


class Structured(ValueType[object, object]):
    """A value whose meaning depends on other keys, so the builder has dedicated code for it."""

    is_structured = True
    has_clause = False


class AttrValue(Structured):
    """A value of an attr, or a tuple of such values."""

    def to_yaml(self, value: object, format_function: FunctionFormatter) -> object:
        if isinstance(value, TensorValue):
            return InlineMapping(value._asdict())
        if isinstance(value, IndexMap):
            return str(value)
        if isinstance(value, Mapping):
            return InlineMapping({k: self.to_yaml(v, format_function) for k, v in value.items()})
        if isinstance(value, tuple):
            return tuple(self.to_yaml(item, format_function) for item in value)
        return value


class _Flag(ValueType[bool, bool]):
    clause_help = "Takes no argument."

    def make_clause_data(self, arguments: Sequence[object], previous: bool | None) -> bool:
        if arguments:
            raise TypeError(f"takes no argument, got {len(arguments)}")
        return True


class _Doc(ValueType[str, str]):
    def parse_data(self, data: str, inherited: object, path: KeyPath, context: ParseContext) -> str:
        return data.strip()


class Rule(ValueType[object, str | None]):
    """An expression of the rule language, stored in its normal spelling."""

    def parse_data(
        self, data: object, inherited: object, path: KeyPath, context: ParseContext
    ) -> str | None:
        return context.parse_rule(path, normalize_rule, data, None)


class Sequential(ValueType[list[object], tuple[object, ...]]):
    """A list, stored as a tuple in the order given. `opreg diff` compares it as a set."""

    clause_help = "Takes each element as an argument."

    def parse_data(
        self, data: list[object], inherited: object, path: KeyPath, context: ParseContext
    ) -> tuple[object, ...]:
        return tuple(data)

    def make_clause_data(self, arguments: Sequence[object], previous: object) -> list[object]:
        return list(arguments)

    def are_equivalent(self, old: tuple[object, ...], new: tuple[object, ...]) -> bool:
        return set(old) == set(new)

    def is_breaking_change(self, old: tuple[object, ...], new: tuple[object, ...]) -> bool:
        return not set(old) <= set(new)


class NameSet(ValueType[list[str], tuple[str, ...]]):
    """A set of names, stored as a sorted tuple."""

    clause_help = "Takes each name as an argument. Repeated clauses accumulate."

    def parse_data(
        self, data: list[str], inherited: object, path: KeyPath, context: ParseContext
    ) -> tuple[str, ...]:
        return tuple(sorted(set(data)))

    def make_clause_data(self, arguments: Sequence[object], previous: list[str] | None) -> object:
        return [*(previous or ()), *arguments]


class _NumberSet(ValueType[list[float], tuple[float, ...]]):
    def parse_data(
        self, data: list[float], inherited: object, path: KeyPath, context: ParseContext
    ) -> tuple[float, ...]:
        if any(map(math.isnan, data)):
            context.report_error(path, f"{path[-1]} cannot hold NaN, which equals no element")
        return tuple(sorted(set(data)))


class _Formats(ValueType[list[str], tuple[str, ...]]):
    def parse_data(
        self, data: list[str], inherited: object, path: KeyPath, context: ParseContext
    ) -> tuple[str, ...]:
        formats = []
        for spelling in data:
            try:
                formats.append(get_format_name(spelling))
            except ValueError as error:
                context.report_error(path, str(error))
                formats.append("ND")
        return tuple(dict.fromkeys(formats))


type _Pairs = tuple[tuple[str, str], ...]


class _StringMap(ValueType[dict[str, str], _Pairs]):
    """Strings by name, merged with the inherited ones and stored as sorted pairs."""

    has_clause = False

    def parse_data(
        self, data: dict[str, str], inherited: _Pairs | None, path: KeyPath, context: ParseContext
    ) -> _Pairs:
        return tuple(sorted((dict(inherited or ()) | data).items()))

    def to_yaml(self, value: _Pairs, format_function: FunctionFormatter) -> object:
        return InlineMapping(value)

    def to_json(self, value: _Pairs) -> object:
        return dict(value)


class _RuleMap(_StringMap):
    """Rules by name, stored as pairs in the order given, after the inherited ones."""

    def parse_data(
        self, data: dict[str, str], inherited: _Pairs | None, path: KeyPath, context: ParseContext
    ) -> _Pairs:
        pairs = [
            (name, context.parse_rule((*path, name), normalize_rule, text, "0"))
            for name, text in data.items()
        ]
        return (*(inherited or ()), *pairs)

    def to_yaml(self, value: _Pairs, format_function: FunctionFormatter) -> object:
        return dict(value)


class Requirements(ValueType[Sequence[dict[str, str]], tuple[Requirement, ...]]):
    """Conditions with optional messages, stored after the inherited ones."""

    has_clause = False

    def parse_data(
        self,
        data: Sequence[dict[str, str]],
        inherited: tuple[Requirement, ...] | None,
        path: KeyPath,
        context: ParseContext,
    ) -> tuple[Requirement, ...]:
        requirements = list(inherited or ())
        for index, item in enumerate(data):
            rule = context.parse_rule((*path, index), normalize_rule, item.get("rule"), "True")
            requirements.append(Requirement(rule, item.get("message", "").strip()))
        return tuple(requirements)

    def to_yaml(self, value: tuple[Requirement, ...], format_function: FunctionFormatter) -> object:
        return [item._asdict() if item.message else item.rule for item in value]

    def to_json(self, value: tuple[Requirement, ...]) -> object:
        return [requirement._asdict() for requirement in value]


class FunctionType(ValueType[Function | None, Function | None]):
    """A function, or its name as "module:function"."""

    is_function = True
    clause_help = 'Takes the function, or its name as "module:function".'

    def parse_data(
        self, data: Function | None, inherited: object, path: KeyPath, context: ParseContext
    ) -> Function | None:
        if message := find_function_error(str(path[0]), data):
            context.report_error(path, message)
        return data

    def to_yaml(self, value: Function | None, format_function: FunctionFormatter) -> object:
        return format_function(value)


class _FunctionMap(ValueType[dict[str, Function | None], Mapping[str, Function]]):
    is_function = True
    has_clause = False

    def parse_data(
        self,
        data: dict[str, Function | None],
        inherited: object,
        path: KeyPath,
        context: ParseContext,
    ) -> object:
        return {
            name: FUNCTION.parse_data(function or "", None, (*path, name), context)
            for name, function in data.items()
        }

    def to_yaml(self, value: Mapping[str, Function], format_function: FunctionFormatter) -> object:
        return {name: format_function(function) for name, function in value.items()}


STRING = ValueType[str, str](StrictStr)
FLAG = _Flag(StrictBool)
DOC = _Doc(DocString)
NAMES = Sequential(Strings)
NUMBER_SET = _NumberSet(list[StrictInt | StrictFloat])
FORMATS = _Formats(Strings)
STRING_RULE = Rule(StrictStr)
INTEGER_RULE = Rule(StrictStr | StrictInt)
STRING_MAP = _StringMap(dict[StrictStr, StrictStr])
RULE_MAP = _RuleMap(dict[StrictStr, StrictStr | StrictInt])
FUNCTION = FunctionType(FunctionName)
FUNCTION_MAP = _FunctionMap(dict[StrictStr, FunctionName])
