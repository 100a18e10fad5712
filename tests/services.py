"""What the tests of shared stores run against: network mounts, and a Mooncake master."""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

from tests.benchmarks.__main__ import main
from tests.support import eventually
from xferkit import Address

STANDINS = Path(__file__).parent / "standins"
_CLONE_NEWNET = 0x40000000
_MNT_DETACH = 2
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_libc = ctypes.CDLL(None, use_errno=True)
_standin_modules = {}


class Mount:
    """One host's mount of a stand-in network file system, whose files are in `backing`. The levers
    are those of `tests/standins/daemon`. It needs root."""

    def __init__(self, backing, point, kind="hf3fs", **levers):
        self.backing, self.point, self._kind, self._levers = backing, point, kind, levers
        self._lock = threading.Lock()
        for folder in (backing, point):
            folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        self._scratch = tempfile.mkdtemp("", "xferkit-test-")
        arguments = [self.backing, self.point, self._scratch, self._kind, json.dumps(self._levers)]
        command = [sys.executable, "-S", STANDINS / "daemon", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, **pipes)
        self.set()

    def set(self, **levers):
        """Gives the daemon's state after the change."""
        with self._lock:
            print(json.dumps(levers), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())

    def __getitem__(self, fact):
        return self.set()[fact]

    def kill(self, *, unmount=True):
        """3FS unmounts when its daemon dies, but a container keeps the dead mount."""
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self._scratch, ignore_errors=True)
        if unmount:
            self.unmount()

    def unmount(self):
        _libc.umount2(bytes(self.point), _MNT_DETACH)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            assert self.process.returncode is not None or self["misuses"] == []
        finally:
            if self.process.returncode is None:
                self.kill()
            self.unmount()


@contextlib.contextmanager
def ended_if_frozen(mount, seconds=60):
    """A call that waits for the mount with the GIL held would stop this whole process for good. So
    another process ends the daemon then, which fails the test."""
    program = f"import os, time; time.sleep({seconds}); os.kill({mount.process.pid}, 9)"
    with subprocess.Popen([sys.executable, "-S", "-c", program]) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


@contextlib.contextmanager
def standin_binding(monkeypatch):
    """Makes the stand-in for `hf3fs_fuse` importable, here and in child processes."""
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setenv("PYTHONPATH", str(STANDINS), prepend=os.pathsep)
    real = _take_binding()
    sys.modules.update(_standin_modules)
    try:
        yield
    finally:
        _standin_modules.update(_take_binding())
        sys.modules.update(real)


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
    with socket.socket() as any_socket:  # As `ip link set lo up`, which a GPU machine may lack.
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace; this needs root")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Master:
    """`mooncake_master`, and processes that give it memory. `flags` are the master's."""

    def __init__(self, *flags, host="127.0.0.1"):
        self.host, self.port, self._flags = host, free_port(), flags
        self.address = str(Address(host, self.port))
        self.options = {"protocol": "tcp", "master": self.address}
        self._processes = []
        self.start()

    def start(self):
        self.process = self.spawn(
            "mooncake_master",
            f"--rpc_address={self.host}",
            f"--rpc_port={self.port}",
            "--metrics_host=127.0.0.1",
            f"--metrics_port={free_port()}",
            *self._flags,
        )
        if "--enable_ha" not in self._flags:  # Of those, only the leader listens.
            eventually(self.is_serving, timeout=120)

    def is_serving(self):
        return listens(self.process, self.port, self.host)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def add_memory(self, nbytes, *flags, master=None, env=None):
        """Starts a `mooncake_client`, and waits until the master has its memory."""
        holder = self.spawn(
            "mooncake_client",
            f"--master_server_address={master or self.address}",
            "--metadata_server=P2PHANDSHAKE",
            "--host=127.0.0.1",
            f"--port={(port := free_port())}",
            f"--global_segment_size={nbytes}",
            *flags,
            env=env,
        )
        eventually(lambda: listens(holder, port), timeout=120)
        return holder

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def spawn(self, program, *arguments, env=None):
        command = [Path(sysconfig.get_path("scripts"), program), *arguments]
        self._processes.append(subprocess.Popen(command, env=os.environ | (env or {})))
        return self._processes[-1]


def listens(process, port, host="127.0.0.1"):
    assert process.poll() is None, f"{process.args[0]} has ended"
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return probe.connect_ex((host, port)) == 0


def first_block(page, language):
    """The first example in that language on a page of the manual."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.search(rf"```{language}\n(.*?)```", text, re.S)[1]


def benchmark_cases(capsys, *arguments):
    assert main([*map(str, arguments), "--size=4MiB", "--rounds=1", "--may-evict", "--json"]) == 0
    return {figure["case"] for figure in json.loads(capsys.readouterr().out)}
