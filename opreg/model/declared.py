"""The enums, types and attributes that a dialect declares, and the classes of their values."""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, ClassVar, Literal, NamedTuple

from opreg.model.attrs import Attr, NamedAttrs, WrongTypeError
from opreg.model.formats import ND
from opreg.model.ir_types import Frozen
from opreg.model.names import to_python_name
from opreg.model.tensor_type import TensorType
from opreg.support.errors import CallError
from opreg.support.messages import format_unknown_name, truncate_repr

_class_cache: dict[EnumSpec | ParametricSpec, type] = {}
"""Equal declarations share a class, however often their file is read."""


class EnumCase(NamedTuple):
    """One case of an enum."""

    name: str
    value: int
    spelling: str
    """Its IR text."""
    doc: str = ""


class EnumSpec(NamedTuple):
    """The declaration of an enum."""

    dialect: str
    name: str
    cases: tuple[EnumCase, ...]
    mnemonic: str
    format: str
    flags: bool = False
    """Whether the cases are bits, of which a value may have several."""
    doc: str = ""

    @property
    def qualified_name(self) -> str:
        """The name with its dialect."""
        return f"{self.dialect}.{self.name}"

    @property
    def parameters(self) -> tuple[Attr, ...]:
        """As an attribute in IR text, an enum has this one parameter."""
        return (Attr("value", self.qualified_name, uses=(self,)),)

    @property
    def python_class(self) -> Any:
        """The class of its values, created on first use unless `bind` supplied one."""
        if self not in _class_cache:
            base: Any = Flags if self.flags else Enum
            self.bind(base(self.name, {case.name: case.value for case in self.cases}))
        return _class_cache[self]

    def bind[Class: type](self, python_class: Class) -> Class:
        """Make a generated class the `python_class` of this declaration. Use it as a decorator.

        Args:
            python_class: The class, which is returned.
        """
        return _bind_class(self, python_class)

    def convert(self, value: object) -> Any:
        """Convert a value to a member of `python_class`.

        Args:
            value: A member, a spelling or a number. Flags also take a list of those.

        Returns:
            The member.

        Raises:
            ValueError: `value` has the wrong type, or matches no case.
        """
        if isinstance(value, Enum | Flags):
            if value.spec.qualified_name != self.qualified_name:
                raise WrongTypeError
            value = value.value
        if self.flags and isinstance(value, str) and "," in value:
            value = [word.strip() for word in value.split(",")]
        if self.flags and isinstance(value, list | tuple):
            return reduce(operator.or_, map(self.convert, value), self.python_class(0))
        values_by_spelling = {case.spelling: case.value for case in self.cases}
        if isinstance(value, str):
            if value not in values_by_spelling and not (self.flags and not value):
                raise ValueError(format_unknown_name("case", value, values_by_spelling))
            return self.python_class(values_by_spelling.get(value, 0))
        if type(value) is not int:
            raise WrongTypeError
        all_bits = reduce(operator.or_, values_by_spelling.values())
        if value & ~all_bits if self.flags else value not in values_by_spelling.values():
            raise ValueError(f"no case has the value {truncate_repr(value)}")
        return self.python_class(value)


class _Member:
    spec: ClassVar[EnumSpec]
    value: Any

    def __str__(self) -> str:
        cases = self.spec.cases
        exact = [case for case in cases if case.value == self.value][:1]
        bits = [case for case in cases if case.value.bit_count() == 1 and case.value & self.value]
        return ",".join(case.spelling for case in exact or bits)

    def __format__(self, format_spec: str) -> str:
        return format(str(self), format_spec)

    def __reduce_ex__(self, proto: object) -> tuple[object, ...]:
        return self.spec.convert, (self.value,)


class Enum(_Member, enum.IntEnum):
    """The base of a dialect's enums. `str` gives a member's spelling."""

    __str__, __format__, __reduce_ex__ = _Member.__str__, _Member.__format__, _Member.__reduce_ex__


class Flags(_Member, enum.IntFlag):
    """The base of the enums whose members combine with `|`."""

    __str__, __format__, __reduce_ex__ = _Member.__str__, _Member.__format__, _Member.__reduce_ex__


class ParametricSpec(NamedTuple):
    """The declaration of a type or an attribute."""

    dialect: str
    name: str
    role: Literal["type", "attribute"]
    mnemonic: str
    format: str
    parameters: tuple[Attr, ...] = ()
    doc: str = ""

    @property
    def qualified_name(self) -> str:
        """The name with its dialect."""
        return f"{self.dialect}.{self.name}"

    @property
    def python_class(self) -> Any:
        """The class of its values, created on first use unless `bind` supplied one."""
        if self not in _class_cache:
            base = Type if self.role == "type" else Attribute
            self.bind(type(self.name, (base,), {"__doc__": self.doc}))
        return _class_cache[self]

    def bind[Class: type](self, python_class: Class) -> Class:
        """Make a generated class the `python_class` of this declaration. Use it as a decorator.

        Args:
            python_class: The class, which is returned.
        """
        return _bind_class(self, python_class)

    def convert(self, value: object) -> Any:
        """Convert a value to an instance of `python_class`.

        Args:
            value: An instance, a mapping of parameters, or the value of the only parameter.

        Returns:
            The instance.

        Raises:
            ValueError: `value` has the wrong type, or a parameter is invalid.
        """
        if isinstance(value, _Parametric) and value.spec.qualified_name == self.qualified_name:
            value = value.parameters
        names = {parameter.name for parameter in self.parameters}
        if not isinstance(value, Mapping) or (len(names) == 1 and value.keys() - names):
            if len(names) != 1:
                raise WrongTypeError
            value = dict.fromkeys(names, value)
        instance = object.__new__(self.python_class)  # A generated class has a stricter signature.
        try:
            base: Any = Type if self.role == "type" else Attribute
            base.__init__(
                instance, **{to_python_name(str(key)): item for key, item in value.items()}
            )
        except CallError as error:
            raise ValueError(str(error).partition(": ")[2]) from None
        return instance


class _Parametric:
    spec: ClassVar[ParametricSpec]
    parameters: NamedAttrs

    def _set_parameters(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        declared = {to_python_name(parameter.name): parameter for parameter in self.spec.parameters}
        values = dict(zip(declared, arguments, strict=False))
        if len(arguments) > len(declared) or values.keys() & keywords:
            raise CallError(f"{self.spec.name}: takes ({', '.join(declared)})")
        for name in keywords.keys() - declared:
            raise CallError(f"{self.spec.name}: {format_unknown_name('parameter', name, declared)}")
        values |= keywords
        parameters = {}
        for name, parameter in declared.items():
            if parameter.required and name not in values:
                raise CallError(f"{self.spec.name}: missing parameter {parameter.name!r}")
            try:
                parameters[parameter.name] = parameter.validate_value(
                    values.get(name, parameter.default)
                )
            except ValueError as error:
                raise CallError(f"{self.spec.name}: {parameter.name!r} {error}") from None
            object.__setattr__(self, name, parameters[parameter.name])
        object.__setattr__(self, "parameters", NamedAttrs(parameters))

    def __reduce__(self) -> tuple[object, ...]:
        return self.spec.convert, (dict(self.parameters),)

    def __repr__(self) -> str:
        items = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"{self.spec.name}({items})"


class Attribute(_Parametric, Frozen):
    """The base of a dialect's attributes. Each parameter is a member."""

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        self._set_parameters(arguments, keywords)

    def _key(self) -> object:
        return self.parameters

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {self.spec.name} is immutable")


class Type(_Parametric, TensorType):
    """The base of a dialect's types. Rules see a value of one as a `variant` of rank 0."""

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        self._set_fields("variant", (), ND, None)
        self._set_parameters(arguments, keywords)
        object.__setattr__(self, "text", f"{self.spec.dialect}.{self!r}".removesuffix("()"))


RESERVED_PARAMETERS = frozenset(["spec", "parameters", *dir(Type)])


def to_definition_value(value: Any) -> Any:
    """Convert enum members to their spellings and attributes to mappings, as definitions do."""
    if isinstance(value, _Member):
        return str(value)
    if isinstance(value, _Parametric):
        return NamedAttrs(
            {name: to_definition_value(item) for name, item in value.parameters.items()}
        )
    return tuple(map(to_definition_value, value)) if type(value) is tuple else value


def _bind_class[Class: type](declaration: EnumSpec | ParametricSpec, python_class: Class) -> Class:
    python_class.spec = declaration  # type: ignore[attr-defined]
    _class_cache[declaration] = python_class
    return python_class
