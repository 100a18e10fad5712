"""Writes over plain TCP, from slot to slot, with no copy but the socket's own.

A write is a count, a header for each extent, and then their bytes. The answer is a byte for each.
"""

import contextlib
import functools
import os
import secrets
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import attrs

import xferkit
from xferkit import (
    DeadlineExceeded,
    Extent,
    Region,
    Slot,
    Threads,
    TransferError,
    Unavailable,
    option,
)

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Multiplexing, xferkit.Reporting, xferkit.Revoking))

_KEY_BYTES = 16
_DESCRIPTOR = struct.Struct(f"!H{_KEY_BYTES}s")
_COUNT = struct.Struct("!I")
_HEADER = struct.Struct(f"!{_KEY_BYTES}sQQ")
_MAX_EXTENTS = 512
MAX_STRANGERS = 64
KEY_SECONDS = 10
_LANDED, _REFUSED = b"\0", b"\1"


@attrs.frozen(kw_only=True)
class Options:
    port: int = option(
        0, help="The port to take bytes on, for a firewall. 0 picks one.", role="port"
    )
    streams: int = option(4, help="The most connections that a sender writes on to one receiver.")

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.streams <= 16:
            raise xferkit.ConfigError(f"tcp.streams must be from 1 to 16, not {self.streams}.")


class _TcpTarget:
    """A thread accepts connections, and each connection has a thread that fills slots."""

    def __init__(self, region: Region, host: str, port: int) -> None:
        self.key = secrets.token_bytes(_KEY_BYTES)
        self._region = region
        self._changed = threading.Condition(threading.Lock())  # Guards the four below.
        self._grants: dict[bytes, Slot] = {}
        self._filling: dict[socket.socket, bytes] = {}
        self._streams: dict[socket.socket, Threads] = {}
        self._strangers: dict[socket.socket, None] = {}  # They have not shown the key yet.
        try:
            family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            dual = host == "::" and socket.has_dualstack_ipv6()
            self._server = socket.create_server(where, family=family, dualstack_ipv6=dual)
        except OSError as error:
            raise Unavailable(
                f'transport "tcp" cannot listen on {host}, port {port}: {error.strerror}',
                "Set listen to an address of this host, and tcp.port to a free port or 0.",
            ) from None
        _servers.add(self._server)
        self.port = self._server.getsockname()[1]
        self._closed = False
        self._acceptor = Threads.spawn("tcp", self._accept)

    def grant(self, slots: Sequence[Slot]) -> list[bytes]:
        tokens = [secrets.token_bytes(_KEY_BYTES) for _ in slots]
        with self._changed:
            self._grants.update(zip(tokens, slots, strict=True))
        return tokens

    def revoke(self, tokens: Sequence[bytes]) -> None:
        with self._changed:
            for token in tokens:
                self._grants.pop(token, None)
            while caught := [one for one, token in self._filling.items() if token in tokens]:
                for stream in caught:
                    _interrupt(stream)
                self._changed.wait()  # A read on a stream that is shut down ends at once.

    def close(self) -> None:
        self._closed = True
        _interrupt(self._server)
        self._acceptor.close(5)
        self._server.close()
        with self._changed:
            self._grants.clear()
            threads = list(self._streams.values())
            for stream in self._streams:
                _interrupt(stream)
        for thread in threads:
            thread.close(5)

    def _accept(self) -> None:
        while not self._closed:
            try:
                self._admit(self._server.accept()[0])
            except (OSError, RuntimeError):
                time.sleep(0 if self._closed else 0.05)  # It may be out of descriptors or threads.

    def _admit(self, stream: socket.socket) -> None:
        with self._changed:
            self._streams[stream] = Threads.spawn("tcp", self._serve, stream)
            self._strangers[stream] = None
            if len(self._strangers) > MAX_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                _interrupt(oldest)

    def _serve(self, stream: socket.socket) -> None:
        try:
            _tune(stream)
            stream.settimeout(KEY_SECONDS)
            if not secrets.compare_digest(_read(stream, _KEY_BYTES), self.key):
                return
            with self._changed:
                self._strangers.pop(stream, None)
            stream.settimeout(None)
            stream.sendall(_LANDED)
            while 0 < (count := _COUNT.unpack(_read(stream, _COUNT.size))[0]) <= _MAX_EXTENTS:
                headers = _HEADER.iter_unpack(_read(stream, count * _HEADER.size))
                stream.sendall(b"".join([self._fill(stream, *header) for header in headers]))
        except OSError:
            pass
        finally:
            with self._changed:
                self._strangers.pop(stream, None)
                del self._streams[stream]
                stream.close()

    def _fill(self, stream: socket.socket, token: bytes, offset: int, nbytes: int) -> bytes:
        with self._changed:
            slot = self._grants.get(token)
            granted = slot and slot.offset <= offset <= slot.offset + slot.nbytes - nbytes
            if granted:
                self._filling[stream] = token
        if not granted:
            while nbytes:
                nbytes -= len(_read(stream, min(nbytes, 1 << 20)))
            return _REFUSED
        try:
            _read_into(stream, self._region.view[offset : offset + nbytes])
        finally:
            with self._changed:
                del self._filling[stream]
                if token not in self._grants:
                    self._changed.notify_all()
        return _LANDED


class TcpTransport:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._region: Region | None = None
        self._target: _TcpTarget | None = None
        self._dial: Callable[[], socket.socket]
        # Connections that no write is using. A write that finds none makes another.
        self._idle: deque[socket.socket] = deque()

    def allocate(self, nbytes: int) -> Region:
        self._region = Region.allocate(nbytes)
        return self._region

    def listen(self, host: str, advertised: str) -> bytes:
        assert self._region
        self._target = _TcpTarget(self._region, host, self._options.port)
        return _DESCRIPTOR.pack(self._target.port, self._target.key)

    def grant(self, slots: Sequence[Slot]) -> Sequence[bytes]:
        assert self._target
        return self._target.grant(slots)

    def revoke(self, tokens: Sequence[bytes]) -> None:
        if self._target:
            self._target.revoke(tokens)

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        if len(descriptor) != _DESCRIPTOR.size:
            raise TransferError('its descriptor is not one of transport "tcp".')
        port, key = _DESCRIPTOR.unpack(descriptor)
        self._dial = functools.partial(_connect, host, port, key, timeout)
        self._idle.append(self._dial())

    def streams(self) -> int:
        return self._options.streams

    def write(self, extents: Sequence[Extent]) -> Sequence[Exception | None]:
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = self._dial()
        answers = b""
        try:
            for at in range(0, len(extents), _MAX_EXTENTS):
                answers += _write(stream, extents[at : at + _MAX_EXTENTS])
        except OSError as error:
            _hang_up(stream)  # It may have stopped in the middle of an extent.
            if isinstance(error, BlockingIOError):
                raise DeadlineExceeded("it stopped reading. Check that it is alive.") from None
            raise TransferError(
                f"the connection broke ({error}). Check that it is alive."
            ) from None
        self._idle.append(stream)
        refusal = "the write lies outside its grant, or the grant has ended."
        return [TransferError(refusal) if answer else None for answer in answers]

    def stats(self) -> dict[str, str]:
        return {"path": "tcp"}

    def close(self) -> None:
        target, self._target, self._region = self._target, None, None
        if target:
            target.close()
        while self._idle:
            _hang_up(self._idle.pop())


def _connect(host: str, port: int, key: bytes, timeout: float) -> socket.socket:
    try:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(socket.create_connection((host, port), timeout))
            _tune(stream)
            stream.sendall(key)
            _read(stream, 1)
            stack.pop_all()
    except OSError as error:
        raise TransferError(
            f"cannot connect to its port {port} ({error}). If a firewall is in the way, set "
            "tcp.port there and open that port."
        ) from None
    # With the kernel's own timeouts, a batch is one system call and not one for each buffer.
    stream.settimeout(None)
    limit = struct.pack("ll", int(timeout), max(int(timeout % 1 * 1e6), 1))
    for name in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        stream.setsockopt(socket.SOL_SOCKET, name, limit)
    return stream


def _write(stream: socket.socket, extents: Sequence[Extent]) -> bytearray:
    # A negative offset wraps to one that no grant holds.
    headers = (_HEADER.pack(e.token, e.offset % (1 << 64), e.source.nbytes) for e in extents)
    views = [memoryview(_COUNT.pack(len(extents)) + b"".join(headers))]
    views += [extent.source.view for extent in extents]
    while views:
        sent = stream.sendmsg(views, (), socket.MSG_NOSIGNAL)
        while views and sent >= len(views[0]):
            sent -= len(views.pop(0))
        if sent:
            views[0] = views[0][sent:]
    return _read(stream, len(extents))


def _hang_up(stream: socket.socket) -> None:
    _interrupt(stream)  # To close it would not be enough while a forked child has a copy.
    stream.close()


def _tune(stream: socket.socket) -> None:
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)


def _interrupt(stream: socket.socket) -> None:
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def _read(stream: socket.socket, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    _read_into(stream, memoryview(data))
    return data


def _read_into(stream: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := stream.recv_into(view, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the peer closed it")
        view = view[count:]


@xferkit.hookimpl
def xferkit_write(options: Options) -> TcpTransport:
    return TcpTransport(options)


def _leave_ports_to_parent() -> None:
    """A forked child that outlived its parent would keep the port from the parent's successor."""
    for server in list(_servers):
        server.close()


_servers: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_ports_to_parent)
