"""The sections of a dialect's index page for its enums, attributes, types and interfaces."""

from collections.abc import Iterator

from opreg.model.declared import EnumSpec, ParametricSpec
from opreg.model.dialect import DialectSpec, InterfaceSpec, Method
from opreg_codegen.docs.attr_table import Links, format_attr_table
from opreg_codegen.docs.markdown import (
    format_cell,
    format_code,
    format_inline,
    format_paragraphs,
    format_section,
    format_table,
)


def format_declaration_sections(dialect: DialectSpec, links: Links) -> list[str]:
    """Format one section for each kind of declaration. A section without any is ""."""
    groups: dict[str, list[tuple[EnumSpec | ParametricSpec | InterfaceSpec, Iterator[str]]]] = {
        "Enums": [(spec, _format_enum(spec)) for spec in dialect.enums],
        "Attributes": [(spec, _format_parametric(spec, links)) for spec in dialect.attributes],
        "Types": [(spec, _format_parametric(spec, links)) for spec in dialect.types],
        "Interfaces": [(spec, _format_interface(spec)) for spec in dialect.interfaces],
    }
    return [
        format_section(
            title,
            *(
                format_section(
                    format_inline(declaration.name),
                    format_paragraphs(declaration.doc),
                    *parts,
                    level=3,
                )
                for declaration, parts in group
            ),
        )
        for title, group in groups.items()
    ]


def _format_enum(enum: EnumSpec) -> Iterator[str]:
    if enum.flags:
        yield "A value may have several of these."
    rows = [
        [format_code(case.spelling), str(case.value), format_cell(case.doc)] for case in enum.cases
    ]
    yield format_table(["Case", "Value", "Description"], rows)


def _format_parametric(declared: ParametricSpec, links: Links) -> Iterator[str]:
    sigil = "!" if declared.role == "type" else "#"
    yield f"In IR text it is {format_code(f'{sigil}{declared.dialect}.{declared.mnemonic}')}."
    yield format_attr_table(declared.parameters, links)


def _format_interface(interface: InterfaceSpec) -> Iterator[str]:
    def format_row(method: Method) -> list[str]:
        arguments = ", ".join(f"{name}: {kind}" for name, kind in method.arguments)
        signature = format_code(f"{method.name}({arguments}) -> {method.returns}")
        return [signature, "has a default" if method.default else "", format_cell(method.doc)]

    yield (
        format_table(["Method", "Notes", "Description"], map(format_row, interface.methods))
        or "It has no methods."
    )
