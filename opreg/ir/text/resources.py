"""The file metadata `{-# ... #-}`, which holds the blobs of `dense_resource` constants."""

import re
from functools import cached_property, partial

from opreg.ir.text.cursor import STRING, Cursor
from opreg.ir.text.dense import decode_hex
from opreg.support.messages import format_unknown_name

METADATA_START = "{-#"

_STRING_OR_METADATA = re.compile(rf"{STRING}|\{{-#")
_ALIGNMENT_BYTES = 4  # A blob starts with its alignment, as a little-endian uint32.


class ResourceTable:
    """The blobs of one text. They follow their uses, so they are parsed on first lookup."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def find_blob(self, name: str) -> bytes | None:
        """Return the data of the builtin dialect's resource `name`, or None."""
        return self._blobs.get(name)

    @cached_property
    def _blobs(self) -> dict[str, bytes]:
        blobs: dict[str, bytes] = {}
        for match in _STRING_OR_METADATA.finditer(self._cursor.text):
            if match[0] == METADATA_START:
                self._cursor.parse_at(match.end(), partial(parse_metadata, self._cursor, blobs))
        return blobs


def parse_metadata(cursor: Cursor, blobs: dict[str, bytes] | None) -> None:
    """Parse the metadata after its opening `{-#`, and decode its blobs into `blobs` if given."""

    def parse_blob() -> None:
        name = cursor.parse_name("a resource's name")
        cursor.parse_literal(":")
        start = cursor.skip_whitespace()
        if blobs is None:
            cursor.skip_balanced()
            return
        try:
            blob = decode_hex(cursor.parse_bytes())
            if len(blob) < _ALIGNMENT_BYTES:
                raise ValueError(f"it must start with a {_ALIGNMENT_BYTES}-byte alignment")
            if name in blobs:
                raise ValueError("it is defined twice")
        except ValueError as error:
            cursor.raise_error(f"the blob of dense_resource<{name}>: {error}", start)
        blobs[name] = blob[_ALIGNMENT_BYTES:]

    def parse_dialect_resources() -> None:
        start = cursor.skip_whitespace()
        if (dialect := cursor.parse_name("a dialect's name")) != "builtin":
            cursor.raise_error(f"resources of the dialect {dialect!r} are not supported", start)
        cursor.parse_literal(":")
        cursor.parse_literal("{")
        cursor.parse_list(parse_blob, "}")

    def parse_section() -> None:
        start, keys = cursor.skip_whitespace(), ("dialect_resources", "external_resources")
        if (key := cursor.parse_name("a metadata key")) not in keys:
            cursor.raise_error(format_unknown_name("metadata key", key, keys), start)
        cursor.parse_literal(":")
        if key == "external_resources":  # Tool settings, which no op refers to.
            cursor.skip_balanced(single_group=True)
        else:
            cursor.parse_literal("{")
            cursor.parse_list(parse_dialect_resources, "}")

    cursor.parse_list(parse_section, "#-}")
