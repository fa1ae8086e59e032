"""Runs a partitioned graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.comm.spawn import spawn
from opreg.device.tensors import block_gradients, copy_tensor, get_array_family, get_tensor_type
from opreg.graph.scope import current_scope
from opreg.graph.tracing import map_tree
from opreg.ir.graph import Graph
from opreg.ir.inputs import check_graph_inputs
from opreg.model.ir_types import are_compatible
from opreg.model.tensor_type import TensorType
from opreg.numerics.formatted import get_storage
from opreg.numerics.storage import numpy_dtype
from opreg.sharding.arrays import assemble, infer_global_shape, local_part
from opreg.sharding.grid import get_grid_and_communicator
from opreg.sharding.layout import Sharding
from opreg.sharding.plan import ShardingPlan
from opreg.support.errors import CallError


class Partitioned:
    """The SPMD program that `partition` returns.

    Attributes:
        graph: The graph that every rank runs. A size that differs between ranks is dynamic.
        grid: Its `shard.grid`.
        world_size: The number of ranks.
        input_shardings: The sharding of each input.
        output_shardings: The sharding of each output.
    """

    def __init__(self, global_graph: Graph, local_graph: Graph, plan: ShardingPlan) -> None:
        inputs, outputs = global_graph.inputs, global_graph.outputs
        self.graph = local_graph
        self.grid = plan.symbol
        self.world_size = plan.grid.size
        self.input_shardings = tuple(map(plan.make_sharding, inputs, plan.input_layouts))
        self.output_shardings = tuple(map(plan.make_sharding, outputs, plan.output_layouts))
        self._global_types = global_graph.input_types
        self._mutated_indices = [
            index for index, value in enumerate(inputs) if value in plan.mutable_values
        ]
        self._sharded_indices = [
            index for index, sharding in enumerate(self.input_shardings) if _is_sharded(sharding)
        ]

    def __call__(self, *shards: object) -> Any:
        """Run this rank's part of the program, inside a job.

        Args:
            *shards: This rank's shard of each input.

        Returns:
            This rank's shard of each output, nested like the traced function's result.

        Raises:
            CallError: A shard has the wrong type.
            CommError: The job's size is not the grid's, or the job has failed.
        """
        if current_scope().recording is None:
            self._check_shards(shards)
        return self.graph(*shards)

    def _check_shards(self, shards: Sequence[object]) -> None:
        """Check the sizes of uneven shards, which are dynamic in the graph's input types."""
        rank = get_grid_and_communicator(self.grid)[1].rank
        tensors = check_graph_inputs(self.graph.input_types, shards)
        has_dynamic_sharded_dim = False
        for index in self._sharded_indices:
            if self.graph.input_types[index].is_static:
                continue
            sharding, global_type = self.input_shardings[index], self._global_types[index]
            static = [size if type(size) is int else None for size in global_type.shape or ()]
            sizes = zip(static, sharding.local_shape([n or 0 for n in static], rank), strict=True)
            shape = [None if global_size is None else size for global_size, size in sizes]
            expected, actual = TensorType(global_type.dtype, shape), get_tensor_type(tensors[index])
            if not are_compatible(actual, expected):
                raise CallError(
                    f"input {index} of the graph is {global_type} under {sharding}, "
                    f"so rank {rank} must pass {expected}; got {actual}"
                )
            pairs = zip(sharding.split_axes, shape, strict=False)
            has_dynamic_sharded_dim |= any(axes and size is None for axes, size in pairs)
        if has_dynamic_sharded_dim:
            self._check_global_shapes(tensors)

    def _check_global_shapes(self, tensors: list[Any]) -> None:
        """Gather the shard sizes, because no rank can check its shard of a dynamic dim alone.

        A wrong size might not fail later: a slice of another input may broadcast against it.
        """
        local_sizes = [size for index in self._sharded_indices for size in tensors[index].shape]
        _, communicator = get_grid_and_communicator(self.grid)
        call = "a partitioned graph's inputs"
        sizes = communicator.all_gather(np.array([local_sizes], np.int64), call=call)
        global_tensors = list(tensors)
        for index in self._sharded_indices:
            shapes, sizes = np.hsplit(sizes, [len(tensors[index].shape)])
            try:
                shape = infer_global_shape(shapes.tolist(), self.input_shardings[index])
            except CallError as error:
                raise CallError(f"input {index} of the graph: {error}") from None
            element = np.empty((), numpy_dtype(self._global_types[index].dtype))
            global_tensors[index] = np.broadcast_to(element, shape)
        check_graph_inputs(self._global_types, global_tensors)

    def run(self, *arrays: object, **options: Any) -> Any:
        """Split global inputs, run the program on all ranks, and assemble the outputs.

        Args:
            *arrays: The global inputs.
            **options: Keywords for `opreg.spawn`, such as `engine`.

        Returns:
            The global outputs, nested like the traced function's result.

        Raises:
            CallError: An input has the wrong type.
            CommError: A rank has failed.
        """
        inputs = check_graph_inputs(self._global_types, arrays)

        def run_rank(rank: int) -> tuple[list[object], list[object]]:
            shards = list(inputs)
            for index in self._sharded_indices:
                shards[index] = local_part(inputs[index], self.input_shardings[index], rank)
            for index in self._mutated_indices:
                shards[index] = copy_tensor(shards[index])
            return self.graph.run_flat(shards), [shards[index] for index in self._mutated_indices]

        outputs_by_rank, updates = zip(*spawn(run_rank, self.world_size, **options), strict=True)
        mutated = [inputs[index] for index in self._mutated_indices]
        for tensor, update in zip(mutated, updates[0], strict=True):
            family = get_array_family(tensor)
            assert family is not None
            family.write(get_storage(tensor), get_storage(update))
        shards_by_output = zip(*outputs_by_rank, strict=True)
        results = [
            assemble(shards, sharding, check_replicas=False) if _is_sharded(sharding) else shards[0]
            for shards, sharding in zip(shards_by_output, self.output_shardings, strict=True)
        ]
        # Ranks in other processes get copies of the inputs, which autograd does not connect.
        results = block_gradients("Partitioned.run", inputs, results, mutated)
        return map_tree(self.graph.output_tree, results.__getitem__)

    def __str__(self) -> str:
        return str(self.graph)


def _is_sharded(sharding: Sharding) -> bool:
    return any(sharding.split_axes)
