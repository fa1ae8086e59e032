"""Runs a NumPy reference as a torch kernel. A CPU tensor is not copied."""

from collections.abc import Callable
from functools import wraps

import numpy as np
from torch import Tensor

import opreg
from opreg.backends.torch import TorchArrays

_ARRAYS = TorchArrays()


def run_on_host(reference: Callable[..., object]) -> Callable[..., object]:
    """Make a torch kernel that copies its first input to the host and runs `reference`."""

    @wraps(reference)
    def run_kernel(x: Tensor | opreg.Undefined, *indices: object, **attrs: object) -> object:
        tensor = None if isinstance(x, opreg.Undefined) else x
        result = reference(x if tensor is None else _ARRAYS.to_host(tensor), *indices, **attrs)
        if isinstance(result, opreg.Undefined):
            return result
        return _ARRAYS.from_host(np.asarray(result), tensor)

    return run_kernel
