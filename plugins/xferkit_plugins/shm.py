"""Writes into shared memory, between processes of one host.

The memory is a memfd, and it is handed over on an abstract Unix socket. Neither has a name in any
file system, so the kernel frees both with the last process that holds them, however it ends.
"""

import contextlib
import fcntl
import os
import secrets
import selectors
import socket
import time
from collections.abc import Sequence

import numpy as np

import xferkit
from xferkit import Extent, Region, Threads, TransferError, Unavailable

CONTRACT = 2
TRAITS = xferkit.Traits(capabilities=(xferkit.Reporting, xferkit.Sharing))

# A descriptor is the socket's name, which anyone on the host can list, and then a secret key.
_NAME_BYTES = _KEY_BYTES = 16
MAX_STRANGERS = 64


class _MemoryServer:
    """Gives the memory to each caller that shows the key."""

    def __init__(self, memory: int) -> None:
        self.name, self.key = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_KEY_BYTES)
        self._memory = memory
        self._closed = False
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.bind(_socket_name(self.name))
        self._server.listen()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._callers: list[socket.socket] = []
        self._thread = Threads.spawn("shm", self._serve)

    def close(self) -> None:
        self._closed = True
        self._server.shutdown(socket.SHUT_RDWR)
        self._thread.close(5)
        self._selector.close()
        for one in (*self._callers, self._server):
            one.close()

    def _serve(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select():
                if key.data is None:
                    self._accept()
                elif key.data in self._callers:
                    with contextlib.suppress(OSError):
                        if secrets.compare_digest(key.data.recv(_KEY_BYTES + 1), self.key):
                            socket.send_fds(key.data, [b"!"], [self._memory])
                    self._dismiss(key.data)

    def _accept(self) -> None:
        try:
            caller, _ = self._server.accept()
        except OSError:
            time.sleep(0 if self._closed else 0.05)  # It may be out of descriptors.
            return
        caller.setblocking(False)
        self._callers.append(caller)
        self._selector.register(caller, selectors.EVENT_READ, caller)
        if len(self._callers) > MAX_STRANGERS:
            self._dismiss(self._callers[0])

    def _dismiss(self, caller: socket.socket) -> None:
        self._callers.remove(caller)
        self._selector.unregister(caller)
        caller.close()


class ShmTransport:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._memory = -1
        self._target: Region | None = None

    def allocate(self, nbytes: int) -> Region:
        self._memory = os.memfd_create("xferkit-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._stack.callback(os.close, self._memory)
        try:
            if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise OSError("this host has less memory than that")
            os.ftruncate(self._memory, nbytes)
            # A peer that could shrink it could kill this process with SIGBUS.
            fcntl.fcntl(self._memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except OSError as error:
            raise Unavailable(
                f"cannot share {nbytes} bytes ({error})", "Lower pool_size."
            ) from None
        return Region.map(self._memory, nbytes)

    def listen(self, host: str, advertised: str) -> bytes:
        server = _MemoryServer(self._memory)
        self._stack.callback(server.close)
        return server.name + server.key

    def connect(self, host: str, descriptor: bytes, timeout: float) -> None:
        if len(descriptor) != _NAME_BYTES + _KEY_BYTES:
            raise TransferError('its descriptor is not one of transport "shm".')
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
            caller.settimeout(timeout)
            try:
                caller.connect(_socket_name(descriptor[:_NAME_BYTES]))
                caller.send(descriptor[_NAME_BYTES:])
                _, given, _, _ = socket.recv_fds(caller, 1, 1)
                if not given:
                    raise OSError("it refused the key")
            except OSError as error:
                raise TransferError(
                    f"cannot get its memory ({error}). It must be alive, on this host and in this "
                    'network namespace. Between hosts, use transport "tcp" or "mooncake".'
                ) from None
        self._stack.callback(os.close, given[0])
        self._target = Region.map(given[0], os.fstat(given[0]).st_size)

    def target_region(self) -> Region:
        assert self._target
        return self._target

    def write(self, extents: Sequence[Extent]) -> Sequence[Exception | None]:
        return [self._copy(extent) for extent in extents]

    def stats(self) -> dict[str, str]:
        return {"path": "shm"}

    def close(self) -> None:
        self._target = None
        self._stack.close()

    def _copy(self, extent: Extent) -> Exception | None:
        try:
            slot = self.target_region().slot(extent.offset, extent.source.nbytes)
        except xferkit.InputError as error:
            return error
        np.copyto(np.asarray(slot.view), np.asarray(extent.source.view))
        return None


def _socket_name(name: bytes) -> str:
    return f"\0xferkit-{name.hex()}"


@xferkit.hookimpl
def xferkit_write() -> ShmTransport:
    return ShmTransport()
