"""The collectives, each written once for all engines."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from numbers import Real

from opreg.comm.algorithms import (
    Chunks,
    exchange_and_concatenate,
    exchange_chunks,
    reduce_and_scatter,
    reduce_arrays,
)
from opreg.comm.arguments import (
    format_array_type,
    format_call,
    get_reduction_name,
    normalize_axis,
    normalize_ranks,
    normalize_sizes,
    require_array,
    split_array,
)
from opreg.comm.channel import Channel, Ranks, deserialize_array, serialize_array
from opreg.numerics.reduction import Reduction
from opreg.numerics.storage import NDArray
from opreg.runtime.agreement import current_collective
from opreg.support.errors import CallError, CommError
from opreg.support.messages import format_unknown_name, truncate_repr

WORLD = "world"
"""The name of the group of all ranks."""

EQUAL_GROUPS = "group"
"""The name of the groups that `spawn(groups=G)` creates."""

type Members = str | Sequence[int]
"""The name of a group, or distinct ranks. A member's index in that order is its position."""

type GroupTable = Mapping[str, tuple[Ranks, ...]]
"""For each group name, the disjoint groups of that name."""


class Communicator:
    """One rank's interface to its job. `opreg.communicator()` returns it.

    Every member of a collective calls it with the same members, arguments, dtype and shape. Roots,
    sources and destinations are ranks, not positions. Inputs are never modified, and results are
    new arrays.

    Attributes:
        rank: The index of this rank in the job.
        world_size: The number of ranks in the job.
        timeout: The maximum time that a collective waits, in seconds.
    """

    def __init__(self, channel: Channel, groups: GroupTable) -> None:
        self.channel = channel
        self.rank = channel.rank
        self.world_size = len(groups[WORLD][0])
        self.timeout = channel.timeout
        self._groups = groups
        self._joined_groups: dict[str, Ranks] = {}

    def group(self, name: str) -> Ranks:
        """Return the members of this rank's group of a name.

        Args:
            name: "world", "group", or a name that `spawn` was given.

        Returns:
            The ranks, in position order.

        Raises:
            CommError: The name is unknown, or this rank is in no group of that name.
        """
        if name not in self._joined_groups:
            if name not in self._groups:
                raise CommError(format_unknown_name("group", name, self._groups))
            matches = [members for members in self._groups[name] if self.rank in members]
            if not matches:
                raise CommError(f"rank {self.rank} is not in group {name!r}")
            self._joined_groups[name] = matches[0]
        return self._joined_groups[name]

    def barrier(
        self, members: Members = WORLD, *, call: str = "", timeout: float | None = None
    ) -> None:
        """Block until all members have made the same call.

        Args:
            members: The name of a group, or distinct ranks in position order.
            call: Text that must be equal on all members; by default, the running op and its attrs.
            timeout: The maximum wait in seconds. The job's timeout is its default and its bound.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks = self._resolve_members(members)
        if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
            raise CallError(f"timeout must be a number of seconds, got {truncate_repr(timeout)}")
        call = call or current_collective.get() or "barrier()"
        timeout = min(timeout or self.timeout, self.timeout)
        with self.channel:
            self.channel.run_rendezvous(ranks, call, None, list, timeout)

    def all_reduce(
        self, x: NDArray, members: Members = WORLD, *, reduction: Reduction = "sum", call: str = ""
    ) -> NDArray:
        """Reduce the members' arrays elementwise, in position order.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            reduction: The name of a reduction, or a function of two arrays.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The reduction, on every member.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        x = require_array(x)
        call = format_call(call, "all_reduce", x, reduction=get_reduction_name(reduction, x))
        result = reduce_arrays(
            self.channel, self._resolve_members(members), call, x, reduction, None
        )
        assert result is not None
        return result

    def reduce(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        root: int,
        reduction: Reduction = "sum",
        call: str = "",
    ) -> NDArray | None:
        """Reduce the members' arrays like `all_reduce`, to one rank.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            root: The rank that gets the result.
            reduction: The name of a reduction, or a function of two arrays.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The reduction on `root`, and None on the other members.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        x = require_array(x)
        call = format_call(call, "reduce", x, root=root, reduction=get_reduction_name(reduction, x))
        ranks = self._resolve_members(members, root)
        return reduce_arrays(self.channel, ranks, call, x, reduction, root)

    def reduce_scatter(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        reduction: Reduction = "sum",
        call: str = "",
    ) -> NDArray:
        """Reduce the members' arrays like `all_reduce`, and split the result among them.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            axis: The axis that is split.
            sizes: The size of each member's chunk on `axis`; by default, equal sizes.
            reduction: The name of a reduction, or a function of two arrays.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            This member's chunk of the reduction.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks = self._resolve_members(members)
        axis, sizes = normalize_axis(axis, x), normalize_sizes(sizes)
        name = get_reduction_name(reduction, x)
        call = format_call(call, "reduce_scatter", x, axis=axis, sizes=sizes, reduction=name)
        return reduce_and_scatter(self.channel, ranks, call, x, reduction, axis, sizes)

    def all_gather(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        axis: int = 0,
        uneven: bool = False,
        call: str = "",
    ) -> NDArray:
        """Concatenate the members' arrays in position order.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            axis: The axis of concatenation.
            uneven: Whether the members' sizes on `axis` may differ.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The concatenation, on every member.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks, axis = self._resolve_members(members), normalize_axis(axis, x)
        call = format_call(call, "all_gather", x, axis if uneven else None, axis=axis)
        return exchange_and_concatenate(self.channel, ranks, call, [x] * len(ranks), axis)

    def gather(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        root: int,
        axis: int = 0,
        uneven: bool = False,
        call: str = "",
    ) -> NDArray | None:
        """Concatenate the members' arrays like `all_gather`, on one rank.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            root: The rank that gets the result.
            axis: The axis of concatenation.
            uneven: Whether the members' sizes on `axis` may differ.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The concatenation on `root`, and None on the other members.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks, axis = self._resolve_members(members, root), normalize_axis(axis, x)
        call = format_call(call, "gather", x, axis if uneven else None, root=root, axis=axis)
        chunks = [x if rank == root else None for rank in ranks]
        if self.rank == root:
            return exchange_and_concatenate(self.channel, ranks, call, chunks, axis)
        exchange_chunks(self.channel, ranks, call, chunks)
        return None

    def scatter(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        root: int,
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        call: str = "",
    ) -> NDArray:
        """Split one rank's array among the members.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            root: The rank whose array is split.
            axis: The axis that is split.
            sizes: The size of each member's chunk on `axis`; by default, equal sizes.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            This member's chunk of the root's `x`.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks = self._resolve_members(members, root)
        axis, sizes = normalize_axis(axis, x), normalize_sizes(sizes)
        call = format_call(call, "scatter", x, root=root, axis=axis, sizes=sizes)
        chunks = split_array(x, axis, len(ranks), sizes)
        outgoing: Chunks = chunks if self.rank == root else [None] * len(ranks)
        return exchange_chunks(self.channel, ranks, call, outgoing)[int(root)]

    def broadcast(
        self, x: NDArray, members: Members = WORLD, *, root: int, call: str = ""
    ) -> NDArray:
        """Copy one rank's array to all members.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            root: The rank whose array is copied.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The root's `x`.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks, x = self._resolve_members(members, root), require_array(x)
        call = format_call(call, "broadcast", x, root=root)
        chunks = [x if self.rank == root else None] * len(ranks)
        return exchange_chunks(self.channel, ranks, call, chunks)[int(root)]

    def all_to_all(
        self,
        x: NDArray,
        members: Members = WORLD,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        call: str = "",
    ) -> NDArray:
        """Split each member's array into equal chunks, and send one to each member.

        Args:
            x: A NumPy array, with the same dtype and shape on every member.
            members: The name of a group, or distinct ranks in position order.
            split_axis: The axis that is split.
            concat_axis: The axis of concatenation.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The received chunks, concatenated in position order.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        ranks = self._resolve_members(members)
        split_axis, concat_axis = normalize_axis(split_axis, x), normalize_axis(concat_axis, x)
        call = format_call(call, "all_to_all", x, split_axis=split_axis, concat_axis=concat_axis)
        chunks = split_array(x, split_axis, len(ranks))
        return exchange_and_concatenate(self.channel, ranks, call, chunks, concat_axis)

    def exchange(
        self, pieces: Mapping[int, NDArray], members: Members = WORLD, *, call: str = ""
    ) -> dict[int, NDArray]:
        """Send arrays of any dtype and shape to any of the members.

        Args:
            pieces: The arrays to send, by destination rank.
            members: The name of a group, or distinct ranks in position order.
            call: Text that must be equal on all members; by default, the running op and its attrs.

        Returns:
            The arrays that were sent to this rank, by source rank.

        Raises:
            CallError: An argument is invalid.
            CommError: The members' calls differ, or the job has failed.
        """
        if not isinstance(pieces, Mapping):
            raise CallError(f"pieces must map ranks to arrays, got {truncate_repr(pieces)}")
        ranks = self._resolve_members(members, *pieces)
        arrays = {rank: require_array(piece) for rank, piece in pieces.items()}
        call = call or current_collective.get() or "exchange()"
        return exchange_chunks(self.channel, ranks, call, [arrays.get(rank) for rank in ranks])

    def send(self, x: NDArray, destination: int) -> None:
        """Send a copy of an array without blocking. Messages to one rank arrive in order.

        Args:
            x: A NumPy array.
            destination: The receiving rank.

        Raises:
            CallError: An argument is invalid.
            CommError: The job has failed.
        """
        (destination,) = self._resolve_ranks([destination])
        x = require_array(x)
        payload = (format_array_type(x), serialize_array(x))
        with self.channel:
            self.channel.send_payload(destination, payload)

    def recv(self, like: NDArray, source: int, *, call: str = "") -> NDArray:
        """Wait for the next array from one rank.

        Args:
            like: An array with the dtype and shape that the message must have.
            source: The sending rank.
            call: Text that describes the call in error messages.

        Returns:
            The array.

        Raises:
            CallError: An argument is invalid.
            CommError: The message has another type, no sender is left, or the job has failed.
        """
        return self.recv_any(like, [source], call=call)[1]

    def recv_any(
        self, like: NDArray, sources: Members = WORLD, *, call: str = ""
    ) -> tuple[int, NDArray]:
        """Wait for the next array from any of several ranks.

        Args:
            like: An array with the dtype and shape that the message must have.
            sources: The name of a group, or distinct ranks.
            call: Text that describes the call in error messages.

        Returns:
            The sending rank and the array.

        Raises:
            CallError: An argument is invalid.
            CommError: The message has another type, no sender is left, or the job has failed.
        """
        like = require_array(like)
        ranks, call = self._resolve_ranks(sources), format_call(call, "recv", like)
        with self.channel:
            source, (sent_type, serialized) = self.channel.receive_payload(ranks, call)
        if sent_type != format_array_type(like):
            raise CommError(f"rank {source} sent {sent_type}, but rank {self.rank} called {call}")
        return source, deserialize_array(serialized).copy()

    def _resolve_ranks(self, members: Members) -> Ranks:
        if isinstance(members, str):
            return self.group(members)
        try:
            return normalize_ranks(tuple(members), self.world_size)
        except (TypeError, ValueError):
            raise CallError(
                f"expected distinct ranks from 0 to {self.world_size - 1}, "
                f"got {truncate_repr(members)}"
            ) from None

    def _resolve_members(self, members: Members, *required: int) -> Ranks:
        """Return the ranks of `members`, which must include this rank and those `required`."""
        ranks = self._resolve_ranks(members)
        for rank in (self.rank, *required):
            if rank not in ranks:
                raise CallError(
                    f"rank {truncate_repr(rank)} is not among the "
                    f"members {truncate_repr(list(ranks))}"
                )
        return ranks


current_communicator: ContextVar[Communicator | None] = ContextVar(
    "opreg_communicator", default=None
)
"""The communicator of the rank that runs in this context."""
