"""The NumPy dtype that holds each of opreg's dtypes."""

from functools import cache
from typing import Any

import numpy as np

from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.support.errors import CallError

type NDArray = np.ndarray[Any, np.dtype[Any]]

# No library has these. A one-field record survives slicing and .npy files, and rejects arithmetic.
_RECORD_FIELD_DTYPES = {
    "hifloat8": "u1",
    "float4_e1m2": "u1",
    "qint8": "i1",
    "qint16": "i2",
    "qint32": "i4",
    "quint8": "u1",
    "quint16": "u2",
}


def numpy_dtype(dtype: object) -> np.dtype:
    """Return the NumPy dtype that stores elements of `dtype`.

    Args:
        dtype: A dtype name, or a NumPy, ml_dtypes or torch dtype.

    Returns:
        A native dtype, an ml_dtypes dtype or a record with one field.

    Raises:
        CallError: `dtype` is unknown, or opaque and so without values.
    """
    try:
        return _make_numpy_dtype(get_dtype_name(dtype))
    except ValueError as error:
        raise CallError(str(error)) from None


@cache
def _make_numpy_dtype(name: str) -> np.dtype:
    if DTYPES[name].kind == "opaque":
        raise ValueError(f"dtype {name} can be declared, but no array can hold it")
    if name == "string":
        return np.dtypes.StringDType()
    if name in _RECORD_FIELD_DTYPES:
        return np.dtype([(name, _RECORD_FIELD_DTYPES[name])])
    if is_native(name):
        return np.dtype(name)
    import ml_dtypes  # Takes several times as long to import as NumPy does.

    dtype: np.dtype = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_native(name: str) -> bool:
    """Return True if NumPy itself has the dtype `name`."""
    return name in vars(np)


def get_compute_dtype(name: str) -> str:
    """Return the dtype in which references compute: float32 or wider, or a whole-byte integer."""
    _, kind, bits, _ = DTYPES[name]
    if kind == "quantized":
        return name[1:]
    if kind == "complex" and bits == 32:
        return "complex64"
    if kind == "float" and bits and bits < 32:
        return "float32"
    return f"{kind}8" if kind in ("int", "uint") and bits and bits < 8 else name


def get_integer_range(name: str) -> tuple[int, int]:
    """Return the minimum and maximum of an integer dtype."""
    bits = DTYPES[name].bits or 0
    return (0, 2**bits - 1) if "uint" in name else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
