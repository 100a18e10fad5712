import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", [[], ["bench"]])
def test_help_does_not_import_torch(command):
    flags = ["-X", "importtime", "-m", "xferkit", *command, "--help"]
    ran = subprocess.run([sys.executable, *flags], capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0 and "usage: xferkit" in ran.stdout
    assert "xferkit.tools.cli" in imported and not imported & {"torch", "numpy"}
