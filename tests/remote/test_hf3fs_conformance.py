import pytest

import xferkit_conformance as conformance


def test_it_conforms(mount):
    report = conformance.run("hf3fs", {"path": str(mount / "kv")}, hooks=["storage"])
    assert report.passed, report


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, 20))]
)
def test_it_conforms_under_faults(mount, daemon, monkeypatch, seed):
    monkeypatch.setenv("HF3FS_STANDIN_SEED", str(seed))
    report = conformance.run("hf3fs", {"path": str(mount / "kv")}, hooks=["storage"], seed=seed)
    assert report.passed, report
