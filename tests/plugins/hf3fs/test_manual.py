"""The example and the benchmark, run as the docs give them."""

import pytest

from tests import services

pytestmark = pytest.mark.system


def test_the_example_of_the_ring_client_runs(mount):
    exec(services.first_block("hf3fs.md", "python").replace("/3fs", str(mount)), {})
    assert (mount / "pages").stat().st_size == 128 << 20


def test_the_hf3fs_benchmark_runs(mount, capsys):
    assert "CPU: client, each read" in services.benchmark_cases(capsys, "hf3fs", "--dir", mount)
