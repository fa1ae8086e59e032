"""The ccl collectives. Each op selects its group and calls the communicator."""

import opreg
from opreg.comm.channel import Ranks
from opreg.comm.communicator import EQUAL_GROUPS, WORLD
from opreg.numerics.storage import NDArray

_REDUCTIONS = {"prod": "product", "avg": "average"}


def get_participants(in_group: bool = False, num_workers: int | None = None) -> Ranks:
    """Return the ranks of this rank's group or of the job, and check their number."""
    communicator = opreg.communicator()
    members = communicator.group(EQUAL_GROUPS if in_group else WORLD)
    if num_workers not in (None, len(members)):
        scope = f"the group of rank {communicator.rank}" if in_group else "the job"
        raise opreg.CommError(f"num_workers is {num_workers}, but {scope} has {len(members)}")
    return members


def allreduce(x: NDArray, *, op_type: str, in_group: bool) -> NDArray:
    reduction = _REDUCTIONS.get(op_type, op_type)
    call = f"ccl.allreduce({in_group=})"
    return opreg.communicator().all_reduce(
        x, get_participants(in_group), reduction=reduction, call=call
    )


def allgather(x: NDArray, *, num_workers: int, in_group: bool) -> NDArray:
    members = get_participants(in_group, num_workers)
    return opreg.communicator().all_gather(x, members, call=f"ccl.allgather({in_group=})")


def scatter_from_worker0(x: NDArray, *, num_workers: int, axis: int) -> NDArray:
    members = get_participants(num_workers=num_workers)
    call = "ccl.scatter_from_worker0"
    return opreg.communicator().scatter(x, members, root=0, axis=axis, call=call)


def broadcast_from_worker0(x: NDArray) -> NDArray:
    return opreg.communicator().broadcast(x, root=0, call="ccl.broadcast_from_worker0")
