"""The example and the benchmark, run as the docs give them."""

import contextlib
import os
import signal
import subprocess
import sysconfig

import pytest

from tests import services
from tests.support import eventually


@pytest.mark.system
def test_the_trial_of_mooncake_store_runs():
    env = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    script = services.first_block("mooncake-store.md", "sh") + "wait"
    with services.loopback_only(), contextlib.ExitStack() as stack:
        shell = subprocess.Popen(["sh", "-c", script], env=env, start_new_session=True)
        stack.callback(shell.wait)
        stack.callback(os.killpg, shell.pid, signal.SIGKILL)
        eventually(lambda: services.listens(shell, 50052), timeout=120)
        exec(services.first_block("mooncake-store.md", "python"), names := {})
    assert names["c"].stats()["hits"] == 1


@pytest.mark.system
def test_the_mooncake_store_benchmark_starts_its_own_store(capsys):
    with services.loopback_only():
        assert "plugin reads 2 MiB records" in services.benchmark_cases(capsys, "mooncake-store")
