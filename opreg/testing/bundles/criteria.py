"""Encodes the criteria of one output as an .npz file, and decodes those of every version."""

import io
from typing import Any

import numpy as np

from opreg.model.dtypes import DTYPES
from opreg.numerics.cast import cast
from opreg.numerics.packing import pack, unpack
from opreg.numerics.storage import NDArray
from opreg.testing.bundles.manifest import OutputEntry
from opreg.testing.error_model import Criteria, StoredErrorModel
from opreg.testing.float64_reference import get_golden_dtype
from opreg.testing.golden import ExpectedOutput

_LOG_STEPS = 16
"""An error bound is rounded up to a power of 2 ** (1 / 16), which compresses to about a byte."""


def encode_criteria(expected: ExpectedOutput, model: StoredErrorModel | None) -> bytes:
    """Encode what the file of the rounded golden does not already hold."""
    rounded = cast(expected.golden, expected.dtype)
    arrays: dict[str, Any] = {"reference_xor": pack(expected.reference) ^ pack(rounded)}
    if DTYPES[expected.dtype].kind == "float" and (DTYPES[expected.dtype].bits or 0) < 32:
        arrays["unrounded"] = cast(expected.golden, "float32")
    if expected.scores is not None:
        arrays["scores"] = expected.scores
    if model:
        exponents = np.ceil(np.log2(model.criteria.error_bound) * _LOG_STEPS)
        arrays["log_bound"] = exponents.clip(-(2**15), 2**15 - 1).astype(np.int16)
        if model.exemptions is not None:
            arrays["exemptions"] = np.asarray(model.exemptions, np.uint8)
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    return archive.getvalue()


def decode_criteria(
    version: int, entry: OutputEntry, content: bytes, rounded: NDArray
) -> ExpectedOutput:
    """Decode a criteria file. `rounded` is the content of the golden's file, in logical order.

    Raises:
        CallError, KeyError, ValueError: The file is malformed.
    """
    with np.load(io.BytesIO(content)) as archive:
        arrays = dict(archive)
    golden_dtype = get_golden_dtype(entry.dtype)
    if version == 1:
        packed_reference, error_bound = arrays["plain"], arrays.get("allowance")
        golden = unpack(arrays["golden"], golden_dtype, entry.shape)
    else:
        packed_reference = arrays["reference_xor"] ^ pack(rounded)
        golden = cast(arrays.get("unrounded", rounded), golden_dtype)
        with np.errstate(over="ignore"):
            error_bound = 2 ** (arrays["log_bound"] / _LOG_STEPS) if "log_bound" in arrays else None
    model = None
    if error_bound is not None:
        criteria = Criteria(error_bound, entry.mismatches, entry.mean_ratio)
        model = StoredErrorModel(criteria, arrays.get("exemptions"))
    reference = unpack(packed_reference, entry.dtype, entry.shape)
    return ExpectedOutput(
        entry.name,
        entry.dtype,
        entry.format,
        reference,
        golden,
        model,
        arrays.get("scores"),
        entry.unit,
    )
