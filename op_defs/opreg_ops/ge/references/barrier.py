"""ge.DistributeBarrier."""

import opreg
from opreg.numerics.storage import NDArray

_HEADER_SIZE = 4  # The elements of elastic_info before its two rank maps.


def distribute_barrier(
    x_ref: NDArray,
    time_out: NDArray | None,
    elastic_info: NDArray | None,
    *,
    group: str,
    world_size: int,
) -> NDArray:
    active = _parse_active_positions(elastic_info, world_size)
    communicator = opreg.communicator()
    members = communicator.group(group)
    if len(members) != world_size:
        raise opreg.CommError(f"world_size is {world_size}, but group {group!r} has {len(members)}")
    active_ranks = tuple(members[position] for position in active)
    if communicator.rank in active_ranks:
        call = f"DistributeBarrier(group={group!r})"
        microseconds = 0 if time_out is None else max(int(time_out[0]), 0)
        communicator.barrier(active_ranks, call=call, timeout=microseconds / 1e6)
    return x_ref


def _parse_active_positions(elastic_info: NDArray | None, world_size: int) -> range | list[int]:
    if elastic_info is None or elastic_info[0] == 0:
        return range(world_size)
    info = elastic_info.tolist()
    is_enabled, active_count = info[:2]
    if is_enabled != 1:
        raise opreg.CallError(f"elastic_info[0] must be 0 or 1, got {is_enabled}")
    new_ranks, original_ranks = info[_HEADER_SIZE:][:world_size], info[_HEADER_SIZE + world_size :]
    active = [position for position, rank in enumerate(new_ranks) if rank != -1]
    if active_count != len(active):
        raise opreg.CallError(
            f"elastic_info[1] counts {active_count} active ranks, "
            f"but its first map keeps {len(active)}"
        )
    if not all(
        0 <= new_ranks[p] < active_count and original_ranks[new_ranks[p]] == p for p in active
    ):
        raise opreg.CallError(
            f"the maps of elastic_info must be inverses, got {new_ranks} and {original_ranks}"
        )
    return active
