"""The sender's half of the protocol. The package's docstring explains how it works."""

import itertools
import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from xferkit.errors import DeadlineExceeded, InputError, TransferError
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import (
    DELIVERY,
    LIVE,
    TRANSFER,
    Delivery,
    Fragment,
    PeerState,
    Stage,
    Transfer,
    TransferState,
    WriteResult,
)
from xferkit.push.protocol.states import Tombstones
from xferkit.staging.sections import Sections

# The more deliveries wait, the less often they are looked at, as far as their deadlines allow.
_REVIEWS_A_SECOND = 4000

_SILENT = "did not answer. Check that a connector listens there, and that its port is open."
_STALLED = "stopped taking the bytes. Check that it is alive, or raise timeout."
_KEPT_WAITING = {
    m.Wait.ROOM: "had no room in its pool. Receive sooner there, or raise its pool_size.",
    m.Wait.DESTINATION: "has a pool smaller than the value. Raise its pool_size, or call "
    "receive(id, into=...) there, which streams it.",
    m.Wait.ID: "is taking this id from another sender. Use an id of your own.",
}


class SenderTable:
    def __init__(self, timeout: float, new_serial: Callable[[], int]) -> None:
        self.peers: dict[str, PeerState] = {}
        self.live: dict[str, Transfer] = {}
        self.tombstones: Tombstones[str, Transfer] = Tombstones()
        # For the driver to take: transfers whose outcome is known, each once, and peers that have
        # messages to send or fragments to write.
        self.decided: list[Transfer] = []
        self.with_work: dict[PeerState, None] = {}
        self._timeout = timeout
        self._new_serial = new_serial
        self._order = itertools.count()

    def find(self, id: str) -> Transfer | None:
        return self.live.get(id) or self.tombstones.get(id)

    def begin(self, new: Transfer, now: float) -> Transfer:
        """Gives the transfer that the id stands for, which is `new` unless the id is known."""
        if known := self.find(new.id):
            if known.kind != new.kind or set(known.to) != set(new.to):
                raise InputError(
                    f"id {new.id!r:.80} already stands for {known.kind} to {', '.join(known.to)}, "
                    f"not {new.kind} to {', '.join(new.to)}. Use a new id."
                )
            return known
        self.live[new.id] = new
        new.deliveries = [self._open_delivery(new, address, now) for address in new.to]
        return new

    def supply(self, transfer: Transfer, now: float) -> bool:
        """Notes that the transfer has been given a value. False if it needs none."""
        if transfer.state is not TransferState.WAITING_INPUTS or transfer.supplied:
            return False
        transfer.supplied = True
        for delivery in transfer.deliveries:
            delivery.progressed_at = now
        return True

    def source_ready(self, transfer: Transfer, now: float) -> None:
        transfer.source_ready = True
        self._try_start(transfer, now)

    def cancel(self, transfer: Transfer, now: float) -> None:
        if transfer.state in LIVE:
            self._stop(transfer, "cancel", now)

    def fail(self, transfer: Transfer, error: Exception, now: float) -> None:
        if transfer.state in LIVE:
            transfer.error = error
            self._stop(transfer, "fail", now)

    def fail_deliveries(self, deliveries: Iterable[Delivery], problem: str, now: float) -> None:
        for delivery in list(deliveries):
            self.fail(delivery.transfer, TransferError(delivery.explain(problem)), now)

    def on_welcome(
        self, peer: PeerState, boot: int, lease: float, now: float, takes_enclosures: bool = False
    ) -> None:
        restarted = peer.boot not in (None, boot)
        peer.in_session, peer.boot, peer.lease = True, boot, lease
        peer.takes_enclosures, peer.review_at = takes_enclosures, now
        if restarted:
            for delivery in peer.deliveries.values():
                delivery.queued = None
            lost = (delivery for delivery in peer.deliveries.values() if delivery.grant)
            self.fail_deliveries(lost, "has restarted. Push again under a new id.", now)
        for delivery in list(peer.deliveries.values()):
            self._send_state(delivery, now)

    def on_reply(self, peer: PeerState, reply: m.Reply, now: float) -> None:
        if isinstance(reply, m.Renewed):
            peer.confirmed_at = now
            for advanced in filter(None, map(peer.deliveries.get, reply.advanced)):
                if advanced.stage is Stage.ASKING:
                    advanced.progressed_at = now
            return
        delivery = peer.deliveries.get(reply.serial)
        if delivery is None or delivery.stage is Stage.DELIVERED:
            return
        if delivery.stage is Stage.ABANDONING:
            if isinstance(reply, m.Released) and not delivery.writing:
                self._end(delivery)
        elif isinstance(reply, m.Granted):
            self._on_grant(delivery, reply, now)
        elif isinstance(reply, m.Delivered):
            self._on_delivered(delivery)
        elif isinstance(reply, m.Refused):
            self.fail_deliveries([delivery], f"refused it: {reply.reason}", now)
        elif isinstance(reply, m.Queued) and delivery.stage is Stage.ASKING:
            queue_moved = reply.progress > (delivery.queued.progress if delivery.queued else 0)
            # A ticket that has no value yet waits for as long as the receiver answers.
            if queue_moved or not delivery.transfer.supplied:
                delivery.progressed_at = now
            delivery.queued = reply
            # A receiver that queues a push for any other reason has dropped the enclosed value.
            if reply.awaits is not m.Wait.ID:
                delivery.enclosed = False
            self._try_start(delivery.transfer, now)

    def on_write(self, fragment: Fragment, result: WriteResult, now: float) -> None:
        delivery = fragment.delivery
        peer, transfer = delivery.peer, delivery.transfer
        delivery.writing -= 1
        delivery.doubt = delivery.doubt or result.doubt
        if delivery.stage is not Stage.GRANTED:
            if delivery.stage is Stage.ABANDONING and not delivery.writing:
                self._send_state(delivery, now)
        elif result.digest is None:
            kind = DeadlineExceeded if result.timed_out else TransferError
            problem = delivery.explain(f"could not be written to: {result.error}")
            self.fail(transfer, kind(problem), now)
        else:
            digest: int | bytes = result.digest
            if isinstance(digest, Sections):
                transfer.spared_bytes += fragment.nbytes - digest.nbytes
                digest = bytes(digest)
            notice = m.Written(delivery.serial, fragment.number, digest)
            delivery.unchecked[fragment.number] = notice
            delivery.written += 1
            peer.wrote_at = now
            delivery.note_progress(now)
            if peer.in_session:
                peer.notices.append(notice)
                self.with_work[peer] = None
            is_last, others = delivery.written == delivery.fragments, transfer.deliveries
            if is_last and all(one.grant and one.written == one.fragments for one in others):
                transfer.state = TRANSFER.after(transfer.state, "written")

    def repeat_interval(self, peer: PeerState) -> float:
        """How often a delivery's state is sent again, which also renews its lease."""
        return min(self._timeout / 4, peer.lease / 4, 1.0)

    def tick(self, now: float) -> None:
        for peer in self.peers.values():
            if now >= peer.review_at:
                self._review(peer, now)

    def _review(self, peer: PeerState, now: float) -> None:
        """Keeps deadlines, and repeats what is due. Thousands of deliveries may wait, so for those
        it does as little as it can."""
        interval = self.repeat_interval(peer)
        oldest_progress, oldest_sent = now, math.inf
        queued: list[int] = []
        granted: list[int] = []
        asking, has_grant, unstarted = Stage.ASKING, Stage.GRANTED, TransferState.WAITING_INPUTS
        for delivery in list(peer.deliveries.values()):
            stage, transfer, waiting = delivery.stage, delivery.transfer, None
            if stage is asking:
                if delivery.waits_for_room:
                    waiting = queued
                    # To wait behind earlier deliveries that move counts as progress.
                    if peer.oldest_moved < delivery.order:
                        delivery.progressed_at = now
                    elif not transfer.supplied:
                        delivery.progressed_at = max(delivery.progressed_at, peer.confirmed_at)
            elif stage is has_grant:
                if transfer.state is unstarted:
                    waiting = granted
                    delivery.progressed_at = max(delivery.progressed_at, peer.confirmed_at)
                elif delivery.can_write:
                    delivery.progressed_at = max(delivery.progressed_at, peer.wrote_at)
            elif stage is not Stage.ABANDONING:
                continue
            if delivery.progressed_at < oldest_progress:
                if now >= delivery.progressed_at + self._timeout:
                    self._expire(delivery, now)
                    continue
                oldest_progress = delivery.progressed_at
            if waiting is not None:
                waiting.append(delivery.serial)
            elif not peer.in_session:
                pass  # The next welcome sends everything.
            elif delivery.sent_at is None or delivery.sent_at <= now - interval:
                self._send_state(delivery, now)
                oldest_sent = min(oldest_sent, now)
            else:
                oldest_sent = min(oldest_sent, delivery.sent_at)
        rest = len(peer.deliveries) / _REVIEWS_A_SECOND
        rest = max(min(rest, self._timeout / 4, peer.lease / 4), interval)
        due = now + rest
        if (queued or granted) and peer.in_session:
            if peer.renewed_at <= now - rest:
                self._renew_in_bulk(peer, queued, granted, now)
            due = peer.renewed_at + rest
        peer.oldest_moved = math.inf
        peer.review_at = min(due, oldest_sent + interval, oldest_progress + self._timeout)

    def _renew_in_bulk(
        self, peer: PeerState, queued: list[int], granted: list[int], now: float
    ) -> None:
        peer.renewed_at, self.with_work[peer] = now, None
        for at in range(0, max(len(queued), len(granted)), m.MAX_SERIALS):
            some = slice(at, at + m.MAX_SERIALS)
            peer.requests.append(m.StillWaiting(0, queued[some], granted[some]))

    def _open_delivery(self, transfer: Transfer, address: str, now: float) -> Delivery:
        if (peer := self.peers.get(address)) is None:
            peer = self.peers[address] = PeerState(address)
        delivery = Delivery(transfer, peer, self._new_serial(), next(self._order), now)
        peer.deliveries[delivery.serial] = delivery
        self._send_state(delivery, now)
        return delivery

    def _expire(self, delivery: Delivery, now: float) -> None:
        if delivery.stage is Stage.ABANDONING:
            self._end(delivery)  # The receiver frees the slot when the lease ends.
            return
        if delivery.grant:
            problem = _STALLED if delivery.taken else _SILENT
        else:
            problem = _KEPT_WAITING[delivery.queued.awaits] if delivery.queued else _SILENT
        problem = delivery.explain(f"{problem} Waited {self._timeout:g} s.")
        self.fail(delivery.transfer, DeadlineExceeded(problem), now)

    def _on_grant(self, delivery: Delivery, grant: m.Granted, now: float) -> None:
        transfer = delivery.transfer
        if grant.boot != delivery.peer.boot:
            return
        if delivery.grant is None:
            delivery.stage = DELIVERY.after(delivery.stage, "grant")
            delivery.fragments = m.count_fragments(transfer.nbytes, grant.fragment_bytes)
        elif replace(grant, checked=delivery.grant.checked) != delivery.grant:
            self.fail_deliveries([delivery], "forgot its grant. Push again under a new id.", now)
            return
        elif grant.checked <= delivery.grant.checked:
            if transfer.state is TransferState.WAITING_INPUTS:
                delivery.progressed_at = now
            return
        delivery.unchecked = {n: one for n, one in delivery.unchecked.items() if n >= grant.checked}
        delivery.grant = grant
        delivery.note_progress(now)
        self._try_start(transfer, now)
        self._list_if_ready(delivery)

    def _on_delivered(self, delivery: Delivery) -> None:
        transfer = delivery.transfer
        if not (delivery.written == delivery.fragments if delivery.grant else delivery.enclosed):
            return
        delivery.stage = DELIVERY.after(delivery.stage, "delivered")
        if all(one.stage is Stage.DELIVERED for one in transfer.deliveries):
            self._decide(transfer, "delivered")
            for one in transfer.deliveries:
                self._end(one)

    def _try_start(self, transfer: Transfer, now: float) -> None:
        """Starts once no receiver can refuse. If it waited for room at all of them, two transfers
        could each hold the room that the other needs."""
        if transfer.state is not TransferState.WAITING_INPUTS or not transfer.source_ready:
            return
        if all(delivery.grant or delivery.waits_for_room for delivery in transfer.deliveries):
            transfer.state = TRANSFER.after(transfer.state, "start")
            for delivery in transfer.deliveries:
                delivery.progressed_at = now
                self._list_if_ready(delivery)

    def _list_if_ready(self, delivery: Delivery) -> None:
        peer, grant = delivery.peer, delivery.grant
        if grant and delivery.can_write and delivery not in peer.ready[grant.pool]:
            peer.ready[grant.pool][delivery] = None
            self.with_work[peer] = None

    def _decide(self, transfer: Transfer, event: str) -> None:
        transfer.state = TRANSFER.after(transfer.state, event)
        # In this order `find` sees the id at every moment, from any thread.
        self.tombstones.add(transfer.id, transfer)
        del self.live[transfer.id]
        transfer.enclosure = None
        self.decided.append(transfer)

    def _stop(self, transfer: Transfer, event: str, now: float) -> None:
        self._decide(transfer, event)
        for delivery in transfer.deliveries:
            delivery.stage = DELIVERY.after(delivery.stage, "stop")
            delivery.progressed_at = now
            if delivery.sent_at is None:
                self._end(delivery)
            else:
                self._send_state(delivery, now)

    def _end(self, delivery: Delivery) -> None:
        transfer = delivery.transfer
        delivery.stage = DELIVERY.after(delivery.stage, "end")
        del delivery.peer.deliveries[delivery.serial]
        if all(one.stage is Stage.ENDED for one in transfer.deliveries):
            transfer.deliveries = ()
            if transfer.state is TransferState.CANCEL_PENDING:
                transfer.state = TRANSFER.after(transfer.state, "released")

    def _send_state(self, delivery: Delivery, now: float) -> None:
        """Sends all that the receiver may have missed. That always includes a request, because a
        receiver that has restarted can answer only a request."""
        peer, transfer, serial = delivery.peer, delivery.transfer, delivery.serial
        self.with_work[peer] = None
        if not peer.in_session:
            return
        delivery.sent_at = now
        peer.review_at = min(peer.review_at, now + self.repeat_interval(peer))
        if delivery.stage is Stage.ASKING:
            reservation = (serial, transfer.id, *transfer.kind, transfer.probe)
            enclosure, transfer.enclosure = transfer.enclosure, None
            # Behind a backlog the receiver would drop it, or the control channel would.
            if enclosure and peer.takes_enclosures and len(peer.deliveries) <= m.MAX_BATCH:
                delivery.enclosed = True
                peer.requests.append(m.Enclosed(*reservation, *enclosure))
            else:
                peer.requests.append(m.Reserve(*reservation))
        elif delivery.stage is Stage.GRANTED:
            peer.requests.append(m.Renew(serial))
            peer.notices.extend(delivery.unchecked.values())
        elif delivery.stage is Stage.ABANDONING:
            peer.requests.append(m.Cancel(serial))
            if not delivery.writing:
                peer.notices.append(m.Abandoned(serial, delivery.doubt))
