"""On tmpfs, `file` reads in batches on the C library's threads."""

import multiprocessing
import tempfile
from pathlib import Path

import pytest

import xferkit
import xferkit_conformance
from tests.conformance.outcomes import assert_conforms
from tests.support import pattern, same
from xferkit_plugins.file import tmpfs


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert tmpfs.serves(Path(folder)) and not tmpfs.serves(Path("/proc"))
        yield Path(folder)


def test_it_conforms(root):
    assert_conforms(xferkit_conformance.run("file", {"path": str(root)}, only=["storage.*"]))


def test_only_a_file_of_its_slots_size_is_read(root):
    for size in (99, 100, 101):
        (root / str(size)).write_bytes(bytes([size]) * size)
    (root / "link").symlink_to("100")
    names = ["99", "100", "101", "absent", "link", "."] * 20
    region = xferkit.Region(bytearray(100 * len(names)))
    slots = [region.slot(100 * index, 100) for index in range(len(names))]
    assert tmpfs.read([str(root / name) for name in names], slots) == [n == "100" for n in names]
    assert bytes(region.view) == b"".join(b"d" * 100 if n == "100" else bytes(100) for n in names)


def test_a_forked_child_loads_what_its_parent_has_just_read(root):
    values = {str(seed): pattern((5000,), seed=seed) for seed in range(8)}

    def load():
        with xferkit.Connector(file={"path": root}, timeout=5) as connector:
            into = {key: value.new_empty(value.shape) for key, value in values.items()}
            found = connector.load(values, into).result()
        assert all(same(found[key], value) for key, value in values.items())

    with xferkit.Connector(file={"path": root}) as connector:
        connector.save(values).result()
    load()
    child = multiprocessing.get_context("fork").Process(target=load, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
