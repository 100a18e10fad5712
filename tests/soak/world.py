"""Two hosts with a slow link between them, and a small disk that they share."""

import contextlib
import ctypes
import os
import socket
import subprocess
from pathlib import Path

HOSTS = ("10.0.0.1", "10.0.0.2")
STORE = Path("/run/disk/store")
_BALLAST = Path("/run/disk/ballast")
_CLONE_NEWNET = 0x40000000


def build():
    assert os.getpid() == 1, "this would change the machine's own mounts and network"
    _run("mount -t tmpfs none /run")
    _run("mount -t tmpfs none /dev/shm")
    _BALLAST.parent.mkdir()
    _run(f"mount -t tmpfs -o size=128m none {_BALLAST.parent}")
    for host in (0, 1):
        _run(f"ip netns add host{host}")
    _run("ip link add name wire netns host0 type veth peer name wire netns host1")
    for host, address in enumerate(HOSTS):
        _run(f"ip -n host{host} address add {address}/24 dev wire")
        _run(f"ip -n host{host} link set lo up")
        # Transfers last long enough for faults to hit them, and take little CPU.
        _run(f"tc -n host{host} qdisc add dev wire root tbf rate 400mbit burst 256k latency 100ms")
        set_link(host, "up")


def enter(host):
    with open(f"/run/netns/host{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def set_link(host, state):
    _run(f"ip -n host{host} link set wire {state}")


def fill_disk():
    with contextlib.suppress(OSError), open(_BALLAST, "ab", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass


def free_disk():
    _BALLAST.unlink(missing_ok=True)


def damage_records(random):
    paths = sorted(STORE.glob("records/*/*.xfk"))
    for path in random.sample(paths, min(len(paths), 3)):
        with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
            at = random.randrange(os.fstat(file.fileno()).st_size)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 0x10]), at)


def flood(host, address):
    """A peer without the secret starts many large messages and ends none. Gives what stops it."""
    # A ZeroMQ greeting and handshake, and most of a message of 1 MB.
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
    ready = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    data = greeting + ready + b"\x02" + (10**6).to_bytes(8, "big") + bytes(900_000)
    name, port = address.split(":")
    connections = contextlib.ExitStack()
    enter(host)
    with contextlib.suppress(OSError):  # It may be cut off, and the worker may be dead or frozen.
        for _ in range(80):
            connections.enter_context(socket.create_connection((name, port), 0.3)).sendall(data)
    return connections.close


def used_bytes(path):
    found = os.statvfs(path)
    return (found.f_blocks - found.f_bfree) * found.f_frsize


def _run(command):
    subprocess.run(command.split(), check=True, timeout=60)
