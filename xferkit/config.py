"""One config, from keywords, a TOML file or a JSON file."""

import codecs
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.errors import ConfigError, suggest
from xferkit.options import Seconds, Size, build, fold, fold_keys, option

MAX_FILE_BYTES = 1 << 20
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
    notify_port: int = option(0, help="The port to take notices on, for a firewall. 0 picks one.")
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
        if not 0 <= self.notify_port <= 65535:
            raise ConfigError("notify_port must be a port number from 0 to 65535.")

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


@attrs.frozen
class Config:
    settings: Settings
    # Each plugin's options as written. The registry converts them when it imports the plugin.
    tables: Mapping[str, object] = attrs.field(repr=False)


def parse(values: Mapping[str, Any], plugins: Collection[str]) -> Config:
    """Splits a config among the core and the installed `plugins`."""
    table = merge_file(values)
    own = attrs.fields_dict(Settings)
    for key in table:
        if key not in own and key not in plugins:
            raise ConfigError(f"unknown key {key!r:.80}. {suggest(key, [*own, *plugins])}")
    settings = build(Settings, {key: value for key, value in table.items() if key in own})
    if len({fold(name) for name in settings.tiers}) < len(settings.tiers):
        raise ConfigError("storage lists a plugin twice. List each tier once.")
    return Config(settings, {key: value for key, value in table.items() if key not in own})


def merge_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lays `values` over the file that their key "config" names, if any."""
    table = fold_keys(values.items())
    if (path := table.pop("config", None)) is None:
        return table
    if not isinstance(path, str | os.PathLike):
        raise ConfigError("config must be the path of a TOML or JSON file.")
    merged = read_file(Path(path))
    for key, value in table.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = fold_keys(merged[key].items()) | fold_keys(value.items())
        merged[key] = value
    return merged


def read_file(path: Path) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return parse_bytes(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"config file {path}: {error}") from None


def parse_bytes(data: bytes) -> dict[str, Any]:
    """Reads TOML or JSON, told apart by content, as any editor saves it."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes.")
    text = decode_text(data)
    is_json = text.lstrip().startswith("{")
    try:
        table = json.loads(text, object_pairs_hook=fold_keys) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    return fold_keys(table.items())


def decode_text(data: bytes) -> str:
    """UTF-8, or UTF-16 after its byte order mark, with any line ending."""
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not valid text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
