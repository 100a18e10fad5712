"""Opens the tiers of some configs for a command, and never makes one that does not exist."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from xferkit.config.options import fold
from xferkit.config.settings import TierSettings
from xferkit.contracts import Reporting
from xferkit.contracts.storage import Bounded, Guarding, Listing
from xferkit.errors import ConfigError, TransferError, Unavailable
from xferkit.registry import Registry
from xferkit.tools.trial import for_inspection


@attrs.define(eq=False)
class OpenTier:
    name: str
    # Whether other hosts have a tier of their own in its place.
    local: bool
    read_only: bool
    # None if it cannot be listed, and then `problem` says why.
    storage: Any = None
    problem: str = ""
    absent: bool = False
    place: str = ""
    capacity: int | None = None
    guards: bool = False


@contextlib.contextmanager
def open_tiers(
    configs: Iterable[Mapping[str, Any]], *, changing: bool
) -> Iterator[tuple[list[OpenTier], list[list[OpenTier]]]]:
    """Gives each tier once, and then each config's own list of them. Raises if a tier that is not
    optional cannot be opened, so before anything is changed."""
    found, lists = distinct_tiers(configs)
    with contextlib.ExitStack() as stack:
        tiers = [_open(stack, registry, tier, changing) for registry, tier in found]
        yield tiers, [[tiers[place] for place in places] for places in lists]


def distinct_tiers(
    configs: Iterable[Mapping[str, Any]],
) -> tuple[list[tuple[Registry, TierSettings]], list[list[int]]]:
    """The distinct tiers, fastest first, and for each distinct config the places of its tiers among
    them. Two tiers are one if both their plugins and their options are the same."""
    found: list[tuple[Registry, TierSettings]] = []
    seen: list[tuple[object, object]] = []
    lists: list[list[int]] = []
    for values in configs:
        registry, places = Registry(values), []
        registry.validate()
        for tier in filter(None, map(registry.settings.tier, registry.settings.tiers)):
            identity = fold(tier.plugin), registry.options(tier.name)
            if identity not in seen:
                seen.append(identity)
                found.append((registry, tier))
            places.append(place := seen.index(identity))
            if found[place][1].read_only and not tier.read_only:
                found[place] = registry, tier
        if places not in lists:
            lists.append(places)
    if not found:
        raise ConfigError("this config has no storage. Give the config of a server that has.")
    return found, lists


def _open(
    stack: contextlib.ExitStack, whole: Registry, tier: TierSettings, changing: bool
) -> OpenTier:
    name, traits = tier.name, whole.traits(tier.name)
    opened = OpenTier(name, traits.local, tier.read_only)
    if Listing not in traits.capabilities:
        opened.problem = f'the plugin "{tier.plugin}" cannot list its records'
        return opened
    registry = for_inspection(whole, name, read_only=tier.read_only or not changing)
    try:
        if not registry.exists(name):
            opened.absent, opened.problem = True, "it does not exist on this host"
            return opened
        storage = stack.enter_context(contextlib.closing(registry.open("storage", name)))
    except (Unavailable, TransferError, OSError) as error:
        if not tier.optional:
            raise
        opened.problem = f"it is down: {error}"
        return opened
    facts = storage.stats() if traits.offers(storage, Reporting) else {}
    opened.storage, opened.place = storage, str(facts.get("path") or facts.get("server", ""))
    opened.guards = traits.offers(storage, Guarding)
    opened.capacity = storage.capacity if traits.offers(storage, Bounded) else None
    return opened
