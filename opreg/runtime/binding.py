"""Bindings and plans: the cached outcome of checking a call and selecting its kernel."""

# The first call of an op does not need these (PEP 810; Python 3.12 imports them eagerly).
__lazy_modules__ = ["opreg.graph.node_types", "opreg.runtime.agreement"]

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

from opreg.device.arrays import CallSite
from opreg.device.backend import (
    REFERENCE,
    ArrayOwner,
    Backend,
    Kernel,
    find_array_owner,
    find_backend,
)
from opreg.device.tensors import get_tensor_type, to_host
from opreg.graph.node_types import check_type_kind
from opreg.graph.scope import Scope, current_scope
from opreg.infer.checker import Checker, ResolvedCall
from opreg.infer.selection import OutputTypeSelection
from opreg.infer.validity import ElementBounds, find_element_violation
from opreg.model.dims import UNKNOWN
from opreg.model.dtypes import DTYPES
from opreg.model.formats import ND
from opreg.model.ir_types import Opaque, Undefined
from opreg.model.limits import INT64_MAX
from opreg.model.signature import Signature
from opreg.model.spec import Port
from opreg.model.tensor_type import format_shape
from opreg.numerics.cast import widen_array
from opreg.numerics.formatted import get_storage, to_format
from opreg.numerics.storage import numpy_dtype
from opreg.runtime.adapter import Conversion, KernelAdapter, takes_device_tensors
from opreg.runtime.agreement import wrap_collective_kernel
from opreg.runtime.cache_keys import CacheKey
from opreg.runtime.inputs import get_input_types
from opreg.runtime.kernels import (
    INPUT_FORMATS,
    INPUT_TYPES,
    OUTPUT_TYPES,
    check_kernel_signature,
    find_kernel,
)
from opreg.runtime.results import ResultChecker
from opreg.runtime.torch_state import is_being_captured
from opreg.support.arguments import (
    flatten_argument,
    flatten_arguments,
    map_argument,
    pack_results,
    unpack_results,
)
from opreg.support.errors import OpregError, UnsupportedError
from opreg.support.messages import join_words

if TYPE_CHECKING:
    from opreg.runtime.gradients import Backward

# The system may grant a larger allocation, and then kill the process that fills it.
_PHYSICAL_MEMORY_BYTES = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else INT64_MAX
)


class OperatorState(Protocol):
    """What bindings and their call hooks use of an `Operator`."""

    kernels: dict[str, Kernel]

    @property
    def signature(self) -> Signature: ...

    def get_checker(self, target: str | None) -> Checker: ...

    def get_backward(self) -> "Backward | None": ...

    def needs_dispatcher(self, inputs: Sequence[object]) -> bool: ...

    def dispatch_call(self, inputs: Sequence[object], keywords: Sequence[object]) -> object: ...


class Plan:
    """All that is needed to run the calls that have one key; see Note [plan cache keys]."""

    __slots__ = ("binding", "kernel", "launch_values", "output_shapes")

    binding: "Binding"
    kernel: Kernel
    """The backend's kernel, wrapped in the conversions and value checks that it needs."""
    output_shapes: tuple[object, ...]
    launch_values: tuple[object, ...]
    """What the generated code unpacks in one instruction: the kernel, `CallHook.is_needed` or None,
    the attrs, and then the dtypes and shapes that its result guard accepts."""

    @property
    def backend_name(self) -> str:
        return self.binding.backend.name

    def has_static_types(self) -> bool:
        """Return whether the results of every call with this plan have the same types."""
        return self.binding.has_static_types(self.output_shapes)

    def run_with_hook(self, inputs: Sequence[object]) -> object:
        """Run the kernel and check its results inside the binding's call hook."""
        hook = self.binding.hook
        assert hook is not None
        return pack_results(hook.run_call(self, inputs))

    def __call__(self, inputs: Sequence[object]) -> Sequence[object]:
        """Run the kernel without the call hook, and return one checked result per output."""
        return unpack_results(self.output_shapes, self.run_without_hook(inputs))

    def run_without_hook(self, inputs: Sequence[object]) -> object:
        """Return the kernel's checked results: bare, or as a tuple."""
        binding = self.binding
        try:
            returned = self.kernel(*inputs, **binding.kernel_attrs)
        except Exception as error:
            binding.raise_kernel_error(error)
        return binding.results.finish_call(returned, inputs, self.output_shapes)


class DispatcherPlan(Plan):
    """The plan of one call that becomes a torch op. It has no binding, and is never cached."""

    __slots__ = ("_keywords", "_operator")

    def __init__(self, operator: OperatorState, keywords: Sequence[object]) -> None:
        self._operator, self._keywords = operator, keywords
        output_count = len(operator.get_checker(None).spec.outputs)
        unused_count = operator.signature.kernel_keyword_count + 2 * output_count
        self.launch_values = (None, lambda *_: True, *[None] * unused_count)

    @property
    def backend_name(self) -> str:
        return current_scope().backend or "torch"

    def has_static_types(self) -> bool:
        return False

    def run_with_hook(self, inputs: Sequence[object]) -> object:
        return self._operator.dispatch_call(inputs, self._keywords)


class Binding:
    """The kernel for one combination of scope, array types, dtypes, formats and attrs."""

    def __init__(
        self,
        operator: OperatorState,
        scope: Scope,
        inputs: Sequence[object],
        keywords: Sequence[object],
    ) -> None:
        self.operator, self.scope = operator, scope
        self._checker = checker = operator.get_checker(scope.target)
        spec = checker.spec
        input_types = get_input_types(checker, inputs)
        _check_operands(checker, inputs)
        self._call = ResolvedCall(checker, input_types, keywords)
        self.keyword_values = tuple(self._call.keywords.values())
        owner = _find_input_owner(checker, scope, inputs)
        self.backend, kernel = _select_kernel(checker, operator.kernels, scope, owner.backend)
        self._conversion = conversion = Conversion.from_backend(spec, self.backend, owner.arrays)
        if conversion.widens_dtypes:
            self._check_output_dtypes_are_determined()
        self.results = ResultChecker(self._call, self.backend.name, conversion)
        attrs = list(self._call.keywords.items())[: checker.signature.kernel_keyword_count]
        self.kernel_attrs = dict(attrs)

        try:
            extra_names = check_kernel_signature(kernel, checker.signature)
        except ValueError as error:
            raise self.results.make_backend_error(f"the kernel {error}") from None
        self._passes_output_types = OUTPUT_TYPES in extra_names
        restricts_values = any(port.valid for port in spec.inputs)
        self._checks_values = restricts_values and not getattr(kernel, "checks_values", False)
        self._checks_output_size = conversion.is_reference
        self._item_sizes = [
            max((DTYPES[selection.dtypes[0]].bits or 8) // 8, 1)
            for selection in self._call.output_selections
        ]
        self._kernel = self._wrap_kernel(kernel, extra_names, input_types)

        site = CallSite(
            spec,
            self.results.description,
            kernel,
            inputs,
            self.kernel_attrs,
            conversion.changes_family,
        )
        self.hook = owner.arrays.make_call_hook(site)
        if self.hook is None and conversion.changes_family:
            self.hook = conversion.kernel_arrays.make_call_hook(site)
        self._launch_values = (
            self._kernel,
            None if self.hook is None else self.hook.is_needed,
            *self.kernel_attrs.values(),
            *map(self._get_guard_dtype, self._call.output_selections),
        )

    def _check_output_dtypes_are_determined(self) -> None:
        """Refuse an open output dtype: a reference's widened result cannot determine it."""
        for index, keyword in self._checker.signature.dtype_keywords.items():
            dtypes = self._call.output_selections[index].dtypes
            if len(dtypes) > 1:
                name = self._checker.spec.outputs[index].name
                options = join_words(dtypes) if len(dtypes) < len(DTYPES) else "any dtype"
                raise self._checker.make_call_error(
                    f"output {name!r} could be {options}; pick one with {keyword}=..., "
                    "or tie it to an input with a type variable"
                )

    def _wrap_kernel(
        self, kernel: Kernel, extra_names: Sequence[str], input_types: Sequence[object]
    ) -> Kernel:
        """Add the steps that do not depend on shapes: extra keywords, agreement and conversion."""
        spec, tensor_types = self._checker.spec, flatten_arguments(input_types)
        formats = tuple(map_argument(lambda type_: type_.format, group) for group in input_types)
        available = {INPUT_FORMATS: formats, INPUT_TYPES: input_types, **self._call.keywords}
        if requested := {name: available[name] for name in extra_names if name in available}:
            kernel = partial(kernel, **requested)
        if spec.effect == "collective":
            kernel = wrap_collective_kernel(
                kernel, spec.qualified_name, [type_.dtype for type_ in tensor_types]
            )
        converts_inputs = any(map(self._conversion.changes_tensor, tensor_types))
        if converts_inputs or spec.refs:
            adapter = KernelAdapter(self._checker, kernel, self._conversion, converts_inputs)
            return adapter.call_kernel
        return kernel

    def _get_guard_dtype(self, selection: OutputTypeSelection) -> object:
        """Return the dtype with which a NumPy result needs no `finish_call`, or None."""
        conversion = self._conversion
        is_numpy = conversion.caller_arrays is find_backend(REFERENCE).arrays
        is_plain = len(selection.dtypes) == 1 and selection.format == ND
        if conversion.changes_family or not is_numpy or not is_plain:
            return None
        (dtype,) = selection.dtypes
        return None if DTYPES[dtype].kind == "opaque" else numpy_dtype(dtype)

    def make_plan(self, rule_arguments: CacheKey) -> Plan:
        """Check the input shapes and values in `rule_arguments`, and plan calls that have them."""
        shapes = self._call.infer_shapes(rule_arguments)
        if self._checks_output_size:
            self._check_output_size(shapes)
        kernel, launch_values = self._kernel, self._launch_values
        if self._passes_output_types or self._checks_values:
            if self._passes_output_types:
                kernel = partial(
                    kernel, output_types=_pack_types(self._call.make_output_types(shapes))
                )
            if self._checks_values:
                kernel = partial(
                    self._run_if_valid, kernel, self._call.compute_element_bounds(rule_arguments)
                )
            launch_values = (kernel, *launch_values[1:])
        plan = Plan()  # An __init__ would add a frame to every call with a new shape.
        plan.binding = self
        plan.kernel = kernel
        plan.output_shapes = shapes
        plan.launch_values = launch_values + shapes
        return plan

    def _run_if_valid(
        self,
        kernel: Kernel,
        bounds: Sequence[Sequence[ElementBounds] | None],
        /,
        *inputs: object,
        **keywords: object,
    ) -> object:
        ports = self._checker.spec.inputs
        for port, argument, port_bounds in zip(ports, inputs, bounds, strict=True):
            for tensor, limits in zip(flatten_argument(argument), port_bounds or (), strict=False):
                if is_being_captured(tensor):
                    continue
                if reason := find_element_violation(
                    port, widen_array(to_format(to_host(tensor), ND)), limits
                ):
                    raise self._checker.make_call_error(f"input {port.name!r} {reason}")
        return kernel(*inputs, **keywords)

    def _check_output_size(self, shapes: Sequence[object]) -> None:
        total_bytes = 0
        ports = self._checker.spec.outputs
        for port, item_size, group in zip(ports, self._item_sizes, shapes, strict=True):
            for shape in group if port.kind == "dynamic" and type(group) is tuple else (group,):
                if type(shape) is tuple and type(size := math.prod(shape)) is int:
                    total_bytes += size * item_size
                    # NumPy also refuses an empty array whose other dims overflow.
                    overflows = not size and math.prod(filter(None, shape)) * item_size > INT64_MAX
                    if total_bytes > _PHYSICAL_MEMORY_BYTES or overflows:
                        raise self._checker.make_call_error(
                            f"output {port.name!r} of shape {format_shape(shape)} is too large to "
                            "allocate"
                        )

    def has_static_types(self, shapes: Sequence[object]) -> bool:
        """Return whether `shapes` and this binding determine the type of every result."""
        if UNKNOWN in shapes:
            return False
        types = flatten_arguments(self._call.make_output_types(shapes))
        outputs = self._checker.spec.outputs
        may_be_absent = any(port.kind == "optional" or port.undefined for port in outputs)
        return not may_be_absent and all(type_.is_static for type_ in types)

    def raise_kernel_error(self, error: Exception) -> NoReturn:
        """Raise an opreg error that names the op, for an exception from the kernel."""
        title = self._checker.title
        if self._conversion.kernel_arrays.is_out_of_memory(error):
            raise self._checker.make_call_error(
                f"the result is too large to allocate: {error}"
            ) from error
        if not isinstance(error, OpregError):
            reason = f"the kernel raised {type(error).__name__}: {error}"
            raise self.results.make_backend_error(reason) from error
        if len(error.args) == 1 and isinstance(message := error.args[0], str):
            error.args = (message if message.startswith(f"{title}:") else f"{title}: {message}",)
        raise error


def _pack_types(types: Sequence[object]) -> object:
    return types[0] if len(types) == 1 else tuple(types)


def _check_operands(checker: Checker, inputs: Sequence[object]) -> None:
    spec = checker.spec
    if spec.parents or "terminator" in spec.traits:
        parent = join_words(spec.parents) if spec.parents else "a block"
        raise checker.make_call_error(f"it cannot run by itself, but only in {parent}")
    for port, argument in zip(spec.inputs, inputs, strict=True):
        for tensor in flatten_argument(argument):
            if isinstance(tensor, Undefined) and not port.undefined:
                raise checker.make_call_error(f"input {port.name!r} is undefined: {tensor.reason}")
            if "." in port.holds:
                check_type_kind(checker, "input", port, get_tensor_type(tensor))


def _find_input_owner(checker: Checker, scope: Scope, inputs: Sequence[object]) -> ArrayOwner:
    """Return the owner of the inputs' array type or, without device tensors, the scope's."""
    array_types: list[tuple[Port, type]] = [
        (port, type(get_storage(tensor)))
        for port, argument in zip(checker.spec.inputs, inputs, strict=True)
        for tensor in flatten_argument(argument)
    ]
    device_types: set[type] = {
        array_type
        for port, array_type in array_types
        if takes_device_tensors(port) and not issubclass(array_type, Opaque)
    }
    owners = set(map(find_array_owner, device_types))
    if len(owners) > 1:
        actual = [f"{port.name} is {array_type.__name__}" for port, array_type in array_types]
        raise checker.make_call_error(f"the inputs mix array types: {join_words(actual, 'and')}")
    if owners and (owner := owners.pop()):
        return owner
    backend = find_backend(scope.backend or REFERENCE)
    arrays = backend.arrays or find_backend(REFERENCE).arrays
    assert arrays is not None
    return ArrayOwner(backend, arrays)


def _select_kernel(
    checker: Checker, registered_kernels: Mapping[str, Kernel], scope: Scope, owner: Backend
) -> tuple[Backend, Kernel]:
    """Return the first of the selected backend and its fallbacks to have a kernel, and that."""
    name = scope.backend or owner.name
    for backend in map(find_backend, [name, *scope.fallback]):
        if kernel := find_kernel(checker, registered_kernels, backend):
            return backend, kernel
    if backend.name == REFERENCE:
        remedy = "name a 'reference' in its definition, or add one with op.kernel('numpy')"
    else:
        remedy = f"add one with op.kernel({name!r}), or pass fallback=True to opreg.backend"
    raise UnsupportedError(f"{checker.title}: backend {name!r} has no kernel for it; {remedy}")
