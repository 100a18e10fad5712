import pytest

from tests.conformance import broken, install


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs the broken plugins."""
    targets = {name: fault.target for name, fault in broken.load().items()}
    install.advertise(tmp_path / "faulty", "faulty", targets)
    install.put_on_path(monkeypatch, tmp_path / "faulty")
