"""A process that was given no capacity takes the store's."""

import json
import shutil

import pytest
import torch

import xferkit
from tests.store.directory.records import SIZE, count, put
from xferkit.store.directory import layout, ledger
from xferkit.tools.cli import main

DEFAULT = 20


@pytest.fixture(params=["local", "network"])
def join(request, root, monkeypatch):
    monkeypatch.setattr(ledger, "_OTHERS_TTL", 0)
    monkeypatch.setattr(ledger, "_TTL_PER_LEDGER", 0)
    spread = (lambda action, items: [*map(action, items)]) if request.param == "network" else None
    opened = []

    def join(records=None, **more):
        more |= {"spread": spread, "default_capacity": DEFAULT * SIZE}
        opened.append(xferkit.RecordDirectory(root, records and records * SIZE, **more))
        return opened[-1]

    yield join
    for store in opened:
        store.close()


@pytest.mark.parametrize("records", [10, 50])
def test_the_stores_capacity_holds_even_for_a_process_that_opened_it_earlier(join, root, records):
    early = join()
    put(join(records), range(records))
    for first, store in ((100, early), (200, join())):
        put(store, range(first, first + 5))
        assert (count(root), store.capacity) == (records, records * SIZE)
    assert join(read_only=True).capacity == records * SIZE


def test_a_store_that_was_never_given_a_capacity_keeps_to_the_default(join, root):
    for first in range(0, 90, 30):
        put(join(), range(first, first + 30))
        assert count(root) == DEFAULT


def test_only_a_process_that_saves_lowers_the_stores_capacity(join, root):
    put(join(50), range(30))
    smaller = join(40)
    assert join().capacity == 50 * SIZE
    put(smaller, [30])
    assert join().capacity == 40 * SIZE
    join(60)
    assert join().capacity == 60 * SIZE


@pytest.mark.parametrize("state", ["no note", "no ledgers", "damaged note", "opened by a smaller"])
def test_a_large_store_that_noted_no_capacity_loses_nothing_and_stays_bounded(join, root, state):
    put(earlier := join(1000), range(40))
    earlier.close()
    (root / layout.CAPACITY).unlink()
    if state == "no ledgers":
        shutil.rmtree(root / "ledgers")
    elif state == "damaged note":
        (root / layout.CAPACITY).write_text('{"capacity": 0, "given": true}')
    elif state == "opened by a smaller":
        join(5)
    put(join(), range(40, 45))
    assert count(root) == 45
    for first in (100, 200):
        put(join(), range(first, first + 30))
        assert count(root) == 50


def test_a_store_that_a_writer_fills_without_noting_its_capacity_loses_nothing(join, root):
    put(store := join(), [0])
    note = (root / layout.CAPACITY).read_bytes()
    put(join(1000), range(40))
    (root / layout.CAPACITY).write_bytes(note)
    put(store, [40])
    assert count(root) == 41


def test_the_plugin_and_the_commands_take_the_stores_capacity(root, capsys):
    small = {"helpers": False, "pool_size": "16MiB"}
    for options in ({"capacity": "1PiB"}, {}):
        with xferkit.Connector(file={"path": root, **options}, **small) as connector:
            connector.save({"a": torch.ones(8)}).result()
            assert connector.stats()["plugins"]["file"]["capacity_bytes"] == 1 << 50
    assert main(["store", "trim", str(root), "--to", "1GiB"]) == 0
    for options, warning in (({}, "has room for"), ({"capacity": "64MiB"}, "was last given")):
        config = {"file": {"path": str(root), **options}, **small}
        assert main(["doctor", "--config", json.dumps(config)]) == 0
        assert warning in " ".join(capsys.readouterr().out.split())
    assert main(["store", "info", str(root), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["capacity"] == 1 << 50
