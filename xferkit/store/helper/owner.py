"""The owner's side of a helper: starts it, calls it, and stops it."""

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
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from xferkit import errors
from xferkit.config.relative import StartFolder
from xferkit.errors import TransferError, Unavailable
from xferkit.runtime.descriptors import needing_descriptors
from xferkit.runtime.loop import Loop, Pending
from xferkit.staging.regions import Region
from xferkit.store.backend import Method, not_open
from xferkit.store.helper.messages import (
    HelperCall,
    HelperError,
    Logged,
    Opened,
    Reply,
    Unpacker,
    pack,
)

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
_running: "weakref.WeakSet[Helper]" = weakref.WeakSet()


class Launcher:
    """Starts a tier's helpers, one after another, and keeps what they have said of the tier."""

    def __init__(
        self,
        loop: Loop,
        tier: str,
        config: Mapping[str, Any],
        regions: Sequence[Region],
        folder: StartFolder,
    ) -> None:
        """`config` is a whole config that has this tier."""
        self.loop, self.tier, self.regions = loop, tier, list(regions)
        places = [(one.file[0], one.nbytes, one.file[1]) for one in regions if one.file]
        self.folder = folder
        path = [os.path.abspath(one) for one in sys.path if folder.name or os.path.isabs(one)]
        self.start = {"tier": tier, "config": config, "regions": places, "path": path}
        self.descriptors = [place[0] for place in places]
        self.opened = Opened()
        self.stats: Mapping[str, str | int | float] = {}
        self.evicted: deque[str] = deque(maxlen=_MAX_EVICTED)

    def launch(self) -> "Helper":
        with needing_descriptors(f'storage "{self.tier}" cannot start its helper process'):
            return Helper(self)


class Helper:
    """A `Backend` in one child process. Make it and close it on any thread but the loop's.

    It takes calls at once. They wait in its socket until the plugin is open.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.ended = False
        self._launcher, self._loop, self._tier = launcher, launcher.loop, launcher.tier
        self._numbers = itertools.count()
        self._calls: dict[int, Pending[Any]] = {}
        self._opened = threading.Event()
        self._failure: Exception | None = None  # Why it did not open.
        self._closed = False
        self._unsent = b""
        self._unpacker = Unpacker(Opened | Reply | Logged)
        self._buffer = ctypes.create_string_buffer(1 << 16)
        try:
            self._spawn()
        except OSError as error:
            raise _cannot_start(self._tier, error) from None
        self._loop.post(self._listen)

    @property
    def evicts(self) -> bool:
        return self._launcher.opened.evicts

    @property
    def capacity(self) -> int | None:
        return self._launcher.opened.capacity

    def wait_until_open(self, timeout: float | None = None) -> None:
        timeout = timeout or _OPEN_TIMEOUT
        if not self._opened.wait(timeout):
            raise not_open(self._tier, timeout)
        if self._failure:
            raise self._failure

    def start(self, method: Method, *arguments: Any) -> Pending[Any]:
        call, result = HelperCall(next(self._numbers), method, list(arguments[0])), Pending[Any]()
        if self._closed or self.ended:
            result.set(error=ConnectionError(str(self._failure or "its helper process has ended")))
            return result
        if method in ("read", "write"):
            slots = arguments[1]
            call.regions = list(map(self._launcher.regions.index, map(itemgetter(0), slots)))
            call.offsets, call.sizes = (list(map(itemgetter(at), slots)) for at in (1, 2))
        self._calls[call.number] = result
        # If the socket is full, an earlier call has seen to it that the loop goes on sending.
        was_full, self._unsent = bool(self._unsent), self._unsent + pack(call)
        if not (was_full or self._flush()):
            self._loop.until(self._flush)
        return result

    @property
    def busy(self) -> bool:
        return bool(self._calls) and self._child.poll() is None

    def abort(self) -> None:
        self._child.kill()

    def take_evicted(self) -> list[str]:
        evicted = self._launcher.evicted
        return [evicted.popleft() for _ in range(len(evicted))]

    def stats(self) -> Mapping[str, str | int | float]:
        return {**self._launcher.stats, "helper_pid": self._child.pid}

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        for _ in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_CLOSE_TIMEOUT)
            self._child.kill()
        self.drop_ends()

    def drop_ends(self) -> None:
        self._connection.close()
        self._lifeline.close()

    def _spawn(self) -> None:
        launcher, folder = self._launcher, self._launcher.folder.find()
        with contextlib.ExitStack() as their_ends, contextlib.ExitStack() as on_error:
            self._connection, theirs = socket.socketpair()
            on_error.enter_context(self._connection)
            their_ends.enter_context(theirs)
            lifeline, own_end = os.pipe()
            their_ends.callback(os.close, lifeline)
            self._lifeline = on_error.enter_context(open(own_end, "wb", buffering=0))
            _running.add(self)
            ends = {"socket": theirs.fileno(), "lifeline": lifeline}
            # In a session of its own, so that a Ctrl-C at the terminal reaches the owner alone.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                cwd=folder or "/",
                pass_fds=[*ends.values(), *launcher.descriptors],
                start_new_session=True,
            )
            # In the folder itself, a relative path to a file needs no help.
            anchors = {"anchors": [launcher.folder.name, None if folder else launcher.folder.name]}
            assert self._child.stdin
            with self._child.stdin as stdin:
                stdin.write(json.dumps(launcher.start | ends | anchors, default=os.fspath).encode())
            on_error.pop_all()

    def _flush(self) -> bool:
        """Gives whether all has been sent."""
        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        sent = _libc.send(self._connection.fileno(), self._unsent, len(self._unsent), flags)
        if sent < 0 and ctypes.get_errno() not in (errno.EAGAIN, errno.EINTR):
            sent = len(self._unsent)  # The helper has ended, which `_receive` will find.
        self._unsent = self._unsent[max(sent, 0) :]
        return not self._unsent

    def _listen(self) -> None:
        def read() -> None:
            if not self._receive():
                listening.close()
                self.ended = True
                if not self._closed:
                    self._loop.spawn(self._reap())

        listening = contextlib.ExitStack()
        listening.enter_context(self._loop.reading(self._connection.fileno(), read))

    def _receive(self) -> bool:
        """False once the helper has hung up."""
        fd, buffer = self._connection.fileno(), self._buffer
        while (count := _libc.recv(fd, buffer, len(buffer), socket.MSG_DONTWAIT)) > 0:
            for message in self._unpacker.feed(ctypes.string_at(buffer, count)):
                self._hear(message)
        return count < 0 and ctypes.get_errno() in (errno.EAGAIN, errno.EINTR)

    def _hear(self, message: Opened | Reply | Logged) -> None:
        if isinstance(message, Logged):
            if (logger := logging.getLogger(message.logger)).isEnabledFor(message.level):
                logger.log(message.level, "%s", message.text)
            return
        self._launcher.stats = message.stats or self._launcher.stats
        error = _exception(message.failure) if message.failure else None
        if isinstance(message, Reply):
            self._launcher.evicted.extend(message.evicted)
            results = [TransferError(r) if type(r) is str else r for r in message.results or ()]
            self._calls.pop(message.number).set(results, error)
            return
        self._failure = error
        if not error:
            self._launcher.opened = message
        self._opened.set()

    async def _reap(self) -> None:
        """Its calls end only when it is gone, since until then it may touch their slots."""
        self._child.kill()
        await self._loop.until(lambda: self._child.poll() is not None)
        ended = f"its helper process ended with status {self._child.returncode}"
        if not self._opened.is_set():
            self._failure = _cannot_start(self._tier, ended)
            self._opened.set()
        for result in self._calls.values():
            result.set(error=ConnectionError(str(self._failure or ended)))
        self.drop_ends()


def _exception(failure: HelperError) -> Exception:
    kind = ConnectionError if failure.kind == "ConnectionError" else getattr(errors, failure.kind)
    return kind(*failure.texts)


def _cannot_start(tier: str, cause: object) -> Unavailable:
    return Unavailable(
        f'storage "{tier}" cannot run in a helper process: {cause}',
        "See its output on stderr, or set helpers to false.",
    )


def _leave_helpers_to_parent() -> None:
    """A forked child that kept the lifeline would keep a dead owner's helper alive."""
    for helper in list(_running):
        helper.drop_ends()


os.register_at_fork(after_in_child=_leave_helpers_to_parent)
