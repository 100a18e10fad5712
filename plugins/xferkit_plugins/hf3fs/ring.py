"""One I/O ring, and the one thread that may touch it."""

import errno
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from xferkit import Threads, Unavailable
from xferkit_plugins.hf3fs.buffer import Buffer
from xferkit_plugins.hf3fs.mount import Mount

# Nothing can interrupt a wait on the ring, so this bounds how long a new batch sits behind one.
_POLL = timedelta(milliseconds=2)
_SUSPECT_AFTER = 1.0
_RETRIES = 3
_FINAL = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG}


class RingEntry(NamedTuple):
    fd: int
    position: int  # In the file.
    offset: int  # In the buffer.
    nbytes: int


class RingBatch:
    """Each result is None while its request may touch the buffer or the file. Then it is a count of
    bytes, short only if the file has no more, or `-errno`."""

    def __init__(self, buffer: Buffer, requests: Sequence[RingEntry]) -> None:
        self.buffer = buffer
        self.requests = requests
        self.results: list[int | None] = [None] * len(requests)
        self.unsettled = len(requests)
        self.done = threading.Event()
        # Once set, nothing more of the batch is started. What has started cannot be stopped.
        self.abandoned = False

    def settle(self, index: int, result: int) -> None:
        self.results[index] = result
        self.unsettled -= 1
        if not self.unsettled:
            self.done.set()


class _Step(NamedTuple):
    """What is left of a request."""

    batch: RingBatch
    number: int
    moved: int = 0
    failures: int = 0


class IoRing:
    """`canary` is any memory that was registered before the ring was made. The daemon has ended if
    it no longer knows that memory."""

    def __init__(self, mount: Mount, entries: int, canary: Buffer, *, reading: bool) -> None:
        self.requests = self.retries = 0
        # Whether the daemon has ended. Then every batch fails at once.
        self.lost = False
        self._reading = reading
        self._entries = entries
        self._lock = threading.Lock()  # Keeps a batch from being queued behind the end.
        self._closed = False
        self._backlog: deque[_Step] = deque()
        # Only the thread uses the three below. A key is the userdata of a request in flight.
        self._flying: dict[object, _Step] = {}
        self._canary = canary
        self._thread = Threads("hf3fs-ring", 1)
        try:
            # With any depth but 0, a partial batch can wait for ever.
            self._ring = mount.on_own_thread(
                lambda: mount.io.make_ioring(mount.point, entries, for_read=reading, io_depth=0)
            )
        except Exception as error:
            raise Unavailable(
                f"cannot make an I/O ring on {mount.point} ({error})",
                "Check that hf3fs_fuse_main is running, and shares /dev/shm with this process.",
            ) from None

    @property
    def load(self) -> int:
        return len(self._flying) + len(self._backlog)

    def start(self, buffer: Buffer, requests: Sequence[RingEntry]) -> RingBatch:
        batch = RingBatch(buffer, requests)
        with self._lock:
            if requests and not self._closed:
                self.requests += len(requests)
                self._backlog.extend([_Step(batch, number) for number in range(len(requests))])
                self._thread.submit(self._drain)
                return batch
        batch.results = [-errno.ECANCELED] * len(requests)
        batch.done.set()
        return batch

    def check_memory(self, buffer: Buffer, fd: int) -> None:
        """The daemon only logs that it could not register memory with its NIC. A read shows it."""
        batch = self.start(buffer, [RingEntry(fd, 0, 0, 1)])
        batch.done.wait()
        self.requests -= 1
        if batch.results == [-errno.EACCES]:
            raise Unavailable(
                f"hf3fs_fuse_main could not register {buffer.region.nbytes} bytes with its NIC",
                "See its log, and raise its `ulimit -l` (systemd: LimitMEMLOCK=infinity).",
            )

    def close(self, timeout: float) -> None:
        """The thread stays until what is in flight has ended, since nothing else would learn it."""
        with self._lock:
            self._closed = True
            self._thread.submit(self._destroy)
        self._thread.close(timeout)

    def _destroy(self) -> None:
        del self._ring, self._canary

    def _drain(self) -> None:
        heard_at = time.monotonic()
        while self._backlog or self._flying:
            self._prepare()
            if self._reap():
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _SUSPECT_AFTER:
                if self._canary.is_lost():
                    # A dead daemon completes nothing, and touches nothing.
                    self.lost = True
                    self._backlog.extend(self._flying.values())
                    self._flying.clear()
                heard_at = time.monotonic()

    def _prepare(self) -> None:
        before = len(self._flying)
        while self._backlog and len(self._flying) < self._entries:
            batch, number, moved, _ = step = self._backlog.popleft()
            if self.lost or self._closed or batch.abandoned:
                batch.settle(number, -errno.ENOTCONN if self.lost else -errno.ECANCELED)
                continue
            fd, position, offset, nbytes = batch.requests[number]
            piece = batch.buffer.iov[offset + moved : offset + nbytes]
            # The binding leaks the userdata of a refused request, so it must hold nothing.
            token = object()
            try:
                self._ring.prepare(piece, self._reading, fd, position + moved, token)
            except BlockingIOError:
                self._backlog.appendleft(step)
                break
            except OSError as error:
                batch.settle(number, -(error.errno or errno.EIO))
            else:
                self._flying[token] = step
        if len(self._flying) > before:
            self._ring.submit()

    def _reap(self) -> bool:
        if not self._flying:
            if self._backlog:
                time.sleep(_POLL.total_seconds())
            return False
        # The thread wakes once for a whole batch, unless a request is waiting for room.
        batches = {step.batch for step in self._flying.values()}
        wanted = 1 if self._backlog else min(batch.unsettled for batch in batches)
        completions = self._ring.wait(max_results=self._entries, min_results=wanted, timeout=_POLL)
        for completion in completions:
            self._advance(self._flying.pop(completion.userdata), completion.result)
        return bool(completions)

    def _advance(self, step: _Step, result: int) -> None:
        batch, number, moved, failures = step
        if result > 0:
            moved += result
        else:
            failures += 1
        if result == 0 or moved >= batch.requests[number].nbytes:
            batch.settle(number, moved)
        elif failures > _RETRIES or -result in _FINAL:
            batch.settle(number, result)
        else:
            self.retries += 1
            self._backlog.append(_Step(batch, number, moved, 0 if result > 0 else failures))
