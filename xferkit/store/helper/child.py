"""The helper process. It imports the plugin, and never torch."""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import threading
from typing import Any

import msgspec

from xferkit.config.relative import AnchoredRegistry
from xferkit.errors import ConfigError, DeadlineExceeded, Unavailable
from xferkit.runtime.descriptors import needing_descriptors, raise_limit
from xferkit.runtime.threads import Threads
from xferkit.staging.regions import Region
from xferkit.store.helper.messages import (
    HelperCall,
    HelperError,
    Logged,
    Opened,
    Reply,
    Unpacker,
    pack,
    printable,
)
from xferkit.store.plugin import THREADS, StoragePlugin


class _Child(logging.Handler):
    """Serves calls, and hands this process's log to the owner."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()

    def open(self, start: dict[str, Any]) -> bool:
        try:
            with needing_descriptors(f'the helper process of storage "{start["tier"]}"'):
                registry = AnchoredRegistry(start["config"], *start["anchors"])
                plugin = self._plugin = StoragePlugin(registry, start["tier"])
                self._regions = [Region.map(*place) for place in start["regions"]]
                plugin.register(self._regions)
        except Exception as error:
            self._send(Opened(_failure(error)))
            return False
        self._send(Opened(None, plugin.evicts, plugin.capacity, self._stats()))
        return True

    def serve(self) -> None:
        threads, unpacker = Threads("helper", THREADS), Unpacker(HelperCall)
        with contextlib.suppress(ConnectionError):
            while data := self._connection.recv(1 << 18):
                for call in unpacker.feed(data):
                    threads.submit(self._answer, call)
        self._plugin.close()

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.name, record.levelno, printable(self.format(record))))

    def _answer(self, call: HelperCall) -> None:
        arguments: list[Any] = [call.names]
        try:
            if call.regions is not None:
                regions = map(self._regions.__getitem__, call.regions)
                arguments.append(list(map(Region.slot, regions, call.offsets, call.sizes)))
            results = self._plugin.method(call.method)(*arguments)
            if results is not None:
                results = [printable(r) if isinstance(r, Exception) else r for r in results]
            evicted = list(self._plugin.take_evicted())
            self._send(Reply(call.number, results, None, evicted, self._stats()))
        except Exception as error:
            self._send(Reply(call.number, None, _failure(error), [], {}))

    def _stats(self) -> dict[str, Any]:
        stats = self._plugin.stats()
        return {name: printable(v) if isinstance(v, str) else v for name, v in stats.items()}

    def _send(self, message: msgspec.Struct) -> None:
        data = pack(message)
        with self._sending, contextlib.suppress(ConnectionError):
            self._connection.sendall(data)


def main(start: dict[str, Any]) -> None:
    _end_with_owner(start["lifeline"])
    raise_limit()  # A client may keep hundreds of connections.
    helper = _Child(socket.socket(fileno=start["socket"]))
    logging.basicConfig(handlers=[helper], level=logging.INFO, format="%(message)s")
    if helper.open(start):
        helper.serve()
    os._exit(0)  # A thread may be stuck in the plugin.


def _end_with_owner(lifeline: int) -> None:
    """The kernel sends SIGKILL when the owner's end of the pipe closes. That needs no GIL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # A service manager signals every process at once, and the owner still has saves to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _failure(error: Exception) -> HelperError:
    if isinstance(error, Unavailable):
        return HelperError("Unavailable", [printable(error.reason), printable(error.fix)])
    for kind in (ConfigError, DeadlineExceeded, ConnectionError):
        if isinstance(error, kind):
            return HelperError(kind.__name__, [printable(error)])
    return HelperError("TransferError", [printable(f"{type(error).__name__}: {error}")])
