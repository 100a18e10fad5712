"""What a sender knows: its transfers, their deliveries, and what is due to each receiver."""

from __future__ import annotations

import enum
import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from xferkit.push.protocol import messages as m
from xferkit.push.protocol.states import Transitions
from xferkit.staging.regions import aligned
from xferkit.staging.sections import Digest


class TransferState(enum.IntEnum):
    WAITING_INPUTS = enum.auto()
    WRITING = enum.auto()
    NOTIFYING = enum.auto()
    DONE = enum.auto()
    CANCEL_PENDING = enum.auto()
    CANCELLED = enum.auto()
    FAILED = enum.auto()


class Stage(enum.IntEnum):
    """How far one delivery has come."""

    ASKING = enum.auto()
    GRANTED = enum.auto()
    DELIVERED = enum.auto()
    ABANDONING = enum.auto()
    ENDED = enum.auto()


LIVE = (TransferState.WAITING_INPUTS, TransferState.WRITING, TransferState.NOTIFYING)
TRANSFER = Transitions(
    ([TransferState.WAITING_INPUTS], "start", TransferState.WRITING),
    ([TransferState.WRITING], "written", TransferState.NOTIFYING),
    ([TransferState.WAITING_INPUTS, TransferState.NOTIFYING], "delivered", TransferState.DONE),
    (LIVE, "fail", TransferState.FAILED),
    (LIVE, "cancel", TransferState.CANCEL_PENDING),
    ([TransferState.CANCEL_PENDING], "released", TransferState.CANCELLED),
)
DELIVERY = Transitions(
    ([Stage.ASKING], "grant", Stage.GRANTED),
    ([Stage.ASKING, Stage.GRANTED], "delivered", Stage.DELIVERED),
    ([Stage.ASKING, Stage.GRANTED, Stage.DELIVERED], "stop", Stage.ABANDONING),
    ([Stage.DELIVERED, Stage.ABANDONING], "end", Stage.ENDED),
)


@attrs.define(eq=False)
class Transfer:
    id: str
    kind: m.ValueKind
    nbytes: int
    to: tuple[str, ...]
    request: str | None = None
    probe: bool = False
    call: Any = None  # The driver's record of the call.
    state: TransferState = TransferState.WAITING_INPUTS
    deliveries: Sequence[Delivery] = ()
    # Whether the value has been given, and whether the caller's stream has filled it since.
    supplied: bool = False
    source_ready: bool = False
    error: Exception | None = None
    # A small value's bytes and checksum, until its first reservation has been sent.
    enclosure: tuple[bytes, int] | None = None
    # The bytes that packing has spared, over all its deliveries.
    spared_bytes: int = 0


@attrs.define(eq=False)
class Delivery:
    """A transfer's dealings with one receiver. They can outlast the transfer's own end."""

    transfer: Transfer
    peer: PeerState
    serial: int
    order: int
    progressed_at: float
    sent_at: float | None = None
    stage: Stage = Stage.ASKING
    enclosed: bool = False
    queued: m.Queued | None = None
    grant: m.Granted | None = None
    # Counts of fragments: in all, handed to a writer, still with a writer, and written.
    fragments: int = 0
    taken: int = 0
    writing: int = 0
    written: int = 0
    unchecked: dict[int, m.Written] = attrs.Factory(dict)
    doubt: bool = False

    @property
    def waits_for_room(self) -> bool:
        return not self.grant and self.queued is not None and self.queued.awaits is m.Wait.ROOM

    @property
    def can_write(self) -> bool:
        if self.transfer.state is not TransferState.WRITING or self.grant is None:
            return False
        return self.taken < min(self.fragments, self.grant.checked + self.grant.window)

    def take_fragment(self, room: float = math.inf) -> Fragment | None:
        """The next fragment, if it fits in `room`. The table must hear how its write ended."""
        grant, number = self.grant, self.taken
        assert grant
        start = number * grant.fragment_bytes
        nbytes = min(grant.fragment_bytes, self.transfer.nbytes - start)
        if aligned(nbytes) > room:
            return None
        self.taken += 1
        self.writing += 1
        offset = grant.offset + number % grant.window * grant.fragment_bytes
        return Fragment(self, number, start, nbytes, offset, grant.token, grant.takes_packed)

    def note_progress(self, now: float) -> None:
        self.progressed_at = now
        self.peer.oldest_moved = min(self.peer.oldest_moved, self.order)

    def explain(self, problem: str) -> str:
        return f"push {self.transfer.id!r:.80}: {self.peer.address} {problem}"


@attrs.define(eq=False)
class PeerState:
    """All that goes to one receiver. Nothing for one receiver ever waits for another."""

    address: str
    in_session: bool = False
    boot: int | None = None
    lease: float = math.inf
    takes_enclosures: bool = False
    deliveries: dict[int, Delivery] = attrs.Factory(dict)
    # For each of its pools, the deliveries that have a fragment to write, in turn.
    ready: dict[int, OrderedDict[Delivery, None]] = attrs.Factory(lambda: defaultdict(OrderedDict))
    requests: list[m.Request] = attrs.Factory(list)
    notices: list[m.Notice] = attrs.Factory(list)
    wrote_at: float = -math.inf
    # The `order` of the oldest delivery that has made progress since the last review.
    oldest_moved: float = math.inf
    # When its deliveries must next be looked at, when the waiting ones were last renewed, and when
    # the receiver last answered that.
    review_at: float = -math.inf
    renewed_at: float = -math.inf
    confirmed_at: float = -math.inf

    def next_ready(self, pool: int) -> Delivery | None:
        """The delivery whose turn it is to write to this pool."""
        ready = self.ready.get(pool)
        while ready:
            if (first := next(iter(ready))).can_write:
                return first
            del ready[first]
        self.ready.pop(pool, None)
        return None

    def take_batch(self, pool: int, room: int) -> list[Fragment]:
        """Fragments of all deliveries that are ready for this pool, in up to `room` bytes."""
        batch: list[Fragment] = []
        while len(batch) < m.MAX_BATCH and (delivery := self.next_ready(pool)):
            if (fragment := delivery.take_fragment(room)) is None:
                break
            room -= aligned(fragment.nbytes)
            batch.append(fragment)
        return batch


class Fragment(NamedTuple):
    """`nbytes` of the source from `start`, to be written at `offset` in the receiver's pool."""

    delivery: Delivery
    number: int
    start: int
    nbytes: int
    offset: int
    token: bytes
    may_be_packed: bool


class WriteResult(NamedTuple):
    """How a fragment's write ended. With no digest and no error, it was never started."""

    digest: Digest | None = None
    error: str | None = None
    # Whether its bytes may still land.
    doubt: bool = False
    timed_out: bool = False
