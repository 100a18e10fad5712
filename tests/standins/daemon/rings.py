"""The far side of 3FS's I/O rings, and the memory that clients have registered for them.

A ring is a socket here. Its requests run asynchronously and out of order, and once accepted they
run even if their client has died.
"""

import collections
import contextlib
import errno
import itertools
import json
import mmap
import os
import random
import selectors
import socket
from typing import NamedTuple

CHUNK = 512 << 10
STALE = 0xEE


class Memory(NamedTuple):
    view: memoryview
    thread: int


class Request:
    """`fields` are ring, index, reading, memory, offset, nbytes, node and position."""

    def __init__(self, connection, fields, memory, fd):
        self.connection, self.fields, self.memory, self.fd = connection, fields, memory, fd
        vars(self).update({key: value for key, value in fields.items() if key != "memory"})

    def matches(self, wanted):
        return wanted is not None and wanted.items() <= self.fields.items()


class Rings:
    def __init__(self, scratch, levers, timers, selector):
        self.address = f"{scratch}/rings"
        self.files = None
        self._levers, self._timers, self._selector = levers, timers, selector
        self._memory = {}
        self._held = []
        self._seed, self._random = None, random.Random(0)
        self._streaks, self._seen = collections.Counter(), collections.Counter()
        self._misuses = []
        self._requests = collections.deque(maxlen=256)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(256)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def state(self):
        return {
            "registered": {name: len(memory.view) for name, memory in self._memory.items()},
            "held": [request.fields for request in self._held],
            "requests": list(self._requests),
            "seen": self._seen,
            "misuses": self._misuses,
        }

    def register(self, name, target, thread):
        # 3FS opens it with shm_open, which takes no link and nothing outside /dev/shm.
        if os.path.dirname(target) != "/dev/shm":
            raise OSError(errno.EACCES, "not shared memory")
        with open(os.open(target, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            self._memory[name] = Memory(memoryview(mmap.mmap(file.fileno(), 0)), thread)

    def deregister(self, name):
        self._memory.pop(name, None)

    def registered_by(self, thread):
        return [name for name, memory in self._memory.items() if memory.thread == thread]

    def resume(self):
        if self._seed != self._levers.seed:
            self._seed, self._random = self._levers.seed, random.Random(self._levers.seed)
        held, self._held = self._held, []
        self._run(held)

    def _chance(self, fault, odds):
        happens = self._seed is not None and self._random.random() < odds
        self._seen[fault] += happens
        return happens

    def _accept(self):
        connection, unread = self._listener.accept()[0], bytearray()
        self._selector.register(
            connection, selectors.EVENT_READ, lambda: self._receive(connection, unread)
        )
        _send(connection, {"seed": self._seed and f"{self._seed}/{self._random.random()}"})

    def _receive(self, connection, unread):
        data = b""
        with contextlib.suppress(ConnectionError):
            data = connection.recv(1 << 20)
        if not data:
            self._selector.unregister(connection)
            connection.close()
        *lines, unread[:] = (unread + data).split(b"\n")
        job = []
        for message in map(json.loads, lines):
            if "misuse" in message:
                self._misuses.append(message["misuse"])
            elif "fault" in message:
                self._seen[message["fault"]] += 1
            elif self._chance("late", 0.03):
                late = [self._admit(connection, message)]
                self._timers.enter(self._random.uniform(0.001, 0.01), 0, self._run, [late])
            else:
                job.append(self._admit(connection, message))
        self._run(job)

    def _admit(self, connection, fields):
        """From here on the request holds the memory and the file, whatever its client does."""
        self._requests.append(fields)
        fd = None
        with contextlib.suppress(OSError):
            fd = os.open(self.files.path(fields["node"]), os.O_RDWR)
        return Request(connection, fields, self._memory.get(fields["memory"]), fd)

    def _run(self, requests):
        self._held += [request for request in requests if request.matches(self._levers.hold)]
        job = [request for request in requests if not request.matches(self._levers.hold)]
        self._random.shuffle(job)
        overlapping = _overlapping_reads(job)
        for request in job:
            try:
                result = -errno.EINVAL if request in overlapping else self._execute(request)
            except OSError as error:
                result = -error.errno
            if request.fd is not None:
                os.close(request.fd)
            _send(request.connection, {"index": request.index, "result": result})

    def _execute(self, request):
        levers, fd, position = self._levers, request.fd, request.position
        if fd is None or request.memory is None:
            return -errno.EBADF if fd is None else -errno.EINVAL
        if levers.unregistrable and len(request.memory.view) >= levers.unregistrable:
            return -errno.EACCES
        memory = request.memory.view[request.offset : request.offset + request.nbytes]
        # Chance alone never fails the same bytes three times running, so a retry can succeed.
        place = (request.node, position)
        streak = self._streaks.pop(place, 0)
        code = request.matches(levers.fail) and levers.errno
        if not code and streak < 2 and self._chance("error", 0.1):
            self._streaks[place] = streak + 1
            code = self._random.choice([errno.EIO, errno.ETIMEDOUT, errno.EREMOTEIO])
        if len(memory) > 1 and (code or self._chance("short", 0.15)):
            memory = memory[: self._random.randrange(1, len(memory))]
        if not request.reading:
            self.files.written.add(request.node)
            # Chunks land one by one, in any order, and some do even if the write fails.
            starts = list(range(0, len(memory), CHUNK))
            for at in self._random.sample(starts, len(starts)):
                os.pwrite(fd, memory[at : at + CHUNK], position + at)
            return -code if code else len(memory)
        if code:
            memory[:] = bytes([STALE]) * len(memory)
            return -code
        size = _before_last_hole(fd, position, len(memory))
        return os.preadv(fd, [memory[:size]], position) if size else 0


def _send(connection, message):
    with contextlib.suppress(OSError):  # The client has gone.
        connection.sendall(json.dumps(message).encode() + b"\n")


def _before_last_hole(fd, position, nbytes):
    """A hole before data reads as zeros. One at the end cuts the read short, whatever the length
    of the file."""
    end, stop = position, position + nbytes
    try:
        while end < stop and (data := os.lseek(fd, end, os.SEEK_DATA)) < stop:
            end = os.lseek(fd, data, os.SEEK_HOLE)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    return min(end, stop) - position


def _overlapping_reads(job):
    reads = [request for request in job if request.reading]
    reads.sort(key=lambda request: (request.fields["memory"], request.offset))
    found = set()
    for a, b in itertools.pairwise(reads):
        if a.memory is b.memory and a.offset + a.nbytes > b.offset:
            found |= {a, b}
    return found
