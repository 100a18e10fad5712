"""The keys of a config that belong to the core."""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.files import read_secret
from xferkit.config.options import Lifetime, Seconds, Size, as_table, build, fold, option
from xferkit.errors import ConfigError, suggest
from xferkit.runtime.peers import Peers

DEFAULT_STAGING = {"cpu": "host", "cuda": "uva"}


_TIER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@attrs.frozen(kw_only=True)
class TierSettings:
    """An item of `storage`. A bare name stands for `{plugin: NAME}`."""

    plugin: str = option(help='The storage plugin, such as "file".')
    name: str = option("", help="Its name in logs, metrics and commands. The plugin's if unset.")
    options: Mapping[str, Any] = option(
        attrs.Factory(dict),
        help="Its own options, which override those under the plugin's name.",
        secret=True,
    )
    read_only: bool = option(False, help="It is loaded from, and never changed.")
    optional: bool = option(False, help="A connector starts even while this tier is down.")

    @classmethod
    def parse(cls, item: object) -> "TierSettings":
        if not isinstance(item, str | Mapping):
            raise ConfigError("storage must list names of plugins, or tables like {plugin: file}.")
        table = {"plugin": item} if isinstance(item, str) else as_table(item, "storage.")
        if "plugin" not in table:
            raise ConfigError(
                "a table in storage has no plugin. Write it like {plugin: file, options: {...}}."
            )
        # The options stay as they were written, for the plugin's own class to convert.
        options = as_table(table.pop("options", None), "storage.options.")
        for key in table.keys() - attrs.fields_dict(cls).keys():
            raise ConfigError(
                f"unknown key {'storage.' + key!r:.80}. {suggest(key, attrs.fields_dict(cls))} "
                'A plugin\'s own options go under "options".'
            )
        tier = build(cls, table, "storage.")
        if tier.name and not _TIER_NAME.fullmatch(tier.name):
            raise ConfigError(
                f"{tier.name!r:.80} cannot name a tier. Use up to 64 letters, digits, dots, dashes "
                "and underscores."
            )
        plugin = tier.plugin.strip()
        return attrs.evolve(tier, plugin=plugin, name=tier.name or plugin, options=options)


@attrs.frozen(kw_only=True)
class Settings:
    """The keys that belong to no plugin."""

    storage: tuple[TierSettings, ...] | None = option(
        None, help='The tiers, fastest first. "file" when no transport is set.'
    )
    ttl: Lifetime | None = option(
        None, help="How long a stored record lasts after its last use. For ever if unset."
    )
    retain_share: float = option(
        0.25, help="The most of the memory tier that retained records may take, from 0 to 1."
    )
    staging: tuple[str, ...] = option(
        (), help='Staging plugins to use in place of "host" (CPU) and "uva" (CUDA).'
    )
    packing: bool = option(
        True, help="Whether a GPU shrinks its values, without loss, as it saves or pushes them."
    )
    transport: str | None = option(None, help="The plugin that writes pushes.")
    reservation: str = option("zmq", help="The plugin that carries reservations.")
    notify: str = option("zmq", help="The plugin that carries notices.")
    listen: str | None = option(None, help="HOST:PORT to receive pushes on. Port 0 picks one.")
    advertise: str | None = option(
        None,
        help="The host that peers are told. For a wildcard listen it is this host's IP address if "
        "unset, or its name if peers lists names and no network.",
    )
    notify_port: int = option(
        0, help="The port to take notices on, for a firewall. 0 picks one.", role="port"
    )
    secret: str | None = option(None, help="Authenticates peers.", secret=True)
    secret_file: Path | None = option(
        None, help="A file with the secret. It is read at the start, less surrounding space."
    )
    insecure: bool = option(
        False,
        help="Allows ports beyond loopback that ask for no secret: a `listen` without one, "
        "and Mooncake's own.",
    )
    pool_size: Size = option(
        256 << 20,
        help="The size of each pool that bytes pass through. "
        "If it is unset, a store with no memory tier takes twice this.",
    )
    timeout: Seconds = option(30.0, help="How long an operation may go without progress.")
    hold_timeout: Seconds | None = option(
        None, help="How long a pushed value waits to be received. The same as timeout if unset."
    )
    tier_timeout: Seconds = option(10.0, help="How long one call to a storage plugin may take.")
    tier_rest: Seconds = option(5.0, help="How long a tier that failed is left alone.")
    helpers: bool = option(
        True, help="Whether storage plugins that allow it run in helper processes, or on threads."
    )
    interruptible: bool = option(
        True,
        help="Whether the connector must stay usable after a Ctrl-C. With false, calls from the "
        "main thread are quicker, and the program must exit if a signal's handler raises in one. "
        "If it is unset, it is false in the processes that vLLM starts.",
    )
    peers: tuple[str, ...] = option(
        (),
        help="For vLLM: the hosts, networks and name patterns that this instance may contact, each "
        "with or without ports.",
    )
    handoff_timeout: Seconds = option(
        60.0, help="For vLLM: how long one instance waits for another that gives no sign."
    )
    decline_slow_loads: bool = option(
        True, help="For vLLM: compute a prefix if loading it has proved to take longer."
    )
    overlap_loads: bool = option(
        True, help="For vLLM: start a request while its later layers are still loading."
    )
    weights_id: str | None = option(
        None, help="For vLLM: names the weights, in place of a hash of their files."
    )

    def __attrs_post_init__(self) -> None:
        if self.listen is not None and not self.transport:
            raise ConfigError('listen is set, but transport is not. Set transport, such as "tcp".')
        if self.secret == "":
            raise ConfigError("secret is empty. Set a long random one, or remove the key.")
        if not 0 <= self.retain_share <= 1:
            raise ConfigError(
                f"retain_share must be from 0 to 1, such as 0.25, not {self.retain_share}."
            )
        self._check_tier_names()
        Peers(self.peers)

    @functools.cached_property
    def peer_list(self) -> Peers:
        return Peers(self.peers)

    @property
    def tiers(self) -> tuple[str, ...]:
        """The names of the tiers, fastest first."""
        return tuple(tier.name for tier in self._tiers)

    def tier(self, name: str) -> TierSettings | None:
        return next((tier for tier in self._tiers if fold(tier.name) == fold(name)), None)

    @property
    def selected(self) -> list[tuple[str, str]]:
        """Each `(config key, name of a tier or a plugin)` that a connector opens at once."""
        chosen = [("storage", name) for name in self.tiers]
        chosen += [("staging", name) for name in self.staging]
        if self.transport:
            chosen += [(key, getattr(self, key)) for key in ("transport", "reservation", "notify")]
        return chosen

    @property
    def _tiers(self) -> tuple[TierSettings, ...]:
        if self.storage is None:
            return () if self.transport else (TierSettings(plugin="file", name="file"),)
        return self.storage

    def _check_tier_names(self) -> None:
        """Tiers and plugins share one set of names, in `stats()` and as labels of metrics."""
        others = {fold(name) for key, name in self.selected if key != "storage"}
        taken = {*others, *(fold(tier.plugin) for tier in self._tiers), "all", "config"}
        taken |= {*DEFAULT_STAGING.values(), *attrs.fields_dict(Settings)}
        for tier in self._tiers:
            if [*map(fold, self.tiers)].count(fold(tier.name)) > 1:
                raise ConfigError(
                    f"storage lists a plugin twice, under the name {tier.name!r:.80}. List each "
                    "tier once, or give each its own name, as in {plugin: file, name: nvme}."
                )
            # A plugin that serves another hook too has one set of options under its own name.
            shared = fold(tier.name) in others and tier.options
            if shared or fold(tier.name) in taken - {fold(tier.plugin)}:
                raise ConfigError(
                    f'the tier name "{tier.name}" already means something else in this config. '
                    "Give the tier another name."
                )


def split(table: Mapping[str, Any], plugins: Collection[str]) -> tuple[Settings, dict[str, Any]]:
    """Divides a config into the core's settings and each plugin's options, as they were written."""
    fields = attrs.fields_dict(Settings)
    own = {key: value for key, value in table.items() if key in fields}
    if (items := own.get("storage")) is not None:
        own["storage"] = [
            *map(TierSettings.parse, items if isinstance(items, list | tuple) else [items])
        ]
    for key in table:
        if key in fields or key in plugins:
            continue
        if any(fold(tier.name) == key != fold(tier.plugin) for tier in own.get("storage") or ()):
            raise ConfigError(
                f'{key!r:.80} names a tier. Move its options into that tier\'s "options".'
            )
        raise ConfigError(f"unknown key {key!r:.80}. {suggest(key, [*fields, *plugins])}")
    settings = build(Settings, own)
    if settings.secret_file:
        if settings.secret is not None:
            raise ConfigError("both secret and secret_file are set. Keep one.")
        settings = attrs.evolve(settings, secret=read_secret(settings.secret_file))
    return settings, {key: value for key, value in table.items() if key not in fields}
