"""An instance has one config and several processes. This makes each one's connector from it."""

from collections.abc import Mapping
from typing import Any

from xferkit import Config, Connector, installed_plugins


class Setup:
    def __init__(
        self, extra_config: Mapping[str, Any] | None, *, listen: str | None = None
    ) -> None:
        """`listen` is for a config that has a transport, and does not say where to listen."""
        self.config = Config(**(extra_config or {}))
        if listen and self.config.settings.transport and "listen" not in self.config:
            self.config = self.config.narrow(listen=listen)
        self.config.validate()
        self.settings = self.config.settings

    def open(self, **changes: Any) -> Connector:
        return Connector(**self.config.narrow(**changes))

    def open_index(self) -> Connector:
        """For a scheduler: it looks keys up, moves no bytes, and must not start CUDA."""
        return Connector(**self.config.for_lookups())

    def slow_tiers(self) -> list[str]:
        """The tiers that may be slower than computing: all but this host's own memory."""
        tiers = filter(None, map(self.settings.tier, self.settings.tiers))
        return [tier.name for tier in tiers if not installed_plugins(tier.plugin)[0].traits.local]

    def allows(self, address: str, *, any_port: bool = False) -> bool:
        return self.settings.peer_list.allows(address, any_port=any_port)
