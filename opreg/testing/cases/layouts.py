"""The memory layouts in which a kernel receives the inputs of a case."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from opreg.device.arrays import compute_contiguous_strides
from opreg.device.tensors import get_named_tensors
from opreg.model.spec import OpSpec
from opreg.model.workload import WorkloadTensor
from opreg.numerics.storage import NDArray
from opreg.runtime.adapter import takes_device_tensors
from opreg.testing.cases.records import Case
from opreg.testing.cases.scenarios import Scenario, SizeRequirements

MAX_SPARSE_ROWS = 1024
"""The most rows of a tensor with a huge stride. Each takes a few pages of memory."""
_MAX_SINGLE_INPUT_PLANS = 8
_SAMPLED_LAYOUTS = ("padded rows", "strided", "permuted", "misaligned")
_SAMPLED_SHARE, _MAX_SAMPLED_ELEMENTS = 0.5, 2**17


class Layout(NamedTuple):
    """Where the elements of one tensor are.

    Attributes:
        strides: The stride of each dim, in elements.
        offset: The distance in elements from an aligned address to the first element.
    """

    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def make_contiguous(cls, shape: Sequence[int], offset: int = 0) -> "Layout":
        return cls(compute_contiguous_strides(shape), offset)

    def may_repeat_elements(self, shape: Sequence[int]) -> bool:
        """Return False if each index has an address of its own."""
        span = 1
        for stride, size in sorted(zip(map(abs, self.strides), shape, strict=True)):
            if size > 1 and stride < span:
                return True
            span += (size - 1) * stride
        return False


type LayoutPlan = Mapping[str, Layout]
"""The layouts of one run, by input name. The other inputs are contiguous and aligned."""


def _iter_padded(array: NDArray) -> Iterator[Layout]:
    """Slice one dim of a wider tensor: a third of it, as in fused QKV, or all but one index."""
    for axis in range(1, array.ndim):
        size = array.shape[axis]
        for padded_size in (3 * size, size + 1):
            yield Layout.make_contiguous(
                (*array.shape[:axis], padded_size, *array.shape[axis + 1 :])
            )


def _iter_stepped(array: NDArray) -> Iterator[Layout]:
    """Take every second element of the last dim."""
    if array.ndim:
        yield Layout(tuple(2 * stride for stride in compute_contiguous_strides(array.shape)))


def _iter_permuted(array: NDArray) -> Iterator[Layout]:
    """Swap two adjacent dims in memory, or use the channels-last or the column-major order."""
    axes = list(range(array.ndim))
    orders = [(*axes[:axis], axis + 1, axis, *axes[axis + 2 :]) for axis in axes[:-1]]
    if array.ndim > 2:
        orders += [(0, *axes[2:], 1), tuple(reversed(axes))]
    for order in dict.fromkeys(orders):
        strides = compute_contiguous_strides([array.shape[axis] for axis in order])
        yield Layout(tuple(strides[order.index(axis)] for axis in axes))


def _iter_broadcast(array: NDArray) -> Iterator[Layout]:
    """Give one dim the stride 0, or all of them, as in the gradient of a sum."""
    for axis in (axis for axis, size in enumerate(array.shape) if size > 1):
        strides = compute_contiguous_strides((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
        yield Layout((*strides[:axis], 0, *strides[axis + 1 :]))
    if array.ndim > 1:
        yield Layout((0,) * array.ndim)


def _iter_misaligned(array: NDArray) -> Iterator[Layout]:
    """Start one element, 8 bytes or 16 bytes past an aligned address."""
    for offset in dict.fromkeys(max(size // array.itemsize, 1) for size in (1, 8, 16)):
        yield Layout.make_contiguous(array.shape, offset)


def _iter_sparse(array: NDArray, min_offset: int) -> Iterator[Layout]:
    """Put the last index of one dim past `min_offset` elements, with a stride that fits int32."""
    for axis, size in enumerate(array.shape[:-1] or array.shape):
        if 1 < size <= MAX_SPARSE_ROWS:
            stride = (min_offset // (size - 1) // 512 + 1) * 512
            strides = compute_contiguous_strides((*array.shape[:axis], 1, *array.shape[axis + 1 :]))
            if stride < 2**31:
                yield Layout((*strides[:axis], stride, *strides[axis + 1 :]))


def _iter_large_element_offsets(array: NDArray) -> Iterator[Layout]:
    yield from _iter_sparse(array, 2**31)
    yield from _iter_sparse(array, 2**32)


def _iter_large_byte_offsets(array: NDArray) -> Iterator[Layout]:
    return _iter_sparse(array, 2**31 // array.itemsize)


_ROWS = SizeRequirements(min_rank=2, min_rows=4, min_last_dim=2)
_VECTORS = SizeRequirements(min_rank=2, min_rows=2, min_last_dim=16, last_dim_multiple=16)
_ELEMENT_OFFSETS, _BYTE_OFFSETS = "offsets past 2^31 elements", "offsets past 2^31 bytes"
SPARSE_LAYOUTS = (_ELEMENT_OFFSETS, _BYTE_OFFSETS)

_CANDIDATES: dict[str, Callable[[NDArray], Iterator[Layout]]] = {
    "strided": _iter_stepped,
    "padded rows": _iter_padded,
    "permuted": _iter_permuted,
    "broadcast": _iter_broadcast,
    "misaligned": _iter_misaligned,
    _ELEMENT_OFFSETS: _iter_large_element_offsets,
    _BYTE_OFFSETS: _iter_large_byte_offsets,
}

REUSED_BUFFERS = Scenario("reused buffers", "small", requirements=_ROWS, case_count=2)
LAYOUT_SCENARIOS = (
    *(
        Scenario(name, "small", layout=name, requirements=_ROWS, case_count=2)
        for name in _CANDIDATES
        if name != "misaligned"
    ),
    # Kernels select their vectorised path by the sizes, and then assume aligned, dense rows.
    Scenario("misaligned", "small", layout="misaligned", requirements=_VECTORS),
    Scenario("padded vectors", "small", layout="padded rows", requirements=_VECTORS, case_count=2),
    REUSED_BUFFERS,
)


def list_layout_plans(
    spec: OpSpec, case: Case, seed: int, *, is_quick: bool = False
) -> list[LayoutPlan]:
    """Return the layouts that a case runs in, besides the contiguous one.

    These are the strides of its workload. Or, for each layout of its scenario, all inputs have it,
    and then each input alone has one, which exposes a kernel that mixes up their strides.
    """
    if case.workload is not None:
        return _list_workload_plans(spec, case)
    if (iter_candidates := _CANDIDATES.get(case.scenario.layout)) is None:
        return []
    fixed_names = _get_unique_names(spec, case)
    candidates = {}
    for name, array in _get_strided_arrays(spec, case).items():
        layouts = [
            layout
            for layout in iter_candidates(array)
            if name not in fixed_names or not layout.may_repeat_elements(array.shape)
        ]
        if layouts:
            candidates[name] = layouts
    random = Random(f"{seed} {case.number} layouts")
    joint_plans = [
        {name: layouts[index % len(layouts)] for name, layouts in candidates.items()}
        for index in range(max(map(len, candidates.values()), default=0))
    ]
    names = random.sample(list(candidates), min(len(candidates), _MAX_SINGLE_INPUT_PLANS))
    single_plans = [{name: random.choice(candidates[name])} for name in names if names[1:]]
    if is_quick:
        return [*random.sample(joint_plans, min(len(joint_plans), 1)), *single_plans[:1]]
    return [*joint_plans, *single_plans]


def sample_layout_plan(spec: OpSpec, case: Case, seed: int, exclude: Collection[str]) -> LayoutPlan:
    """Return a layout for a case of any scenario, as some sizes and attrs select another path.

    The plan is empty for most cases, and for the largest.
    """
    random, arrays = Random(f"{seed} {case.number} sample"), _get_strided_arrays(spec, case)
    names = [name for name in _SAMPLED_LAYOUTS if name not in exclude]
    is_small = sum(array.size for array in arrays.values()) <= _MAX_SAMPLED_ELEMENTS
    if not names or not is_small or random.random() > _SAMPLED_SHARE:
        return {}
    iter_candidates = _CANDIDATES[random.choice(names)]
    return {
        name: random.choice(layouts)
        for name, array in arrays.items()
        if (layouts := list(iter_candidates(array)))
    }


def _get_strided_arrays(spec: OpSpec, case: Case) -> dict[str, NDArray]:
    """Return the inputs that a caller can pass as views. A format fixes the layout."""
    arguments = [
        argument if takes_device_tensors(port) else None
        for port, argument in zip(spec.inputs, case.call.inputs, strict=True)
    ]
    return {
        name: tensor
        for name, tensor in get_named_tensors(spec.inputs, arguments).items()
        if type(tensor) is np.ndarray and tensor.size and has_raw_elements(tensor)
    }


def _get_unique_names(spec: OpSpec, case: Case) -> set[str]:
    """Return the inputs whose elements cannot share memory: refs, and those that rules read."""
    arguments = [
        argument if index in spec.refs.values() or spec.inputs[index].values else None
        for index, argument in enumerate(case.call.inputs)
    ]
    return set(get_named_tensors(spec.inputs, arguments))


def _list_workload_plans(spec: OpSpec, case: Case) -> list[LayoutPlan]:
    assert case.workload is not None
    arrays = _get_strided_arrays(spec, case)
    # A WorkloadTensor is itself a tuple, which would be taken for a dynamic input.
    arguments = [
        (argument,) if isinstance(argument, WorkloadTensor) else argument
        for argument in case.workload.inputs
    ]
    plan = {
        name: Layout(tensor.strides)
        for name, tensor in get_named_tensors(spec.inputs, arguments).items()
        if name in arrays and tensor.strides not in (None, compute_contiguous_strides(tensor.shape))
    }
    return [plan] if plan else []


def has_raw_elements(array: NDArray) -> bool:
    """Return whether `array` has numbers, whose bytes can be filled and compared."""
    return array.dtype.kind not in "OSTU"
