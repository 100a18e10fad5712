import sys
import textwrap

import pytest

from tests.conformance import broken, install
from xferkit.cli import main

# What a plugin's source starts with, to be a sound one that the rest can change.
SOUND = "from xferkit.cli.new_plugin.templates.storage import *\n"


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs the broken plugins."""
    targets = {name: fault.target for name, fault in broken.load().items()}
    install.advertise(tmp_path / "faulty", "faulty", targets)
    install.put_on_path(monkeypatch, tmp_path / "faulty")


@pytest.fixture
def make_plugin(tmp_path, monkeypatch):
    """Installs a storage plugin that is sound but for the source that is given."""
    yield lambda name, source="": install.install_source(
        monkeypatch, tmp_path / "site", name, SOUND + textwrap.dedent(source)
    )
    for name in [name for name in sys.modules if name.startswith("made_")]:
        del sys.modules[name]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in the test's folder, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(one) for one in arguments])
        return status, *capsys.readouterr()

    return run
