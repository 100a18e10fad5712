"""Fixtures that install plugins and run commands. pyproject.toml loads them for every test."""

import importlib
import sys
import textwrap

import pytest

from tests import installing
from tests.conformance import broken
from xferkit.tools.cli import main

# What a plugin's source starts with, to be a sound one that the rest can change.
SOUND = """
from xferkit.tools.scaffold.templates.storage import *
class Storage(Storage): "A class of its own, so that a change reaches no other test."
xferkit_storage = xferkit.hookimpl(lambda options: Storage(options))
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs the broken plugins."""
    targets = {name: fault.target for name, fault in broken.load().items()}
    installing.advertise(tmp_path / "faulty", "faulty", targets)
    installing.put_on_path(monkeypatch, tmp_path / "faulty")


@pytest.fixture
def make_plugin(tmp_path, monkeypatch):
    """Installs a storage plugin that is sound but for the source that is given."""
    yield lambda name, source="": installing.install_source(
        monkeypatch, tmp_path / "site", name, SOUND + textwrap.dedent(source)
    )
    for name in [name for name in sys.modules if name.startswith("made_")]:
        del sys.modules[name]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a module as a plugin, here and in child processes."""

    def install(name, module):
        installing.advertise(tmp_path / "site", name, {name: module})
        installing.put_on_path(monkeypatch, tmp_path / "site")

    return install


@pytest.fixture
def outsider(install):
    install("outsider", "tests.tools.cli.outsider")
    module = importlib.import_module("tests.tools.cli.outsider")
    module.released.clear()
    yield module
    module.released.set()
    module.records.clear()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in the test's folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(one) for one in arguments])
        return status, *capsys.readouterr()

    return run
