import contextlib

import pytest

from tests import cloud
from tests.plugins.s3.standin import S3


@pytest.fixture(autouse=True)
def _no_real_credentials(monkeypatch, tmp_path):
    cloud.forbid_other_credentials(monkeypatch, tmp_path)


@pytest.fixture
def stand_in():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(S3(*arguments)))


@pytest.fixture
def s3(stand_in):
    return stand_in()
