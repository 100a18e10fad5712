"""The receiver's half of the protocol. Calls bring events and the time, and results pile up."""

from __future__ import annotations

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.push import messages as m
from xferkit.push.arenas import Arena, Arenas, Grant
from xferkit.push.machine import Marks, Tombstones, Transitions
from xferkit.regions import Slot

MAX_ENTRIES = 1 << 16
# Where the destination is known, chunks pass through a window, which stays in the CPU's cache.
WINDOWS = (32, 4, 1)
# A GPU's copies are worth starting only for many chunks at a time.
GPU_WINDOWS = (128, *WINDOWS)


class State(enum.IntEnum):
    QUEUED = enum.auto()
    GRANTED = enum.auto()
    HELD = enum.auto()
    QUARANTINED = enum.auto()
    ENDED = enum.auto()


ENTRY = Transitions(
    ([State.QUEUED], "grant", State.GRANTED),
    ([State.GRANTED], "checked", State.HELD),
    ([State.HELD], "collect", State.ENDED),
    ([State.QUEUED, State.GRANTED, State.HELD], "drop", State.ENDED),
    ([State.GRANTED], "drop mid-write", State.QUARANTINED),
    ([State.QUARANTINED], "clear", State.ENDED),
)

_CALLED_OFF = "its sender cancelled it, or failed."
_EXPIRED = "its sender fell silent, and its lease expired. Check the sender, or raise timeout."


@attrs.define(eq=False)
class Want:
    """A call of `receive`. `kind` is that of its destination, if it has one."""

    id: str
    kind: m.Kind | None
    timeout: float
    progressed_at: float
    handle: Any = None  # The driver's.
    on_gpu: bool = False
    copied: Marks = attrs.Factory(Marks)
    error: Exception | None = None


@attrs.define(eq=False)
class Entry:
    """One shard of a transfer, from its reservation until its slot is free."""

    serial: int
    id: str
    kind: m.Kind
    nbytes: int
    chunks: int
    probe: bool
    session: int
    deadline: float
    state: State = State.QUEUED
    grant: Grant | None = None
    window: int = 0
    want: Want | None = None
    checksums: dict[int, int] = attrs.Factory(dict)
    written: Marks = attrs.Factory(Marks)
    checked: Marks = attrs.Factory(Marks)
    todo: deque[int] = attrs.Factory(deque)
    last_word: m.Reply | None = None


class Job(NamedTuple):
    """Chunks to check, and with a `want` also to copy out."""

    entry: Entry
    want: Want | None
    numbers: Sequence[int]
    slots: Sequence[Slot]
    checksums: Sequence[int]


class Receiver:
    def __init__(self, boot: int, arenas: Arenas, lease: float, hold: float) -> None:
        self.boot = boot
        self.arenas = arenas
        self.entries: dict[int, Entry] = {}
        self.wants: dict[str, Want] = {}
        self.held: dict[str, Entry] = {}
        self.tombstones: Tombstones[int, m.Reply] = Tombstones()
        self.with_work: OrderedDict[Entry, None] = OrderedDict()
        # For the driver to take: replies by session, wants that have ended, ids that are newly
        # held, and amounts to count.
        self.replies: dict[int, list[m.Reply]] = defaultdict(list)
        self.decided: list[Want] = []
        self.arrived: list[str] = []
        self.counts: Counter[str] = Counter()
        self._lease = lease
        self._hold = hold
        self._by_id: dict[str, Entry] = {}
        # Entries that wait for room. Those that a `receive` waits for go first.
        self._urgent: OrderedDict[Entry, None] = OrderedDict()
        self._patient: OrderedDict[Entry, None] = OrderedDict()

    def on_message(self, session: int, message: m.Request | m.Notice, now: float) -> None:
        serial = message.serial
        if entry := self.entries.get(serial):
            entry.session = session
            if entry.state in (State.QUEUED, State.GRANTED):
                entry.deadline = now + self._lease
        if isinstance(message, m.Cancel | m.Abandoned):
            self._on_called_off(session, message, now)
        elif entry is None and isinstance(message, m.Reserve) and serial not in self.tombstones:
            self._on_reserve(session, message, now)
        elif entry is None:
            unknown = m.Refused(serial, "it has no record of it. Push again under a new id.")
            self.replies[session].append(self.tombstones.get(serial, unknown))
        elif not isinstance(message, m.Written):
            self._tell(entry)
        elif entry.state is State.GRANTED:
            self._on_written(entry, message, now)
        self._admit()

    def receive(self, want: Want, now: float) -> None:
        if want.id in self.wants:
            raise InputError(f"another receive waits for {want.id!r:.80}. Use its future.")
        self.wants[want.id] = want
        if entry := self._by_id.get(want.id):
            self._match(entry, want, now)
            self._admit()

    def withdraw(self, want: Want, error: Exception, now: float) -> None:
        """Ends a receive. What it waited for stays, unless it was being streamed."""
        if self.wants.get(want.id) is not want:
            return
        self._decide(want, error)
        entry = self._by_id.get(want.id)
        if entry is None or entry.want is not want:
            return
        entry.want = None
        if entry.state is State.QUEUED:
            self._enqueue(entry)
        elif entry.window < entry.chunks:
            self._drop(entry, "the receive that it was streamed into has ended.", now)
        else:
            left = [number for number in entry.todo if number not in entry.checked]
            self._clear_work(entry)
            self._add_work(entry, left)
        self._admit()

    def discard(self, id: str, now: float) -> bool:
        if (entry := self.held.get(id)) is None or entry.want:
            return False
        self._drop(entry, "it was discarded.", now)
        self._admit()
        return True

    def shut(self, now: float) -> None:
        for entry in list(self._by_id.values()):
            self._drop(entry, "it is closing.", now)

    def forget(self) -> None:
        """Lets go of all memory, after `shut`."""
        self.entries.clear()
        self.with_work.clear()
        self.arenas.open.clear()
        self.arenas.current = None

    def add_arena(self, arena: Arena) -> None:
        self.arenas.add(arena)
        self._admit()

    def take(self, most: int) -> Job | None:
        """Up to `most` chunks of one entry. The driver owes `finish` for them."""
        if not self.with_work:
            return None
        entry, _ = self.with_work.popitem(last=False)
        numbers = [entry.todo.popleft() for _ in range(min(most, len(entry.todo)))]
        if entry.todo:
            self.with_work[entry] = None
        assert entry.grant
        entry.grant.holders += 1
        size, slot = self.arenas.chunk_bytes, entry.grant.slot
        slots = [
            slot.cut(number % entry.window * size, min(size, entry.nbytes - number * size))
            for number in numbers
        ]
        return Job(entry, entry.want, numbers, slots, [entry.checksums[n] for n in numbers])

    def finish(self, job: Job, sound: bool | Exception, now: float) -> None:
        """`sound` says if the checksums were right, or what kept the job from finding out."""
        entry = job.entry
        assert entry.grant
        self.arenas.let_go(entry.grant)
        if isinstance(sound, Exception) and job.want:
            self.withdraw(job.want, sound, now)
        if entry.state not in (State.GRANTED, State.HELD):
            pass
        elif sound is True:
            self._on_sound(job, now)
        elif sound is False:
            self.counts["corrupt"] += 1
            self._drop(entry, "its bytes did not match their checksum. Check the link.", now)
        elif job.want:
            self._add_work(entry, [n for n in job.numbers if entry.want or n not in entry.checked])
        else:
            self._drop(entry, f"it could not be checked: {sound}", now)
        self._admit()

    def tick(self, now: float) -> None:
        for entry in [entry for entry in self.entries.values() if now >= entry.deadline]:
            if entry.state is State.HELD and entry.want:
                continue
            if entry.state is not State.QUARANTINED:
                self.counts["expiries"] += 1
                self._drop(entry, _EXPIRED, now)
            if entry.state is State.QUARANTINED:  # Its sender will not say how the write ended.
                self._end(entry, "clear", doubt=True)
        for want in [one for one in self.wants.values() if now >= one.progressed_at + one.timeout]:
            found = self._by_id.get(want.id)
            if found is None:
                problem = "nothing was pushed under that id. Check the id, or raise timeout."
            elif found.state is State.QUEUED:
                problem = "the pool had no room. Receive what it holds, or raise pool_size."
            else:
                problem = "it was reserved, but its bytes did not come. Check the sender."
            error = f"receive {want.id!r:.80}: {problem} Waited {want.timeout:g} s."
            self.withdraw(want, DeadlineExceeded(error), now)
        self._admit()

    def _on_reserve(self, session: int, ask: m.Reserve, now: float) -> None:
        kind = m.Kind(ask.dtype, ask.shape)
        try:
            nbytes = kind.measure()
            if len(self.entries) >= MAX_ENTRIES:
                raise ValueError(f"it has {MAX_ENTRIES} transfers open. Push fewer at a time")
            if ask.id in self.held:
                raise ValueError("it holds another push of this id. Use an id of your own")
        except ValueError as error:
            refusal = m.Refused(ask.serial, f"{error}.")
            self.tombstones.bury(ask.serial, refusal)
            self.replies[session].append(refusal)
            return
        if ask.id in self._by_id:  # Perhaps from this sender's last life. It will ask again.
            self.replies[session].append(m.Queued(ask.serial, m.Wait.ID))
            return
        chunks = m.count_chunks(nbytes, self.arenas.chunk_bytes)
        entry = Entry(
            ask.serial, ask.id, kind, nbytes, chunks, ask.probe, session, now + self._lease
        )
        self.entries[ask.serial] = self._by_id[ask.id] = entry
        self._enqueue(entry)
        if want := self.wants.get(ask.id):
            self._match(entry, want, now)
        self._admit()
        if entry.state is State.QUEUED:
            self._tell(entry)

    def _on_written(self, entry: Entry, notice: m.Written, now: float) -> None:
        number = notice.index
        if number >= min(entry.chunks, entry.checked.low + entry.window):
            self._drop(entry, "its sender told of a write outside its grant.", now)
        elif number not in entry.written:
            entry.written.add(number)
            entry.checksums[number] = notice.checksum
            self._add_work(entry, [number])

    def _on_called_off(self, session: int, message: m.Cancel | m.Abandoned, now: float) -> None:
        serial = message.serial
        if (entry := self.entries.get(serial)) is None:
            if serial not in self.tombstones:  # It may have overtaken its reservation.
                self.tombstones.bury(serial, m.Refused(serial, _CALLED_OFF))
        elif entry.state is not State.QUARANTINED:
            self._drop(entry, _CALLED_OFF, now)
        if isinstance(message, m.Abandoned):
            if entry and entry.state is State.QUARANTINED:
                self._end(entry, "clear", doubt=message.doubt)
            self.replies[session].append(m.Released(serial))

    def _on_sound(self, job: Job, now: float) -> None:
        entry, want = job.entry, job.entry.want
        before = entry.checked.low
        for number in job.numbers:
            entry.checked.add(number)
            if entry.window < entry.chunks:
                del entry.checksums[number]
        if want:
            want.progressed_at = now
            if want is job.want:
                for number in job.numbers:
                    want.copied.add(number)
            else:  # The receive came while these were being checked.
                self._add_work(entry, job.numbers)
        if entry.state is State.GRANTED and entry.checked.low == entry.chunks:
            entry.state = ENTRY.after(entry.state, "checked")
            entry.deadline = now + self._hold
            entry.last_word = m.Delivered(entry.serial)
            self.held[entry.id] = entry
            if not entry.probe:
                self.counts["receipts"] += 1
                self.counts["bytes_received"] += entry.nbytes
            if not want and not entry.probe:
                self.arrived.append(entry.id)
        if entry.checked.low > before:
            self._tell(entry)
        if want and want.copied.low == entry.chunks:
            self._decide(want, None)
            self._vacate(entry)
            self._end(entry, "collect")
        elif entry.probe and entry.state is State.HELD:
            self._drop(entry, "it was a probe.", now)

    def _match(self, entry: Entry, want: Want, now: float) -> None:
        if want.kind not in (None, entry.kind):
            problem = (
                f"into for {want.id!r:.80} is {want.kind}, but the value is {entry.kind} "
                f"({entry.nbytes} bytes). Pass a destination of that shape and dtype."
            )
        elif want.kind is None and entry.nbytes > self.arenas.capacity:
            problem = (
                f"{want.id!r:.80} is {entry.kind}: {entry.nbytes} bytes, and the pool has "
                f"{self.arenas.capacity}. Pass into=, which streams it, or raise pool_size."
            )
        else:
            entry.want, want.progressed_at = want, now
            if entry.state is State.QUEUED:
                self._enqueue(entry)
            else:
                self._add_work(entry, entry.checked.members())
            return
        self._decide(want, InputError(problem))

    def _enqueue(self, entry: Entry) -> None:
        self._urgent.pop(entry, None)
        self._patient.pop(entry, None)
        if entry.want:
            self._urgent[entry] = None
        elif entry.nbytes <= self.arenas.capacity:
            self._patient[entry] = None

    def _admit(self) -> None:
        while queue := self._urgent or self._patient:
            entry = next(iter(queue))
            windows: Sequence[int] = [entry.chunks]
            if entry.want and entry.want.kind:
                windows = GPU_WINDOWS if entry.want.on_gpu else WINDOWS
            for window in windows:
                entry.window = min(window, entry.chunks)
                nbytes = min(entry.window * self.arenas.chunk_bytes, entry.nbytes)
                if grant := self.arenas.take(nbytes):
                    break
            else:
                return
            del queue[entry]
            entry.state, entry.grant = ENTRY.after(entry.state, "grant"), grant
            self._tell(entry)

    def _add_work(self, entry: Entry, numbers: Sequence[int]) -> None:
        if numbers:
            entry.todo.extend(numbers)
            self.with_work[entry] = None

    def _clear_work(self, entry: Entry) -> None:
        entry.todo.clear()
        self.with_work.pop(entry, None)

    def _tell(self, entry: Entry) -> None:
        reply = entry.last_word
        if reply is None and (grant := entry.grant):
            where = (self.boot, grant.arena.number, grant.slot.offset, grant.token)
            how = (self.arenas.chunk_bytes, entry.window, entry.checked.low)
            reply = m.Granted(entry.serial, *where, *how)
        elif reply is None:
            in_line = entry in self._urgent or entry in self._patient
            reply = m.Queued(entry.serial, m.Wait.ROOM if in_line else m.Wait.DESTINATION)
        self.replies[entry.session].append(reply)

    def _decide(self, want: Want, error: Exception | None) -> None:
        want.error = error
        self.decided.append(self.wants.pop(want.id))

    def _drop(self, entry: Entry, reason: str, now: float) -> None:
        if entry.want:
            self._decide(entry.want, TransferError(f"receive {entry.id!r:.80}: {reason}"))
        self._vacate(entry)
        if entry.last_word is None:
            entry.last_word = m.Refused(entry.serial, reason[: m.MAX_REASON])
            self._tell(entry)
        if entry.grant and entry.written.low < entry.chunks:
            entry.state = ENTRY.after(entry.state, "drop mid-write")
            entry.deadline = now + self._lease
            entry.grant.arena.pool.quarantine(entry.grant.slot)
        else:
            self._end(entry, "drop")

    def _vacate(self, entry: Entry) -> None:
        """Frees the id for another transfer."""
        del self._by_id[entry.id]
        self.held.pop(entry.id, None)
        self._urgent.pop(entry, None)
        self._patient.pop(entry, None)
        entry.want = None
        self._clear_work(entry)

    def _end(self, entry: Entry, event: str, *, doubt: bool = False) -> None:
        assert entry.last_word
        entry.state = ENTRY.after(entry.state, event)
        del self.entries[entry.serial]
        self.tombstones.bury(entry.serial, entry.last_word)
        if entry.grant:
            self.arenas.end(entry.grant, doubt=doubt)
