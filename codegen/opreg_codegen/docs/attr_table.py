"""The table of an op's attrs or of a declaration's parameters, with links to the declarations."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from opreg.model.attrs import Attr
from opreg.model.declared import to_definition_value
from opreg.model.names import to_python_name
from opreg.model.spec import TensorValue
from opreg_codegen.docs.markdown import format_cell, format_code, format_code_list, format_table

INDEX_PAGE = "index.md"


class Links(NamedTuple):
    """Formats links from the pages of `dialect` to declarations."""

    dialect: str
    targets: Container[str]
    """The qualified names of the declarations whose dialects are being written."""

    def format_link(self, name: str) -> str:
        """Format the qualified `name` as code, linked if it is among `targets`."""
        dialect, _, local_name = name.partition(".")
        if name not in self.targets:
            return format_code(name)
        directory = "" if dialect == self.dialect else f"../{to_python_name(dialect)}/"
        return f"[{format_code(name)}]({directory}{INDEX_PAGE}#{local_name.lower()})"


def format_value(value: object) -> str:
    """Format `value` as a caller would write it."""
    if isinstance(value, TensorValue):
        return f"{value.dtype}{list(value.shape)} {list(value.data)}"
    value = to_definition_value(value)
    return repr(list(value) if type(value) is tuple else value)


def format_attr_table(attrs: Sequence[Attr], links: Links) -> str:
    """Format a table with one row per attr, or return "" if there is none."""

    def format_type(attr: Attr) -> str:
        type_links = [links.format_link(declaration.qualified_name) for declaration in attr.uses]
        is_bare = [declaration.qualified_name for declaration in attr.uses] == [attr.type]
        return type_links[0] if is_bare else "<br>".join([format_code(attr.type), *type_links])

    def format_default(attr: Attr) -> str:
        notes = ["required"] if attr.required else []
        if attr.default is not None or not attr.required:
            notes.append(format_code(format_value(attr.default)))
        return ", ".join(notes)

    def format_limits(attr: Attr) -> str:
        bounds = {"at least": attr.min, "at most": attr.max}
        limits = [f"{label} {bound}" for label, bound in bounds.items() if bound is not None]
        if attr.refers:
            limits.append(f"names a {format_code(attr.refers)}")
        return ", ".join(filter(None, [*limits, format_code_list(map(format_value, attr.choices))]))

    rows = [
        [
            format_code(attr.name),
            format_type(attr),
            format_default(attr),
            format_limits(attr),
            format_cell(attr.doc),
        ]
        for attr in attrs
    ]
    return format_table(["Name", "Type", "Default", "Values", "Description"], rows)
