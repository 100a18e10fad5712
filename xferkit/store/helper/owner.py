"""The owner's side of a helper: starts it, calls it, and replaces it."""

import contextlib
import ctypes
import errno
import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from xferkit import errors
from xferkit.errors import TransferError, Unavailable
from xferkit.runtime.loop import Loop, Pending
from xferkit.staging.regions import Region
from xferkit.store.backend import Method, not_open
from xferkit.store.helper.messages import Call, Failure, Logged, Opened, Reply, Unpacker, pack

# The options come on standard input, since they may hold a password.
_PROGRAM = """
import json, sys
start = json.load(sys.stdin)
sys.path[:] = start["path"]
from xferkit.store.helper.child import main
main(start)
"""
# Opening is no operation, so `timeout` does not apply. A plugin may have much memory to set up.
_OPEN_TIMEOUT = 600.0
_CLOSE_TIMEOUT = 3.0
_MAX_EVICTED = 1 << 16

# The socket never waits, so these calls keep the GIL.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.send.argtypes = _libc.recv.argtypes = (
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_size_t,
    ctypes.c_int,
)
_running: "weakref.WeakSet[_Process]" = weakref.WeakSet()


class Helper:
    """A `Backend`. Make it and close it on any thread but the loop's."""

    def __init__(
        self, loop: Loop, tier: str, config: Mapping[str, Any], regions: Sequence[Region]
    ) -> None:
        """`config` is a whole config that has this tier."""
        self.evicts = False
        self.capacity: int | None = None
        self._loop = loop
        self._regions = list(regions)
        places = [(one.file[0], one.nbytes, one.file[1]) for one in regions if one.file]
        path = [os.path.abspath(folder) for folder in sys.path]
        self._start: dict[str, Any] = {
            "tier": tier,
            "config": config,
            "regions": places,
            "path": path,
        }
        self._folder = os.getcwd()  # A relative path must mean the same to every helper.
        self._numbers = itertools.count()
        self._evicted: deque[str] = deque(maxlen=_MAX_EVICTED)
        self._stats: Mapping[str, str | int | float] = {}
        self._opened = threading.Event()
        self._closed = False
        self._process = _Process(self._start, self._folder)
        loop.post(lambda: self._listen(self._process))

    def wait_until_open(self, timeout: float | None = None) -> None:
        """If this raises, a later call starts another process, which tries again."""
        timeout = timeout or _OPEN_TIMEOUT
        if not self._opened.wait(timeout):
            raise not_open(self._start["tier"], timeout)
        if failure := self._process.failure:
            raise failure

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        call, result = Call(next(self._numbers), method, list(arguments[0])), Pending[Any]()
        if method in ("read", "write"):
            slots = arguments[1]
            call.region = self._regions.index(slots[0].region)
            call.offsets, call.sizes = (list(map(itemgetter(at), slots)) for at in (1, 2))
        try:
            if self._closed:
                raise TransferError("it is closed")
            if self._process.ended:
                self._process = _Process(self._start, self._folder)
                self._listen(self._process)
        except (errors.XferkitError, OSError) as error:
            result.set(error=error)
            return result
        self._process.calls[call.number] = result
        if not self._process.send(pack(call)):
            self._loop.until(self._process.flush)
        return result

    @property
    def busy(self) -> bool:
        return bool(self._process.calls) and self._process.child.poll() is None

    def restart(self) -> None:
        self._process.child.kill()

    def take_evicted(self) -> list[str]:
        return [self._evicted.popleft() for _ in range(len(self._evicted))]

    def stats(self) -> Mapping[str, str | int | float]:
        return {**self._stats, "helper_pid": self._process.child.pid}

    def close(self) -> None:
        self._closed = True
        self._process.stop()

    def _listen(self, process: "_Process") -> None:
        def read() -> None:
            if not process.receive(self._hear):
                listening.close()
                process.ended = True
                if not self._closed:
                    self._loop.spawn(self._reap(process))

        listening = contextlib.ExitStack()
        listening.enter_context(self._loop.reading(process.connection.fileno(), read))

    def _hear(self, process: "_Process", message: Opened | Reply | Logged) -> None:
        if isinstance(message, Logged):
            if (logger := logging.getLogger(message.logger)).isEnabledFor(message.level):
                logger.log(message.level, "%s", message.text)
            return
        self._stats = message.stats or self._stats
        error = _exception(message.failure) if message.failure else None
        if isinstance(message, Reply):
            self._evicted.extend(message.evicted)
            results = [TransferError(r) if type(r) is str else r for r in message.results or ()]
            process.calls.pop(message.number).set(results, error)
            return
        process.failure = error
        if not error:
            self.evicts, self.capacity = message.evicts, message.capacity
        self._opened.set()

    async def _reap(self, process: "_Process") -> None:
        """Its calls end only when it is gone, since until then it may touch their slots."""
        process.child.kill()
        await self._loop.until(lambda: process.child.poll() is not None)
        ended = f"its helper process ended with status {process.child.returncode}"
        if not self._opened.is_set():
            process.failure = _cannot_start(self._start["tier"], ended)
            self._opened.set()
        for result in process.calls.values():
            result.set(error=ConnectionError(str(process.failure or ended)))
        process.drop_ends()


class _Process:
    def __init__(self, start: Mapping[str, Any], folder: str) -> None:
        self.calls: dict[int, Pending[Any]] = {}
        self.failure: Exception | None = None
        self.ended = False
        self._unsent = b""
        self._unpacker = Unpacker(msgspec.msgpack.Decoder(Opened | Reply | Logged))
        self._buffer = ctypes.create_string_buffer(1 << 16)
        self.connection, theirs = socket.socketpair()
        lifeline, own_end = os.pipe()
        self._lifeline = open(own_end, "wb", buffering=0)  # noqa: SIM115
        _running.add(self)
        ends = {"socket": theirs.fileno(), "lifeline": lifeline}
        try:
            # In a session of its own, so that a Ctrl-C at the terminal reaches the owner alone.
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                cwd=folder,
                pass_fds=[*ends.values(), *(place[0] for place in start["regions"])],
                start_new_session=True,
            )
            assert self.child.stdin
            with self.child.stdin as stdin:
                stdin.write(json.dumps({**start, **ends}, default=os.fspath).encode())
        except OSError as error:
            self.drop_ends()
            raise _cannot_start(start["tier"], error) from None
        finally:
            theirs.close()
            os.close(lifeline)

    def send(self, data: bytes) -> bool:
        """False if the socket is full, and this call has to see to it that `flush` is called."""
        waiting, self._unsent = bool(self._unsent), self._unsent + data
        return waiting or self.flush()

    def flush(self) -> bool:
        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        sent = _libc.send(self.connection.fileno(), self._unsent, len(self._unsent), flags)
        if sent < 0 and ctypes.get_errno() not in (errno.EAGAIN, errno.EINTR):
            sent = len(self._unsent)  # The helper has ended, which `receive` will find.
        self._unsent = self._unsent[max(sent, 0) :]
        return not self._unsent

    def receive(self, hear: Callable[["_Process", Any], None]) -> bool:
        """False once the helper has hung up."""
        fd, buffer = self.connection.fileno(), self._buffer
        while (count := _libc.recv(fd, buffer, len(buffer), socket.MSG_DONTWAIT)) > 0:
            for message in self._unpacker.feed(ctypes.string_at(buffer, count)):
                hear(self, message)
        return count < 0 and ctypes.get_errno() in (errno.EAGAIN, errno.EINTR)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)
        for _ in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(_CLOSE_TIMEOUT)
            self.child.kill()
        self.drop_ends()

    def drop_ends(self) -> None:
        self.connection.close()
        self._lifeline.close()


def _exception(failure: Failure) -> Exception:
    kind = ConnectionError if failure.kind == "ConnectionError" else getattr(errors, failure.kind)
    return kind(*failure.texts)


def _cannot_start(tier: str, cause: object) -> Unavailable:
    return Unavailable(
        f'storage "{tier}" cannot run in a helper process: {cause}',
        "See its output on stderr, or set helpers to false.",
    )


def _leave_helpers_to_parent() -> None:
    """A forked child that kept the lifeline would keep a dead owner's helper alive."""
    for process in list(_running):
        process.drop_ends()


os.register_at_fork(after_in_child=_leave_helpers_to_parent)
