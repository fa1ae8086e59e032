"""The torch op that runs an op function, with its fake, autograd, vmap and DTensor rules."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _is_any_autocast_enabled, is_grad_enabled
from torch.autograd import forward_ad

from opreg.backends.torch_recording import (
    RecordedCall,
    flatten_tensors,
    is_tensor,
    replace_items,
    write_refs,
)
from opreg.device.backend import REFERENCE, find_backend
from opreg.graph.scope import Scope, current_scope, enter_scope
from opreg.interop.torch.backward_op import make_gradient_rule, operators_by_name
from opreg.interop.torch.dispatch import DispatchedOp, hide_from_dynamo, make_dense
from opreg.interop.torch.fake import make_fake_results
from opreg.interop.torch.partitioning import has_dtensor, run_folded_batch, run_on_local_shards
from opreg.interop.torch.schema import needs_functional_form
from opreg.interop.torch.tracing import pin_current_node
from opreg.numerics.formatted import Formatted
from opreg.runtime.binding import Plan
from opreg.runtime.kernels import find_kernel
from opreg.runtime.operator import Operator
from opreg.support.arguments import flatten_arguments, map_argument, pack_results, unpack_results
from opreg.support.errors import BackendError


class Convention(NamedTuple):
    """How the arguments of one torch overload map to those of the op function."""

    overload_name: str
    """Empty for the default overload."""
    make_schema: Callable[[bool], str]
    """Takes whether the overload is functional: whether it returns new values for its refs."""
    get_arguments: Callable[..., Sequence[Any]]
    """Returns the inputs and then the keywords, with MISSING for a default. The tensors keep
    their order."""


class TorchDefinition(NamedTuple):
    """A torch op with its overloads."""

    operator: Operator[Any]
    conventions: Sequence[Convention]
    scope: Scope | None
    """The scope that the op always runs in. With None, it uses the scope of each call."""
    is_public: bool
    """Whether it is from `to_torch`. Then it stays in compiled graphs as it is, and CPU tensors run
    the reference if there is neither a selection nor a torch kernel."""
    pin_scope: Callable[[Scope], Any]
    """Returns the torch op that has the same overloads, and always runs in the given scope."""

    def register_op(self, library: Any, name: str) -> Any:
        """Define the op in `library`, and return its `OpOverloadPacket`."""
        is_functional = needs_functional_form(self.operator.spec)
        for convention in self.conventions:
            suffix = convention.overload_name and f".{convention.overload_name}"
            op = _ForwardOp(self, convention, is_functional, f"{library.ns}::{name}")
            kernel_name = f"{name}__pure{suffix}" if is_functional else name + suffix
            op.register_overload(library, kernel_name, convention.make_schema(is_functional))
            operators_by_name[op.overload.name()] = self.operator
            if self.operator.spec.effect:
                effect = torch.library.EffectType.ORDERED  # type: ignore[attr-defined]
                library._register_effectful_op(op.overload.name(), effect)  # noqa: SLF001
            elif not self.is_public:
                schema = convention.make_schema(is_functional)
                op.register_kernel_overload(library, f"{kernel_name}__kernel", schema)
            if is_functional:
                library.define(name + suffix + convention.make_schema(False))
                for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
                    library.impl(name + suffix, op.call_and_write_refs, key)
        return getattr(getattr(torch.ops, library.ns), name)


class _TransformableCall(torch.autograd.Function):
    """Runs a `RecordedCall`, in the form that torch.func requires."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: RecordedCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call.run_forward(tensors)

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        inputs[0].save_tensors(context, inputs[1:], output)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.call.run_backward(context, gradients)

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> NoReturn:
        raise BackendError(
            f"{context.call.spec.name}: a traced or transformed call does not support "
            "forward-mode differentiation"
        )


def has_torch_kernel(operator: Operator[Any]) -> bool:
    kernel = find_kernel(operator.get_checker(None), operator.kernels, find_backend("torch"))
    return kernel is not None


class _ForwardOp(DispatchedOp):
    """One overload of a `TorchDefinition`."""

    def __init__(
        self,
        definition: TorchDefinition,
        convention: Convention,
        is_functional: bool,
        packet_name: str,
    ) -> None:
        self._definition = definition
        self._operator = operator = definition.operator
        self._spec = spec = operator.spec
        self._get_arguments = convention.get_arguments
        self._is_functional = is_functional
        self._packet_name = packet_name
        self._returned_indices = [
            index for index in range(len(spec.outputs)) if is_functional or index not in spec.refs
        ]
        self._returns_tensors = not spec.refs and {p.kind for p in spec.outputs} == {"required"}
        has_lists = any(port.kind == "dynamic" for port in spec.inputs)  # Kernels take tuples.
        self._may_skip_hook = self._returns_tensors and not (definition.is_public or has_lists)
        self._find_plan = operator.functions["plan"]
        self._input_count = len(spec.inputs)
        self.name = spec.name

    def _select_scope(self, arguments: Sequence[object]) -> Scope:
        definition = self._definition
        scope = definition.scope or current_scope()
        if not definition.is_public or scope.backend is not None:
            return scope
        fallback = scope.fallback
        is_on_cpu = all(tensor.is_cpu for tensor in flatten_tensors(arguments))
        if is_on_cpu and not has_torch_kernel(self._operator):
            fallback = (*fallback, REFERENCE)
        return Scope("torch", scope.target, fallback, None).with_recording(scope.recording)

    def _pack_results(self, results: Sequence[object]) -> object:
        """Convert one result per output to what the overload returns."""
        groups = [results[index] for index in self._returned_indices]
        return pack_results([list(group) if type(group) is tuple else group for group in groups])

    def _unpack_results(self, returned: object, arguments: Sequence[object]) -> list[Any]:
        """Invert `_pack_results`."""
        groups = unpack_results(self._returned_indices, returned)
        results = {index: arguments[ref_index] for index, ref_index in self._spec.refs.items()}
        results |= zip(self._returned_indices, groups, strict=True)
        return [results[index] for index in range(len(results))]

    def _copy_refs(self, arguments: Sequence[object]) -> list[Any]:
        ref_indices = self._spec.refs.values()
        return [
            map_argument(torch.clone, argument) if index in ref_indices else argument
            for index, argument in enumerate(arguments)
        ]

    @hide_from_dynamo
    def run_kernel(self, /, *args: Any, **kwargs: Any) -> object:
        arguments, scope = self._get_arguments(*args, **kwargs), current_scope()
        # The typical call of a compiled graph: the dispatcher has done the work of the call hook.
        if (
            self._may_skip_hook
            and (self._definition.scope or scope) is scope
            and not _is_any_autocast_enabled()
            and not (is_grad_enabled() and _any_requires_grad(*args))
            and forward_ad._current_level < 0  # noqa: SLF001
            and type(plan := self._find_plan(scope, *arguments)) is Plan
        ):
            returned: Any = plan.run_without_hook(arguments[: self._input_count])
            for result in returned if type(returned) is tuple else (returned,):
                if (
                    type(result) is not Tensor
                    or not result.is_contiguous()
                    or result.storage_offset()
                ):
                    break
            else:
                return returned
        else:
            if self._is_functional:
                arguments = self._copy_refs(arguments)
            returned = self._call_in_scope(scope := self._select_scope(arguments), arguments)
        if self._returns_tensors and type(returned) is Tensor:
            return make_dense(returned)
        results = unpack_results(self._spec.outputs, returned)
        self._check_results(arguments, results, scope)
        return self._pack_results(
            [
                map_argument(make_dense, group) if index in self._returned_indices else None
                for index, group in enumerate(results)
            ]
        )

    def _call_in_scope(self, scope: Scope, arguments: Sequence[object]) -> object:
        if scope is current_scope():
            return self._operator.call_with_arguments(*arguments)
        with enter_scope(scope):
            return self._operator.call_with_arguments(*arguments)

    def _check_results(
        self, arguments: Sequence[object], results: Sequence[object], scope: Scope
    ) -> None:
        """Refuse results that differ from the fake ones, which a compiled graph expects."""
        for result in flatten_arguments(results):
            if type(result) is Formatted:
                raise BackendError(f"{self.name}: a torch tensor cannot be in {result.format}")
        absent_indices = [index for index, result in enumerate(results) if result is None]
        if not absent_indices:
            return
        types = self._operator.infer_types(
            scope.target, self._operator.parameters.fill_defaults(arguments)
        )
        for index in absent_indices:
            if types[index] is not None:
                raise BackendError(
                    f"{self.name}: output {self._spec.outputs[index].name!r} was not produced, "
                    "and torch cannot trace that; return a tensor for it"
                )

    def run_fake(self, /, *args: Any, **kwargs: Any) -> object:
        definition, operator = self._definition, self._operator
        scope = definition.scope or pin_current_node(self._packet_name, definition.pin_scope)
        arguments = operator.parameters.fill_defaults(self._get_arguments(*args, **kwargs))
        results = make_fake_results(operator.get_checker(scope.target), arguments)
        if self._is_functional:
            allocate = partial(torch.empty_like, memory_format=torch.contiguous_format)
            for index, input_index in self._spec.refs.items():
                results[index] = map_argument(allocate, arguments[input_index])
        return self._pack_results(results)

    def _bind_call(
        self, call: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[Sequence[object]], list[Any]]:
        """Return a function that repeats the call with the tensors of other `arguments`."""

        def run_with_arguments(arguments: Sequence[object]) -> list[Any]:
            new_args = replace_items(args, is_tensor, flatten_tensors(arguments))
            return self._unpack_results(call(new_args, kwargs), arguments)

        return run_with_arguments

    def _call_overload(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        return self.overload(*args, **kwargs)

    def record_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        arguments = self._get_arguments(*args, **kwargs)
        run = self._bind_call(self.call_below_autograd, args, kwargs)
        scope = self._select_scope(arguments).with_recording(None)
        rule = make_gradient_rule(self.overload.name(), scope)
        if self._is_functional:
            call = RecordedCall(self._spec, run, rule)
            return self._pack_results(call.record_call(_TransformableCall, arguments, False))
        call = RecordedCall(self._spec, lambda operands: run(self._copy_refs(operands)), rule)
        return self._pack_results(call.record_call(_TransformableCall, arguments))

    def call_and_write_refs(self, /, *args: Any, **kwargs: Any) -> object:
        """Implement the mutating op through this overload, which is its functional form."""
        arguments, refs = self._get_arguments(*args, **kwargs), self._spec.refs
        # Autograd may save the old values, which the copies below would overwrite.
        is_saved = torch.is_grad_enabled() and any(t.requires_grad for t in flatten_tensors(args))
        run = self._bind_call(self._call_overload, args, kwargs)
        results = run(self._copy_refs(arguments) if is_saved else arguments)
        write_refs(self._spec, arguments, results)
        groups = [group for index, group in enumerate(results) if index not in refs]
        return pack_results(groups)

    def run_batch_at_once(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], batched: Sequence[bool]
    ) -> tuple[object] | None:
        run = self._bind_call(self._call_overload, args, kwargs)
        arguments = self._get_arguments(*args, **kwargs)
        results = run_folded_batch(self._operator, run, arguments, batched)
        return None if results is None else (self._pack_results(results),)

    def run_subclass(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[object] | None:
        if not has_dtensor(args):
            return None
        run = self._bind_call(self._call_overload, args, kwargs)
        arguments = self._get_arguments(*args, **kwargs)
        return (self._pack_results(run_on_local_shards(self._operator, run, arguments)),)
