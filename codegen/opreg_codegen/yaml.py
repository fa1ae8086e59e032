"""The YAML writer. Each dialect becomes a definition file that reads back to equal specs."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import yaml

from opreg.define.keys import (
    ATTR_KEYS,
    OP_KEYS,
    PORT_KEYS,
    REGION_KEYS,
    TARGET_KEYS,
    TYPE_VARIABLE_KEYS,
)
from opreg.define.output import MARK, Output
from opreg.define.schema import FORMAT_VERSION
from opreg.define.value_types import FunctionFormatter, InlineMapping
from opreg.define.yaml_parser import NUMBER
from opreg.infer.importing import find_module_directory, resolve_relative_path
from opreg.model.attrs import Attr
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import (
    DECLARATION_SECTIONS,
    Declaration,
    DialectSpec,
    Function,
    InterfaceSpec,
)
from opreg.model.dtypes import ALL_DTYPES
from opreg.model.formatting import port_type_text
from opreg.model.spec import OpSpec, Port, Region, Row, Target, TypeVariable

type YamlMapping = dict[str, object]

_DEFAULT_SPEC = OpSpec(dialect="", name="")


class Dumper(yaml.CSafeDumper):
    """Quotes each string that YAML 1.1 or opreg would read as another type."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_string(dumper: Dumper, text: str) -> yaml.Node:
    style = "|" if "\n" in text else "'" if NUMBER.match(text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _represent_tuple(dumper: Dumper, items: tuple[object, ...]) -> yaml.Node:
    return dumper.represent_sequence(dumper.DEFAULT_SEQUENCE_TAG, items, flow_style=True)


def _represent_inline_mapping(dumper: Dumper, mapping: InlineMapping) -> yaml.Node:
    return dumper.represent_mapping(dumper.DEFAULT_MAPPING_TAG, mapping, flow_style=True)


Dumper.add_representer(str, _represent_string)
Dumper.add_representer(tuple, _represent_tuple)
Dumper.add_representer(InlineMapping, _represent_inline_mapping)


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add one YAML file for each dialect of `specs` to `output`."""
    for file_name, dialect, ops in output.group_by_dialect(specs, ".yaml"):
        document = {
            "version": FORMAT_VERSION,
            "dialect": dialect.name,
            **_serialize_dialect(dialect, output),
            "ops": {
                spec.name: serialize_op(output.replace_functions_with_paths(spec), output)
                for spec in ops
            },
        }
        text = yaml.dump(document, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=100)
        output.files[file_name] = f"# {MARK}\n{text}"


def serialize_op(spec: OpSpec, output: Output) -> dict[str, Any]:
    """Return the definition data of `spec`, whose functions are all "module:function" names."""
    format_function = partial(_format_function, spec.location.file, output)
    interfaces: dict[str, YamlMapping] = {name: {} for name in spec.interfaces}
    for key, function in spec.methods.items():
        interface, _, method_name = key.rpartition(".")
        interfaces[interface][method_name] = format_function(function)
    refs = {spec.outputs[i].name: spec.inputs[j].make_ref_output() for i, j in spec.refs.items()}
    structured_data = _drop_empty(
        types={variable.name: _serialize_type_variable(variable) for variable in spec.types},
        inputs={port.name: _serialize_port(port, None) for port in spec.inputs},
        attrs={attr.name: serialize_attr(attr) for attr in spec.attrs},
        regions={region.name: _serialize_region(region) for region in spec.regions},
        outputs={port.name: _serialize_port(port, refs.get(port.name)) for port in spec.outputs},
        rows=_serialize_rows(spec.rows),
        targets={target.name: _serialize_target(target) for target in spec.targets},
        interfaces=interfaces,
        workloads=[
            output.get_relative_path(resolve_relative_path(spec.location.file, path))
            for path in spec.workloads
        ],
    )
    if spec.reference_arrays and (import_path := format_function(spec.reference)):
        structured_data["reference"] = InlineMapping(
            function=import_path, arrays=spec.reference_arrays
        )
    return OP_KEYS.to_yaml(spec, _DEFAULT_SPEC, structured_data, format_function)


def serialize_attr(attr: Attr) -> object:
    """Return the definition data of `attr`, in short form if it has only a type."""
    required = None if attr.required == (attr.default is None) else attr.required
    return _shorten_item("type", ATTR_KEYS.to_yaml(attr, Attr("", ""), {"required": required}))


def _drop_empty(**entries: object) -> YamlMapping:
    return {key: value for key, value in entries.items() if value}


def _shorten_item(short_key: str, data: YamlMapping) -> object:
    """Return the short form if `short_key` is the only key, or flow style if there is no doc."""
    if list(data) == [short_key]:
        return data[short_key]
    return data if "doc" in data else InlineMapping(data)


def _format_function(definition_file: str, output: Output, name: Function | None) -> str | None:
    """Make the path of a module or library beside `definition_file` relative to the output."""
    if not isinstance(name, str):
        return None
    module, _, attribute = name.rpartition(":")
    if module and os.path.isfile(library := resolve_relative_path(definition_file, module)):
        return f"{output.get_relative_path(library)}:{attribute}"
    if (directory := find_module_directory(module, definition_file)) is None:
        return name
    path = os.path.normpath(f"{output.get_relative_path(directory)}/{module.rpartition('/')[2]}")
    return f"{path.replace(os.sep, '/')}:{attribute}"


def _serialize_dtypes(dtypes: tuple[str, ...]) -> object:
    return "any" if dtypes == ALL_DTYPES else dtypes


def _serialize_type_variable(variable: TypeVariable) -> object:
    data = TYPE_VARIABLE_KEYS.to_yaml(variable, TypeVariable(""), {})
    return _shorten_item("dtypes", data or {"dtypes": "any"})


def _serialize_port(port: Port, ref_base: Port | None) -> object:
    """`ref_base` is what a ref inherits from its input, which need not be written again."""
    base = ref_base or Port(port.name)
    is_dtype_list = (
        port.shape is None
        and not isinstance(port.dtype, str)
        and 1 < len(port.dtype) < len(ALL_DTYPES)
    )
    overrides: YamlMapping = {
        "type": port.dtype if is_dtype_list else port_type_text(port),
        "shape": None,  # Part of the type.
    }
    for kind in ("optional", "dynamic"):
        if (port.kind == kind) != (base.kind == kind):
            overrides[kind] = port.kind == kind
    if port.holds not in ("tensor", "scalar", "any"):
        overrides["holds"] = None  # Spelled as the type.
    return _shorten_item("type", PORT_KEYS.to_yaml(port, base, overrides))


def _serialize_region(region: Region) -> YamlMapping:
    return REGION_KEYS.to_yaml(region, Region(""), _drop_empty(dynamic=region.kind == "dynamic"))


def _serialize_rows(rows: Iterable[Row]) -> list[InlineMapping]:
    return [InlineMapping({cell.port: str(cell) for cell in row}) for row in rows]


def _serialize_target(target: Target) -> YamlMapping:
    types = InlineMapping({name: _serialize_dtypes(dtypes) for name, dtypes in target.types})
    overrides = _drop_empty(types=types, rows=_serialize_rows(target.rows))
    return TARGET_KEYS.to_yaml(target, Target(""), overrides)


def _serialize_dialect(dialect: DialectSpec, output: Output) -> YamlMapping:
    format_function = partial(_format_function, dialect.location.file, output)
    sections = {
        section: {
            declaration.name: _serialize_declaration(declaration, format_function)
            for declaration in getattr(dialect, section)
        }
        for section in DECLARATION_SECTIONS
    }
    return _drop_empty(
        doc=dialect.doc,
        depends=tuple(dependency.name for dependency in dialect.depends),
        properties=dialect.properties,
        materializer=format_function(dialect.materializer),
        **sections,
    )


def _serialize_declaration(
    declaration: Declaration, format_function: FunctionFormatter
) -> YamlMapping:
    if isinstance(declaration, EnumSpec):
        return _serialize_enum(declaration)
    if isinstance(declaration, ParametricSpec):
        return _serialize_parametric(declaration)
    return _serialize_interface(declaration, format_function)


def _serialize_enum(enum: EnumSpec) -> YamlMapping:
    cases = {
        case.name: _shorten_item(
            "value", {"value": case.value, "spelling": case.spelling, **_drop_empty(doc=case.doc)}
        )
        for case in enum.cases
    }
    data = _drop_empty(doc=enum.doc, flags=enum.flags)
    return data | {"mnemonic": enum.mnemonic, "format": enum.format, "cases": cases}


def _serialize_parametric(declaration: ParametricSpec) -> YamlMapping:
    parameters = {parameter.name: serialize_attr(parameter) for parameter in declaration.parameters}
    data = _drop_empty(doc=declaration.doc, parameters=parameters)
    return data | {"mnemonic": declaration.mnemonic, "format": declaration.format}


def _serialize_interface(
    interface: InterfaceSpec, format_function: FunctionFormatter
) -> YamlMapping:
    methods = {
        method.name: _drop_empty(
            doc=method.doc,
            arguments=InlineMapping(method.arguments),
            returns=method.returns,
            default=format_function(method.default),
        )
        for method in interface.methods
    }
    return _drop_empty(doc=interface.doc, verify=format_function(interface.verify), methods=methods)
