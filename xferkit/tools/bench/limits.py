"""The physical limits: what memory, a socket and a disk do with nothing in the way.

Each allocates at its first turn, which is a warm-up, so a skipped case costs nothing.
"""

import contextlib
import errno
import functools
import json
import os
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from xferkit.errors import TransferError
from xferkit.staging.regions import ALIGNMENT, Region, aligned
from xferkit.tools.bench.harness import Contender, median_time, require

_DISK_THREADS = 8
_DISK_PIECE = 2 << 20
_PATIENCE = 120


class Limits:
    """Contenders that move `nbytes` in each turn."""

    def __init__(self, nbytes: int, folder: Path) -> None:
        self._nbytes = nbytes
        self._path = folder / "limit.data"
        self._far_end = ThreadPoolExecutor(1, "xferkit-limit")

    def in_memory(self) -> dict[str, Contender]:
        return {"loopback socket": self._stream, "memcpy": self._copy}

    def on_disk(self, *, write: bool) -> dict[str, Contender]:
        """Nothing where the file system refuses direct I/O, since the page cache is no disk."""
        try:
            self._direct(os.pwritev, Region.allocate(ALIGNMENT).view)
        except (TransferError, AttributeError):
            return {}
        finally:
            self._path.unlink(missing_ok=True)
        return {"disk, direct I/O": self._write if write else self._read}

    def round_trip(self, nbytes: int, turns: int) -> dict[str, Contender]:
        def echo(far: socket.socket) -> None:
            while message := far.recv(nbytes):
                far.sendall(message)

        def ask(near: socket.socket) -> None:
            near.sendall(bytes(nbytes))
            _fill(near, memoryview(bytearray(nbytes)))

        def turn() -> float:
            with _connected() as (near, far):
                echoing = self._far_end.submit(echo, far)
                seconds = median_time(lambda: ask(near), turns)
                near.shutdown(socket.SHUT_WR)
                echoing.result()
            return seconds

        return {"loopback socket, one round trip": turn}

    def close(self) -> None:
        self._far_end.shutdown()
        self._path.unlink(missing_ok=True)

    @functools.cached_property
    def _buffers(self) -> tuple[memoryview, memoryview]:
        source, target = (Region.allocate(aligned(self._nbytes)) for _ in range(2))
        source.tensor.view(-1, ALIGNMENT)[:] = source.tensor[:ALIGNMENT].clone().random_()
        return source.view, target.view

    def _copy(self) -> None:
        source, target = map(np.asarray, self._buffers)
        target[:] = source

    def _stream(self) -> float:
        source, target = self._buffers
        with _connected() as (near, far):
            began = time.perf_counter()
            sending = self._far_end.submit(near.sendall, source)
            _fill(far, target)
            sending.result()
            return time.perf_counter() - began

    def _write(self) -> float:
        self._path.unlink(missing_ok=True)  # New blocks, as a new record gets.
        return self._direct(os.pwritev, self._buffers[0])

    def _read(self) -> float:
        if not self._path.exists():
            self._write()
        return self._direct(os.preadv, self._buffers[1])

    def _direct(self, call: Callable[[int, list[memoryview], int], int], data: memoryview) -> float:
        def move(at: int) -> None:
            piece = data[at : at + _DISK_PIECE]
            if call(fd, [piece], at) < len(piece):
                raise OSError(errno.EIO, "it moved only part of a request")

        try:
            with contextlib.ExitStack() as stack:
                fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
                stack.callback(os.close, fd)
                os.posix_fallocate(fd, 0, len(data))  # Writes that extend a file take turns.
                threads = stack.enter_context(ThreadPoolExecutor(_DISK_THREADS, "xferkit-limit"))
                return median_time(lambda: [*threads.map(move, range(0, len(data), _DISK_PIECE))])
        except OSError as error:
            raise TransferError(
                f"direct I/O in {self._path.parent} failed: {error.strerror}. Lower --size, or "
                "change --dir."
            ) from None


def fio(path: Path, direction: str, nbytes: int) -> float:
    """One file, io_uring, direct, 16 requests in flight. fio times its own I/O."""
    command = ["fio", "--name=raw", f"--filename={path.name}", f"--rw={direction}", "--direct=1"]
    command += [
        f"--bs={2 << 20}",
        f"--size={max(nbytes, 2 << 20)}",
        "--ioengine=io_uring",
        "--iodepth=16",
    ]
    # Huge pages, as xferkit's pool has: on ordinary ones direct I/O runs at half the speed.
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    done = subprocess.run(
        [*command, "--output-format=json"],
        cwd=path.parent,
        env=env,
        capture_output=True,
        timeout=600,
    )
    require(not done.returncode, f"fio failed: {done.stderr.decode(errors='replace')[:300]}")
    report = json.loads(done.stdout[done.stdout.index(b"{") :])
    return nbytes / report["jobs"][0][direction]["bw_bytes"]


def fio_works(folder: Path) -> bool:
    """It may be missing, and a container may refuse io_uring."""
    path = folder / "fio.trial"
    try:
        return bool(shutil.which("fio") and fio(path, "read", _DISK_PIECE))
    except TransferError:
        return False
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _connected() -> Iterator[tuple[socket.socket, socket.socket]]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = socket.create_connection(server.getsockname(), _PATIENCE)
        far, _ = server.accept()
    with near, far:
        for end in (near, far):
            # The kernel's own deadlines, since Python's add a poll to every call.
            end.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _PATIENCE, 0))
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield near, far


def _fill(stream: socket.socket, target: memoryview) -> None:
    while target:
        if not (count := stream.recv_into(target, 0, socket.MSG_WAITALL)):
            raise TransferError("the benchmark's own socket was closed")
        target = target[count:]
