import contextlib

import pytest

from tests.plugins.memory.support import tier_of


@pytest.fixture
def options(shm_path):
    return {"directory": shm_path, "capacity": "1MiB"}


@pytest.fixture
def open_tier(options):
    with contextlib.ExitStack() as stack:
        yield lambda **more: stack.enter_context(contextlib.closing(tier_of(options | more)))
