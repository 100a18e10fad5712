"""An instance has one config and several processes. This makes each one's connector from it."""

from collections.abc import Mapping
from typing import Any

from xferkit import Config, Connector, Messenger, installed_plugins
from xferkit.vllm import internals
from xferkit.vllm.logs import log_through_vllm


class Setup:
    def __init__(self, extra_config: Mapping[str, Any] | None, **defaults: Any) -> None:
        """The `defaults` are for the keys that the config leaves out."""
        log_through_vllm()
        config = Config(**(extra_config or {}))
        config.validate()  # This comes first, since narrowing drops options that go unused.
        if internals.signals_end_this_process():
            defaults["interruptible"] = False
        missing = {key: value for key, value in defaults.items() if key not in config}
        self.config = config.narrow(**missing) if missing else config
        self.settings = self.config.settings

    def open(self, port_offset: int | None = None, **changes: Any) -> Connector:
        """It listens so far above the configured ports. With None, it does not listen."""
        return Connector(**self._narrow(port_offset, changes))

    def open_messenger(self, port_offset: int | None) -> Messenger:
        return Messenger(**self._narrow(port_offset, {}))

    def open_index(self) -> Connector:
        """For a scheduler: it looks keys up, moves no bytes, and must not start CUDA."""
        return Connector(**self.config.for_lookups())

    def slow_tiers(self) -> list[str]:
        """The tiers that may be slower than computing: all but this host's own memory."""
        tiers = filter(None, map(self.settings.tier, self.settings.tiers))
        return [tier.name for tier in tiers if not installed_plugins(tier.plugin)[0].traits.local]

    def allows(self, address: str, *, any_port: bool = False) -> bool:
        return self.settings.peer_list.allows(address, any_port=any_port)

    def _narrow(self, port_offset: int | None, changes: Mapping[str, Any]) -> Config:
        ports = {"listen": None} if port_offset is None else self.config.ports(port_offset)
        return self.config.narrow(**{**ports, **changes})
