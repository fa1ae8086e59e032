"""The records of `llvm-tblgen --dump-json`, with references between them resolved on access."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from opreg.support.errors import Location
from opreg_codegen.mlir.cpp import unescape_line_splices
from opreg_codegen.mlir.keys import KEYS_FIELD, parse_keys
from opreg_codegen.mlir.tblgen import STDIN

# The prefixes of the placeholder docs that MLIR's enum classes generate.
_PLACEHOLDER_PREFIXES = ("Enum cases:\n", "allowed ")


def _dedent_text(block: str) -> str:
    return textwrap.dedent("\n".join(line.rstrip() for line in block.split("\n")))


class Record:
    """One TableGen `def`."""

    def __init__(self, dump: RecordDump, fields: dict[str, Any]) -> None:
        self._dump, self._fields = dump, fields
        self.name: str = fields["!name"]
        self.classes: list[str] = fields["!superclasses"]
        self.is_anonymous = bool(fields["!anonymous"])
        # For a record from a multiclass, the last location is its `defm`.
        file, _, line = (fields.get("!locs") or [":0"])[-1].rpartition(":")
        self.file, self.line = file, int(line)

    def __getitem__(self, field: str) -> Any:
        """Return a field, or None if it is unset. A dag is a list of (value, name) pairs."""
        return self._dump.resolve_value(self._fields.get(field))

    def is_a(self, *classes: str) -> bool:
        """Return whether the record derives from any of `classes`."""
        return any(name in self.classes for name in classes)

    def get_text(self, field: str) -> str:
        """Return a field as stripped text, which is empty if the field is unset or zero."""
        return str(self[field] or "").strip()

    @property
    def doc(self) -> str:
        parts = [re.sub(r"\r\n?", "\n", self[field] or "") for field in ("summary", "description")]
        if self.is_a("EnumInfo", "EnumAttr"):
            parts = [part for part in parts if not part.startswith(_PLACEHOLDER_PREFIXES)]
        dedented = (_dedent_text(part) if part[:1].isspace() else part for part in parts)
        return unescape_line_splices("\n\n".join(filter(None, map(str.strip, dedented))))

    @property
    def opreg_keys(self) -> dict[str, Any]:
        return parse_keys(self[KEYS_FIELD]) if self[KEYS_FIELD] else {}

    @property
    def is_generated(self) -> bool:
        """Whether opreg's ODS writer produced the record."""
        return self[KEYS_FIELD] is not None

    @property
    def location(self) -> Location:
        return self._dump.get_location(self)

    @property
    def is_in_main_file(self) -> bool:
        return bool(self.file == self._dump.main_file)


class RecordDump:
    """All records of one JSON dump, by name."""

    def __init__(self, document: Any, path: str, included: Sequence[str] | None) -> None:
        """`included` is None if the user supplied the JSON, without its source files."""
        self._document, self._path = document, path
        self._records: dict[str, Record] = {}
        self._paths = {
            os.path.basename(included_path): included_path for included_path in included or ()
        }
        self._file_order = {name: index for index, name in enumerate(self._paths)}
        self.main_file = self._guess_main_file() if included is None else STDIN

    def __getitem__(self, name: str) -> Record:
        if name not in self._records:
            self._records[name] = Record(self, self._document[name])
        return self._records[name]

    def resolve_value(self, value: Any) -> Any:
        """Replace each reference in the JSON `value` with its `Record`, recursively."""
        if isinstance(value, list):
            return [self.resolve_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value["kind"] == "dag":
            return [(self.resolve_value(item), name) for item, name in value["args"]]
        return self[value["def"]] if value["kind"] == "def" else None

    def get_records(self, class_name: str) -> list[Record]:
        """Return the records of a class, in source order."""
        records = map(self.__getitem__, self._document["!instanceof"].get(class_name, ()))
        last = len(self._file_order)
        return sorted(records, key=lambda r: (self._file_order.get(r.file, last), r.file, r.line))

    def get_location(self, record: Record) -> Location:
        if record.file == STDIN and self._path.lower().endswith(".td"):
            return Location(self._path, record.line)
        path = self._paths.get(record.file)
        return Location(path, record.line) if path else Location(self._path)

    def _guess_main_file(self) -> str:
        """Return the file named like the JSON, or else that of the last anonymous record."""
        records = [self[name] for name in self._document if not name.startswith("!")]
        same_name = os.path.splitext(os.path.basename(self._path))[0].removesuffix(".td") + ".td"
        if any(record.file == same_name for record in records):
            return same_name
        anonymous = [record for record in records if record.is_anonymous]
        return max(anonymous, key=lambda r: (len(r.name), r.name)).file if anonymous else ""
