"""Uses an op's `splits` and `sums` to batch it under vmap, and to run it on DTensors."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from opreg.backends.torch_recording import flatten_tensors, is_tensor, replace_items
from opreg.interop.torch.fake import SymbolicSizes, map_symbolic_integers
from opreg.model.tensor_type import TensorType
from opreg.runtime.operator import Operator
from opreg.support.caches import put_bounded
from opreg.support.errors import CallError

type RunOp = Callable[[Sequence[object]], Sequence[Any]]
"""Maps the inputs and keywords to one result per output."""

_rules: dict[tuple[Operator[Any], str], Any] = {}


def _get_rule(
    operator: Operator[Any], arguments: Sequence[object], shapes: Sequence[Sequence[object]]
) -> Any:
    """Return the `CallRule` for tensors of `shapes`, or None if the op cannot be split."""
    spec, tensors = operator.spec, flatten_tensors(arguments)
    if not (spec.splits or spec.sums or "elementwise" in spec.traits):
        return None
    if flatten_tensors(arguments[len(spec.inputs) :]):
        return None
    types = [TensorType(tensor.dtype, shape) for tensor, shape in zip(tensors, shapes, strict=True)]
    typed = replace_items(operator.parameters.fill_defaults(arguments), is_tensor, types)
    typed = [map_symbolic_integers(int, argument) for argument in typed]
    if (key := (operator, repr(typed))) not in _rules:
        # opreg.sharding is built on this package's layer, and takes long to import.
        put_bounded(_rules, key, import_module("opreg.sharding.calls").CallRule(operator, typed))
    return _rules[key]


def run_folded_batch(
    operator: Operator[Any], run: RunOp, arguments: Sequence[object], batched: Sequence[bool]
) -> list[Any] | None:
    """Run a batch as one call, by concatenating its samples along a dim that the op splits.

    Dim 0 of the `batched` tensors, and of the results, is the batch. Return None if no loop of the
    op contains every batched tensor and every result.
    """
    tensors, sizes = flatten_tensors(arguments), SymbolicSizes()
    pairs = list(zip(tensors, batched, strict=True))
    batch_size = next(tensor.shape[0] for tensor, is_batched in pairs if is_batched)
    shapes = [tensor.shape[is_batched:] for tensor, is_batched in pairs]
    rule = _get_rule(operator, arguments, [list(map(sizes.to_dim, shape)) for shape in shapes])
    for loop in rule.loops if rule else ():
        dims = rule.get_input_dims(loop)
        if loop.summed_results or any(flag and i not in dims for i, flag in enumerate(batched)):
            continue
        size = next(shapes[index][dim] for index, dim in dims.items())
        if not rule.allows_sizes({loop: sizes.to_dim(batch_size) * sizes.to_dim(size)}):
            continue
        for index, dim in dims.items():
            stacked = tensors[index].expand(batch_size, *shapes[index])
            tensors[index] = stacked.movedim(0, dim).flatten(dim, dim + 1)
        results = run(replace_items(arguments, is_tensor, tensors))
        unfolded = [
            torch.unflatten(result, dim, (batch_size, size)).movedim(dim, 0)
            for result, (_, dim) in zip(flatten_tensors(results), loop.results, strict=True)
        ]
        return replace_items(results, is_tensor, unfolded)
    return None


def has_dtensor(arguments: Sequence[object]) -> bool:
    """Return whether a tensor of `arguments` is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(
        isinstance(tensor, module.DTensor) for tensor in flatten_tensors(arguments)
    )


def run_on_local_shards(
    operator: Operator[Any], run: RunOp, arguments: Sequence[object]
) -> list[Any]:
    """Redistribute DTensor inputs as the op requires, and run it on this rank's shards."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    spec, tensors = operator.spec, flatten_tensors(arguments)
    mesh = _get_mesh(operator, arguments)
    rule = _get_rule(operator, arguments, [list(map(int, tensor.shape)) for tensor in tensors])
    loops = _select_loops(rule, tensors, mesh)
    local_tensors = [
        _get_local_shard(tensor, index, rule, loops) if isinstance(tensor, DTensor) else tensor
        for index, tensor in enumerate(tensors)
    ]
    local_results = run(replace_items(arguments, is_tensor, local_tensors))

    def get_placement(index: int, loop: Any) -> Any:
        if loop is None:
            return Replicate()
        return Partial() if index in loop.summed_results else Shard(dict(loop.results)[index])

    distributed = [
        DTensor.from_local(result, mesh, [get_placement(index, loop) for loop in loops])
        for index, result in enumerate(flatten_tensors(local_results))
    ]
    results = replace_items(local_results, is_tensor, distributed)
    for index, input_index in spec.refs.items():
        results[index] = arguments[input_index]
    return results


def _get_mesh(operator: Operator[Any], arguments: Sequence[object]) -> Any:
    """Return the one mesh of the DTensor inputs, and check that the op can run on them."""
    from torch.distributed.tensor import DTensor

    spec, meshes = operator.spec, []
    for index, port in enumerate(spec.inputs):
        subject, is_ref = f"{spec.name}: input {port.name!r}", index in spec.refs.values()
        for tensor in flatten_tensors([arguments[index]]):
            if not isinstance(tensor, DTensor):
                if is_ref or tensor.requires_grad or (tensor.ndim and not port.values):
                    raise CallError(f"{subject} must be a DTensor, as other inputs are")
                continue
            meshes.append(tensor.device_mesh)
            if meshes[-1] != meshes[0]:
                raise CallError(f"{subject} is on another device mesh than the inputs before it")
            if is_ref and not all(placement.is_replicate() for placement in tensor.placements):
                raise CallError(f"{subject} is updated in place, so it must be replicated")
    return meshes[0]


def _select_loops(rule: Any, tensors: Sequence[Tensor], mesh: Any) -> list[Any]:
    """For each mesh dim, select the loop that keeps the most elements sharded as they are.

    None stands for replication. A loop is split only into equal shards, and is not summed in a
    dtype whose partial sums could overflow.
    """
    from torch.distributed.tensor import Shard

    selected: list[Any] = []
    sizes: dict[Any, int] = {}
    for mesh_dim, rank_count in enumerate(mesh.shape):
        best_loop, best_count = None, 0
        for loop in rule.loops if rule else ():
            dims = rule.get_input_dims(loop)
            placements = {
                i: getattr(tensors[i], "placements", None) for i in (*dims, *rule.get_addends(loop))
            }
            size, remainder = divmod(sizes.get(loop, loop.size or 0), rank_count)
            if None in placements.values() or remainder or not size or loop.is_widened:
                continue
            kept = [i for i, dim in dims.items() if placements[i][mesh_dim] == Shard(dim)]  # type: ignore[index]
            count = sum(tensors[index].numel() for index in kept)
            if count > best_count and rule.allows_sizes(sizes | {loop: size}):
                best_loop, best_count = loop, count
        if best_loop is not None:
            sizes[best_loop] = sizes.get(best_loop, best_loop.size) // rank_count
        selected.append(best_loop)
    return selected


def _get_local_shard(tensor: Any, index: int, rule: Any, loops: Sequence[Any]) -> Tensor:
    """Return this rank's part of the DTensor `index`, given the loop of each mesh dim."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    dims = [loop and rule.get_input_dims(loop).get(index) for loop in loops]
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    # Each rank computes the gradient of a replicated input from its own shards alone.
    gradient_placements = [
        Partial() if loop and dim is None else placement
        for loop, dim, placement in zip(loops, dims, placements, strict=True)
    ]
    local = tensor.redistribute(placements=placements).to_local(grad_placements=gradient_placements)
    # A kernel cannot read an AsyncCollectiveTensor.
    shard: Tensor = local.wait() if hasattr(local, "wait") else local
    for mesh_dim, loop in enumerate(loops):
        if loop and index in rule.get_addends(loop):
            # Only the first rank adds it. A branch would drop it from the others' backward pass.
            coordinate = _get_coordinate(tensor.device_mesh, mesh_dim, shard.device)
            shard = torch.where(coordinate == 0, shard, 0)
    return shard


def _get_coordinate(mesh: Any, mesh_dim: int, device: torch.device) -> Tensor:
    """Return this rank's index along `mesh_dim` as a tensor, without communication."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    indices = torch.arange(mesh.shape[mesh_dim], device=device)
    replicated = DTensor.from_local(indices, mesh, [Replicate()] * mesh.ndim, run_check=False)
    placements = [Shard(0) if dim == mesh_dim else Replicate() for dim in range(mesh.ndim)]
    return replicated.redistribute(placements=placements).to_local()[0]
