"""Emits a dialect's declarations, and their typed classes, for a generated module."""

import re
from collections.abc import Callable, Iterator

from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import (
    DECLARATION_SECTIONS,
    METHOD_TYPES,
    DialectSpec,
    InterfaceSpec,
    Method,
)
from opreg.model.names import get_declaration_class_name, make_unique_name, to_python_name
from opreg.runtime.generate.modules import (
    Declaration,
    emit_attr_annotation,
    emit_call,
    emit_docstring,
    emit_literal,
    qualify_shadowed_builtins,
)


def emit_declarations(dialect: DialectSpec, defining_file: str) -> str:
    """Emit the code that defines DIALECT. `defining_file` is relative to the module."""

    def emit_reference(declaration: Declaration) -> str:
        if declaration.dialect == dialect.name:
            return f"_{declaration.name}"
        dependency = next(d for d in dialect.depends if d.find(declaration.qualified_name))
        return f"_{dependency.name}.find({declaration.qualified_name!r})"

    parts = [f"_{d.name} = opreg.dialect({d.name!r}, beside=__name__)" for d in dialect.depends]
    parts = ["\n".join(parts)] if parts else []
    for item in dialect.declarations:
        parts += [
            f"{emit_reference(item)} = {_emit_declaration_spec(item, emit_reference)}",
            _emit_declaration_class(item, emit_reference(item)),
        ]
    fields = [repr(dialect.name), *[f"doc={dialect.doc!r}"] * bool(dialect.doc)]
    if dialect.depends:
        fields.append(f"depends=({''.join(f'_{d.name}, ' for d in dialect.depends).rstrip()})")
    for section in DECLARATION_SECTIONS:
        if items := getattr(dialect, section):
            fields.append(f"{section}=({' '.join(f'{emit_reference(item)},' for item in items)})")
    fields += [f"materializer={dialect.materializer!r}"] * bool(dialect.materializer)
    fields += ["properties=True"] * dialect.properties
    fields.append(f"location=opreg.Location.beside(__file__, {defining_file!r}, 1)")
    return "\n\n\n".join([*parts, f"DIALECT = opreg.DialectSpec(\n{_emit_arguments(fields)})"])


def _emit_arguments(fields: list[str]) -> str:
    return "".join(f"    {field},\n" for field in fields)


def _emit_declaration_spec(
    declaration: Declaration, emit_reference: Callable[[Declaration], str]
) -> str:
    """Emit the spec of a declaration, with one line per case, parameter or method."""
    fields = []
    for name, value in declaration._asdict().items():
        if type(value) is tuple and value:
            items = "".join(f"        {emit_literal(item, emit_reference)},\n" for item in value)
            fields.append(f"{name}=(\n{items}    )")
        elif value or name not in declaration._field_defaults:
            fields.append(f"{name}={value!r}")
    return f"opreg.{type(declaration).__name__}(\n{_emit_arguments(fields)})"


def _emit_declaration_class(declaration: Declaration, variable: str) -> str:
    name = get_declaration_class_name(declaration)
    doc = emit_docstring(declaration.doc or f"{declaration.qualified_name}.", "    ")
    if isinstance(declaration, InterfaceSpec):
        lines = [f"class {name}(opreg.Interface, spec={variable}):", doc]
        return "\n".join([*lines, *(line for m in declaration.methods for line in _emit_method(m))])
    if isinstance(declaration, EnumSpec):
        base, body = "Flags" if declaration.flags else "Enum", list(_emit_enum_cases(declaration))
    else:
        base, body = declaration.role.capitalize(), list(_emit_parameters(declaration))
    return "\n".join([f"@{variable}.bind", f"class {name}(opreg.{base}):", doc, *body])


def _emit_enum_cases(enum: EnumSpec) -> Iterator[str]:
    yield ""
    for case in enum.cases:
        yield f"    {case.name} = {case.value}"
        if case.doc:
            yield emit_docstring(case.doc, "    ")


def _emit_parameters(declaration: ParametricSpec) -> Iterator[str]:
    by_name = {to_python_name(item.name): item for item in declaration.parameters}
    if not by_name:
        return
    dialect, receiver = declaration.dialect, make_unique_name("self", by_name)
    members = [f"    {n}: {emit_attr_annotation(p, False, dialect)}" for n, p in by_name.items()]
    head, has_defaults = [receiver], False
    for name, parameter in by_name.items():
        if parameter.required and has_defaults and "*" not in head:
            head.append("*")
        has_defaults |= not parameter.required
        default = "" if parameter.required else f" = {emit_literal(parameter.default)}"
        head.append(f"{name}: {emit_attr_annotation(parameter, True, dialect)}{default}")
    yield from ("", *qualify_shadowed_builtins(members, by_name), "")
    yield emit_call("def __init__", qualify_shadowed_builtins(head, by_name), " -> None:", "    ")
    base = f"opreg.{declaration.role.capitalize()}.__init__"
    yield emit_call(base, [receiver, *(f"{name}={name}" for name in by_name)], "", "        ")


def _emit_method(method: Method) -> Iterator[str]:
    def emit_annotation(text: str) -> str:
        return re.sub(r"\w+", lambda word: METHOD_TYPES.get(word[0], "builtins.list"), text)

    names = [to_python_name(name) for name, _ in method.arguments]
    head = [
        f"{n}: {emit_annotation(text)}"
        for n, (_, text) in zip(names, method.arguments, strict=True)
    ]
    returns = emit_annotation(method.returns)
    yield ""
    yield emit_call(
        f"def {to_python_name(method.name)}", ["self", *head], f" -> {returns}:", "    "
    )
    if method.doc:
        yield emit_docstring(method.doc, "        ")
    call = f"self._call({', '.join([repr(method.name), *names])})"
    if returns == "None":
        yield f"        {call}"
    else:
        yield f"        return {call}" + "  # type: ignore[no-any-return, unused-ignore]"
