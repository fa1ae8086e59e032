"""Runs an op's declared backward on torch tensors.

Note [second derivatives]
~~~~~~~~~~~~~~~~~~~~~~~~~
With `create_graph=True`, autograd records the backward function. That record is the second
derivative only if the function used no tensor outside autograd, as a raw kernel does. So it runs
under `_EscapeDetector`, and afterwards its gradients must reach every tensor that it took.
Otherwise they get an edge that raises; see Note [unrecorded computations].
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast
from torch.overrides import TorchFunctionMode

from opreg.backends.torch_autograd import (
    attach_token,
    find_reachable_edges,
    get_edge,
    is_differentiable,
    make_raising_token,
)
from opreg.backends.torch_recording import BackwardInputs, TensorTemplate, flatten_tensors
from opreg.graph.scope import Scope, enter_scope
from opreg.model.formats import ND
from opreg.model.names import to_python_name
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import Formatted
from opreg.runtime.gradients import Backward
from opreg.runtime.torch_state import is_capturing

# The functions and properties that expose a tensor's values without its history.
_ESCAPING_FUNCTIONS = frozenset(
    {"data", "data_ptr", "detach", "detach_", "item", "numpy", "storage", "tensor", "tolist"}
    | {"untyped_storage", "__array__", "__complex__", "__dlpack__", "__float__"}
    | {"__cuda_array_interface__"}
)

detects_escapes = ContextVar("opreg_detects_escapes", default=False)
"""True while `_EscapeDetector` is active, but not in op calls, which check themselves."""


class _EscapeDetector(TorchFunctionMode):
    """Notices when a tensor that requires grad is used outside autograd."""

    has_escape = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        tensors = flatten_tensors([*args, *kwargs.values()]) if detects_escapes.get() else []
        if any(tensor.requires_grad for tensor in tensors):
            name = getattr(function, "__name__", "")
            if name == "__get__":
                name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
            is_unrecorded = not torch.is_grad_enabled() and bool(flatten_tensors([result]))
            self.has_escape |= is_unrecorded or name in _ESCAPING_FUNCTIONS
        return result


def run_declared_backward(backward: Backward, scope: Scope, call: BackwardInputs) -> list[Any]:
    """Return one gradient per input. Ops in the function run in `scope`."""
    names, input_count = backward.signature.inputs, len(call.needs_grad)
    needs_grad = [name for name, flag in zip(names, call.needs_grad, strict=True) if flag]
    if not needs_grad:
        return [None] * input_count
    keywords = dict(zip(backward.signature.keywords, call.arguments[input_count:], strict=True))
    output_gradients = _select_output_gradients(backward, call)

    def compute_gradients() -> list[Any]:
        with enter_scope(scope), _DisableAutocast():
            return backward.compute_gradients(
                call.arguments[:input_count], call.outputs, output_gradients, keywords, needs_grad
            )

    if not torch.is_grad_enabled():
        return compute_gradients()
    tensors = flatten_tensors([*call.arguments, *call.outputs, *output_gradients])
    sources = [tensor for tensor in tensors if is_differentiable(tensor) and tensor.requires_grad]
    return _record_backward(backward, compute_gradients, sources)


def _select_output_gradients(backward: Backward, call: BackwardInputs) -> list[object]:
    """Fill in zeros for the gradients that the function takes, and check that it loses none."""
    device = flatten_tensors(call.output_gradients)[0].device
    selected: list[object] = []
    for index, port in enumerate(backward.spec.outputs):
        output, gradient = call.outputs[index], call.output_gradients[index]
        if index in backward.gradient_outputs and output is not None:
            is_dynamic = port.kind == "dynamic"
            pairs = zip(output, gradient, strict=True) if is_dynamic else [(output, gradient)]
            is_constant = port.name in backward.non_differentiable
            filled = tuple(
                _make_zeros(item, device) if value is None or is_constant else value
                for item, value in pairs
            )
            selected.append(filled if is_dynamic else filled[0])
            continue
        selected.append(None)
        if port.name not in backward.non_differentiable:
            for tensor in flatten_tensors([gradient]):
                _require_zero_gradient(backward, port.name, tensor)
    return selected


def _make_zeros(output: Any, device: torch.device) -> object:
    """Return the zero gradient of a tensor or placeholder, or None if its dtype has none."""
    dtype, format = getattr(output, "dtype", None), getattr(output, "format", ND)
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        return None
    if format == ND:
        return torch.zeros(output.shape, dtype=dtype, device=device)
    shape: Any = TensorType(dtype, output.shape, format).storage_shape
    return Formatted(torch.zeros(shape, dtype=dtype, device=device), format, output.shape)


def _require_zero_gradient(backward: Backward, name: str, gradient: Tensor) -> None:
    """Raise unless `gradient` is zero, which a compiled graph passes for an unused output."""
    error = backward.make_error(
        f"does not take grad_{to_python_name(name)}, but output {name!r} has a gradient; add that "
        "parameter, or mark the output with opreg.non_differentiable"
    )
    if is_capturing():
        torch._assert_async(~gradient.any(), str(error))  # noqa: SLF001
    elif gradient.requires_grad or gradient.any():
        raise error


def _record_backward(
    backward: Backward, compute_gradients: Callable[[], list[Any]], sources: Sequence[Tensor]
) -> list[Any]:
    """Compute gradients whose derivative is right or raises; see Note [second derivatives]."""
    token = detects_escapes.set(True)
    try:
        with _EscapeDetector() as detector:
            gradients = compute_gradients()
    finally:
        detects_escapes.reset(token)
    tensors, edges = flatten_tensors(gradients), set(map(get_edge, sources))
    saved_outputs = [backward.spec.outputs[index].name for index in backward.saved_outputs]
    is_recorded = (
        not detector.has_escape
        and backward.non_differentiable.isdisjoint(saved_outputs)
        and all(tensor.requires_grad for tensor in tensors if tensor.numel())
        and all(find_reachable_edges([t for t in tensors if t.requires_grad], {e}) for e in edges)
    )
    if is_recorded or not sources:
        return gradients
    error = backward.make_error(
        "was not fully recorded by autograd, so it has no second derivative"
    )
    raising_token = make_raising_token(str(error), sources)
    blocked = [attach_token(tensor, raising_token, in_place=False) for tensor in tensors]
    return TensorTemplate(gradients).fill_tensors(blocked)
