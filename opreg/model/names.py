"""The names that ops, ports and declarations have in Python."""

import keyword
import re
from collections.abc import Container, Iterable
from functools import lru_cache

from opreg.model.dialect import Declaration

# Generated code refers to these modules from inside classes and functions.
RESERVED_NAMES = frozenset([*keyword.kwlist, "abc", "builtins", "opreg", "typing"])

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])")


@lru_cache(maxsize=4096)
def to_python_name(name: str) -> str:
    """Return `name` as a usable identifier, with a trailing underscore if it is reserved."""
    if name.startswith("__"):  # A class would mangle it, and generated locals start this way.
        return to_field_name(name)
    return f"{name}_" if name in RESERVED_NAMES else name


def to_field_name(name: str) -> str:
    """Move the leading underscores of `name` to its end, as named tuple fields require."""
    stem = name.lstrip("_")
    if not stem[:1].isalpha():
        stem = f"x{stem}"
    return to_python_name(stem.ljust(len(name), "_"))


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def make_unique_names(names: Iterable[str], reserved_names: Iterable[str] = ()) -> list[str]:
    """Make `names` unique in order, and distinct from `reserved_names`, with underscores."""
    used_names = set(reserved_names)
    unique_names = []
    for name in names:
        unique_names.append(make_unique_name(name, used_names))
        used_names.add(unique_names[-1])
    return unique_names


def to_function_name(op_name: str) -> str:
    """Return the snake_case name of an op's function."""
    return to_python_name(_WORD_START.sub("_", op_name).lower().replace(".", "_"))


def to_class_name(op_name: str) -> str:
    """Return the PascalCase name of an op's class."""
    op_name = op_name.replace(".", "_")
    if op_name.islower():
        stem = op_name.lstrip("_")
        words = (word.capitalize() for word in stem.split("_"))
        op_name = op_name.removesuffix(stem) + "".join(words)
    return to_python_name(op_name)


def get_declaration_class_name(declaration: Declaration) -> str:
    """Return a declaration's class name. A type's ends in Type, as an op often shares its name."""
    is_type = getattr(declaration, "role", None) == "type"
    return to_python_name(
        declaration.name.removesuffix("Type") + "Type" if is_type else declaration.name
    )


def to_cann_name(op_name: str) -> str:
    """Return CANN's snake-case name for an op, such as conv2d_v2 for Conv2DV2."""
    # After a lower-case letter, before a capitalized word, and before a version suffix.
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z]|V\d)", "_", op_name).lower()
