import importlib.metadata
import threading

import pytest

from xferkit.staging.stager import Stager

installed = {one.name: one.version for one in importlib.metadata.distributions(name="vllm")}
collect_ignore = ["test_new_in_036.py"] if installed.get("vllm", "").startswith("0.35.") else []


@pytest.fixture
def store(tmp_path):
    return {"file": {"path": str(tmp_path / "store")}}


@pytest.fixture
def memory(shm_path):
    """A store that starts no helper, for tests with many engines."""
    return {"storage": "memory", "memory": {"directory": shm_path, "capacity": "64MiB"}}


@pytest.fixture
def small(shm_path):
    """A tier with room for about 120 blocks."""
    return {"storage": "memory", "memory": {"directory": shm_path, "capacity": "1MiB"}}


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, no save can read a block and no load can fill one."""
    gate = threading.Event()
    gate.set()
    for name in ("gather", "scatter"):
        real = getattr(Stager, name)
        monkeypatch.setattr(Stager, name, lambda *a, real=real: gate.wait(100) and real(*a))
    yield gate
    gate.set()
