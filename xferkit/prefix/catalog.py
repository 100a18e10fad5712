"""Which stored values an instance knows, which tiers have them, and what routers have been told.

An *entry* is one value, and stands for one *block* in a router's index. Two entries may stand for
the same block, as when it is stored for two TP sizes. A block is *listed* at a *place*, which is
how a tier looks to a router.

The catalog is told what the tiers have answered, never why. `changes` then gives the difference
between where each block is and where it is listed. So routers hear of a block just once for each
place, whatever stored or removed it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from xferkit import Connector

# Past so many entries, those that were used longest ago are forgotten, and so are no longer listed.
_MAX_ENTRIES = 1 << 17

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
    # Whether the engine has just had its prefix, and so has told routers of the parent itself.
    parent_is_known: bool = False
    # Whether a change of its listing has been put off.
    is_put_off: bool = False

    @property
    def keys(self) -> list[str]:
        key, suffixes = self.name
        return [key + suffix for suffix in suffixes]

    def is_in(self, tier: int) -> bool:
        records = len(self.name[1])
        return _bits(self.found, records, tier) == (1 << records) - 1


class Changes(NamedTuple):
    """To be told in this order. A router may ignore the locality, so a block that `left` one place
    of a medium is removed before it is `stored` at another. Any other is `removed` last, since a
    router may need it as a parent."""

    left: list[tuple[Entry, Place]]
    stored: list[tuple[Entry, Place]]
    removed: list[tuple[Entry, Place]]


class Catalog:
    """For one thread."""

    def __init__(self, places: Sequence[Place], max_absent: int) -> None:
        """`places` has that of each tier. Up to `max_absent` entries that no tier has are kept,
        since they may be stored again without a request."""
        self._places, self._max_absent = tuple(places), max_absent
        # Both have the entry that was used longest ago first.
        self._entries: dict[ValueName, Entry] = {}
        self._absent: dict[Entry, None] = {}
        self._by_record: dict[int, Entry] = {}
        self._by_block: dict[bytes, tuple[Entry, ...]] = {}
        self._listed: dict[bytes, tuple[Place, ...]] = {}
        self._adapters: dict[str, str] = {}
        # The entries whose blocks may be listed wrongly, and those that wait for each parent.
        self._changed: dict[Entry, None] = {}
        self._orphans: dict[bytes, dict[Entry, None]] = {}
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
            entry.parent_is_known = True
            if entry in self._absent:
                self._absent[entry] = self._absent.pop(entry)
        return entry

    def with_records(self, record_names: Iterable[str]) -> list[Entry]:
        return list(filter(None, map(self._by_record.get, map(hash, record_names))))

    def add(self, entry: Entry) -> None:
        self._entries[entry.name], self._absent[entry] = entry, None
        self._by_block[entry.block] = (*self._by_block.get(entry.block, ()), entry)
        self._by_record.update(dict.fromkeys(_records(entry), entry))

    def forget(self, entry: Entry) -> None:
        del self._entries[entry.name]
        self._absent.pop(entry, None)
        for record in _records(entry):
            self._by_record.pop(record, None)
        if others := tuple(one for one in self._by_block.pop(entry.block) if one is not entry):
            self._by_block[entry.block] = others
        if entry.parent and (siblings := self._orphans.get(entry.parent)):
            siblings.pop(entry, None)
            if not siblings:
                del self._orphans[entry.parent]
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
        if not (difference or entry.is_put_off) or entry not in self:
            return
        entry.found ^= difference << tier * len(found)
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
        self._listed, self._orphans, self._is_muted = {}, {}, mute
        for entry in self._entries.values():
            entry.parent_is_known = False
        self._review_all()

    def unmute(self) -> None:
        if self._is_muted:
            self._is_muted = False
            self._review_all()

    def changes(self, most: int, is_awaited: Callable[[Entry], bool]) -> Changes:
        """For up to `most` entries, which from now on count as told. While an entry `is_awaited`,
        some tier may yet say that it has it, so its block keeps its last listing."""
        changes = Changes([], [], [])
        some = list(itertools.islice(self._changed, most))
        for entry in some:
            del self._changed[entry]
        by_block = {entry.block: entry for entry in sorted(some, key=lambda entry: entry.start)}
        for entry in by_block.values():
            self._compare(entry, is_awaited, changes)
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
        for place, own in held.items():
            if place in listed:
                continue
            if own.parent is None or own.parent_is_known or own.parent in self._listed:
                changes.stored.append((own, place))
                kept.append(place)
            else:
                self._orphans.setdefault(own.parent, {})[own] = None
                own.is_put_off = True
        for place in listed:
            if place not in held:
                has_moved = any(other.medium == place.medium for other in kept)
                (changes.left if has_moved else changes.removed).append((entry, place))
        if kept:
            self._listed[block] = tuple(kept)
            self._changed.update(self._orphans.pop(block, {}))
            entry.parent_is_known = False
        else:
            self._listed.pop(block, None)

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
        self._changed.update(dict.fromkeys(self._entries.values()))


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
