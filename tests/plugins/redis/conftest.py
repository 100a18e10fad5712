import contextlib
import secrets

import pytest

from tests import cloud


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **keywords: stack.enter_context(
            contextlib.closing(cloud.Redis(tmp_path / secrets.token_hex(4), *flags, **keywords))
        )


@pytest.fixture
def server(start):
    return start()
