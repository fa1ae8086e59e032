"""The baseline file of accepted findings, with which only new findings fail CI."""

import json
import os
from collections.abc import Iterable

from opreg.define.json_values import to_json_value
from opreg.define.output import MARK, Output
from opreg.model.spec import Valid
from opreg.support.errors import Location, OpregError, Problem
from opreg_codegen.diff.difference import Difference
from opreg_codegen.saving import save_generated_files

Finding = Difference | Problem

_DIFFERENCE_FIELDS = ("op", "kind", "section", "item", "left", "right")
_VERSION = 2
_VERSION_2_KINDS = frozenset(
    {"table_row", "table_shape", "table_attr", "binary_config", "infer_shape", "golden_name"}
)
_STORED_VALID_KEYS = ("min", "max", "last", "sorted", "unique")


class Baseline:
    """A baseline file. Entries have no line numbers and relative paths, so they survive edits."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._output = Output(os.path.dirname(path) or ".")
        self._version: object = _VERSION

    def predates(self, finding: Finding) -> bool:
        """Return whether the file that was read is older than the kind of `finding`."""
        is_new_kind = isinstance(finding, Difference) and finding.kind in _VERSION_2_KINDS
        return is_new_kind and self._version == 1

    def format_entry(self, finding: Finding) -> str:
        """Return the line of JSON that identifies `finding`."""
        if isinstance(finding, Problem):
            fields: dict[str, object] = {"op": finding.op, "kind": "unread"}
            locations: list[Location | None] = [finding.location]
        else:
            fields = {key: _serialize_value(getattr(finding, key)) for key in _DIFFERENCE_FIELDS}
            locations = [finding.left_at, finding.right_at]
        files = [self._format_path(location.file) for location in locations if location]
        return _serialize_entry(fields | {"files": files})

    def _format_path(self, file: str) -> str:
        """Use only the file name of an installed dialect, whose directory varies by machine."""
        is_installed = "site-packages" in file or f"{os.sep}opreg_ops{os.sep}" in file
        return os.path.basename(file) if is_installed else self._output.get_relative_path(file)

    def read_entries(self) -> set[str]:
        """Return the accepted entries, or raise OpregError if the file is missing or invalid."""
        try:
            with open(self._path, encoding="utf-8-sig") as file:
                document = json.load(file)
            accepted, self._version = document["accepted"], document.get("version", 1)
        except FileNotFoundError:
            raise OpregError(f"{self._path}: no such file; make it with --accept") from None
        except json.JSONDecodeError as error:
            raise OpregError(f"{self._path}:{error.lineno}: not JSON: {error.msg}") from None
        except (KeyError, RecursionError, TypeError, UnicodeError):
            accepted = None
        if not isinstance(accepted, list):
            raise OpregError(f"{self._path}: not a baseline that `opreg diff --accept` wrote")
        return set(map(_serialize_entry, accepted))

    def write_entries(self, entries: Iterable[str]) -> None:
        """Write one entry per line, so that a review shows what was accepted."""
        lines = ",".join(f"\n  {entry}" for entry in sorted(set(entries)))
        text = f'{{"comment": "{MARK}", "version": {_VERSION}, "accepted": [{lines}\n]}}\n'
        save_generated_files({self._path: text})


def _serialize_value(value: object) -> object:
    """Omit the unset keys of `valid` that stored baselines may lack, so that those still match."""
    data = to_json_value(value)
    if isinstance(value, Valid):
        return {key: item for key, item in data.items() if item or key in _STORED_VALID_KEYS}
    return data


def _serialize_entry(entry: object) -> str:
    if isinstance(entry, dict):  # A formatter may have sorted the keys.
        entry = {key: entry[key] for key in (*_DIFFERENCE_FIELDS, "files") if key in entry}
    return json.dumps(entry)
