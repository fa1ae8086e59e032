"""Adds a collective op's name, dtypes and attrs to the calls that its ranks compare."""

import zlib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

import numpy as np

from opreg.device.backend import Kernel
from opreg.runtime.kernels import OUTPUT_TYPES

current_collective: ContextVar[str] = ContextVar("opreg_collective", default="")
"""The call of the collective op whose kernel is running: a communicator's default `call`."""


def wrap_collective_kernel(kernel: Kernel, op_name: str, dtypes: Iterable[str]) -> Kernel:
    """Wrap `kernel` so that it sets `current_collective` while it runs.

    The text includes the declared `dtypes`, because a reference sees only widened ones.
    """
    distinct_dtypes = list(dict.fromkeys(dtypes))

    def run_kernel(*tensors: object, **attrs: object) -> object:
        keywords = [
            f"{name}={_format_attr(value)}" for name, value in attrs.items() if name != OUTPUT_TYPES
        ]
        token = current_collective.set(f"{op_name}({', '.join(distinct_dtypes + keywords)})")
        try:
            return kernel(*tensors, **attrs)
        finally:
            current_collective.reset(token)

    return run_kernel


def _format_attr(value: object) -> str:
    """Format `value` identically in every process, and differently from other values."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_attr, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {_format_attr(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"{value.dtype}{list(value.shape)} with checksum {zlib.crc32(content):08x}"
    text = repr(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text else text
