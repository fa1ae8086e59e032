"""Writes conformance reports for the CLI and the pytest plug-in."""

import re

from opreg.support.errors import OpregError
from opreg_codegen.saving import read_header, save_atomically

_REPORT_HEADER = re.compile(
    rb'<testsuites name="opreg conform"|<!doctype html>.*<title>opreg conformance</title>',
    re.DOTALL,
)


def check_report_path(path: str) -> None:
    """Raise OpregError if `path` is an existing file other than a conformance report."""
    if not path:
        raise OpregError("the path of a report must not be empty")
    if (header := read_header(path)) is not None and not _REPORT_HEADER.match(header):
        raise OpregError(f"{path}: this file is not an opreg report, and will not be replaced")


def save_report(path: str, text: str) -> None:
    """Write a report atomically. Raise OpregError if that would replace another kind of file."""
    check_report_path(path)
    save_atomically({path: text.encode()})
