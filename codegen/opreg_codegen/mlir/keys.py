"""The field `opregKeys`, in which generated ODS stores as YAML what ODS cannot express."""

from collections.abc import Mapping
from typing import Any

import yaml

from opreg.define.yaml_parser import parse_yaml
from opreg.support.errors import Problem
from opreg_codegen.yaml import Dumper

KEYS_FIELD = "opregKeys"
_CODE_KEYS = ("backward", "extends", "infer", "kernels", "reference", "verify")
"""The keys that are dropped, because a TableGen file must not name Python code or other files."""


def format_keys(keys: Mapping[str, object]) -> str:
    """Return `keys` as the YAML text of the field."""
    text: str = yaml.dump(
        dict(keys), Dumper=Dumper, default_flow_style=None, sort_keys=False, width=2**30
    )
    return text.rstrip("\n")


def parse_keys(text: str) -> dict[str, Any]:
    """Parse the YAML text of the field, without `_CODE_KEYS`. Raise ValueError if it is invalid."""
    diagnostics: list[Problem] = []
    documents = parse_yaml(text.encode(), KEYS_FIELD, diagnostics)
    if diagnostics or len(documents) != 1 or not isinstance(documents[0], dict):
        raise ValueError(
            f"{KEYS_FIELD} is {diagnostics[0].message if diagnostics else 'not a YAML mapping'}"
        )
    return {key: value for key, value in documents[0].items() if key not in _CODE_KEYS}


def apply_overrides(items: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `items` with `overrides` applied to each.

    The key "name" renames an item, and the key "type" replaces all of it but its doc.
    """
    result = {}
    for name, item in items.items():
        override = dict(overrides.get(name, {}))
        kept = {key: value for key, value in item.items() if "type" not in override or key == "doc"}
        new_name = override.pop("name", name)
        result[new_name] = kept | override
    return result
