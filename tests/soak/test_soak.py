import json
import subprocess
import sys

import pytest


@pytest.mark.system
def test_a_short_soak_shows_no_wrong_byte_hang_or_leak(pytestconfig):
    command = [sys.executable, "-m", "tests.soak", "--seconds=18", "--faults=20"]
    ran = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=280
    )
    assert ran.returncode == 0, ran.stderr[-5000:]
    report = json.loads(ran.stdout)
    assert sum(report["faults"].values()) == 20 and len(report["faults"]) == 10
    calls = report["calls"]
    assert calls["bytes checked"] > 50 << 20
    # The faults were felt.
    assert any(name.endswith("failed") for name in calls) and calls["expiries"]
