import os

import pytest

import xferkit_conformance as conformance

# The rules that lean most on the rings. With all of them, twenty seeds take five minutes of CPU.
RING_RULES = [
    f"storage.{rule}"
    for rule in ("exact-bytes", "order", "batch-failure", "bounds", "threads", "allocate")
]


def check(mount, monkeypatch, seed, only=()):
    monkeypatch.setenv("HF3FS_STANDIN_SEED", str(seed))
    options = {"path": str(mount / "kv")}
    report = conformance.run("hf3fs", options, hooks=["storage"], only=only, seed=seed, timeout=60)
    assert report.passed, report


def test_it_conforms(mount, monkeypatch):
    check(mount, monkeypatch, seed=0)


@pytest.mark.system
@pytest.mark.parametrize("seed", range(1, 21))
def test_it_conforms_under_each_seed_of_faults(mount, daemon, monkeypatch, seed):
    check(mount, monkeypatch, seed, () if os.environ.get("XFERKIT_TEST_ALL_RULES") else RING_RULES)
