"""Tiers that are read-only, or optional."""

import subprocess
import sys

import pytest
import torch

import xferkit
from tests.support import eventually, pattern, same

OLD, NEW = pattern((5 << 20,), torch.uint8, 1), pattern((5 << 20,), torch.uint8, 2)

pytestmark = pytest.mark.parametrize("helpers", [True, False], ids=["helper", "threads"])


def tier(name, folder, **flags):
    return {"plugin": "file", "name": name, "options": {"path": folder / name}, **flags}


def connect(helpers, *tiers, **more):
    return xferkit.Connector(storage=tiers, helpers=helpers, pool_size="32MiB", **more)


def records(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*.xfk")}


def test_a_read_only_tier_gives_hits_and_is_never_changed(helpers, tmp_path):
    with connect(False, tier("shared", tmp_path)) as writer:
        writer.save({"damaged": torch.ones(9)}).result()
        (damaged,) = records(tmp_path)
        damaged.write_bytes(damaged.read_bytes()[::-1])
        writer.save({"a": OLD}).result()
    before = records(tmp_path / "shared")
    with connect(
        helpers, tier("own", tmp_path), tier("shared", tmp_path, read_only=True)
    ) as reader:
        found = reader.load(["a", "damaged"]).result()
        assert list(found) == ["a"] and same(found["a"], OLD)
        assert reader.locate(["a"]).result() == ["own"]
        assert reader.save({"b": NEW}, overwrite=False).result() == {"b": True}
        reader.delete(["a", "b"])
        assert reader.locate(["a", "b"]).result() == ["shared", None]
        shared = reader.stats()["plugins"]["shared"]
        assert (shared["up"], shared["failures"], shared["corrupt"]) == (1, 0, 1)
    assert records(tmp_path / "shared") == before


def test_a_faster_read_only_tier_does_not_hide_a_newer_save(helpers, tmp_path, shm_path):
    memory = {"plugin": "memory", "options": {"directory": shm_path, "capacity": "32MiB"}}
    with connect(helpers, memory) as writer:
        writer.save({"a": OLD}).result()
        with connect(helpers, memory | {"read_only": True}, tier("own", tmp_path)) as reader:
            assert same(reader.load(["a"]).result()["a"], OLD)
            assert reader.save({"a": NEW}).result() == {"a": True}
            assert same(reader.load(["a"]).result()["a"], NEW)
        assert same(writer.load(["a"]).result()["a"], OLD)


def test_an_optional_tier_that_is_down_at_the_start_is_used_once_it_is_up(
    helpers, tmp_path, caplog
):
    (tmp_path / "late").write_text("a file in the way")
    with pytest.raises(xferkit.Unavailable, match='storage "late": cannot write'):
        connect(helpers, tier("own", tmp_path), tier("late", tmp_path))
    late = tier("late", tmp_path, optional=True)
    with connect(helpers, tier("own", tmp_path), late, tier_rest=0.2) as connector:
        assert "it is optional, and down" in caplog.text and "cannot write" in caplog.text
        assert connector.save({"a": OLD}).result() == {"a": True}
        assert same(connector.load(["a"]).result()["a"], OLD)
        (tmp_path / "late").unlink()
        eventually(
            lambda: connector.save({"b": torch.ones(1)}).result() and records(tmp_path / "late")
        )
        eventually(lambda: connector.stats()["plugins"]["late"]["up"])


def test_a_wrong_option_of_an_optional_tier_still_stops_the_start(helpers, tmp_path):
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/xferkit-store.json").write_text('{"format": 99}')
    with pytest.raises(xferkit.ConfigError, match="store format 99"):
        connect(helpers, tier("newer", tmp_path, optional=True))


@pytest.mark.system
def test_a_read_only_tier_opens_on_a_read_only_mount(helpers, tmp_path):
    with connect(False, tier("shared", tmp_path)) as writer:
        writer.save({"a": torch.ones(3)}).result()
    program = f"""
import xferkit
tier = dict(plugin="file", read_only=True, options=dict(path="shared"))
with xferkit.Connector(storage=tier, helpers={helpers}) as reader:
    assert reader.load(["a"]).result()["a"].sum() == 3
"""
    script = 'mount --bind -o ro shared shared && ! touch shared/x && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-c", program]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
