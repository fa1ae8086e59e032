"""Converts an OpSpec to the subset that GE can declare."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opreg.model.attrs import Attr, iter_leaves, parse_attr_type
from opreg.model.spec import OpSpec
from opreg.support.messages import join_words
from opreg_codegen.cpp.formatting import CPP_KEYWORDS
from opreg_codegen.ge.spellings import SPELLING_BY_ATTR_TYPE

WarningCallback = Callable[[str], None]
"""Reports a part of the definition that the generated files do not express."""

_FLOAT32_OVERFLOW = float(np.finfo(np.float32).max) * (1 + 2**-25)
_RESERVED_NAMES = CPP_KEYWORDS | {"Operator", "OpDef", "OpReg", "ge", "std", "gert"}


def convert_to_ge_spec(spec: OpSpec, warn: WarningCallback) -> OpSpec:
    """Return `spec` with GE's attr types. Raise ValueError if GE cannot declare the op."""
    if spec.name in _RESERVED_NAMES or not spec.name.isidentifier():
        raise ValueError(f"{spec.name!r} cannot name a C++ class")
    for port in spec.inputs + spec.outputs:
        if port.holds != "tensor":
            raise ValueError(f"GE's ports hold tensors, and {port.name} holds {port.holds}")
        if port.declared:
            raise ValueError(f"GE has no attr that states the type of {port.name}")
    ge_spec = replace(spec, attrs=tuple(_convert_attr(attr, warn) for attr in spec.attrs))
    if ports := [port.name for port in spec.inputs if port.valid]:
        warn(f"GE cannot express which values of {join_words(ports, 'and')} are valid")
    if ports := [port.name for port in spec.outputs if port.format]:
        warn(f"GE has no rule that picks the format of {join_words(ports, 'and')}")
    if spec.effect == "stateful":
        warn("GE's definitions cannot express that the op is stateful")
    features = {
        "traits": set(spec.traits) - {"pure", "commutative", "elementwise"},  # Optimization hints.
        "parents": spec.parents,
        "verify function": spec.verify,
        "regions' arguments and results": any(r.arguments or r.results for r in spec.regions),
        "undefined values": any(port.undefined for port in spec.inputs + spec.outputs),
    }
    if unsupported := [name for name, is_used in features.items() if is_used]:
        warn(f"GE's definitions cannot hold its {join_words(unsupported)}")
    return ge_spec


def is_required(attr: Attr) -> bool:
    """Return True if a REG_OP must declare `attr` as required: `ATTR` needs a default."""
    return attr.required or (attr.default is None and attr.type != "tensor")


def _convert_attr(attr: Attr, warn: WarningCallback) -> Attr:
    members = list(map(str, parse_attr_type(attr.type).members))
    usable = [member for member in members if member in SPELLING_BY_ATTR_TYPE]
    if attr.type == "index_map":
        warn(f"GE has no index maps, so attr {attr.name} is their text")
        attr = attr._replace(type="str", default=attr.default and str(attr.default))
    elif not usable:
        raise ValueError(f"attr {attr.name} is {attr.type}, and GE has no such type")
    elif len(members) > 1:
        selected = max(
            usable, key=lambda name: (name.startswith("list"), name == "float", name == "int")
        )
        if others := [member for member in members if member not in (selected, "None")]:
            warn(
                f"GE has no unions, so attr {attr.name} is "
                f"{selected} and never {join_words(others)}"
            )
        attr = attr._replace(type=selected)
    if "named_attrs" in attr.type:
        warn(f"attr {attr.name} needs ge::NamedAttrs, which GE's public headers do not define")
    if attr.default is not None and not _is_default_representable(attr):
        warn(f"GE cannot hold the default of attr {attr.name}, so callers must give it")
        return attr._replace(default=None, required=True)
    if is_required(attr) and not attr.required:
        warn(f"attr {attr.name} has no default, so the REG_OP makes callers give it")
    return attr


def _is_default_representable(attr: Attr) -> bool:
    if "tensor" in attr.type or "named_attrs" in attr.type:
        return not attr.default
    try:
        attr.validate_value(attr.default)
    except ValueError:
        return False
    magnitudes = [abs(leaf) for leaf in iter_leaves(attr.default) if isinstance(leaf, float)]
    return not any(_FLOAT32_OVERFLOW < magnitude < float("inf") for magnitude in magnitudes)
