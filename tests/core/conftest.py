import pytest

import xferkit


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(root):
    with xferkit.Connector(file={"path": root}, pool_size="32MiB") as connector:
        yield connector
