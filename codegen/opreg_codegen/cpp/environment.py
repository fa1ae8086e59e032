"""Describes the declarations of the headers that a file includes but that are not read."""

from collections.abc import Callable, Iterable, Mapping

from opreg_codegen.cpp.arithmetic import ARITHMETIC_TYPES, EnumValue, NumberType
from opreg_codegen.cpp.nodes import ENUM_TYPE
from opreg_codegen.cpp.stdlib import STANDARD_CONSTANTS, STANDARD_FUNCTIONS
from opreg_codegen.cpp.strings import StringStream
from opreg_codegen.cpp.values import NativeFunction

type ExternalFunction = Callable[..., object] | NativeFunction
"""A plain callable receives the values of the arguments."""


class Environment:
    """The standard library, and what a reader adds to it. All names are unqualified.

    Args:
        constants: The value of each constant and enumerator.
        classes: The constructor of each class. One that has methods returns a `NativeObject`.
        functions: The implementation of each function.
        function_families: The implementation of all functions whose names have a given prefix.
        number_types: The type behind each alias of an arithmetic type.
        enum_types: The names of enums, whose values are `EnumValue`.
        string_types: The names of classes that behave as `std::string`.
        namespaces: The namespaces of `constants`. A name qualified with one of these is never
            confused with a declaration of the file.
    """

    def __init__(
        self,
        *,
        constants: Mapping[str, object] | None = None,
        classes: Mapping[str, Callable[..., object]] | None = None,
        functions: Mapping[str, ExternalFunction] | None = None,
        function_families: Mapping[str, ExternalFunction] | None = None,
        number_types: Mapping[str, NumberType] | None = None,
        enum_types: Iterable[str] = (),
        string_types: Iterable[str] = (),
        namespaces: Iterable[str] = (),
    ) -> None:
        self.constants = {**STANDARD_CONSTANTS, **(constants or {})}
        self.classes: dict[str, Callable[..., object]] = {
            **dict.fromkeys(["ostringstream", "stringstream"], StringStream),
            **(classes or {}),
        }
        self.functions = {**STANDARD_FUNCTIONS, **(functions or {})}
        self.function_families = function_families or {}
        self.enum_types = frozenset(enum_types)
        self.string_types = frozenset({"string", "string_view", *string_types})
        self.namespaces = frozenset({"std", *namespaces})
        self.number_types: dict[str, NumberType] = {
            **ARITHMETIC_TYPES,
            **dict.fromkeys([ENUM_TYPE, *self.enum_types], EnumValue),
            **(number_types or {}),
        }

    def find_function(self, name: str) -> ExternalFunction | None:
        families = (f for prefix, f in self.function_families.items() if name.startswith(prefix))
        return self.functions.get(name) or next(families, None)


STANDARD_ENVIRONMENT = Environment()
