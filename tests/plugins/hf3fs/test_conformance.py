import os

import pytest

import xferkit_conformance as conformance

pytestmark = pytest.mark.system

# Twenty seeds under all the rules take many minutes.
EVERYTHING = os.environ.get("XFERKIT_TEST_ALL_RULES")
# The rules that lean most on the rings.
RING_RULES = [
    f"storage.{rule}"
    for rule in ("exact-bytes", "order", "batch-failure", "bounds", "threads", "allocate")
]


def check(mount, seed, only=()):
    options = {"path": str(mount / "kv")}
    report = conformance.run("hf3fs", options, hooks=["storage"], only=only, seed=seed, timeout=60)
    assert report.passed, str(report)


def test_it_conforms(mount):
    check(mount, seed=0)


@pytest.mark.parametrize("seed", range(1, 21 if EVERYTHING else 4))
def test_it_conforms_under_each_seed_of_faults(mount, daemon, seed):
    daemon.set(latency=0.001)
    check(mount, seed, () if EVERYTHING else RING_RULES)
