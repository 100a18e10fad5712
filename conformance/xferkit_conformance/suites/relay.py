"""Stands between a plugin and its server, to delay a request or to refuse it in the server's place.

The plugin need not know of it: the relay's address replaces the server's in the plugin's options.
"""

import contextlib
import os
import re
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import xferkit
from xferkit_conformance.failures import Raised, Skip
from xferkit_conformance.suites.common import HOST
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.trial import PeerProcess, Trial

_UNIX = re.compile(r"unix://(?:[^/]*@)?(?P<address>/[^?]+).*")
_TCP = re.compile(
    r"(?:(?P<scheme>\w+)://(?:[^/]*@)?)?"
    r"(?P<address>(?P<host>[\w.-]+|\[[\w:.]+\])(?::(?P<port>\d{1,5}))?)(?:[/?].*)?"
)
_DEFAULT_PORTS = {"http": 80, "redis": 6379, "valkey": 6379}
# A request is over once its sender has been silent for so long, and so is the server's answer.
_QUIET = 0.03
_LONGEST_ANSWER = 1.0


def relayed(trial: Trial) -> tuple[PeerProcess, Client]:
    """A `Relay`, and an object of the plugin's that talks through it. The relay has a process of
    its own, since a plugin may hold the GIL while it waits for its server."""
    relay = trial.peer(Relay)
    try:
        client = Client(trial, changes=relay.changes())
        before = relay.requests()
        client.contains(trial.names(1))
    except Raised:
        raise Skip("needs a server that can be reached through a relay on loopback") from None
    if relay.requests() == before:
        raise Skip("needs a server whose requests go to the address in its options")
    return relay, client


class Relay:
    """Each connection has a thread, which ends with the process."""

    def __init__(self, trial: Trial) -> None:
        """Skips the rule if no option names a server."""
        self._trial = trial
        self._answer: Callable[[bytes], bytes] | None = None
        self._greeting = b""
        self._lock = threading.Lock()  # Guards the count of requests.
        self._requests = 0
        self._hold_at: int | None = None
        self._held: tuple[socket.socket, bytes] | None = None
        self._changes = self._take_over(trial.setup.area.options)
        xferkit.Threads.spawn("relay", self._accept)

    def changes(self) -> dict[str, Any]:
        """The changes to the plugin's options that lead here."""
        return self._changes

    def requests(self) -> int:
        return self._requests

    def greeting(self) -> bytes:
        """The first bytes that any client sent."""
        return self._greeting

    def answer_with(self, answer: Callable[[bytes], bytes] | None) -> None:
        """From now on it replies in the server's place. With None, it passes requests on again."""
        self._answer = answer

    def hold(self, skipped: int) -> None:
        """Passes so many more requests, and then holds one back and cuts its sender off."""
        self._hold_at = self._requests + skipped + 1

    def stop_holding(self) -> bool:
        """Gives whether a request has been held."""
        self._hold_at = None
        return self._held is not None

    def deliver(self) -> None:
        """Sends the held request on its own connection, and waits for the server to answer."""
        assert self._held
        (server, request), self._held = self._held, None
        with server, contextlib.suppress(OSError):
            server.sendall(request)
            _take_all(server, _LONGEST_ANSWER)

    def _take_over(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Listens in the server's place."""
        self._target: Any
        texts = {key: os.path.expandvars(str(value)) for key, value in options.items()}
        for key, text in texts.items():
            if found := _UNIX.fullmatch(text):
                self._target, own = found["address"], str(self._trial.setup.folder / "relay")
                self._listener = socket.create_server(own, family=socket.AF_UNIX)
                return {key: _replace_address(found, own)}
            found = _TCP.fullmatch(text)
            if found and (port := found["port"] or _DEFAULT_PORTS.get(found["scheme"])):
                own_port = self._listen_for(found["host"], int(port))
                return {key: _replace_address(found, f"{HOST}:{own_port}")}
        if texts.get("port", "").isdecimal() and "host" in texts:
            return {"host": HOST, "port": self._listen_for(texts["host"], int(texts["port"]))}
        raise Skip("needs a server, named in its options by a URL or by a host and a port")

    def _listen_for(self, host: str, port: int) -> int:
        self._target = host.strip("[]"), port
        self._listener = socket.create_server((HOST, 0))
        return self._listener.getsockname()[1]

    def _accept(self) -> None:
        while True:
            xferkit.Threads.spawn("relay", self._serve, self._listener.accept()[0])

    def _connect(self) -> socket.socket:
        if isinstance(self._target, tuple):
            return socket.create_connection(self._target, self._trial.timeout)
        server = socket.socket(socket.AF_UNIX)
        server.connect(self._target)
        return server

    def _serve(self, client: socket.socket) -> None:
        """A request is all that a client sends before it hears from the server again."""
        with client, contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            server, is_new = closing.enter_context(self._connect()), True
            poller = select.poll()
            for end in (client, server):
                poller.register(end, select.POLLIN)
                if end.family != socket.AF_UNIX:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = client if poller.poll()[0][0] == client.fileno() else server
                if not (data := source.recv(1 << 20)):
                    return
                if source is server:
                    is_new = True
                    client.sendall(data)
                    continue
                self._greeting = self._greeting or data
                if is_new and self._count_request() == self._hold_at:
                    self._held = server, data + _take_all(client, _QUIET)
                    closing.pop_all()
                    return
                if answer := self._answer:
                    client.sendall(answer(data))
                else:
                    is_new = False
                    server.sendall(data)

    def _count_request(self) -> int:
        with self._lock:
            self._requests += 1
            return self._requests


def _replace_address(found: re.Match[str], address: str) -> str:
    return found.string[: found.start("address")] + address + found.string[found.end("address") :]


def _take_all(source: socket.socket, patience: float) -> bytes:
    """Waits so long for the first bytes, and then takes what comes without a pause."""
    data, deadline = b"", time.monotonic() + _LONGEST_ANSWER
    source.settimeout(patience)
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline and (more := source.recv(1 << 20)):
            data += more
            source.settimeout(_QUIET)
    return data
