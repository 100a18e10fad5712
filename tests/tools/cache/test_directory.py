import json
import os
import struct
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import xferkit
from tests.support import pattern, same
from xferkit.staging.regions import checksum
from xferkit.store import record
from xferkit.tools.cache import directory
from xferkit.tools.cli import main

LLAMA, QWEN = "llama-" + "a" * 16, "qwen2-" + "b" * 16
KEYS = [f"kv/{LLAMA}/0", f"kv/{LLAMA}/1", f"kv/{QWEN}/0", f"{QWEN}/encoder/0", "any/old/key"]
VALUE = pattern((4096,), torch.uint8)
RECORD = 8192


@pytest.fixture
def root(tmp_path):
    return tmp_path / "störe [x]"


@pytest.fixture
def server(root):
    with xferkit.Connector(file={"path": root}, pool_size="16MiB") as connector:
        assert all(connector.save(dict.fromkeys(KEYS, VALUE)).result().values())
        yield connector


@pytest.fixture
def run(root, capsys):
    def run(action, *flags):
        status = main(["store", action, str(root), "--json", *flags])
        return status, json.loads(capsys.readouterr().out)

    return run


def path_of(root, key):
    name = record.name_of(key.encode())
    return root / "records" / name[:2] / f"{name}.xfk"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def make_newer(path):
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 16, record.PACKED + 1)
    struct.pack_into("<Q", data, 8, checksum(data[16 : record.HEADER_BYTES]))
    path.write_bytes(data)


def state(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in root.rglob("*")}


def test_info_gives_size_by_model_and_age(root, server, run):
    for key, hours in zip(KEYS, (2, 30, 200), strict=False):
        os.utime(path_of(root, key), (time.time() - 3600 * hours,) * 2)
    status, info = run("info")
    assert (status, info["records"], info["bytes"]) == (0, 5, 5 * RECORD)
    assert {name: one["bytes"] // RECORD for name, one in info["key_prefixes"].items()} == {
        f"{LLAMA} (kv)": 2,
        f"{QWEN} (kv)": 1,
        f"{QWEN} (encoder)": 1,
    }
    assert info["models"] == {"(no tag)": {"records": 5, "bytes": 5 * RECORD}}
    assert [one["records"] for one in info["ages"].values()] == [2, 1, 1, 1]


def test_store_info_and_cache_info_give_the_same_report(root, server, run, cli):
    server.save({f"kv/{LLAMA}/2": VALUE}, tag=xferkit.Tag.of("org/llama")).result()
    flip(path_of(root, KEYS[0]), 100)
    config = json.dumps({"file": {"path": str(root)}})
    (tier,) = json.loads(cli("cache", "info", "--json", "--config", config)[1])["tiers"]
    _, info = run("info")
    records = {name: one["records"] for name, one in info["models"].items()}
    assert records == {"(no tag)": 4, "org/llama": 1, "(unreadable)": 1}
    for field in ("capacity", "models", "key_prefixes", "ages"):
        assert info[field] == tier[field]


def test_info_and_verify_change_nothing_and_print_keys_as_text(root, server, capsys):
    server.save({f"kv/\x1b[2J[red]{LLAMA}/0": VALUE}).result()
    flip(path_of(root, KEYS[0]), 5000)
    before = state(root)
    assert main(["store", "info", str(root)]) == 0
    assert main(["store", "verify", str(root)]) == 1
    assert state(root) == before
    printed = capsys.readouterr().out
    assert "\\x1b[2J[red]llama" in printed and "1 damaged" in printed


@pytest.mark.parametrize("action", [["info"], ["verify", "--repair"], ["trim", "--to", "0"]])
@pytest.mark.parametrize("what", ["missing", "folder", "file", "newer"])
def test_what_is_not_our_store_is_a_usage_error_and_stays_as_it_is(root, capsys, action, what):
    if what == "file":
        root.write_text("notes")
    elif what != "missing":
        root.mkdir()
    if what == "newer":
        (root / "xferkit-store.json").write_text('{"format": 99}')
    before = state(root.parent)
    assert main(["store", *action, str(root)]) == 2
    assert ("format 99" if what == "newer" else "not a store") in capsys.readouterr().err
    assert state(root.parent) == before


def test_verify_finds_each_kind_of_damage_and_repair_removes_only_that(root, server, run):
    server.save({"big": pattern((5 << 20,), torch.uint8), "long": VALUE, "new": VALUE}).result()
    assert run("verify")[0] == 0
    flip(path_of(root, KEYS[0]), 100)
    flip(path_of(root, KEYS[1]), RECORD - 1)
    os.truncate(path_of(root, KEYS[2]), 0)
    path_of(root, KEYS[3]).write_bytes(path_of(root, KEYS[4]).read_bytes())
    os.truncate(path_of(root, "big"), record.MAX_RECORD_BYTES + 1)
    make_newer(path_of(root, "new"))
    stranger = path_of(root, KEYS[0]).with_name("notes.txt")
    stranger.write_text("not a record")

    status, report = run("verify")
    assert (status, report["damaged"], report["newer"]) == (1, 5, 1)
    status, report = run("verify", "--repair")
    assert (status, report["damaged"], report["removed"]) == (0, 0, 5)
    assert run("verify")[0] == 0
    assert stranger.exists() and path_of(root, "new").exists()
    assert list(server.load([*KEYS, "long"]).result()) == [KEYS[4], "long"]


def test_repair_spares_a_record_that_was_replaced_after_its_check(root, server, run, monkeypatch):
    for key in KEYS[:3]:
        flip(path_of(root, key), 5000)
    maintain = directory._maintain

    def after_the_check(root):
        server.save({KEYS[0]: VALUE}).result()
        make_newer(path_of(root, KEYS[1]))
        return maintain(root)

    monkeypatch.setattr(directory, "_maintain", after_the_check)
    status, report = run("verify", "--repair")
    assert (status, report["removed"], report["newer"]) == (0, 1, 1)
    assert [path_of(root, key).exists() for key in KEYS[:3]] == [True, True, False]


def test_trim_keeps_the_most_recently_used(root, server, run, capsys):
    for age, key in enumerate(KEYS):
        os.utime(path_of(root, key), (time.time() - 10 * age,) * 2)
    assert main(["store", "trim", str(root), "--to", "lots"]) == 2
    status, report = run("trim", "--to", "20 KiB")
    assert (status, report["before"]["records"], report["bytes"]) == (0, 5, 2 * RECORD)
    assert server.contains(KEYS) == [True, True, False, False, False]
    assert run("trim", "--to", "0")[1]["records"] == 0


def test_a_busy_server_notices_only_misses(server, run):
    stop, wrong, rounds = threading.Event(), [], []

    def serve():
        while not stop.is_set() or not rounds:
            value = pattern((50_000,), seed=len(rounds))
            saved = server.save(dict.fromkeys(KEYS, value)).result()
            wrong.extend(key for key in KEYS if not saved[key])
            wrong.extend(k for k, v in server.load(KEYS).result().items() if not same(v, value))
            rounds.append(True)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        for _ in range(4):
            assert run("verify", "--repair")[1]["findings"] == []
            assert run("info")[0] == run("trim", "--to", "150KB")[0] == 0
    finally:
        stop.set()
        thread.join()
    assert rounds and not wrong


@pytest.mark.system
def test_trim_under_sudo_leaves_nothing_that_belongs_to_root():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with xferkit.Connector(file={"path": root}, pool_size="16MiB") as connector:
            connector.save({"a": VALUE}).result()
        for ledger in root.glob("ledgers/*"):  # As after a reboot.
            ledger.unlink()
        for path in (root, *root.rglob("*")):
            os.chown(path, 1234, 1234)
        assert main(["store", "trim", folder, "--to", "0"]) == 0
        assert not path_of(root, "a").exists() and os.geteuid() == 0
        assert {path.stat().st_uid for path in root.rglob("*")} == {1234}
