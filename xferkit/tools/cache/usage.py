"""A tier's use: by model, by namespace, by tenant, and by time since last use."""

import bisect
import time
from collections import defaultdict
from typing import TypeVar

import attrs

from xferkit.config.units import show_size
from xferkit.errors import TransferError
from xferkit.store.tag import Tag
from xferkit.tools.cache.owners import Owner, Unknown, owners
from xferkit.tools.cache.tiers import OpenTier

_AGES = ("under an hour", "under a day", "under a week", "a week or more")
_AGE_BOUNDS = (3600, 86400, 7 * 86400)
_UNKNOWN_OWNERS = {Unknown.UNTAGGED: "(no tag)", Unknown.UNREADABLE: "(unreadable)"}
_MOST_GROUPS = 1000
_OTHERS = "(others)"


@attrs.define
class Tally:
    records: int = 0
    bytes: int = 0

    def add(self, nbytes: int, records: int = 1) -> None:
        self.records += records
        self.bytes += nbytes

    def __str__(self) -> str:
        return f"{self.records:,} records, {show_size(self.bytes)}"


@attrs.define
class NamespaceTally(Tally):
    # The model's name in one of its records, and the version of vLLM. Empty if they are not known.
    model: str = ""
    vllm: str = ""


T = TypeVar("T", bound=Tally)


@attrs.define
class TierUsage:
    """Each group has its largest first, but for the ages."""

    total: Tally = attrs.Factory(Tally)
    # By the names that `purge --model` and `purge --namespace` take.
    models: dict[str, Tally] = attrs.Factory(lambda: defaultdict(Tally))
    namespaces: dict[str, NamespaceTally] = attrs.Factory(lambda: defaultdict(NamespaceTally))
    # By the start of the salt's digest.
    tenants: dict[str, Tally] = attrs.Factory(lambda: defaultdict(Tally))
    # Only vLLM's records, by the label in their keys, which several namespaces may share.
    key_prefixes: dict[str, Tally] = attrs.Factory(lambda: defaultdict(Tally))
    # The youngest first.
    ages: dict[str, Tally] = attrs.Factory(dict)
    # Why the sums are not whole, if they are not.
    problem: str = ""


def measure(tier: OpenTier) -> TierUsage:
    usage, now = TierUsage(problem=tier.problem), time.time()
    ages = {age: Tally() for age in (*_AGES, "unknown")}
    try:
        for page in tier.storage.pages() if tier.storage else ():
            sizes: dict[Owner, list[int]] = defaultdict(list)
            for (_, size, used_at), owner in owners(tier.storage, page):
                sizes[owner].append(size)
                if used_at is None:
                    ages["unknown"].add(size)
                else:
                    ages[_AGES[bisect.bisect(_AGE_BOUNDS, now - used_at)]].add(size)
            for owner, own in sizes.items():
                for tally in _tallies_of(owner, usage):
                    tally.add(sum(own), len(own))
    except (TransferError, OSError) as error:
        usage.problem = f"listing it failed: {error}"
    usage.models, usage.tenants = _largest_first(usage.models), _largest_first(usage.tenants)
    usage.namespaces = _largest_first(usage.namespaces)
    usage.key_prefixes = _largest_first(usage.key_prefixes)
    usage.ages = {age: tally for age, tally in ages.items() if tally.records}
    return usage


def _tallies_of(owner: Owner, usage: TierUsage) -> list[Tally]:
    tag, namespace = owner
    if isinstance(tag, Tag):
        model, tenant = tag.model, "(all salts)" if tag.shared else tag.tenant or "(no salt)"
    else:
        model = tenant = _UNKNOWN_OWNERS[tag]
    tallies = [usage.total, _group(usage.models, model), _group(usage.tenants, tenant)]
    if namespace:
        tallies.append(own := _group(usage.namespaces, namespace.name))
        if namespace.name in usage.namespaces and isinstance(tag, Tag):
            own.model, own.vllm = model, namespace.version or own.vllm
        if namespace.label:
            tallies.append(_group(usage.key_prefixes, f"{namespace.label} ({namespace.cache})"))
    return tallies


def _group(groups: dict[str, T], name: str) -> T:
    return groups[name if name in groups or len(groups) < _MOST_GROUPS else _OTHERS]


def _largest_first(groups: dict[str, T]) -> dict[str, T]:
    return dict(sorted(groups.items(), key=lambda item: -item[1].bytes))
