import os
import tempfile
from pathlib import Path

import pytest

from tests import services

REAL_3FS = os.environ.get("XFERKIT_TEST_3FS_DIR")


@pytest.fixture
def daemon(request, monkeypatch, tmp_path):
    """The stand-in's daemon, for tests that cause faults. Those never run on a real mount."""
    if request.node.get_closest_marker("gpu") and not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse beside the CUDA device")
    levers = {"seed": request.node.name}
    with (
        services.standin_binding(monkeypatch),
        services.Mount(tmp_path / "cluster", tmp_path / "3fs", **levers) as daemon,
    ):
        yield daemon


@pytest.fixture
def mount(request):
    """An empty directory on 3FS: a real one if XFERKIT_TEST_3FS_DIR is set."""
    if REAL_3FS and "daemon" not in request.fixturenames:
        with tempfile.TemporaryDirectory("", "xferkit-test-", REAL_3FS) as folder:
            yield Path(folder)
    else:
        yield request.getfixturevalue("daemon").point
