"""Carries reservations and notices over ZeroMQ."""

import contextlib
import functools
import logging
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Any

import zmq

import xferkit

CONTRACT = 1

log = logging.getLogger("xferkit.zmq")

# pyzmq's enums and wrappers take longer than the calls beneath them.
_send: Any = zmq.backend.Socket.send
_get: Any = zmq.backend.Socket.get
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_OPTIONS = {
    zmq.LINGER: 200,
    zmq.MAXMSGSIZE: xferkit.MAX_MESSAGE_BYTES,
    zmq.RCVHWM: 256,
    zmq.SNDHWM: 1 << 16,
    zmq.RECONNECT_IVL: 50,
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
}
_BURST = 64

OnFrames = Callable[[list[bytes]], None]


class _Socket:
    """ZeroMQ's sockets are not thread-safe, and their descriptors signal edges only: one that a
    send swallows has to be passed on to the reading thread."""

    def __init__(self, hub: "_Hub", raw: zmq.Socket[bytes], on_frames: OnFrames | None) -> None:
        self.on_frames = on_frames
        self.fd = raw.fileno()
        self._hub = hub
        self._raw = raw
        self._lock = threading.Lock()  # Guards the socket and the two below.
        self._closed = False
        self._draining = False

    def send(self, message: bytes, route: bytes | None = None) -> None:
        raw = self._raw
        with self._lock:
            if self._closed or len(message) > xferkit.MAX_MESSAGE_BYTES:
                return
            try:
                if route is not None:
                    _send(raw, route, _NOBLOCK | _MORE)
                _send(raw, message, _NOBLOCK)
            except zmq.Again:
                pass
            unread = self.on_frames and not self._draining and _get(raw, _EVENTS) & _POLLIN
        if unread:
            self._hub.revisit(self)

    def drain(self) -> None:
        """Delivers what has come, on the reading thread. A flood gives way to other sockets."""
        assert self.on_frames
        raw = self._raw
        for turn in range(_BURST):
            with self._lock:
                # The first try nearly always succeeds, and asking costs as much as trying.
                self._draining = not self._closed and (not turn or _get(raw, _EVENTS) & _POLLIN)
                if not self._draining:
                    return
                try:
                    frames = [raw.recv(_NOBLOCK)]
                except zmq.Again:
                    continue
                while _get(raw, _RCVMORE):
                    frames.append(raw.recv(_NOBLOCK))
            try:
                self.on_frames(frames)
            except Exception:
                log.exception("a callback raised")
        self._hub.revisit(self)

    def close(self) -> None:
        self._hub.remove(self)
        with self._lock:
            self._closed = True
            self._raw.close()


class _Hub:
    """A context, its sockets, and the thread that reads them. All start with the first socket."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards all that follows.
        self._sockets: set[_Socket] = set()
        self._due: set[_Socket] = set()
        self._closed = False
        self._context: zmq.Context[zmq.Socket[bytes]] | None = None
        self._thread: threading.Thread | None = None
        self._selector = selectors.DefaultSelector()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._ear, selectors.EVENT_READ)

    def bind(self, kind: int, host: str, port: int, on_frames: OnFrames) -> tuple[_Socket, int]:
        host = str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))[4][0])
        with self._lock:
            raw = self._open(kind, host)
            try:
                raw.bind(_endpoint(host, port))
            except zmq.ZMQError as error:
                raw.close()
                raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
            port = int(raw.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            return self._add(raw, on_frames), port

    def connect(self, kind: int, host: str, port: int, on_frames: OnFrames | None) -> _Socket:
        with self._lock:
            raw = self._open(kind, host)
            try:
                raw.connect(_endpoint(host, port))
            except zmq.ZMQError as error:
                raw.close()
                raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
            return self._add(raw, on_frames)

    def revisit(self, one: _Socket) -> None:
        with self._lock:
            self._due.add(one)
            self._ring()

    def remove(self, one: _Socket) -> None:
        with self._lock:
            if one in self._sockets and one.on_frames:
                self._selector.unregister(one.fd)
            self._sockets.discard(one)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._ring()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(10)
        for one in list(self._sockets):
            one.close()
        if self._context:
            self._context.term()
        for resource in (self._selector, self._bell, self._ear):
            resource.close()

    def _open(self, kind: int, host: str) -> zmq.Socket[bytes]:
        if self._closed:
            raise OSError("it is closed")
        self._context = self._context or zmq.Context()
        raw = self._context.socket(kind)
        for option, value in _OPTIONS.items():
            raw.setsockopt(option, value)
        raw.setsockopt(zmq.IPV6, ":" in host)
        return raw

    def _add(self, raw: zmq.Socket[bytes], on_frames: OnFrames | None) -> _Socket:
        one = _Socket(self, raw, on_frames)
        self._sockets.add(one)
        if on_frames:
            self._selector.register(one.fd, selectors.EVENT_READ, one)
            self._due.add(one)
            self._ring()
            if self._thread is None:
                self._thread = threading.Thread(target=self._read, name="xferkit-zmq", daemon=True)
                self._thread.start()
        return one

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _read(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select():
                if key.data:
                    key.data.drain()
                elif not self._closed:
                    self._ear.recv(4096)
                    with self._lock:
                        due, self._due = self._due, set()
                    for one in due:
                        one.drain()


class ZmqReservation:
    def __init__(self) -> None:
        self._hub = _Hub()
        self._router: _Socket | None = None
        self._listening = threading.Event()

    def listen(
        self, host: str, port: int, on_request: Callable[[bytes, Callable[[bytes], None]], None]
    ) -> int:
        def on_frames(frames: list[bytes]) -> None:
            if len(frames) == 2:
                on_request(frames[1], functools.partial(self._reply, frames[0]))

        self._router, port = self._hub.bind(zmq.ROUTER, host, port, on_frames)
        self._listening.set()
        return port

    def connect(self, host: str, port: int, on_reply: Callable[[bytes], None]) -> xferkit.Channel:
        return self._hub.connect(zmq.DEALER, host, port, functools.partial(_single, on_reply))

    def close(self) -> None:
        self._hub.close()

    def _reply(self, route: bytes, message: bytes) -> None:
        if self._router is None:  # A request can beat `listen` to its last line.
            self._listening.wait(10)
        if self._router:
            self._router.send(message, route)


class ZmqNotify:
    def __init__(self) -> None:
        self._hub = _Hub()

    def listen(self, host: str, port: int, on_notice: Callable[[bytes], None]) -> int:
        return self._hub.bind(zmq.PULL, host, port, functools.partial(_single, on_notice))[1]

    def connect(self, host: str, port: int) -> xferkit.Channel:
        return self._hub.connect(zmq.PUSH, host, port, None)

    def close(self) -> None:
        self._hub.close()


def _single(callback: Callable[[bytes], None], frames: list[bytes]) -> None:
    if len(frames) == 1:
        callback(frames[0])


def _endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@xferkit.hookimpl
def xferkit_reservation() -> ZmqReservation:
    return ZmqReservation()


@xferkit.hookimpl
def xferkit_notify() -> ZmqNotify:
    return ZmqNotify()
