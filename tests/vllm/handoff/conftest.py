import os

import pytest

from tests.services import loopback_only
from tests.vllm.servers import tiny_model

# These start a dozen real servers, which takes too long for CI.
collect_ignore = (
    [] if os.environ.get("XFERKIT_TEST_FLEET") else ["test_fleet.py", "test_rolling.py"]
)


@pytest.fixture(scope="module")
def private_network():
    with loopback_only():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))
