"""The recorded calls of Relax's ops, and the values in any recorded case."""

import json

import numpy as np
import yaml

from support import ROOT

_LINES = (ROOT / "tests/data/relax.jsonl").read_text("utf-8").splitlines()
_CASES = list(map(json.loads, _LINES))
RELAX_CASES = [case for case in _CASES if "world" not in case]
CCL_CASES = [case for case in _CASES if "world" in case]


def make_recorded_array(data):
    return np.array(data["data"], data["dtype"]).reshape(data["shape"])


def load_builtin_definitions(dialect):
    """Merge the YAML files of a built-in dialect into one document."""
    merged = {"sets": {}, "ops": {}}
    for path in sorted((ROOT / "op_defs/opreg_ops" / dialect).glob("*.yaml")):
        document = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        merged |= document | {key: merged[key] | document.get(key, {}) for key in ("sets", "ops")}
    return {key: value for key, value in merged.items() if value}
