"""The rendezvous protocol, timeouts and failure handling, implemented once above all transports.

The lowest member of a collective is its leader: the others send it their calls, and it compares
them and replies. That costs two messages per member for any group size. If the calls differ, every
member gets an error and the job continues. Any other failure is broadcast to the job, and is final.
"""

import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import count
from time import monotonic
from typing import Any, NoReturn

from opreg.comm.channel import Channel, Ranks, ReplyFunction, format_ranks
from opreg.comm.transports.base import ENDED, FAILED, Message, Transport
from opreg.numerics.storage import NDArray
from opreg.support.errors import CommError
from opreg.support.messages import join_words

# Message kinds. Any other kind is the tag of a point-to-point message.
_ARRIVAL, _REPLY, _PROBE, _OVERDUE = "arrival", "reply", "probe", "overdue"

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 2.0
_LEADER_GRACE_SECONDS = 0.5
"""The time that a leader has to name the late ranks before it is reported as late itself."""

# See Note [messages are plain tuples].
type _Arrival = tuple[Ranks, str, object]
"""The members, call and payload that a rank sends to the leader."""

type _ProbeId = tuple[int, int]
"""The rank that started a deadlock probe, and a sequence number."""

type _ProbePath = tuple[tuple[int, str], ...]
"""The blocked ranks that a probe has visited, each with its call."""


class _PendingWait:
    """What a rank is blocked on: a message of one kind from each of `missing`."""

    def __init__(self, kind: str, call: str, missing: set[int]) -> None:
        self.kind = kind
        self.call = call
        self.missing = missing
        self.is_point_to_point = kind not in (_ARRIVAL, _REPLY)
        """If True, a message from any one of `missing` ends the wait."""
        self.sent_probes: set[_ProbeId] = set()

    def format_timeout(self, timeout: float) -> str:
        action = "send for" if self.is_point_to_point else "call"
        return f"{format_ranks(self.missing)} did not {action} {self.call} within {timeout:g} s"


class RendezvousChannel(Channel):
    """The channel of every engine."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self.rank = transport.rank
        self.timeout = timeout
        self.failure = None
        self.message_tag = "point-to-point"
        """A point-to-point message is received only under the tag with which it was sent."""
        self._transport = transport
        self._collective_lock = threading.Lock()
        self._inbox: defaultdict[tuple[str, int], deque[tuple[int, Any]]] = defaultdict(deque)
        """By kind and source, the unread contents with their sequence numbers."""
        self._sent_counts: Counter[int] = Counter()
        self._received_counts: Counter[int] = Counter()
        self._ended_ranks: set[int] = set()
        self._pending_wait: _PendingWait | None = None
        self._sequence_numbers = count()
        self._mismatch_error: CommError | None = None

    def __enter__(self) -> None:
        if self.failure is not None:
            raise CommError(self.failure)
        if not self._collective_lock.acquire(blocking=False):
            raise CommError(f"rank {self.rank} started a collective while it was in another")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and error is not self._mismatch_error:
                self.report_error(error)
        finally:
            self._collective_lock.release()

    def run_rendezvous[Payload, Reply](
        self,
        members: Ranks,
        call: str,
        payload: Payload,
        make_replies: ReplyFunction[Payload, Reply],
        timeout: float,
    ) -> Reply:
        leader = min(members)
        if self.rank == leader:
            return self._lead_rendezvous(members, call, payload, make_replies, timeout)
        self._send_counted(leader, _ARRIVAL, (members, call, payload))
        self._wait_for_messages(_PendingWait(_REPLY, call, {leader}), timeout)
        reply: Reply
        mismatch, reply = self._pop_content(_REPLY, leader)
        if mismatch:
            self._raise_mismatch(mismatch)
        return reply

    def _lead_rendezvous[Payload, Reply](
        self,
        members: Ranks,
        call: str,
        payload: Payload,
        make_replies: ReplyFunction[Payload, Reply],
        timeout: float,
    ) -> Reply:
        self._inbox[_ARRIVAL, self.rank].append((0, (members, call, payload)))
        missing = {rank for rank in members if not self._inbox[_ARRIVAL, rank]}
        self._wait_for_messages(_PendingWait(_ARRIVAL, call, missing), timeout)
        self._drain_messages()  # A member that arrived early may have timed out since.
        arrivals = [self._pop_content(_ARRIVAL, rank) for rank in members]
        if any(arrival[1] != call or arrival[0] != members for arrival in arrivals):
            mismatch = self._format_mismatch(members, call, arrivals)
            for rank in members:
                if rank != self.rank:
                    self._send_counted(rank, _REPLY, (mismatch, None))
            self._raise_mismatch(mismatch)
        replies = make_replies([arrival[2] for arrival in arrivals])
        for rank, reply in zip(members, replies, strict=True):
            if rank != self.rank:
                self._send_counted(rank, _REPLY, (None, reply))
        return replies[members.index(self.rank)]

    def _raise_mismatch(self, message: str) -> NoReturn:
        self._mismatch_error = CommError(message)
        raise self._mismatch_error

    def _format_mismatch(self, members: Ranks, call: str, arrivals: list[_Arrival]) -> str:
        """Describe how the calls differ, the least common one first."""
        callers = defaultdict(list)
        is_reordered = any(arrival[0] != members for arrival in arrivals)
        for rank, (peer_members, peer_call, _) in zip(members, arrivals, strict=True):
            if is_reordered and set(peer_members) != set(members):
                self._abort_job(
                    f"rank {rank} called {peer_call} among {format_ranks(peer_members)}, and rank "
                    f"{self.rank} called {call} among {format_ranks(members)}; "
                    "each waits for the other"
                )
            order = f" in the order {list(peer_members)}" if is_reordered else ""
            callers[peer_call + order].append(rank)
        by_frequency = sorted(callers.items(), key=lambda item: (len(item[1]), -min(item[1])))
        rarest, *others = (f"{format_ranks(ranks)} called {text}" for text, ranks in by_frequency)
        return f"{rarest}, but {join_words(others[-3:], 'and')}"

    def transfer_arrays(
        self, call: str, sends: Mapping[int, NDArray], receives: Mapping[int, NDArray]
    ) -> None:
        if not sends and not receives:
            return
        deadline = monotonic() + self.timeout
        wait_for_transfer = self._transport.start_transfer(sends, receives)
        while pending_ranks := wait_for_transfer(_MIN_POLL_SECONDS):
            self._drain_messages()
            if monotonic() > deadline:
                self._abort_job(
                    f"{format_ranks(pending_ranks)} did not finish {call} within {self.timeout:g} s"
                )

    def send_payload(self, destination: int, payload: object) -> None:
        if destination == self.rank:
            self._inbox[self.message_tag, self.rank].append((next(self._sequence_numbers), payload))
        else:
            self._send_counted(destination, self.message_tag, payload)

    def receive_payload(self, sources: Ranks, call: str) -> tuple[int, Any]:
        tag = self.message_tag
        if not any(self._inbox[tag, rank] for rank in sources):
            if sources == (self.rank,):
                self._abort_job(f"rank {self.rank} called {call}, but has sent itself nothing")
            wait = _PendingWait(tag, call, set(sources) - {self.rank})
            self._wait_for_messages(wait, self.timeout)
        _, source = min(
            (queue[0][0], rank) for rank in sources if (queue := self._inbox[tag, rank])
        )
        return source, self._pop_content(tag, source)

    def get_device_group(self, members: Ranks, device: object) -> object:
        return self._transport.get_device_group(members, device, self.timeout)

    def report_error(self, error: BaseException) -> None:
        """Fail the job because this rank has raised `error`."""
        if error is self._mismatch_error:
            self._fail_job(str(error))
        else:
            self._fail_job(f"rank {self.rank} raised {type(error).__name__}: {error}")

    def announce_end(self) -> None:
        """Tell the other ranks that this one makes no more calls."""
        self._broadcast_message(ENDED, None)

    def wait_for_peers(self, timeout: float = math.inf) -> bool:
        """After `announce_end`, wait until all ranks have ended. Return False on a timeout.

        `timeout` counts from the moment that the job has failed. Until then there is no limit.
        """
        deadline = math.inf
        while len(self._ended_ranks) < self._transport.world_size - 1:
            if self.failure is not None:
                deadline = min(deadline, monotonic() + timeout)
            if monotonic() >= deadline:
                return False
            message = self._transport.receive_message(min(timeout, _MAX_POLL_SECONDS))
            if message and message[0] in (ENDED, FAILED):
                self._handle_message(message)
        return True

    def _broadcast_message(self, kind: str, content: object) -> None:
        message = (kind, self.rank, content)
        for rank in range(self._transport.world_size):
            if rank != self.rank:
                self._transport.send_message(rank, message)

    def _fail_job(self, reason: str) -> None:
        # A failure that another rank has already announced is more likely the cause.
        while self.failure is None and (message := self._transport.receive_message(0)):
            if message[0] in (ENDED, FAILED):
                self._handle_message(message)
        if self.failure is None:
            self.failure = reason
            self._broadcast_message(FAILED, reason)

    def _abort_job(self, reason: str) -> NoReturn:
        self._fail_job(reason)
        raise CommError(self.failure)

    def _send_counted(self, destination: int, kind: str, content: object) -> None:
        self._sent_counts[destination] += 1
        self._transport.send_message(destination, (kind, self.rank, content))

    def _pop_content(self, kind: str, source: int) -> Any:
        return self._inbox[kind, source].popleft()[1]

    def _wait_for_messages(self, wait: _PendingWait, timeout: float) -> None:
        """Handle messages until `wait` is satisfied. Send deadlock probes while none arrives."""
        self._pending_wait, now = wait, monotonic()
        deadline, probe_interval, has_asked_leader = now + timeout, _MIN_POLL_SECONDS, False
        probe_time, ended_count = now + probe_interval, 0
        try:
            while wait.missing:
                if self.failure is not None:
                    raise CommError(self.failure)
                if ended_count < len(self._ended_ranks):
                    ended_count = len(self._ended_ranks)
                    self._check_ended_ranks(wait)
                message = self._transport.receive_message(max(min(deadline, probe_time) - now, 0))
                if message:
                    self._handle_message(message)
                now = monotonic()
                if message is None and now >= deadline:
                    if wait.kind != _REPLY or has_asked_leader:
                        self._abort_job(wait.format_timeout(timeout))
                    self._send_query(_OVERDUE, wait.missing, (wait.call, timeout))
                    deadline, probe_time = now + _LEADER_GRACE_SECONDS, math.inf
                    has_asked_leader = True
                elif message is None and now >= probe_time:
                    self._forward_probe(wait, (self.rank, next(self._sequence_numbers)), ())
                    probe_interval = min(2 * probe_interval, _MAX_POLL_SECONDS)
                    probe_time = now + probe_interval
        finally:
            self._pending_wait = None

    def _check_ended_ranks(self, wait: _PendingWait) -> None:
        ended = wait.missing & self._ended_ranks
        if ended and (not wait.is_point_to_point or ended == wait.missing):
            action = "sending for" if wait.is_point_to_point else "calling"
            self._abort_job(f"{format_ranks(ended)} ended without {action} {wait.call}")

    def _drain_messages(self) -> None:
        while self.failure is None and (message := self._transport.receive_message(0)):
            self._handle_message(message)
        if self.failure is not None:
            raise CommError(self.failure)

    def _handle_message(self, message: Message) -> None:
        kind, source, content = message
        if kind == FAILED:
            self.failure = self.failure or content
        elif kind == ENDED:
            self._ended_ranks.add(source)
        elif kind in (_PROBE, _OVERDUE):
            received_count, query = content
            if received_count != self._sent_counts[source]:
                return  # The message that the sender waits for may be in flight.
            if kind == _PROBE:
                self._handle_probe(*query)
            else:
                self._handle_overdue(*query)
        else:
            self._received_counts[source] += 1
            self._inbox[kind, source].append((next(self._sequence_numbers), content))
            wait = self._pending_wait
            if wait and wait.kind == kind and source in wait.missing:
                wait.missing -= wait.missing if wait.is_point_to_point else {source}

    def _send_query(self, kind: str, ranks: Iterable[int], query: object) -> None:
        """Send a query to ranks that this one waits for, with the count of messages from each."""
        for rank in ranks:
            content = (self._received_counts[rank], query)
            self._transport.send_message(rank, (kind, self.rank, content))

    def _handle_overdue(self, call: str, timeout: float) -> NoReturn:
        """Fail the job for a member that timed out on this leader, and name the late ranks."""
        wait = self._pending_wait
        if wait and wait.kind == _ARRIVAL and wait.call == call:
            self._abort_job(wait.format_timeout(timeout))
        reason = _PendingWait(_REPLY, call, {self.rank}).format_timeout(timeout)
        cause = f"; it waits for {format_ranks(wait.missing)} in {wait.call}" if wait else ""
        self._abort_job(reason + cause)

    def _handle_probe(self, probe: _ProbeId, path: _ProbePath) -> None:
        wait, is_origin = self._pending_wait, probe[0] == self.rank
        if wait and probe not in wait.sent_probes and not is_origin:
            self._forward_probe(wait, probe, path)
        elif wait and probe in wait.sent_probes and is_origin:
            steps = [f"rank {rank} called {call}" for rank, call in path]
            self._abort_job(f"{join_words(steps[:8], 'and')}; each waits for the other")

    def _forward_probe(self, wait: _PendingWait, probe: _ProbeId, path: _ProbePath) -> None:
        """Send a Chandy-Misra-Haas probe. One that returns through blocked ranks proves a deadlock.

        Only the probe of a cycle's lowest rank has to return, so none is sent below its origin.
        """
        wait.sent_probes.add(probe)
        if not wait.is_point_to_point or len(wait.missing) == 1:
            destinations = [rank for rank in wait.missing if rank >= probe[0]]
            self._send_query(_PROBE, destinations, (probe, (*path, (self.rank, wait.call))))
