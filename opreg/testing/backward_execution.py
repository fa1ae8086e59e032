"""Runs the forward and the backward pass of one call, in guarded memory."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from opreg.device.tensors import get_named_tensors, to_host
from opreg.model.formats import ND
from opreg.numerics.formatted import Formatted, get_storage, map_storage, to_format
from opreg.numerics.storage import NDArray
from opreg.runtime.backend import backend
from opreg.runtime.gradients import Backward
from opreg.support.arguments import unflatten_arguments
from opreg.testing.cases.layouts import Layout, LayoutPlan
from opreg.testing.cases.records import Case
from opreg.testing.execution import (
    CALLABLE_BACKEND,
    NAN_FILL,
    CheckError,
    KernelRun,
    KernelRunner,
    copy_to_host,
    format_indices,
)
from opreg.testing.guards import (
    AllocationGuard,
    GuardedTensor,
    find_changed_elements,
    get_guard_byte,
)


class BackwardCall(NamedTuple):
    """One backward pass of a case. All keys are tensor names."""

    case: Case
    input_names: Collection[str]
    """The inputs whose gradient is asked for."""
    upstream: Mapping[str, NDArray]
    """The gradient of each output that has one, in logical order."""
    input_layouts: LayoutPlan
    upstream_layouts: LayoutPlan


class BackwardResult(NamedTuple):
    forward: KernelRun
    gradients: dict[str, NDArray | None]
    """By input name, in logical order. None is a gradient of zero."""
    output_names: Collection[str]
    """The outputs whose upstream gradient was used. A kernel can mark others as constants."""


class BackwardRunner:
    """Runs one backward pass: with torch's autograd, or by calling the declared backward."""

    def __init__(self, runner: KernelRunner, call: BackwardCall) -> None:
        self._runner, self._call, self._spec = runner, call, runner.operator.spec
        self._upstream_guards: dict[str, GuardedTensor] = {}
        self._allocations = AllocationGuard(NAN_FILL)
        with runner.arrays.use_side_stream(runner.find_device()):
            self._inputs = runner.make_inputs(call.case.call, "NaN", call.input_layouts)
            self._upstream = {name: self._make_upstream(name) for name in call.upstream}

    def _make_upstream(self, name: str) -> object:
        format = next(output.format for output in self._call.case.expected if output.name == name)

        def make_array(values: NDArray) -> object:
            layout = self._call.upstream_layouts.get(name) or Layout.make_contiguous(values.shape)
            guard_byte = get_guard_byte(values.dtype, "NaN", False)
            guard = GuardedTensor(
                self._runner.arrays, self._runner.find_device(), values, layout, guard_byte
            )
            self._upstream_guards[name] = guard
            return guard.tensor

        return map_storage(make_array, to_format(self._call.upstream[name], format))

    def run_autograd(self) -> BackwardResult:
        """Call the op on torch tensors that require grad, and differentiate it."""
        import torch

        runner, call = self._runner, self._call
        tensors = get_named_tensors(self._spec.inputs, self._inputs.arguments)
        leaves = {name: get_storage(tensors[name]).requires_grad_() for name in call.input_names}
        with torch.enable_grad():
            for name in runner.get_ref_names(call.case.call):  # A leaf cannot be updated in place.
                tensors[name] = map_storage(torch.clone, tensors[name])
            arguments = unflatten_arguments(self._inputs.arguments, tensors.values())
            run = runner.run_inputs(
                self._inputs._replace(arguments=arguments), call.case.call.attrs, NAN_FILL
            )
        names = [name for name in call.upstream if get_storage(run.results[name]).requires_grad]
        if not names:
            # If no output at all has a history, the gradients are zero, and are still compared.
            has_history = any(get_storage(result).requires_grad for result in run.results.values())
            return self._finish_run(
                run, dict.fromkeys(leaves), () if has_history else call.upstream
            )
        outputs = [get_storage(run.results[name]) for name in names]
        upstream = [get_storage(self._upstream[name]) for name in names]
        with (
            runner.arrays.use_side_stream(runner.find_device()),
            runner.intercept_allocations(self._allocations),
        ):
            gradients = torch.autograd.grad(
                outputs, [*leaves.values()], upstream, allow_unused=True
            )
        return self._finish_run(run, dict(zip(leaves, gradients, strict=True)), names)

    def run_declared(self, backward: Backward) -> BackwardResult:
        """Run the kernel, and then `backward` on the same kind of arrays."""
        runner, (case, input_names, *_) = self._runner, self._call
        saved = self._inputs.arguments
        if self._spec.refs:  # The backward takes the value of a ref before its update.
            originals = runner.make_inputs(case.call, "NaN").arguments
            saved = [
                originals[i] if i in self._spec.refs.values() else x for i, x in enumerate(saved)
            ]
        run = runner.run_inputs(self._inputs, case.call.attrs, NAN_FILL)
        upstream = {name: self._upstream.get(name) for name in run.results}
        pairs = zip(self._spec.inputs, backward.signature.inputs, strict=True)
        needed = [
            name for port, name in pairs if any(_is_of_port(x, port.name) for x in input_names)
        ]
        scope = None if runner.backend == CALLABLE_BACKEND else runner.backend
        with backend(scope, target=runner.target), runner.intercept_allocations(self._allocations):
            outputs, output_gradients = (
                self._group_by_port(run.results),
                self._group_by_port(upstream),
            )
            results = backward.compute_gradients(
                saved, outputs, output_gradients, case.call.attrs, needed
            )
        gradients: dict[str, object] = {}
        for port, result in zip(self._spec.inputs, results, strict=True):
            items = enumerate(result or ()) if port.kind == "dynamic" else ()
            gradients |= {port.name: result} | {f"{port.name}[{i}]": item for i, item in items}
        storages = {name: get_storage(gradients.get(name)) for name in input_names}
        return self._finish_run(run, storages, self._call.upstream)

    def _group_by_port(self, tensors: Mapping[str, object]) -> list[object]:
        return [
            tuple(tensor for name, tensor in tensors.items() if _is_of_port(name, port.name))
            if port.kind == "dynamic"
            else tensors.get(port.name)
            for port in self._spec.outputs
        ]

    def _finish_run(
        self, run: KernelRun, storages: Mapping[str, object], output_names: Collection[str]
    ) -> BackwardResult:
        self._check_memory(run)
        inputs = get_named_tensors(self._spec.inputs, self._call.case.call.inputs)
        gradients: dict[str, NDArray | None] = dict.fromkeys(storages)
        for name, storage in storages.items():
            if storage is not None:
                host, like = to_host(_to_dense(storage)), inputs[name]
                is_formatted = isinstance(like, Formatted)
                gradients[name] = (
                    to_format(Formatted(host, like.format, like.shape), ND)
                    if is_formatted
                    else host
                )
        return BackwardResult(run, gradients, output_names)

    def _check_memory(self, run: KernelRun) -> None:
        """Raise CheckError if either pass wrote to memory that is not its own."""
        allocations = [*run.allocations, *self._allocations.allocations]
        self._runner.check_run(self._call.case, run._replace(allocations=allocations))
        for name, guard in self._upstream_guards.items():
            subject = f"the upstream gradient of {name!r}"
            if location := guard.describe_guard_write():
                raise CheckError("guard", f"the backward wrote outside {subject} {location}")
            _check_unchanged(subject, self._call.upstream[name], to_host(self._upstream[name]))
        for name, output in copy_to_host(run.results).items():
            _check_unchanged(f"output {name!r}", run.outputs[name], output)


def _check_unchanged(subject: str, before: object, after: object) -> None:
    if (changed := find_changed_elements(to_format(before, ND), to_format(after, ND))).any():
        raise CheckError("inputs", f"{subject} was changed at {format_indices(changed)}")


def _to_dense(gradient: Any) -> object:
    """An embedding, for one, can have a sparse gradient."""
    return gradient.to_dense() if getattr(gradient, "is_sparse", False) else gradient


def _is_of_port(tensor_name: str, port_name: str) -> bool:
    return tensor_name.partition("[")[0] == port_name
