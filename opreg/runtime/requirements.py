"""Provides the contiguous or aligned inputs that a kernel declares it needs."""

from collections.abc import Sequence
from functools import update_wrapper
from typing import Any, NamedTuple

from opreg.device.backend import Kernel
from opreg.device.tensors import get_array_family
from opreg.model.spec import OpSpec
from opreg.numerics.formatted import get_storage, map_storage
from opreg.runtime.allocation import allocate_array
from opreg.support.arguments import flatten_arguments, map_argument
from opreg.support.errors import BackendError
from opreg.support.messages import truncate_repr

MAX_ALIGNMENT_BYTES = 2**21


class LayoutRequirements(NamedTuple):
    """What a kernel needs of its inputs.

    Attributes:
        contiguous: Whether they must be row-major and without gaps.
        alignment: A number of bytes that must divide the address of their first element.
    """

    contiguous: bool = False
    alignment: int = 1

    def provide_array(self, array: Any) -> Any:
        """Return `array` if it is known to meet the requirements, and otherwise a copy."""
        arrays = get_array_family(array)
        if arrays is None or 0 in array.shape:
            return array
        if (layout := arrays.get_layout(array)) is None:
            return arrays.copy(array)
        if layout.address % self.alignment == 0 and (layout.is_contiguous or not self.contiguous):
            return array
        copy = allocate_array(layout.shape, arrays.dtype_name(array.dtype), array, self.alignment)
        arrays.write(copy, array)
        return copy


def apply_requirements(
    spec: OpSpec, kernel: Kernel, contiguous: bool = False, alignment: int | None = None
) -> Kernel:
    """Return a kernel that provides the declared layout, or `kernel` if nothing is declared.

    Raises:
        BackendError: `contiguous` or `alignment` is invalid.
    """
    if not isinstance(contiguous, bool):
        actual = truncate_repr(contiguous)
        raise BackendError(f"{spec.name}: contiguous must be True or False, got {actual}")
    alignment = 1 if alignment is None else alignment
    is_in_range = type(alignment) is int and 0 < alignment <= MAX_ALIGNMENT_BYTES
    if not is_in_range or alignment.bit_count() != 1:
        raise BackendError(
            f"{spec.name}: alignment must be a power of 2 of at most {MAX_ALIGNMENT_BYTES} bytes, "
            f"got {truncate_repr(alignment)}"
        )
    if not contiguous and alignment == 1:
        return kernel
    requirements = LayoutRequirements(contiguous, alignment)
    return LayoutAdapter(kernel, requirements, tuple(spec.refs.values()))


class LayoutAdapter:
    """A kernel that copies the inputs that miss `requirements`, and writes the refs back.

    It has the signature and the attributes, such as `checks_values`, of the kernel that it wraps.
    """

    def __init__(
        self, kernel: Kernel, requirements: LayoutRequirements, ref_indices: Sequence[int]
    ) -> None:
        self._kernel, self.requirements, self._ref_indices = kernel, requirements, ref_indices
        update_wrapper(self, kernel, updated=())

    def __getattr__(self, name: str) -> object:
        return getattr(self._kernel, name)

    def __reduce__(self) -> tuple[object, ...]:
        return LayoutAdapter, (self._kernel, self.requirements, self._ref_indices)

    def __call__(self, /, *inputs: object, **keywords: object) -> object:
        arguments = [map_argument(self._provide_tensor, argument) for argument in inputs]
        if not self._ref_indices:
            return self._kernel(*arguments, **keywords)
        refs = flatten_arguments(inputs[index] for index in self._ref_indices)
        provided = flatten_arguments(arguments[index] for index in self._ref_indices)
        copies = [
            _RefCopy(ref, copy, getattr(get_storage(copy), "grad_fn", None))
            for ref, copy in zip(refs, provided, strict=True)
            if copy is not ref
        ]
        results = self._kernel(*arguments, **keywords)
        if not copies:
            return results
        for copy in copies:
            copy.write_back()
        return _restore_refs(results, {id(copy.copy): copy.ref for copy in copies})

    def _provide_tensor(self, tensor: object) -> object:
        array = get_storage(tensor)
        provided = self.requirements.provide_array(array)
        return tensor if provided is array else map_storage(lambda _: provided, tensor)


class _RefCopy(NamedTuple):
    ref: object
    copy: object
    history: object
    """The autograd node of `copy` before the call, or None."""

    def write_back(self) -> None:
        source = get_storage(self.copy)
        # Recording this copy after a write that autograd missed would give the identity's gradient.
        if self.history is not None and source.grad_fn is self.history:
            source = source.detach()
        arrays = get_array_family(source)
        assert arrays is not None
        arrays.write(get_storage(self.ref), source)


def _restore_refs(results: object, refs_by_copy: dict[int, object]) -> object:
    if isinstance(results, tuple | list):
        return tuple(_restore_refs(result, refs_by_copy) for result in results)
    return refs_by_copy.get(id(results), results)
