"""The receiver's half of the protocol. The package's docstring explains how it works."""

import itertools
from collections import Counter, defaultdict

from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Arenas
from xferkit.push.protocol.incoming import INCOMING, Check, Incoming, IncomingState, Receive
from xferkit.push.protocol.queues import CheckQueue, RoomQueue
from xferkit.push.protocol.states import Tombstones
from xferkit.staging.sections import Digest, Sections

MAX_INCOMING = 1 << 16

_CALLED_OFF = "its sender cancelled it, or failed."
_EXPIRED = "its sender fell silent, and its lease expired. Check the sender, or raise timeout."


class ReceiverTable:
    def __init__(self, boot: int, arenas: Arenas, lease: float, hold: float) -> None:
        self.boot = boot
        self.arenas = arenas
        # Whether some device here unpacks. It decides for a push whose destination is not known.
        self.unpacks = False
        self.incoming: dict[int, Incoming] = {}
        self.receives: dict[str, Receive] = {}
        self.held: dict[str, Incoming] = {}
        self.tombstones: Tombstones[int, m.Reply] = Tombstones()
        # For the driver to take: fragments to check, replies by session, receives that have ended,
        # ids that are newly held, and amounts to count.
        self.checks = CheckQueue(arenas.fragment_bytes)
        self.replies: dict[int, list[m.Reply]] = defaultdict(list)
        self.decided: list[Receive] = []
        self.arrived: list[str] = []
        self.counts: Counter[str] = Counter()
        self._lease = lease
        self._hold = hold
        self._first_deadline = 0.0  # No push expires before this.
        self._by_id: dict[str, Incoming] = {}
        self._waiting = RoomQueue(arenas)
        self._order = itertools.count()

    def on_message(self, session: int, message: m.Request | m.Notice, now: float) -> None:
        if isinstance(message, m.StillWaiting):
            return self._on_still_waiting(session, message, now)
        serial = message.serial
        if push := self.incoming.get(serial):
            push.session = session
            if push.state in (IncomingState.QUEUED, IncomingState.GRANTED):
                push.deadline = now + self._lease
        if push and push.state is IncomingState.GRANTED and isinstance(message, m.Written):
            self._on_written(push, message, now)
            if push.state is IncomingState.GRANTED:
                return  # Nearly every message ends here, and frees no room.
        elif isinstance(message, m.Cancel | m.Abandoned):
            self._on_called_off(session, message, now)
        elif push is None and isinstance(message, m.Reserve) and serial not in self.tombstones:
            self._on_reserve(session, message, now)
        elif push is None:
            self._reply_for_ended(session, serial)
        elif not isinstance(message, m.Written):
            self._reply(push)
        self.admit()

    def receive(self, receive: Receive, now: float) -> None:
        if receive.id in self.receives:
            raise InputError(f"another receive waits for {receive.id!r:.80}. Use its future.")
        self.receives[receive.id] = receive
        if push := self._by_id.get(receive.id):
            self._match(push, receive, now)
            self.admit()

    def destination_ready(self, receive: Receive) -> None:
        receive.destination_ready = True
        if push := self._by_id.get(receive.id):
            self.checks.add(push)

    def withdraw(self, receive: Receive, error: Exception, now: float) -> None:
        """Ends a receive. Its push stays for another receive, unless it was being streamed."""
        if self.receives.get(receive.id) is not receive:
            return
        self._decide(receive, error)
        push = self._by_id.get(receive.id)
        if push is None or push.receive is not receive:
            return
        push.receive = None
        if push.state is IncomingState.QUEUED:
            self._waiting.add(push, next(self._order))
        elif push.is_streamed:
            self._drop(push, "the receive that it was streamed into has ended.", now)
        else:
            unchecked = [number for number in push.to_check if number not in push.checked]
            self.checks.remove(push)
            self.checks.add(push, unchecked)
        self.admit()

    def discard(self, id: str, now: float) -> bool:
        if (push := self.held.get(id)) is None or push.receive:
            return False
        self._drop(push, "it was discarded.", now)
        self.admit()
        return True

    def drop_all(self, now: float) -> None:
        for push in list(self._by_id.values()):
            self._drop(push, "it is closing.", now)
        self.incoming.clear()

    def admit(self) -> None:
        for push in () if self._waiting.is_empty else self._waiting.admit():
            unpacks = push.receive.unpacks if push.receive else self.unpacks
            push.takes_packed = unpacks and self.arenas.on_host
            self._reply(push)

    def on_check(self, check: Check, sound: bool | Exception, now: float) -> None:
        """`sound` says if the checksums were right, or what kept the check from finding out."""
        push = check.push
        assert push.grant
        self.arenas.let_go(push.grant)
        if isinstance(sound, Exception) and check.receive:
            self.withdraw(check.receive, sound, now)
        if push.state not in (IncomingState.GRANTED, IncomingState.HELD):
            pass
        elif sound is True:
            self._on_sound(check, now)
        elif sound is False:
            self.counts["corrupt"] += 1
            self._drop(push, "its bytes did not match their checksum. Check the link.", now)
        elif check.receive:
            again = [n for n in check.numbers if push.receive or n not in push.checked]
            self.checks.add(push, again)
        else:
            self._drop(push, f"it could not be checked: {sound}", now)
        self.admit()

    def tick(self, now: float) -> None:
        for push in self._waiting.take_advanced(self._by_id.values()):
            push.progress += 1
            if push.receive:
                push.receive.progressed_at = now
        if now >= self._first_deadline:
            self._expire_pushes(now)
        for receive in list(self.receives.values()):
            if now >= receive.progressed_at + receive.timeout:
                problem = f"{self._why_late(receive)} Waited {receive.timeout:g} s."
                error = DeadlineExceeded(f"receive {receive.id!r:.80}: {problem}")
                self.withdraw(receive, error, now)
        self.admit()

    def _expire_pushes(self, now: float) -> None:
        for push in [one for one in self.incoming.values() if now >= one.deadline]:
            if push.state is IncomingState.HELD and push.receive:
                continue
            if push.state is not IncomingState.QUARANTINED:
                self.counts["expiries"] += 1
                self._drop(push, _EXPIRED, now)
            if push.state is IncomingState.QUARANTINED:
                self._end(push, "clear", doubt=True)  # Its sender will not say how the write ended.
        soonest_new = now + min(self._lease, self._hold)
        self._first_deadline = min([soonest_new, *(one.deadline for one in self.incoming.values())])

    def _why_late(self, receive: Receive) -> str:
        if (push := self._by_id.get(receive.id)) is None:
            return "nothing was pushed under that id. Check the id, or raise timeout."
        if push.state is IncomingState.QUEUED:
            return "the pool had no room. Receive what it holds, or raise pool_size."
        return "it was reserved, but its bytes did not come. Check the sender."

    def _on_reserve(self, session: int, request: m.Reserve, now: float) -> None:
        serial, id, kind = request.serial, request.id, m.ValueKind(request.dtype, request.shape)
        try:
            nbytes = kind.measure()
            if len(id.encode()) > m.MAX_ID_BYTES:  # The message's own limit counts characters.
                raise ValueError(f"its id is longer than {m.MAX_ID_BYTES} bytes")
            if len(self.incoming) >= MAX_INCOMING:
                raise ValueError(f"it has {MAX_INCOMING} transfers open. Push fewer at a time")
            if id in self.held:
                raise ValueError("it holds another push of this id. Use an id of your own")
            if isinstance(request, m.Enclosed) and len(request.data) != nbytes:
                raise ValueError(f"it came with {len(request.data)} bytes, but {kind} has {nbytes}")
        except ValueError as error:
            refusal = m.Refused(serial, f"{error}.")
            self.tombstones.add(serial, refusal)
            self.replies[session].append(refusal)
            return
        if id in self._by_id:
            # The other push may be from this sender before it restarted, and will then expire.
            self.replies[session].append(m.Queued(serial, m.Wait.ID))
            return
        fragments, order = m.count_fragments(nbytes, self.arenas.fragment_bytes), next(self._order)
        push = self.incoming[serial] = self._by_id[id] = Incoming(
            serial, id, kind, nbytes, request.probe, session, now + self._lease, fragments, order
        )
        if not (isinstance(request, m.Enclosed) and self._keep_enclosed(push, request, now)):
            self._waiting.add(push, order)
            if receive := self.receives.get(id):
                self._match(push, receive, now)
            self.admit()
            if push.state is IncomingState.QUEUED:
                self._reply(push)

    def _keep_enclosed(self, push: Incoming, request: m.Enclosed, now: float) -> bool:
        """Puts the enclosed value in a slot, or gives False if it must wait for room. The frame's
        tag vouches for its bytes, so their checksum is tested only when they are copied out."""
        if push.fragments > 1 or not (self.arenas.on_host and self._waiting.is_empty):
            return False
        if (grant := self.arenas.take(push.nbytes, for_a_peer=False)) is None:
            return False
        grant.slot.view[:] = request.data
        push.state, push.grant, push.window = INCOMING.after(push.state, "grant"), grant, 1
        push.enclosed, push.written.low, push.digests[0] = True, 1, request.checksum
        if receive := self.receives.get(push.id):
            self._match(push, receive, now)
            self.checks.add(push, [0])
        else:
            push.checked.low = 1
            self._hold_checked(push, now)
            self._reply(push)
        return True

    def _on_still_waiting(self, session: int, message: m.StillWaiting, now: float) -> None:
        deadline, advanced = now + self._lease, []
        for serials, state in (
            (message.queued, IncomingState.QUEUED),
            (message.granted, IncomingState.GRANTED),
        ):
            for serial in serials:
                push = self.incoming.get(serial)
                if push is None:
                    self._reply_for_ended(session, serial)
                elif push.state is not state or not (push.grant or push in self._waiting):
                    self.on_message(session, m.Renew(serial), now)
                else:
                    push.session, push.deadline = session, deadline
                    if push.progress > push.told_progress and not push.grant:
                        push.told_progress = push.progress
                        advanced.append(serial)
        self.replies[session].append(m.Renewed(0, advanced))

    def _on_written(self, push: Incoming, notice: m.Written, now: float) -> None:
        number = notice.index
        if number >= min(push.fragments, push.checked.low + push.window):
            self._drop(push, "its sender told of a write outside its grant.", now)
        elif number not in push.written:
            digest: Digest
            if isinstance(notice.digest, int):
                digest = notice.digest
            else:
                digest = Sections(notice.digest)
                size = push.size_of(number, self.arenas.fragment_bytes)
                if not (push.takes_packed and digest.fits(size)):
                    return self._drop(push, "its sender's packing does not fit its grant.", now)
                push.spared_bytes += size - digest.nbytes
            push.written.add(number)
            push.digests[number] = digest
            self.checks.add(push, [number])

    def _on_called_off(self, session: int, message: m.Cancel | m.Abandoned, now: float) -> None:
        serial = message.serial
        if (push := self.incoming.get(serial)) is None:
            if serial not in self.tombstones:  # The message may have overtaken its reservation.
                self.tombstones.add(serial, m.Refused(serial, _CALLED_OFF))
        elif push.state is not IncomingState.QUARANTINED:
            self._drop(push, _CALLED_OFF, now)
        if isinstance(message, m.Abandoned):
            if push and push.state is IncomingState.QUARANTINED:
                self._end(push, "clear", doubt=message.doubt)
            self.replies[session].append(m.Released(serial))

    def _on_sound(self, check: Check, now: float) -> None:
        push, receive = check.push, check.push.receive
        checked_before = push.checked.low
        push.checked.add(*check.numbers)
        self._waiting.note_moved(push)
        for number in check.numbers if push.is_streamed else ():
            del push.digests[number]
        if receive:
            receive.progressed_at = now
            if receive is check.receive:
                receive.copied.add(*check.numbers)
            else:  # The receive came while these were being checked.
                self.checks.add(push, check.numbers)
        if push.state is IncomingState.GRANTED and push.checked.low == push.fragments:
            self._hold_checked(push, now)
        if push.checked.low > checked_before:
            self._reply(push)
        if receive and receive.copied.low == push.fragments:
            self._decide(receive, None)
            self._free_id(push)
            self._end(push, "collect")
        elif push.probe and push.state is IncomingState.HELD:
            self._drop(push, "it was a probe.", now)

    def _hold_checked(self, push: Incoming, now: float) -> None:
        push.state = INCOMING.after(push.state, "checked")
        push.deadline = now + self._hold
        push.final_reply = m.Delivered(push.serial)
        self.held[push.id] = push
        if not push.probe:
            self.counts["receipts"] += 1
            self.counts["bytes_received"] += push.nbytes - push.spared_bytes
        if not push.receive and not push.probe:
            self.arrived.append(push.id)

    def _match(self, push: Incoming, receive: Receive, now: float) -> None:
        if receive.kind not in (None, push.kind):
            problem = (
                f"into for {push.id!r:.80} is {receive.kind}, but the value is {push.kind} "
                f"({push.nbytes} bytes). Pass a destination of that shape and dtype."
            )
        elif receive.kind is None and push.nbytes > self.arenas.capacity:
            problem = (
                f"{push.id!r:.80} is {push.kind}: {push.nbytes} bytes, and the pool has "
                f"{self.arenas.capacity}. Pass into=, which streams it, or raise pool_size."
            )
        else:
            push.receive, receive.progressed_at = receive, now
            if push.state is IncomingState.QUEUED:
                self._waiting.add(push, next(self._order))
            else:
                self.checks.add(push, push.checked.members())
            return
        self._decide(receive, InputError(problem))

    def _reply(self, push: Incoming) -> None:
        reply = push.final_reply
        if reply is None and push.enclosed:
            return
        if reply is None and (grant := push.grant):
            where = (self.boot, grant.arena.number, grant.slot.offset, grant.token)
            how = (self.arenas.fragment_bytes, push.window, push.checked.low, push.takes_packed)
            reply = m.Granted(push.serial, *where, *how)
        elif reply is None:
            awaits = m.Wait.ROOM if push in self._waiting else m.Wait.DESTINATION
            reply = m.Queued(push.serial, awaits, push.progress)
        self.replies[push.session].append(reply)

    def _reply_for_ended(self, session: int, serial: int) -> None:
        unknown = m.Refused(serial, "it has no record of it. Push again under a new id.")
        self.replies[session].append(self.tombstones.get(serial, unknown))

    def _decide(self, receive: Receive, error: Exception | None) -> None:
        receive.error = error
        self.decided.append(self.receives.pop(receive.id))

    def _drop(self, push: Incoming, reason: str, now: float) -> None:
        if push.receive:
            self._decide(push.receive, TransferError(f"receive {push.id!r:.80}: {reason}"))
        self._free_id(push)
        if push.final_reply is None:
            push.final_reply = m.Refused(push.serial, reason[: m.MAX_REASON])
            self._reply(push)
        if push.grant and push.written.low < push.fragments:
            push.state = INCOMING.after(push.state, "drop mid-write")
            push.deadline = now + self._lease
            push.grant.arena.pool.quarantine(push.grant.slot)
        else:
            self._end(push, "drop")

    def _free_id(self, push: Incoming) -> None:
        del self._by_id[push.id]
        self.held.pop(push.id, None)
        self._waiting.remove(push)
        self.checks.remove(push)
        push.receive = None

    def _end(self, push: Incoming, event: str, *, doubt: bool = False) -> None:
        assert push.final_reply
        push.state = INCOMING.after(push.state, event)
        del self.incoming[push.serial]
        self.tombstones.add(push.serial, push.final_reply)
        if push.grant:
            self.arenas.end(push.grant, doubt=doubt)
