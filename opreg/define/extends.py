"""Inheritance of an op's contract from the files that its `extends` key names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opreg.define.keys import ITEM_KEYS, OP_KEYS
from opreg.define.located_data import KeyPath, RawDefinition
from opreg.define.schema import ItemData
from opreg.define.source_formats import (
    are_defaults_different,
    are_kinds_different,
    are_types_different,
    get_comparable_aspects,
    get_exclusive_values,
    get_source,
    get_unnamed_outputs,
)
from opreg.model.attrs import Attr
from opreg.model.dtypes import make_dtype_set
from opreg.model.names import to_python_name
from opreg.model.spec import OpSpec, Port, Region, Row
from opreg.support.errors import Problem
from opreg.support.messages import format_count, format_unknown_name, join_words

_PORT_SECTIONS = ("inputs", "outputs")
_INHERITED_FIELDS = [field for field, key in OP_KEYS.by_field.items() if key.is_inherited]
_MAX_IMPLICIT_VARIABLE_LENGTH = 4  # A longer unknown name is more likely a misspelled dtype.

_OVERRIDING_KEYS = {
    "kind": ("optional", "dynamic"),
    "dtype": ("type",),
    "type": ("type",),
    "required": ("required", "default"),
    "default": ("default",),
}
"""The fields of an item in which bases can conflict, each with the keys that override it."""


class _Variant(NamedTuple):
    """A port, attr or region as one spec defines it."""

    spec: OpSpec
    item: Port | Attr | Region

    def get_comparable_fields(self) -> dict[str, object]:
        item = self.item
        fields = {field: getattr(item, field) for field in _OVERRIDING_KEYS if hasattr(item, field)}
        if isinstance(item, Port):
            fields["dtype"] = list(self.spec.dtypes_of(item))
        return fields


class Inheritance:
    """Merges the bases of one op, and reports the conflicts that its definition does not resolve.

    Attributes:
        base: The op-level fields of all bases merged, or None if the op extends nothing.
    """

    def __init__(
        self,
        definition: RawDefinition,
        data: ItemData,
        bases: Sequence[OpSpec],
        problems: list[Problem],
    ) -> None:
        self._definition = definition
        self._data = data
        self._problems = problems
        self._bases: list[OpSpec] = []
        self.base: OpSpec | None = None
        if not bases:
            return
        port_names = {port.name for base in bases for port in base.inputs + base.outputs}
        self._bases = [_rename_ports(base, data, port_names) for base in bases]
        self._bases = [_drop_resolved_requirements(base, data) for base in self._bases]
        self.base = _merge_specs(self._bases)
        self._check_lets()
        for section in ITEM_KEYS:
            self._check_names(section)
            for name in self.get_names(section):
                self._check_conflicts(section, name)

    def get_inherited_fields(self) -> ItemData:
        """Return the initial value of each inherited OpSpec field."""
        fields = {field: getattr(self.base, field) for field in _INHERITED_FIELDS}
        for base in reversed(self._bases):
            if get_source(base).is_implementation or get_source(base).is_prototype:
                fields |= self._get_directory_fields(base)
        return fields

    def _get_directory_fields(self, base: OpSpec) -> ItemData:
        """Return the files that an op directory gives `base`, relative to the definition."""
        directory = os.path.dirname(os.path.realpath(self._definition.location.file))

        def rebase_path(relative_path: object) -> str:
            path = os.path.join(os.path.dirname(base.location.file), str(relative_path))
            return os.path.relpath(os.path.realpath(path), directory).replace(os.sep, "/")

        own_outputs = self._data.get("outputs", {})
        has_own_shapes = all(
            any("[" in text for text in own_outputs.get(port.name, {}).get("type", ()))
            or "shape" in own_outputs.get(port.name, {})
            for port in base.outputs
        )
        functions = {"reference": base.reference, "infer": None if has_own_shapes else base.infer}
        fields: ItemData = {key: rebase_path(name) for key, name in functions.items() if name}
        return fields | (
            {"workloads": tuple(map(rebase_path, base.workloads))} if base.workloads else {}
        )

    def get_names(self, section: str) -> list[str]:
        """Return the names of the items of `section`, in order."""
        if self._bases and self._bases_have_same_names(section):
            return _get_item_names(self._get_declaring_bases(section)[0], section)
        return list(self._data.get(section, ()))

    def get_items(self, section: str) -> list[tuple[str, ItemData, Any]]:
        """Return the name, the definition's own data and the inherited record of each item."""
        own_items = self._data.get(section, {})
        if not self._bases:
            return [(name, data, None) for name, data in own_items.items()]
        return [
            (name, own_items.get(name, {}), _merge_variants(self._get_variants(section, name)))
            for name in self.get_names(section)
        ]

    def restrict_inherited_rows(self, spec: OpSpec) -> OpSpec:
        """Return `spec` without the inherited rows and target dtypes that its ports exclude."""
        base = self.base
        if base is None or not (base.rows or base.targets):
            return spec
        base_targets = {target.name: target for target in base.targets}
        dropped_rows: list[Row] = []

        def filter_rows(rows: tuple[Row, ...], owner: str) -> tuple[Row, ...]:
            allowed_rows = _filter_allowed_rows(spec, rows, dropped_rows)
            if rows and not allowed_rows:
                self._report_error(("inputs",), f"these types fit none of the rows of {owner}")
            return allowed_rows

        targets = []
        for target in spec.targets:
            inherited = base_targets.get(target.name, target)
            own_data = self._data.get("targets", {}).get(target.name, {})
            rows = target.rows if "rows" in own_data else filter_rows(inherited.rows, target.name)
            types = {} if inherited is target else dict(_restrict_dtypes(spec, inherited.types))
            types |= target.types if "types" in own_data else ()
            require = tuple(dict.fromkeys(inherited.require + target.require))
            targets.append(
                target._replace(types=tuple(sorted(types.items())), rows=rows, require=require)
            )
        rows = spec.rows if "rows" in self._data else filter_rows(spec.rows, str(base.location))
        if dropped_rows:
            example = ", ".join(f"{cell.port} {cell}" for cell in dropped_rows[0])
            count_text = format_count(len(set(dropped_rows)), "inherited row")
            self._report_warning(("extends",), f"these types leave out {count_text}: {example}")
        return replace(spec, rows=rows, targets=tuple(targets))

    def infer_variable_dtypes(self, variable: str) -> tuple[str, ...]:
        """Return the dtypes that all ports of the undeclared type `variable` inherit."""
        is_variable_name = variable[:1].isupper() and len(variable) <= _MAX_IMPLICIT_VARIABLE_LENGTH
        if not self._bases or not is_variable_name:
            return ()
        dtype_sets = [
            set(spec.dtypes_of(port))
            for section in _PORT_SECTIONS
            for name, data in self._data.get(section, {}).items()
            if _get_dtype_words(data) == [variable]
            for spec, port in self._get_variants(section, name)
            if isinstance(port, Port)
        ]
        return make_dtype_set(set.intersection(*dtype_sets)) if dtype_sets else ()

    def warn_about_overrides(self, spec: OpSpec) -> None:
        """Warn about each field of an item in which `spec` contradicts all of its bases."""
        for section in ITEM_KEYS:
            for item in getattr(spec, section):
                if variants := self._get_variants(section, item.name):
                    for message in _describe_overrides(_Variant(spec, item), variants):
                        self._report_warning((section, item.name), message)

    def _get_variants(self, section: str, name: str) -> list[_Variant]:
        return [
            _Variant(base, item)
            for base in self._bases
            for item in getattr(base, section)
            if item.name == name
        ]

    def _get_declaring_bases(self, section: str) -> list[OpSpec]:
        """Return the bases whose format can express `section`, or else all of them."""
        bases = [base for base in self._bases if section not in get_source(base).omitted_aspects]
        return bases or self._bases

    def _bases_have_same_names(self, section: str) -> bool:
        bases = self._get_declaring_bases(section)
        return len({tuple(_get_item_names(base, section)) for base in bases}) == 1

    def _report_error(self, path: KeyPath, message: str) -> None:
        path = path if path[0] in self._data else ("extends",)
        self._problems.append(self._definition.make_diagnostic(path, message))

    def _report_warning(self, path: KeyPath, message: str) -> None:
        self._problems.append(self._definition.make_diagnostic(path, message, warning=True))

    def _check_lets(self) -> None:
        """Report a name that two bases bind differently, as each base's rules depend on it."""
        first_bindings: dict[str, tuple[str, OpSpec]] = {}
        for base in self._bases:
            for name, rule in base.let:
                first_rule, first_base = first_bindings.setdefault(name, (rule, base))
                if rule != first_rule:
                    self._report_error(
                        ("extends",),
                        f"let {name!r} is {first_rule} in {first_base.location}, "
                        f"but {rule} in {base.location}; rename one of them",
                    )

    def _check_names(self, section: str) -> None:
        bases, own_items = self._bases, self._data.get(section, {})
        names = dict.fromkeys(name for base in bases for name in _get_item_names(base, section))
        for name in own_items:
            if name not in names:
                reason = format_unknown_name(section.removesuffix("s"), name, names)
                self._report_error((section, name), f"not in {bases[0].location}: {reason}")
        common_names = [n for n in names if len(self._get_variants(section, n)) == len(bases)]
        is_resolved = own_items and all(name in own_items for name in common_names)
        if not is_resolved and not self._bases_have_same_names(section):
            lists = [f"{base.location} has {_get_item_names(base, section)}" for base in bases]
            remedy = f"list all the {section} here, in order, to resolve the conflict"
            self._report_error((section,), f"{join_words(lists, 'but')}; {remedy}")

    def _check_conflicts(self, section: str, name: str) -> None:
        variants = self._get_variants(section, name)
        own_data = self._data.get(section, {}).get(name, {})
        for other in variants[1:]:
            for field in _find_conflicting_fields(section, variants[0], other):
                if self._is_overridden(own_data, field):
                    continue
                first_text, other_text = (
                    f"{_format_value(variant.get_comparable_fields()[field])} "
                    f"in {variant.spec.location}"
                    for variant in (variants[0], other)
                )
                keys = join_words(map(repr, _OVERRIDING_KEYS[field]))
                self._report_error(
                    (section, name),
                    f"{name!r} has {field} {first_text}, but {other_text}; "
                    f"give its {keys} here to resolve the conflict",
                )

    def _is_overridden(self, data: ItemData, field: str) -> bool:
        if field != "dtype":
            return any(key in data for key in _OVERRIDING_KEYS[field])
        variables = self._data.get("types", ())
        return any(
            word and (word in variables or not self.infer_variable_dtypes(word))
            for word in _get_dtype_words(data)
        )


def _find_conflicting_fields(section: str, left: _Variant, right: _Variant) -> Iterator[str]:
    aspects = get_comparable_aspects(left.spec, right.spec)
    match left.item, right.item:
        case Attr() as left_attr, Attr() as right_attr:
            if are_types_different(left_attr, right_attr, aspects):
                yield "type"
            if left_attr.required != right_attr.required:
                yield "required"
            if are_defaults_different(left_attr, right_attr, aspects):
                yield "default"
        case Port(kind=left_kind) | Region(kind=left_kind), Port(kind=kind) | Region(kind=kind):
            if are_kinds_different(section, left_kind, kind, aspects):
                yield "kind"
    if isinstance(left.item, Port) and isinstance(right.item, Port):
        dtypes = left.spec.dtypes_of(left.item), right.spec.dtypes_of(right.item)
        if any(get_exclusive_values(left.spec, dtypes[0], right.spec, dtypes[1])):
            yield "dtype"


def _describe_overrides(own: _Variant, variants: Sequence[_Variant]) -> Iterator[str]:
    inherited_fields = [variant.get_comparable_fields() for variant in variants]
    for field, value in own.get_comparable_fields().items():
        inherited: list[Any] = [fields[field] for fields in inherited_fields]
        if field == "dtype" and isinstance(value, list):  # Narrowing the set is no contradiction.
            value = [dtype for dtype in value if not any(dtype in dtypes for dtypes in inherited)]
        if value if field == "dtype" else value not in inherited:
            yield (
                f"{own.item.name!r} has {field} {_format_value(value)}, "
                f"but {variants[0].spec.location} has {_format_value(inherited[0])}"
            )


def _merge_variants(variants: Sequence[_Variant]) -> Port | Attr | Region | None:
    """Return one item with every field that any variant sets. Prototypes take precedence."""
    if len(variants) < 2:
        return variants[0].item if variants else None
    ordered = sorted(variants, key=lambda variant: not get_source(variant.spec).is_prototype)
    merged = ordered[0].item
    for _, item in ordered[1:]:
        defaults = merged._field_defaults
        unset_fields = {field for field in defaults if getattr(merged, field) == defaults[field]}
        unset_fields.discard("required")
        if getattr(item, "type", None) != getattr(merged, "type", None):
            unset_fields.discard("default")
        merged = merged._replace(**{field: getattr(item, field) for field in unset_fields})
    if isinstance(merged, Port):
        for spec, item in variants:  # A call can use only the dtypes that kernels implement.
            is_overridable = not isinstance(merged.dtype, str)
            if is_overridable and isinstance(item, Port) and get_source(spec).is_implementation:
                merged = merged._replace(dtype=item.dtype)
    return merged


def _merge_specs(bases: Sequence[OpSpec]) -> OpSpec:
    """Merge the constraints and named items of all bases. Other fields come from the first."""
    if len(bases) == 1:
        return bases[0]
    fields: ItemData = {
        field: value
        for base in reversed(bases)
        for field in _INHERITED_FIELDS
        if (value := getattr(base, field))
    }
    for field in ("targets", "types"):
        by_name = {item.name: item for base in reversed(bases) for item in getattr(base, field)}
        fields[field] = tuple(by_name.values())
    target_requirements = [(t.name, t.require) for base in bases for t in base.targets]
    fields["targets"] = tuple(
        target._replace(
            require=_concatenate_unique(r for name, r in target_requirements if name == target.name)
        )
        for target in fields["targets"]
    )
    fields["require"] = _concatenate_unique(base.require for base in bases)
    fields["let"] = _concatenate_unique(base.let for base in bases)
    fields["aliases"] = tuple(sorted({k: v for b in reversed(bases) for k, v in b.aliases}.items()))
    return replace(bases[0], **fields)


def _drop_resolved_requirements(base: OpSpec, data: ItemData) -> OpSpec:
    """An op directory requires an attr whose defaults conflict, until a definition gives one."""
    if not (base.require and get_source(base).is_implementation):
        return base
    defaults = [name for name, item in data.get("attrs", {}).items() if "default" in item]
    resolved = {f"{to_python_name(name)} is not None": name for name in defaults}
    names = {resolved[item.rule] for item in base.require if item.rule in resolved}
    attrs = [
        attr._replace(default=attr.examples[0], examples=()) if attr.name in names else attr
        for attr in base.attrs
    ]
    require = [item for item in base.require if item.rule not in resolved]
    return replace(base, attrs=tuple(attrs), require=tuple(require))


def _concatenate_unique[Item](groups: Iterable[Iterable[Item]]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _rename_ports(base: OpSpec, data: ItemData, port_names: set[str]) -> OpSpec:
    """Where bases name a port differently, use the name from a definition that lists all ports."""
    new_names: dict[str, str] = {}
    for section in _PORT_SECTIONS:
        base_names, own_names = _get_item_names(base, section), list(data.get(section, ()))
        if len(base_names) == len(own_names):
            new_names |= {
                old: new
                for old, new in zip(base_names, own_names, strict=True)
                if old not in own_names and new not in base_names and new in port_names
            }
    unnamed = [port.name for port in base.outputs if port.name in get_unnamed_outputs(base)]
    added = [name for name in data.get("outputs", ()) if name not in port_names]
    if len(unnamed) == len(added):
        new_names |= zip(unnamed, added, strict=True)
    if not new_names:
        return base

    def get_new_name(name: str) -> str:
        return new_names.get(name, name)

    def rename_cells(rows: tuple[Row, ...]) -> tuple[Row, ...]:
        return tuple(tuple(c._replace(port=get_new_name(c.port)) for c in row) for row in rows)

    inputs, outputs = (
        tuple(port._replace(name=get_new_name(port.name)) for port in ports)
        for ports in (base.inputs, base.outputs)
    )
    targets = tuple(
        target._replace(
            rows=rename_cells(target.rows),
            types=tuple((get_new_name(name), dtypes) for name, dtypes in target.types),
        )
        for target in base.targets
    )
    rows = rename_cells(base.rows)
    return replace(base, inputs=inputs, outputs=outputs, rows=rows, targets=targets)


def _filter_allowed_rows(
    spec: OpSpec, rows: tuple[Row, ...], dropped_rows: list[Row]
) -> tuple[Row, ...]:
    """Return the rows that the ports of `spec` allow, and append the others to `dropped_rows`."""
    ports = {port.name: port for port in spec.outputs + spec.inputs}
    allowed_rows: list[Row] = []
    for full_row in rows:
        row = tuple(cell for cell in full_row if cell.port in ports)
        bindings: dict[str, str] = {}
        is_allowed = all(
            dtype in _get_declared_dtypes(spec, port := ports[name])
            and (not port.formats or format is None or format in port.formats)
            and (not isinstance(port.dtype, str) or bindings.setdefault(port.dtype, dtype) == dtype)
            for name, dtype, format in row
        )
        (allowed_rows if is_allowed else dropped_rows).append(row)
    return tuple(allowed_rows)


def _restrict_dtypes(
    spec: OpSpec, types: Iterable[tuple[str, tuple[str, ...]]]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Intersect a target's dtype sets with those of the same ports and variables of `spec`."""
    allowed = {port.name: _get_declared_dtypes(spec, port) for port in spec.outputs + spec.inputs}
    allowed |= {variable.name: variable.dtypes for variable in spec.types}
    for name, dtypes in types:
        if name in allowed:
            yield name, tuple(dtype for dtype in dtypes if dtype in allowed[name])


def _get_declared_dtypes(spec: OpSpec, port: Port) -> tuple[str, ...]:
    """Unlike `OpSpec.dtypes_of`, ignore promotions, which may be invalid before validation."""
    return spec.get_type_variable(port.dtype).dtypes if isinstance(port.dtype, str) else port.dtype


def _get_item_names(spec: OpSpec, section: str) -> list[str]:
    return [item.name for item in getattr(spec, section)]


def _get_dtype_words(data: ItemData) -> list[str]:
    return [text.partition("[")[0].strip() for text in data.get("type", ())]


def _format_value(value: object) -> str:
    return ", ".join(value) if isinstance(value, list) else repr(value)
