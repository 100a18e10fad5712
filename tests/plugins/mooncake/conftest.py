import contextlib

import pytest

from tests import services


@pytest.fixture
def master():
    with services.loopback_only(), contextlib.closing(services.Master()) as master:
        yield master
