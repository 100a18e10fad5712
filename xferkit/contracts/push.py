"""The contracts of `xferkit_reservation`, `xferkit_write` and `xferkit_notify`.

A `host` is a name, an IPv4 address, or an IPv6 address without brackets.

The two control plugins carry *messages*: opaque runs of 1 byte to `MAX_MESSAGE_BYTES`. Each arrives
whole or not at all, and a larger one is never delivered. Between live peers they should arrive once
and in order, but the core copes with any that are lost, repeated or reordered, and it is the core
that authenticates them. Callbacks run on the plugin's own thread, with no lock held that `send`,
`connect` or a channel's `close` needs, for they may call those. They are brief and never raise.
Anyone may reach a listener, so it should bound what it keeps for all its connections together.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import attrs

from xferkit.staging.regions import Region, Slot

MAX_MESSAGE_BYTES = 1 << 20


class Channel(Protocol):
    """The way to one listener. Calls come from any thread, and never wait for the network."""

    def send(self, message: bytes) -> None:
        """Queues a message, even before the listener is up. May drop it if many are queued."""

    def close(self) -> None:
        """Releases the connection. May be called twice. Later messages are dropped."""


class Reservation(Protocol):
    """Carries requests to a listener, and any number of replies back."""

    def listen(
        self, host: str, port: int, on_request: Callable[[bytes, Callable[[bytes], None]], None]
    ) -> int:
        """Calls `on_request(message, reply)` from now on. Gives the port, which 0 leaves to it.

        `reply` is a `Channel.send` to the channel that the request came from. It may be kept and
        called at any later time. Called once at most. Raises `OSError` if it cannot listen there.
        """

    def connect(self, host: str, port: int, on_reply: Callable[[bytes], None]) -> Channel:
        """A new channel, at once. It finds a listener that starts late, or restarts, by itself.

        If the plugin has a handshake of its own and the listener refuses that, it calls
        `on_reply(b"")`. The core then fails what waits for that listener at once.
        """

    def close(self) -> None:
        """Gives queued messages a moment to leave, then releases the port and every channel.

        No callback runs after it returns. May be called twice.
        """


class Notify(Protocol):
    """Carries notices to a listener. It is `Reservation` without replies."""

    def listen(self, host: str, port: int, on_notice: Callable[[bytes], None]) -> int:
        """Calls `on_notice(message)` from now on. Otherwise as `Reservation.listen`."""

    def connect(self, host: str, port: int) -> Channel:
        """As `Reservation.connect`."""

    def close(self) -> None:
        """As `Reservation.close`."""


@attrs.frozen
class Extent:
    """A slot of the writer's region, never empty, and the `offset` in the peer's that it goes to.

    `token` is what a `Revoking` peer gave for the grant that the extent lies in, or else empty.
    """

    source: Slot
    offset: int
    token: bytes = b""


class Transport(Protocol):
    """One end of one-way writes between two regions.

    An object plays one part. A *target* gets `allocate`, `listen` and `close`, and serves any
    number of writers. A *writer* gets `allocate`, `connect`, many `write`s and `close`, and serves
    one target. A process has many objects at a time, and some get only `close`: so make the
    factory cheap. Calls on one object come from any thread, but never two at once unless it is
    `Multiplexing`. The factory runs on the GPU that was current when the connector was made.

    No transport has to stop a write. When one may still land, the core *retires* the object at
    either end: it opens a new one with a new region, closes the old one, and never uses that
    region again. If it is host memory, the core also keeps its addresses from being reused.
    """

    def allocate(self, nbytes: int) -> Region:
        """The object's one region: `nbytes`, a multiple of 4096, on the host or on a GPU.

        `Region.allocate(nbytes)` will do for most. Raises `Unavailable` if there is no room.
        """

    def listen(self, host: str, advertised: str) -> bytes:
        """Opens the region to writers, with no further call needed for their bytes to land.

        Gives a *descriptor* of up to 64 KiB: all that a writer in another process needs. Bind to
        `host` if there is a choice. It may be a wildcard; `advertised` is one that peers can reach.
        """

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        """Prepares to write to the target that gave `descriptor`, and that was reached at `host`.

        Raises, with the cause and the fix, if it cannot; the descriptor may be garbage. This call
        and each `write` should give up on a peer that has stalled for about `timeout` seconds.
        """

    def write(self, extents: Sequence[Extent]) -> Sequence[Exception | None]:
        """Writes any number of extents, and gives a result for each, in order.

        None says that its bytes are visible in the target's process, and that nothing more will
        land. An exception *returned* says that the extent was refused, and that nothing of it will
        land later: so it must be with one that does not lie within the target's region. An
        exception *raised* leaves the whole call in doubt, and only `close` follows.
        """

    def close(self) -> None:
        """Releases ports, threads and registrations. May be called twice.

        Afterwards a late write must fail, or land in this region and nowhere else. So GPU memory
        that a peer can still reach must not go back to an allocator that would hand it out again.
        """


@runtime_checkable
class Revoking(Protocol):
    """A target that sees each write, so it can refuse one. It is never retired."""

    def grant(self, slots: Sequence[Slot]) -> Sequence[bytes]:
        """An unguessable token of up to 64 bytes for each slot of the region.

        An extent is refused unless it has a token, and lies within that token's slot.
        """

    def revoke(self, tokens: Sequence[bytes]) -> None:
        """Ends grants. Returns promptly, even if a writer is frozen mid-write, and only when
        nothing more can land under them. A `write` that it interrupts may raise."""


@runtime_checkable
class Sharing(Protocol):
    """A writer that maps the target's region, so the core stages straight into it, with no copy."""

    def target_region(self) -> Region:
        """Called after `connect`. Bytes stored in it are visible in the target's process.

        It stays safe to store to until `close`, even if the target is closed or dead.
        """


@runtime_checkable
class Multiplexing(Protocol):
    """A writer that takes several calls of `write` at once, each from a thread of its own."""

    def streams(self) -> int:
        """How many, from 1 to 16. After one has raised no other starts, and `close` comes when
        all have ended."""
