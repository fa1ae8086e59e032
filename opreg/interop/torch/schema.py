"""Derives an op's torch.library schemas, and what they cannot express. This needs no torch."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from opreg.infer.rules.parser import parse_shape_pattern
from opreg.model.attrs import Attr, AttrType, parse_attr_type
from opreg.model.dtypes import DTYPES, NAMED_SETS
from opreg.model.formats import ND
from opreg.model.limits import MAX_TORCH_OVERLOADS
from opreg.model.signature import Signature
from opreg.model.spec import OpSpec, Port

_SCALAR_TYPES = {
    "int": "SymInt",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "dtype": "ScalarType",
    "index_map": "str",
}
_PORT_SUFFIXES = {"required": "", "optional": "?", "dynamic": "[]"}


class Overload(NamedTuple):
    """One torch overload of an op."""

    name: str
    """Empty for the default overload."""
    schema: str

    def qualify_name(self, op_name: str) -> str:
        return f"{op_name}.{self.name}" if self.name else op_name


class _AttrDeclaration(NamedTuple):
    """An attr's parameter in a schema, for one member of its type."""

    type_name: str
    text: str


def get_integer_type(spec: OpSpec, port: Port) -> str | None:
    """Return "SymInt" or "SymInt[]" if the input is passed as that, and None if as a tensor.

    Integers that the rules read cannot be passed in a tensor, because a fake tensor has no values.
    """
    if not port.values or not set(spec.dtypes_of(port)) <= set(NAMED_SETS["integer"]):
        return None
    elements = parse_shape_pattern(port.shape or "[_]")
    if len(elements) > 1 or any(element.starred for element in elements):
        return None
    return "SymInt[]" if elements else "SymInt"


def _format_type(attr_type: AttrType) -> str:
    if attr_type.name == "list":
        return f"{_format_type(attr_type.parts[0])}[]"
    if attr_type.name not in _SCALAR_TYPES:
        raise ValueError(f"torch has no attr type for {attr_type}")
    return _SCALAR_TYPES[attr_type.name]


def _format_literal(value: object, torch_type: str) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(_format_literal(item, torch_type) for item in value)}]"
    if torch_type.startswith("str"):
        text = str(value).replace("\\", "\\\\").replace('"', '\\"')
        return f'"{text}"'
    return repr(value)


def _has_literal(value: object, member: AttrType) -> bool:
    """Return whether torch's schema parser reads `value` back unchanged."""
    if member.name == "list":
        return (
            isinstance(value, tuple)
            and all(type(item) is int for item in value)
            and _format_type(member) == "SymInt[]"
        )
    if isinstance(value, float) and not abs(value) < 1e300:
        return False
    is_plain_text = not isinstance(value, str) or (value.isascii() and value.isprintable())
    return type(value).__name__ == member.name and is_plain_text


def _declare_attr(name: str, attr: Attr) -> list[_AttrDeclaration]:
    """Return a declaration for each member of the attr's type but None."""
    members = parse_attr_type(attr.type).members
    is_optional = members[-1].name == "None" or (not attr.required and attr.default is None)
    declarations = []
    for member in members:
        if member.name == "None":
            continue
        torch_type = _format_type(member)
        text = f"{torch_type}{'?' if is_optional else ''} {name}"
        if not attr.required:
            if attr.default is not None and _has_literal(attr.default, member):
                text += f"={_format_literal(attr.default, torch_type)}"
            else:  # None then stands for the default.
                text = f"{torch_type}? {name}=None"
        declarations.append(_AttrDeclaration(member.name, text))
    return declarations


def needs_functional_form(spec: OpSpec) -> bool:
    """Return whether torch must trace the op as `NAME__pure`, followed by a copy to each ref.

    torch ignores the effect of a mutating op, and cannot functionalize one that also returns an
    optional tensor or a list.
    """
    returned = [port for index, port in enumerate(spec.outputs) if index not in spec.refs]
    return bool(spec.refs and (spec.effect or any(port.kind != "required" for port in returned)))


def format_returns(spec: OpSpec, functional: bool) -> str:
    """Return the part of a schema after the arrow."""
    outputs = [
        f"Tensor{_PORT_SUFFIXES[port.kind]}"
        for index, port in enumerate(spec.outputs)
        if functional or index not in spec.refs
    ]
    return outputs[0] if len(outputs) == 1 else f"({', '.join(outputs)})"


def make_overloads(spec: OpSpec, signature: Signature, functional: bool = False) -> list[Overload]:
    """Return an overload for each combination of the members of the attrs' unions.

    The `functional` form of an op does not update its refs, but returns their new values.

    Raises:
        ValueError: torch cannot express an attr, or there are more than MAX_TORCH_OVERLOADS.
    """
    refs = {} if functional else spec.refs
    inputs = []
    for index, (name, port) in enumerate(zip(signature.inputs, spec.inputs, strict=True)):
        tensor_type = f"Tensor(a{index}!)" if index in refs.values() else "Tensor"
        torch_type = (get_integer_type(spec, port) or tensor_type) + _PORT_SUFFIXES[port.kind]
        default = "=None" if index >= signature.first_omittable_index else ""
        inputs.append(f"{torch_type} {name}{default}")
    returns = format_returns(spec, functional)
    alternatives = [_declare_attr(name, attr) for name, attr in signature.keywords.items()]
    union_indices = [index for index, members in enumerate(alternatives) if len(members) > 1]
    if math.prod(map(len, alternatives)) > MAX_TORCH_OVERLOADS:
        raise ValueError(
            f"its {len(union_indices)} attrs of union type need more than the limit of "
            f"{MAX_TORCH_OVERLOADS} torch overloads"
        )
    overloads: list[Overload] = []
    for attrs in product(*alternatives):
        name = "_".join(attrs[index].type_name for index in union_indices) if overloads else ""
        keywords = ["*", *(attr.text for attr in attrs)] if attrs else []
        overloads.append(Overload(name, f"({', '.join(inputs + keywords)}) -> {returns}"))
    return overloads


def iter_limitations(spec: OpSpec) -> Iterator[str]:
    """Yield a sentence for each way in which the torch op differs from the op function."""
    if "torch" not in spec.kernels:
        yield "it names no torch kernel; without one, CPU tensors run the NumPy reference"
    if not spec.backward and any(
        DTYPES[dtype].kind in ("float", "complex")
        for port in spec.outputs
        for dtype in spec.dtypes_of(port)
    ):
        yield "it names no backward; without one, gradients need a kernel with its own autograd"
    if names := [port.name for port in spec.inputs + spec.outputs if set(port.formats) - {ND}]:
        yield f"torch tensors carry no format, so {', '.join(names)} can only be ND"
    if spec.targets:
        yield "torch has no targets; their limits hold only inside opreg.backend(target=...)"
