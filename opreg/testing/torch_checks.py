"""Checks an imported torch op against its schema and its fake."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch

from opreg.backends.torch import TorchArrays
from opreg.interop.torch.fake_inference import FakeInference, has_fake
from opreg.interop.torch.function_schema import Argument
from opreg.interop.torch.live_op import TorchOpKernel, list_tensors
from opreg.model.spec import OpSpec
from opreg.support.arguments import map_argument
from opreg.support.errors import CallError
from opreg.testing.cases.records import Call
from opreg.testing.execution import CheckError

_ARRAYS = TorchArrays()


class _DeclaredTensor(NamedTuple):
    """One tensor of an argument or a return."""

    label: str
    declaration: Argument
    tensor: torch.Tensor


def check_schema_and_fake(spec: OpSpec, call: Call, like: object) -> None:
    """Run the torch op on contiguous tensors on the device of `like`, and check its declarations.

    Raises:
        CheckError: The op writes or aliases what its schema does not declare, or its results
            differ from those of its fake in shape, dtype or strides.
    """
    kernel = spec.kernels["torch"]
    assert isinstance(kernel, TorchOpKernel)
    inputs = [map_argument(lambda x: _ARRAYS.from_host(x.copy(), like), x) for x in call.inputs]
    arguments = kernel.bind_arguments(inputs, call.attrs)
    tensors = [
        _DeclaredTensor(f"argument {argument.name!r}", argument, tensor)
        for argument in kernel.schema.arguments
        for tensor in list_tensors(arguments[argument.name])
    ]
    originals = [item.tensor.clone() for item in tensors]
    fake_inputs = [map_argument(lambda x: torch.empty_like(x, device="meta"), x) for x in inputs]
    results = kernel.call_overload(arguments)
    for item, original in zip(tensors, originals, strict=True):
        if not item.declaration.is_written and not _have_same_bits(item.tensor, original):
            message = f"the op writes {item.label}, which its schema does not declare mutable"
            raise CheckError("schema", message)
    _check_aliasing(tensors, [*_iter_returned_tensors(kernel, results)])
    if has_fake(kernel):
        device = tensors[0].tensor.device if tensors else None
        outputs = kernel.collect_outputs(arguments, results)
        _check_fake(spec, _run_fake(kernel, fake_inputs, call.attrs, device), outputs)


def _iter_returned_tensors(
    kernel: TorchOpKernel, results: Sequence[object]
) -> Iterator[_DeclaredTensor]:
    for name, declaration, result in zip(
        kernel.return_ports, kernel.schema.returns, results, strict=True
    ):
        for tensor in list_tensors(result):
            yield _DeclaredTensor(f"output {name!r}", declaration, tensor)


def _have_same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    is_same_layout = left.shape == right.shape and left.stride() == right.stride()
    return is_same_layout and _ARRAYS.to_host(left).tobytes() == _ARRAYS.to_host(right).tobytes()


def _share_storage(left: _DeclaredTensor, right: _DeclaredTensor) -> bool:
    address = _ARRAYS.memory(left.tensor)
    return address is not None and address == _ARRAYS.memory(right.tensor)


def _check_aliasing(arguments: list[_DeclaredTensor], results: list[_DeclaredTensor]) -> None:
    pairs = [(result, argument) for result in results for argument in arguments]
    for result, other in [*pairs, *combinations(results, 2)]:
        is_declared = bool(result.declaration.alias_sets & other.declaration.alias_sets)
        if _share_storage(result, other) and not is_declared:
            message = f"{result.label} shares memory with {other.label}"
            raise CheckError("schema", f"{message}, which the schema does not declare")
    for result in results:
        is_ref = result.declaration.is_written and result.declaration.alias_sets
        if (
            is_ref
            and result.tensor.numel()
            and not any(_share_storage(result, x) for x in arguments)
        ):
            message = f"the schema declares that {result.label} is the argument that the op writes"
            raise CheckError("schema", f"{message}, but it is a new tensor")


def _run_fake(
    kernel: TorchOpKernel, inputs: Sequence[object], attrs: Mapping[str, object], device: Any
) -> list[Any]:
    def make_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    try:
        outputs = FakeInference(kernel).run_fake(inputs, attrs, make_tensor)
    except CallError as error:
        raise CheckError("fake", f"for a call that the kernel accepts, {error}") from None
    if outputs is None:
        message = "the fake needs the values of a tensor, or calls an op that has no fake"
        raise CheckError("fake", message)
    return outputs


def _check_fake(spec: OpSpec, fake_outputs: Sequence[object], outputs: Sequence[object]) -> None:
    for port, fake_output, output in zip(spec.outputs, fake_outputs, outputs, strict=True):
        fakes, tensors = list_tensors(fake_output), list_tensors(output)
        differences = [("tensor count", len(fakes), len(tensors))] * (len(fakes) != len(tensors))
        for difference in [*differences, *filter(None, map(_find_difference, fakes, tensors))]:
            label, fake_value, actual = difference
            message = f"the fake gives output {port.name!r} {label} {fake_value}"
            raise CheckError("fake", f"{message}, but the kernel gives {actual}")


def _find_difference(fake: torch.Tensor, tensor: torch.Tensor) -> tuple[str, Any, Any] | None:
    """Return the first property that differs, with both values. A symbolic size matches any."""

    def are_different(fake_value: object, value: int) -> bool:
        return isinstance(fake_value, int) and fake_value != value

    if fake.ndim != tensor.ndim or any(map(are_different, fake.shape, tensor.shape)):
        return "shape", list(fake.shape), list(tensor.shape)
    if fake.dtype != tensor.dtype:
        return "dtype", fake.dtype, tensor.dtype
    if fake.device.type != tensor.device.type:
        return "device", fake.device, tensor.device
    strides = zip(tensor.shape, fake.stride(), tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and are_different(*pair) for size, *pair in strides):
        return "strides", list(fake.stride()), list(tensor.stride())
    return None
