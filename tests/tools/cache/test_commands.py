"""`xferkit cache`, on memory and a directory."""

import json
import os
import tarfile
import time
import tracemalloc
from pathlib import Path

import pytest

import xferkit
from tests.tools.cache.tenants import RECORD, SALT, TAGS, VALUE, fill, owners_left, write_config
from tests.vllm.servers import kv_config, multi_config
from xferkit import Tag


@pytest.fixture
def tiers(shm_path):
    memory, file = {"directory": shm_path, "capacity": "4MiB"}, {"path": f"{shm_path}/store"}
    return {"storage": ["memory", "file"], "memory": memory, "file": file, "helpers": False}


@pytest.fixture
def config(tiers, tmp_path):
    return write_config(tmp_path / "config.json", **tiers)


@pytest.fixture
def server(config):
    with xferkit.Connector(config=config) as connector:
        fill(connector)
        yield connector


@pytest.fixture
def cache(cli, config):
    return lambda action, *arguments: cli("cache", action, "--config", config, *arguments)


def test_info_shows_each_tier_by_model_and_age_and_changes_no_age(server, cache, monkeypatch):
    server.save({"plain": VALUE}).result()
    later = time.time() + 2 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    for _ in range(2):
        status, out, _ = cache("info", "--json")
        assert status == 0
        for tier in json.loads(out)["tiers"]:
            records = {name: one["records"] for name, one in tier["models"].items()}
            assert records == {"org/big": 9, "org/small\x1b[31m": 3, "(no tag)": 1}
            assert tier["ages"] == {"under a day": {"records": 13, "bytes": 13 * RECORD}}
    out = cache("info")[1]
    assert server.stats()["plugins"]["memory"]["path"] in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("selector", "left"),
    [
        (["--salt", SALT], {"bob", "public"}),
        (["--salt", "nobody's"], {*TAGS}),
        (["--model", "org/big"], {"small"}),
        (["--model", "chat"], {"bob", "public", "small"}),
        (["--model", "org"], {*TAGS}),
        (["--older-than", "1 hour"], {*TAGS}),
        (["--all"], set()),
    ],
)
def test_a_purge_beside_a_server_takes_just_what_it_names(server, cache, selector, left):
    status, out, err = cache("purge", *selector)
    assert status == 0 and "hunter2" not in out + err
    assert owners_left(server) == left
    fill(server)
    assert owners_left(server) == {*TAGS}


def test_no_tier_holds_a_salt_in_clear(server, shm_path):
    stored = b"".join(path.read_bytes() for path in Path(shm_path).rglob("*") if path.is_file())
    assert b"org/big" in stored and b"hunter2" not in stored
    assert "hunter2" not in repr(TAGS)


def test_age_counts_from_the_last_use(server, cache, monkeypatch):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + 7200 * 10**9)
    monkeypatch.setattr(time, "time", lambda: real() / 1e9 + 7200)
    server.load(["bob/0"]).result()
    assert cache("purge", "--older-than=1h")[0] == 0
    assert owners_left(server) == {"bob"}


def test_a_tag_stays_with_a_record_that_is_copied_to_a_faster_tier(tiers, config, cache):
    with xferkit.Connector(file=tiers["file"]) as elsewhere:
        fill(elsewhere)
    with xferkit.Connector(config=config) as server:
        assert owners_left(server) == {*TAGS}
        status, out, _ = cache("purge", "--salt", SALT, "--json")
        assert [tier["removed"]["records"] for tier in json.loads(out)["tiers"]] == [6, 6]
        assert status == 0


def test_what_cannot_be_judged_is_kept_and_reported(server, cache, tiers):
    server.save({"plain": VALUE}).result()
    server.save({"image": VALUE}, tag=Tag.of("org/big", shared=True)).result()
    name = server.record_name("bob/0")
    Path(tiers["file"]["path"], "records", name[:2], f"{name}.xfk").write_bytes(b"damaged")
    status, out, _ = cache("purge", "--salt", SALT)
    assert status == 1 and owners_left(server) == {"bob", "public"}
    assert out.count("carry no tag") == out.count("shared by all salts") == 2
    assert "file: out of reach are 1 records, 7 bytes, which are damaged" in out
    assert server.contains(["plain", "image"]) == [True, True]


def test_the_first_releases_records_are_out_of_reach_of_all_but_all(cli, shm_path, tmp_path):
    folder = Path(shm_path)
    with tarfile.open(Path(__file__).parents[2] / "released/0.1.0-stores.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (folder / "segment").rename(folder / f"xferkit-memory-{os.geteuid()}-default")
    tiers = {"memory": {"directory": folder}, "file": {"path": folder / "store"}}
    config = write_config(tmp_path / "c", storage=list(tiers), **tiers)

    def purge(selector):
        status, out, _ = cli("cache", "purge", "--config", config, selector, "--json")
        found = json.loads(out)["tiers"]
        left = [sum(one["records"] for one in tier["out_of_reach"].values()) for tier in found]
        return status, [tier["removed"]["records"] for tier in found], left

    assert purge("--salt=a") == purge("--model=a") == (1, [0, 0], [8, 8])
    assert purge("--older-than=9000d") == (1, [0, 0], [8, 0])
    assert purge("--all") == (0, [8, 8], [0, 0])


def test_a_tier_that_cannot_be_purged_is_named_and_the_others_are_purged(
    server, cli, tiers, tmp_path, outsider
):
    absent = {"plugin": "file", "name": "unmounted", "options": {"path": tmp_path / "absent"}}
    tiers["storage"] = ["outsider", absent, {"plugin": "file", "read_only": True}, "memory"]
    status, out, _ = cli(
        "cache", "purge", "--config", write_config(tmp_path / "c", **tiers), "--all"
    )
    assert status == 1 and not (tmp_path / "absent").exists()
    for said in ("cannot list its records", "does not exist", "read-only", "memory: removed 12"):
        assert said in out
    assert server.locate(["bob/0"]).result() == ["file"]


def test_a_purge_that_removes_nothing_gives_advice_that_fits(server, cache, config, tiers):
    assert "Nothing with that salt" in cache("purge", "--salt=-bob")[1]
    write_config(config, **tiers | {"storage": ["memory", {"plugin": "file", "read_only": True}]})
    status, out, _ = cache("purge", "--salt=bob")
    assert status == 1 and "those who write" in out and "--all" not in out


def test_a_transfer_config_serves_too_and_a_tier_counts_once(server, cli, tiers):
    config = json.dumps(multi_config(kv_config(**tiers), kv_config(file=tiers["file"])))
    status, out, _ = cli("cache", "info", "--config", config, "--json")
    assert (status, [tier["name"] for tier in json.loads(out)["tiers"]]) == (0, ["memory", "file"])


@pytest.mark.parametrize(
    ("arguments", "change", "said"),
    [
        ([], {}, "exactly one of --all"),
        (["--all", "--salt=bob"], {}, "exactly one of --all"),
        (["--salt=a", "--salt=bob"], {}, "exactly one of --all"),
        (["--salt="], {}, "unset variable"),
        (["--namespace="], {}, "unset variable"),
        (["--namespace=a", "--model=org/big"], {}, "exactly one of --all"),
        (["--dry-run"], {}, "exactly one of --all"),
        (["--older-than=soon"], {}, 'like "12h"'),
        (["--older-than=-1"], {}, "above 0"),
        (["--older-than=3M"], {}, "minutes or months"),
        (["--all"], {"ttl": "1M"}, "minutes or months"),
        (["--all"], {"file": {"path": "${UNSET_HERE}"}}, "UNSET_HERE, which is not set"),
        (["--all"], {"file": {"pth": "kv"}}, 'Did you mean "path"'),
    ],
)
def test_bad_input_gets_its_cause_and_removes_nothing(
    server, cache, tiers, config, arguments, change, said
):
    write_config(config, **tiers | change)
    status, out, err = cache("purge", *arguments)
    assert (status, out) == (2, "") and said in err
    assert server.stats()["plugins"]["memory"]["records"] == 12


def test_no_command_makes_a_tier(cache, shm_path):
    assert [cache(*one)[0] for one in (["info"], ["purge", "--all"], ["remove"])] == [0, 1, 0]
    assert not os.listdir(shm_path)


def test_the_memory_tier_is_removed_only_when_unused_and_may_then_change_its_size(
    cache, config, tiers, shm_path
):
    with xferkit.Connector(config=config) as server:
        fill(server, count=150)
    assert len(os.listdir(shm_path)) == 3
    with xferkit.Connector(**xferkit.Config(config=config).for_lookups()):
        status, _, err = cache("remove")
        assert status == 1 and "is in use" in err
    write_config(config, **tiers | {"memory": tiers["memory"] | {"capacity": "2MiB"}})
    assert cache("remove")[:2] == (0, "memory: removed, which freed 4.0 MiB.\n")
    assert os.listdir(shm_path) == ["store"]
    with xferkit.Connector(config=config) as server:
        assert owners_left(server) == {*TAGS}


def test_another_users_memory_tier_is_not_taken_for_none(cache, shm_path):
    Path(shm_path, f"xferkit-memory-{os.geteuid() + 1}-default").touch()
    status, _, err = cache("purge", "--all")
    assert status == 2 and "Run this as that user" in err


def test_memory_does_not_grow_with_the_records(cli, shm_path, tmp_path):
    options = {"directory": shm_path, "capacity": "64MiB"}
    config, peaks = write_config(tmp_path / "c", storage="memory", memory=options), []
    for count in (1000, 1000, 6000):  # The first round imports what it needs.
        with xferkit.Connector(config=config) as server:
            fill(server, {"bob": TAGS["bob"]}, count)
        tracemalloc.start()
        try:
            assert f"{count:,}" in cli("cache", "info", "--config", config)[1]
            assert (
                f"removed {count:,}" in cli("cache", "purge", "--config", config, "--salt=bob")[1]
            )
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + 300_000


@pytest.mark.parametrize(
    "keywords",
    [{"model": ""}, {"model": 3}, {"model": "m", "salt": b"s"}, {"model": "m", "aliases": [None]}],
)
def test_a_bad_tag_is_refused(keywords):
    with pytest.raises(xferkit.InputError):
        Tag.of(**keywords)


@pytest.mark.parametrize(
    "keywords",
    [{"namespace": "é" * 33}, {"namespace": "a\0"}, {"namespace": 3}, {"fingerprint": bytes(41)}],
)
def test_a_namespace_that_would_not_come_back_as_it_was_is_refused(keywords):
    with pytest.raises(xferkit.InputError, match="must be"):
        Tag.of("m", **keywords)


def test_a_long_name_is_found_and_what_is_no_tag_is_refused(server, cache):
    server.save({"long": VALUE}, tag=Tag.of(name := "/é" * 500, aliases=list("abcdefgh"))).result()
    assert "memory: removed 1 " in cache("purge", "--model", name)[1]
    with pytest.raises(xferkit.InputError, match=r"Tag\.of"):
        server.save({"a": VALUE}, tag="org/big")
