"""Conversion of specs to the JSON that `opreg show --json` prints."""

from opreg.define.json_values import to_json_value
from opreg.define.keys import OP_KEYS, PORT_KEYS, TARGET_KEYS
from opreg.model.attrs import Attr
from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DECLARATION_SECTIONS, Declaration, DialectSpec
from opreg.model.formats import ND
from opreg.model.spec import OpSpec, Port, Row, Target

type JsonObject = dict[str, object]


def convert_op_to_json(spec: OpSpec) -> JsonObject:
    """Return the JSON object of an op, without its functions."""
    ref_names = {spec.outputs[index].name for index in spec.refs}
    return OP_KEYS.to_json(
        spec,
        name=spec.name,
        dialect=spec.dialect,
        file=spec.location.file,
        line=spec.location.line,
        doc=spec.doc,
        inputs=[_convert_port(spec, port, port.name in ref_names) for port in spec.inputs],
        outputs=[_convert_port(spec, port, port.name in ref_names) for port in spec.outputs],
        attrs=list(map(_convert_attr, spec.attrs)),
        regions=[region._asdict() for region in spec.regions],
        types=[variable._asdict() for variable in spec.types],
        rows=_convert_rows(spec.rows),
        targets={target.name: _convert_target(target) for target in spec.targets},
    )


def convert_dialect_to_json(dialect: DialectSpec) -> JsonObject:
    """Return the JSON object of a dialect's declarations. A function is shown as a boolean."""
    return {
        "name": dialect.name,
        "doc": dialect.doc,
        "depends": [dependency.name for dependency in dialect.depends],
        **{
            section: list(map(_convert_declaration, getattr(dialect, section)))
            for section in DECLARATION_SECTIONS
        },
        "materializer": bool(dialect.materializer),
    }


def _convert_declaration(declaration: Declaration) -> JsonObject:
    fields: JsonObject = declaration._asdict()
    if isinstance(declaration, EnumSpec):
        return fields | {"cases": to_json_value(declaration.cases)}
    if isinstance(declaration, ParametricSpec):
        return fields | {"parameters": list(map(_convert_attr, declaration.parameters))}
    methods = [
        method._asdict() | {"arguments": dict(method.arguments), "default": bool(method.default)}
        for method in declaration.methods
    ]
    return fields | {"methods": methods, "verify": bool(declaration.verify)}


def _convert_port(spec: OpSpec, port: Port, is_ref: bool) -> JsonObject:
    return PORT_KEYS.to_json(
        port,
        name=port.name,
        kind=port.kind,
        dtypes=spec.dtypes_of(port),
        variable=port.dtype if isinstance(port.dtype, str) else None,
        shape=port.shape,
        formats=port.formats or [ND],
        ref=is_ref,
    )


def _convert_attr(attr: Attr) -> JsonObject:
    return {
        field: to_json_value(value) for field, value in attr._asdict().items() if field != "uses"
    }


def _convert_rows(rows: tuple[Row, ...]) -> list[JsonObject]:
    return [{c.port: {"dtype": c.dtype, "format": c.format} for c in row} for row in rows]


def _convert_target(target: Target) -> JsonObject:
    return TARGET_KEYS.to_json(target, types=dict(target.types), rows=_convert_rows(target.rows))
