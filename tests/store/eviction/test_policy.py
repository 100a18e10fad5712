"""The eviction policy, on the real tiers."""

import contextlib
import errno
import itertools
import os
import random
from pathlib import Path

import pytest

import xferkit
from tests.store.eviction.traffic import (
    BLOCKS,
    Bare,
    documents_among_one_offs,
    each_prompt_twice,
    names,
    options_for,
)
from xferkit.store.eviction import REORDERED, SPARE, USED, plan, table
from xferkit.tools.bench.replay import LruCache, replay


@pytest.fixture(params=["memory", "file"])
def open_tier(request, shm_path):
    options = options_for(request.param, shm_path)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(
            contextlib.closing(xferkit.open_plugin("storage", request.param, options))
        )


def gain(requests, cache):
    return replay(requests, cache) / replay(requests, LruCache(BLOCKS))


def history_in(folder):
    (path,) = Path(folder).rglob("*history*")
    return path


def test_processes_together_keep_what_is_used_again_and_every_prefix_keeps_its_head(open_tier):
    requests, tiers = documents_among_one_offs(400), [open_tier() for _ in range(3)]
    assert gain(requests, Bare(*tiers)) > 1.3
    for request in requests:
        held = tiers[0].contains(names(list(map(str, request.hash_ids))))
        assert held == sorted(held, reverse=True)


def test_traffic_that_suits_lru_gets_just_lru(open_tier):
    assert gain(each_prompt_twice(150), Bare(open_tier())) == 1


def test_what_one_request_does_with_a_record_is_one_use(open_tier):
    cache = Bare(tier := open_tier())
    one_offs = ([f"{number}/{at}" for at in range(8)] for number in itertools.count())

    def go_on(requests):
        for keys in itertools.islice(one_offs, requests):
            cache.save(keys)

    replay(documents_among_one_offs(350), cache)
    once, twice = next(one_offs), next(one_offs)
    for _ in range(3):
        cache.save(once), cache.load_prefix(once), cache.save(twice)
    for _ in range(8):  # While it decodes, half of the tier is written anew.
        go_on(2)
        cache.touch(once), cache.load_prefix(twice)
    assert all(tier.contains(names(once + twice)))
    go_on(25)
    assert tier.contains(names(once + twice)) == [False] * 8 + [True] * 8


@pytest.mark.parametrize("open_tier", ["memory"], indirect=True)
def test_a_change_of_traffic_ends_probation(open_tier):
    cache = Bare(open_tier())
    assert gain(documents_among_one_offs(350), cache) > 1.3
    later = [type(one)([f"b{i}" for i in one.hash_ids]) for one in each_prompt_twice(500)]
    replay(later[:700], cache)
    assert gain(later[700:], cache) >= 1


def test_the_history_forgets_hardly_any_record_long_before_its_horizon():
    known, chance = table.Table(bytearray(table.size_for(3200)), 0, 3200), random.Random(0)
    epochs = [chance.randbytes(32 * 200) for _ in range(plan.HORIZON)]
    for now, digests in enumerate(epochs):
        known.note(digests, bytes([USED]) * 200, now)
    halfway = b"".join(epochs[plan.HORIZON // 2 - 25 : plan.HORIZON // 2 + 25])
    assert known.ranks_below(halfway, 1, now).mean() > 0.998


@pytest.mark.parametrize(
    ("kinds", "ends_probation", "hits"),
    [
        ([USED], True, 1),
        ([REORDERED, REORDERED], False, 2),
        ([SPARE, USED], False, 0),
        ([SPARE, SPARE, USED, USED], True, 1),
    ],
)
def test_a_touch_is_a_hit_but_no_use_and_a_spare_records_return_is_neither(
    kinds, ends_probation, hits
):
    known, name = table.Table(bytearray(table.size_for(256)), 0, 256), bytes(range(32))
    for step, kind in enumerate([USED, *kinds]):
        known.note(name, bytes([kind]), 5 * step)
    assert known.ranks_below(name, 1, 5 * step).tolist() == [not ends_probation]
    assert known.planner._hits.sum() == hits
    assert known.planner._alive.sum() == 1


@pytest.mark.parametrize("keep", [0, 16, 4096])
def test_a_history_full_of_noise_costs_no_save(open_tier, shm_path, keep):
    requests = documents_among_one_offs(120)
    replay(requests[:60], Bare(tier := open_tier()))
    with open(path := history_in(shm_path), "r+b") as file:
        file.seek(keep)
        file.write(random.Random(keep).randbytes(path.stat().st_size - keep))
    replay(requests[60:], Bare(tier, open_tier()))
    assert all(tier.contains(names(list(map(str, requests[-1].hash_ids)))))


def test_with_no_room_for_a_history_the_tier_is_lru_and_says_so_once(
    open_tier, shm_path, monkeypatch, caplog
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tier = open_tier()
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert gain(documents_among_one_offs(120), Bare(tier)) == 1
    assert caplog.text.count("eviction is plain LRU") == 1
    assert not list(Path(shm_path).rglob("*history*"))


@pytest.mark.parametrize("method", ["note_used", "note_written", "note_spare", "on_probation"])
def test_the_history_refuses_a_part_of_a_name(tmp_path, method):
    history = xferkit.UseHistory(tmp_path / "history")
    history.note_evicted(1, 1000, 1)
    with pytest.raises(xferkit.InputError, match="32 bytes for each"):
        getattr(history, method)(bytes(33))
