"""After a purge that exits with 0, no record that matched loads, whatever servers were doing."""

import json
import threading
from pathlib import Path

import pytest

import xferkit
from tests.store.tiers import far, near
from tests.support import eventually
from tests.tools.cache.tenants import TAGS, VALUE, fill, owners_left, write_config
from xferkit.store.directory.directory import RecordDirectory
from xferkit_plugins.file import FileStorage

BOB = {"bob": TAGS["bob"]}


@pytest.fixture(params=["memory", "disk"])
def config(request, shm_path, tmp_path):
    options = {
        "memory": {"directory": shm_path, "capacity": "4MiB"},
        "disk": {"path": tmp_path / "d"},
    }
    plugin = {"memory": "memory", "disk": "file"}[request.param]
    first = {"plugin": plugin, "name": request.param, "options": options[request.param]}
    slow = {"plugin": "file", "options": {"path": tmp_path / "slow"}}
    with xferkit.Connector(storage=[slow], helpers=False) as elsewhere:
        fill(elsewhere, BOB)
    return write_config(tmp_path / "config.json", storage=[first, slow], helpers=False)


def hold_once(monkeypatch, method, *, after):
    """Holds the first call to the slow tier that finds or stores records, before or after it."""
    call, held, gate = getattr(FileStorage, method), threading.Event(), threading.Event()

    def slowly(storage, *arguments):
        result = call(storage, *arguments) if after else None
        if storage.stats()["path"].endswith("slow") and not held.is_set():
            held.set()
            assert gate.wait(30)
        return result if after else call(storage, *arguments)

    monkeypatch.setattr(FileStorage, method, slowly)
    return held, gate


def test_a_load_that_read_before_the_purge_copies_nothing_up(cli, config, monkeypatch):
    with xferkit.Connector(config=config) as server:
        held, gate = hold_once(monkeypatch, "read", after=True)
        load = server.load(["bob/0"])
        assert held.wait(30)
        assert cli("cache", "purge", "--config", config, "--salt=bob")[0] == 0
        gate.set()
        assert load.result() and not owners_left(server)


def test_what_is_copied_up_while_a_slower_tier_is_purged_goes_too(cli, config, monkeypatch):
    with xferkit.Connector(config=config) as server:
        pages, loaded = RecordDirectory.pages, []

        def load_first(directory):
            if directory.root.name == "slow":
                loaded.extend(owners_left(server))
            return pages(directory)

        monkeypatch.setattr(RecordDirectory, "pages", load_first)
        assert cli("cache", "purge", "--config", config, "--salt=bob")[0] == 0
        assert loaded == ["bob"] and not owners_left(server)


@pytest.mark.parametrize("config", ["memory"], indirect=True)
def test_a_write_behind_that_lands_after_the_purge_is_taken_back(cli, config, monkeypatch):
    with xferkit.Connector(config=config) as server:
        held, gate = hold_once(monkeypatch, "write", after=False)
        save = server.save({"alice/0": VALUE}, overwrite=False, tag=TAGS["alice"])
        assert held.wait(30)
        assert cli("cache", "purge", "--config", config, "--all")[0] == 0
        gate.set()
        assert save.result() and not owners_left(server)


@pytest.mark.parametrize("config", ["memory"], indirect=True)
def test_a_purge_reaches_a_server_whose_memory_tier_was_removed(cli, config):
    with xferkit.Connector(config=config) as server:
        fill(server, BOB)
        Path(server.stats()["plugins"]["memory"]["path"]).unlink()
        for _ in range(2):
            assert cli("cache", "purge", "--config", config, "--salt=bob")[0] == 0
            assert not owners_left(server)
            eventually(lambda: fill(server, BOB) or server.locate(["bob/0"]).result() == ["memory"])


def test_two_plugins_with_equal_options_are_two_tiers(cli, install, monkeypatch):
    for name, shelf in (("near", near), ("far", far)):
        install(name, f"tests.store.tiers:{name}")
        shelf.reset()
        shelf.records["0" * 64] = b"?"
        traits = xferkit.Traits(capabilities=(xferkit.Listing,))
        monkeypatch.setattr(shelf, "TRAITS", traits, raising=False)

        def pages(records=shelf.records):
            return [[(name, 1, None) for name in records]]

        monkeypatch.setattr(shelf, "pages", pages, raising=False)
    assert (
        cli("cache", "purge", "--config", json.dumps({"storage": ["near", "far"]}), "--all")[0] == 0
    )
    assert near.records == far.records == {}
