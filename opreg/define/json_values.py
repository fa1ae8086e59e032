"""Conversion of attr values to JSON types."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opreg.device.tensors import get_tensor_type, read_values
from opreg.model.index_map import IndexMap
from opreg.model.spec import TensorValue


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. Bytes, infinity and NaN, which JSON lacks, become strings."""
    if isinstance(value, np.ndarray):
        value = TensorValue(str(get_tensor_type(value).dtype), value.shape, read_values(value))
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(to_json_value, value))
    if isinstance(value, IndexMap):
        return str(value)
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
