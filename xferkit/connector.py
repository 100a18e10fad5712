"""Assembles plugins by name, and takes them down again."""

import concurrent.futures.thread  # noqa: F401  # See the end of this module.
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from xferkit.contracts.storage import Pressure
from xferkit.errors import ConfigError, InputError
from xferkit.push.driver.sender import Ticket
from xferkit.push.pushes import Pushes
from xferkit.registry import Registry
from xferkit.runtime.descriptors import needing_descriptors
from xferkit.runtime.future import Operation
from xferkit.runtime.metrics import Metrics
from xferkit.staging.stager import Stager
from xferkit.staging.values import Blocks, Value, as_source
from xferkit.store.layers import LayeredLoad
from xferkit.store.record import encode_key, name_of
from xferkit.store.store import Store
from xferkit.store.tag import Tag


class Connector:
    """Moves tensors and blocks through the plugins that its config names. Thread-safe.

    The keywords are those of a config file, and `config=PATH` reads such a file beneath them.
    A value belongs to a call until that call's future is done: do not change it meanwhile.
    """

    @needing_descriptors("a connector cannot be opened")
    def __init__(self, **config: Any) -> None:
        registry = Registry(config)
        registry.validate()
        self._pid = os.getpid()
        self._metrics = Metrics()
        self._store: Store | None = None
        self._pushes: Pushes | None = None
        with contextlib.ExitStack() as stack:
            stager = self._stager = stack.enter_context(contextlib.closing(Stager(registry)))
            if registry.settings.tiers:
                self._store = Store(registry, stager, self._metrics)
                stack.callback(self._store.close)
            if registry.settings.transport:
                self._pushes = Pushes(registry, stager, self._metrics)
                stack.callback(self._pushes.close)
            self._stack = stack.pop_all()
        # Runs when the connector is dropped unclosed, and at exit.
        self._close = weakref.finalize(self, _abandon, self._stack, self._pid)
        _open_connectors.add(self)

    def save(
        self,
        values: Mapping[str, Value],
        *,
        overwrite: bool = True,
        tag: Tag | None = None,
        write_behind: bool = False,
    ) -> Operation[dict[str, bool]]:
        """Stores each value under its key. The result says which were stored.

        Earlier keys outlive later ones in a full store, so list a prefix from its head. Without
        `overwrite`, a key that is stored already is only marked as used. `tag` says whose the
        values are, so that `xferkit cache` can show and purge them by model and by salt. With
        `write_behind` it is done once a first tier of `memory` has them, and the others follow.
        """
        return self._storage().save(values, overwrite, tag, wait=not write_behind)

    def load(
        self,
        keys: Iterable[str],
        into: Mapping[str, Value] | None = None,
        *,
        on_layer: Callable[[int], None] | None = None,
    ) -> Operation[dict[str, Value]]:
        """Loads each key into its destination, or into a new CPU tensor. A miss is left out.

        A miss leaves its destination unchanged, unless the value is over 4 MiB: then its sound
        parts may have been written. `on_layer(i)` is called, in order and on a thread of xferkit's,
        when layer `i` of every destination is in place and checked. A miss ends those calls.
        """
        return self._storage().load(keys, into, on_layer)

    def load_by_layer(self, into: Mapping[str, Blocks], layers: int | None = None) -> LayeredLoad:
        """As `load`, but a model can compute the first layers while the last are on their way.

        Call `wait_for_layer(i)` on the future before layer `i` is used, and trust what was computed
        only once its result has every key. With `layers`, the tensors of each `PagedCache` make so
        many layers, and not one each. A miss may leave any part of its destination written.
        """
        return self._storage().load_by_layer(into, layers)

    def contains(self, keys: Iterable[str]) -> list[bool]:
        """Whether each key is stored. A hint: only a load checks the bytes. Waits for storage."""
        return [tier is not None for tier in self.locate(keys).result()]

    def locate(
        self, keys: Iterable[str], fallbacks: Iterable[str] = ()
    ) -> Operation[list[str | None]]:
        """As `contains`, but it does not wait, and names the fastest tier that has each key.

        `fallbacks` are keys that matter only if one of `keys` is missing, and their answers come
        last. Once all of `keys` are found, no slower tier is waited for on their account.
        """
        return self._storage().locate(keys, fallbacks)

    def locate_in(self, tier: str, keys: Iterable[str]) -> Operation[list[bool]]:
        """As `contains`, but it does not wait, and asks only the tier of that name. If that tier
        is down, the future fails with `TransferError`."""
        return self._storage().locate_in(tier, keys)

    def local_tiers(self) -> list[str]:
        """The tiers that no other host can read: this host's memory, and its own disks."""
        return self._storage().local_tiers()

    def touch(self, sizes: Mapping[str, int]) -> Operation[None]:
        """Marks keys as just used, the first as the newest. Give each with its value's `nbytes`.

        Unlike a load or a save, it does not count toward how often a key has been used.
        """
        return self._storage().touch(sizes)

    def mark_spare(self, sizes: Mapping[str, int]) -> Operation[None]:
        """Says that the caller holds these values elsewhere, so a full `memory` tier evicts them
        before all others: the last call's first, and its last key first. Give them as to `touch`.

        The mark ends with anyone's next load, save or touch of the key, and when this connector
        closes or dies. Other tiers ignore it.
        """
        return self._storage().mark_spare(sizes)

    def retain(self, sizes: Mapping[str, int], seconds: float) -> Operation[None]:
        """Keeps stored keys in `memory` for so long, a day at most. With 0 it releases them.

        Give them as to `touch`, which is all that this is to other tiers. Beyond `retain_share` of
        the tier, the keys that were retained longest ago are released, the last of a call first.
        """
        return self._storage().retain(sizes, seconds)

    def pressure(self) -> Pressure:
        """Whether `memory` is full, and how many connectors use it. It takes no lock. It gives
        `(False, 0)` unless `memory` is the first tier."""
        return self._storage().pressure()

    def delete(self, keys: Iterable[str]) -> None:
        """Removes each key from every tier. Waits for storage."""
        self._storage().delete(keys).result()

    def take_evicted(self) -> list[str]:
        """What this connector has evicted from any tier since the last call, as `record_name`s."""
        return self._storage().take_evicted()

    @staticmethod
    def record_name(key: str) -> str:
        """The name that storage knows a key by."""
        return name_of(encode_key(key))

    def prepare(self, values: Iterable[Value]) -> None:
        """Does now what the first copy of values like these would do: pins memory, takes buffers on
        the device and compiles kernels. It reads and writes no value."""
        self._check_open()
        checked = [as_source(value, "a value to prepare for") for value in values]
        if self._store:
            self._store.prepare(checked)
        self._stager.prepare(checked)

    def poll(self) -> None:
        """Moves saves and loads on from this thread, for about a millisecond at most. It is never
        needed, but a caller that does so before it looks at its futures finds them done sooner."""
        if self._store and self._pid == os.getpid():
            self._store.poll()

    @property
    def address(self) -> str:
        """HOST:PORT, for senders to pass as `to`."""
        return self._transport().receiver.address

    def push(
        self, id: str, value: Value, *, to: str | Sequence[str], request: str | None = None
    ) -> Operation[None]:
        """Sends the value to each address. Done when every receiver holds it, checked.

        The same id again gives the same future and sends nothing, even after a failure.
        """
        return self._transport().push(id, value, to, request)

    def reserve(
        self,
        id: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        to: str | Sequence[str],
        request: str | None = None,
    ) -> Ticket:
        """Starts a push whose value does not exist yet. Send or cancel every ticket."""
        return self._transport().reserve(id, shape, dtype, to, request)

    def cancel(self, request: str) -> list[str]:
        """Cancels every unfinished push and ticket of a request, and gives their ids."""
        return self._transport().cancel(request)

    def receive(
        self, id: str, into: Value | None = None, *, timeout: float | None = None
    ) -> Operation[Value]:
        """Collects a push, made before or after this call, into `into` or a new CPU tensor.

        Only checked bytes reach `into`, but after a failure or a cancel it may hold some of them.
        """
        return self._transport().receive(id, into, timeout)

    def arrivals(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each value that has come, and that no `receive` has named."""
        return self._transport().receiver.arrivals()

    def watch_arrivals(self, callback: Callable[[str], object]) -> None:
        """Calls back with the id of each of the `arrivals`, present and future. The calls come in
        order, on a thread that does nothing else, and may use this connector."""
        self._transport().receiver.watch(callback)

    def discard(self, id: str) -> bool:
        """Drops one of the `arrivals`. False if it is not among them."""
        return self._transport().discard(id)

    def introduce(self, card: bytes) -> None:
        """Sets what this connector answers to `greet`, such as the model that its engine runs."""
        self._transport().receiver.gate.introduce(card)

    def greet(self, address: str, *, timeout: float | None = None) -> bytes:
        """The card of the connector that listens there, with the same secret. Waits for it."""
        return self._transport().control.greet(address, timeout)

    def stats(self) -> dict[str, Any]:
        """Counters, gauges and histograms, with each plugin's own under "plugins"."""
        self._check_process()
        pushes = self._pushes if self._close.alive else None
        figures = pushes.tally() if pushes else []
        stats = self._metrics.snapshot()
        self._stager.report(stats)
        if self._store and self._close.alive:
            self._store.report(stats)
        if pushes:
            pushes.report(stats, figures)
        return stats

    def close(self) -> None:
        """Cancels receives and unsent tickets, waits up to `timeout` for pushes, saves and loads,
        and then releases everything. May be called twice."""
        if self._close.detach() and self._pid == os.getpid():
            self._stack.close()
            self._store = None  # Its tiers' memory stays mapped for as long as it is referred to.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _storage(self) -> Store:
        self._check_open()
        if self._store is None:
            raise ConfigError('this connector has no storage. Set storage, such as "file".')
        return self._store

    def _transport(self) -> Pushes:
        self._check_open()
        if self._pushes is None:
            raise ConfigError('this connector has no transport. Set transport, such as "tcp".')
        return self._pushes

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("this connector is closed. Make a new one.")
        self._check_process()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise InputError(
                "this connector belongs to the process that this one was forked from. Make a new "
                "one here."
            )


def _abandon(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() != owner:  # A forked child shares the owner's sockets, and has no threads.
        return
    if threading.main_thread().is_alive():
        # This is the garbage collector, on any thread and under any lock. Closing may have to wait
        # for this thread, so another does it.
        threading.Thread(target=stack.close, name="xferkit-close", daemon=False).start()
    else:
        stack.close()


def _finish_work() -> None:
    for connector in list(_open_connectors):
        if connector._close.alive and connector._pid == os.getpid():
            if connector._store:
                connector._store.drain()
            if connector._pushes:
                connector._pushes.drain()


_open_connectors: weakref.WeakSet[Connector] = weakref.WeakSet()
# An `atexit` handler comes too late for work in flight: the thread pools that a plugin may use have
# shut down by then, and a child of `multiprocessing` runs no such handler. The hooks of `threading`
# run earlier, in reverse order, so this one runs before that of the thread pools.
with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
    threading._register_atexit(_finish_work)  # type: ignore[attr-defined]
