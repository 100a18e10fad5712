"""The keys of a config that belong to the core."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from xferkit.errors import ConfigError, suggest
from xferkit.options import Seconds, Size, build, fold, option

DEFAULT_STAGING = {"cpu": "host", "cuda": "uva"}


@attrs.frozen(kw_only=True)
class Settings:
    """The keys that belong to no plugin."""

    storage: tuple[str, ...] | None = option(
        None, help='Storage plugins, fastest first. "file" when no transport is set.'
    )
    staging: tuple[str, ...] = option(
        (), help='Staging plugins to use in place of "host" (CPU) and "uva" (CUDA).'
    )
    transport: str | None = option(None, help="The plugin that writes pushes.")
    reservation: str = option("zmq", help="The plugin that carries reservations.")
    notify: str = option("zmq", help="The plugin that carries notices.")
    listen: str | None = option(None, help="HOST:PORT to receive pushes on. Port 0 picks one.")
    advertise: str | None = option(
        None, help="The host at which peers reach a wildcard listen. This host's name if unset."
    )
    notify_port: int = option(
        0, help="The port to take notices on, for a firewall. 0 picks one.", role="port"
    )
    secret: str | None = option(None, help="Authenticates peers.", secret=True)
    insecure: bool = option(False, help="Allows listening beyond loopback with no secret.")
    pool_size: Size = option(256 << 20, help="The size of each pool that bytes pass through.")
    timeout: Seconds = option(30.0, help="How long an operation may go without progress.")
    hold_timeout: Seconds | None = option(
        None, help="How long a pushed value waits to be received. The same as timeout if unset."
    )
    tier_timeout: Seconds = option(10.0, help="How long one call to a storage plugin may take.")
    tier_rest: Seconds = option(5.0, help="How long a tier that failed is left alone.")
    peers: tuple[str, ...] = option(
        (), help="For vLLM: the instances that this one may contact, as HOST:PORT or HOST."
    )
    handoff_timeout: Seconds = option(
        60.0, help="For vLLM: how long one instance waits for another to ask or to deliver."
    )
    weights_id: str | None = option(
        None, help="For vLLM: names the weights, in place of a hash of their files."
    )

    def __attrs_post_init__(self) -> None:
        if self.listen is not None and not self.transport:
            raise ConfigError('listen is set, but transport is not. Set transport, such as "tcp".')
        if self.secret == "":
            raise ConfigError("secret is empty. Set a long random one, or remove the key.")
        if len({fold(name) for name in self.tiers}) < len(self.tiers):
            raise ConfigError("storage lists a plugin twice. List each tier once.")

    @property
    def tiers(self) -> tuple[str, ...]:
        if self.storage is None:
            return () if self.transport else ("file",)
        return self.storage

    @property
    def selected(self) -> list[tuple[str, str]]:
        """Each `(config key, plugin)` that a connector opens at once."""
        chosen = [("storage", name) for name in self.tiers]
        chosen += [("staging", name) for name in self.staging]
        if self.transport:
            chosen += [(key, getattr(self, key)) for key in ("transport", "reservation", "notify")]
        return chosen


def split(table: Mapping[str, Any], plugins: Collection[str]) -> tuple[Settings, dict[str, Any]]:
    """Divides a config into the core's settings and each plugin's options, as they were written."""
    own = attrs.fields_dict(Settings)
    for key in table:
        if key not in own and key not in plugins:
            raise ConfigError(f"unknown key {key!r:.80}. {suggest(key, [*own, *plugins])}")
    settings = build(Settings, {key: value for key, value in table.items() if key in own})
    return settings, {key: value for key, value in table.items() if key not in own}
