"""ZeroMQ sockets that any thread may use, and the thread that reads them.

A ZeroMQ socket is not thread-safe, so each has a lock. Its descriptor signals only that something
has changed, and any call may consume that signal. So a thread that has used a socket looks whether
a message waits, and if one does, tells the reading thread.
"""

import logging
import os
import select
import threading
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from xferkit import MAX_MESSAGE_BYTES, Threads

log = logging.getLogger("xferkit.zmq")

# A message travels in parts, because libzmq has one limit for a part and for a step of the
# handshake. This is therefore also the most that a stranger's connection can have it collect.
PART_BYTES = 8 << 10
_LINGER_MILLISECONDS = 200
_MAX_SOCKETS = 16384
# After this many messages from one socket, the others get their turn.
_BURST = 64

# pyzmq's enums and Python wrappers take longer than the calls beneath them.
_send: Any = zmq.backend.Socket.send
_get: Any = zmq.backend.Socket.get
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)

Options = dict[int, int | bytes]
OnMessage = Callable[[list[zmq.Frame]], None]


class Socket:
    """After `close`, its calls do nothing."""

    def __init__(self, reader: "Reader", raw: zmq.Socket[bytes], on_message: OnMessage) -> None:
        self.descriptor = raw.fileno()
        self.closed = False
        self._reader = reader
        self._raw = raw
        self._on_message = on_message
        self._lock = threading.Lock()  # Guards the raw socket, `closed` and the one below.
        self._being_read = False

    def call(self, method: Callable[..., object], *arguments: object) -> None:
        """Calls a method of `zmq.Socket`."""
        try:
            with self._lock:
                if not self.closed:
                    method(self._raw, *arguments)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        self._reader.visit(self)

    def send(self, message: bytes, route: bytes | None = None) -> bool:
        """Drops a message that is too large. False if there is no queue with room for it."""
        if not 0 < len(message) <= MAX_MESSAGE_BYTES:
            return True
        parts = [message[at : at + PART_BYTES] for at in range(0, len(message), PART_BYTES)]
        return self.send_parts([route, *parts] if route else parts)

    def send_parts(self, parts: Sequence[bytes]) -> bool:
        with self._lock:
            if self.closed:
                return True
            try:
                for part in parts[:-1]:
                    _send(self._raw, part, _MORE)
                _send(self._raw, parts[-1], _NOBLOCK)
                queued = True
            except zmq.Again:
                queued = False
            unnoticed = not self._being_read and _get(self._raw, _EVENTS) & _POLLIN
        if unnoticed:
            self._reader.visit(self)
        return queued

    def read(self) -> None:
        """Delivers what has come. Only the reading thread calls it."""
        for _ in range(_BURST):
            with self._lock:
                self._being_read = not self.closed and _get(self._raw, _EVENTS) & _POLLIN
                if not self._being_read:
                    return
                parts = [self._raw.recv(_NOBLOCK, copy=False)]
                while parts[-1].more:
                    parts.append(self._raw.recv(_NOBLOCK, copy=False))
            try:
                self._on_message(parts)
            except Exception:
                log.exception("a callback raised")
        self._reader.visit(self)

    def close(self) -> None:
        self._reader.forget(self)
        with self._lock:
            if not self.closed:
                self.closed = True
                # libzmq would wait for ever to report an event that nobody reads.
                self._raw.disable_monitor()
                self._raw.close()


class Reader:
    """The sockets of one plugin object, and the thread that runs their callbacks."""

    def __init__(self) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._context.setsockopt(zmq.LINGER, _LINGER_MILLISECONDS)
        self._epoll = select.epoll()
        self._bell = os.eventfd(0)
        self._epoll.register(self._bell, select.EPOLLIN)
        self._lock = threading.Lock()  # Guards the three below, and changes to the epoll.
        self._sockets: dict[int, Socket] = {}  # By descriptor, in the order of their opening.
        self._to_visit: set[Socket] = set()
        self._closed = False
        self._thread = Threads.spawn("zmq", self._run)

    def open(self, socket_type: int, options: Options, on_message: OnMessage) -> Socket:
        """The reading thread passes the parts of each message to `on_message`."""
        with self._lock:
            if self._closed:
                raise OSError("it is closed")
            try:
                raw = self._context.socket(socket_type)
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from None
            for option, value in options.items():
                raw.set(option, value)
            socket = Socket(self, raw, on_message)
            self._sockets[socket.descriptor] = socket
            self._epoll.register(socket.descriptor, select.EPOLLIN)
            return socket

    def visit(self, socket: Socket) -> None:
        """Has the thread read the socket, though its descriptor may not signal."""
        with self._lock:
            if not self._closed:
                self._to_visit.add(socket)
                os.eventfd_write(self._bell, 1)

    def forget(self, socket: Socket) -> None:
        with self._lock:
            if self._sockets.get(socket.descriptor) is socket:
                del self._sockets[socket.descriptor]
                self._epoll.unregister(socket.descriptor)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                os.eventfd_write(self._bell, 1)
        self._thread.close(10)

    def _run(self) -> None:
        try:
            while not self._closed:
                for descriptor, _ in self._epoll.poll():
                    if descriptor == self._bell:
                        self._answer_bell()
                    elif socket := self._sockets.get(descriptor):
                        socket.read()
        finally:
            with self._lock:
                self._closed = True
                sockets = list(self._sockets.values())
            for socket in sockets:
                socket.close()
            self._context.term()  # It waits for queued messages, up to the linger time.
            self._epoll.close()
            os.close(self._bell)

    def _answer_bell(self) -> None:
        with self._lock:
            os.eventfd_read(self._bell)
            sockets, self._to_visit = self._to_visit, set()
        for socket in sockets:
            socket.read()
