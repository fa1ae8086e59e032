"""Builds an scf.forall from a Python function that slices tensors with NumPy syntax."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsIndex, cast

import opreg
from opreg.graph.scope import current_scope
from opreg.model import dims
from opreg.model.ir_types import INDEX, are_compatible
from opreg.support.messages import truncate_repr
from opreg_ops import arith, core, scf, tensor
from opreg_ops.scf.references.scheduling import max_threads

__all__ = ["Index", "Sliceable", "forall", "maximum", "minimum", "threads"]

type _Number = int | Index

_MAX_POLYNOMIAL_DEPTH = 8
_ARITHMETIC = {arith.Addi: operator.add, arith.Subi: operator.sub, arith.Muli: operator.mul}


def _set_class[ValueT: opreg.Value](value_class: type[ValueT], value: opreg.Value) -> ValueT:
    """Change the class of `value` in place: its users refer to it by identity."""
    value.__class__ = value_class
    return cast("ValueT", value)


def _make_operators(op: Callable[..., opreg.Value]) -> tuple[Any, Any]:
    """Return the forward and the reflected Python operator for an arith op."""
    return lambda a, b: _set_class(Index, op(a, b)), lambda a, b: _set_class(Index, op(b, a))


def _emit_modulo(left: object, right: object) -> opreg.Value:
    remainder: opreg.Value = arith.subi(left, arith.muli(arith.floordivsi(left, right), right))
    return remainder


class Index(opreg.Value):
    """An index in a loop body. `+ - * // %` add arith nodes, with Python's semantics."""

    __slots__ = ()
    __array_ufunc__ = None  # A NumPy integer on the left then defers to the reflected operator.
    __add__, __radd__ = _make_operators(arith.addi)
    __sub__, __rsub__ = _make_operators(arith.subi)
    __mul__, __rmul__ = _make_operators(arith.muli)
    __floordiv__, __rfloordiv__ = _make_operators(arith.floordivsi)
    __mod__, __rmod__ = _make_operators(_emit_modulo)

    def __neg__(self) -> Index:  # type: ignore[override]
        return _set_class(Index, arith.subi(0, self))


def minimum(left: int | opreg.Value, right: int | opreg.Value) -> int | Index:
    """Return the smaller of two indices, for example to clip the last tile.

    Args:
        left: An int or an index value.
        right: An int or an index value.

    Returns:
        An int if both are ints, and otherwise an `Index`.
    """
    if isinstance(left, opreg.Value) or isinstance(right, opreg.Value):
        return _set_class(Index, arith.minsi(left, right))
    return min(left, right)


def maximum(left: int | opreg.Value, right: int | opreg.Value) -> int | Index:
    """Return the larger of two indices.

    Args:
        left: An int or an index value.
        right: An int or an index value.

    Returns:
        An int if both are ints, and otherwise an `Index`.
    """
    if isinstance(left, opreg.Value) or isinstance(right, opreg.Value):
        return _set_class(Index, arith.maxsi(left, right))
    return max(left, right)


class _MixedList(NamedTuple):
    """Numbers as MLIR stores them: each None of `static` takes the next of `operands`."""

    static: list[int | None]
    operands: list[Index]


def _split_columns(rows: Sequence[Sequence[_Number]]) -> list[_MixedList]:
    """Transpose rows of three numbers, such as (offset, size, stride), into three mixed lists."""
    columns = [[row[column] for row in rows] for column in range(3)]
    return [
        _MixedList(
            [number if isinstance(number, int) else None for number in numbers],
            [number for number in numbers if not isinstance(number, int)],
        )
        for numbers in columns
    ]


class _SliceArguments(NamedTuple):
    """The arguments of a slice op, and the shape of the slice without its indexed dims."""

    operands: list[list[Index]]
    attrs: dict[str, Any]
    shape: tuple[int | None, ...]


class Sliceable(opreg.Value):
    """A tensor in a loop body. Indexing extracts a slice, and assigning to an output inserts one.

    Unlike in NumPy, an out-of-bounds slice is an error, and nothing is broadcast.
    """

    __slots__ = ()

    def size(self, axis: int) -> int | Index:
        """Return the size of one dim.

        Args:
            axis: The dim. A negative one counts from the end.

        Returns:
            An int if the size is static, and otherwise an `Index`.

        Raises:
            CallError: The tensor has no such axis.
        """
        shape = self.type.shape or ()
        if not -len(shape) <= axis < len(shape):
            raise opreg.CallError(f"forall: {self.type} has no axis {axis}")
        size = shape[axis]
        return size if type(size) is int else _set_class(Index, tensor.dim(self, axis % len(shape)))

    def __getitem__(self, key: object) -> Sliceable:
        operands, attrs, shape = self._parse_key(key)
        result_type = opreg.TensorType(self.type.dtype, shape)
        result = tensor.extract_slice(self, *operands, **attrs, result_type=result_type)
        return _set_class(Sliceable, result)

    def __setitem__(self, key: object, source: opreg.Tensor) -> None:
        if self.node is not None or self.block is not current_scope().recording:
            raise opreg.CallError(
                "forall: only the loop's own outs can be assigned to, in its own body"
            )
        operands, attrs, shape = self._parse_key(key)
        if isinstance(source, int | float) and not shape:
            source = opreg.constant(source, opreg.TensorType(self.type.dtype, ()))
        source_type = source.type if isinstance(source, opreg.Value) else source
        source_shape = getattr(source_type, "shape", None)
        if source_shape is None or not are_compatible(
            opreg.TensorType(None, source_shape), opreg.TensorType(None, shape)
        ):
            raise opreg.CallError(
                f"forall: {truncate_repr(source)} cannot fill a slice of shape {list(shape)}"
            )
        if [dim if type(dim) is int else None for dim in source_shape] != list(shape):
            source = tensor.cast(source, dest_type=opreg.TensorType(source_type.dtype, shape))
        tensor.parallel_insert_slice(source, self, *operands, **attrs)

    def _parse_key(self, key: object) -> _SliceArguments:
        items = list(key) if isinstance(key, tuple) else [key]
        rank = len(self.type.shape or ())
        ellipsis = next((index for index, item in enumerate(items) if item is ...), len(items))
        items[ellipsis : ellipsis + 1] = [slice(None)] * (
            rank - len(items) + (ellipsis < len(items))
        )
        if len(items) != rank or self.type.shape is None:
            raise opreg.CallError(f"forall: {self.type} cannot take the index {truncate_repr(key)}")
        offsets, sizes, strides = _split_columns(
            [self._parse_item(axis, item) for axis, item in enumerate(items)]
        )
        attrs = {
            "static_offsets": offsets.static,
            "static_sizes": sizes.static,
            "static_strides": strides.static,
        }
        pairs = zip(sizes.static, items, strict=True)
        shape = tuple(size for size, item in pairs if isinstance(item, slice))
        return _SliceArguments([offsets.operands, sizes.operands, strides.operands], attrs, shape)

    def _parse_item(self, axis: int, item: object) -> tuple[_Number, _Number, _Number]:
        """Return the offset, size and stride that one item of a key selects."""

        def resolve_index(index: object) -> _Number:
            number = _to_number(index)
            return self.size(axis) + number if isinstance(number, int) and number < 0 else number

        if not isinstance(item, slice):
            return resolve_index(item), 1, 1
        start = 0 if item.start is None else resolve_index(item.start)
        stop = self.size(axis) if item.stop is None else resolve_index(item.stop)
        stride = 1 if item.step is None else _to_number(item.step)
        if not isinstance(stride, int) or stride < 1:
            raise opreg.CallError(
                f"forall: a slice's step must be a positive int, got {truncate_repr(item.step)}; "
                "use tensor.extract_slice"
            )
        span = _to_polynomial(stop) - _to_polynomial(start)
        if (isinstance(span, int) and span < 0) or (isinstance(start, int) and start < 0):
            raise opreg.CallError(f"forall: {self.type} has no slice {item.start}:{item.stop}")
        if not isinstance(span, int):
            span = stop - start
        return start, span if stride == 1 else (span + stride - 1) // stride, stride


def _to_number(value: object) -> _Number:
    if isinstance(value, opreg.Value) and value.type == INDEX:
        return _set_class(Index, value)
    if isinstance(value, opreg.Dim):
        raise opreg.CallError(f"forall: for the symbolic size {value}, use tensor.dim(x, axis)")
    if isinstance(value, opreg.Value | bool) or not isinstance(value, SupportsIndex):
        raise opreg.CallError(f"forall: expected an int or an index, got {truncate_repr(value)}")
    return operator.index(value)


def _to_polynomial(number: int | opreg.Value, depth: int = _MAX_POLYNOMIAL_DEPTH) -> Any:
    """Expand `number` over the values it was computed from, so that `i:i + 4` has a static size."""
    if isinstance(number, int):
        return number
    if number.constant_value is not None:
        return int(number.constant_value)
    if depth and (combine := _ARITHMETIC.get(type(number.node))):
        return combine(*(_to_polynomial(operand, depth - 1) for operand in number.node.operands))
    return dims.make_symbol(f"v{id(number)}")


def _parse_range(loop_range: object) -> list[_Number]:
    """Return the start, stop and step of one range argument of `forall`."""
    if isinstance(loop_range, range):
        return [loop_range.start, loop_range.stop, loop_range.step]
    bounds = list(loop_range) if isinstance(loop_range, tuple) else [0, loop_range]
    if len(bounds) not in (2, 3):
        raise opreg.CallError(
            "forall: a range is (start, stop) or (start, stop, "
            f"step), got {truncate_repr(loop_range)}"
        )
    return list(map(_to_number, [*bounds, 1][:3]))


def forall(
    body: Callable[..., None], *ranges: object, ins: opreg.Tensor = (), outs: opreg.Tensor = ()
) -> Any:
    """Run a parallel loop or, inside a trace, add it to the graph.

    Args:
        body: Traced once as `body(*indices, *ins, *outs)`. It assigns to slices of the outs, and
            returns None.
        *ranges: One per index: a `range`, a count, or a tuple (start, stop[, step]). Counts and
            tuples may contain index values.
        ins: A tensor, or a list of tensors, that the body reads.
        outs: A tensor, or a list of tensors, with the initial values of the results.

    Returns:
        The updated copies of `outs`: a sequence if `outs` is one, and otherwise one tensor.

    Raises:
        CallError: A range or a slice is invalid, or two iterations race on an element.
        DefinitionError: The body updates in place a tensor that all iterations share.
    """
    inputs, outputs = (list(x) if isinstance(x, list | tuple) else [x] for x in (ins, outs))
    if current_scope().recording is not None:
        results = _emit_loop(body, ranges, inputs, outputs)
    else:

        def trace_loop(*values: opreg.Value) -> Sequence[opreg.Value]:
            return _emit_loop(body, ranges, values[: len(inputs)], values[len(inputs) :])

        results = opreg.trace(trace_loop, *inputs, *outputs)(*inputs, *outputs)
    return results if isinstance(outs, list | tuple) else results[0]


def _emit_loop(
    body: Callable[..., object],
    ranges: Sequence[object],
    ins: Sequence[object],
    outs: Sequence[object],
) -> Sequence[opreg.Value]:
    inputs, outputs = (
        [x if isinstance(x, opreg.Value) else opreg.constant(x) for x in tensors]
        for tensors in (ins, outs)
    )

    def trace_region(*arguments: opreg.Value) -> None:
        values = [*arguments[: len(ranges)], *inputs, *arguments[len(ranges) :]]
        result = body(*[_set_class(Index if v.type == INDEX else Sliceable, v) for v in values])
        if result is not None:
            raise opreg.CallError(
                f"forall: the body must return None, got {truncate_repr(result)}; "
                "assign to slices of the outs instead"
            )
        block, combining_block = current_scope().recording, opreg.ir.block(lambda: None)
        assert block is not None
        for node in filter(core.ParallelCombiningOpInterface.of, block.nodes):
            combining_block.append(node)
        scf.forall_in_parallel(region=combining_block)

    lower, upper, step = _split_columns(list(map(_parse_range, ranges)))
    region = opreg.ir.block(trace_region, *[INDEX] * len(ranges), *outputs)
    _simplify_index_arithmetic(region)
    return scf.forall(
        lower.operands,
        upper.operands,
        step.operands,
        outputs,
        staticLowerBound=lower.static,
        staticUpperBound=upper.static,
        staticStep=step.static,
        region=region,
    )


def _simplify_index_arithmetic(region: opreg.Block) -> None:
    """Merge the bounds that several slices computed, and erase the ends that none uses."""
    opreg.ir.eliminate_common_subexpressions(region)
    for node in reversed(region.nodes):
        is_arithmetic = node.spec.dialect == arith.DIALECT.name
        if is_arithmetic and not any(result.is_used for result in node.results):
            node.erase()


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Set the number of threads of the loops in a `with` block. The default is one per core.

    Args:
        count: The number of threads.

    Raises:
        CallError: `count` is not a positive int.
    """
    if type(count) is not int or count < 1:
        raise opreg.CallError(
            f"threads: the count must be a positive int, got {truncate_repr(count)}"
        )
    token = max_threads.set(count)
    try:
        yield
    finally:
        max_threads.reset(token)
