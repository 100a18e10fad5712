"""Removes the records that a selector names, and counts those that it cannot judge."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from xferkit.contracts.storage import Entry
from xferkit.errors import TransferError
from xferkit.store.tag import Tag
from xferkit.tools.cache.owners import Owner, Unknown, owners
from xferkit.tools.cache.tiers import OpenTier
from xferkit.tools.cache.usage import Tally

# Given a tier and a page of it, says of each record whether it goes, or else why that is not known.
Selector = Callable[[Any, Sequence[Entry]], Iterable[tuple[Entry, bool | str]]]
# Why records that match are out of reach.
READ_ONLY = "match, but the tier is read-only in this config"
NOT_REMOVED = "could not be removed"


@attrs.define
class PurgeResult:
    removed: Tally = attrs.Factory(Tally)
    kept: Tally = attrs.Factory(Tally)
    # Records that may be among those meant, under what is wrong with them.
    out_of_reach: dict[str, Tally] = attrs.Factory(lambda: defaultdict(Tally))
    # Why the tier, or the rest of it, was not purged.
    problem: str = ""

    @property
    def complete(self) -> bool:
        return not (self.out_of_reach or self.problem)


def everything() -> Selector:
    return lambda _, page: ((entry, True) for entry in page)


def older_than(seconds: float) -> Selector:
    last = time.time() - seconds
    return lambda _, page: (
        (entry, "have no time of last use" if entry[2] is None else entry[2] < last)
        for entry in page
    )


def of_model(name: str) -> Selector:
    return _by_tag(lambda tag: tag.is_of_model(name))


def of_salt(salt: str) -> Selector:
    return _by_tag(lambda tag: "are shared by all salts" if tag.shared else tag.has_salt(salt))


def of_namespace(name: str) -> Selector:
    def judge(owner: Owner) -> bool | str:
        if owner.tag is Unknown.UNREADABLE:
            return owner.tag.value
        if owner.namespace and owner.namespace.may_lie_in(name):
            return f"an earlier xferkit saved, and go by --namespace {owner.namespace.name}"
        return bool(owner.namespace and owner.namespace.name == name)

    return _by_owner(judge)


def purge(
    lists: Iterable[Sequence[OpenTier]], selector: Selector, *, dry_run: bool = False
) -> dict[OpenTier, PurgeResult]:
    """Each list has a config's tiers, the fastest first. A dry run counts as removed what would be.

    It goes down a list, or a server could still write a faster tier's records to a slower one. Then
    it comes back up, for the records that loads have copied to the faster tiers meanwhile.
    """
    outcomes: dict[OpenTier, PurgeResult] = defaultdict(PurgeResult)
    for tiers in lists:
        for tier in (*tiers, *reversed(tiers[:-1])):
            if not (dry_run and tier in outcomes):
                _pass_through(tier, selector, outcomes[tier], dry_run)
    return outcomes


def _pass_through(tier: OpenTier, selector: Selector, outcome: PurgeResult, dry_run: bool) -> None:
    """Adds to what earlier passes removed, and counts anew what is left."""
    if not tier.storage:
        # Nothing is left in a tier that this host lacks. A shared one may only be unmounted.
        outcome.problem = "" if tier.absent and tier.local else tier.problem
        return
    outcome.kept, out_of_reach = Tally(), outcome.out_of_reach
    out_of_reach.clear()
    try:
        if tier.guards and not (tier.read_only or dry_run):
            tier.storage.note_changed(None)  # It now refuses whatever loads have read so far.
        for page in tier.storage.pages():
            doomed = {}
            for (name, size, _), verdict in selector(tier.storage, page):
                if isinstance(verdict, str):
                    out_of_reach[verdict].add(size)
                elif not verdict:
                    outcome.kept.add(size)
                elif tier.read_only:
                    out_of_reach[READ_ONLY].add(size)
                elif dry_run:
                    outcome.removed.add(size)
                else:
                    doomed[name] = size
            errors = tier.storage.delete(list(doomed)) if doomed else []
            for size, error in zip(doomed.values(), errors, strict=True):
                (out_of_reach[NOT_REMOVED] if error else outcome.removed).add(size)
                if error:
                    outcome.problem = f"a removal failed: {error}"
    except (TransferError, OSError) as error:
        outcome.problem = f"the purge broke off: {error}"


def _by_tag(judge: Callable[[Tag], bool | str]) -> Selector:
    return _by_owner(lambda one: one.tag.value if isinstance(one.tag, Unknown) else judge(one.tag))


def _by_owner(judge: Callable[[Owner], bool | str]) -> Selector:
    def select(storage: Any, page: Sequence[Entry]) -> Iterator[tuple[Entry, bool | str]]:
        verdict = functools.cache(judge)
        return ((entry, verdict(owner)) for entry, owner in owners(storage, page))

    return select
