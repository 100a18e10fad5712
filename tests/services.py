"""What the tests of shared stores run against: a 3FS mount, and a Mooncake master."""

import contextlib
import ctypes
import functools
import importlib
import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import eventually
from xferkit.cli import main

STANDINS = Path(__file__).parent / "standins"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_standin_modules = {}


def make_mount(folder):
    (folder / "3fs-virt" / "iovs").mkdir(parents=True)
    return folder


@contextlib.contextmanager
def standin(monkeypatch):
    """Makes the stand-in importable here and in child processes, and gives its daemon."""
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setenv("PYTHONPATH", str(STANDINS), prepend=os.pathsep)
    real = _take_binding()
    sys.modules.update(_standin_modules)
    daemon = importlib.import_module("hf3fs_fuse.daemon").daemon
    daemon.reset()
    try:
        yield daemon
    finally:
        daemon.release()
        _standin_modules.update(_take_binding())
        sys.modules.update(real)
    assert daemon.misuses == []


def _take_binding():
    names = [name for name in sys.modules if name.partition(".")[0] == "hf3fs_fuse"]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def loopback_only():
    """Moves this thread, and all that it starts, to a network with nothing but loopback. Mooncake
    listens on every interface."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        _checked(_libc.setns(_private_network(), _CLONE_NEWNET))
        yield
    finally:
        _checked(_libc.setns(home, _CLONE_NEWNET))
        os.close(home)


@functools.cache
def _private_network():
    # One for the whole run, since Mooncake keeps the threads that its first client started.
    _checked(_libc.unshare(_CLONE_NEWNET))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace; this needs root")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Master:
    """`mooncake_master`, and processes that give it memory."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.options = {"protocol": "tcp", "master": self.address}
        self._processes = []
        self.start()

    def start(self):
        self.process = self._spawn(
            "mooncake_master",
            "--rpc_address=127.0.0.1",
            f"--rpc_port={self.port}",
            "--metrics_host=127.0.0.1",
            f"--metrics_port={free_port()}",
        )
        eventually(lambda: listens(self.process, self.port), timeout=120)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def add_memory(self, nbytes):
        """Starts a `mooncake_client`, and waits until the master has its memory."""
        holder = self._spawn(
            "mooncake_client",
            f"--master_server_address={self.address}",
            "--metadata_server=P2PHANDSHAKE",
            "--host=127.0.0.1",
            f"--port={(port := free_port())}",
            f"--global_segment_size={nbytes}",
        )
        eventually(lambda: listens(holder, port), timeout=120)
        return holder

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, program, *arguments):
        command = [Path(sysconfig.get_path("scripts"), program), *arguments]
        self._processes.append(subprocess.Popen(command))
        return self._processes[-1]


def listens(process, port):
    assert process.poll() is None, f"{process.args[0]} has ended"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def first_block(page, language):
    """The first example in that language on a page of the manual."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.search(rf"```{language}\n(.*?)```", text, re.S)[1]


def benchmark_cases(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--size=4MiB", "--rounds=1", "--json"]) == 0
    return {figure["case"] for figure in json.loads(capsys.readouterr().out)}
