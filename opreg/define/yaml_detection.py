"""Detection of opreg definitions among the other YAML files of a directory."""

import difflib
import re
from collections.abc import Iterable

from opreg.define.schema import DECLARATION_KEYS
from opreg.define.yaml_parser import parse_yaml
from opreg.support.errors import Problem

_SECTIONS = ("ops", *DECLARATION_KEYS)
_NESTED_KEYS = ("inputs", "outputs", "attrs", "extends", "cases", "parameters", "methods")
_MIN_SIMILARITY = 0.75


def _compile_key_pattern(keys: Iterable[str], prefix: str = r"\b") -> re.Pattern[bytes]:
    return re.compile(rf"""{prefix}({"|".join(keys)})["']?\s*:""".encode(), re.IGNORECASE)


_LINE_START = r"""(?:\A|\xef\xbb\xbf|[\r\n])["']?"""
_UNINDENTED_DIALECT = _compile_key_pattern(["dialect"], _LINE_START)
_UNINDENTED_SECTION = _compile_key_pattern(_SECTIONS, _LINE_START)
_DIALECT = _compile_key_pattern(["dialect"])
_SECTION = _compile_key_pattern(_SECTIONS)
_OPS = _compile_key_pattern(["ops"])
_NESTED_KEY = _compile_key_pattern(_NESTED_KEYS)


def is_definition_file(content: bytes) -> bool:
    """Return whether YAML `content` is meant as a definition, in any layout and even if invalid.

    Two of three indicators are required: a top-level `dialect`, a top-level section such as
    `ops`, and a nested key such as `inputs`. Top-level keys may be misspelled.
    """
    if _UNINDENTED_DIALECT.search(content) and _UNINDENTED_SECTION.search(content):
        return True
    has_dialect, has_nested_key = bool(_DIALECT.search(content)), bool(_NESTED_KEY.search(content))
    if not (has_dialect or has_nested_key or _SECTION.search(content)):
        return False
    problems: list[Problem] = []
    documents = parse_yaml(content, "", problems)
    if problems and not documents:  # There is no structure, so keys count at any depth.
        has_ops = bool(_OPS.search(content))
        return has_dialect + has_ops + has_nested_key >= 2 or bool(
            has_dialect and _SECTION.search(content)
        )
    return any(
        _is_definition(document, has_nested_key)
        for document in documents
        if isinstance(document, dict)
    )


def _is_definition(keys: Iterable[str], has_nested_key: bool) -> bool:
    top_level_keys = [key.lower() for key in keys]

    def has_similar_key(*expected_keys: str) -> bool:
        return any(
            difflib.get_close_matches(key, top_level_keys, 1, _MIN_SIMILARITY)
            for key in expected_keys
        )

    if has_similar_key("dialect"):
        return has_nested_key or has_similar_key(*_SECTIONS)
    return has_nested_key and "ops" in top_level_keys
