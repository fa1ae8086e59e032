"""The call hook for torch tensors: autocast, lazy views, version counters and gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _DisableAutocast,
    _increment_version,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from opreg.backends.torch_autograd import (
    Edge,
    attach_token,
    find_reachable_edges,
    get_base,
    get_edge,
    get_tensors,
    get_version,
    has_tangent,
    is_differentiable,
    make_raising_token,
    replace_tensors,
)
from opreg.backends.torch_backward import detects_escapes, run_declared_backward
from opreg.backends.torch_recording import GradientRule, OpCall, RecordedCall
from opreg.device.arrays import CallSite
from opreg.model.spec import Port
from opreg.numerics.formatted import get_storage
from opreg.runtime.binding import Plan
from opreg.runtime.gradients import Backward
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    unflatten_arguments,
    unpack_results,
)
from opreg.support.caches import put_bounded
from opreg.support.errors import BackendError, CallError
from opreg.support.messages import format_unknown_name, join_words

type RunKernel = Callable[[Sequence[object]], Sequence[object]]


class _Source(NamedTuple):
    """An input or attr that requires grad."""

    name: str
    tensor: Tensor
    edge: Edge
    """Where its gradient flowed before the call."""


class TorchCallHook:
    """Makes the calls of one binding independent of autocast, and safe under autograd."""

    def __init__(self, site: CallSite) -> None:
        self._spec = spec = site.spec
        self._description = site.description
        self._changes_family = site.changes_family
        self._non_differentiable: frozenset[str] = getattr(
            site.kernel, "non_differentiable", frozenset()
        )
        port_names = [port.name for port in spec.inputs + spec.outputs]
        for name in self._non_differentiable.difference(port_names):
            reason = format_unknown_name("port", name, port_names)
            raise BackendError(f"{site.description}, non_differentiable names an {reason}")
        self._attr_tensors = [
            (name, tensor)
            for name, value in site.attrs.items()
            for tensor in get_tensors(flatten_argument(value))
        ]
        examples = site.example_inputs
        self._has_flat_inputs = all(isinstance(argument, Tensor | None) for argument in examples)
        has_complex = any(map(Tensor.is_complex, get_tensors(flatten_arguments(examples))))
        self._is_always_needed = bool(self._attr_tensors or has_complex)
        self._ref_indices = [index for index in spec.refs.values() if examples[index] is not None]
        self.is_needed: Callable[..., bool] = (
            self._prepare_ref_update if spec.refs else self._depends_on_state
        )
        self._recorded_outputs: dict[tuple[bool, ...], list[bool]] = {}
        """The result of `_probe_recorded_outputs`, by which inputs require grad."""

    def _depends_on_state(self, *inputs: Any) -> bool:
        """Return whether autograd, autocast, tracing or a lazy view may affect the call."""
        for tensor in inputs if self._has_flat_inputs else get_tensors(flatten_arguments(inputs)):
            if tensor is not None and (
                tensor.is_neg() or tensor.is_meta or (tensor.requires_grad and is_grad_enabled())
            ):
                return True
        return (
            self._is_always_needed
            or _is_any_autocast_enabled()
            or forward_ad._current_level >= 0  # noqa: SLF001
            or _are_functorch_transforms_active()
            or _len_torch_dispatch_stack() > 0
        )

    def _get_refs(self, inputs: Sequence[Any]) -> list[Tensor]:
        refs = [inputs[index] for index in self._ref_indices]
        return refs if self._has_flat_inputs else get_tensors(flatten_arguments(refs))

    def _prepare_ref_update(self, *inputs: Any) -> bool:
        """Return `_depends_on_state`. If it is False, increment the version of each ref.

        As `custom_op` does, this counts the write in advance, whether or not torch will see it.
        """
        if self._depends_on_state(*inputs):
            return True
        _increment_version(self._get_refs(inputs))
        return False

    def run_call(self, run_kernel: RunKernel, inputs: Sequence[Any]) -> Sequence[object]:
        assert isinstance(run_kernel, Plan)
        if (binding := run_kernel.binding).operator.needs_dispatcher(inputs):
            returned = binding.operator.dispatch_call(inputs, binding.keyword_values)
            return unpack_results(self._spec.outputs, returned)
        if _is_any_autocast_enabled():
            with _DisableAutocast():  # The contract fixes the dtypes.
                return self.run_call(run_kernel, inputs)
        if detects_escapes.get():
            token = detects_escapes.set(False)
            try:
                return self.run_call(run_kernel, inputs)
            finally:
                detects_escapes.reset(token)
        refs = self._get_refs(inputs)
        if is_grad_enabled() and (backward := self._find_backward(run_kernel, inputs)):
            self._find_sources(inputs, refs)  # This refuses a leaf as a ref.
            return self._run_with_backward(run_kernel, backward, inputs)
        return self._run_with_kernel_autograd(run_kernel, inputs, refs)

    def _find_backward(self, plan: Plan, inputs: Sequence[object]) -> Backward | None:
        """Return the declared backward if autograd needs it. It cannot propagate tangents."""
        tensors = get_tensors(flatten_arguments(inputs))
        if not any(tensor.requires_grad for tensor in tensors) or any(map(has_tangent, tensors)):
            return None
        return plan.binding.operator.get_backward()

    def _run_with_backward(
        self, plan: Plan, backward: Backward, inputs: Sequence[object]
    ) -> Sequence[object]:
        binding = plan.binding
        compute_gradients = partial(run_declared_backward, backward, binding.scope)
        rule = GradientRule.from_backward(backward, compute_gradients)
        call = RecordedCall(self._spec, lambda _: self.run_call(plan, inputs), rule)
        return call.record_call(OpCall, [*inputs, *binding.keyword_values])

    def _run_with_kernel_autograd(
        self, run_kernel: RunKernel, inputs: Sequence[object], refs: Sequence[Tensor]
    ) -> Sequence[object]:
        sources = self._find_sources(inputs, refs) if is_grad_enabled() else []
        versions = list(map(get_version, refs))
        histories = {id(ref): get_base(ref).grad_fn for ref in refs} if sources else {}
        results = _run_on_resolved_views(run_kernel, inputs, refs)
        has_raw_write = _increment_unchanged_versions(refs, versions)
        if forward_ad._current_level >= 0:  # noqa: SLF001
            self._check_tangents(inputs, results, has_raw_write)
        if not sources:
            return results
        return self._block_lost_gradients(run_kernel, inputs, results, sources, histories)

    def _iter_differentiable(
        self, ports: Sequence[Port], arguments: Sequence[object]
    ) -> Iterator[tuple[str, Tensor]]:
        for port, argument in zip(ports, arguments, strict=True):
            if port.name not in self._non_differentiable:
                for array in map(get_storage, flatten_argument(argument)):
                    if is_differentiable(array):
                        yield port.name, array

    def _find_sources(self, inputs: Sequence[object], refs: Sequence[Tensor]) -> list[_Source]:
        sources = []
        ref_ids = set(map(id, refs))
        candidates = self._iter_differentiable(self._spec.inputs, inputs)
        for name, tensor in (*candidates, *self._attr_tensors):
            if not tensor.requires_grad:
                continue
            is_ref = id(tensor) in ref_ids
            if is_ref and get_base(tensor).is_leaf:
                raise CallError(
                    f"{self._spec.name}: input {name!r} is updated in place, but is a leaf tensor "
                    "that requires grad, or a view of one; call the op under torch.no_grad()"
                )
            sources.append(_Source(name, tensor, get_edge(get_base(tensor) if is_ref else tensor)))
        return sources

    def _check_tangents(
        self, inputs: Sequence[object], results: Sequence[object], has_raw_write: bool
    ) -> None:
        """Raise if forward-mode differentiation lost the tangents, which cannot be deferred."""

        def find_tangents(ports: Sequence[Port], arguments: Sequence[object]) -> list[bool]:
            return [
                has_tangent(tensor) for _, tensor in self._iter_differentiable(ports, arguments)
            ]

        output_tangents = find_tangents(self._spec.outputs, results)
        if output_tangents and any(find_tangents(self._spec.inputs, inputs)):  # noqa: SIM102
            if self._changes_family or has_raw_write or not any(output_tangents):
                raise BackendError(
                    f"{self._description}, the kernel does not support forward-mode "
                    "differentiation, but an input has a tangent"
                )

    def _block_lost_gradients(
        self,
        run_kernel: RunKernel,
        inputs: Sequence[object],
        results: Sequence[object],
        sources: Sequence[_Source],
        ref_histories: dict[int, Any],
    ) -> Sequence[object]:
        """Block each gradient that autograd did not record; see Note [unrecorded computations]."""

        def is_recorded(output: Tensor) -> bool:
            if id(output) in ref_histories:
                return get_base(output).grad_fn is not ref_histories[id(output)]
            return output.requires_grad

        outputs = [tensor for _, tensor in self._iter_differentiable(self._spec.outputs, results)]
        recorded = list(map(is_recorded, outputs))
        reached = find_reachable_edges(
            [output for output, flag in zip(outputs, recorded, strict=True) if flag],
            {source.edge for source in sources},
        )
        lost = [source for source in sources if source.edge not in reached]
        if not lost:
            if all(recorded):
                return results
            # An output without history may depend only on inputs that do not require grad.
            probed = self._probe_recorded_outputs(run_kernel, inputs)
            if len(probed) == len(recorded):
                recorded = probed
        # Make the tokens first: attaching one to a ref changes that ref's history.
        lost_token = self._make_token(lost) if lost and any(recorded) else None
        all_token = None if all(recorded) else self._make_token(sources)
        replacements = {
            id(output): attach_token(output, token, in_place=id(output) in ref_histories)
            for output, flag in zip(outputs, recorded, strict=True)
            if (token := lost_token if flag else all_token) is not None
        }
        tensors = replace_tensors(flatten_arguments(results), replacements)
        return unflatten_arguments(results, tensors)

    def _probe_recorded_outputs(
        self, run_kernel: RunKernel, inputs: Sequence[object]
    ) -> list[bool]:
        """Return which outputs have history if all inputs require grad, or [] if not known.

        This runs the kernel again, once for each set of inputs that require grad.
        """
        tensors = [tensor for _, tensor in self._iter_differentiable(self._spec.inputs, inputs)]
        key = tuple(tensor.requires_grad for tensor in tensors)
        if all(key) or self._spec.refs or self._spec.effect:
            return []
        if (recorded := self._recorded_outputs.get(key)) is None:
            try:
                leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in tensors}
                flat_inputs = replace_tensors(flatten_arguments(inputs), leaves)
                results = run_kernel(unflatten_arguments(inputs, flat_inputs))
            except (BackendError, RuntimeError):  # The kernel cannot differentiate some input.
                recorded = []
            else:
                outputs = self._iter_differentiable(self._spec.outputs, results)
                recorded = [output.requires_grad for _, output in outputs]
            put_bounded(self._recorded_outputs, key, recorded)
        return recorded

    def _make_token(self, sources: Sequence[_Source]) -> Tensor:
        names = join_words(dict.fromkeys(repr(source.name) for source in sources), "and")
        message = (
            f"{self._description}, autograd did not record the kernel, so it cannot compute the "
            f"gradient of {names}; add a backward with @op.backward, or detach the "
            "input if it needs no gradient"
        )
        return make_raising_token(message, [source.tensor for source in sources])


def _increment_unchanged_versions(refs: Sequence[Tensor], versions: Sequence[int | None]) -> bool:
    """Count the writes that torch did not see, and return whether there were any.

    Autograd detects that a saved tensor was overwritten only by its version counter.
    """
    raw_refs = [ref for ref, old in zip(refs, versions, strict=True) if get_version(ref) == old]
    if raw_refs:
        increment_version(raw_refs)
    return bool(raw_refs)


def _run_on_resolved_views(
    run_kernel: RunKernel, inputs: Sequence[object], refs: Sequence[Tensor]
) -> Sequence[object]:
    """Apply lazy conjugation and negation first: a kernel that reads memory would miss them."""
    flat_inputs = flatten_arguments(inputs)
    resolved = {
        id(tensor): tensor.resolve_conj().resolve_neg()
        for tensor in get_tensors(flat_inputs)
        if tensor.is_conj() or tensor.is_neg()
    }
    if not resolved:
        return run_kernel(inputs)
    results = run_kernel(unflatten_arguments(inputs, replace_tensors(flat_inputs, resolved)))
    originals = {}
    for ref in refs:
        if (updated := resolved.get(id(ref))) is not None:
            ref.detach().copy_(updated.detach())  # Not recorded, so its gradient is blocked.
            originals[id(updated)] = ref
    return unflatten_arguments(results, replace_tensors(flatten_arguments(results), originals))
