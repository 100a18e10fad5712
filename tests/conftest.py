import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

import xferkit

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _private_default_store(tmp_path, monkeypatch):
    """No test may reach the user's own store. Models still come from the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{cache}/huggingface"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def shm_path():
    with tempfile.TemporaryDirectory("", "xferkit-test-", "/dev/shm") as directory:
        yield directory


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(root):
    with xferkit.Connector(file={"path": root}, pool_size="32MiB") as connector:
        yield connector
