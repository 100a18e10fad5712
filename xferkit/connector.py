"""Assembles plugins by name, and takes them down again."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from xferkit.errors import ConfigError, InputError
from xferkit.memory import Value
from xferkit.metrics import Metrics
from xferkit.registry import Registry
from xferkit.staging import Stager
from xferkit.store.store import Store


class Connector:
    """Moves tensors and blocks through the plugins that its config names. Thread-safe.

    The keywords are those of a config file, and `config=PATH` reads such a file beneath them.
    A value belongs to a call until that call's future is done: do not change it meanwhile.
    """

    def __init__(self, **config: Any) -> None:
        registry = Registry(config)
        registry.validate()
        self._metrics = Metrics()
        self._store: Store | None = None
        with contextlib.ExitStack() as stack:
            stager = stack.enter_context(contextlib.closing(Stager(registry)))
            if registry.settings.tiers:
                self._store = Store(registry, stager, self._metrics)
                stack.callback(self._store.close)
            # Also runs when the connector is dropped unclosed, and at exit.
            self._close = weakref.finalize(self, stack.pop_all().close)

    def save(
        self, values: Mapping[str, Value], *, overwrite: bool = True
    ) -> Future[dict[str, bool]]:
        """Stores each value under its key. The result says which were stored.

        Earlier keys outlive later ones in a full store, so list a prefix from its head. Without
        `overwrite`, a key that is stored already is only marked as used.
        """
        return self._storage().save(values, overwrite)

    def load(
        self,
        keys: Iterable[str],
        into: Mapping[str, Value] | None = None,
        *,
        on_layer: Callable[[int], None] | None = None,
    ) -> Future[dict[str, Value]]:
        """Loads each key into its destination, or into a new CPU tensor. A miss is left out.

        A miss leaves its destination unchanged, unless the value is over 4 MiB: then its sound
        parts may have been written. `on_layer(i)` is called, in order and on a thread of xferkit's,
        when layer `i` of every destination is in place and checked. A miss ends those calls.
        """
        return self._storage().load(keys, into, on_layer)

    def contains(self, keys: Iterable[str]) -> list[bool]:
        """Whether each key is stored. A hint: only a load checks the bytes. Waits for storage."""
        return self._storage().contains(keys)

    def delete(self, keys: Iterable[str]) -> None:
        """Removes each key from every tier. Waits for storage."""
        self._storage().delete(keys)

    def stats(self) -> dict[str, Any]:
        """Counters, gauges and histograms, with each plugin's own under "plugins"."""
        stats = self._metrics.snapshot()
        if self._store and self._close.alive:
            self._store.report(stats)
        return stats

    def close(self) -> None:
        """Waits up to `timeout` for saves and loads, then releases all. May be called twice."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _storage(self) -> Store:
        self._check_open()
        if self._store is None:
            raise ConfigError('this connector has no storage. Set storage, such as "file".')
        return self._store

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("this connector is closed. Make a new one.")
