import os
import tempfile
from pathlib import Path

import pytest

from tests import services

REAL_3FS = os.environ.get("XFERKIT_TEST_3FS_DIR")


@pytest.fixture
def daemon(monkeypatch):
    """The stand-in's daemon, for tests that cause faults. Those never run on a real mount."""
    with services.standin(monkeypatch) as daemon:
        yield daemon


@pytest.fixture
def mount(request, tmp_path):
    """An empty directory on 3FS: a real one if XFERKIT_TEST_3FS_DIR is set."""
    if REAL_3FS and "daemon" not in request.fixturenames:
        with tempfile.TemporaryDirectory("", "xferkit-test-", REAL_3FS) as folder:
            yield Path(folder)
    else:
        request.getfixturevalue("daemon").reset(seed=request.node.name)
        yield services.make_mount(tmp_path / "3fs")
