"""What the tests of shared stores run against: a 3FS mount, and a Mooncake master."""

import contextlib
import ctypes
import functools
import importlib
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support import eventually

STANDINS = Path(__file__).parents[1] / "standins"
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
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._processes = []
        self.start()

    def start(self):
        self.process = self._spawn(
            Path(sysconfig.get_path("scripts"), "mooncake_master"),
            "--rpc_address=127.0.0.1",
            f"--rpc_port={self.port}",
            "--metrics_host=127.0.0.1",
            f"--metrics_port={free_port()}",
        )
        eventually(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def add_memory(self, nbytes):
        code = (
            "import sys, mooncake.store as m; store = m.MooncakeDistributedStore();"
            f"print(store.setup('127.0.0.1', 'P2PHANDSHAKE', {nbytes}, 0, 'tcp', '',"
            f" '{self.address}'), flush=True); sys.stdin.read()"
        )
        holder = self._spawn(sys.executable, "-c", code)
        assert holder.stdout.readline() == b"0\n"
        return holder

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
        self._log.close()

    def _spawn(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._processes.append(subprocess.Popen(command, **pipes))
        return self._processes[-1]

    def _listens(self):
        assert self.process.poll() is None, "mooncake_master has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
