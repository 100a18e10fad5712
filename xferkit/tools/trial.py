"""Configs for trying out one part of a user's config, beside its running servers."""

from collections.abc import Mapping
from typing import Any

import attrs

from xferkit.config.config import Config
from xferkit.config.options import fold
from xferkit.config.settings import Settings, TierSettings
from xferkit.registry import Registry


def tiers_meant(settings: Settings, name: str) -> list[TierSettings]:
    """The tier of this name, or else those that the plugin of this name serves."""
    if named := settings.tier(name):
        return [named]
    tiers = filter(None, map(settings.tier, settings.tiers))
    return [tier for tier in tiers if fold(tier.plugin) == fold(name)]


def narrow(values: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    """The config with no storage, transport or listen but those in `changes`, and free ports."""
    nothing = {"storage": (), "transport": None, "listen": None, "advertise": None}
    config = Config(**values).narrow(**nothing | changes)
    return dict(config.narrow(**config.ports(None) | {"listen": config.settings.listen}))


def one_tier(values: Mapping[str, Any], name: str, /, **options: Any) -> dict[str, Any]:
    """The config with one tier, which is not optional, and some of that tier's options changed."""
    config = Config(**values).narrow(**{"storage": name, name: options})
    tier = config.settings.tier(name)
    if tier and tier.optional:
        return narrow(config, storage=attrs.asdict(tier, recurse=False) | {"optional": False})
    return narrow(config, storage=name)


def for_inspection(registry: Registry, name: str, *, read_only: bool) -> Registry:
    """One that opens this tier alone, and without `ttl`, so that expired records are seen too."""
    (item,) = registry.tier_config(name)["storage"]
    return Registry({"storage": [item | {"read_only": read_only}]})
