"""The ops that take offsets, sizes and strides."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from types import EllipsisType
from typing import NamedTuple

import opreg
from opreg.model.ir_types import erase_symbolic_dims
from opreg.model.tensor_type import format_shape
from opreg.numerics.storage import NDArray
from opreg.support.arguments import flatten_arguments
from opreg_ops import core, tensor
from opreg_ops._common.mixed_lists import StaticList, check_operand_count
from opreg_ops._common.verification import check_types, verify_ranked

type Box = tuple[range, ...]
"""The indices of a slice in each dim."""

type _SliceNode = tensor.ExtractSlice | tensor.InsertSlice | tensor.ParallelInsertSlice


class _StaticSlice(NamedTuple):
    """The attrs of a slice op."""

    static_offsets: StaticList
    static_sizes: StaticList
    static_strides: StaticList

    @classmethod
    def from_node(cls, node: _SliceNode) -> "_StaticSlice":
        return cls(node.static_offsets, node.static_sizes, node.static_strides)


@lru_cache(maxsize=1 << 14)
def _resolve_dim(offset: int, size: int, stride: int, dim_size: int) -> tuple[slice, range]:
    """Check one dim of a slice against `dim_size`, and return it as a slice and as a range."""
    if size < 0 or not stride:
        raise opreg.CallError("a size cannot be negative" if size < 0 else "a stride cannot be 0")
    indices = range(offset, offset + size * stride, stride)
    if not (
        0 <= offset < dim_size and 0 <= indices[-1] < dim_size if size else 0 <= offset <= dim_size
    ):
        raise opreg.CallError(
            f"the slice of size {size} from {offset} by {stride} overruns a dim of size {dim_size}"
        )
    stop = indices.stop if indices.stop >= 0 else None
    return slice(offset, stop, stride) if size else slice(0), indices


def _make_slicer(
    static: _StaticSlice, slice_shape: Sequence[object] | None
) -> Callable[[NDArray, Sequence[NDArray]], tuple[NDArray, Box]]:
    """Return a function from a tensor and the dynamic operands to a view of the slice and its box.

    The view omits the unit dims that `slice_shape` omits.
    """
    entries = [entry for static_list in static for entry in static_list]
    rank, operand_indices = len(entries) // 3, count(len(entries))
    # The index of each offset, size and stride in `constants` followed by the operands.
    sources = [next(operand_indices) if entry is None else i for i, entry in enumerate(entries)]
    constants = [entry or 0 for entry in entries]
    dims = [(dim, *sources[dim::rank]) for dim in range(rank)]
    kept = (
        [True] * rank if slice_shape is None else _get_kept_dims(static.static_sizes, slice_shape)
    )
    squeeze: tuple[slice | int | EllipsisType, ...]
    squeeze = (*(slice(None) if is_kept else 0 for is_kept in kept), ...)
    keeps_rank = rank > 0 and all(kept)

    def view_slice(array: NDArray, operands: Sequence[NDArray]) -> tuple[NDArray, Box]:
        numbers, shape = [*constants, *map(int, operands)], array.shape
        key: tuple[slice, ...] = ()
        box: Box = ()
        for dim, offset, size, stride in dims:
            dim_slice, indices = _resolve_dim(
                numbers[offset], numbers[size], numbers[stride], shape[dim]
            )
            key += (dim_slice,)
            box += (indices,)
        view = array[key] if rank else array  # `array[()]` would be a scalar, not a view.
        return view if keeps_rank else view[squeeze], box

    return view_slice


def _get_kept_dims(sizes: StaticList, slice_shape: Sequence[object]) -> list[bool]:
    """Return, for each of `sizes`, whether `slice_shape` has that dim. It may omit unit dims."""
    remaining, kept = [dim if type(dim) is int else None for dim in slice_shape], []
    for size in sizes:
        kept.append(bool(remaining) and remaining[0] == size)
        if not kept[-1] and size != 1:
            break
        del remaining[: kept[-1]]
    else:
        if not remaining:
            return kept
    raise ValueError(
        f"the slice has the sizes {format_shape(sizes)}, so its tensor cannot have the shape "
        f"{format_shape(slice_shape)}"
    )


def _check_slice(
    tensor_type: opreg.TensorType, operands: Sequence[Sequence[object]], static: _StaticSlice
) -> None:
    for name, static_list, list_operands in zip(static._fields, static, operands, strict=True):
        if len(static_list) != tensor_type.rank:
            raise ValueError(
                f"{name} must have {tensor_type.rank} numbers, one for each dim of {tensor_type}"
            )
        check_operand_count(name, static_list, list_operands)
    for offset, size, stride, dim_size in zip(*static, tensor_type.shape or (), strict=True):
        if stride == 0:
            raise ValueError("a stride cannot be 0")
        if type(dim_size) is int and None not in (offset, size, stride):
            _resolve_dim(offset, size, stride, dim_size)


def infer_extract(
    source: opreg.TensorType,
    *operands: Sequence[object],
    result_type: opreg.TensorType | None,
    **attrs: StaticList,
) -> StaticList | None:
    static = _StaticSlice(**attrs)
    _check_slice(source, operands, static)
    if result_type is None:
        return static.static_sizes
    _get_kept_dims(static.static_sizes, result_type.shape or ())
    return None


def infer_insert(
    source: object, dest: opreg.TensorType, *operands: Sequence[object], **attrs: StaticList
) -> None:
    _check_slice(dest, operands, _StaticSlice(**attrs))


def verify_slice(node: _SliceNode) -> None:
    verify_ranked(node)
    sliced = getattr(node, "dest", node.source)
    for offset, size in zip(node.static_offsets, sliced.shape or (), strict=True):
        # MLIR rejects this even for an empty slice. A dim that is empty only at run time is valid.
        if type(size) is int and offset is not None and offset >= size:
            raise ValueError(f"the slice starts at {offset}, and so overruns a dim of size {size}")


def verify_insert(node: tensor.InsertSlice | tensor.ParallelInsertSlice) -> None:
    verify_slice(node)
    check_types("its result", node.results, [node.dest.type] * len(node.results))
    _get_kept_dims(node.static_sizes, erase_symbolic_dims(node.source.type).shape or ())


def extract_slice(
    source: NDArray,
    *operands: Sequence[NDArray],
    result_type: opreg.TensorType | None,
    **attrs: StaticList,
) -> NDArray:
    view_slice = _make_slicer(_StaticSlice(**attrs), result_type.shape if result_type else None)
    return view_slice(source, flatten_arguments(operands))[0].copy()


def insert_slice(
    source: NDArray, dest: NDArray, *operands: Sequence[NDArray], **attrs: StaticList
) -> NDArray:
    result = dest.copy()
    view, _ = _make_slicer(_StaticSlice(**attrs), None)(result, flatten_arguments(operands))
    try:
        _get_kept_dims(view.shape, source.shape)
    except ValueError as error:
        raise opreg.CallError(str(error)) from None
    view[...] = source.reshape(view.shape)
    return result


def make_extract_evaluator(
    node: tensor.ExtractSlice, context: object
) -> Callable[..., tuple[NDArray]]:
    view_slice = _make_slicer(_StaticSlice.from_node(node), node.result.shape)

    def run_extract(source: NDArray, *operands: NDArray) -> tuple[NDArray]:
        try:
            return view_slice(source, operands)[:1]
        except opreg.CallError as error:
            raise opreg.CallError(f"{node.spec.name}: {error}") from None

    return run_extract


def get_extracted_box(node: tensor.ExtractSlice, operands: Sequence[NDArray]) -> Box:
    return _make_slicer(_StaticSlice.from_node(node), None)(operands[0], operands[1:])[1]


def make_insert_evaluator(node: tensor.ParallelInsertSlice, context: object) -> Callable[..., Box]:
    view_slice = _make_slicer(_StaticSlice.from_node(node), node.source.shape)

    def run_insert(source: NDArray, dest: NDArray, *operands: NDArray) -> Box:
        try:
            view, box = view_slice(dest, operands)
            if view.shape != source.shape:
                raise opreg.CallError(
                    f"a tensor of shape {format_shape(source.shape)} cannot fill a slice of "
                    f"{format_shape(view.shape)}"
                )
        except opreg.CallError as error:
            raise opreg.CallError(f"{node.spec.name}: {error}") from None
        view[...] = source
        return box

    return run_insert


def get_destinations(node: opreg.Node) -> list[opreg.Use]:
    return node.uses("dest")


def get_enclosing_loop(node: opreg.Node) -> opreg.Node | None:
    return node.parent.parent if core.InParallelOpInterface.of(node.parent) else None
