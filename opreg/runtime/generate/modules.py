"""Emits the Python source of typed op functions and op classes from OpSpecs."""

import math
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from opreg.graph.nodes import Node, get_member_names
from opreg.model.attrs import KINDS, Attr, AttrType, NamedAttrs, parse_attr_type
from opreg.model.formatting import (
    describe_attr,
    describe_port,
    format_type_variable,
    port_type_text,
)
from opreg.model.index_map import IndexMap
from opreg.model.names import (
    RESERVED_NAMES,
    get_declaration_class_name,
    make_unique_name,
    make_unique_names,
    to_class_name,
    to_field_name,
    to_function_name,
)
from opreg.model.signature import Signature, build_signature
from opreg.model.spec import OpSpec, Port, TensorValue
from opreg.support.compiling import compile_source

if TYPE_CHECKING:
    from opreg.model.declared import EnumSpec, ParametricSpec
    from opreg.model.dialect import InterfaceSpec

type Declaration = EnumSpec | ParametricSpec | InterfaceSpec

_BUILTINS = frozenset(["bool", "bytes", "float", "int", "str", "tuple"])
_UNPRINTABLE = r"[\x00-\x09\x0b-\x1f\x7f-\xa0\u2028\u2029\ud800-\udfff]"  # Slow to compile.
_LINE_WIDTH = 100


class OpNames(typing.NamedTuple):
    """The module-level names of one op."""

    function: str
    node: str
    outputs: str
    operator: str


def assign_module_names(specs: Sequence[OpSpec], declared: Iterable[str] = ()) -> list[OpNames]:
    """Assign each op module-level names that collide with no other op's, nor with `declared`."""
    used_names = {*RESERVED_NAMES, *_BUILTINS, *declared, "math", "DIALECT"}
    preferred_names = [(to_function_name(spec.name), to_class_name(spec.name)) for spec in specs]
    # A name goes first to the op that is spelled exactly so, then in alphabetical order.
    requests = sorted(
        (preferred != spec.name, spec.name, role, index)
        for index, spec in enumerate(specs)
        for role, preferred in enumerate(preferred_names[index])
    )
    assigned = {}
    for _, _, role, index in requests:
        assigned[index, role] = name = make_unique_name(preferred_names[index][role], used_names)
        used_names.add(name)
    # A parameter must not shadow its op's operator from the function's body.
    used_names.update(part[0] for spec in specs for part in spec.inputs + spec.attrs + spec.regions)
    names = []
    for index in range(len(specs)):
        function, node = assigned[index, 0], assigned[index, 1]
        outputs = make_unique_name(f"{node}Outputs", used_names)
        operator = make_unique_name(f"_{function.upper().lstrip('_')}_OP", used_names)
        used_names.update((outputs, operator))
        names.append(OpNames(function, node, outputs, operator))
    return names


def emit_op(spec: OpSpec, names: OpNames, defining_file: str) -> str:
    """Emit the operator, function and classes of one op. `defining_file` is module-relative."""
    signature = build_signature(spec)
    parts = [_emit_outputs_class(spec, names.outputs)] if len(spec.outputs) > 1 else []
    result = _emit_result_annotation(spec, names.outputs)
    outputs = f", {names.outputs}" if parts else ""
    parameters = _emit_parameters(spec, signature)
    forwarded = [*signature.inputs, *(f"{name}={name}" for name in signature.keywords)]
    fields = "".join([f"    {field},\n" for field in _emit_spec_fields(spec, defining_file)])
    parts += [
        f"{names.operator}: opreg.Operator[{result}] = opreg.Operator(opreg.OpSpec(\n"
        f"{fields}){outputs})",
        f"@{names.operator}.typed\n"
        f"{emit_call(f'def {names.function}', parameters, f' -> {result}:', '')}\n"
        f"{emit_docstring(_format_function_doc(spec, signature), '    ')}\n"
        f"{emit_call(f'return {names.operator}.call', forwarded, '', '    ')}",
        _emit_node_class(spec, signature, names, parameters),
    ]
    return "\n\n\n".join(parts)


def compile_outputs_class(spec: OpSpec) -> Any:
    """Create the named tuple of an op's outputs, for an op without a generated module."""
    name = f"{to_class_name(spec.name)}Outputs"
    return _compile_class(_emit_outputs_class(spec, name), name, spec, {})


def compile_node_class(spec: OpSpec, signature: Signature, operator: object) -> type[Node]:
    """Create the op class, for an op without a generated module."""
    (names,) = assign_module_names([spec])
    text = _emit_node_class(spec, signature, names, _emit_parameters(spec, signature))
    node_class: type[Node] = _compile_class(text, names.node, spec, {names.operator: operator})
    return node_class


def _compile_class(text: str, name: str, spec: OpSpec, namespace: dict[str, object]) -> Any:
    opreg = SimpleNamespace(
        Node=Node, IndexMap=IndexMap, NamedAttrs=NamedAttrs, TensorValue=TensorValue
    )
    namespace.update(opreg=opreg, typing=typing, math=math, __name__=__name__)
    source = f"from __future__ import annotations\n{text}"
    return compile_source(source, f"class {spec.dialect}.{name}", namespace)[name]


def emit_docstring(text: str, indent: str) -> str:
    """Emit a docstring whose value is `text`, escaping what needs it."""
    text = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    text = re.sub(_UNPRINTABLE, lambda match: ascii(match[0])[1:-1], text)
    if "\n" not in text and not text.endswith('"'):
        return f'{indent}"""{text}"""'
    body = "\n".join([line and indent + line for line in text.split("\n")])
    return f'{indent}"""{body[len(indent) :]}\n{indent}"""'


def emit_call(head: str, items: Sequence[str], tail: str, indent: str) -> str:
    """Emit a call or a def header: on one line if it fits, otherwise one item per line."""
    line = f"{indent}{head}({', '.join(items)}){tail}"
    if len(line) <= _LINE_WIDTH:
        return line
    body = "".join([f"{indent}    {item},\n" for item in items])
    return f"{indent}{head}(\n{body}{indent}){tail}"


def _format_function_doc(spec: OpSpec, signature: Signature) -> str:
    def format_entry(name: str, notes: Iterable[str], doc: str) -> str:
        text = f"    {name} ({', '.join(notes)})"
        return f"{text}: {doc}".replace("\n", "\n        ") if doc else text

    refs = {spec.outputs[index].name for index in spec.refs}

    def format_port(name: str, port: Port) -> str:
        return format_entry(
            name, [port_type_text(port), *describe_port(port, port.name in refs)], port.doc
        )

    keywords = signature.keywords.items()
    sections = {
        "Args": [
            *map(format_port, signature.inputs, spec.inputs),
            *[format_entry(name, [a.type, *describe_attr(a)], a.doc) for name, a in keywords],
        ],
        "Returns": [format_port(port.name, port) for port in spec.outputs],
        "Where": [
            *[
                f"    {variable.name} is {format_type_variable(variable)}"
                for variable in spec.types
            ],
            *[f"    {name} = {rule}" for name, rule in spec.let],
            *[f"    {requirement.rule}" for requirement in spec.require],
        ],
    }
    blocks = ["\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([spec.doc or f"The op {spec.qualified_name}.", *blocks])


def _emit_port_annotation(port: Port, tensor: str, sequence: str = "tuple[{}, ...]") -> str:
    if port.kind == "dynamic":
        return sequence.format(tensor)
    return f"{tensor} | None" if port.kind == "optional" else tensor


def _emit_result_annotation(spec: OpSpec, outputs_class: str) -> str:
    if "symbol" in spec.traits:
        return "opreg.Symbol"
    if len(spec.outputs) == 1:
        return _emit_port_annotation(spec.outputs[0], "opreg.Tensor")
    return outputs_class if spec.outputs else "None"


@lru_cache(maxsize=1024)
def _emit_type_annotation(attr_type: AttrType, is_parameter: bool, choices: str) -> str:
    if attr_type.name == "union":
        return " | ".join(
            _emit_type_annotation(part, is_parameter, choices) for part in attr_type.parts
        )
    if attr_type.name == "list":
        element = _emit_type_annotation(attr_type.parts[0], is_parameter, choices)
        return f"abc.Sequence[{element}]" if is_parameter else f"tuple[{element}, ...]"
    if choices and attr_type.name == "str":
        return f"typing.Literal[{choices}]"
    if attr_type.name not in KINDS:
        return f"<{attr_type.name}>"
    return (
        KINDS[attr_type.name].argument_annotation
        if is_parameter
        else KINDS[attr_type.name].value_annotation
    )


def _emit_declared_annotation(declaration: Any, is_parameter: bool, dialect: str) -> str:
    is_enum = hasattr(declaration, "cases")
    annotation = (
        get_declaration_class_name(declaration) if declaration.dialect == dialect else "typing.Any"
    )
    if not is_parameter or annotation == "typing.Any":
        return annotation
    if is_enum and not declaration.flags:
        spellings = ", ".join(repr(case.spelling) for case in declaration.cases)
        return f"{annotation} | typing.Literal[{spellings}]"
    if is_enum:
        return f"{annotation} | str | abc.Sequence[str]"
    parameter_annotations = [
        emit_attr_annotation(parameter, True, dialect) for parameter in declaration.parameters
    ]
    return " | ".join(
        [
            annotation,
            *parameter_annotations * (len(parameter_annotations) == 1),
            "abc.Mapping[str, typing.Any]",
        ]
    )


def emit_attr_annotation(attr: Attr, is_parameter: bool, dialect: str) -> str:
    """Emit the type of an attr: as accepted if `is_parameter`, otherwise as a node stores it."""
    choices = ", ".join([repr(choice) for choice in attr.choices if isinstance(choice, str)])
    annotation = _emit_type_annotation(parse_attr_type(attr.type), is_parameter, choices)
    for declaration in attr.uses:
        declared = _emit_declared_annotation(declaration, is_parameter, dialect)
        annotation = annotation.replace(f"<{declaration.qualified_name}>", declared)
    if attr.default is None and not attr.required and not annotation.endswith("None"):
        return f"{annotation} | None"
    return annotation


def _emit_parameters(spec: OpSpec, signature: Signature) -> list[str]:
    parameters = [
        f"{name}: {_emit_port_annotation(port, 'opreg.Tensor', 'abc.Sequence[{}]')}"
        + (" = ()" if port.kind == "dynamic" else " = None")
        * (position >= signature.first_omittable_index)
        for position, (name, port) in enumerate(zip(signature.inputs, spec.inputs, strict=True))
    ]
    parameters += ["*"] * bool(signature.keywords)
    for name, attr in signature.keywords.items():
        default = "" if attr.required else f" = {emit_literal(attr.default)}"
        parameters.append(f"{name}: {emit_attr_annotation(attr, True, spec.dialect)}{default}")
    return parameters


def qualify_shadowed_builtins(lines: list[str], members: Iterable[str]) -> list[str]:
    """Rewrite `bytes` to `builtins.bytes`, and so on, if a class member shadows the name."""
    shadowed = "|".join(_BUILTINS.intersection(members))
    if not shadowed:
        return lines
    bare = re.compile(
        rf"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=[ \[])({shadowed})\b(?![:=])"""
    )
    return [bare.sub(lambda match: match[1] or f"builtins.{match[2]}", line) for line in lines]


def _emit_outputs_class(spec: OpSpec, name: str) -> str:
    fields = make_unique_names([to_field_name(port.name) for port in spec.outputs])
    lines = [
        f"    {field}: {_emit_port_annotation(port, 'opreg.Tensor')}"
        + "  # type: ignore[assignment, unused-ignore]" * (field in ("count", "index"))
        for field, port in zip(fields, spec.outputs, strict=True)
    ]
    return "\n".join(
        [f"class {name}(typing.NamedTuple):", *qualify_shadowed_builtins(lines, fields)]
    )


def _emit_node_class(
    spec: OpSpec, signature: Signature, names: OpNames, parameters: list[str]
) -> str:
    inputs, keywords, outputs = get_member_names(spec, signature)
    annotations = [
        *[_emit_port_annotation(port, "opreg.Value") for port in spec.inputs],
        *[emit_attr_annotation(attr, False, spec.dialect) for attr in signature.keywords.values()],
        *[_emit_port_annotation(port, "opreg.Value") for port in spec.outputs],
    ]
    members = [*inputs, *keywords, *outputs]
    arguments = [*signature.inputs, *signature.keywords]
    receiver = make_unique_name("cls", arguments)
    declared = [f"    {name}: {text}" for name, text in zip(members, annotations, strict=True)]
    head = [receiver, *qualify_shadowed_builtins(parameters, members)]
    return "\n".join(
        [
            f"class {names.node}(opreg.Node, operator={names.operator}):",
            f'    """A node that calls `{names.function}`, with its ports and attrs by name."""\n',
            "    __slots__ = ()",
            *qualify_shadowed_builtins(declared, members),
            "",
            emit_call("def __new__", head, " -> typing.Self:", "    "),
            emit_call(f"return {receiver}._build", arguments, "", "        "),
        ]
    )


def _emit_spec_fields(spec: OpSpec, defining_file: str) -> Iterator[str]:
    for name in spec.__dataclass_fields__:
        value = getattr(spec, name)
        if name == "location":
            yield f"location=opreg.Location.beside(__file__, {defining_file!r}, {value.line})"
        elif name == "declarations":
            yield "declarations=DIALECT"
        elif isinstance(value, dict) and len(value) > 1:
            items = "".join([f"        {key!r}: {item!r},\n" for key, item in value.items()])
            yield f"{name}={{\n{items}    }}"
        elif isinstance(value, tuple) and value:
            items = "".join([f"        {emit_literal(item)},\n" for item in value])
            yield f"{name}=(\n{items}    )"
        elif isinstance(value, str) and "\n" in value:
            lines = "".join([f"        {line!r}\n" for line in value.splitlines(keepends=True)])
            yield f"{name}=(\n{lines}    )"
        elif value:
            yield f"{name}={value!r}"


def _emit_declaration_lookup(declaration: Declaration) -> str:
    return f"DIALECT.find({declaration.qualified_name!r})"


def emit_literal(
    value: object, emit_reference: Callable[[Declaration], str] = _emit_declaration_lookup
) -> str:
    """Emit an expression for a part of a spec, omitting fields that have their defaults.

    `emit_reference` emits the expression for a declaration that an attr uses.
    """
    if type(value) is str:
        return repr(value)
    if type(value) is tuple:
        items = ", ".join([emit_literal(item, emit_reference) for item in value])
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, tuple):
        defaults = getattr(value, "_field_defaults")  # noqa: B009
        fields = [
            f"uses=({''.join(f'{emit_reference(declaration)},' for declaration in item)})"
            if name == "uses"
            else f"{name}=" * (name in defaults) + emit_literal(item, emit_reference)
            for name, item in zip(getattr(value, "_fields"), value, strict=True)  # noqa: B009
            if name not in defaults or item != defaults[name]
        ]
        return f"opreg.{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (value < 0)}math.{abs(value)}"
    if isinstance(value, IndexMap):
        return f"opreg.{value!r}"
    if isinstance(value, NamedAttrs):
        items = ", ".join(f"{key!r}: {emit_literal(item)}" for key, item in value.items())
        return f"opreg.NamedAttrs({{{items}}})"
    return repr(value)
