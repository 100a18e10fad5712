"""A sender's ties to one receiver: a session on two control channels, and a writer for each of the
receiver's pools that is in use."""

from collections.abc import Mapping
from typing import Protocol

from xferkit.config.options import fold
from xferkit.contracts.push import Channel, Notify
from xferkit.push.driver.dialer import Control, Dialer, Incompatible
from xferkit.push.driver.writer import Writer
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.outgoing import PeerState
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.push.protocol.wire import Type, batches

# A receiver that answers keeps its channels and its writer for this many timeouts of idleness.
_IDLE_TIMEOUTS = 10


class PeerOwner(Protocol):
    """What a peer needs of its sender."""

    def new_writer(self, peer: PeerState, pool: int, host: str, descriptor: bytes) -> Writer: ...

    def forget(self, peer: "Peer") -> None: ...

    def tick_soon(self) -> None: ...


class Peer(Dialer):
    def __init__(
        self,
        control: Control,
        notify: Notify,
        table: SenderTable,
        state: PeerState,
        owner: PeerOwner,
    ) -> None:
        super().__init__(control, state.address)
        self.state = state
        self._settings = control.settings
        self._notify, self._table, self._owner = notify, table, owner
        self._notices: Channel | None = None
        self._used_at = 0.0
        self._descriptors: dict[int, bytes] = {}
        self._writers: dict[int, Writer] = {}
        # The pool of the latest grant keeps its writer, since the next grant is likely there too.
        self._kept_pool: int | None = None
        self._granted_at = 0.0

    def flush(self, now: float) -> None:
        """Starts the writes and sends the messages that the table has left for this receiver."""
        state = self.state
        for pool in [*state.ready]:
            self._writer(pool).start_writing(now)
        if not (state.requests or state.notices):
            return
        self._used_at = now
        for requests in batches(state.requests):
            self._ask(Type.REQUESTS, requests, now)
        if self._session and self._notices:
            for notices in batches(state.notices):
                self._notices.send(self._session.pack(Type.NOTICES, notices))
        state.requests.clear()
        state.notices.clear()

    def keep_up(self, repeat_interval: float, now: float) -> bool:
        """Repeats what has had no answer. False if the receiver should be forgotten."""
        state, timeout = self.state, self._settings.timeout
        if not state.deliveries:
            silent = not state.in_session or self._is_silent(timeout / 2, now)
            if silent or now - self._used_at > _IDLE_TIMEOUTS * timeout:
                return False
            # A writer that maps a dead receiver's pool keeps that memory in use. So an idle
            # receiver is sent a request for an unknown serial, which it refuses if it is alive.
            if not self._unanswered_since and now - self._heard_at > timeout / 2:
                self._ask(Type.REQUESTS, [m.Renew(0)], now)
        self._keep_dialing(repeat_interval, now)
        self._close_unused_writers(now)
        return True

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
        if self._notices:
            self._notices.close()
        super().close()

    def _prepare_for(self, reply: m.Reply, descriptors: Mapping[int, bytes], now: float) -> bool:
        """Called before the table hears a reply. False if the reply cannot be acted on."""
        if isinstance(reply, m.Queued) and now - self._granted_at > self._settings.timeout / 2:
            # The receiver may lack the memory for a new pool until its retired one is unmapped.
            self._kept_pool = None
        elif isinstance(reply, m.Granted) and (delivery := self.state.deliveries.get(reply.serial)):
            if reply.pool not in descriptors:
                return False
            self._descriptors[reply.pool] = descriptors[reply.pool]
            if delivery.grant is None:
                self._kept_pool, self._granted_at = reply.pool, now
                self._writer(reply.pool)  # It connects while the value is still being computed.
        return True

    def _writer(self, pool: int) -> Writer:
        writer = self._writers.get(pool)
        if writer is None or writer.stopped:
            if writer:
                writer.close()
            writer = self._owner.new_writer(self.state, pool, self._host, self._descriptors[pool])
            self._writers[pool] = writer
        return writer

    def _close_unused_writers(self, now: float) -> None:
        """Also closes a writer that has failed, or is stuck in its plugin."""
        if unused := self._descriptors.keys() - {self._kept_pool}:
            unused -= {one.grant.pool for one in self.state.deliveries.values() if one.grant}
        for pool in unused:
            del self._descriptors[pool]
            self.state.ready.pop(pool, None)
        for pool, writer in list(self._writers.items()):
            stuck = now - (writer.in_call_since or now) > 2 * self._settings.timeout
            if stuck or writer.stopped or pool not in self._descriptors:
                self._writers.pop(pool).close()

    def _start_over(self, now: float) -> None:
        self.state.in_session = False
        super()._start_over(now)

    def _on_welcome(self, welcome: m.Welcome, now: float) -> None:
        if (terms := welcome.terms) is None:
            raise Incompatible("is a messenger. Push to the address of a connector.")
        for key in ("transport", "notify"):
            ours, theirs = getattr(self._settings, key), getattr(terms, key)
            if fold(ours) != fold(theirs):
                raise Incompatible(
                    f"uses {key} {theirs!r}, and this connector uses {ours!r}. "
                    f"Set the same {key} on both sides."
                )
        if self._notices:
            self._notices.close()
        try:
            self._notices = self._notify.connect(self._host, terms.notify_port)
        except Exception as error:
            raise Incompatible(f"cannot be connected to: {error}") from None
        if terms.boot != self.state.boot:
            self._kept_pool = None
        self._table.on_welcome(self.state, terms.boot, terms.lease, now, terms.takes_enclosures)
        self._owner.tick_soon()  # Its leases may be shorter than any so far.

    def _on_answer(self, answer: m.Replies | m.MessageReceipt, now: float) -> None:
        if isinstance(answer, m.Replies):
            for reply in answer.replies:
                if self._prepare_for(reply, answer.descriptors, now):
                    self._table.on_reply(self.state, reply, now)

    def _on_failure(self, problem: str, now: float) -> None:
        self._table.fail_deliveries(self.state.deliveries.values(), problem, now)
        if not self.state.deliveries:
            self._owner.forget(self)
