"""`torch.ops.opreg.backward`: the backward pass of any op, opaque to tracers.

Note [the backward op]
~~~~~~~~~~~~~~~~~~~~~~
A traced backward would have to avoid raw kernels, tensor values and comparisons of sizes. So it is
one op in the graph, as the forward pass is. AOTAutograd's disk cache skips the tracing of backward
graphs, so this op cannot be defined on demand. Its first argument is a template that names the
forward op and the scope, and arranges the other operands as `BackwardInputs`.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from opreg.backends.torch_backward import run_declared_backward
from opreg.backends.torch_recording import (
    BackwardInputs,
    GradientRule,
    flatten_tensors,
    is_placeholder,
    is_tensor,
    replace_items,
)
from opreg.graph.scope import Scope, enter_scope
from opreg.interop.torch.dispatch import LIBRARY, DispatchedOp, hide_from_dynamo, make_dense
from opreg.interop.torch.operands import (
    compile_template,
    extract_operands,
    format_template,
    group_operands,
)
from opreg.runtime.inputs import normalize_inputs
from opreg.runtime.operator import Operator
from opreg.runtime.torch_state import is_capturing, needs_dispatcher
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    map_argument,
    unflatten_arguments,
    unpack_results,
)
from opreg.support.errors import BackendError

operators_by_name: dict[str, Operator[Any]] = {}
"""The op behind each torch overload that opreg defines, by the overload's qualified name."""


def make_gradient_rule(overload_name: str, scope: Scope) -> GradientRule:
    """Return the rule for a call of a torch overload whose forward pass ran in `scope`."""
    operator = operators_by_name[overload_name]
    backward = operator.get_backward()

    def compute_gradients(call: BackwardInputs) -> Sequence[object]:
        if backward is not None and not needs_dispatcher(call.output_gradients):
            return _compute_gradients(operator, scope, call)
        header = (overload_name, scope.backend, scope.target, scope.fallback)
        operands: list[object] = []
        template = extract_operands((header, *call), operands, joins_lists=False)
        gradients = iter(_BACKWARD.overload(format_template(template), *group_operands(operands)))
        return [
            map_argument(lambda item: next(gradients) if _has_gradient(item) else None, argument)
            if is_needed
            else None
            for argument, is_needed in zip(call.arguments, call.needs_grad, strict=False)
        ]

    if backward is None:
        return GradientRule(compute_gradients, range(len(operator.spec.inputs)))
    return GradientRule.from_backward(backward, compute_gradients)


def _has_gradient(item: Any) -> bool:
    if not (is_tensor(item) or is_placeholder(item)):
        return False
    return bool(item.dtype.is_floating_point or item.dtype.is_complex)


def _get_differentiated_inputs(call: BackwardInputs) -> list[Any]:
    """Return the tensors and placeholders for which the backward op returns a gradient."""
    pairs = zip(call.arguments, call.needs_grad, strict=False)
    items = flatten_arguments(argument for argument, is_needed in pairs if is_needed)
    return list(filter(_has_gradient, items))


def _get_device(call: BackwardInputs) -> torch.device:
    return flatten_tensors(call.output_gradients)[0].device


def _compute_gradients(operator: Operator[Any], scope: Scope, call: BackwardInputs) -> list[Any]:
    """Return one gradient per input, from real tensors and the arguments as they were passed."""
    backward, checker = operator.get_backward(), operator.get_checker(scope.target)
    input_count, arguments = len(call.needs_grad), operator.parameters.fill_defaults(call.arguments)
    inputs, keywords = arguments[:input_count], checker.check_keywords(arguments[input_count:])
    required = inputs
    if backward is not None:
        required = [inputs[index] for index in backward.saved_inputs]
        required += [call.outputs[index] for index in backward.saved_outputs]
    if any(map(is_placeholder, flatten_arguments(required))):
        raise BackendError(
            f"{operator.spec.name}: the backward takes a tensor that was not saved, because it "
            "changed after the forward pass was traced; compile again, without torch's caches"
        )
    if backward is None:
        return _differentiate_kernel(operator, scope, call, keywords)
    items = flatten_arguments(inputs)
    has_empty_list = any(isinstance(argument, list | tuple) and not argument for argument in inputs)
    if has_empty_list or not all(is_tensor(item) or is_placeholder(item) for item in items):
        device = _get_device(call)
        stand_ins = [
            torch.empty((), dtype=item.dtype, device=device).expand(item.shape)
            for item in filter(is_placeholder, items)
        ]
        inputs = normalize_inputs(checker, replace_items(inputs, is_placeholder, stand_ins))
    call = call._replace(arguments=[*inputs, *keywords.values()])
    return run_declared_backward(backward, scope, call)


def _differentiate_kernel(
    operator: Operator[Any], scope: Scope, call: BackwardInputs, keywords: Mapping[str, object]
) -> list[Any]:
    """Run the kernel again under autograd, and differentiate that run."""
    spec, device = operator.spec, _get_device(call)
    error = BackendError(
        f"{spec.name}: a traced op without a backward is differentiated by running it again, but "
        "it has an effect or draws random numbers; add a backward with @op.backward"
    )
    if spec.effect:
        raise error
    random_state = _get_random_state(device)
    # The dispatcher has excluded autograd, and leaving inference mode includes it again.
    with torch.inference_mode(False), torch.enable_grad(), enter_scope(scope):
        inputs = [
            map_argument(_make_leaf if is_needed else _detach_tensor, argument)
            for argument, is_needed in zip(call.arguments, call.needs_grad, strict=False)
        ]
        operands = [
            map_argument(torch.clone, argument) if index in spec.refs.values() else argument
            for index, argument in enumerate(inputs)
        ]
        results = unpack_results(spec.outputs, operator.call(*operands, **keywords))
        if _get_random_state(device) != random_state:
            raise error
        pairs = [
            (output, gradient)
            for group, gradients in zip(results, call.output_gradients, strict=True)
            for output, gradient in zip(
                flatten_argument(group), flatten_argument(gradients), strict=False
            )
            if gradient is not None and output.requires_grad
        ]
        leaves = [tensor for tensor in flatten_tensors(inputs) if tensor.requires_grad]
        gradients: dict[int, Tensor | None] = {}
        if pairs and leaves:
            outputs, output_gradients = zip(*pairs, strict=True)
            values = torch.autograd.grad(outputs, leaves, output_gradients, allow_unused=True)
            gradients = dict(zip(map(id, leaves), values, strict=True))
    return unflatten_arguments(inputs, map(gradients.get, map(id, flatten_arguments(inputs))))


def _detach_tensor(item: Any) -> object:
    return item.detach() if is_tensor(item) else item


def _make_leaf(item: Any) -> object:
    return item.detach().requires_grad_(_has_gradient(item)) if is_tensor(item) else item


def _get_random_state(device: torch.device) -> bytes:
    """Return the state of the default generator of `device`, which a capture does not expose."""
    if is_capturing():
        return b""
    is_cpu = device.type == "cpu"
    state = (
        torch.get_rng_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)
    )
    return bytes(state.numpy())


class _WithoutDerivative(torch.autograd.Function):
    """Calls the backward op, and raises if its results are differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(run: Any, name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(list(tensors)))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: object) -> None:
        context.op_name = inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise BackendError(
            f"{context.op_name}: a traced or transformed call has no second derivative; call the "
            "op function eagerly, and use torch.autograd.grad with create_graph=True"
        )


class _BackwardOp(DispatchedOp):
    """See Note [the backward op]."""

    name = "backward"

    def _unpack_call(self, template: str, *operands: object) -> tuple[str, Scope, BackwardInputs]:
        (name, *selection), *fields = compile_template(template, is_grouped=True)(*operands)
        return name, Scope(*selection, None).with_recording(None), BackwardInputs(*fields)  # type: ignore[call-arg]

    @hide_from_dynamo
    def run_kernel(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        name, scope, call = self._unpack_call(*args)
        with torch.no_grad():
            gradients = _compute_gradients(operators_by_name[name], scope, call)
        # The results must have the strides of the fake ones, and memory of their own.
        used_memory = {tensor.untyped_storage().data_ptr() for tensor in args[1]}
        results = []
        for argument, group, is_needed in zip(
            call.arguments, gradients, call.needs_grad, strict=False
        ):
            items = flatten_argument(argument) if is_needed else ()
            for item, gradient in zip_longest(items, flatten_argument(group)[: len(items)]):
                if not _has_gradient(item):
                    continue
                result = (
                    self._allocate_gradient(item, call).zero_() if gradient is None else gradient
                )
                result = make_dense(result.resolve_conj().resolve_neg().to(_get_device(call)))
                if (memory := result.untyped_storage().data_ptr()) in used_memory:
                    result = result.clone()
                used_memory.add(memory)
                results.append(result)
        return results

    def run_fake(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        _, _, call = self._unpack_call(*args)
        return [self._allocate_gradient(item, call) for item in _get_differentiated_inputs(call)]

    def _allocate_gradient(self, item: Any, call: BackwardInputs) -> Tensor:
        return torch.empty(item.shape, dtype=item.dtype, device=_get_device(call))

    def record_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        template, tensors, *numbers = args
        name = operators_by_name[self._unpack_call(*args)[0]].spec.name

        def run_op(tensors: Sequence[Tensor]) -> object:
            return self.call_below_autograd([template, tensors, *numbers], {})

        return list(_WithoutDerivative.apply(run_op, name, *tensors))


_BACKWARD = _BackwardOp()
_BACKWARD.register_overload(
    LIBRARY,
    "backward",
    "(str template, Tensor[] tensors, SymInt[] integers, float[] floats) -> Tensor[]",
)
