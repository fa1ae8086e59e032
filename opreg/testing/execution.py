"""Runs a kernel on one call, and applies the checks that need no golden."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from random import Random
from typing import Any, NamedTuple

import numpy as np

from opreg.device.arrays import Arrays
from opreg.device.backend import REFERENCE, find_backend
from opreg.device.overlap import find_overlaps
from opreg.device.tensors import copy_tensor, get_named_tensors, to_host
from opreg.graph.scope import current_scope, enter_scope
from opreg.numerics.formatted import get_storage, map_storage
from opreg.numerics.storage import NDArray
from opreg.runtime.allocation import allocation_hook
from opreg.runtime.backend import backend
from opreg.runtime.operator import Operator
from opreg.runtime.requirements import apply_requirements
from opreg.support.arguments import unflatten_arguments
from opreg.support.errors import CallError, OpregError, UnsupportedError
from opreg.testing.cases.layouts import Layout, LayoutPlan, has_raw_elements, list_layout_plans
from opreg.testing.cases.records import Call, Case, HostTensor
from opreg.testing.golden import get_named_outputs
from opreg.testing.guards import (
    AllocationGuard,
    Fill,
    GuardedTensor,
    GuardValue,
    find_changed_elements,
    find_filled_elements,
    get_guard_byte,
)
from opreg.testing.options import ConformOptions
from opreg.testing.report import Check

CALLABLE_BACKEND = "callable"
"""The backend under which a bare function is registered."""

# The first poison byte is NaN in most float dtypes, and the second is not.
NAN_FILL = Fill(0xFF, "NaN")
FINITE_FILLS = (Fill(0x5A, "positive"), Fill(0x5A, "negative"))
_CONFIRMATION_RUNS = 3  # That many equal results rule out a kernel that varies by itself.


class CheckError(Exception):
    """A case failed a check."""

    def __init__(self, check: Check, message: str, ratio: float | None = None) -> None:
        super().__init__(check, message, ratio)
        self.check, self.message, self.ratio = check, message, ratio


type KernelResult = dict[str, HostTensor] | CheckError | OpregError | SystemExit
"""The outputs of a kernel by name, or its error."""


class DeviceInputs(NamedTuple):
    """The inputs of a call on the device."""

    arguments: list[object]
    """One for each port."""
    guards: dict[str, GuardedTensor]
    """By tensor name. Strings have none."""


class KernelRun(NamedTuple):
    """One finished call of the kernel."""

    inputs: DeviceInputs
    results: dict[str, Any]
    """The outputs by name, still on the device."""
    outputs: dict[str, HostTensor]
    """Their copies on the host."""
    allocations: Sequence[GuardedTensor]
    """The arrays that the kernel allocated."""


class KernelRunner:
    """Runs the kernel under test. It can be pickled, for a rank's process.

    Raises:
        CallError: The device does not exist, or `options` declare a layout for a backend's kernel.
    """

    def __init__(
        self, operator: Operator[Any], kernel: str | Callable[..., object], options: ConformOptions
    ) -> None:
        self.operator, self.target = operator, options.target
        self.backend = kernel if isinstance(kernel, str) else CALLABLE_BACKEND
        if not isinstance(kernel, str):
            backward = operator.registered_backward or operator.spec.backward
            self.operator = Operator(replace(operator.spec, backward=backward))
            function = apply_requirements(
                operator.spec, _bind_current_scope(kernel), options.contiguous, options.alignment
            )
            self.operator.kernel(CALLABLE_BACKEND)(function)
        elif options.contiguous or options.alignment:
            raise CallError(
                "contiguous and alignment apply to a bare function; for a backend, declare them "
                f"with op.kernel({kernel!r}, ...), so that every call gets them"
            )
        self._array_backend = find_backend(options.arrays or self.backend).name
        self._seed, self._repeatable = options.seed, options.repeatable
        self._device = options.device
        self.find_device()

    @property
    def arrays(self) -> Arrays:
        """The family of the kernel's arrays."""
        arrays = find_backend(self._array_backend).arrays or find_backend(REFERENCE).arrays
        assert arrays is not None
        return arrays

    def find_device(self) -> Any:
        """Return an array on the selected device, or None for the default one."""
        return None if self._device is None else self.arrays.find_device(self._device)

    def run_case(self, case: Case) -> KernelResult:
        """Run a valid case twice, and check its inputs, its use of memory and its repeatability."""
        random = Random(f"{self._seed} {case.number} fill")
        fills = [NAN_FILL, random.choice(FINITE_FILLS)]
        if not self._repeatable:  # Only the first run is then compared with anything.
            random.shuffle(fills)
        plan = self._select_collective_plan(case)
        try:
            # No check comes between the runs, as other ranks would wait for the second.
            first, second = [self.run_call(case.call, fill, plan) for fill in fills]
            for run in (first, second):
                self.check_run(case, run)
            self._check_distinct_results(first, second)
            for name in first.outputs:
                self._check_written(name, first, second, fills)
            if self._repeatable and (difference := _describe_difference(first, second)):
                raise self._explain_difference(case.call, first, fills, difference)
        # SystemExit would otherwise end the test run, possibly with status 0.
        except (CheckError, OpregError, SystemExit) as error:
            return error
        return first.outputs

    def _select_collective_plan(self, case: Case) -> LayoutPlan:
        """Return one layout for a collective, to which `check_layouts` does not apply."""
        spec = self.operator.spec
        if spec.effect != "collective":
            return {}
        tensors = get_named_tensors(spec.inputs, case.call.inputs)
        plan = next(iter(list_layout_plans(spec, case, self._seed, is_quick=True)), {})
        return {
            name: layout
            for name, layout in plan.items()
            if not layout.may_repeat_elements(tensors[name].shape)
        }

    def run_call(self, call: Call, fill: Fill, plan: LayoutPlan | None = None) -> KernelRun:
        """Run the kernel once, on new guarded copies of the inputs in the layouts of `plan`."""
        with self.arrays.use_side_stream(self.find_device()):
            inputs = self.make_inputs(call, fill.guard_value, plan)
        return self.run_inputs(inputs, call.attrs, fill)

    def make_inputs(
        self,
        call: Call,
        guard_value: GuardValue,
        plan: LayoutPlan | None = None,
        guard_overrides: Mapping[str, GuardValue] | None = None,
    ) -> DeviceInputs:
        """Copy the inputs of `call` to the device, each inside guard regions."""
        arrays, like, guards = self.arrays, self.find_device(), {}
        ref_names = self.get_ref_names(call)

        def make_array(name: str, values: NDArray) -> object:
            if not has_raw_elements(values):
                return arrays.from_host(values.copy(), like)
            layout = (plan or {}).get(name) or Layout.make_contiguous(values.shape)
            value = (guard_overrides or {}).get(name, guard_value)
            guard_byte = get_guard_byte(values.dtype, value, name in ref_names)
            guards[name] = GuardedTensor(arrays, like, values, layout, guard_byte)
            return guards[name].tensor

        tensors = [
            map_storage(partial(make_array, name), tensor)
            for name, tensor in self._get_named_inputs(call.inputs).items()
        ]
        return DeviceInputs(unflatten_arguments(call.inputs, tensors), guards)

    def run_inputs(
        self, inputs: DeviceInputs, attrs: Mapping[str, object], fill: Fill
    ) -> KernelRun:
        """Run the kernel on `inputs`, and poison and guard what it allocates."""
        guard = AllocationGuard(fill)
        with self.arrays.use_side_stream(self.find_device()), self.intercept_allocations(guard):
            results = self.launch_kernel(inputs.arguments, attrs)
        return KernelRun(inputs, results, copy_to_host(results), guard.allocations)

    def launch_kernel(
        self, arguments: Sequence[object], attrs: Mapping[str, object]
    ) -> dict[str, Any]:
        """Call the kernel on the current stream, and return its outputs by name."""
        with backend(self.backend, target=self.target), np.errstate(all="ignore"):
            return get_named_outputs(self.operator, self.operator.call(*arguments, **attrs))

    @contextmanager
    def intercept_allocations(self, guard: AllocationGuard) -> Iterator[None]:
        """Pass what the kernel gets from `opreg.empty` or from its library through `guard`."""
        token = allocation_hook.set(guard)
        try:
            with self.arrays.intercept_allocations(guard):
                yield
        finally:
            allocation_hook.reset(token)

    def check_run(self, case: Case, run: KernelRun) -> None:
        """Raise CheckError if `run` wrote where it must not, or lacks an output."""
        self._check_inputs(case.call, run.inputs, self.get_ref_names(case.call))
        for allocation in run.allocations:
            if location := allocation.describe_guard_write():
                name = self._describe_allocation(allocation.tensor, run.results)
                raise CheckError("guard", f"the kernel wrote outside {name} {location}")
        for expected in case.expected:
            if expected.name not in run.outputs:
                raise CheckError("written", f"output {expected.name!r} is missing")

    def check_rejection(self, call: Call, api: Callable[..., object] | None) -> None:
        """Raise CheckError unless an invalid call raises and leaves its inputs unchanged.

        The call goes to `api`, which may raise any error, or else to the op function.
        """
        inputs = self.make_inputs(call, NAN_FILL.guard_value)
        try:
            with backend(None if api else self.backend, target=self.target):
                (api or self.operator.call)(*inputs.arguments, **call.attrs)
        except UnsupportedError:
            raise
        except (Exception, SystemExit) as error:
            if not api and not isinstance(error, CallError):
                raise CheckError("refusal", f"expected a CallError, got: {error}") from None
            self._check_inputs(call, inputs)
        else:
            raise CheckError("refusal", "the call was not refused")

    def _get_named_inputs(self, arguments: Sequence[object]) -> dict[str, Any]:
        return get_named_tensors(self.operator.spec.inputs, arguments)

    def get_ref_names(self, call: Call) -> Collection[str]:
        """Return the names of the tensors that `call` updates in place."""
        indices = self.operator.spec.refs.values()
        refs = [item if index in indices else None for index, item in enumerate(call.inputs)]
        return self._get_named_inputs(refs).keys()

    def _check_inputs(
        self, call: Call, inputs: DeviceInputs, ref_names: Collection[str] = ()
    ) -> None:
        for name, guard in inputs.guards.items():
            if location := guard.describe_guard_write():
                raise CheckError("guard", f"the kernel wrote outside input {name!r} {location}")
        tensors = self._get_named_inputs(inputs.arguments)
        for name, original in self._get_named_inputs(call.inputs).items():
            if name in ref_names:
                continue
            before, after = get_storage(original), get_storage(to_host(tensors[name]))
            if (before.shape, before.dtype) != (after.shape, after.dtype):
                raise CheckError("inputs", f"the shape or dtype of input {name!r} was changed")
            if (changed := find_changed_elements(before, after)).any():
                message = f"input {name!r} was changed at {format_indices(changed)}"
                raise CheckError("inputs", message)

    def _describe_allocation(self, array: Any, results: Mapping[str, object]) -> str:
        for name, result in results.items():
            if self._have_common_memory(array, get_storage(result)):
                return f"output {name!r}"
        return f"an array of shape {list(array.shape)} that it allocated,"

    def _have_common_memory(self, first: Any, second: Any) -> bool:
        arrays = self.arrays
        if not (arrays.accepts(type(first)) and arrays.accepts(type(second))):
            return False
        if arrays.get_layout(first) is None:  # One allocation may be a pool of many arrays.
            return first is second and 0 not in first.shape
        return any(True for _ in find_overlaps(arrays, [first, second], 1))

    def _check_distinct_results(self, first: KernelRun, second: KernelRun) -> None:
        for name, result in first.results.items():
            if self._have_common_memory(get_storage(result), get_storage(second.results.get(name))):
                message = f"output {name!r} shares memory with the result of an earlier call"
                raise CheckError("state", message)

    def _check_written(
        self, name: str, first: KernelRun, second: KernelRun, fills: Sequence[Fill]
    ) -> None:
        left, right = get_storage(first.outputs[name]), get_storage(second.outputs.get(name))
        if right is None or left.shape != right.shape:
            raise CheckError("repeatable", f"output {name!r} has another shape on a second run")
        if has_raw_elements(left):
            unwritten = find_filled_elements(left, fills[0].poison_byte)
            if unwritten.any():
                unwritten &= find_filled_elements(right, fills[1].poison_byte)
            if unwritten.any():
                message = f"output {name!r} is not written at {format_indices(unwritten)}"
                raise CheckError("written", message)

    def _explain_difference(
        self, call: Call, first: KernelRun, fills: Sequence[Fill], difference: str
    ) -> CheckError:
        """Rerun the kernel with one part of the memory changed, to find which part it reads."""
        if self.operator.spec.effect == "collective":
            return CheckError("repeatable", difference)

        def rerun(overrides: Mapping[str, GuardValue]) -> KernelRun:
            inputs = self.make_inputs(call, fills[0].guard_value, None, overrides)
            return self.run_inputs(inputs, call.attrs, fills[0])

        if any(_describe_difference(first, rerun({})) for _ in range(_CONFIRMATION_RUNS)):
            return CheckError("repeatable", difference)
        for name in first.inputs.guards:
            overrides = {name: fills[1].guard_value}
            changed = rerun(overrides)
            if change := _describe_difference(first, changed):
                if _describe_difference(changed, rerun(overrides)):
                    return CheckError("repeatable", difference)
                message = f"{change}, whose guard regions had other values"
                return CheckError("guard", f"the kernel read outside input {name!r}: {message}")
        cause = "it may depend on uninitialised memory, or on an earlier call"
        return CheckError("repeatable", f"{difference}; {cause}")


def _describe_difference(first: KernelRun, second: KernelRun) -> str | None:
    for name, tensor in first.outputs.items():
        left, right = get_storage(tensor), get_storage(second.outputs.get(name))
        if right is None or left.shape != right.shape:
            return f"output {name!r} has another shape on a second run"
        if (differs := find_changed_elements(left, right)).any():
            return f"output {name!r} differs between two runs at {format_indices(differs)}"
    return None


def copy_to_host(tensors: Mapping[str, object]) -> dict[str, HostTensor]:
    return {name: copy_tensor(to_host(tensor)) for name, tensor in tensors.items()}


def _bind_current_scope(kernel: Callable[..., object]) -> Callable[..., object]:
    """Keep the ops that `kernel` itself calls from dispatching to CALLABLE_BACKEND."""
    scope = current_scope()

    @wraps(kernel)
    def run_kernel(*inputs: object, **attrs: object) -> object:
        with enter_scope(scope):
            return kernel(*inputs, **attrs)

    return run_kernel


def format_indices(mask: NDArray) -> str:
    """Return the first index at which `mask` is true, and how many others there are."""
    count = int(np.count_nonzero(mask))
    first = [int(index) for index in np.unravel_index(np.argmax(mask), mask.shape)]
    return f"{first}" + f" and {count - 1} more" * (count > 1)
