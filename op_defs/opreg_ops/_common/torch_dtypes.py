"""Casts, and workarounds for the dtypes that torch can store but not compute with."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

import opreg
from opreg.backends.torch import get_torch_dtype
from opreg.numerics.storage import get_integer_range
from opreg.runtime.torch_state import is_capturing

_WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
# torch can store these, but lacks many kernels for them.
_STORAGE_ONLY = {
    *_WIDE_UNSIGNED,
    torch.complex32,
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_on_device(condition: Tensor, message: str) -> None:
    """Check every element without waiting for the device, as CUDA graph capture requires."""
    torch._assert_async(condition.all(), message)  # noqa: SLF001


def view_as_bits(tensor: Tensor) -> Tensor:
    """View a storage-only dtype as signed integers, which every indexing kernel supports."""
    return tensor.view(_SIGNED[tensor.itemsize]) if tensor.dtype in _STORAGE_ONLY else tensor


def view_as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Invert `view_as_bits`."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def run_on_bits(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Extend a kernel that only moves the elements of its first input to storage-only dtypes."""

    @wraps(kernel)
    def run_kernel(data: Tensor | tuple[Tensor, ...], *inputs: object, **attrs: object) -> Tensor:
        dtype = data[0].dtype if isinstance(data, tuple) else data.dtype
        if dtype not in _STORAGE_ONLY:
            return kernel(data, *inputs, **attrs)
        viewed = tuple(map(view_as_bits, data)) if isinstance(data, tuple) else view_as_bits(data)
        return kernel(viewed, *inputs, **attrs).view(dtype)

    return run_kernel


def widen_tensor(tensor: Tensor) -> Tensor:
    """Convert to a dtype that torch can compute with; floats become float32 or wider."""
    if tensor.dtype in _WIDE_UNSIGNED:
        return tensor.to(torch.int64)
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def cast_tensor(tensor: Tensor, name: str) -> Tensor:
    """Convert like `opreg.cast`: round once, and reject a float outside an integer range."""
    dtype = get_torch_dtype(name)
    if tensor.dtype == dtype:
        return tensor
    if dtype == torch.bool:
        return widen_tensor(tensor) != 0
    if dtype == torch.complex32:
        values = widen_tensor(tensor)
        parts = (
            (values.real, values.imag)
            if values.is_complex()
            else (tensor, torch.zeros_like(values))
        )
        halves = torch.stack([cast_tensor(part, "float16").flatten() for part in parts], -1)
        return halves.flatten().view(dtype).view(tensor.shape)
    if tensor.is_complex() and not dtype.is_complex:
        tensor = widen_tensor(tensor).real
    if not dtype.is_floating_point and not dtype.is_complex:
        return _cast_to_integer(widen_tensor(tensor), name)
    if dtype.itemsize < 4 and tensor.itemsize >= 4 and tensor.dtype != torch.float32:
        tensor = _round_to_odd_float32(tensor)
    values = widen_tensor(tensor) if tensor.is_floating_point() else tensor
    if dtype == torch.float8_e8m0fnu:  # torch would convert a value that overflows to NaN.
        values = values.float().clamp(max=torch.finfo(dtype).max)
    return values.to(dtype)


def _cast_to_integer(values: Tensor, name: str) -> Tensor:
    if values.is_floating_point() and values.numel():
        low, high = get_integer_range(name)
        extremes = torch.stack(values.aminmax())
        if is_capturing():
            whole = extremes.double().trunc()
            is_in_range = (whole >= float(low)) & (whole < float(high + 1))
            assert_on_device(is_in_range, f"cannot cast a value to {name}")
        for extreme in () if is_capturing() else extremes.tolist():
            if not low - 1 < extreme < high + 1:
                raise opreg.CallError(
                    f"cannot cast {extreme} to {name}, which holds {low} to {high}"
                )
    return values.to(get_torch_dtype(name))


def _round_to_odd_float32(tensor: Tensor) -> Tensor:
    """Round to odd, so that torch's conversion through float32 does not round twice."""
    if not tensor.is_floating_point() and tensor.itemsize == 8:
        words = view_as_bits(tensor)
        is_inexact = (tensor.double().abs() >= 2.0**53) & (words & 0xFFF != 0)
        tensor = torch.where(is_inexact, words & ~0xFFF | 0x800, words).view(tensor.dtype)
    exact = tensor.double()
    rounded = exact.float()
    odd = (rounded.view(torch.int32) - (rounded.abs() > exact.abs()).int()) | (
        rounded != exact
    ).int()
    return odd.view(torch.float32)
