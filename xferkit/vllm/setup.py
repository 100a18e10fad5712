"""An instance has one config and several processes. This makes each one's connector from it."""

from collections.abc import Mapping
from typing import Any

from xferkit import Config, Connector


class Setup:
    def __init__(self, extra_config: Mapping[str, Any] | None) -> None:
        self.config = Config(**(extra_config or {}))
        self.config.validate()
        self.settings = self.config.settings

    def open(self, **changes: Any) -> Connector:
        return Connector(**self.config.narrow(**changes))

    def open_index(self) -> Connector:
        """For a scheduler: it looks keys up, moves no bytes, and must not start CUDA."""
        return Connector(**self.config.for_lookups())

    def ports(self, offset: int) -> dict[str, Any]:
        return self.config.ports(offset)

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
