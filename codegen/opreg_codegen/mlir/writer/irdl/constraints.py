"""The constraints in the body of one IRDL definition."""

import re
from collections.abc import Container, Iterable
from itertools import product

from opreg.ir.text.attribute_printer import format_attribute
from opreg.ir.text.cursor import quote_string
from opreg.ir.text.irdl import to_irdl_name
from opreg.ir.text.types import ELEMENT_TYPE_BY_DTYPE
from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg_codegen.mlir.writer.common import is_dense

_MAX_CHOICES = 64
_STATIC_SHAPE = re.compile(r"\[(\d+(, )?){0,6}\]")
_BASES = {
    "int": ["integer"],
    "float": ["float"],
    "str": ["string"],
    "bytes": ["string"],
    "index_map": ["string"],
    "dtype": ["type"],
    "type": ["type"],
    "function_type": ["type"],
    "tensor": ["dense_int_or_fp_elements", "dense_string_elements"],
    "named_attrs": ["dictionary"],
    "symbol": ["symbol_ref"],
    "None": ["unit"],
}


class ConstraintEmitter:
    """Emits constraints as SSA values.

    IRDL binds a value to one type or attribute across all its uses, so each call emits new values.
    """

    def __init__(self, dialects: Container[str], attribute_prefix: str) -> None:
        """Take the names of the file's dialects, and the symbol path of their attributes."""
        self.lines: list[str] = []
        self.unsupported: list[str] = []
        self._dialects, self._attribute_prefix = dialects, attribute_prefix

    def emit_value(self, operation: str) -> str:
        """Append `irdl.<operation>`, and return the name of its SSA value."""
        self.lines.append(f"%{len(self.lines)} = irdl.{operation}")
        return f"%{len(self.lines) - 1}"

    def emit_any_of(self, values: Iterable[str]) -> str:
        first, *others = values
        return self.emit_value(f"any_of({', '.join([first, *others])})") if others else first

    def emit_choices(self, texts: Iterable[str]) -> str:
        return self.emit_any_of([self.emit_value(f"is {text}") for text in texts])

    def emit_declared(self, declaration: EnumSpec | ParametricSpec) -> str:
        if declaration.dialect not in self._dialects:
            self.unsupported.append(f"the use of {declaration.qualified_name}")
            return self.emit_value("any")
        attribute_prefix = (
            "@types::" if getattr(declaration, "role", "") == "type" else self._attribute_prefix
        )
        dialect = format_symbol_name(to_irdl_name(declaration.dialect))
        mnemonic = format_symbol_name(to_irdl_name(declaration.mnemonic))
        return self.emit_value(f"base {attribute_prefix}@{dialect}::@{mnemonic}")

    def emit_scalar(self, dtypes: tuple[str, ...], has_index: bool) -> str | None:
        """Emit a choice of scalar types, or return None if one of them is not built into MLIR."""
        texts = [ELEMENT_TYPE_BY_DTYPE[dtype] for dtype in dtypes] + ["index"] * has_index
        return None if any(text[0] == "!" for text in texts) else self.emit_choices(texts)

    def emit_tensor(self) -> str:
        bases = ("tensor", "unranked_tensor")
        return self.emit_any_of([self.emit_value(f'base "!builtin.{base}"') for base in bases])

    def emit_static_tensor(self, dtypes: tuple[str, ...], shape: str | None) -> str | None:
        """Enumerate the matching tensor types if they are few; IRDL cannot inspect one."""
        elements = [ELEMENT_TYPE_BY_DTYPE[dtype] for dtype in dtypes]
        if not _STATIC_SHAPE.fullmatch(shape or "") or any(
            element[0] == "!" for element in elements
        ):
            return None
        shapes = [*product(*([dim, "?"] for dim in re.findall(r"\d+", shape or ""))), ("*",)]
        texts = [f"tensor<{'x'.join([*dims, element])}>" for element in elements for dims in shapes]
        return self.emit_choices(texts) if len(texts) <= _MAX_CHOICES else None

    def emit_attr(self, attr: Attr) -> str:
        attr_type = parse_attr_type(attr.type)
        choices = _enumerate_values(attr) if not attr_type.parts else ()
        if choices:
            return self.emit_choices(
                format_attribute(c, attr.storage, attr.type == "dtype") for c in choices
            )
        if attr.has_limits or attr.refers:
            self.unsupported.append(f"the limits of {attr.name}")
        return self._emit_attr_type(attr_type, attr)

    def _emit_attr_type(self, attr_type: AttrType, attr: Attr) -> str:
        if attr_type.name == "union":
            return self.emit_any_of([self._emit_attr_type(part, attr) for part in attr_type.parts])
        if attr_type.name == "list":
            self.unsupported.append(f"the elements of {attr.name}")
            return self.emit_value(
                f'base "#builtin.{"dense_array" if is_dense(attr) else "array"}"'
            )
        if attr_type.name == "bool":
            return self.emit_choices(["true", "false"])
        for declaration in attr.uses:
            if declaration.qualified_name == attr_type.name:
                if attr.storage:
                    return self.emit_value('base "#builtin.integer"')
                return self.emit_declared(declaration)
        if attr_type.name not in _BASES or attr.storage == "result":
            return self.emit_value("any")
        return self.emit_any_of(
            [self.emit_value(f'base "#builtin.{base}"') for base in _BASES[attr_type.name]]
        )


def format_symbol_name(name: str) -> str:
    return name if name.isidentifier() else quote_string(name)


def _enumerate_values(attr: Attr) -> tuple[object, ...]:
    """Return all the values of `attr` if its limits leave few enough, or else ()."""
    if attr.uses and attr.storage and not attr.uses[0].flags:
        return tuple(case.value for case in attr.uses[0].cases)
    if attr.type == "dtype" and any(
        ELEMENT_TYPE_BY_DTYPE[dtype][0] == "!" for dtype in attr.choices
    ):
        return ()
    low, high = attr.min, attr.max
    if attr.choices or attr.type != "int" or type(low) is not int or type(high) is not int:
        return attr.choices
    return tuple(range(low, high + 1)) if high - low < _MAX_CHOICES else ()
