"""Validation of an op's definition data, and construction of its OpSpec."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pydantic import ValidationError

from opreg.define.attr_builder import AttrError, build_attr
from opreg.define.consistency import find_inconsistencies
from opreg.define.extends import Inheritance
from opreg.define.interface_checks import (
    add_core_dependency,
    qualify_parent_name,
    resolve_interfaces,
)
from opreg.define.keys import OP_KEYS, PORT_KEYS, REGION_KEYS, TARGET_KEYS, TYPE_VARIABLE_KEYS
from opreg.define.located_data import KeyPath, RawDefinition
from opreg.define.schema import ItemData, get_validator
from opreg.define.schema_errors import describe_errors
from opreg.define.type_strings import DTypeSets, normalize_shape, parse_dtypes, split_type
from opreg.define.value_types import ParseContext
from opreg.define.yaml_parser import QUOTE_HINT
from opreg.model.attrs import Attr
from opreg.model.dialect import DialectSpec
from opreg.model.dtypes import ALL_DTYPES, get_dtype_name, make_dtype_set
from opreg.model.formats import get_format_name
from opreg.model.spec import Arity, Cell, OpSpec, Port, Region, Row, Target, TypeVariable
from opreg.support.errors import Problem

_DEFAULT_PORT = Port("")
_EMPTY_TYPE: tuple[tuple[str, ...], str | None] = ((), None)
_DTYPE_ATTR_TYPES = ("dtype", "dtype | None", "int")
_PROMOTE = re.compile(r"\s*promote\s*\((.*)\)\s*", re.IGNORECASE)


def build_spec(
    definition: RawDefinition,
    problems: list[Problem],
    sets: DTypeSets | None = None,
    bases: Sequence[OpSpec] = (),
    scope: DialectSpec | None = None,
) -> OpSpec | None:
    """Validate the definition of an op, and build its spec.

    Args:
        definition: The definition.
        problems: Receives every error and warning.
        sets: The named dtype sets that the definition may use.
        bases: The specs that it extends.
        scope: The declarations of its dialect.

    Returns:
        The spec, or None if the definition has an error.
    """
    own_problems: list[Problem] = []
    spec = None
    if (data := _validate_data(definition, own_problems)) is not None:
        spec = _OpSpecBuilder(definition, data, sets or {}, bases, scope, own_problems).build()
    if not own_problems:
        return spec
    problems += own_problems
    return spec if all(problem.warning for problem in own_problems) else None


def _validate_data(definition: RawDefinition, problems: list[Problem]) -> ItemData | None:
    validate = get_validator(OP_KEYS.schema)
    try:
        return validate(definition.data)
    except ValidationError as error:
        problems += [
            definition.make_diagnostic(*entry) for entry in describe_errors(error, OP_KEYS.schema)
        ]
        # Continue after an unknown key in a port or attr, to report the op's other errors too.
        if any(e["type"] != "extra_forbidden" or len(e["loc"]) < 3 for e in error.errors()):
            return None
    return validate(definition.data, extra="ignore")


class _OpSpecBuilder(ParseContext):
    """Builds the structured keys itself, and leaves all others to the key tables."""

    def __init__(
        self,
        definition: RawDefinition,
        data: ItemData,
        sets: DTypeSets,
        bases: Sequence[OpSpec],
        scope: DialectSpec | None,
        problems: list[Problem],
    ) -> None:
        if "interfaces" in data or "parent" in data:
            scope = add_core_dependency(scope or DialectSpec(definition.dialect))
        self._declarations = scope
        self._scope = scope or DialectSpec(definition.dialect)
        self._definition = definition
        self._data = data
        self._sets = sets
        self._problems = problems
        self._inheritance = Inheritance(definition, data, bases, problems)
        self._variables: dict[str, TypeVariable] = {}
        self._attrs: dict[str, Attr] = {}

    def report_error(self, path: KeyPath, message: str) -> None:
        self._problems.append(self._definition.make_diagnostic(path, message))

    def build(self) -> OpSpec:
        inheritance, base = self._inheritance, self._inheritance.base
        fields = inheritance.get_inherited_fields() if base else {}
        fields |= self._build_signature_fields()
        data = self._data
        if reference := data.get("reference"):
            data = data | {"reference": reference["function"]}
            if reference.get("arrays") == "torch":
                fields["reference_arrays"] = "torch"
        fields |= OP_KEYS.parse_fields(data, base, (), self)
        self._add_other_structured_fields(fields)
        spec = OpSpec(
            dialect=self._definition.dialect,
            name=self._definition.name,
            declarations=self._declarations,
            location=self._definition.location,
            **fields,
        )
        if base:
            spec = inheritance.restrict_inherited_rows(spec)
        for path, message in find_inconsistencies(spec, check_rules=not self.has_invalid_rule):
            self.report_error(path, message)
        if base and all(problem.warning for problem in self._problems):
            inheritance.warn_about_overrides(spec)
        return spec

    def _build_signature_fields(self) -> dict[str, object]:
        """Build attrs, type variables and ports, in that order: each can name the ones before."""
        inheritance = self._inheritance
        for name, data, attr in inheritance.get_items("attrs"):
            self._attrs[name] = self._build_attr(name, data, attr)
        if inheritance.base:
            self._variables = {variable.name: variable for variable in inheritance.base.types}
        for name, data in self._data.get("types", {}).items():
            self._variables[name] = self._build_type_variable(name, data)
        inputs = {
            name: self._build_port("inputs", name, data, port)
            for name, data, port in inheritance.get_items("inputs")
        }
        outputs = []
        for name, data, port in inheritance.get_items("outputs"):
            if port is None and name in inputs:
                port = inputs[name].make_ref_output()
            outputs.append(self._build_port("outputs", name, data, port))
        return {
            "attrs": tuple(self._attrs.values()),
            "inputs": tuple(inputs.values()),
            "outputs": tuple(outputs),
            "types": tuple(sorted(self._variables.values())),
        }

    def _add_other_structured_fields(self, fields: ItemData) -> None:
        data = self._data
        if "regions" in data or self._inheritance.base:
            items = self._inheritance.get_items("regions")
            fields["regions"] = tuple([self._build_region(*item) for item in items])
        if "rows" in data:
            fields["rows"] = self._build_rows(("rows",), data["rows"])
        if "targets" in data:
            targets = {target.name: target for target in fields.get("targets", ())}
            targets |= {
                name: self._build_target(name, item) for name, item in data["targets"].items()
            }
            fields["targets"] = tuple(targets.values())
        if data.get("parent"):
            fields["parents"] = tuple(qualify_parent_name(n, self._scope) for n in data["parent"])
        if "interfaces" in data:
            fields |= resolve_interfaces(data["interfaces"], self._scope, self)._asdict()

    def _build_attr(self, name: str, data: ItemData, inherited: Attr | None) -> Attr:
        try:
            return build_attr(name, data, inherited, self._scope)
        except AttrError as error:
            self.report_error(("attrs", name, error.key), f"attr {name!r} {error}")
            self.has_invalid_rule |= error.key == "type"
            # A placeholder, so that rules which name the attr are still checked.
            type_text = data.get("type", "int")
            is_builtin_type = error.key != "type" and type_text.islower()
            return Attr(name, type_text if is_builtin_type else "object")

    def _parse_dtypes(
        self, path: KeyPath, words: Iterable[str], fallback: tuple[str, ...]
    ) -> tuple[str, ...]:
        try:
            return parse_dtypes(words, self._sets)
        except ValueError as error:
            self.report_error(path, str(error))
            return fallback

    def _build_type_variable(self, name: str, data: ItemData) -> TypeVariable:
        path, words = ("types", name), data.get("dtypes", ["any"])
        if data.get("rule") == "":
            del data["rule"]
        fields = TYPE_VARIABLE_KEYS.parse_fields(data, None, path, self)
        if promotion := _PROMOTE.fullmatch(", ".join(words)):
            words = ["any"]
            fields["promotes"] = tuple(part.strip() for part in promotion[1].split(","))
        return TypeVariable(name, self._parse_dtypes(path, words, ALL_DTYPES), **fields)

    def _build_port(self, section: str, name: str, data: ItemData, base: Port | None) -> Port:
        path, base = (section, name), base or _DEFAULT_PORT
        words: Sequence[str] = data.get("type", ())
        shape = None
        if len(words) == 1:
            words, shape = self.parse_rule(path, split_type, words[0], _EMPTY_TYPE)
        if "shape" in data:
            if shape is not None:
                self.report_error(path, f"{name!r} has a shape in both 'type' and 'shape'")
            shape = self.parse_rule((*path, "shape"), normalize_shape, data["shape"], None)
        dtype = base.dtype
        if len(words) == 1 and words[0] in self._variables:
            dtype = words[0]
        elif len(words) == 1 and (port := self._apply_non_tensor_type(section, base, words[0])):
            if shape or "holds" in data:
                message = f"{name!r} has type {words[0]}, so it cannot have a shape or 'holds'"
                self.report_error(path, message)
            base, dtype = port, port.dtype
        elif words or data.get("type") == []:
            dtype = self._resolve_port_dtype(section, name, words)
        if len(data) == 1 and "type" in data:  # The most common form, and a hot path.
            return tuple.__new__(Port, (name, dtype, shape or base.shape, *base[3:]))

        if data.get("holds") == "scalar":
            if shape not in (None, "[]"):
                self.report_error(path, f"{name!r} is a scalar, and has no shape")
            shape = "[]"
        return base._replace(
            name=name,
            dtype=dtype,
            shape=shape or base.shape,
            kind=self._get_arity(path, data, base.kind),
            **PORT_KEYS.parse_fields(data, base, path, self),
        )

    def _get_arity(self, path: KeyPath, data: ItemData, inherited: Arity) -> Arity:
        is_dynamic = data.get("dynamic", inherited == "dynamic")
        is_optional = data.get("optional", inherited == "optional")
        if is_dynamic and is_optional:
            message = f"{path[-1]!r} cannot be both optional and dynamic; a list may be empty"
            self.report_error(path, message)
        return "dynamic" if is_dynamic else "optional" if is_optional else "required"

    def _apply_non_tensor_type(self, section: str, port: Port, type_name: str) -> Port | None:
        """Return `port` with the type `index` or a dialect's type, or None for any other name."""
        if type_name == "index":
            return port._replace(dtype=("int64",), shape="[]", holds=type_name)
        declaration = None if type_name.islower() else self._scope.find(type_name)
        if declaration is None or getattr(declaration, "role", None) != "type":
            return None
        return port._replace(
            dtype=("variant",),
            shape="[]",
            holds=declaration.qualified_name,
            declared=section == "outputs" and bool(declaration.parameters),
        )

    def _resolve_port_dtype(
        self, section: str, name: str, words: Sequence[str]
    ) -> str | tuple[str, ...]:
        """Return a set of dtypes, or the name of a type variable that this declares implicitly."""
        word = words[0] if len(words) == 1 else ""
        if word in self._attrs and (attr := self._attrs[word]).type in _DTYPE_ATTR_TYPES:
            dtypes = (
                make_dtype_set(attr.choices) if attr.choices and attr.type != "int" else ALL_DTYPES
            )
            self._variables[word] = TypeVariable(word, dtypes, attr=word)
            return word
        try:
            return parse_dtypes(words, self._sets, self._iter_type_names())
        except ValueError as error:
            message = str(error)
        if implied_dtypes := self._inheritance.infer_variable_dtypes(word):
            self._variables[word] = TypeVariable(word, implied_dtypes)
            return word
        if "did you mean" not in message:
            raw_data = self._definition.data[section][name]
            if isinstance(raw_data.get("type") if isinstance(raw_data, dict) else raw_data, list):
                message += f"; if this is a shape, {QUOTE_HINT}"
            elif word[:1].isupper():
                message += "; a type variable is declared under 'types'"
        self.report_error((section, name), message)
        return ALL_DTYPES

    def _iter_type_names(self) -> Iterable[str]:
        """Yield the names other than dtypes that a port's type can have, for suggestions."""
        yield from self._variables
        yield from (
            item.name for dialect in self._scope.iter_visible_dialects() for item in dialect.types
        )

    def _build_region(self, name: str, data: ItemData, base: Region | None) -> Region:
        path, base = ("regions", name), base or Region(name)
        fields = REGION_KEYS.parse_fields(data, base, path, self)
        return base._replace(name=name, kind=self._get_arity(path, data, base.kind), **fields)

    def _build_rows(self, path: KeyPath, data: Sequence[Mapping[str, str]]) -> tuple[Row, ...]:
        names = [*self._inheritance.get_names("inputs"), *self._inheritance.get_names("outputs")]
        port_indices = {name: names.index(name) for name in names}
        rows = []
        for index, row_data in enumerate(data):
            cells = []
            for port in sorted(row_data, key=lambda name: port_indices.get(name, -1)):
                try:
                    cells.append(_parse_cell(port, row_data[port]))
                except ValueError as error:
                    self.report_error((*path, index, port), str(error))
            rows.append(tuple(cells))
        return tuple(rows)

    def _build_target(self, name: str, data: ItemData) -> Target:
        path = ("targets", name)
        types = [
            (key, self._parse_dtypes((*path, "types", key), words, ()))
            for key, words in sorted(data.get("types", {}).items())
        ]
        rows = self._build_rows((*path, "rows"), data["rows"]) if "rows" in data else ()
        return Target(name, tuple(types), rows, **TARGET_KEYS.parse_fields(data, None, path, self))


def _parse_cell(port: str, text: str) -> Cell:
    words = text.split()
    if len(words) not in (1, 2):
        raise ValueError(f"a row gives {port!r} as 'dtype' or 'dtype FORMAT', got {text!r}")
    return Cell(port, get_dtype_name(words[0]), get_format_name(words[1]) if words[1:] else None)
