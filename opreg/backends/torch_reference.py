"""Adapts a reference that is written in torch to the NumPy backend."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, wraps

import torch
from torch.overrides import TorchFunctionMode

from opreg.backends.torch import TorchArrays
from opreg.device.backend import Kernel
from opreg.model.spec import OpSpec
from opreg.support.arguments import flatten_arguments, map_argument, pack_results

_ARRAYS = TorchArrays()
_convert_tensor: Callable[..., object] = torch.Tensor.to
_WIDE_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class _Float64Mode(TorchFunctionMode):
    """Replaces float32 with float64, so that `x.float()` does not round a golden."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "view":  # With a dtype, it reinterprets bits.
            return func(*args, **kwargs or {})
        if name == "float":
            func, args = _convert_tensor, (args[0], torch.float64)
        keywords = {key: _widen_dtype(value) for key, value in (kwargs or {}).items()}
        result = func(*map(_widen_dtype, args), **keywords)
        if isinstance(result, torch.Tensor) and result.dtype in _WIDE_DTYPES:
            return result.to(_WIDE_DTYPES[result.dtype])
        return result


def _widen_dtype(value: object) -> object:
    return _WIDE_DTYPES.get(value, value) if isinstance(value, torch.dtype) else value


def _convert_results(results: object) -> object:
    if isinstance(results, tuple | list):
        return tuple(map(_convert_results, results))
    return _ARRAYS.to_host(results) if isinstance(results, torch.Tensor) else results


def adapt_reference(spec: OpSpec, reference: Kernel) -> Kernel:
    """Return a function of NumPy arrays that calls `reference` on CPU tensors."""
    to_tensor = partial(_ARRAYS.from_host, like=torch.empty(0, device="cpu"))
    ref_indices = list(spec.refs.values()) if len(spec.refs) == len(spec.outputs) else []

    @wraps(reference)
    def call_reference(*inputs: object, **attrs: object) -> object:
        tensors = [map_argument(to_tensor, argument) for argument in inputs]
        dtypes = {
            t.dtype for t in flatten_arguments(tensors) if t.is_floating_point() or t.is_complex()
        }
        is_wide = bool(dtypes) and dtypes <= set(_WIDE_DTYPES.values())
        with (
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            _Float64Mode() if is_wide else nullcontext(),
        ):
            results = reference(*tensors, **attrs)
        if results is None and ref_indices:  # A tensor may be a copy of its array.
            results = pack_results([tensors[index] for index in ref_indices])
        return _convert_results(results)

    return call_reference
