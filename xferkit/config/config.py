"""One config, from which each process of an engine derives its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from xferkit.config import scratch
from xferkit.config.files import overlay
from xferkit.config.options import as_table, fold, fold_keys
from xferkit.config.settings import Settings, TierSettings
from xferkit.registry import Registry


class Config(Mapping[str, Any]):
    """The keywords of a `Connector`, which can be read and changed before anything is opened.

    It takes the same keywords, and `Connector(**config)` opens it. It never changes.
    """

    def __init__(self, /, **keywords: Any) -> None:
        self._registry = Registry(keywords)
        # The core's keys, converted and with their defaults, as in `settings.timeout`.
        self.settings: Settings = self._registry.settings

    def validate(self) -> None:
        """Raises what `Connector` would for a wrong plugin or option. Imports the plugins."""
        self._registry.validate()

    def narrow(self, /, **changes: Any) -> "Config":
        """The config with these keys changed, less the options of plugins that then go unused.

        Options are changed one by one, under the name of a plugin or a tier. The tiers stay unless
        `storage` is given, in which the name of a present tier stands for that tier.
        """
        changes = fold_keys(changes.items())
        items = changes.get("storage", self.settings.tiers)
        if items is not None:
            items = items if isinstance(items, list | tuple) else [items]
            changes["storage"] = [self._changed_tier(item, changes) for item in items]
        values = overlay(self, changes)
        if not values.get("transport"):
            values.pop("listen", None)
        for name in Registry(values).unused():
            del values[name]
        return Config(**values)

    def ports(self, offset: int | None) -> dict[str, Any]:
        """The changes, for `narrow`, that give a process ports of its own to listen on.

        Each fixed port goes up by `offset`. With None, the system picks every port.
        """

        def own(port: int | None) -> int:
            return port + offset if port and offset is not None else 0

        host, _, port = (self.settings.listen or "127.0.0.1:0").strip().rpartition(":")
        changes: dict[str, Any] = {
            # A malformed address is passed on, for `Connector` to explain.
            "listen": f"{host}:{own(int(port)) if port.isdecimal() else port}",
            "notify_port": own(self.settings.notify_port),
        }
        for _, name in self.settings.selected:
            if ports := self._registry.options_with_role(name, "port"):
                changes[fold(name)] = {key: own(port) for key, port in ports.items()}
        return changes

    def for_lookups(self) -> "Config":
        """The config of a process that only looks keys up, such as an engine's scheduler.

        It has no transport, no staging and the smallest pool, and gives no memory to any store.
        """
        changes: dict[str, Any] = {"transport": None, "staging": (), "pool_size": 1}
        for name in self.settings.tiers:
            if donations := self._registry.options_with_role(name, "donation"):
                changes[name] = dict.fromkeys(donations)
        return self.narrow(**changes)

    def scratch(self, name: str, capacity: int) -> contextlib.AbstractContextManager[scratch.Area]:
        """An area in which to try a tier or a plugin, apart from what running servers use.

        It is removed when the context ends. The plugin keeps at most `capacity` bytes in it.
        """
        return scratch.confine(self._registry, name, capacity)

    def _changed_tier(self, item: Any, changes: dict[str, Any]) -> Any:
        """An item for `storage`. If a tier has options of its own, its changes move into them."""
        tier = self.settings.tier(item) if isinstance(item, str) else None
        if tier is None or tier == TierSettings(plugin=tier.plugin, name=tier.plugin):
            return item
        name = fold(tier.name)
        own = changes.get(name) if name == fold(tier.plugin) else changes.pop(name, None)
        options = {**tier.options, **as_table(own, f"{name}.")}
        return attrs.asdict(tier, recurse=False) | {"options": options}

    def __getitem__(self, key: str) -> Any:
        return self._registry.values[fold(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry.values)

    def __len__(self) -> int:
        return len(self._registry.values)
