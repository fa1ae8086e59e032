"""The data movement behind the collectives, on validated arguments.

Small arrays are sent inside the rendezvous messages. Large ones go directly from rank to rank after
the rendezvous, and each member reduces one chunk.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opreg.comm.arguments import split_array
from opreg.comm.channel import (
    Channel,
    Ranks,
    SerializedArray,
    deserialize_array,
    get_cached_dtype_name,
    get_storage_dtype,
    serialize_array,
)
from opreg.numerics.reduction import Reduction, reduce_into, reduce_with_function
from opreg.numerics.storage import NDArray

type Chunks = Sequence[NDArray | None]
"""The array for each member, by position, or None for a member that gets nothing."""

_MAX_INLINE_BYTES = 1 << 17
"""The total over all members up to which arrays are sent inside the rendezvous messages."""


def _allocate_arrays(incoming: Sequence[SerializedArray]) -> list[NDArray]:
    return [np.empty(shape, get_storage_dtype(dtype)) for dtype, shape, _ in incoming]


def exchange_chunks(
    channel: Channel,
    ranks: Ranks,
    call: str,
    chunks: Chunks,
    allocate: Callable[[Sequence[SerializedArray]], Sequence[NDArray]] = _allocate_arrays,
) -> dict[int, NDArray]:
    """Send each member its chunk, and return the received ones by sender.

    `allocate` returns the receive buffers for the incoming chunks, in position order.
    """
    byte_count = sum([chunk.nbytes for chunk in chunks if chunk is not None])
    is_inline = byte_count * len(ranks) <= _MAX_INLINE_BYTES
    distinct = {id(chunk): chunk for chunk in chunks if chunk is not None}
    outgoing = {key: serialize_array(chunk, is_inline) for key, chunk in distinct.items()}
    payload = [outgoing.get(id(chunk)) for chunk in chunks]
    sends = {
        rank: chunk
        for rank, chunk in zip(ranks, () if is_inline else chunks, strict=False)
        if chunk is not None and outgoing[id(chunk)][2] is None
    }
    with channel:
        reply = channel.run_rendezvous(ranks, call, payload, _transpose_rows, channel.timeout)
        incoming = {rank: item for rank, item in zip(ranks, reply, strict=True) if item}
        buffers = dict(zip(incoming, allocate(list(incoming.values())), strict=True))
        receives = {}
        for rank, serialized in incoming.items():
            if serialized[2] is not None:
                buffers[rank][...] = deserialize_array(serialized)
            elif rank == channel.rank:
                buffers[rank][...] = sends.pop(rank)
            else:
                receives[rank] = buffers[rank]
        channel.transfer_arrays(call, sends, receives)
    return buffers


def exchange_and_concatenate(
    channel: Channel, ranks: Ranks, call: str, chunks: Chunks, axis: int
) -> NDArray:
    """Exchange chunks, receiving one from every member directly into their concatenation."""
    results = []

    def allocate_views(incoming: Sequence[SerializedArray]) -> Sequence[NDArray]:
        dtype, shape, _ = incoming[0]
        sizes = [serialized[1][axis] for serialized in incoming]
        result_shape = (*shape[:axis], sum(sizes), *shape[axis + 1 :])
        results.append(np.empty(result_shape, get_storage_dtype(dtype)))
        return split_array(results[0], axis, len(sizes), sizes)

    exchange_chunks(channel, ranks, call, chunks, allocate_views)
    return results[0]


def reduce_arrays(
    channel: Channel, ranks: Ranks, call: str, x: NDArray, reduction: Reduction, root: int | None
) -> NDArray | None:
    """Return the reduction on `root`, or on every member if `root` is None; elsewhere None."""
    count, gets_result = len(ranks), root in (None, channel.rank)

    def distribute_total(total: NDArray) -> Chunks:
        return [total if root in (None, rank) else None for rank in ranks]

    with channel:
        if not isinstance(reduction, str) or x.nbytes * count <= _MAX_INLINE_BYTES:
            return _reduce_inline(channel, ranks, call, x, reduction, distribute_total)
        # A reduce-scatter into the result's own memory, followed by a gather.
        sizes = [(x.size + offset) // count for offset in range(count)]
        result = np.empty(x.shape, x.dtype)
        views = dict(zip(ranks, split_array(result.reshape(-1), 0, count, sizes), strict=True))
        local_view = views.pop(channel.rank)
        chunks = split_array(x.ravel(), 0, count, sizes)
        _reduce_chunks(channel, ranks, call, chunks, reduction, local_view)
        sends = {rank: local_view for rank in views if root in (None, rank)}
        channel.transfer_arrays(call, sends, views if gets_result else {})
        return result if gets_result else None


def reduce_and_scatter(
    channel: Channel,
    ranks: Ranks,
    call: str,
    x: NDArray,
    reduction: Reduction,
    axis: int,
    sizes: Sequence[int] | None,
) -> NDArray:
    """Return this member's chunk, along `axis`, of the reduction."""
    split = partial(split_array, axis=axis, count=len(ranks), sizes=sizes)
    chunks = split(x)
    with channel:
        if not isinstance(reduction, str) or x.nbytes * len(ranks) <= _MAX_INLINE_BYTES:
            result = _reduce_inline(channel, ranks, call, x, reduction, split)
            assert result is not None
            return result
        result = np.empty(chunks[ranks.index(channel.rank)].shape, x.dtype)
        _reduce_chunks(channel, ranks, call, chunks, reduction, result.reshape(-1))
        return result


def _reduce_inline(
    channel: Channel,
    ranks: Ranks,
    call: str,
    x: NDArray,
    reduction: Reduction,
    distribute_total: Callable[[NDArray], Chunks],
) -> NDArray | None:
    """Reduce whole arrays on the leader, and return this member's chunk of the total."""
    dtype = get_cached_dtype_name(x.dtype)

    def make_replies(payloads: list[SerializedArray]) -> list[SerializedArray | None]:
        if isinstance(reduction, str):
            total = np.empty(x.shape, x.dtype)
            operands = [np.frombuffer(payload[2], x.dtype) for payload in payloads]
            reduce_into(total.reshape(-1), operands, reduction, dtype)
        else:
            total = reduce_with_function(list(map(deserialize_array, payloads)), reduction, dtype)
        serialized = serialize_array(total)
        return [
            serialized if chunk is total else None if chunk is None else serialize_array(chunk)
            for chunk in distribute_total(total)
        ]

    reply = channel.run_rendezvous(ranks, call, serialize_array(x), make_replies, channel.timeout)
    return None if reply is None else deserialize_array(reply).copy()


def _reduce_chunks(
    channel: Channel,
    ranks: Ranks,
    call: str,
    chunks: Sequence[NDArray],
    reduction: str,
    out: NDArray,
) -> None:
    """Send each member its chunk, and reduce this member's chunks into the flat array `out`."""
    channel.run_rendezvous(ranks, call, None, list, channel.timeout)
    sends = dict(zip(ranks, chunks, strict=True))
    local_chunk = sends.pop(channel.rank)
    # The first reduction step may overwrite its operands, so one chunk is received into `out`.
    buffers = [out, *np.empty((max(len(sends) - 1, 0), out.size), out.dtype)]
    operands = dict(zip(sends, buffers, strict=False))
    receives = {rank: buffer.reshape(local_chunk.shape) for rank, buffer in operands.items()}
    channel.transfer_arrays(call, sends, receives)
    operands[channel.rank] = local_chunk.ravel()
    reduce_into(
        out, [operands[rank] for rank in ranks], reduction, get_cached_dtype_name(out.dtype)
    )


def _transpose_rows[Item](rows: list[list[Item]]) -> list[tuple[Item, ...]]:
    return list(zip(*rows, strict=True))
