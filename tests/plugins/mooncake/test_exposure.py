"""The Store's client, in a network namespace that another can reach."""

import contextlib
import subprocess
import sys

import pytest

from tests.push.processes import ROOT, Network

pytestmark = pytest.mark.system

PROGRAM = """
import contextlib, json, subprocess, sys, pytest, torch, xferkit
from tests import services

with contextlib.closing(services.Master()) as master:
    options = master.options | {"segment_size": "64MiB"}
    for more in ({}, {"helpers": False}, {"storage": {"plugin": "mooncake", "optional": True}}):
        with pytest.raises(xferkit.ConfigError, match="here wire.*insecure = true"):
            xferkit.Connector(**{"storage": "mooncake", "mooncake": options, "secret": "s"} | more)
    with pytest.raises(xferkit.ConfigError, match="insecure = true"):
        xferkit.open_plugin("storage", "mooncake", options)
    with xferkit.Connector(storage="mooncake", mooncake=options, insecure=True) as connector:
        assert connector.save({"a": torch.ones(3)}).result() == {"a": True}
    for insecure in (False, True):
        config = json.dumps({"mooncake": options, "insecure": insecure})
        command = ["-m", "xferkit", "conformance", "mooncake", "--rule=storage.exact-bytes"]
        ran = subprocess.run([sys.executable, *command, "--config", config], capture_output=True)
        assert (ran.returncode == 0) == insecure, ran
        assert (b"insecure" in ran.stdout + ran.stderr) != insecure, ran
"""


def test_every_way_to_open_it_needs_insecure():
    with contextlib.closing(Network()) as here, contextlib.closing(Network()) as there:
        here.join(there, "10.9.0.1", "10.9.0.2")
        command = ["nsenter", f"--net={here.path}", sys.executable, "-c", PROGRAM]
        subprocess.run(command, check=True, cwd=ROOT, timeout=240)
