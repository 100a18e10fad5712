"""The sender's half of the protocol. Calls bring events and the time, and results pile up."""

from __future__ import annotations

import enum
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
from msgspec.structs import replace

from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.push import messages as m
from xferkit.push.machine import Tombstones, Transitions
from xferkit.regions import aligned


class State(enum.IntEnum):
    WAITING_INPUTS = enum.auto()
    WRITING = enum.auto()
    NOTIFYING = enum.auto()
    DONE = enum.auto()
    CANCEL_PENDING = enum.auto()
    CANCELLED = enum.auto()
    FAILED = enum.auto()


class ShardState(enum.IntEnum):
    ASKING = enum.auto()
    GRANTED = enum.auto()
    DELIVERED = enum.auto()
    ABANDONING = enum.auto()
    ENDED = enum.auto()


LIVE = (State.WAITING_INPUTS, State.WRITING, State.NOTIFYING)
TRANSFER = Transitions(
    ([State.WAITING_INPUTS], "start", State.WRITING),
    ([State.WRITING], "written", State.NOTIFYING),
    ([State.NOTIFYING], "delivered", State.DONE),
    (LIVE, "fail", State.FAILED),
    (LIVE, "cancel", State.CANCEL_PENDING),
    ([State.CANCEL_PENDING], "released", State.CANCELLED),
)
SHARD = Transitions(
    ([ShardState.ASKING], "grant", ShardState.GRANTED),
    ([ShardState.GRANTED], "delivered", ShardState.DELIVERED),
    ([ShardState.ASKING, ShardState.GRANTED, ShardState.DELIVERED], "stop", ShardState.ABANDONING),
    ([ShardState.DELIVERED, ShardState.ABANDONING], "end", ShardState.ENDED),
)

_SILENT = "did not answer. Check that a connector listens there, and that its port is open."
_STALLED = "stopped taking the bytes. Check that it is alive, or raise timeout."
_KEPT_WAITING = {
    m.Wait.ROOM: "had no room in its pool. Receive sooner there, or raise its pool_size.",
    m.Wait.DESTINATION: "has a pool smaller than the value. Raise its pool_size, or call "
    "receive(id, into=...) there, which streams it.",
    m.Wait.ID: "is taking this id from another sender. Use an id of your own.",
}


@attrs.define(eq=False)
class Transfer:
    id: str
    kind: m.Kind
    nbytes: int
    to: tuple[str, ...]
    request: str | None = None
    probe: bool = False
    handle: Any = None  # The driver's.
    state: State = State.WAITING_INPUTS
    shards: Sequence[Shard] = ()
    sourced_at: float | None = None
    source_ready: bool = False
    error: Exception | None = None


@attrs.define(eq=False)
class Shard:
    """A transfer's dealings with one receiver. They can outlast the transfer's own end."""

    transfer: Transfer
    line: Line
    serial: int
    order: int
    progressed_at: float
    sent_at: float = -math.inf
    state: ShardState = ShardState.ASKING
    asked: bool = False
    awaits: m.Wait | None = None
    grant: m.Granted | None = None
    chunks: int = 0
    taken: int = 0
    writing: int = 0
    written: int = 0
    unchecked: dict[int, m.Written] = attrs.Factory(dict)
    listed: bool = False
    doubt: bool = False


@attrs.define(eq=False)
class Line:
    """All that goes to one address. Nothing on one line ever waits for another."""

    address: str
    open: bool = False
    boot: int | None = None
    lease: float = math.inf
    shards: dict[int, Shard] = attrs.Factory(dict)
    # By pool: the shards that have a chunk to write.
    ready: dict[int, deque[Shard]] = attrs.Factory(dict)
    requests: list[m.Request] = attrs.Factory(list)
    notices: list[m.Notice] = attrs.Factory(list)
    wrote_at: float = -math.inf
    # The `order` of the oldest shard that has moved since the last tick.
    oldest_moved: float = math.inf


class Chunk(NamedTuple):
    """`nbytes` of the source from `start`, to be written at `offset`."""

    shard: Shard
    number: int
    start: int
    nbytes: int
    offset: int
    token: bytes


class Outcome(NamedTuple):
    """How a chunk's write ended. With no checksum and no error, it was never started."""

    checksum: int | None = None
    error: str | None = None
    doubt: bool = False
    stalled: bool = False


class Sender:
    def __init__(self, timeout: float, new_serial: Callable[[], int]) -> None:
        self.lines: dict[str, Line] = {}
        self.live: dict[str, Transfer] = {}
        self.tombstones: Tombstones[str, Transfer] = Tombstones()
        # For the driver to take: transfers whose outcome is known, each once, and lines that have
        # messages to send or chunks to write.
        self.decided: list[Transfer] = []
        self.stirred: dict[Line, None] = {}
        self._timeout = timeout
        self._new_serial = new_serial
        self._order = itertools.count()

    def begin(self, new: Transfer, now: float) -> Transfer:
        """Gives the transfer that the id stands for, which is `new` unless the id is known."""
        if known := self.live.get(new.id) or self.tombstones.get(new.id):
            if known.kind != new.kind or set(known.to) != set(new.to):
                raise InputError(
                    f"id {new.id!r:.80} already stands for {known.kind} to {', '.join(known.to)}, "
                    f"not {new.kind} to {', '.join(new.to)}. Use a new id."
                )
            return known
        self.live[new.id] = new
        shards = []
        for address in new.to:
            if (line := self.lines.get(address)) is None:
                line = self.lines[address] = Line(address)
            shard = Shard(new, line, self._new_serial(), next(self._order), now)
            line.shards[shard.serial] = shard
            shards.append(shard)
            self._speak(shard, now)
        new.shards = shards
        return new

    def supply(self, transfer: Transfer, now: float) -> bool:
        """Notes that there is a source. False if it is not needed."""
        if transfer.state is not State.WAITING_INPUTS or transfer.sourced_at is not None:
            return False
        transfer.sourced_at = now
        for shard in transfer.shards:
            shard.progressed_at = now
        return True

    def source_ready(self, transfer: Transfer, now: float) -> None:
        transfer.source_ready = True
        self._try_start(transfer, now)

    def cancel(self, transfer: Transfer, now: float) -> bool:
        if transfer.state not in LIVE:
            return False
        self._stop(transfer, "cancel", now)
        return True

    def fail(self, transfer: Transfer, error: Exception, now: float) -> None:
        if transfer.state in LIVE:
            transfer.error = error
            self._stop(transfer, "fail", now)

    def fail_shards(self, shards: Iterable[Shard], problem: str, now: float) -> None:
        for shard in list(shards):
            self.fail(shard.transfer, TransferError(_about(shard, problem)), now)

    def welcomed(self, line: Line, boot: int, lease: float, now: float) -> None:
        restarted = line.boot not in (None, boot)
        line.open, line.boot, line.lease = True, boot, lease
        if restarted:
            lost = (shard for shard in line.shards.values() if shard.grant)
            self.fail_shards(lost, "has restarted. Push again under a new id.", now)
        for shard in list(line.shards.values()):
            self._speak(shard, now)

    def on_reply(self, line: Line, reply: m.Reply, now: float) -> None:
        if (shard := line.shards.get(reply.serial)) is None:
            return
        if shard.state is ShardState.ABANDONING:
            if isinstance(reply, m.Released) and not shard.writing:
                self._end(shard)
        elif shard.state is ShardState.DELIVERED:
            pass
        elif isinstance(reply, m.Granted):
            self._on_grant(shard, reply, now)
        elif isinstance(reply, m.Delivered):
            self._on_delivered(shard)
        elif isinstance(reply, m.Refused):
            self.fail_shards([shard], f"refused it: {reply.reason}", now)
        elif isinstance(reply, m.Queued) and shard.state is ShardState.ASKING:
            shard.awaits = reply.awaits
            if shard.transfer.sourced_at is None:
                shard.progressed_at = now
            self._try_start(shard.transfer, now)

    def next_ready(self, line: Line, pool: int) -> Shard | None:
        """The shard whose turn it is to write to this pool."""
        ready = line.ready.get(pool)
        while ready:
            if _writable(ready[0]):
                return ready[0]
            ready.popleft().listed = False
        line.ready.pop(pool, None)
        return None

    def take_chunk(self, shard: Shard) -> Chunk:
        """The next chunk of a ready shard. The driver owes `wrote` for it."""
        grant, number = shard.grant, shard.taken
        assert grant
        shard.taken += 1
        shard.writing += 1
        offset = grant.offset + number % grant.window * grant.chunk_bytes
        start = number * grant.chunk_bytes
        return Chunk(shard, number, start, _chunk_bytes(shard, number), offset, grant.token)

    def take(self, line: Line, pool: int, room: int) -> list[Chunk]:
        """One batch: chunks of all ready transfers to this pool, in up to `room` bytes."""
        batch: list[Chunk] = []
        while shard := self.next_ready(line, pool):
            room -= aligned(_chunk_bytes(shard, shard.taken))
            if room < 0 or len(batch) == m.MAX_BATCH:
                break
            batch.append(self.take_chunk(shard))
        return batch

    def wrote(self, chunk: Chunk, outcome: Outcome, now: float) -> None:
        shard = chunk.shard
        line, transfer = shard.line, shard.transfer
        shard.writing -= 1
        shard.doubt |= outcome.doubt
        if shard.state is not ShardState.GRANTED:
            if shard.state is ShardState.ABANDONING and not shard.writing:
                self._speak(shard, now)
        elif outcome.checksum is None:
            kind = DeadlineExceeded if outcome.stalled else TransferError
            problem = _about(shard, f"could not be written to: {outcome.error}")
            self.fail(transfer, kind(problem), now)
        else:
            notice = m.Written(shard.serial, chunk.number, outcome.checksum)
            shard.unchecked[chunk.number] = notice
            shard.written += 1
            line.wrote_at = now
            _moved(shard, now)
            if line.open:
                line.notices.append(notice)
                self.stirred[line] = None
            last = shard.written == shard.chunks
            if last and all(one.grant and one.written == one.chunks for one in transfer.shards):
                transfer.state = TRANSFER.after(transfer.state, "written")

    def interval(self, line: Line) -> float:
        """How often a shard repeats itself, which also renews its lease."""
        return min(self._timeout / 4, line.lease / 4, 1.0)

    def tick(self, now: float) -> None:
        for line in self.lines.values():
            repeat_before = now - self.interval(line)
            for shard in list(line.shards.values()):
                if shard.state in (ShardState.DELIVERED, ShardState.ENDED):
                    continue
                if now >= self._deadline(shard, now):
                    self._expire(shard, now)
                elif shard.sent_at <= repeat_before:
                    self._speak(shard, now)
            line.oldest_moved = math.inf

    def _deadline(self, shard: Shard, now: float) -> float:
        """Waiting behind transfers that move counts as progress."""
        line = shard.line
        if shard.state is ShardState.ASKING and shard.awaits is m.Wait.ROOM:
            if line.oldest_moved < shard.order:
                shard.progressed_at = now
        elif _writable(shard):
            shard.progressed_at = max(shard.progressed_at, line.wrote_at)
        return shard.progressed_at + self._timeout

    def _expire(self, shard: Shard, now: float) -> None:
        if shard.state is ShardState.ABANDONING:
            self._end(shard)  # The receiver's lease takes it from here.
            return
        if shard.grant:
            problem = _STALLED if shard.taken else _SILENT
        else:
            problem = _SILENT if shard.awaits is None else _KEPT_WAITING[shard.awaits]
        problem = f"{problem} Waited {self._timeout:g} s."
        self.fail(shard.transfer, DeadlineExceeded(_about(shard, problem)), now)

    def _on_grant(self, shard: Shard, grant: m.Granted, now: float) -> None:
        transfer = shard.transfer
        if grant.boot != shard.line.boot:
            return
        if shard.grant is None:
            shard.state = SHARD.after(shard.state, "grant")
            shard.chunks = m.count_chunks(transfer.nbytes, grant.chunk_bytes)
        elif replace(grant, checked=shard.grant.checked) != shard.grant:
            self.fail_shards([shard], "forgot its grant. Push again under a new id.", now)
            return
        elif grant.checked <= shard.grant.checked:
            if transfer.state is State.WAITING_INPUTS:
                shard.progressed_at = now
            return
        if grant.checked:
            shard.unchecked = {i: one for i, one in shard.unchecked.items() if i >= grant.checked}
        shard.grant = grant
        _moved(shard, now)
        self._try_start(transfer, now)
        self._list(shard)

    def _on_delivered(self, shard: Shard) -> None:
        transfer = shard.transfer
        if shard.grant is None or shard.written < shard.chunks:
            return
        shard.state = SHARD.after(shard.state, "delivered")
        if all(one.state is ShardState.DELIVERED for one in transfer.shards):
            self._decide(transfer, "delivered")
            for one in transfer.shards:
                self._end(one)

    def _try_start(self, transfer: Transfer, now: float) -> None:
        """Starts once no shard can refuse. To wait for room in all would let two transfers each
        hold the room that the other needs."""
        if transfer.state is not State.WAITING_INPUTS or not transfer.source_ready:
            return
        if all(shard.grant or shard.awaits is m.Wait.ROOM for shard in transfer.shards):
            transfer.state = TRANSFER.after(transfer.state, "start")
            for shard in transfer.shards:
                shard.progressed_at = now
                self._list(shard)

    def _list(self, shard: Shard) -> None:
        if shard.grant and not shard.listed and _writable(shard):
            shard.listed = True
            shard.line.ready.setdefault(shard.grant.pool, deque()).append(shard)
            self.stirred[shard.line] = None

    def _decide(self, transfer: Transfer, event: str) -> None:
        transfer.state = TRANSFER.after(transfer.state, event)
        self.tombstones.bury(transfer.id, self.live.pop(transfer.id))
        self.decided.append(transfer)

    def _stop(self, transfer: Transfer, event: str, now: float) -> None:
        self._decide(transfer, event)
        for shard in transfer.shards:
            shard.state = SHARD.after(shard.state, "stop")
            shard.progressed_at = now
        for shard in transfer.shards:
            if shard.asked:
                self._speak(shard, now)
            else:
                self._end(shard)

    def _end(self, shard: Shard) -> None:
        transfer = shard.transfer
        shard.state = SHARD.after(shard.state, "end")
        del shard.line.shards[shard.serial]
        if all(one.state is ShardState.ENDED for one in transfer.shards):
            transfer.shards = ()
            if transfer.state is State.CANCEL_PENDING:
                transfer.state = TRANSFER.after(transfer.state, "released")

    def _speak(self, shard: Shard, now: float) -> None:
        """Says all that the receiver may have missed. It always includes a request, as only that
        can bring back word of a restart."""
        line, transfer = shard.line, shard.transfer
        self.stirred[line] = None
        if not line.open:
            return
        shard.sent_at, shard.asked = now, True
        if shard.state is ShardState.ASKING:
            dtype, shape = transfer.kind
            line.requests.append(m.Reserve(shard.serial, transfer.id, dtype, shape, transfer.probe))
        elif shard.state is ShardState.GRANTED:
            line.requests.append(m.Renew(shard.serial))
            line.notices.extend(shard.unchecked.values())
        elif shard.state is ShardState.ABANDONING:
            line.requests.append(m.Cancel(shard.serial))
            if not shard.writing:
                line.notices.append(m.Abandoned(shard.serial, shard.doubt))


def _writable(shard: Shard) -> bool:
    return (
        shard.transfer.state is State.WRITING
        and shard.grant is not None
        and shard.taken < min(shard.chunks, shard.grant.checked + shard.grant.window)
    )


def _chunk_bytes(shard: Shard, number: int) -> int:
    assert shard.grant
    size = shard.grant.chunk_bytes
    return min(size, shard.transfer.nbytes - number * size)


def _moved(shard: Shard, now: float) -> None:
    shard.progressed_at = now
    shard.line.oldest_moved = min(shard.line.oldest_moved, shard.order)


def _about(shard: Shard, problem: str) -> str:
    return f"push {shard.transfer.id!r:.80}: {shard.line.address} {problem}"
