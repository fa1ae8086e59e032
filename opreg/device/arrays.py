"""The protocol through which opreg handles the arrays of one library or device."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from opreg.model.dtypes import get_dtype_name
from opreg.model.spec import OpSpec
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.support.errors import CallError, UnsupportedError

type AllocationHook = Callable[[Any, bool], Any]
"""Takes a new array and whether it is initialised, and returns the array to use in its place."""


class MemoryLayout(NamedTuple):
    """Where the elements of a strided array are. All sizes but `shape` are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements are in row-major order without gaps. Dims of size 1 are ignored."""
        expected_stride = self.item_size
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected_stride:
                return 0 in self.shape
            expected_stride *= size
        return True


class CallSite(NamedTuple):
    """What a `CallHook` knows of the calls that it intercepts."""

    spec: OpSpec
    description: str
    """The op and the backend, for error messages."""
    kernel: Callable[..., object]
    """The kernel as it was registered."""
    example_inputs: Sequence[object]
    """The first call's inputs. Later ones have the same array types, dtypes and formats."""
    attrs: Mapping[str, object]
    changes_family: bool
    """Whether the kernel's arrays are of another family than the caller's."""


class CallHook(Protocol):
    """Intercepts the calls on which an array library's global state or autograd has an effect."""

    is_needed: Callable[..., bool]
    """Takes the inputs, one per port, and returns whether the call must go through `run_call`."""

    def run_call(
        self, run_kernel: Callable[[Sequence[object]], Sequence[object]], inputs: Sequence[object]
    ) -> Sequence[object]:
        """Return one result per output port. `run_kernel` maps inputs to checked results."""


class Arrays(abc.ABC):
    """One family of arrays, such as NumPy's or torch's.

    Each array has a hashable `dtype`, and a `shape` that is a tuple. A subclass implements
    `accepts`, `to_host`, `from_host` and `write`.
    """

    @abc.abstractmethod
    def accepts(self, array_type: type) -> bool:
        """Return whether instances of `array_type` belong to this family."""

    @abc.abstractmethod
    def to_host(self, array: Any) -> NDArray:
        """Return the elements of `array` as a NumPy array, which may share its memory."""

    @abc.abstractmethod
    def from_host(self, array: NDArray, like: Any = None) -> Any:
        """Convert a NumPy array to this family.

        Args:
            array: The NumPy array.
            like: An array whose device the result is on; None for the default device.

        Returns:
            An array of this family, which may share the memory of `array`.

        Raises:
            UnsupportedError: The family has no such dtype.
        """

    @abc.abstractmethod
    def write(self, destination: Any, source: Any) -> None:
        """Copy the elements of `source` into `destination`, of the same shape and dtype."""

    def dtype_name(self, dtype: object) -> str:
        """Return opreg's name for an array's `dtype`.

        Raises:
            ValueError: opreg has no such dtype.
        """
        return get_dtype_name(dtype)

    def empty(self, shape: tuple[int, ...], dtype: str, like: object = None) -> Any:
        """Allocate an uninitialised array of `shape` and `dtype` on the device of `like`."""
        return self.from_host(np.empty(shape, numpy_dtype(dtype)), like)

    def copy(self, array: Any) -> Any:
        """Return a row-major copy of `array` on the same device."""
        return self.from_host(self.to_host(array).copy(), array)

    def memory(self, array: Any) -> Hashable | None:
        """Identify the allocation of `array`. Override this if the family has views.

        Returns:
            A key that is equal for arrays that may share memory, or None if it is not known.
        """
        return id(array)

    def get_layout(self, array: Any) -> MemoryLayout | None:
        """Return the address and strides of `array`, or None if they are not known.

        With None, any two arrays that have the same `memory` count as overlapping.
        """
        return None

    def make_view(
        self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        """Return a view of `buffer`. Conformance builds its layouts and guard regions with this.

        Args:
            buffer: A contiguous array of one dim.
            shape: The shape of the view.
            strides: Its strides, in elements.
            offset: The index in `buffer` of its first element.

        Raises:
            UnsupportedError: The family has no such view, so no caller could pass one.
        """
        raise UnsupportedError(f"{type(self).__name__} does not implement make_view")

    @property
    def has_views(self) -> bool:
        """Whether the family implements `make_view`."""
        return type(self).make_view is not Arrays.make_view

    def reserve_buffer(self, count: int, dtype: str, like: object = None) -> Any:
        """Allocate `count` elements in one dim, of which only a few pages will be accessed.

        Raises:
            UnsupportedError: The device has not enough memory or address space.
        """
        if count * numpy_dtype(dtype).itemsize > self.get_free_bytes(like) // 2:
            raise UnsupportedError(
                "offsets past 2^31 need more than half of the free memory that "
                f"{type(self).__name__}.get_free_bytes reports"
            )
        return self.empty((count,), dtype, like)

    def get_free_bytes(self, like: object = None) -> int:
        """Return how much memory is free on the device of `like`, or 0 if that is not known."""
        return 0

    def is_on_host(self, like: object = None) -> bool:
        """Return whether the device of `like` is known to be the CPU."""
        return False

    def find_device(self, name: str) -> Any:
        """Return an array on the device `name`, to pass as `like`.

        Raises:
            CallError: There is no such device.
        """
        raise CallError(f"cannot select device {name!r}: {type(self).__name__} has only one device")

    def intercept_allocations(self, hook: AllocationHook) -> AbstractContextManager[object]:
        """Return a context in which the arrays that a kernel allocates pass through `hook`."""
        return nullcontext()

    def use_side_stream(self, like: object = None) -> AbstractContextManager[object]:
        """Return a context whose current stream is not the default one, and whose exit waits."""
        return nullcontext()

    def delay_stream(self, like: object, seconds: float, *, default: bool = False) -> bool:
        """Enqueue a delay on the current stream, or the default one. Return False if none exist."""
        return False

    def get_write_error(self, array: Any) -> str | None:
        """Return why `array` cannot be updated in place, such as "is read-only", or None."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        """Return whether `error`, raised by a kernel, reports a failed allocation."""
        return isinstance(error, MemoryError)

    def make_call_hook(self, site: CallSite) -> CallHook | None:
        """Return the hook for the calls that `site` describes, or None if they need none."""
        return None

    def block_gradients(
        self,
        description: str,
        inputs: Sequence[object],
        outputs: Sequence[object],
        mutated: Sequence[object],
    ) -> list[object]:
        """Return `outputs`, changed so that differentiating them by `inputs` raises.

        Only a family with automatic differentiation overrides this.

        Args:
            description: Names the computation in the error message.
            inputs: The inputs of a computation that was not recorded for differentiation.
            outputs: Its outputs.
            mutated: The inputs that it wrote in place.
        """
        return list(outputs)


def get_self_overlap_error(shape: Sequence[int], strides: Sequence[int]) -> str | None:
    """Return the `Arrays.get_write_error` of a broadcast view, or None for any other array."""
    if 0 not in strides or 0 in shape:
        return None
    is_broadcast = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    return "has elements that share memory" if is_broadcast else None


def compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides, in elements, of a row-major array of `shape`."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)
