"""Finds xferkit's configs in a plain config or in a vLLM transfer config, without vLLM."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

import attrs

from xferkit.config.files import merge_file, parse_bytes, read_file
from xferkit.config.options import fold
from xferkit.config.settings import Settings
from xferkit.errors import ConfigError, suggest
from xferkit.registry import Registry
from xferkit.runtime.address import Address
from xferkit.tools.trial import tiers_meant

_CONNECTORS = {"kv": "XferkitConnector", "ec": "XferkitECConnector"}
_ROLES = ("producer", "consumer", "both")
# vLLM's defaults for ec_ip and ec_port.
_EC_IP, _EC_PORT = "127.0.0.1", 14579


@attrs.frozen
class FoundConfig:
    # Stands before the names of its checks.
    label: str
    values: Mapping[str, Any] = attrs.field(repr=False)
    # For vLLM: "kv" or "ec", and one of `_ROLES`.
    cache: str | None = None
    role: str | None = None


def read(source: str) -> list[FoundConfig]:
    """`source` is a file's path, or JSON text."""
    if source.lstrip().startswith("{"):
        table = parse_bytes(os.fsencode(source))
    else:
        table = read_file(source)
    for cache, name in _CONNECTORS.items():
        if any(key.startswith((f"{cache}_connector", f"{cache}_role")) for key in table):
            if found := _in_vllm(table, cache, f"{cache}: "):
                return found
            raise ConfigError(
                f'this transfer config does not use xferkit. Set {cache}_connector to "{name}".'
            )
    return [FoundConfig("", merge_file(table))]


def find_plugin(source: str | None, name: str) -> tuple[str, Mapping[str, Any]]:
    """The plugin and the options that the name of a tier or of a plugin stands for in a config."""
    for target in read(source) if source is not None else ():
        registry = Registry(target.values)
        tiers = tiers_meant(registry.settings, name)
        if len(tiers) > 1:
            names = ", ".join(one.name for one in tiers)
            raise ConfigError(f'"{name}" serves several tiers. Name one of: {names}.')
        tier = tiers[0] if tiers else None
        if tier and tier.read_only:
            raise ConfigError(
                f'the tier "{tier.name}" is read-only, and the rules must write. Use the config of '
                "an instance that writes to it."
            )
        if tier and registry.settings.storage is not None:
            return tier.plugin, registry.table(tier.name)
        if options := registry.table(name):
            return name, options
    return name, {}


def check_role(target: FoundConfig, settings: Settings) -> None:
    """What the vLLM connectors would refuse at start-up, whatever the model."""
    if not settings.transport:
        return
    if target.cache == "kv" and not (settings.listen and settings.peers):
        raise ConfigError(
            "with a transport, a KV connector needs listen and peers. Set listen to this "
            "instance's HOST:PORT, and list under peers the instances that it may contact."
        )
    if target.cache == "ec" and target.role == "producer" and not settings.peers:
        raise ConfigError(
            "with a transport, an encoder needs peers. List the consumers that it may push to."
        )


def _in_vllm(table: Mapping[str, Any], cache: str, label: str) -> list[FoundConfig]:
    ours, extra_key = _CONNECTORS[cache], f"{cache}_connector_extra_config"
    name, extra = table.get(f"{cache}_connector"), table.get(extra_key, {})
    if not isinstance(extra, Mapping):
        raise ConfigError(f"{extra_key} is not a table. Write it as a JSON object.")
    if name == "MultiConnector":
        children = extra.get("connectors")
        if not isinstance(children, list) or not all(isinstance(c, Mapping) for c in children):
            raise ConfigError(
                f"MultiConnector has no list of connectors. Set {extra_key}.connectors to a list "
                "of transfer configs."
            )
        found = (_in_vllm(one, cache, f"{cache} {at}: ") for at, one in enumerate(children, 1))
        return [target for some in found for target in some]
    if name != ours:
        if "xfer" in fold(name):
            raise ConfigError(f'no {cache}_connector is named {name!r:.80}. Did you mean "{ours}"?')
        return []
    roles = [f"{cache}_{role}" for role in _ROLES]
    if (role := table.get(f"{cache}_role")) not in roles:
        raise ConfigError(f"{cache}_role is {role!r:.80}. {suggest(str(role), roles)}")
    own_keys = {*attrs.fields_dict(Settings), *map(fold, Registry({}).names), "config"}
    for key in table.keys() - {extra_key, f"{cache}_connector", f"{cache}_connector_module_path"}:
        if key in own_keys:
            raise ConfigError(f"{key!r} is not a key of vLLM's. Move it into {extra_key}.")
        if difflib.get_close_matches(key, [extra_key], cutoff=0.8):
            raise ConfigError(f'unknown key {key!r:.80}. Did you mean "{extra_key}"?')
    values = merge_file(extra)
    if cache == "ec" and role != "ec_producer" and values.get("transport"):
        listen = Address(str(table.get("ec_ip", _EC_IP)), table.get("ec_port", _EC_PORT))
        values.setdefault("listen", str(listen))
    return [FoundConfig(label, values, cache, role.partition("_")[2])]
