"""Combines the header and the OpDef of an op directory into one op."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opreg.define.located_data import find_line
from opreg.define.source_formats import (
    are_defaults_different,
    get_comparable_aspects,
    get_source,
)
from opreg.model.attrs import Attr
from opreg.model.names import to_python_name
from opreg.model.spec import OpSpec, Port, Requirement
from opreg.support.name_folding import fold_name
from opreg_codegen.ge.op_directory.layout import find_op_directory
from opreg_codegen.ge.sources import OP_DEF, REG_OP


class OpParts(NamedTuple):
    """The definitions of one op in one op directory."""

    directory: str
    main: OpSpec
    """The OpDef, or the header if there is none."""
    header: OpSpec | None
    """The header, unless it is `main`."""
    specs: list[OpSpec]
    """All definitions that the combined op replaces."""
    is_only_op: bool


def group_parts(specs: Sequence[OpSpec], root: str) -> Iterator[OpParts]:
    """Group the headers and OpDefs of the op directories at or below `root`."""
    groups: dict[tuple[str, str], list[OpSpec]] = {}
    for spec in specs:
        directory = find_op_directory(spec.location.file)
        is_part = get_source(spec).name in (OP_DEF.name, REG_OP.name)
        if is_part and directory and len(directory) >= len(root.rstrip(os.sep)):
            groups.setdefault((directory, spec.name), []).append(spec)
    op_counts = Counter(directory for directory, _ in groups)
    shared_headers = _extract_shared_headers(groups)
    for (directory, name), group in groups.items():
        headers = list(filter(_is_header, group))
        op_defs = [spec for spec in group if not _is_header(spec)]
        op_defs = [spec for spec in op_defs if not _is_cpu_op_def(spec)] or op_defs
        if len(headers) > 1 or len(op_defs) > 1:
            continue  # These are real duplicates.
        if name in shared_headers:
            group.append(shared_headers[name])
            headers = headers or group[-1:]
        header = headers[0] if headers and op_defs else None
        yield OpParts(directory, (op_defs or headers)[0], header, group, op_counts[directory] == 1)


def _is_header(spec: OpSpec) -> bool:
    return get_source(spec).is_prototype


def _is_cpu_op_def(spec: OpSpec) -> bool:
    return "op_kernel_aicpu" in spec.location.file.split(os.sep)[-3:]


def _extract_shared_headers(groups: dict[tuple[str, str], list[OpSpec]]) -> dict[str, OpSpec]:
    """Remove from `groups` what a header in common/ declares of ops that have a directory."""
    name_counts = Counter(name for _, name in groups)
    shared = {
        name: (directory, name)
        for (directory, name), group in groups.items()
        if "common" in directory.split(os.sep)[-2:] and name_counts[name] > 1
        if len(group) == 1 and _is_header(group[0])
    }
    return {name: groups.pop(key)[0] for name, key in shared.items()}


def merge_parts(parts: OpParts) -> OpSpec:
    """Return the OpDef with the header's docs, and with the attrs that only the header has."""
    op_def, header = parts.main, parts.header
    if header is None:
        return op_def
    header_attrs = {attr.name: attr for attr in header.attrs}
    attrs = [_merge_attr(attr, header_attrs.get(attr.name)) for attr in op_def.attrs]
    if list(header_attrs)[: len(attrs)] == [attr.name for attr in attrs]:
        names = {port.name for port in op_def.inputs + op_def.outputs}
        attrs += [attr for attr in header.attrs[len(attrs) :] if attr.name not in names]
    return replace(
        op_def,
        doc=header.doc or op_def.doc,
        inputs=_add_docs(op_def.inputs, header.inputs),
        outputs=_add_docs(op_def.outputs, header.outputs),
        attrs=tuple(attrs),
        regions=header.regions,
    )


def _merge_attr(attr: Attr, other: Attr | None) -> Attr:
    if other is None:
        return attr
    if attr.default is None and other.default is not None and attr.type == other.type:
        attr = attr._replace(required=False, default=other.default)
    return attr._replace(doc=other.doc or attr.doc)


def _add_docs(ports: Sequence[Port], header_ports: Sequence[Port]) -> tuple[Port, ...]:
    docs = {port.name: port.doc for port in header_ports}
    return tuple([port._replace(doc=docs.get(port.name) or port.doc) for port in ports])


def refuse_contradictions(spec: OpSpec, parts: OpParts) -> OpSpec:
    """Make `spec` refuse the calls whose result differs between its header and its OpDef."""
    op_def, header = parts.main, parts.header
    if header is None:
        return spec

    def locate_item(part: OpSpec, *path: str) -> str:
        location = part.location
        file = os.path.relpath(location.file, parts.directory).replace(os.sep, "/")
        return f"{file}:{find_line(getattr(location, 'data', None), path, location.line)}"

    aspects = get_comparable_aspects(header, op_def)
    header_attrs = {attr.name: attr for attr in header.attrs}
    attrs, requirements = list(spec.attrs), list(spec.require)
    for index, attr in enumerate(op_def.attrs):
        other = header_attrs.get(attr.name)
        if other and are_defaults_different(other, attr, aspects):
            message = (
                f"attr {attr.name!r} must be passed, as its default is {other.default!r} in "
                f"{locate_item(header, 'attrs', attr.name)}, but {attr.default!r} in "
                f"{locate_item(op_def, 'attrs', attr.name)}"
            )
            requirements.append(Requirement(f"{to_python_name(attr.name)} is not None", message))
            examples = (attr.default, *[other.default] * (other.type == attr.type))
            attrs[index] = attrs[index]._replace(default=None, examples=examples)
    for section in ("inputs", "outputs"):
        if moved := _list_moved_ports(getattr(op_def, section), getattr(header, section)):
            message = (
                f"the {section} {', '.join(port.name for port in moved)} have another order in "
                f"{locate_item(header, section, moved[0].name)} than in "
                f"{locate_item(op_def, section, moved[0].name)}"
            )
            is_avoidable = section == "inputs" and all(port.kind == "optional" for port in moved)
            rule = " and ".join(f"{to_python_name(port.name)} is None" for port in moved)
            requirements.append(Requirement(rule if is_avoidable else "False", message))
    return replace(spec, attrs=tuple(attrs), require=tuple(requirements))


def _list_moved_ports(ports: Sequence[Port], header_ports: Sequence[Port]) -> list[Port]:
    """Return the ports whose order among the ports of both definitions differs."""
    names = {fold_name(port.name) for port in ports}
    order = [name for port in header_ports if (name := fold_name(port.name)) in names]
    common = [port for port in ports if fold_name(port.name) in order]
    return [port for port, name in zip(common, order, strict=False) if fold_name(port.name) != name]
