"""The far side of the rings, and the levers that tests have on it.

Requests always run asynchronously and out of order. With a seed (`daemon.reset(seed)`, or the
variable HF3FS_STANDIN_SEED) they also meet early EAGAIN, delays, short counts and errors.
"""

import collections
import errno
import itertools
import os
import random
import threading
import time
from pathlib import Path

CHUNK = 512 << 10
STALE = 0xEE


class Misuse(AssertionError):
    """A use of the binding that would corrupt memory or data on real 3FS."""


class Request:
    def __init__(self, ring, piece, file, position, userdata):
        self.ring, self.piece, self.file = ring, piece, file
        self.position, self.userdata = position, userdata
        # The daemon has a mapping of its own, which outlives the client's.
        self.memory = piece.mapping.view[piece.base_off : piece.base_off + piece.size]
        self.due = 0.0


class Daemon:
    def __init__(self):
        self._start()
        self.reset(os.environ.get("HF3FS_STANDIN_SEED"))
        os.register_at_fork(after_in_child=self._start)

    def _start(self):
        self._changed = threading.Condition()
        self._queue = []
        self._thread = None
        self.generation = 0
        # Descriptor numbers that are registered. As on 3FS, closing one does not remove it.
        self.files = {}

    def reset(self, seed=None):
        with self._changed:
            self._faulty = seed is not None
            self._random = random.Random(str(seed))
            self._streaks = collections.Counter()
            self.seen = collections.Counter()
            self.misuses = []
            # Called with each request. `hold` keeps it back; `fail` gives its errno, or None.
            self._hold = self.fail = lambda request: None
            self._changed.notify_all()

    def hold(self, which=lambda request: True):
        """Keeps requests from running until `release`, so that they complete after any timeout."""
        with self._changed:
            self._hold = which
            self._changed.notify_all()

    def release(self):
        self.hold(lambda request: False)

    @property
    def queued(self):
        return len(self._queue)

    def restart(self, mount):
        """As if the daemon died and came back: old rings go silent, and old memory is forgotten."""
        with self._changed:
            self.generation += 1
            for request in self._queue:
                request.file.flying.discard(request)
            self._queue.clear()
            for link in Path(mount, "3fs-virt/iovs").iterdir():
                link.unlink()

    def misuse(self, what):
        self.misuses.append(what)
        raise Misuse(what)

    def chance(self, fault, odds):
        happens = self._faulty and self._random.random() < odds
        self.seen[fault] += happens
        return happens

    def accept(self, requests):
        with self._changed:
            for request in requests:
                if request.ring.generation != self.generation:
                    request.file.flying.discard(request)
                    continue
                if self.chance("late", 0.03):
                    request.due = time.monotonic() + self._random.uniform(0.001, 0.01)
                self._queue.append(request)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="3fs-daemon", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _serve(self):
        while True:
            self._run(self._next_job())

    def _next_job(self):
        with self._changed:
            while True:
                now = time.monotonic()
                free = [request for request in self._queue if not self._hold(request)]
                if job := [request for request in free if request.due <= now]:
                    taken = set(job)
                    self._queue = [request for request in self._queue if request not in taken]
                    self._random.shuffle(job)
                    return job
                self._changed.wait(0.001 if free else None)

    def _run(self, job):
        overlapping = _overlapping_reads(job)
        for request in job:
            try:
                result = -errno.EINVAL if request in overlapping else self._execute(request)
            except OSError as error:
                result = -error.errno
            self.seen["read" if request.ring.reading else "write"] += 1
            request.file.flying.discard(request)
            request.ring.complete(request, result)

    def _execute(self, request):
        memory, fd, position = request.memory, request.file.fd, request.position
        if not os.path.lexists(request.piece.mapping.link):
            return -errno.EINVAL
        # Chance alone never fails the same bytes three times running, so a retry can succeed.
        place = (request.file, position)
        streak = self._streaks.pop(place, 0)
        code = self.fail(request)
        if not code and streak < 2 and self.chance("error", 0.1):
            self._streaks[place] = streak + 1
            code = self._random.choice([errno.EIO, errno.ETIMEDOUT, errno.EREMOTEIO])
        if len(memory) > 1 and (code or self.chance("short", 0.15)):
            memory = memory[: self._random.randrange(1, len(memory))]
        if not request.ring.reading:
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
    reads = [request for request in job if request.ring.reading]
    reads.sort(key=lambda request: (request.piece.mapping.link, request.piece.base_off))
    found = set()
    for a, b in itertools.pairwise(reads):
        if (
            a.piece.mapping is b.piece.mapping
            and a.piece.base_off + a.piece.size > b.piece.base_off
        ):
            found |= {a, b}
    return found


daemon = Daemon()
