"""Conformance testing: runs a kernel on cases generated from the op's contract."""

# A worker restarts faster without these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg.testing.bundles", "opreg.testing.report_formats"]

from opreg.testing.bundles import compare_bundle, write_bundle
from opreg.testing.comparison import Tolerance
from opreg.testing.report import Outcome, Report
from opreg.testing.report_formats import to_html, to_junit
from opreg.testing.runner import conform, conform_all

__all__ = [
    "Outcome",
    "Report",
    "Tolerance",
    "compare_bundle",
    "conform",
    "conform_all",
    "to_html",
    "to_junit",
    "write_bundle",
]
