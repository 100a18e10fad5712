"""`xferkit cache` by namespace and by tenant, and its dry run."""

import hashlib
import json
import time

import pytest

import xferkit
from tests.tools.cache.tenants import RECORD, SALT, VALUE, fill, write_config
from xferkit import Tag
from xferkit.vllm.namespaces import LAYOUT, Namespace

LABEL = "llama-0123456789abcdef"
ONE, OTHER = (Namespace.of("kv", LABEL, (0, 36), {LAYOUT: layout}) for layout in "ab")
ENCODER = Namespace.of("encoder", LABEL, (0, 36), {})


def tag_of(namespace):
    return Tag.of("org/big", namespace=namespace.name, fingerprint=namespace.fingerprint)


# The last three are as earlier releases saved them.
KEYS = {
    f"kv/{LABEL}/one": tag_of(ONE),
    f"kv/{LABEL}/other": tag_of(OTHER),
    f"{LABEL}/encoder/new": tag_of(ENCODER),
    "plain": Tag.of("org/big", namespace="mine"),
    f"kv/{LABEL}/tagged": Tag.of("org/big"),
    f"kv/{LABEL}/untagged": None,
    f"{LABEL}/encoder/old": Tag.of("org/big", shared=True),
}


@pytest.fixture
def config(shm_path, tmp_path):
    memory, file = {"directory": shm_path, "capacity": "4MiB"}, {"path": f"{shm_path}/store"}
    tiers = {"storage": ["memory", "file"], "memory": memory, "file": file, "helpers": False}
    return write_config(tmp_path / "config.json", **tiers)


@pytest.fixture
def server(config):
    with xferkit.Connector(config=config) as connector:
        fill(connector)
        for key, tag in KEYS.items():
            connector.save({key: VALUE}, tag=tag).result()
        yield connector


@pytest.fixture
def cache(cli, config):
    def cache(action, *arguments):
        status, out, _ = cli("cache", action, "--config", config, "--json", *arguments)
        return status, json.loads(out)["tiers"]

    return cache


def records(groups):
    return {name: one["records"] for name, one in groups.items()}


def test_info_shows_namespaces_and_the_digests_of_salts(server, cache, cli, config):
    alice, bob = (hashlib.sha256(f"xferkit salt\0{s}".encode()).hexdigest() for s in (SALT, "bob"))
    namespaces = {ONE.name: 1, OTHER.name: 1, ENCODER.name: 2, "mine": 1, f"{LABEL}-kv": 2}
    tenants = {alice[:16]: 6, bob[:16]: 3, "(no salt)": 8, "(all salts)": 1, "(no tag)": 1}
    for tier in cache("info")[1]:
        assert (records(tier["namespaces"]), records(tier["tenants"])) == (namespaces, tenants)
        own = {"records": 1, "bytes": RECORD, "model": "org/big", "vllm": "0.36"}
        assert tier["namespaces"][ONE.name] == own
    out = cli("cache", "info", "--config", config)[1]
    assert all(name in out for name in namespaces | tenants) and "hunter2" not in out


def test_many_tenants_make_a_short_table_that_still_adds_up(server, cli, config):
    for number in range(30):
        server.save({str(number): VALUE}, tag=Tag.of("m", salt=str(number))).result()
    table = cli("cache", "info", "--config", config)[1].split("\n\n")[3]
    rows = [line.split() for line in table.splitlines() if line.startswith("file")]
    assert (len(rows), sum(int(row[-3]) for row in rows)) == (21, 12 + len(KEYS) + 30)


@pytest.mark.parametrize(
    ("name", "gone", "unsure"),
    [
        (ONE.name, {"one"}, 2),
        (f"{LABEL}-kv", {"tagged", "untagged"}, 0),
        (ENCODER.name, {"new", "old"}, 0),
        ("mine", {"plain"}, 0),
        ("llama", set(), 0),
        (LABEL, set(), 0),
    ],
)
def test_a_purge_takes_just_its_namespace_and_names_what_may_lie_in_it(
    server, cache, name, gone, unsure
):
    status, tiers = cache("purge", "--namespace", name)
    assert {key.split("/")[-1] for key in KEYS.keys() - server.load(KEYS).result()} == gone
    why = f"an earlier xferkit saved, and go by --namespace {LABEL}-kv"
    for tier in tiers:
        assert tier["removed"]["records"] == len(gone)
        assert records(tier["out_of_reach"]) == ({why: unsure} if unsure else {})
    assert status == bool(unsure)


@pytest.mark.parametrize(
    "selector",
    ["--all", "--model=chat", f"--salt={SALT}", "--older-than=0.001", f"--namespace={ONE.name}"],
)
def test_a_dry_run_removes_nothing_and_reports_what_the_purge_then_does(
    server, cache, cli, config, selector, monkeypatch
):
    later = time.time() + 1
    monkeypatch.setattr(time, "time", lambda: later)
    before, foreseen = cache("info"), cache("purge", selector, "--dry-run")
    out = cli("cache", "purge", "--config", config, selector, "--dry-run")[1]
    assert "would remove" in out and cache("info") == before
    assert cache("purge", selector) == foreseen and foreseen[1][0]["removed"]["records"]
