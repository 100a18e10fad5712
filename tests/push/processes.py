"""Real processes for tests, forked from one that has imported torch, in any network namespace."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tests.push.party import PATIENCE, Party, answering
from tests.support import eventually

ROOT = Path(__file__).parents[2]
_CLONE_NEWNET = 0x40000000


class Network:
    """A network namespace that has only loopback, until it is joined to another."""

    def __init__(self):
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline() == b"up\n", "making a namespace needs root"
        self.path = f"/proc/{self._keeper.pid}/ns/net"

    def ip(self, command):
        subprocess.run(["nsenter", f"--net={self.path}", "ip", *command.split()], check=True)

    def join(self, other, own_address, other_address):
        self.ip(f"link add name wire type veth peer name wire netns {other._keeper.pid}")
        for network, address in ((self, own_address), (other, other_address)):
            network.ip(f"address add {address}/24 dev wire")
            network.ip("link set wire up")

    def bytes_received(self):
        lines = Path(f"/proc/{self._keeper.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == "wire:")

    def close(self):
        self._keeper.kill()
        self._keeper.communicate()


class Process:
    """Calling a method of `Party` on this calls it in the process."""

    def __init__(self, pipe):
        self._pipe = pipe
        self.system = psutil.Process(self._answer())

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def await_frozen(self):
        eventually(lambda: self.system.status() == psutil.STATUS_STOPPED, PATIENCE)

    def freeze(self):
        self.system.suspend()
        self.await_frozen()

    def thaw(self):
        self.system.resume()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.system.kill()
        eventually(lambda: not self.system.is_running(), PATIENCE)
        self._pipe.close()

    def _call(self, method, *arguments, **keywords):
        self._pipe.send((method, arguments, keywords))
        return self._answer()

    def _answer(self):
        assert self._pipe.poll(2 * PATIENCE), "the process does not answer"
        failure, result = self._pipe.recv()
        assert failure is None, failure
        return result


class Nursery:
    def __init__(self):
        self._door, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", "tests.push.processes"]
            self._process = subprocess.Popen(command, stdin=theirs, cwd=ROOT)

    def fork(self, network=None):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(
                self._door, [network.path.encode() if network else b"-"], [theirs.fileno()]
            )
        return Process(Connection(ours.detach()))

    def close(self):
        self._door.close()
        self._process.wait(PATIENCE)


def _fork_on_request():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    door = socket.socket(fileno=0)
    while (request := socket.recv_fds(door, 4096, 1))[0]:
        network, (pipe,), _, _ = request
        if not os.fork():
            try:
                _serve(Connection(pipe), network)
            finally:
                os._exit(0)
        os.close(pipe)


def _serve(pipe, network):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if network != b"-":
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    party = Party()
    pipe.send((None, os.getpid()))
    while True:
        method, arguments, keywords = pipe.recv()
        try:
            with answering:
                pipe.send((None, getattr(party, method)(*arguments, **keywords)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


if __name__ == "__main__":
    import zmq  # noqa: F401  Each child would pay for it.

    _fork_on_request()
