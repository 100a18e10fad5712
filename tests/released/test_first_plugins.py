"""Plugins of contract 1 still work."""

import pytest

import xferkit
from tests.released.first_plugins import calls
from tests.support import eventually, pattern, poisoned, same


@pytest.mark.parametrize("storage", ["copying", "lending", "lending+copying", "lending+file"])
def test_values_come_back_through_storage_and_staging(install, storage):
    for name in ("copying", "lending", "staging"):
        install(f"old_{name}", f"tests.released.first_plugins:{name}")
    calls.clear()
    tiers = [name if name == "file" else f"old_{name}" for name in storage.split("+")]
    tensor, source, target = pattern([3, 1 << 20]).t(), pattern([2, 4, 100]), poisoned([2, 4, 100])
    values = {"tensor": tensor, "blocks": xferkit.PagedCache(list(source)).blocks([3, 1])}
    into = {"blocks": xferkit.PagedCache(list(target)).blocks([0, 2])}
    with xferkit.Connector(storage=tiers, staging="old_staging", pool_size="16MiB") as connector:
        assert all(connector.save(values).result().values())
        assert same(connector.load(values, into).result()["tensor"], tensor)
        assert same(target[:, [0, 2]], source[:, [3, 1]])
        connector.delete(["tensor"])
        assert connector.contains(values) == [False, True]
        eventually(lambda: calls["lent"] == calls["released"])
    assert calls["gather"] and calls["scatter"]
    assert bool(calls["lent"]) == ("lending" in storage) != bool(calls["read"])
    assert bool(calls["write"]) == ("copying" in storage)
