"""What a rule works with: the plugin's objects, its peers, and names that are safe to use."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import secrets
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import attrs

import xferkit
from xferkit_conformance import process
from xferkit_conformance.data import pattern
from xferkit_conformance.failures import Failure
from xferkit_conformance.watch import Watchdog, Watched

T = TypeVar("T")

# Opening may import a large library, start a device or compile a kernel, so it gets this many
# timeouts.
SLOW_START = 6
# The capacity of a scratch area, and that of one which a rule fills.
CAPACITY = 128 << 20
SMALL_CAPACITY = 32 << 20

# Each hook, and the config key that selects a plugin for it.
KEYS = {
    "storage": "storage",
    "staging": "staging",
    "write": "transport",
    "reservation": "reservation",
    "notify": "notify",
}


@attrs.frozen
class TrialSetup:
    """All that a process needs to take part in one rule."""

    plugin: str
    hooks: tuple[str, ...]
    # What `xferkit.Config.scratch` gave.
    area: Any
    seed: int
    timeout: float
    # The suite's own directory for this rule. It holds the lists of names and keys to remove.
    folder: Path
    insecure: bool = False


class Trial:
    # A process takes part in one trial only, which `close_trial` ends.
    current: ClassVar[Trial | None] = None

    def __init__(self, setup: TrialSetup, fork_server: process.Process | None = None) -> None:
        Trial.current = self
        self.setup = setup
        self.hook = setup.hooks[0]
        self.timeout = setup.timeout
        # How long a rule lets a frozen peer stall, where it has to wait that out.
        self.stall = setup.timeout / 10
        self.random = random.Random(setup.seed)
        self.watchdog = Watchdog(setup.timeout)
        self._fork_server = fork_server
        self._peers: list[PeerProcess] = []
        self._opened: list[Watched] = []

    @functools.cached_property
    def traits(self) -> xferkit.Traits:
        return xferkit.installed_plugins(self.setup.plugin)[0].traits

    def offers(self, opened: Watched, capability: type) -> bool:
        return self.traits.offers(opened.inner, capability)

    def open(self, hook: str | None = None, changes: Mapping[str, Any] | None = None) -> Watched:
        """A new object from the plugin, with these `changes` to its options. It is closed after the
        rule, unless `forget` is called."""
        hook, options = hook or self.hook, {**self.setup.area.options, **(changes or {})}
        with self.watchdog.watching(f"xferkit_{hook}()", SLOW_START):
            inner = xferkit.open_plugin(
                KEYS[hook], self.setup.plugin, options, insecure=self.setup.insecure
            )
        self._opened.append(self.watch(inner))
        return self._opened[-1]

    def config(self, **changes: Any) -> dict[str, Any]:
        """A config in which the plugin serves this rule's hooks."""
        config = {"pool_size": "32MiB", "timeout": 2 * self.timeout} | changes
        config.setdefault("insecure", self.setup.insecure)
        config |= {KEYS[hook]: self.setup.plugin for hook in self.setup.hooks}
        if self.setup.area.options:
            config[self.setup.plugin] = self.setup.area.options
        return config

    def connector(self, **changes: Any) -> Watched:
        with self.watchdog.watching("Connector()", SLOW_START):
            inner = xferkit.Connector(**self.config(**changes))
        self._opened.append(self.watch(inner, SLOW_START))
        return self._opened[-1]

    def watch(self, inner: object, timeouts: int = 1) -> Watched:
        return Watched(inner, self.watchdog, timeouts)

    def forget(self) -> None:
        """Lets go of every object, for a rule that has closed them and wants to see them freed."""
        self._opened.clear()

    def peer(self, make: Callable[..., object], *arguments: Any) -> PeerProcess:
        """`make(trial, *arguments)` in a process of its own."""
        assert self._fork_server, "a peer has no peers"
        child = self._fork_server.fork()
        limit = (SLOW_START + 1) * self.timeout
        self._peers.append(PeerProcess(child, limit))
        child.call(limit, _start_peer, self.setup, make, arguments)
        return self._peers[-1]

    def seed(self) -> int:
        return self.random.getrandbits(32)

    def data(self, nbytes: int) -> bytes:
        return pattern(self.seed(), nbytes)

    def names(self, count: int) -> list[str]:
        """Record names that nothing else uses, whatever the seed. They are deleted afterwards."""
        return self.note("names", [secrets.token_hex(32) for _ in range(count)])

    def keys(self, *texts: str) -> list[str]:
        """As `names`, for a connector's keys."""
        prefix = f"xferkit-conformance/{secrets.token_hex(16)}/"
        return self.note("keys", [prefix + text for text in texts])

    def note(self, kind: str, items: list[str]) -> list[str]:
        with open(self.setup.folder / kind, "a", encoding="utf-8") as file:
            file.writelines(f"{item}\n" for item in items)
        return items

    def eventually(self, condition: Callable[[], T], seen: str, pause: float = 0.005) -> T:
        for _ in xferkit.backoff(self.timeout, first=pause, longest=pause):
            if value := condition():
                return value
        raise Failure(f"{seen} (waited {self.timeout:g} s)")

    def close(self) -> None:
        for peer in self._peers:
            with contextlib.suppress(Failure):
                peer.dismiss()
        for one in reversed(self._opened):
            with contextlib.suppress(Failure):
                one.close()


class PeerProcess:
    """An object in another process. Calling a method here calls it there."""

    def __init__(self, child: process.Process, limit: float) -> None:
        self._child = child
        self._limit = limit
        self._available = True

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self.begin(method, *arguments)
            return self.result()

        return call

    def begin(self, method: str, *arguments: Any) -> None:
        """Starts a call, for `result` to collect."""
        self._available = False
        self._child.start(_invoke, method, arguments)

    def result(self) -> Any:
        try:
            value = self._child.result(self._limit)
        except Failure as failure:
            raise type(failure)(f"in a peer: {failure}") from None
        self._available = True
        return value

    def freeze(self) -> None:
        self._child.freeze()

    def thaw(self) -> None:
        self._child.signal(signal.SIGCONT)

    def peek(self, address: int, nbytes: int) -> bytes | None:
        """Its memory, even while it is frozen. None where the system does not allow that."""
        with contextlib.suppress(OSError), open(f"/proc/{self._child.pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), nbytes, address)
        return None

    def kill(self) -> None:
        self._available = False
        self._child.kill()

    def dismiss(self) -> None:
        if self._available:
            self.thaw()
            self._child.call(self._limit, close_trial)


def close_trial() -> None:
    if Trial.current:
        Trial.current.close()


def background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls the function on a new thread. The watchdog limits whatever can block in it."""
    threads = xferkit.Threads("conformance", 1)
    future = threads.submit(function, *arguments)
    threads.close(0)
    return future


def together(function: Callable[..., object], *columns: Sequence[Any]) -> None:
    """As `map`, but the calls run at once, and the first that fails ends the wait."""
    rows = list(zip(*columns, strict=True))
    start = threading.Barrier(len(rows))

    def run(*arguments: Any) -> None:
        start.wait()
        function(*arguments)

    for future in wait([background(run, *row) for row in rows], None, FIRST_EXCEPTION).done:
        future.result()


# In a peer: the object that its caller talks to.
_served: object


def _start_peer(setup: TrialSetup, make: Callable[..., object], arguments: Sequence[Any]) -> None:
    global _served
    _served = make(Trial(setup), *arguments)


def _invoke(method: str, arguments: Sequence[Any]) -> Any:
    return getattr(_served, method)(*arguments)
