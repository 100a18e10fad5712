"""What release 0.1.0 stored still hits whole."""

import os
import tarfile
from pathlib import Path

import pytest

import xferkit
from tests.released.stores import BLOCK_IDS, LAYERS, TENSORS
from tests.support import pattern, poisoned, same


@pytest.mark.parametrize("storage", ["file", "memory", "memory+file"])
def test_every_value_hits_and_the_store_takes_new_ones(storage, shm_path):
    folder = Path(shm_path)
    with tarfile.open(Path(__file__).with_name("0.1.0-stores.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    (folder / "segment").rename(folder / f"xferkit-memory-{os.geteuid()}-default")
    options = {"memory": {"directory": folder}, "file": {"path": folder / "store"}}
    tiers = {name: options[name] for name in storage.split("+")}
    with xferkit.Connector(storage=list(tiers), **tiers, pool_size="16MiB") as connector:
        new = {"new": pattern([1 << 20])}
        assert connector.save(new).result() == {"new": True}
        assert all(connector.save(TENSORS, overwrite=False).result().values())
        assert connector.stats()["saves"] == 1
        expected, pages = TENSORS | new, poisoned(LAYERS.shape, LAYERS.dtype)
        into = {"blocks": xferkit.PagedCache(list(pages)).blocks([0, 5])}
        loaded = connector.load([*expected, "blocks"], into).result()
    assert all(same(loaded[key], value) for key, value in expected.items())
    assert same(pages[:, [0, 5]], LAYERS[:, BLOCK_IDS])
