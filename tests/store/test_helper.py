"""Storage plugins in helper processes."""

import errno
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

import xferkit
from tests.store.model.driver import is_running
from tests.store.tiers import holds, tier
from tests.support import eventually, pattern, poisoned, same

VALUES = {"small": pattern([7]), "several parts": pattern([3 << 20], seed=3)}


@pytest.fixture(params=["file", "memory+file"])
def connect_file(request, connect, root):
    """The store holds `VALUES`, and the hub does not."""
    connect("file", file={"path": root}, helpers=False).save(VALUES).result()
    storage = request.param.split("+")
    return lambda **config: connect(storage, file={"path": root}, pool_size="16MiB", **config)


def helper_of(connector):
    return psutil.Process(tier(connector, "file")["helper_pid"])


def test_a_helpers_death_is_a_miss_and_a_restart(connect_file):
    connector, into = connect_file(), {"small": poisoned([7])}
    (helper := helper_of(connector)).suspend()
    load = connector.load(["small"], into)
    helper.kill()
    assert load.result() == {} and same(into["small"], poisoned([7]))
    assert tier(connector, "file")["failures"]
    eventually(lambda: holds(connector, VALUES))
    assert helper_of(connector) != helper and not psutil.pid_exists(helper.pid)
    eventually(lambda: connector.stats()["pool_used_bytes"] == 0)


def test_a_helper_that_stays_stuck_is_replaced(connect_file):
    connector = connect_file(tier_timeout=0.2, timeout=2)
    (helper := helper_of(connector)).suspend()
    assert connector.load(["small"]).result() == {}
    eventually(lambda: not is_running(helper))
    eventually(lambda: holds(connector, VALUES), timeout=120)
    eventually(lambda: connector.stats()["quarantined_bytes"] == 0)


def test_a_helper_that_cannot_be_replaced_for_a_while_costs_only_hits(connect_file):
    connector = connect_file(tier_timeout=0.2, timeout=2)
    helper_of(connector).suspend()
    no_descriptors = OSError(errno.EMFILE, "Too many open files")
    with mock.patch.object(socket, "socketpair", side_effect=no_descriptors) as socketpair:
        eventually(lambda: connector.load(["small"]).result() == {} and socketpair.call_count > 1)
    eventually(lambda: holds(connector, VALUES), timeout=120)


def test_a_helper_loads_neither_torch_nor_numpy_and_ends_with_its_connector(connect_file):
    connector = connect_file()
    assert holds(connector, VALUES) and all(connector.save(VALUES).result().values())
    helper = helper_of(connector)
    libraries = Path(f"/proc/{helper.pid}/maps").read_text()
    assert "xxhash" in libraries and "libtorch" not in libraries and "numpy" not in libraries
    connector.close()
    assert not psutil.pid_exists(helper.pid)


def test_a_helper_dies_with_its_owner_even_if_it_is_stopped_and_a_fork_lives_on(root):
    program = """
import os, sys, xferkit
connector = xferkit.Connector(file={"path": sys.argv[1]})
if not os.fork():
    print(sys.stdin.readline(), flush=True)
else:
    print(connector.stats()["plugins"]["file"]["helper_pid"], flush=True)
    os.wait()
os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, root], **pipes) as owner:
        helper = psutil.Process(int(owner.stdout.readline()))
        os.kill(helper.pid, signal.SIGSTOP)
        owner.kill()
        eventually(lambda: not is_running(helper))
        assert owner.communicate("still here\n")[0].strip() == "still here"


def test_whatever_a_plugin_reports_reaches_its_owner(install):
    install("odd", "tests.store.odd_plugin")
    with xferkit.Connector(storage="odd", pool_size="8MiB") as connector:
        assert connector.locate(["a"]).result(30) == [None]
        assert tier(connector, "odd")["connected"] is True


def test_a_helper_that_dies_between_calls_costs_no_miss_and_keeps_its_capacity(connect, root):
    connector = connect("file", file={"path": root, "capacity": "4MiB"}, tier_rest=600)
    small = {"small": VALUES["small"]}
    connector.save(small).result()
    (helper := helper_of(connector)).kill()
    eventually(lambda: not psutil.pid_exists(helper.pid))
    load = connector.load(small)
    assert connector.save({"large": pattern([3 << 20])}).result() == {"large": False}
    assert list(load.result()) == ["small"] and holds(connector, small)
