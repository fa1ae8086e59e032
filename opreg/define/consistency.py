"""Checks the cross-references of an OpSpec: names, ports, traits, type variables and rules."""

import re
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter, itemgetter

from opreg.infer.rules.nodes import DefinitionPath
from opreg.infer.rules.program import build_validation_program
from opreg.infer.rules.static_analysis import find_evaluation_errors
from opreg.model.dtypes import NAMED_SETS, find_dtype
from opreg.model.limits import MAX_NAME_LENGTH
from opreg.model.names import to_python_name
from opreg.model.signature import build_signature
from opreg.model.spec import OpSpec, Port, Row, TypeVariable
from opreg.support.messages import format_unknown_name, join_words, truncate_repr

_Errors = Iterator[tuple[DefinitionPath, str]]

_NAMED_SECTIONS = ("inputs", "attrs", "regions", "outputs", "types", "let")
_get_named_sections = attrgetter(*_NAMED_SECTIONS)
_get_port_rules = attrgetter("shape", "count", "valid", "format")
_get_item_name = itemgetter(0)
_FUNCTION_REFERENCE = re.compile(r"[^:\n]+:[A-Za-z_][\w.]*")


def find_name_error(subject: str, name: str) -> str | None:
    """Return an error message if `name` is not a valid name for `subject`, such as "an op"."""
    if name.isidentifier() and name.isascii() and len(name) <= MAX_NAME_LENGTH:
        return None
    return (
        f"{truncate_repr(name)} cannot name {subject}: use up to "
        f"{MAX_NAME_LENGTH} ASCII letters, digits "
        "and underscores, and do not start with a digit"
    )


def find_function_error(key: str, value: object) -> str | None:
    """Return an error message unless the value of `key` is None, callable or "module:name"."""
    if (
        value is None
        or callable(value)
        or (isinstance(value, str) and _FUNCTION_REFERENCE.fullmatch(value))
    ):
        return None
    return f"{key} must be 'module:function', got {truncate_repr(value)}"


def find_inconsistencies(spec: OpSpec, check_rules: bool) -> _Errors:
    """Yield the path and message of each error. Pass check_rules=False if a rule is missing."""
    structure_errors = [*_check_names(spec), *_check_ports(spec)]
    if spec.traits or spec.regions or spec.splits or spec.sums:
        structure_errors += [
            *_check_traits(spec),
            *_check_regions(spec),
            *_check_sharding_dims(spec),
        ]
    for variable in spec.types:
        structure_errors += [
            (("types", variable.name), text) for text in _check_type_variable(spec, variable)
        ]
    yield from structure_errors
    if structure_errors:
        return  # The remaining checks assume a valid structure.
    if spec.rows or spec.targets:
        yield from _check_rows(spec, spec.rows, ("rows",))
        yield from _check_targets(spec)
    if check_rules and _has_rules(spec):
        yield from _check_rules(spec)


def _has_rules(spec: OpSpec) -> bool:
    return bool(
        spec.require
        or spec.let
        or any(map(any, map(_get_port_rules, spec.inputs + spec.outputs)))
        or any(variable.rule for variable in spec.types)
        or any(target.require for target in spec.targets)
    )


def _check_rules(spec: OpSpec) -> _Errors:
    signature = build_signature(spec)
    errors: list[tuple[DefinitionPath, str]] = []
    for target_name in [target.name for target in spec.targets if target.require] or [""]:
        program = build_validation_program(spec, signature, target_name)
        errors += program.errors or find_evaluation_errors(program)
    return iter(dict.fromkeys(errors))


def _check_names(spec: OpSpec) -> _Errors:
    if message := find_name_error("a dialect", spec.dialect):
        yield (), message
    for name in spec.name.split("."):
        if message := find_name_error("an op", name):
            yield (), message
    for section, items in zip(_NAMED_SECTIONS, _get_named_sections(spec), strict=True):
        if items:
            for name, message in _find_name_errors(tuple(map(_get_item_name, items))):
                yield (section, name), message


@lru_cache(maxsize=4096)
def _find_name_errors(names: tuple[str, ...]) -> list[tuple[str, str]]:
    errors = []
    spellings: dict[str, str] = {}
    for name in names:
        if message := find_name_error("a port, attr or variable", name):
            errors.append((name, message))
        elif (other := spellings.setdefault(to_python_name(name), name)) != name:
            errors.append(
                (name, f"{other!r} and {name!r} are both {to_python_name(name)} in Python")
            )
    return errors


def _check_ports(spec: OpSpec) -> _Errors:
    for port in spec.inputs:
        if port.count is not None:
            yield ("inputs", port.name), f"input {port.name!r} cannot have a count; use 'require'"
        if port.format is not None:
            yield ("inputs", port.name), "unknown key 'format' on an input; did you mean 'formats'?"
        if port.declared:
            yield ("inputs", port.name), f"'declared' is for outputs, and {port.name!r} is an input"
        if port.ties is not None:
            yield ("inputs", port.name), f"'ties' is for outputs, and {port.name!r} is an input"
        if port.values and port.kind == "dynamic":
            yield ("inputs", port.name), f"rules cannot read the values of dynamic {port.name!r}"
    refs = spec.refs
    for index, port in enumerate(spec.outputs):
        path = ("outputs", port.name)
        if port.format is not None and not port.formats:
            yield path, f"output {port.name!r} has a 'format' rule, but no 'formats' to select from"
        if port.values or port.valid:
            yield path, f"'values' and 'valid' are for inputs, and {port.name!r} is an output"
        if port.ties is not None:
            names = [other.name for other in spec.outputs + spec.inputs]
            if port.ties not in names:
                yield (*path, "ties"), format_unknown_name("port", port.ties, names)
        if port.count is not None and (port.kind != "dynamic" or index in refs):
            yield path, f"{port.name!r} cannot have a count: it is a ref, or is not dynamic"
        if index in refs and (difference := _find_ref_conflict(spec.inputs[refs[index]], port)):
            yield (
                path,
                f"output {port.name!r} updates its input in place, but differs in {difference}",
            )


def _check_traits(spec: OpSpec) -> _Errors:
    attrs = {attr.name: attr for attr in spec.attrs}
    requirements = {
        "pure": (not spec.effect and not spec.refs, "no effect and no ref"),
        "terminator": (not spec.outputs, "no outputs"),
        "symbol": (
            getattr(attrs.get("sym_name"), "type", "") == "str" and not spec.inputs + spec.outputs,
            "a str attr 'sym_name', and no ports",
        ),
        "constant": (
            getattr(attrs.get("value"), "type", "") == "tensor"
            and (len(spec.inputs), [port.declared for port in spec.outputs]) == (0, [True]),
            "a tensor attr 'value', no inputs, and one declared output",
        ),
        "commutative": (len(spec.inputs) == 2, "two inputs"),
        **dict.fromkeys(("no_terminator", "isolated", "symbol_table"), (spec.regions, "a region")),
    }
    for trait in spec.traits:
        is_met, requirement = requirements.get(trait, (True, ""))
        if not is_met:
            yield ("traits",), f"an op with the trait {trait!r} must have {requirement}"


def _check_regions(spec: OpSpec) -> _Errors:
    inputs = [port.name for port in spec.inputs]
    outputs = [port.name for port in spec.outputs if port.kind == "dynamic"]
    for region in spec.regions:
        path = ("regions", region.name)
        if region.arguments is not None and region.arguments not in inputs:
            yield (*path, "arguments"), format_unknown_name("input", region.arguments, inputs)
        if region.results is not None and region.results not in outputs:
            yield (*path, "results"), format_unknown_name("dynamic output", region.results, outputs)
        if (region.results or region.loop) and region.arguments is None:
            yield (
                path,
                f"region {region.name!r} needs 'arguments', the name of the input it receives",
            )


def _check_sharding_dims(spec: OpSpec) -> _Errors:
    words = {word for port in spec.inputs for word in re.findall(r"\w+", port.shape or "")}
    dim_names = ({word for word in words if word.isidentifier()} - {"_"}) | dict(spec.let).keys()
    input_names = {port.name for port in spec.inputs}
    for key, names in (("splits", spec.splits), ("sums", spec.sums)):
        for name in names:
            if name not in dim_names and not (key == "sums" and name in input_names):
                yield (key,), format_unknown_name("let or dim of an input", name, sorted(dim_names))
            elif key == "sums" and name in spec.splits:
                yield (key,), f"{name} cannot be in both 'splits' and 'sums'"


def _find_ref_conflict(input_port: Port, output_port: Port) -> str | None:
    """Name the property in which the two ports of a ref conflict, if any."""
    if (input_port.kind == "dynamic") != (output_port.kind == "dynamic"):
        return "being dynamic"
    if output_port.shape not in (None, input_port.shape):
        return "shape"
    # Headers often list different dtype sets for the two ports; that of the input applies.
    if isinstance(input_port.dtype, tuple) and isinstance(output_port.dtype, tuple):
        return "dtype" if set(input_port.dtype).isdisjoint(output_port.dtype) else None
    return None


def _check_type_variable(spec: OpSpec, variable: TypeVariable) -> Iterator[str]:
    name = variable.name
    if find_dtype(name) or name in NAMED_SETS:
        yield f"{name!r} is already a dtype or a set of them, so it cannot be a type variable"
    if (
        bool(variable.promotes) + bool(variable.attr) + bool(variable.rule) + variable.per_tensor
        > 1
    ):
        yield f"{name} can have only one of 'promote', 'attr', 'rule' and 'per_tensor'"
    if len(variable.promotes) == 1:
        yield f"{name} must promote at least two variables"
    plain_variables = [
        other.name for other in spec.types if not other.promotes and not other.per_tensor
    ]
    for part in variable.promotes:
        if part not in plain_variables:
            yield (
                f"{name} promotes an "
                f"{format_unknown_name('plain type variable', part, plain_variables)}"
            )
    if variable.default is not None and variable.default not in set(plain_variables) - {name}:
        yield (
            f"{name} defaults to an "
            f"{format_unknown_name('plain type variable', variable.default, plain_variables)}"
        )
    if variable.attr is not None:
        types = {attr.name: attr.type.removesuffix(" | None") for attr in spec.attrs}
        if variable.attr not in types:
            yield f"{name} comes from an {format_unknown_name('attr', variable.attr, types)}"
        elif types[variable.attr] not in ("dtype", "int"):
            yield f"{name} comes from attr {variable.attr!r}, which must be a dtype or an int"
    if variable.per_tensor:
        for port in spec.inputs + spec.outputs:
            if port.dtype == name and port.kind != "dynamic":
                yield f"{name} has a dtype for each tensor, but {port.name!r} is not dynamic"


def _check_rows(spec: OpSpec, rows: tuple[Row, ...], path: DefinitionPath) -> _Errors:
    if not rows:
        return
    ports = {port.name: port for port in spec.outputs + spec.inputs}
    dtypes = {name: spec.dtypes_of(port) for name, port in ports.items()}
    for index, row in enumerate(rows):
        bindings: dict[str, str] = {}
        for name, dtype, format in row:
            cell_path, port = (*path, index, name), ports.get(name)
            if port is None:
                yield cell_path, format_unknown_name("port", name, ports)
            elif dtype not in dtypes[name]:
                yield (
                    cell_path,
                    f"a row has {name} as {dtype}, but it must be {join_words(dtypes[name])}",
                )
            elif format and port.formats and format not in port.formats:
                yield (
                    cell_path,
                    f"a row has {name} in {format}, but it must be {join_words(port.formats)}",
                )
            elif isinstance(port.dtype, str) and bindings.setdefault(port.dtype, dtype) != dtype:
                yield (
                    cell_path,
                    f"a row sets {port.dtype} to both {bindings[port.dtype]} and {dtype}",
                )


def _check_targets(spec: OpSpec) -> _Errors:
    for target in spec.targets:
        path = ("targets", target.name)
        yield from _check_rows(spec, target.rows, (*path, "rows"))
        declarations: dict[str, Port | TypeVariable] = {
            item.name: item for item in spec.outputs + spec.inputs + spec.types
        }
        for name, dtypes in target.types:
            if name not in declarations:
                yield (
                    (*path, "types", name),
                    format_unknown_name("type variable or port", name, declarations),
                )
                continue
            item = declarations[name]
            allowed = spec.dtypes_of(item) if isinstance(item, Port) else item.dtypes
            if extra := [dtype for dtype in dtypes if dtype not in allowed]:
                message = f"a target only narrows an op, but {name} cannot be {join_words(extra)}"
                yield (*path, "types", name), message
