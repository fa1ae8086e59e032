"""Registers a Python op with torch's dispatcher, for autograd, tracing and torch.func alike.

Note [ops under torch.func]
~~~~~~~~~~~~~~~~~~~~~~~~~~~
torch.func.grad cannot run an `autograd.Function` from inside an op's Autograd kernel, which is why
it refuses the ops of `torch.library.custom_op`. A kernel for FuncTorchDynamicLayerFrontMode runs
before the innermost transform has started on the op. There a Function works as in user code, and a
vmap level can be unwrapped by hand. Either way the op is called again, one level down.

Note [kernel ops]
~~~~~~~~~~~~~~~~~
An Autograd kernel in Python costs as much per call as all of opreg's checks, and a compiled graph
has no use for it. So below autograd an op may decompose into a second op, `NAME__kernel`, which has
only a kernel and a fake. AOTAutograd traces below autograd, and its graphs hold that op.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _after_autograd_keyset,
    _any_requires_grad,
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
    is_grad_enabled,
)
from torch._C._dynamo import eval_frame
from torch._C._functorch import TransformType, _add_batch_dim, _unwrap_batched
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map, tree_map_only

from opreg.backends.torch_autograd import has_tangent
from opreg.backends.torch_recording import flatten_tensors, is_tensor, replace_items
from opreg.interop.torch.tracing import is_outermost_call
from opreg.support.errors import BackendError, CallError

NAMESPACE = "opreg"
"""The namespace in `torch.ops` of the ops that opreg defines by itself."""

LIBRARY: Any = torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]

_PYTHON_KEY = torch.DispatchKey.Python


def hide_from_dynamo[Function: Callable[..., object]](function: Function) -> Function:
    """Keep Dynamo from compiling the frames of `function` and its callees, at no cost per call."""
    skip = eval_frame._FrameAction.SKIP  # noqa: SLF001
    strategy = eval_frame._FrameExecStrategy(skip, skip)  # noqa: SLF001
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def make_dense(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy, with the strides and storage offset of a fake result."""
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class DispatchedOp(abc.ABC):
    """One overload of a torch op. Its tensors are all positional arguments."""

    name: str
    """The op's name in error messages."""
    overload: Any
    kernel_overload: Any = None
    """See Note [kernel ops]."""

    def register_overload(self, library: Any, name: str, schema: str) -> None:
        """Define the overload `name`, such as "split.list", in `library`."""
        library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet_name, _, overload_name = name.partition(".")
        packet = getattr(getattr(torch.ops, library.ns), packet_name)
        self.overload = getattr(packet, overload_name or "default")
        library.impl(name, self.run_kernel, "CompositeExplicitAutograd")
        library.impl(name, self._run_autograd, "Autograd", with_keyset=True)
        library.impl(name, self._run_transform, "FuncTorchDynamicLayerFrontMode")
        torch.library.register_fake(self.overload, self.run_fake, lib=library)

    def register_kernel_overload(self, library: Any, name: str, schema: str) -> None:
        """Define the op `name`, to which this one decomposes; see Note [kernel ops]."""
        library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.kernel_overload = getattr(getattr(torch.ops, library.ns), name).default
        library.impl(name, self.run_kernel, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(self.kernel_overload, self._run_kernel_fake, lib=library)

    def _run_kernel_fake(self, /, *args: Any, **kwargs: Any) -> object:
        # Dynamo meets a kernel op only in a decomposed program, whose gradient would be lost.
        if (
            is_outermost_call(self.kernel_overload)
            and is_grad_enabled()
            and _any_requires_grad(*args)
        ):
            raise BackendError(
                f"{self.name}: a decomposed program cannot be compiled for training; compile the "
                "program before run_decompositions"
            )
        return self.run_fake(*args, **kwargs)

    @abc.abstractmethod
    def run_kernel(self, /, *args: Any, **kwargs: Any) -> object:
        """Compute the results."""

    @abc.abstractmethod
    def run_fake(self, /, *args: Any, **kwargs: Any) -> object:
        """Allocate the results."""

    @abc.abstractmethod
    def record_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Call the op through an `autograd.Function` that torch.func accepts."""

    def run_batch_at_once(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], batched: Sequence[bool]
    ) -> tuple[object] | None:
        """Return, in a tuple, what `_run_each_sample` returns; or None if that is not possible."""
        return None

    def run_subclass(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[object] | None:
        """Return, in a tuple, the results for a tensor subclass that needs its own rule."""
        return None

    def call_below_autograd(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        kernel_overload = None if _are_functorch_transforms_active() else self.kernel_overload
        with _AutoDispatchBelowAutograd():
            return (kernel_overload or self.overload)(*args, **kwargs)

    @hide_from_dynamo
    def _run_autograd(self, keyset: Any, /, *args: Any, **kwargs: Any) -> object:
        if keyset.has(_PYTHON_KEY) and (results := self.run_subclass(args, kwargs)):
            return results[0]
        if (is_grad_enabled() and _any_requires_grad(*args)) or (
            forward_ad._current_level >= 0 and any(map(has_tangent, flatten_tensors(args)))  # noqa: SLF001
        ):
            return self.record_call(args, kwargs)
        if self.kernel_overload is not None:
            return self.call_below_autograd(args, kwargs)
        with _AutoDispatchBelowAutograd():
            return self.overload.redispatch(keyset & _after_autograd_keyset, *args, **kwargs)

    @hide_from_dynamo
    def _run_transform(self, /, *args: Any, **kwargs: Any) -> object:
        """See Note [ops under torch.func]."""
        interpreter = retrieve_current_functorch_interpreter()
        if interpreter.key() != TransformType.Vmap:
            return self.record_call(args, kwargs)
        level = interpreter.level()
        unwrapped = [_unwrap_batched(tensor, level) for tensor in flatten_tensors(args)]
        batched = [dim is not None for _, dim in unwrapped]
        with interpreter.lower():
            tensors = [item if dim is None else item.movedim(dim, 0) for item, dim in unwrapped]
            args = tuple(replace_items(args, is_tensor, tensors))
            if not any(batched):
                return self.overload(*args, **kwargs)
            self._check_mutated_are_batched(args, batched)
            (results,) = self.run_batch_at_once(args, kwargs, batched) or (
                self._run_each_sample(args, kwargs, batched),
            )
        return tree_map_only(Tensor, lambda tensor: _add_batch_dim(tensor, 0, level), results)

    def _check_mutated_are_batched(self, args: Sequence[Any], batched: Sequence[bool]) -> None:
        flags = iter(batched)
        for parameter, argument in zip(self.overload._schema.arguments, args, strict=False):  # noqa: SLF001
            are_batched = [next(flags) for _ in flatten_tensors([argument])]
            if parameter.is_write and not all(are_batched):
                raise CallError(
                    f"{self.name}: input {parameter.name!r} is updated in place, so vmap must "
                    "map over it too"
                )

    def _run_each_sample(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], batched: Sequence[bool]
    ) -> object:
        """Call the op for each index of dim 0 of the `batched` tensors, and stack the results."""
        pairs = list(zip(flatten_tensors(args), batched, strict=True))
        batch_size = next(tensor.shape[0] for tensor, is_batched in pairs if is_batched)
        if batch_size == 0:
            tensors = [t.new_empty(t.shape[1:]) if is_batched else t for t, is_batched in pairs]
            results = self.run_fake(*replace_items(args, is_tensor, tensors), **kwargs)
            return tree_map_only(Tensor, lambda item: item.new_empty((0, *item.shape)), results)
        samples = []
        for index in range(batch_size):
            tensors = [tensor[index] if is_batched else tensor for tensor, is_batched in pairs]
            samples.append(self.overload(*replace_items(args, is_tensor, tensors), **kwargs))
        return tree_map(lambda *items: None if items[0] is None else torch.stack(items), *samples)
