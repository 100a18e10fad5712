"""An instance has one config and several processes. This makes each one's connector from it."""

from collections.abc import Mapping
from typing import Any

from xferkit import config
from xferkit.connector import Connector
from xferkit.options import fold, fold_keys
from xferkit.registry import Registry


class Setup:
    def __init__(self, extra_config: Mapping[str, Any] | None) -> None:
        self._values = config.merge_file(extra_config or {})
        registry = Registry(self._values)
        registry.validate()
        self.settings = registry.settings
        self._plugins = {fold(name) for name in registry.names}

    def open(self, **changes: Any) -> Connector:
        """A connector with some keys changed, less the options of plugins that then go unused."""
        values = self._values | {"storage": self.settings.tiers} | changes
        selected = config.parse(values, self._plugins).settings.selected
        used = {fold(name) for _, name in selected} | set(config.DEFAULT_STAGING.values())
        return Connector(**{k: v for k, v in values.items() if k in used or k not in self._plugins})

    def open_index(self) -> Connector:
        """For a scheduler: it looks keys up, moves no bytes, and must not start CUDA."""
        return self.open(transport=None, listen=None, staging=(), pool_size=1)

    def ports(self, offset: int) -> dict[str, Any]:
        """The changes that give a process ports of its own, `offset` above each fixed one."""

        def shifted(port: object) -> object:
            return int(str(port)) + offset if str(port).isdigit() and int(str(port)) else port

        host, _, port = (self.settings.listen or "127.0.0.1:0").rpartition(":")
        tcp = fold_keys(self._values.get("tcp", {}).items())
        return {
            "listen": f"{host}:{shifted(port)}",
            "notify_port": shifted(self.settings.notify_port),
            "tcp": tcp | {"port": shifted(tcp.get("port", 0))},
        }

    def allows(self, address: str, *, any_port: bool = False) -> bool:
        """Whether `peers` lists an address. Text is compared, so no name is ever resolved."""
        host, port = split(address)
        return any(
            host == peer_host and (any_port or peer_port in (None, port))
            for peer_host, peer_port in map(split, self.settings.peers)
        )


def split(address: str) -> tuple[str, int | None]:
    host, colon, port = address.strip().lower().rpartition(":")
    bare_ipv6 = ":" in host and not host.endswith("]")
    if not colon or bare_ipv6 or not (port.isascii() and port.isdigit() and len(port) < 6):
        return address.strip().lower().strip("[]"), None
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
