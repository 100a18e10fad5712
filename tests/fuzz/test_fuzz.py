import importlib
import re
import subprocess
import sys

import pytest

from tests.fuzz import PARSERS


@pytest.mark.parametrize("parser", PARSERS)
def test_every_seed_and_earlier_finding_passes(parser):
    target = importlib.import_module(f"tests.fuzz.{parser}")
    for seed in target.SEEDS:
        target.check(seed)


@pytest.mark.system
@pytest.mark.parametrize("parser", PARSERS)
def test_a_short_fuzzing_run_finds_nothing(parser, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.fuzz", parser, "--seconds=3", f"--work={tmp_path}"]
    ran = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, errors="replace", timeout=200
    )
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    # Coverage shows that xferkit was instrumented, and that inputs reached it.
    assert int(re.search(r"DONE +cov: (\d+)", ran.stderr)[1]) > 30
