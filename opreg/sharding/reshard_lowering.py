"""Lowers a change of a value's layout to the ops of the shard dialect.

Those collectives need equal shards, so uneven ones are padded for the transfer.
"""

from opreg.graph.values import Value
from opreg.model.ir_types import Symbol
from opreg.model.tensor_type import TensorType
from opreg.sharding.builtin_ops import BuiltinOp
from opreg.sharding.emitters import (
    DynamicIndex,
    MixedIndex,
    Span,
    emit_compaction,
    emit_group_sum,
    emit_max,
    emit_padding,
    emit_position,
    emit_sizes,
    emit_slice,
    emit_table_lookup,
)
from opreg.sharding.grid import Grid
from opreg.sharding.layout import REPLICATED, DimSharding, Layout, get_default_offset
from opreg.sharding.local_types import has_equal_shards, remove_halos


class ReshardEmitter:
    """Emits the resharding of tensors of one global type."""

    def __init__(self, grid: Symbol, global_type: TensorType) -> None:
        self._symbol, self._grid = grid, Grid.from_symbol(grid)
        self._shape = global_type.shape or ()

    def emit_reshard(self, shard: Value, source: Layout, target: Layout) -> Value:
        """Emit the shard under `target`. Its halos are filled from the shards' interiors."""
        # If the source is replicated, or a neighbor may be smaller than the halo, the window is
        # sliced from the replicated dim.
        sliced_dims = [
            dim
            for dim, sharding in enumerate(target)
            if any(sharding.halo)
            and (not source[dim].axes or self._may_exceed_shard(dim, sharding))
        ]
        intermediate = tuple(
            REPLICATED if dim in sliced_dims else sharding for dim, sharding in enumerate(target)
        )
        shard = self._emit_interior(shard, source)
        current, target_layout = list(remove_halos(source)), remove_halos(intermediate)
        while tuple(current) != target_layout:
            shard = self._emit_step(shard, current, target_layout)
        shard = self._emit_halo_exchange(shard, intermediate)
        for dim in sliced_dims:
            shard = self._emit_local_slice(shard, dim, target[dim])
        return shard

    def is_local_reshard(self, source: Layout, target: Layout) -> bool:
        """Return True if each rank's block under `source` contains its block under `target`."""
        pairs = enumerate(zip(remove_halos(source), remove_halos(target), strict=True))
        return all(
            self._count_kept_axes(dim, old, new) == len(old.axes) for dim, (old, new) in pairs
        )

    def _has_equal_shards(self, dim: int, sharding: DimSharding) -> bool:
        return has_equal_shards(sharding, self._shape[dim], self._grid)

    def _may_exceed_shard(self, dim: int, sharding: DimSharding) -> bool:
        """Return True if a halo may be larger than the smallest shard."""
        if type(size := self._shape[dim]) is not int:
            return True
        return bool(min(sharding.get_shard_sizes(self._grid, size)) < max(sharding.halo))

    def _count_kept_axes(self, dim: int, old: DimSharding, new: DimSharding) -> int:
        """Count the leading axes that can stay. Only equal shards nest in those of fewer axes."""
        if old != new and not all(self._has_equal_shards(dim, side) for side in (old, new)):
            return 0
        pairs = list(zip(old.axes, new.axes, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def _emit_step(self, shard: Value, current: list[DimSharding], target_layout: Layout) -> Value:
        """Emit the cheapest step towards `target_layout`, and update `current`.

        A local slice is preferred to an all-to-all, and that to an all-gather.
        """
        dims = range(len(target_layout))
        kept = list(map(self._count_kept_axes, dims, current, target_layout))
        to_remove = {dim: axes for dim in dims if (axes := current[dim].axes[kept[dim] :])}
        to_add = {dim: axes for dim in dims if (axes := target_layout[dim].axes[kept[dim] :])}
        addable = {dim: axes for dim, axes in to_add.items() if dim not in to_remove}
        used_axes = {axis for sharding in current for axis in sharding.axes}
        for dim, axes in addable.items():
            if used_axes.isdisjoint(axes):
                current[dim] = target_layout[dim]
                if self._has_equal_shards(dim, target_layout[dim]):
                    return self._emit_grid_op(BuiltinOp.ALL_SLICE, shard, axes, slice_axis=dim)
                return self._emit_local_slice(shard, dim, target_layout[dim])
        for dim, axes in to_remove.items():
            for new_dim in (candidate for candidate in addable if addable[candidate] == axes):
                is_source_equal = self._has_equal_shards(dim, current[dim])
                if is_source_equal and self._has_equal_shards(new_dim, target_layout[new_dim]):
                    current[dim] = DimSharding(current[dim].axes[: kept[dim]])
                    current[new_dim] = target_layout[new_dim]
                    return self._emit_grid_op(
                        BuiltinOp.ALL_TO_ALL, shard, axes, split_axis=new_dim, concat_axis=dim
                    )
        # A dim that will be sharded again goes first, as it may then take over another's axes.
        dim = min(to_remove, key=lambda dim: dim not in to_add)
        previous, current[dim] = current[dim], DimSharding(current[dim].axes[: kept[dim]])
        if self._has_equal_shards(dim, previous):
            return self._emit_grid_op(BuiltinOp.ALL_GATHER, shard, to_remove[dim], gather_axis=dim)
        return self._emit_uneven_gather(shard, dim, previous)

    def _emit_grid_op(
        self, op: BuiltinOp, shard: Value, axes: tuple[int, ...], **attrs: int
    ) -> Value:
        result: Value = op(shard, grid=self._symbol, grid_axes=axes, **attrs)
        return result

    def _emit_span(self, sharding: DimSharding, size: MixedIndex, position: DynamicIndex) -> Span:
        """Emit the global span of the shard at `position`."""
        count = self._grid.get_group_size(sharding.axes)
        if type(size) is int and has_equal_shards(sharding, size, self._grid):
            return Span(position * (size // count), size // count)
        start, stop = (
            emit_table_lookup(sharding.offsets, index)
            if sharding.offsets
            else get_default_offset(index, size, count, emit_max)
            for index in (position, position + 1)
        )
        return Span(start, stop - start)

    def _emit_local_slice(self, tensor: Value, dim: int, sharding: DimSharding) -> Value:
        """Emit this rank's window of a dim that is replicated."""
        size, (before, after) = emit_sizes(tensor)[dim], sharding.halo
        if before or after:
            tensor = emit_padding(tensor, {dim: Span(before, size)}, {dim: size + before + after})
        start, length = self._emit_span(sharding, size, emit_position(self._symbol, sharding.axes))
        return emit_slice(tensor, {dim: Span(start, length + before + after)})

    def _emit_uneven_gather(self, shard: Value, dim: int, sharding: DimSharding) -> Value:
        """Pad the shards to the largest size, gather them, and remove the padding."""
        axes, length = sharding.axes, emit_sizes(shard)[dim]
        count = self._grid.get_group_size(axes)
        size: MixedIndex
        max_length: MixedIndex
        if type(static_size := self._shape[dim]) is int:
            size, max_length = static_size, max(sharding.get_shard_sizes(self._grid, static_size))
        else:
            size = emit_group_sum(length, self._symbol, axes)
            max_length = (size + (count - 1)) // count
        if isinstance(length, DynamicIndex):  # Use the expected size, so that any other one fails.
            length = self._emit_span(sharding, size, emit_position(self._symbol, axes)).size
        padded = emit_padding(shard, {dim: Span(0, length)}, {dim: max_length})
        gathered = self._emit_grid_op(BuiltinOp.ALL_GATHER, padded, axes, gather_axis=dim)

        def emit_spans(position: DynamicIndex) -> tuple[Span, Span]:
            destination = self._emit_span(sharding, size, position)
            return Span(position * max_length, destination.size), destination

        return emit_compaction(gathered, dim, size, count, emit_spans)

    def _emit_interior(self, shard: Value, layout: Layout) -> Value:
        if not (halos := _get_halos(layout)):
            return shard
        sizes = emit_sizes(shard)
        spans = {dim: Span(halo[0], sizes[dim] - sum(halo)) for dim, halo in halos.items()}
        return emit_slice(shard, spans)

    def _emit_halo_exchange(self, interior: Value, layout: Layout) -> Value:
        if not (halos := _get_halos(layout)):
            return interior
        sizes = emit_sizes(interior)
        spans = {dim: Span(halo[0], sizes[dim]) for dim, halo in halos.items()}
        padded_sizes = {dim: sizes[dim] + sum(halo) for dim, halo in halos.items()}
        result: Value = BuiltinOp.UPDATE_HALO(
            emit_padding(interior, spans, padded_sizes),
            grid=self._symbol,
            split_axes=[layout[dim].axes if dim in halos else () for dim in range(len(layout))],
            static_halo_sizes=[size for halo in halos.values() for size in halo],
        )
        return result


def _get_halos(layout: Layout) -> dict[int, tuple[int, ...]]:
    return {dim: sharding.halo for dim, sharding in enumerate(layout) if any(sharding.halo)}
