"""Builds tensors inside guard regions on a device, and finds the writes to those regions."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from opreg.device.arrays import Arrays
from opreg.device.tensors import get_array_family
from opreg.model.dtypes import DTYPES, get_dtype_name
from opreg.numerics.storage import NDArray, numpy_dtype
from opreg.runtime.allocation import allocate_host_array
from opreg.support.errors import UnsupportedError
from opreg.testing.cases.layouts import MAX_SPARSE_ROWS, Layout, has_raw_elements

_ALIGNMENT_BYTES = 512  # That of torch's CUDA allocator.
_GUARD_ROWS = 128  # A tile of rows without a mask stays inside the guard.
_MIN_GUARD_BYTES, _MAX_TILE_GUARD_BYTES, _MAX_GUARD_BYTES = 4096, 2**16, 2**22
_MIN_SPARSE_GAP_BYTES = 2**20
_MAX_GAP_BYTES = 2**30
_MAX_GUARDED_ALLOCATIONS = 64
_MAX_GUARDED_BYTES = 2**28

type GuardValue = Literal["NaN", "positive", "negative"]


class Fill(NamedTuple):
    """What memory contains where a kernel must not read, in one run.

    Attributes:
        poison_byte: The byte in new, uninitialised arrays.
        guard_value: The kind of value in guard regions.
    """

    poison_byte: int
    guard_value: GuardValue


@cache
def get_guard_byte(dtype: np.dtype[Any], value: GuardValue, is_written: bool) -> int:
    """Return the byte with which to fill the guards of a tensor.

    A finite float is large enough to win a maximum, and small enough that an addition changes it.
    Tensors that the kernel writes get other values, so that a copy between guards is visible.
    """
    name = get_dtype_name(dtype)
    if name == "bool" and not is_written:
        return int(value == "NaN")
    if value == "NaN":
        return 0xFF
    byte = 0x5A
    if DTYPES[name].kind in ("float", "complex") and dtype.itemsize > 1:
        byte = 0x52 if name in ("float16", "complex32") else 0x42
    return (byte + is_written) | (0x80 if value == "negative" else 0)


class _Geometry(NamedTuple):
    """The memory of a guarded tensor, as equally spaced segments. All sizes are in elements.

    A tensor with a huge stride has one segment for each index of that dim, and others have one.
    The image is the concatenation of the segments.
    """

    segment_count: int
    segment_size: int
    segment_stride: int
    start: int
    """The index of the tensor's first element in the first segment."""
    image_strides: tuple[int, ...]


def _compute_geometry(shape: Sequence[int], layout: Layout, item_size: int) -> _Geometry:
    strides = layout.strides
    extents = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    axes = [axis for axis, extent in enumerate(extents) if extent]
    outer_axis = max(axes, key=strides.__getitem__, default=None)
    span = sum(map(abs, extents)) + 1 if math.prod(shape) else 0
    count, outer_stride = 1, 0 if outer_axis is None else strides[outer_axis]
    row_bytes = (shape[-1] if shape else 1) * item_size
    guard_bytes = min(_GUARD_ROWS * row_bytes, _MAX_TILE_GUARD_BYTES)
    guard_bytes = min(max(guard_bytes, outer_stride * item_size, row_bytes), _MAX_GUARD_BYTES)
    if outer_axis is not None and outer_stride > 0 and shape[outer_axis] <= MAX_SPARSE_ROWS:
        inner_span = span - extents[outer_axis]
        if (outer_stride - inner_span) * item_size >= _MIN_SPARSE_GAP_BYTES:
            count, span, guard_bytes = shape[outer_axis], inner_span, 0
    guard = -(-max(guard_bytes, _MIN_GUARD_BYTES) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    guard //= item_size
    size = 2 * guard + layout.offset + span
    if (count * size - math.prod(shape)) * item_size > _MAX_GAP_BYTES:
        raise UnsupportedError(f"the gaps of strides {list(strides)} need more than 1 GiB")
    start = guard + layout.offset - sum(extent for extent in extents if extent < 0)
    if count > 1:
        strides = tuple(size if axis == outer_axis else item for axis, item in enumerate(strides))
    return _Geometry(count, size, outer_stride if count > 1 else size, start, strides)


class GuardedTensor:
    """A tensor on a device, with a known byte before it, after it and in its gaps.

    Args:
        arrays: The family of the tensor. Without views, it gets what `from_host` makes of one.
        like: An array on the device, or None.
        values: The elements.
        layout: Where they are.
        guard_byte: The byte in the guard regions.

    Raises:
        UnsupportedError: The family has no such dtype or layout, or not enough memory.
    """

    def __init__(
        self, arrays: Arrays, like: object, values: NDArray, layout: Layout, guard_byte: int
    ) -> None:
        self._arrays, self._like, self._guard_byte = arrays, like, guard_byte
        self._shape, self._dtype = values.shape, values.dtype
        self._geometry = geometry = _compute_geometry(values.shape, layout, values.itemsize)
        self._is_dense = layout.strides == Layout.make_contiguous(values.shape).strides
        image = self._make_image(values)
        self._segments: Any = None
        if not arrays.has_views:
            self._host_image = image
            self.tensor = arrays.from_host(self._view_elements(image), like)
        elif geometry.segment_count == 1:
            self._segments = arrays.from_host(image, like)
            self.tensor = arrays.make_view(
                self._segments, values.shape, layout.strides, geometry.start
            )
        else:
            self.tensor = self._make_sparse_tensor(image, layout)

    def _make_image(self, values: NDArray) -> NDArray:
        count, size = self._geometry.segment_count, self._geometry.segment_size
        image = allocate_host_array((count * size,), values.dtype, _ALIGNMENT_BYTES)
        for region in self._get_guard_regions(image):
            region.fill(self._guard_byte)
        _view_bits(self._view_elements(image))[...] = _view_bits(values)
        return image

    def _make_sparse_tensor(self, image: NDArray, layout: Layout) -> object:
        arrays, (count, size, stride, start, _) = self._arrays, self._geometry
        span, dtype = (count - 1) * stride + size, get_dtype_name(self._dtype)
        # An offset that wraps to a negative int32 then gives a wrong result, and not a crash.
        margin = 2**31 if span >= 2**31 else 2**31 // self._dtype.itemsize
        try:
            buffer = arrays.reserve_buffer(margin + span, dtype, self._like)
        except UnsupportedError:
            margin, buffer = 0, arrays.reserve_buffer(span, dtype, self._like)
        self._segments = arrays.make_view(buffer, (count, size), (stride, 1), margin)
        arrays.write(self._segments, arrays.from_host(image.reshape(count, size), self._like))
        return arrays.make_view(buffer, self._shape, layout.strides, margin + start)

    def _view_elements(self, image: NDArray) -> NDArray:
        return _view_image(image, self._shape, self._geometry)

    def _get_guard_regions(self, image: NDArray) -> list[NDArray]:
        """Return the bytes around a dense tensor, or else all bytes of `image`."""
        data = image.view(np.uint8)
        if not self._is_dense:
            return [data]
        start = self._geometry.start * image.itemsize
        return [data[:start], data[start + math.prod(self._shape) * image.itemsize :]]

    def describe_guard_write(self) -> str | None:
        """Return where a guard region was written, such as "at offset -8 ...", or None."""
        if self._segments is None:
            image = self._host_image
        else:
            image = np.ascontiguousarray(self._arrays.to_host(self._segments)).reshape(-1)
        byte = self._guard_byte
        if self._is_dense and not any(
            map(np.any, (r != byte for r in self._get_guard_regions(image)))
        ):
            return None
        is_changed = _view_bits(image) != _fill_bits(image.dtype, byte)
        self._view_elements(is_changed)[...] = False
        if not is_changed.any():
            return None
        indices = np.flatnonzero(is_changed)
        segment, index = divmod(int(indices[0]), self._geometry.segment_size)
        offset = segment * self._geometry.segment_stride + index - self._geometry.start
        side = "before its start" if offset < 0 else "past its end"
        if offset >= 0 and indices[0] < self._get_last_image_index():
            side = "in a gap between its elements"
        more = f", and at {indices.size - 1} more" * (indices.size > 1)
        return f"at element offset {offset} ({side}){more}"

    def _get_last_image_index(self) -> int:
        pairs = zip(self._shape, self._geometry.image_strides, strict=True)
        return self._geometry.start + sum(max((size - 1) * stride, 0) for size, stride in pairs)


def _view_image(image: NDArray, shape: tuple[int, ...], geometry: _Geometry) -> NDArray:
    size = image.itemsize
    strides = tuple(stride * size for stride in geometry.image_strides)
    return np.ndarray(shape, image.dtype, image.view(np.uint8), geometry.start * size, strides)


def _view_bits(array: NDArray) -> NDArray:
    """View each element as an unsigned integer, or as raw bytes if there is none of its size."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}")


def _fill_bits(dtype: np.dtype[Any], byte: int) -> NDArray:
    return _view_bits(np.full(dtype.itemsize, byte, np.uint8).view(dtype)).reshape(())


def find_changed_elements(left: NDArray, right: NDArray) -> NDArray:
    """Return a mask of the elements that differ in any bit."""
    if not has_raw_elements(left):
        return np.asarray(left != right)
    return np.asarray(_view_bits(left) != _view_bits(right))


def find_filled_elements(array: NDArray, byte: int) -> NDArray:
    """Return a mask of the elements of which every byte is `byte`."""
    return np.asarray(_view_bits(array) == _fill_bits(array.dtype, byte))


def compute_stored_values(values: NDArray, layout: Layout) -> NDArray:
    """Return what a tensor in `layout` holds after `values` are written, if its indices overlap."""
    geometry = _compute_geometry(values.shape, layout, values.itemsize)
    image = np.empty(geometry.segment_count * geometry.segment_size, values.dtype)
    view = _view_image(image, values.shape, geometry)
    view[...] = values
    return view.copy()


class AllocationGuard:
    """The `AllocationHook` of one run: poisons a kernel's new arrays, and guards them."""

    def __init__(self, fill: Fill) -> None:
        self._fill = fill
        self.allocations: list[GuardedTensor] = []
        self._addresses: set[int] = set()
        self._guarded_bytes = 0
        self._is_running = False

    def __call__(self, array: Any, is_initialized: bool) -> Any:
        if self._is_running or (arrays := get_array_family(array)) is None:
            return array
        try:
            dtype_name = arrays.dtype_name(array.dtype)
        except ValueError:
            return array
        if DTYPES[dtype_name].kind in ("string", "opaque"):
            return array
        if type(array) is np.ndarray and array.dtype != numpy_dtype(dtype_name):
            return array  # A record whose field only has the name of a dtype.
        self._is_running = True
        try:
            return self._replace_array(arrays, array, numpy_dtype(dtype_name), is_initialized)
        finally:
            self._is_running = False

    def _replace_array(
        self, arrays: Arrays, array: Any, dtype: np.dtype[Any], is_initialized: bool
    ) -> Any:
        shape, memory = tuple(array.shape), arrays.get_layout(array)
        layout = Layout.make_contiguous(shape)
        if memory is not None and 0 not in shape:
            if memory.address in self._addresses:  # `opreg.empty` called `torch.empty`.
                return array
            layout = Layout(tuple(stride // dtype.itemsize for stride in memory.strides))
        if layout.may_repeat_elements(shape):
            return array
        poison = np.broadcast_to(_fill_bits(dtype, self._fill.poison_byte).view(dtype), shape)
        byte_count = math.prod(shape) * dtype.itemsize
        if (
            len(self.allocations) == _MAX_GUARDED_ALLOCATIONS
            or self._guarded_bytes + byte_count > _MAX_GUARDED_BYTES
        ):
            if not is_initialized:
                arrays.write(array, repeat_array(arrays, array, poison))
            return array
        self._guarded_bytes += byte_count
        # Unlike NaN, a finite value shows a NaN that is copied from the guard of an input.
        guard_value = "negative" if self._fill.guard_value == "positive" else "positive"
        guard_byte = get_guard_byte(dtype, guard_value, True)
        values = arrays.to_host(array) if is_initialized else poison
        guarded = GuardedTensor(arrays, array, values, layout, guard_byte)
        self.allocations.append(guarded)
        if memory := arrays.get_layout(guarded.tensor):
            self._addresses.add(memory.address)
        return guarded.tensor


def repeat_array(arrays: Arrays, like: object, view: NDArray) -> Any:
    """Convert a broadcast NumPy view to `arrays`, copying each distinct element once if it can."""
    if not arrays.has_views:
        return arrays.from_host(view.copy(), like)
    block = view[(*(slice(None) if stride else slice(1) for stride in view.strides), ...)]
    pairs = zip(Layout.make_contiguous(block.shape).strides, view.strides, strict=True)
    strides = tuple(stride if view_stride else 0 for stride, view_stride in pairs)
    return arrays.make_view(arrays.from_host(block.flatten(), like), view.shape, strides, 0)
