"""A tier's use: by model, by the prefix of vLLM's keys, and by time since last use."""

import bisect
import functools
import re
import time
from collections import defaultdict

import attrs

from xferkit.config.units import show_size
from xferkit.errors import TransferError
from xferkit.store.tag import Tag
from xferkit.tools.cache.owners import Unknown, owners
from xferkit.tools.cache.tiers import OpenTier

_AGES = ("under an hour", "under a day", "under a week", "a week or more")
_AGE_BOUNDS = (3600, 86400, 7 * 86400)
_UNKNOWN_MODELS = {Unknown.UNTAGGED: "(no tag)", Unknown.UNREADABLE: "(unreadable)"}
# vLLM's keys start with a kind of cache and a model's label, in either order.
_LABEL = re.compile(r".*-[0-9a-f]{16}")
_MOST_GROUPS = 1000


@attrs.define
class Tally:
    records: int = 0
    bytes: int = 0

    def add(self, nbytes: int) -> None:
        self.records += 1
        self.bytes += nbytes

    def __str__(self) -> str:
        return f"{self.records:,} records, {show_size(self.bytes)}"


@attrs.define
class TierUsage:
    total: Tally = attrs.Factory(Tally)
    # By the name that `purge --model` takes, the largest first.
    models: dict[str, Tally] = attrs.Factory(dict)
    # Only vLLM's records, tagged or not. Instances share records only if their prefixes are equal.
    key_prefixes: dict[str, Tally] = attrs.Factory(dict)
    # The youngest first.
    ages: dict[str, Tally] = attrs.Factory(dict)
    # Why the sums are not whole, if they are not.
    problem: str = ""


def measure(tier: OpenTier) -> TierUsage:
    usage, now = TierUsage(problem=tier.problem), time.time()
    models: dict[str, Tally] = defaultdict(Tally)
    prefixes: dict[str, Tally] = defaultdict(Tally)
    ages = {age: Tally() for age in (*_AGES, "unknown")}
    try:
        for page in tier.storage.pages() if tier.storage else ():
            for (_, size, used_at), owner, key in owners(tier.storage, page):
                usage.total.add(size)
                _add(models, _model_of(owner), size)
                if len(parts := key.split(b"/", 2)) == 3 and (prefix := _prefix_of(*parts[:2])):
                    _add(prefixes, prefix, size)
                if used_at is None:
                    ages["unknown"].add(size)
                else:
                    ages[_AGES[bisect.bisect(_AGE_BOUNDS, now - used_at)]].add(size)
    except (TransferError, OSError) as error:
        usage.problem = f"listing it failed: {error}"
    usage.models, usage.key_prefixes = _largest_first(models), _largest_first(prefixes)
    usage.ages = {age: tally for age, tally in ages.items() if tally.records}
    return usage


def _add(groups: dict[str, Tally], name: str, size: int) -> None:
    if name not in groups and len(groups) >= _MOST_GROUPS:
        name = "(other models)"
    groups[name].add(size)


def _largest_first(groups: dict[str, Tally]) -> dict[str, Tally]:
    return dict(sorted(groups.items(), key=lambda item: -item[1].bytes))


@functools.lru_cache(_MOST_GROUPS)
def _model_of(owner: Tag | Unknown) -> str:
    return owner.model if isinstance(owner, Tag) else _UNKNOWN_MODELS[owner]


@functools.lru_cache(_MOST_GROUPS)
def _prefix_of(first: bytes, second: bytes) -> str | None:
    """From the first two parts of a key. None if it is not one of vLLM's."""
    parts = first.decode(errors="replace"), second.decode(errors="replace")
    for label, kind in (parts, parts[::-1]):
        if _LABEL.fullmatch(label):
            return f"{label} ({kind})"
    return None
