"""The connections of one plugin object, and the thread that opens, reads and closes them.

Any thread may send, and writes to the socket itself if nothing is queued. Only the core can tell a
peer from a stranger, so the limits here hold for both. A peer that is cut off connects again.
"""

import contextlib
import functools
import logging
import math
import os
import resource
import selectors
import socket
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable

from xferkit import MAX_MESSAGE_BYTES, Threads
from xferkit_plugins.zmq import zmtp

log = logging.getLogger("xferkit.zmq")

MAX_CONNECTIONS = 4096
# What a listener keeps for all its connections together: unfinished messages and unsent replies.
MAX_KEPT_BYTES = 16 << 20
_MAX_QUEUED_BYTES = 32 << 20
_READ_BYTES = 64 << 10
_REDIAL_SECONDS = 0.05
_LINGER_SECONDS = 0.2
# The kernel doubles its pause between repeats, up to two minutes. So a connection that makes no
# progress for this long is made anew, or a peer would be missed for long after it is back.
_STUCK_MILLISECONDS = 5000

OnMessage = Callable[[bytes, Callable[[bytes], None]], None]


class Link:
    """An accepted connection, or a channel, which has an `address` and outlasts its connections."""

    def __init__(
        self, hub: "Hub", socket_type: bytes, on_message: OnMessage, address: tuple[str, int] | None
    ) -> None:
        self.socket_type, self.on_message, self.address = socket_type, on_message, address
        self.parser = zmtp.Parser()
        self._hub = hub
        self._lock = threading.Lock()  # Guards the four below.
        self.stream: socket.socket | None = None
        self.queued = bytearray()
        self.closed = False
        self._awaited = selectors.EVENT_READ

    def send(self, message: bytes) -> None:
        with self._lock:
            too_much = len(message) > MAX_MESSAGE_BYTES or len(self.queued) > _MAX_QUEUED_BYTES
            if not (self.closed or too_much):
                self.queued += zmtp.frame(message)
                self._write()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._hub.schedule(self, time.monotonic() + (_LINGER_SECONDS if self.queued else 0))

    def attach(self, stream: socket.socket) -> None:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STUCK_MILLISECONDS)
        with self._lock:
            # It becomes writable once it is connected, and is then sent the opening.
            self.stream, self._awaited = stream, selectors.EVENT_WRITE
            self._hub.selector.register(stream, self._awaited, self)

    def on_writable(self) -> None:
        with self._lock:
            if self.stream and not self._awaited & selectors.EVENT_READ:
                if self.stream.getsockname() == self.stream.getpeername():
                    raise ConnectionError("nobody listens, and the kernel joined it to itself")
                self.stream.send(zmtp.opening(self.socket_type), socket.MSG_NOSIGNAL)
                self._await(selectors.EVENT_READ)
            self._write()

    def detach(self) -> None:
        with self._lock:
            if self.stream:
                self._hub.selector.unregister(self.stream)
                _hang_up(self.stream)
            if self.parser.ready or self.closed:  # A message may be half sent.
                self.queued = bytearray()
            self.stream, self.parser = None, zmtp.Parser()

    def _write(self) -> None:
        if self.stream and self.parser.ready and self.queued:
            with contextlib.suppress(OSError):  # If the connection has broken, a read will tell.
                del self.queued[: self.stream.send(self.queued, socket.MSG_NOSIGNAL)]
            self._await(selectors.EVENT_READ | (selectors.EVENT_WRITE if self.queued else 0))

    def _await(self, events: int) -> None:
        if self.stream and events != self._awaited:
            self._awaited = events
            self._hub.selector.modify(self.stream, events, self)


class Hub:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self.selector.register(self._ear, selectors.EVENT_READ, lambda: self._ear.recv(4096))
        self._lock = threading.Lock()  # Guards the four below.
        self._servers: list[socket.socket] = []
        self._channels: set[Link] = set()
        # When each channel is next to be dialled, or let go if it is closed.
        self._due: dict[Link, float] = {}
        self._closing_by = math.inf
        # The thread's own: accepted links, the longest silent first, with the bytes kept for each.
        self._accepted: OrderedDict[Link, int] = OrderedDict()
        self._kept_bytes = 0
        self._thread = Threads.spawn("zmq", self._run)
        _hubs.add(self)

    def listen(self, socket_type: bytes, host: str, port: int, on_message: OnMessage) -> int:
        family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        dual = host == "::" and socket.has_dualstack_ipv6()
        server = socket.create_server(where, family=family, backlog=1024, dualstack_ipv6=dual)
        server.setblocking(False)
        accept = functools.partial(self._accept, server, socket_type, on_message)
        with self._lock:
            self._servers.append(server)
            self.selector.register(server, selectors.EVENT_READ, accept)
        return server.getsockname()[1]

    def connect(self, socket_type: bytes, host: str, port: int, on_message: OnMessage) -> Link:
        link = Link(self, socket_type, on_message, (host, port))
        with self._lock:
            if self._closing_by < math.inf:
                raise OSError("it is closed")
            self._channels.add(link)
        self.schedule(link, 0)
        return link

    def schedule(self, link: Link, when: float) -> None:
        with self._lock:
            self._due[link] = when
        self._ring()

    def close(self) -> None:
        with self._lock:
            self._closing_by = min(self._closing_by, time.monotonic() + _LINGER_SECONDS)
        self._ring()
        self._thread.close(10)

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _run(self) -> None:
        try:
            while (pause := self._keep_time()) is not None:
                for key, events in self.selector.select(min(pause, 60)):
                    if not isinstance(key.data, Link):
                        key.data()
                    elif key.data.stream is key.fileobj:
                        self._serve(key.data, events)
        finally:
            for link in (*self._channels, *self._accepted):
                link.closed = True
                link.detach()
            for one in (*self._servers, self._bell, self._ear):
                _hang_up(one)
            self.selector.close()

    def _keep_time(self) -> float | None:
        """Gives the seconds until something is due, or None when it is time to end."""
        now = time.monotonic()
        if not self._due and self._closing_by == math.inf:
            return math.inf
        if self._closing_by < math.inf:
            links = (*self._channels, *self._accepted)
            if now >= self._closing_by or not any(link.queued for link in links):
                return None
        with self._lock:
            due = [link for link, when in self._due.items() if when <= now]
            for link in due:
                del self._due[link]
        for link in due:
            if link.closed:
                self._drop(link)
            else:
                self._dial(link)
        with self._lock:
            return min([self._closing_by, *self._due.values()]) - now

    def _dial(self, link: Link) -> None:
        assert link.address
        try:
            family, _, _, _, where = min(socket.getaddrinfo(*link.address, type=socket.SOCK_STREAM))
            stream = socket.socket(family)
            stream.setblocking(False)
            stream.connect_ex(where)
            link.attach(stream)
        except (OSError, UnicodeError):
            self._drop(link)

    def _accept(self, server: socket.socket, socket_type: bytes, on_message: OnMessage) -> None:
        try:
            stream, _ = server.accept()
            stream.setblocking(False)
            (link := Link(self, socket_type, on_message, None)).attach(stream)
        except OSError:
            time.sleep(0.01)  # The process may be out of file descriptors.
            return
        self._accepted[link] = 0
        # Strangers must leave the process enough descriptors for its other work.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self._accepted) > min(MAX_CONNECTIONS, descriptors // 4):
            self._drop(next(iter(self._accepted)))

    def _serve(self, link: Link, events: int) -> None:
        assert link.stream
        messages = []
        try:
            if events & selectors.EVENT_READ:
                if not (data := link.stream.recv(_READ_BYTES)):
                    raise ConnectionError("the peer has hung up")
                messages = link.parser.feed(data)
            if events & selectors.EVENT_WRITE or link.queued:
                link.on_writable()
        except BlockingIOError:
            pass
        except OSError:
            return self._drop(link)
        for message in messages:
            try:
                if not link.closed and self._closing_by == math.inf:
                    link.on_message(message, link.send)
            except Exception:
                log.exception("a callback raised")
        if link.address is None:
            kept = len(link.parser.unread) + len(link.queued)
            self._kept_bytes += kept - self._accepted.pop(link)
            self._accepted[link] = kept
            while self._kept_bytes > MAX_KEPT_BYTES:
                self._drop(max(self._accepted, key=self._accepted.__getitem__))

    def _drop(self, link: Link) -> None:
        """Ends the link's connection. A channel that is still open dials again."""
        if link.address is None:
            link.closed = True
            self._kept_bytes -= self._accepted.pop(link)
        link.detach()
        with self._lock:
            if link.closed:
                self._channels.discard(link)
            else:
                self._due.setdefault(link, time.monotonic() + _REDIAL_SECONDS)


def _hang_up(stream: socket.socket) -> None:
    """To close it would not be enough while a forked child has a copy."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)
    stream.close()


def _leave_sockets_to_parent() -> None:
    """A forked child that outlived its parent would keep the port from the parent's successor."""
    for hub in list(_hubs):
        for key in list((hub.selector.get_map() or {}).values()):
            assert isinstance(key.fileobj, socket.socket)
            key.fileobj.close()


_hubs: weakref.WeakSet[Hub] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_sockets_to_parent)
