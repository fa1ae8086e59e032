"""Renders reports as JUnit XML, and as one self-contained HTML page."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from opreg.testing.report import EVERY_CASE, Outcome, Report

_INVALID_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_MIN_EXPONENT, _MAX_EXPONENT = -4, 2  # The range of the plot, as log10 of the error ratio.


def _sanitize_text(value: object) -> str:
    return _INVALID_IN_XML.sub("\ufffd", str(value))


def to_junit(reports: Sequence[Report]) -> str:
    """Render reports as JUnit XML.

    Args:
        reports: The reports, each of which becomes a test suite.

    Returns:
        The XML document. A suite has a failure exactly if its report is not `ok`.
    """
    root = ElementTree.Element("testsuites", name="opreg conform")
    root.extend(map(_make_test_suite, reports))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=False) + "\n"


def _make_test_suite(report: Report) -> ElementTree.Element:
    outcomes = list(report.outcomes)
    if not report.ok and not report.failures:
        reasons = dict.fromkeys(gap.message for gap in report.gaps)
        message = "\n".join([report.verdict.lower(), *reasons])
        outcomes.append(Outcome("failed", None, "", EVERY_CASE, message=message))
    outcomes += [Outcome("skipped", None, "", name, message="excluded") for name in report.excluded]
    name = _sanitize_text(f"{report.op} on {report.backend}")
    suite = ElementTree.Element(
        "testsuite",
        tests=str(len(outcomes)),
        failures=str(sum(outcome.status == "failed" for outcome in outcomes)),
        skipped=str(len(report.skips) + len(report.excluded)),
        name=name,
        time=f"{report.seconds:.3f}",
    )
    for outcome in outcomes:
        title = _sanitize_text(outcome.title)
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=title)
        if outcome.status != "passed":
            tag = "failure" if outcome.status == "failed" else "skipped"
            detail = ElementTree.SubElement(case, tag, message=_sanitize_text(outcome.message))
            detail.text = _sanitize_text(outcome)
    if coverage := report.format_coverage():
        ElementTree.SubElement(suite, "system-out").text = _sanitize_text("\n".join(coverage))
    return suite


class _Matrix(NamedTuple):
    """The valid cases of one report, by dtype row and scenario."""

    report: Report
    rows: dict[str, list[Outcome]]
    scenarios: list[str]


def _make_matrix(report: Report) -> _Matrix:
    outcomes = [outcome for outcome in report.outcomes if outcome.number is not None]
    rows: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        rows.setdefault(outcome.row, []).append(outcome)
    return _Matrix(report, rows, list(dict.fromkeys(outcome.scenario for outcome in outcomes)))


def _get_plot_position(ratio: float) -> float:
    """Return the position of an error ratio on the plot's axis, in percent."""
    exponent = min(max(math.log10(ratio) if ratio else -math.inf, _MIN_EXPONENT), _MAX_EXPONENT)
    return round(3 + 94 * (exponent - _MIN_EXPONENT) / (_MAX_EXPONENT - _MIN_EXPONENT), 1)


def to_html(reports: Sequence[Report]) -> str:
    """Render reports as one HTML page that needs no other file.

    Args:
        reports: The reports, each of which gets a dtype and format matrix and error plots.

    Returns:
        The HTML document.
    """
    import jinja2  # Slow to import, and few runs need it.

    loader = jinja2.PackageLoader("opreg.testing", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html").render(
        ops=list(map(_make_matrix, reports)),
        position=_get_plot_position,
        ticks=[10.0**exponent for exponent in range(_MIN_EXPONENT, _MAX_EXPONENT + 1, 2)],
    )
    return _sanitize_text(page)
