"""`ttl`, on memory and a directory."""

import contextlib
import time
from pathlib import Path

import pytest

import xferkit
from tests.support import eventually
from tests.tools.cache.tenants import VALUE
from xferkit.store.expiry import Sweeper

DAY = 86400


@pytest.fixture
def clock(monkeypatch):
    """`clock(seconds)` moves this process's time of day on."""
    real, ahead = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + sum(ahead) * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    return ahead.append


def config_of(tier, folder, **more):
    options = {"memory": {"directory": folder, "capacity": "1MiB"}, "file": {"path": f"{folder}/s"}}
    return {"storage": tier, tier: options[tier], "pool_size": "16MiB", **more}


@pytest.mark.parametrize("tier", ["memory", "file"])
def test_a_record_lasts_from_its_last_use_and_can_be_saved_again(tier, shm_path, clock):
    with xferkit.Connector(**config_of(tier, shm_path, ttl="30 days", helpers=False)) as connector:
        connector.save(dict.fromkeys("abc", VALUE)).result()
        clock(20 * DAY)
        assert list(connector.load(["a"]).result()) == ["a"]
        assert connector.contains(["a", "b", "c"]) == [True] * 3  # A lookup is no use.
        clock(20 * DAY)
        for _ in range(2):  # Nor does a miss bring a record back.
            assert list(connector.load(list("abc")).result()) == ["a"]
        connector.save({"b": VALUE + 1}, overwrite=False).result()
        assert connector.load(["b"]).result()["b"][0] == 1
        assert connector.contains(list("abc")) == [True, True, False]


@pytest.mark.parametrize("tier", ["memory", "file"])
def test_an_idle_connector_removes_what_has_expired(tier, shm_path):
    with xferkit.Connector(**config_of(tier, shm_path)) as patient:
        patient.save({"a": VALUE}).result()
        with xferkit.Connector(**config_of(tier, shm_path, ttl=0.3)):
            eventually(lambda: patient.contains(["a"]) == [False])
    assert not list(Path(shm_path).rglob("*.xfk"))


def test_a_read_only_tier_hides_what_has_expired_and_removes_nothing(shm_path):
    with xferkit.Connector(**config_of("file", shm_path, helpers=False)) as writer:
        writer.save({"a": VALUE}).result()
        config = config_of("file", shm_path, ttl=0.1, helpers=False)
        with xferkit.Connector(
            **config | {"storage": {"plugin": "file", "read_only": True}}
        ) as one:
            time.sleep(0.5)
            assert (one.contains(["a"]), writer.contains(["a"])) == ([False], [True])


def test_a_sweeper_that_finds_nothing_expired_lists_only_a_sample():
    class Large:
        looks = listed = 0

        def pages(self):
            self.looks += 1
            for _ in range(100):
                self.listed += 500
                yield [("0" * 64, 1, time.time() + 60), ("1" * 64, 1, None)] * 250

    with contextlib.closing(Sweeper("large", storage := Large(), ttl=0.1)):
        eventually(lambda: storage.looks >= 3)
    assert storage.listed <= 1000 * storage.looks


def test_a_tier_that_cannot_expire_records_is_refused(outsider):
    with pytest.raises(xferkit.ConfigError, match='"outsider" cannot expire records'):
        xferkit.Connector(storage="outsider", ttl=60)
