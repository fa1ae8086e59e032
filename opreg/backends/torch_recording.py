"""Records an op call as one autograd node, which saves only the tensors that it is told to."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.model.formats import ND
from opreg.model.spec import OpSpec
from opreg.numerics.formatted import Formatted, get_storage
from opreg.runtime.gradients import Backward, TensorPlaceholder
from opreg.support.arguments import flatten_argument, flatten_arguments, map_argument
from opreg.support.errors import BackendError


class BackwardInputs(NamedTuple):
    """What the backward pass of one call starts from. Unsaved tensors are placeholders."""

    arguments: Sequence[Any]
    """The inputs, and then the value of each keyword."""
    outputs: Sequence[Any]
    output_gradients: Sequence[Any]
    """In the structure of `outputs`, with None for a tensor that received no gradient."""
    needs_grad: Sequence[bool]
    """For each input, whether its gradient is needed."""


class GradientRule(NamedTuple):
    """How to differentiate a call."""

    compute_gradients: Callable[[BackwardInputs], Sequence[object]]
    """Returns one gradient per input."""
    saved_inputs: Container[int]
    saved_outputs: Container[int] = ()
    non_differentiable: Container[str] = ()

    @classmethod
    def from_backward(
        cls, backward: Backward, compute_gradients: Callable[[BackwardInputs], Sequence[object]]
    ) -> "GradientRule":
        saved = backward.saved_inputs, backward.saved_outputs
        return cls(compute_gradients, *saved, backward.non_differentiable)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, plain or formatted."""
    return isinstance(get_storage(value), Tensor)


def is_placeholder(value: object) -> bool:
    return type(value) is TensorPlaceholder


def replace_items(
    arguments: Iterable[object], is_selected: Callable[[object], bool], values: Iterable[object]
) -> list[Any]:
    """Replace the selected items of `arguments` by `values`, in order."""
    remaining = iter(values)

    def replace_item(item: object) -> object:
        return next(remaining) if is_selected(item) else item

    return [
        map_argument(replace_item, argument)
        if any(map(is_selected, flatten_argument(argument)))
        else argument
        for argument in arguments
    ]


class TensorTemplate:
    """The structure of a call's arguments or results, without references to their tensors."""

    def __init__(self, arguments: Sequence[object]) -> None:
        indexed = [
            (index, item)
            for index, argument in enumerate(arguments)
            for item in flatten_argument(argument)
            if is_tensor(item)
        ]
        self.port_indices = [index for index, _ in indexed]
        """For each tensor, the index of the argument that has it."""
        self._placeholders = [_make_placeholder(item) for _, item in indexed]
        self._arguments = replace_items(arguments, is_tensor, self._placeholders)

    def fill_tensors(self, tensors: Iterable[Tensor | None]) -> list[Any]:
        """Return the arguments with `tensors`. None leaves the placeholder."""
        items = map(_restore_item, self._placeholders, tensors)
        return replace_items(self._arguments, is_placeholder, items)

    def fill_gradients(self, gradients: Iterable[Tensor | None]) -> list[Any]:
        """Return the structure with `gradients`, and with None for every other item."""
        return [
            map_argument(lambda item: item if is_tensor(item) else None, argument)
            for argument in self.fill_tensors(gradients)
        ]

    def flatten_gradients(self, gradients: Sequence[object]) -> list[Tensor | None]:
        """Return the gradient of each tensor, from `gradients` for the leading arguments."""
        flat: list[Any] = []
        for argument, gradient in zip(self._arguments, gradients, strict=False):
            items = flatten_argument(argument)
            pairs = zip(items, flatten_argument(gradient) or [None] * len(items), strict=True)
            flat += [get_storage(value) for item, value in pairs if is_placeholder(item)]
        return flat + [None] * (len(self._placeholders) - len(flat))


def _make_placeholder(tensor: Any) -> TensorPlaceholder:
    if type(tensor) is Formatted:
        return TensorPlaceholder(tensor.shape, tensor.dtype, tensor.format)
    return TensorPlaceholder(tuple(tensor.shape), tensor.dtype)


def _restore_item(placeholder: TensorPlaceholder, tensor: Tensor | None) -> object:
    if tensor is None:
        return placeholder
    if placeholder.format == ND:
        return tensor
    return Formatted(tensor, placeholder.format, placeholder.shape)


def flatten_tensors(arguments: Iterable[object]) -> list[Tensor]:
    """Return the torch tensors of `arguments`, in the order of `TensorTemplate`."""
    return [get_storage(item) for item in flatten_arguments(arguments) if is_tensor(item)]


def write_refs(spec: OpSpec, arguments: Sequence[object], results: list[Any]) -> None:
    """Copy the new value of each ref from `results` to the ref, which then replaces it there."""
    for index, input_index in spec.refs.items():
        ref = arguments[input_index]
        pairs = zip(flatten_tensors([ref]), flatten_tensors([results[index]]), strict=True)
        for tensor, value in pairs:
            tensor.copy_(value)
        results[index] = tuple(ref) if isinstance(ref, list) else ref


class RecordedCall:
    """The state of one autograd node, apart from its saved tensors.

    Args:
        spec: The op's definition.
        run: Maps the arguments to one result per output. It returns the new value of a ref, and
            must leave the argument for the ref unchanged if `rule` saves it.
        rule: How to differentiate the call.
    """

    def __init__(
        self, spec: OpSpec, run: Callable[[list[Any]], Sequence[object]], rule: GradientRule
    ) -> None:
        self.spec = spec
        self._run: Callable[[list[Any]], Sequence[object]] | None = run
        self._rule = rule

    def record_call(
        self, function: Any, arguments: Sequence[object], updates_refs: bool = True
    ) -> list[Any]:
        """Run the call through the autograd `function`, and return one result per output."""
        operands, refs = list(arguments), self.spec.refs if updates_refs else {}
        for index in refs.values():
            if index in self._rule.saved_inputs:
                template, tensors = TensorTemplate([operands[index]]), [operands[index]]
                (operands[index],) = template.fill_tensors(
                    map(torch.clone, flatten_tensors(tensors))
                )
        self.inputs = TensorTemplate(operands)
        tensors = function.apply(self, *flatten_tensors(operands))
        self._run = None  # It may refer to tensors that the rule does not save.
        results = self.outputs.fill_tensors(tensors)
        if refs:
            write_refs(self.spec, arguments, results)
        return results

    def run_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert self._run is not None
        results = self._run(self.inputs.fill_tensors(tensors))
        self.outputs = TensorTemplate(results)
        # Autograd forbids later in-place updates of a view that a Function returns.
        return tuple([tensor.detach() for tensor in flatten_tensors(results)])

    def save_tensors(
        self, context: Any, tensors: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        rule, input_count = self._rule, len(self.spec.inputs)
        saved: list[Tensor | None] = [
            tensor if index in rule.saved_inputs or index >= input_count else None
            for index, tensor in zip(self.inputs.port_indices, tensors, strict=True)
        ]
        constants = []
        for index, result in zip(self.outputs.port_indices, results, strict=True):
            saved.append(result if index in rule.saved_outputs else None)
            # A saved output keeps its history, so that a second derivative through it can raise.
            if saved[-1] is None and self.spec.outputs[index].name in rule.non_differentiable:
                constants.append(result)
        context.call = self
        context.save_for_backward(*saved)
        context.mark_non_differentiable(*constants)
        context.set_materialize_grads(False)

    def run_backward(self, context: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        spec, indices = self.spec, self.inputs.port_indices
        if all(gradient is None for gradient in gradients):
            return [None] * len(indices)
        flags = context.needs_input_grad[1:]
        needed = {index for index, flag in zip(indices, flags, strict=True) if flag}
        if max(needed) >= len(spec.inputs):
            name = spec.attrs[max(needed) - len(spec.inputs)].name
            raise BackendError(f"{spec.name}: attr {name!r} requires grad, but only inputs get one")
        saved = context.saved_tensors
        inputs = BackwardInputs(
            self.inputs.fill_tensors(saved[: len(indices)]),
            self.outputs.fill_tensors(saved[len(indices) :]),
            self.outputs.fill_gradients(gradients),
            [
                index in needed and port.name not in self._rule.non_differentiable
                for index, port in enumerate(spec.inputs)
            ],
        )
        return self.inputs.flatten_gradients(self._rule.compute_gradients(inputs))


class OpCall(torch.autograd.Function):
    """Runs a `RecordedCall`. Without `setup_context`, `apply` does not inspect signatures."""

    @staticmethod
    def forward(context: Any, call: RecordedCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = call.run_forward(tensors)
        call.save_tensors(context, tensors, results)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.call.run_backward(context, gradients)
