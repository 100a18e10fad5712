"""Records of any length: where they lie, what goes for them, and what a call has to go through."""

import contextlib
import fcntl
import os
import random
import signal
import time

import pytest

import xferkit
from tests.plugins.memory.support import (
    KIB,
    bytes_of,
    content,
    fill,
    held,
    name,
    process,
    put,
    tier_of,
)
from tests.support import eventually
from xferkit_plugins.memory import extents, index, tables
from xferkit_plugins.memory.tables import FRAME


def scatter(tier, size=4 * FRAME):
    """Fills the tier, with every second record the oldest. Gives the old ones and the others."""
    numbers = range(tier.capacity // size)
    assert all(put(tier, number, size) for number in numbers)
    tier.touch([name(number) for number in numbers[1::2]])
    return list(numbers[::2]), list(numbers[1::2])


def test_a_large_record_evicts_the_oldest_and_none_of_their_neighbours(open_tier):
    tier = open_tier()
    old, recent = scatter(tier)
    assert put(tier, 1000, 50 * FRAME + 7)
    evicted = tier.take_evicted()
    assert evicted == list(map(name, old[: len(evicted)])) and 12 <= len(evicted) <= 13
    assert held(tier, [*recent, 1000]) == [*recent, 1000]
    assert len(tier.borrow([name(1000)])[0].runs) >= 12


def test_a_split_record_is_read_with_the_lock_without_it_and_after_a_rebuild(open_tier):
    tier, size = open_tier(), 50 * FRAME + 7
    scatter(tier)
    assert put(tier, 1000, size)

    def read():
        slot = xferkit.Region(bytearray(size + 9)).slot(0, size + 9)
        return tier.read([name(1000)], [slot]) == [size] and slot.view[:size]

    assert read() == content(1000, size)
    assert tier.read_starts([name(1000)], 9 * FRAME) == [content(1000, size)[: 9 * FRAME]]
    with open(tier.stats()["path"]) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert read() == content(1000, size)
    before = tier.stats()
    tier._tables.state[tables.BUSY] = 1
    assert read() == content(1000, size) and tier.stats() == before


@pytest.mark.parametrize("seed", range(6))
def test_no_frame_is_lost_or_lent_twice_whatever_is_claimed_shortened_and_kept(open_tier, seed):
    tier, chance = open_tier(), random.Random(seed)
    sizes, lent, splits = {}, [], 0
    for step in range(300):
        asked = [chance.randrange(1, chance.choice([2, 9, 40]) * FRAME) for _ in range(3)]
        slots = list(filter(None, tier.claim(asked)))
        splits += sum(len(slot.runs) > 1 for slot in slots)
        if chance.random() < 0.5:
            slots = [slot.cut(0, chance.randint(1, slot.nbytes)) for slot in slots]
            tier.shorten(slots)
        numbers = range(3 * step, 3 * step + len(slots))
        for number, slot in zip(numbers, slots, strict=True):
            fill(slot, number)
            sizes[number] = slot.nbytes
        if chance.random() < 0.2:
            tier._tables.state[tables.BUSY] = 1
        tier.publish(list(map(name, numbers)), slots)
        lent += zip(numbers, slots, strict=True)
        while len(lent) > 4:
            number, slot = lent.pop(chance.randrange(len(lent)))
            assert bytes_of(slot) == content(number, sizes[number])
            tier.release([slot])
        kept = held(tier, range(max(3 * step - 300, 0), 3 * step + 3))
        tier.touch([name(chance.choice(kept)) for _ in range(5)])
        tier.delete([name(chance.choice(kept))])
    tier.release([slot for _, slot in lent])
    frames = sum(tables.frames_for(sizes[number]) for number in held(tier, sizes))
    assert splits > 20 and tier.stats()["used_bytes"] == frames * FRAME
    tier.delete(list(map(name, sizes)))
    assert len(tier.claim([tier.capacity])[0].runs) == 1


def test_few_records_are_split_after_many_turnovers_and_little_is_left_free(open_tier):
    tier, chance = open_tier(capacity="1GiB"), random.Random(0)
    saves, runs = [], []
    for step in range(2500):
        sizes = [chance.randrange(100 * KIB, 700 * KIB) for _ in range(chance.randrange(1, 30))]
        slots = tier.claim(sizes)
        saves.append([name(100 * step + at) for at in range(len(sizes))])
        tier.publish(saves[-1], slots)
        tier.release(slots)
        tier.touch(chance.choice(saves[-150:]))
        runs += [len(slot.runs) for slot in slots]
    late, stats = runs[-10_000:], tier.stats()
    assert late.count(1) > 0.85 * len(late) and sum(late) < 1.15 * len(late)
    assert stats["used_bytes"] > (1 - 1.25 * extents.MOST_SPARE) * stats["capacity_bytes"]


def test_an_entry_that_reaches_past_the_tier_is_dropped_alone(open_tier):
    tier = open_tier()
    assert put(tier, 0) and put(tier, 1)
    tier._tables.size[1] = 1 << 30
    with pytest.raises(LookupError, match="damaged"):
        held(tier, [0])
    assert held(tier, [0, 1]) == [1] and tier.stats()["used_bytes"] == 64 * KIB


def test_a_claim_lies_side_by_side_in_a_hole_that_takes_it(open_tier):
    slots = open_tier().claim([1, 3 * FRAME, FRAME + 1, 5])
    assert [slot.offset // FRAME for slot in slots] == [0, 1, 4, 6]


def test_a_search_for_a_hole_does_not_grow_with_the_tier(options):
    options, sizes = options | {"capacity": "1GiB"}, [196 * KIB] * 5 + [3076 * KIB]

    def save(tier):
        slots = tier.claim(sizes)
        tier.publish([os.urandom(32).hex() for _ in slots], slots)
        tier.release(slots)

    with contextlib.closing(tier_of(options)) as tier:
        while not tier.stats()["evictions"]:
            save(tier)
        searched = []

        class Watched:
            def __getattr__(self, method):
                def search(what, start, stop):
                    searched.append(stop - start)
                    return getattr(tier._tables.memory, method)(what, start, stop)

                return search

        tier._index.extents._holes._memory = Watched()
        for _ in range(50):
            save(tier)
    assert 0 < max(searched) <= 2050 < tier.capacity // FRAME // 100


@pytest.fixture
def scans(monkeypatch):
    """Each time that this process has gone through a whole table."""
    seen, rebuild, search = [], index.Index.rebuild, index.np.flatnonzero

    def flatnonzero(array):
        if len(array) > 200:
            seen.append("search")
        return search(array)

    monkeypatch.setattr(index.Index, "rebuild", lambda one: (seen.append("rebuild"), rebuild(one)))
    monkeypatch.setattr(index.np, "flatnonzero", flatnonzero)
    return seen


def die_in_a_lookup(ready, options):
    def halt(*_):
        ready(None)
        signal.pause()

    tier = tier_of(options)
    assert held(tier, [0]) == [0]
    index.Index.find = halt
    tier.contains([name(0)])


def test_a_neighbour_that_closes_or_dies_between_changes_costs_no_scan(open_tier, options, scans):
    tier, neighbour = open_tier(), open_tier()
    assert put(tier, 0) and put(neighbour, 1) and held(neighbour, [0]) == [0]
    assert all(neighbour.borrow([name(1)])) and all(neighbour.claim([KIB]))
    scans.clear()
    neighbour.close()
    assert tier.stats()["used_bytes"] == 128 * KIB
    with process(die_in_a_lookup, options):
        pass
    assert put(open_tier(), 2) and held(tier, range(3)) == [0, 1, 2]
    assert not scans


def test_a_call_that_is_refused_costs_no_rebuild(open_tier, scans):
    tier, *others, last = (open_tier() for _ in range(tables.MAX_BORROWERS + 1))
    assert all(put(one, 0) for one in (tier, *others))
    (claimed,), (record,) = tier.claim([100]), tier.borrow([name(0)])
    foreign = xferkit.Region(bytearray(4 << 20)).slot(3 << 20, 1)
    scans.clear()
    with pytest.raises(xferkit.TransferError, match="64 connectors"):
        last.borrow([name(0)])
    for refused in (
        lambda: tier.claim([1 << 40]),
        lambda: tier.publish([name(1)], [foreign]),
        lambda: tier.publish([name(1)], [record]),
        lambda: tier.shorten([record.cut(0, 1)]),
        lambda: tier.shorten([claimed.cut(0, 0)]),
        lambda: tier.shorten([claimed._replace(nbytes=101)]),
    ):
        with pytest.raises(xferkit.InputError):
            refused()
    tier.release([foreign])
    assert held(tier, [0, 1]) == [0] and not scans


def test_ttl_sweeps_records_that_lie_behind_thousands_in_use(open_tier, options):
    tier = open_tier(capacity="32MiB")
    names = list(map(name, range(2510)))
    slots = tier.claim([FRAME + 1] * 2505 + [1] * 5)
    tier.publish(names, slots)
    tier.release(slots)

    def only_those_in_use_are_left():
        tier.touch(names[:2500])
        return tier.stats()["records"] == 2500

    config = {"storage": "memory", "memory": {"directory": options["directory"]}}
    with xferkit.Connector(**config, ttl=2, pool_size="8MiB"):
        eventually(only_those_in_use_are_left)
    assert all(tier.contains(names[:2500]))
    listed = [entry for page in tier.pages() for entry in page]
    assert sorted(entry[0] for entry in listed) == sorted(names[:2500])
    assert all(0 <= time.time() - used_at < 60 for _, _, used_at in listed)
