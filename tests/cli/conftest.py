import importlib
import os

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a module as a plugin, here and in child processes."""

    def install(name, module):
        site = tmp_path / "site"
        info = site / f"{name}-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[xferkit]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    return install


@pytest.fixture
def outsider(install):
    install("outsider", "tests.cli.outsider")
    module = importlib.import_module("tests.cli.outsider")
    module.released.clear()
    yield module
    module.released.set()
    module.records.clear()
