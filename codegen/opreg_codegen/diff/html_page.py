"""One HTML page of a tree's coverage and findings."""

from collections.abc import Sequence
from typing import NamedTuple

from opreg.define.output import MARK
from opreg_codegen.diff.baseline import Finding
from opreg_codegen.ge.op_directory.completion import complete_op
from opreg_codegen.ge.op_directory.coverage import Coverage, measure_coverage
from opreg_codegen.ge.op_directory.merging import OpParts


class _OpRow(NamedTuple):
    name: str
    directory: str
    coverage: Coverage
    warnings: list[str]


def render_page(title: str, directories: Sequence[OpParts], findings: Sequence[Finding]) -> str:
    """Return a page that needs no other file."""
    import jinja2  # Slow to import, and few runs need it.

    rows = []
    for parts in directories:
        op = complete_op(parts)
        warnings = list(map(str, op.warnings))
        rows.append(_OpRow(op.spec.name, parts.directory, measure_coverage(op), warnings))
    findings_by_op: dict[str, list[str]] = {}
    for finding in findings:
        findings_by_op.setdefault(finding.op or "Unread files", []).append(str(finding))
    loader = jinja2.PackageLoader("opreg_codegen.diff", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        mark=MARK,
        title=title,
        rows=sorted(rows),
        findings=dict(sorted(findings_by_op.items())),
        finding_count=len(findings),
    )
