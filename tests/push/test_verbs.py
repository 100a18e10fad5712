"""The Mooncake tests again, over the kernel's Soft-RoCE device in a QEMU guest."""

import re
import subprocess
import sys

import pytest

from tests.push.over_verbs import COUNTER, PACKET_BYTES
from tests.push.party import MIB
from tests.push.processes import ROOT

FILES = [f"tests/push/{name}.py" for name in ("over_verbs", "test_mooncake", "test_transports")]
# The device belongs to one network namespace, and it takes bytes even for a frozen process.
CHOICE = "(mooncake or verbs) and not namespace and not spins"


@pytest.mark.system
@pytest.mark.timeout(1300)
def test_the_mooncake_tests_pass_over_real_verbs_and_the_device_carried_the_bytes():
    command = [ROOT / ".ci/with-soft-roce.sh", "sh", "-c", f'"$@" && grep -H . {COUNTER}', "sh"]
    command += ["env", "XFERKIT_TEST_MOONCAKE_PROTOCOL=rdma", "OMP_NUM_THREADS=1"]
    command += [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
    command += ["-m", "system", "-k", CHOICE, *FILES]
    guest = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, errors="replace")
    print(guest.stdout)
    assert guest.returncode == 0
    assert int(re.search(r"(\d+) passed", guest.stdout)[1]) >= 20
    assert int(re.search(r"rcvd_pkts:(\d+)", guest.stdout)[1]) * PACKET_BYTES > 64 * MIB
