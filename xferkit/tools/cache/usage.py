"""A tier's use, by model and by time since last use."""

import time
from collections import defaultdict

import attrs

from xferkit.errors import TransferError
from xferkit.store.maintenance import AGES, Tally, age_of
from xferkit.store.tag import Tag
from xferkit.tools.cache.owners import Unknown, owners
from xferkit.tools.cache.tiers import OpenTier

_UNKNOWN_MODELS = {Unknown.UNTAGGED: "(no tag)", Unknown.UNREADABLE: "(unreadable)"}
_MOST_MODELS = 1000


@attrs.define
class Usage:
    total: Tally = attrs.Factory(Tally)
    # The largest first.
    models: dict[str, Tally] = attrs.Factory(dict)
    # The youngest first.
    ages: dict[str, Tally] = attrs.Factory(dict)
    # Why the sums are not whole, if they are not.
    problem: str = ""


def measure(tier: OpenTier) -> Usage:
    usage, now = Usage(problem=tier.problem), time.time()
    models: dict[str, Tally] = defaultdict(Tally)
    ages: dict[str, Tally] = defaultdict(Tally, {age: Tally() for age in AGES})
    try:
        for page in tier.storage.pages() if tier.storage else ():
            for (_, size, used_at), owner in owners(tier.storage, page):
                model = owner.model if isinstance(owner, Tag) else _UNKNOWN_MODELS[owner]
                if model not in models and len(models) >= _MOST_MODELS:
                    model = "(other models)"
                age = "unknown" if used_at is None else age_of(now - used_at)
                for tally in (usage.total, models[model], ages[age]):
                    tally.add(size)
    except (TransferError, OSError) as error:
        usage.problem = f"listing it failed: {error}"
    usage.models = dict(sorted(models.items(), key=lambda item: -item[1].bytes))
    usage.ages = {age: tally for age, tally in ages.items() if tally.records}
    return usage
