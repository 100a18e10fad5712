"""The examples and benchmarks that need a service, run as the docs give them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.remote import services
from tests.support import eventually
from xferkit.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)[1]


def cases_of(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--size=4MiB", "--rounds=1", "--json"]) == 0
    return {figure["case"] for figure in json.loads(capsys.readouterr().out)}


def test_the_example_of_the_ring_client_runs(mount):
    exec(first_block("hf3fs.md", "python").replace("/3fs", str(mount)), {})
    assert (mount / "pages").stat().st_size == 128 << 20


@pytest.mark.system
def test_the_trial_of_mooncake_store_runs():
    env = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    script = first_block("mooncake-store.md", "sh") + "wait"
    with services.loopback_only(), contextlib.ExitStack() as stack:
        shell = subprocess.Popen(["sh", "-c", script], env=env, start_new_session=True)
        stack.callback(shell.wait)
        stack.callback(os.killpg, shell.pid, signal.SIGKILL)
        eventually(lambda: services.listens(shell, 50052), timeout=120)
        exec(first_block("mooncake-store.md", "python"), names := {})
    assert names["c"].stats()["hits"] == 1


@pytest.mark.system
def test_the_hf3fs_benchmark_runs(mount, capsys):
    assert "CPU: client, each read" in cases_of(capsys, "hf3fs", "--dir", mount)


@pytest.mark.system
def test_the_mooncake_store_benchmark_starts_its_own_store(capsys):
    with services.loopback_only():
        assert "plugin reads 2 MiB records" in cases_of(capsys, "mooncake-store")
