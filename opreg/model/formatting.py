"""Text formatting of the parts of a spec, for docs, tables and YAML."""

from opreg.model.attrs import Attr
from opreg.model.dtypes import ALL_DTYPES, NAMED_SETS
from opreg.model.spec import Port, Region, TypeVariable

_SET_NAMES = {NAMED_SETS[name]: name for name in ("any", "storable", "integer")}


def format_dtypes(dtypes: tuple[str, ...]) -> str:
    """Format a set of dtypes as its name, or as a union such as "float16 | int8"."""
    return _SET_NAMES.get(dtypes) or " | ".join(dtypes)


def port_type_text(port: Port) -> str:
    """Format the type of a port as a definition spells it.

    Args:
        port: The input or output.

    Returns:
        Text such as "T[*B, N]".
    """
    if port.holds == "index" or "." in port.holds:
        return port.holds
    dtype = port.dtype if isinstance(port.dtype, str) else format_dtypes(port.dtype)
    if port.shape is None:
        return dtype
    return f"({dtype}){port.shape}" if " " in dtype else dtype + port.shape


def describe_port(port: Port, is_ref: bool) -> list[str]:
    """Return a short phrase for each property of `port` other than its type."""
    notes = [] if port.kind == "required" else [str(port.kind)]
    if port.holds in ("scalar", "any"):
        notes.append("scalar" if port.holds == "scalar" else "tensor or other")
    if port.declared:
        notes.append("of a declared type")
    if port.undefined:
        notes.append("may be undefined")
    if port.count:
        notes.append(f"count {port.count}")
    if is_ref:
        notes.append("updated in place")
    if port.valid:
        valid = port.valid._replace(sentinels=())._asdict().items()
        notes += [key if rule is True else f"{key} {rule}" for key, rule in valid if rule]
        if port.valid.sentinels:
            notes.append(f"sentinels {list(port.valid.sentinels)}")
    if port.format:
        notes.append(f"in format {port.format}")
    elif port.formats:
        notes.append(" | ".join(port.formats))
    return notes


def describe_region(region: Region) -> list[str]:
    """Return a short phrase for each property of `region`."""
    notes = {
        "dynamic": region.kind == "dynamic",
        f"takes {region.arguments}": region.arguments,
        f"gives {region.results}": region.results,
        "a loop": region.loop,
    }
    return [text for text, is_set in notes.items() if is_set]


def describe_attr(attr: Attr) -> list[str]:
    """Return a short phrase for each property of `attr` other than its type."""
    notes = ["required"] if attr.required else []
    if attr.default is not None or not attr.required:
        notes.append(f"default {attr.default!r}")
    if attr.min is not None:
        notes.append(f"at least {attr.min}")
    if attr.max is not None:
        notes.append(f"at most {attr.max}")
    if attr.choices:
        notes.append(f"one of {', '.join(map(repr, attr.choices))}")
    if attr.refers:
        notes.append(f"names a {attr.refers}")
    return notes


def format_type_variable(variable: TypeVariable) -> str:
    """Format the dtypes of `variable`, and what determines it."""
    if variable.promotes and variable.dtypes == ALL_DTYPES:
        return f"promote({', '.join(variable.promotes)})"
    text = format_dtypes(variable.dtypes)
    if variable.promotes:
        text += f", promoted from {', '.join(variable.promotes)}"
    if variable.attr:
        text += f", given by attr {variable.attr}"
    if variable.rule:
        text += f", given by {variable.rule}"
    if variable.default:
        text += f", by default {variable.default}"
    return f"{text}, one for each tensor" if variable.per_tensor else text
