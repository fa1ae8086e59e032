"""Writes each dialect as a directory of Markdown: an index, and a page for each op."""

import re
from collections.abc import Sequence

from opreg.define.output import MARK, Output
from opreg.model.spec import OpSpec
from opreg_codegen.docs.attr_table import INDEX_PAGE, Links
from opreg_codegen.docs.backends import describe_backends, load_installed_backends
from opreg_codegen.docs.declarations import format_declaration_sections
from opreg_codegen.docs.markdown import (
    format_code_list,
    format_inline,
    format_paragraphs,
    format_section,
    format_table,
)
from opreg_codegen.docs.op_page import format_op_sections
from opreg_codegen.python import assign_op_names


def write(specs: Sequence[OpSpec], output: Output) -> None:
    """Add `DIALECT/index.md`, and a page for each op beside it, to `output`."""
    installed = load_installed_backends()
    directories = list(output.group_by_dialect(specs, "/"))
    declared = {
        declaration.qualified_name
        for _, dialect, _ in directories
        for declaration in dialect.declarations
    }
    for directory, dialect, ops in directories:
        links, rows = Links(dialect.name, declared), []
        python_names = assign_op_names(ops)
        for spec, names, page in zip(ops, python_names, _make_page_names(ops), strict=True):
            backends = describe_backends(output.operator(spec), installed)
            sections = format_op_sections(spec, names.function, backends, links)
            output.files[directory + page] = _format_page(spec.qualified_name, sections)
            output.file_specs[directory + page] = [spec]
            link = f"[{format_inline(spec.name)}]({page})"
            rows.append(
                [
                    link,
                    format_inline(_get_first_sentence(spec.doc)),
                    format_inline(", ".join(backends)),
                ]
            )
        depends = format_code_list(dependency.name for dependency in dialect.depends)
        sections = [
            format_paragraphs(dialect.doc),
            depends and f"It depends on {depends}.",
            format_section("Ops", format_table(["Op", "Summary", "Backends"], rows)),
            *format_declaration_sections(dialect, links),
        ]
        output.files[directory + INDEX_PAGE] = _format_page(dialect.name, sections)


def _format_page(title: str, sections: Sequence[str]) -> str:
    # A site takes the title only from the very start of a page.
    return (
        "\n\n".join([f"# {format_inline(title)}", f"<!-- {MARK} -->", *filter(None, sections)])
        + "\n"
    )


def _make_page_names(ops: Sequence[OpSpec]) -> list[str]:
    """Return file names that are unique ignoring case, and are not index.md or README.md."""
    used_stems = {"index", "readme"}
    stems = {}
    for name in sorted(spec.name for spec in ops):
        stem = name
        while stem.lower() in used_stems:
            stem += "_"
        used_stems.add(stem.lower())
        stems[name] = stem
    return [f"{stems[spec.name]}.md" for spec in ops]


def _get_first_sentence(doc: str) -> str:
    return re.split(r"(?<=[a-z0-9)\]]\.)\s+(?=[A-Z])|\n\s*\n|(?<=\u3002)", doc, maxsplit=1)[0]
