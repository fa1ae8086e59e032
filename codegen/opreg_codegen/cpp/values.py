"""How the evaluator represents C++ values.

Numbers and enumerators are ints and floats, strings and characters are `str`, sequences and tuples
are lists, pairs and objects are dicts, and a null pointer is None. Bytes of a string that are not
UTF-8 are kept as surrogate escapes.
"""

from __future__ import annotations

import struct
from bisect import insort
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

from opreg.model.limits import MAX_LIST_LENGTH
from opreg.support.messages import truncate_repr
from opreg_codegen.cpp.arithmetic import (
    COMPARISONS,
    STRUCT_CODES,
    Int64,
    NumberType,
    apply_binary_operator,
)
from opreg_codegen.cpp.errors import ExecutionError, SymbolicValueError
from opreg_codegen.cpp.symbolic import (
    Symbolic,
    apply_symbolic_operator,
    cast_number,
    get_number_type,
)

NUMBER_CLASSES = (int, float, Symbolic)

_MOVED_FROM = object()
"""The only item of a container after std::move, so that its aliases and copies show the move."""


class Reference:
    """An lvalue: the item `key` of a list or dict. C++ references to one object share it."""

    __slots__ = ("_container", "_key")

    def __init__(self, container: Any, key: int | str = 0) -> None:
        self._container, self._key = container, key

    def load(self) -> object:
        return self._container[self._key]

    def store(self, value: object) -> None:
        self._container[self._key] = value

    def get_address(self) -> Pointer:
        return Pointer(self._container, self._key)


class Pointer(NamedTuple):
    """A pointer or an iterator. A pointer to a `NativeObject` may also be the object itself."""

    container: Any
    offset: Any
    """An index, or the name of a field."""

    def dereference(self) -> Reference:
        if isinstance(self.container, dict):
            return Reference(self.container, self.offset)
        return get_element_reference(self.container, self.offset)


class NativeObject:
    """An object of a class that a reader implements in Python.

    A method or attribute whose name starts with a capital is a C++ member function by default.
    """

    ignored_methods: Collection[str] = ()
    """Methods that return the object and have no effect. Their arguments are not evaluated."""
    call_line = 0
    """The source line of the current call."""

    def has_method(self, name: str) -> bool:
        return name[0].isupper() and hasattr(self, name)

    def call_method(self, name: str, arguments: list[object], line: int) -> object:
        """Call the method `name` from source line `line`. Raise ValueError for an invalid call.

        The names of the types in explicit template arguments come last in `arguments`.
        """
        if not self.has_method(name):
            raise ValueError(f"opreg does not evaluate {type(self).__name__}::{name}")
        self.call_line = line
        return getattr(self, name)(*arguments)

    def copy(self) -> NativeObject:
        raise ValueError("opreg cannot follow a copy of this object; take it by reference")

    def assign(self, value: object, target: Reference) -> None:
        """Implement `operator=` for this object, which `target` holds."""
        target.store(copy_value(value))

    def get_item(self, index: object, line: int) -> Reference:
        """Implement `operator[]`."""
        raise ValueError(f"opreg does not evaluate {type(self).__name__}::operator[]")

    def apply_operator(self, symbol: str, right: object) -> object:
        """Implement a binary operator whose left operand is this object."""
        if symbol not in ("==", "!="):
            raise ValueError(f"opreg does not evaluate {type(self).__name__}::operator{symbol}")
        return (self == right) == (symbol == "==")


class NativeCall(NamedTuple):
    """A call of a `NativeFunction`."""

    name: str
    line: int
    type_names: list[str]
    """The explicit template arguments."""
    references: list[Reference]
    call_function: Callable[[object, list[Reference]], object]
    """Calls a function or lambda that is passed as an argument."""

    @property
    def arguments(self) -> list[Any]:
        return [reference.load() for reference in self.references]


class NativeFunction(NamedTuple):
    """A function in Python that needs more of a call than the values of its arguments."""

    implementation: Callable[[NativeCall], object]
    is_logging: bool = False
    """Whether an argument that cannot be evaluated is passed as "?"."""


class Instance(dict[str, object]):
    """The fields of an object whose class the code defines.

    Attributes:
        definition: Identifies the class to the evaluator.
        aliases: The target of each field that is a C++ reference.
    """

    def __init__(self, definition: Any, fields: Iterable[tuple[str, object]] = ()) -> None:
        super().__init__(fields)
        self.definition = definition
        self.aliases: dict[str, Reference] = {}


class TypedList[T](list[T]):
    """A container whose element type is known."""

    convert_element: Callable[[object], object] | None = None


class ReadOnlyList(list[object]):
    """Constant memory."""

    def __setitem__(self, *_: object) -> NoReturn:
        raise ValueError("opreg does not evaluate a write to constant or reinterpreted memory")


class Set(TypedList[Any]):
    """A std::set, as its elements in order."""

    def insert_element(self, value: object) -> dict[str, object]:
        element: Any = make_element(self, value)
        if is_new := element not in self:
            insort(self, element)
            check_length(len(self))
        return make_pair(Pointer(self, self.index(element)), is_new)


class Map(TypedList[dict[str, object]]):
    """A std::map, as its pairs in the order of their keys."""

    make_default: Callable[[], object] | None = None

    def find_key(self, key: object) -> Pointer:
        return find_element(self, [pair["first"] for pair in self], key)

    def has_key(self, key: object) -> bool:
        return bool(self.find_key(key).offset < len(self))

    def get_pair(self, key: object) -> dict[str, object]:
        offset: int = self.find_key(key).offset
        if offset == len(self):
            raise ExecutionError(f"the map has no key {truncate_repr(key)}")
        return self[offset]

    def insert_pair(self, key: object, value: object) -> None:
        """Insert a pair. As in C++, an existing key keeps its value."""
        if not self.has_key(key):
            insort(self, make_pair(key, make_element(self, value)), key=itemgetter("first"))
            check_length(len(self))


def find_element(container: object, keys: list[object], key: object) -> Pointer:
    """Return an iterator of `container` at the index of `key` in `keys`, or at its end."""
    return Pointer(container, next((i for i, other in enumerate(keys) if other == key), len(keys)))


def make_pair(first: object, second: object) -> dict[str, object]:
    return {"first": first, "second": second}


def make_pointer(value: object) -> Pointer:
    """Return the address of a new variable that holds `value`."""
    return Pointer([value], 0)


def get_pointee(value: object) -> Any:
    """Return `*value` for a pointer, and any other value as it is."""
    if value is None:
        raise ExecutionError("a null pointer is dereferenced")
    return value.dereference().load() if isinstance(value, Pointer) else value


def decay_array_address(pointer: Pointer) -> Pointer:
    """Return the address of the first element if `pointer` is that of an array, else `pointer`."""
    container, offset = pointer
    is_valid = isinstance(container, dict) or 0 <= offset < len(container)
    return (
        Pointer(container[offset], 0)
        if is_valid and isinstance(container[offset], list)
        else pointer
    )


def reinterpret_pointer(pointer: Pointer, target: NumberType) -> Pointer:
    """Return `reinterpret_cast<target*>(pointer)`, on a little-endian machine."""
    if not isinstance(pointer.container, list):
        return pointer
    items = pointer.container[pointer.offset :]
    if not items or (source := get_number_type(items[0])) is target or source not in STRUCT_CODES:
        return pointer
    source_code, target_code = STRUCT_CODES[source], STRUCT_CODES[target]
    if any(isinstance(item, Symbolic) for item in items):
        is_same_size = struct.calcsize(source_code) == struct.calcsize(target_code)
        if {source_code, target_code} & {"f", "d"} or not (is_same_size or len(items) == 1):
            raise SymbolicValueError("numbers that are not known are read as another type")
        return Pointer(ReadOnlyList(cast_number(item, target) for item in items), 0)
    content = struct.pack(f"<{len(items)}{source_code}", *items)
    count = len(content) // struct.calcsize(target_code)
    return Pointer(
        ReadOnlyList(map(target, struct.unpack_from(f"<{count}{target_code}", content))), 0
    )


def make_element(container: object, value: object) -> object:
    """Return a copy of `value`, converted to the element type of `container`."""
    convert = container.convert_element if isinstance(container, TypedList) else None
    return copy_value(convert(value) if convert else value)


def get_element_reference(container: object, index: object) -> Reference:
    """Return `container[index]` for a sequence or a string."""
    index = require_integer(index)
    if isinstance(container, str):
        container = ReadOnlyList(container + "\0")
    if not isinstance(container, list):
        raise ValueError(f"opreg cannot index {truncate_repr(container)}")
    if not 0 <= index < len(container):
        raise ExecutionError(f"index {Int64(index)} is out of range for {len(container)} elements")
    return Reference(container, index)


def get_element(container: object, index: object) -> object:
    return get_element_reference(container, index).load()


def copy_value(value: object) -> object:
    """Return a deep copy, as a C++ copy constructor would."""
    if isinstance(value, list):
        copy = type(value)([item if isinstance(item, int) else copy_value(item) for item in value])
        if isinstance(value, TypedList):
            vars(copy).update(vars(value))
        return copy
    if isinstance(value, dict):
        fields = [(name, copy_value(field)) for name, field in value.items()]
        if not isinstance(value, Instance):
            return type(value)(fields)
        instance = Instance(value.definition, fields)
        instance.aliases = dict(value.aliases)
        return instance
    return value.copy() if isinstance(value, NativeObject) else value


def mark_moved_from(value: object) -> object:
    """Return the state in which std::move leaves `value`. A container is modified in place."""
    if isinstance(value, list):
        value[:] = [_MOVED_FROM]
    elif isinstance(value, dict):
        value.update({name: mark_moved_from(field) for name, field in value.items()})
    return [_MOVED_FROM] if isinstance(value, str) else value


def check_not_moved_from(value: object) -> None:
    if isinstance(value, list) and value and value[0] is _MOVED_FROM:
        raise ValueError("opreg does not evaluate a value that is used after std::move")


def count_elements(value: object) -> int:
    """Return the number of values in `value`, itself and nested ones included."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return 1 + sum([1 if isinstance(item, int) else count_elements(item) for item in items])
    return 1


def check_length(length: object) -> int:
    """Return `length` if it is a valid length of a container."""
    if not 0 <= (length := require_integer(length)) <= MAX_LIST_LENGTH:
        raise ValueError(f"a length of {length} is outside 0 to {MAX_LIST_LENGTH:,}")
    return length


def is_true(value: object) -> bool:
    """Convert to bool. A string, an array or an object stands for a pointer that is not null."""
    return bool(value) if isinstance(value, NUMBER_CLASSES) else value is not None


def require_number(value: object) -> Symbolic | float:
    if isinstance(value, NUMBER_CLASSES):
        return value
    if isinstance(value, str) and len(value) == 1 and value.isascii():
        return ord(value)
    raise ValueError(f"expected a number, got {truncate_repr(value)}")


def require_integer(value: object) -> int:
    """Return `value` if it is a concrete integer."""
    if isinstance(value, Symbolic):
        value.__index__()
    if not isinstance(value, int):
        raise ValueError(f"expected an integer, got {truncate_repr(value)}")
    return value


def require_string(value: object) -> str:
    """Return `value` if it is a string of valid UTF-8."""
    if not isinstance(value, str):
        raise ValueError(f"expected a string, got {truncate_repr(value)}")
    if not value.isascii() and value.encode(errors="replace").decode() != value:
        raise ValueError(f"the string {truncate_repr(value)} is not UTF-8")
    return value


def apply_operator(symbol: str, left: object, right: object) -> object:
    """Apply a binary operator other than `&&` and `||`."""
    if isinstance(left, int | float) and isinstance(right, int | float):
        return apply_binary_operator(symbol, left, right)
    if (left is None or right is None) and symbol in ("==", "!="):
        return (left is right) == (symbol == "==")
    if isinstance(left, NativeObject):
        return left.apply_operator(symbol, right)
    if isinstance(left, list) and isinstance(right, int) and symbol == "+":
        left = Pointer(left, 0)  # An array decays to a pointer.
    if isinstance(left, Pointer):
        return _apply_pointer_operator(symbol, left, right)
    if isinstance(left, Symbolic) or isinstance(right, Symbolic):
        return apply_symbolic_operator(symbol, left, right)
    if isinstance(left, str) and isinstance(right, str) and symbol == "+":
        check_length(len(left) + len(right))
        return left + right
    if isinstance(left, int) or isinstance(right, int):  # The other may be a character.
        return apply_operator(symbol, require_number(left), require_number(right))
    if symbol in ("==", "!=") or (symbol in COMPARISONS and isinstance(left, str)):
        return COMPARISONS[symbol](left, right)
    raise ValueError(
        f"opreg cannot apply {symbol!r} to {truncate_repr(left)} and {truncate_repr(right)}"
    )


def _apply_pointer_operator(symbol: str, left: Pointer, right: object) -> object:
    if right is left.container:  # An array or a C string decays to a pointer.
        right = Pointer(right, 0)
    if isinstance(right, Pointer):
        if left.container is right.container:
            offsets = left.offset, right.offset
            return (
                Int64(offsets[0] - offsets[1]) if symbol == "-" else COMPARISONS[symbol](*offsets)
            )
        if symbol in ("==", "!="):
            return symbol == "!="
    elif symbol in ("+", "-"):
        distance = int(Int64(require_integer(right)))
        return Pointer(left.container, left.offset + (distance if symbol == "+" else -distance))
    raise ValueError(f"opreg cannot apply {symbol!r} to a pointer and {truncate_repr(right)}")
