"""Which stored values an instance knows, which tiers have them, and what routers have been told.

An *entry* is one value, and stands for one *block* in a router's index. Two entries may stand for
the same block, as when it is stored for two TP sizes. A block is *listed* at a *place*, which is
how a tier looks to a router.

The catalog is told what the tiers have answered, never why. `changes` then gives the difference
between where each block is and where it is listed.

A router drops a block whose parent it does not know. One that is listed without all of its prefix
is an *orphan*. It may have been filed all the same, under a prefix that only the GPU holds. So it
is listed at once, and listed anew when its whole prefix is.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from xferkit import Connector

# Past so many entries, those that were used longest ago are forgotten, and so are no longer listed.
_MAX_ENTRIES = 1 << 17
_START = attrgetter("start")

# A value's key, and the suffix of each of its records.
ValueName = tuple[str, tuple[str, ...]]


class Place(NamedTuple):
    medium: str
    locality: str


class Entry(msgspec.Struct, gc=False, eq=False):
    """There are many, so the garbage collector skips them. None may be part of a cycle."""

    name: ValueName
    block: bytes
    # The block without which a router cannot file this one, and how many tokens come before it.
    parent: bytes | None
    start: int
    # The name and the content of the adapter that its key was made for.
    adapter: tuple[str, str] | None
    # What an event says of it.
    description: Any
    # A bit for each of its records in the first tier, then for each in the second, and so on.
    found: int = 0
    # Whether its block's removal has been put off until some tier has answered.
    is_put_off: bool = False

    @property
    def keys(self) -> list[str]:
        key, suffixes = self.name
        return [key + suffix for suffix in suffixes]

    def is_in(self, tier: int) -> bool:
        records = len(self.name[1])
        return _bits(self.found, records, tier) == (1 << records) - 1


class Changes(NamedTuple):
    """To be told in this order. A router may count stores and ignore the locality, so a block has
    `left` a medium before it is `stored` there anew. Any other is `removed` last, since a router
    may need it as a parent."""

    left: list[tuple[Entry, Place]]
    stored: list[tuple[Entry, Place]]
    removed: list[tuple[Entry, Place]]


class Catalog:
    """For one thread."""

    def __init__(self, places: Sequence[Place], max_absent: int) -> None:
        """`places` has that of each tier. Up to `max_absent` entries that no tier has are kept,
        since they may be stored again without a request."""
        self._places, self._max_absent = tuple(places), max_absent
        # Both have the entry that was used longest ago first. A new one is not absent yet.
        self._entries: dict[ValueName, Entry] = {}
        self._absent: dict[Entry, None] = {}
        self._by_record: dict[int, Entry] = {}
        self._by_block: dict[bytes, tuple[Entry, ...]] = {}
        self._listed: dict[bytes, tuple[Place, ...]] = {}
        self._adapters: dict[str, str] = {}
        # The entries whose blocks may be listed wrongly.
        self._changed: dict[Entry, None] = {}
        # The blocks that are orphans, and their entries by the parent that each waits for.
        self._orphans: set[bytes] = set()
        self._children: dict[bytes, dict[Entry, None]] = {}
        self.down: frozenset[int] = frozenset()
        self._is_muted = False

    def __contains__(self, entry: Entry) -> bool:
        return self._entries.get(entry.name) is entry

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def use(self, name: ValueName) -> Entry | None:
        """Gives the entry of a value that the engine has just had, if there is one."""
        if entry := self._entries.pop(name, None):
            self._entries[name] = entry
            if entry in self._absent:
                self._absent[entry] = self._absent.pop(entry)
        return entry

    def with_records(self, record_names: Iterable[str]) -> list[Entry]:
        return list(filter(None, map(self._by_record.get, map(hash, record_names))))

    def add(self, entry: Entry) -> None:
        self._entries[entry.name] = entry
        self._by_block[entry.block] = (*self._by_block.get(entry.block, ()), entry)
        self._by_record.update(dict.fromkeys(_records(entry), entry))

    def forget(self, entry: Entry) -> None:
        del self._entries[entry.name]
        self._absent.pop(entry, None)
        for record in _records(entry):
            self._by_record.pop(record, None)
        if others := tuple(one for one in self._by_block.pop(entry.block) if one is not entry):
            self._by_block[entry.block] = others
        if entry.parent and (siblings := self._children.get(entry.parent)):
            siblings.pop(entry, None)
            if not siblings:
                del self._children[entry.parent]
        self._changed[entry] = None

    def excess(self) -> list[Entry]:
        """The entries to forget, to stay within bounds."""
        absent = itertools.islice(self._absent, max(len(self._absent) - self._max_absent, 0))
        oldest = itertools.islice(self._entries.values(), max(len(self._entries) - _MAX_ENTRIES, 0))
        return list(absent) or list(oldest)

    def outdated_by(self, adapter: tuple[str, str]) -> list[Entry]:
        """The entries of an earlier adapter of that name. No request can load them any more."""
        name, content = adapter
        earlier = (name, self._adapters.get(name, content))
        self._adapters[name] = content
        if earlier == adapter:
            return []
        return [entry for entry in self._entries.values() if entry.adapter == earlier]

    def hear(self, entry: Entry, tier: int, found: Sequence[bool]) -> None:
        """Notes which of an entry's records a tier has."""
        bits = sum(1 << at for at, is_there in enumerate(found) if is_there)
        difference = bits ^ _bits(entry.found, len(found), tier)
        if (entry.found and not (difference or entry.is_put_off)) or entry not in self:
            return
        entry.found ^= difference << tier * len(found)
        if difference or entry.is_put_off:
            self._changed[entry] = None
        if entry.found:
            self._absent.pop(entry, None)
        else:
            self._absent[entry] = None

    def set_down(self, tier: int, is_down: bool) -> None:
        """Nothing loads from a tier that is down. What it had is listed again when it is back."""
        if is_down != (tier in self.down):
            self.down ^= {tier}
            self._review_all()

    def clear(self, *, mute: bool) -> None:
        """Routers have dropped every block. If `mute`, none is listed again until `unmute`."""
        self._listed, self._orphans, self._children, self._is_muted = {}, set(), {}, mute
        self._review_all()

    def unmute(self) -> None:
        if self._is_muted:
            self._is_muted = False
            self._review_all()

    def changes(self, most: int, is_awaited: Callable[[Entry], bool]) -> Changes:
        """For up to `most` entries, which from now on count as told. While an entry `is_awaited`,
        some tier may yet say that it has it, so its block keeps its last listing."""
        changes, compared = Changes([], [], []), set[bytes]()
        todo = deque(sorted(itertools.islice(self._changed, most), key=_START))
        while todo and len(compared) < most:
            entry = todo.popleft()
            if (block := entry.block) in compared:
                continue  # The order of `Changes` allows only one change for each block.
            compared.add(block)
            del self._changed[entry]
            self._compare(entry, is_awaited, changes)
            if self._is_rooted(block) and (children := self._children.pop(block, None)):
                self._changed.update(children)
                todo.extend(children)
        return changes

    def _compare(self, entry: Entry, is_awaited: Callable[[Entry], bool], changes: Changes) -> None:
        block, alike = entry.block, self._by_block.get(entry.block, ())
        listed = self._listed.get(block, ())
        held = {} if self._is_muted else self._held(alike)
        if listed and not held and any(map(is_awaited, alike)):
            for one in alike:
                one.is_put_off = True
            return
        for one in alike:
            one.is_put_off = False
        kept = [place for place in listed if place in held]
        if held:
            kept = self._file(next(iter(held.values())), kept, is_new=len(kept) < len(held))
            self._listed[block] = tuple(held)
        else:
            self._listed.pop(block, None)
            self._orphans.discard(block)
        changes.stored.extend((own, place) for place, own in held.items() if place not in kept)
        for place in listed:
            if place not in kept:
                comes_back = any(other.medium == place.medium for other in held)
                (changes.left if comes_back else changes.removed).append((entry, place))

    def _file(self, entry: Entry, kept: list[Place], *, is_new: bool) -> list[Place]:
        """Notes whether a block is an orphan. Gives those of its places that need no new event."""
        block, parent = entry.block, entry.parent
        if parent is None or self._is_rooted(parent):
            if block in self._orphans:
                self._orphans.remove(block)
                kept = []
        elif is_new or block in self._orphans:
            self._orphans.add(block)
            self._children.setdefault(parent, {})[entry] = None
        return kept

    def _is_rooted(self, block: bytes) -> bool:
        return block in self._listed and block not in self._orphans

    def _held(self, alike: Iterable[Entry]) -> dict[Place, Entry]:
        """For each medium, the place of the fastest tier that has any of these entries."""
        holders = [
            (tier, entry)
            for entry in alike
            for tier in _holding_tiers(entry.found, len(entry.name[1]), self.down)
        ]
        by_medium: dict[str, tuple[Place, Entry]] = {}
        for tier, entry in sorted(holders, key=lambda holder: holder[0]):
            by_medium.setdefault(self._places[tier].medium, (self._places[tier], entry))
        return dict(by_medium.values())

    def _review_all(self) -> None:
        """Parents come first, so that their children are no orphans."""
        self._changed = dict.fromkeys(sorted([*self._changed, *self._entries.values()], key=_START))


def _bits(found: int, records: int, tier: int) -> int:
    return found >> tier * records & (1 << records) - 1


@functools.lru_cache(maxsize=1024)
def _holding_tiers(found: int, records: int, down: frozenset[int]) -> list[int]:
    """The tiers that have all of a value's records. If only several together do, the slowest that
    a load would need."""
    every = (1 << records) - 1
    tiers = [tier for tier in range(-(-found.bit_length() // records)) if tier not in down]
    if whole := [tier for tier in tiers if _bits(found, records, tier) == every]:
        return whole
    together = 0
    for tier in tiers:
        together |= _bits(found, records, tier)
        if together == every:
            return [tier]
    return []


def _records(entry: Entry) -> list[int]:
    """A hash takes less memory than a name, and a clash costs only a needless check."""
    return [hash(Connector.record_name(key)) for key in entry.keys]
