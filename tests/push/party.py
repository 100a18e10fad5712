"""One side of a push, as a test drives it in another process."""

import concurrent.futures
import gc
import itertools
import os
import signal
import socket
import threading
import time
from typing import NamedTuple

import psutil
import torch

from tests.support import eventually, pattern, poisoned
from xferkit import Connector, PagedCache
from xferkit.push.driver import writer
from xferkit.push.protocol import messages

PROTOCOL = os.environ.get("XFERKIT_TEST_MOONCAKE_PROTOCOL", "tcp")
# Seconds that only a fault makes a test wait.
PATIENCE = int(os.environ.get("XFERKIT_TEST_PATIENCE", 60))
# No deadline passes by itself in a test with this timeout. `Clock.skip` passes it.
TIMEOUT = 200
MIB = 1 << 20
# Held while a call of the test's is served, so that the process never freezes before its answer.
answering = threading.Lock()


class Clock:
    """Stands in for `time.monotonic`."""

    def __init__(self):
        self._real, self._ahead = time.monotonic, 0

    def __call__(self):
        return self._real() + self._ahead

    def skip(self, seconds=TIMEOUT + 1):
        self._ahead += seconds


class Sample(NamedTuple):
    """A value that every process can make for itself."""

    shape: tuple
    dtype: torch.dtype = torch.uint8
    seed: int = 0
    form: str = "contiguous"

    def expected(self):
        return pattern(self.shape, self.dtype, self.seed)

    def lay_out(self, packed, order):
        """Gives a value that packs as `packed`, and the tensor that it is a part of."""
        if self.form == "blocks":
            layers, count, *page = self.shape
            whole = poisoned((layers, 2 * count + 1, 2, *page), self.dtype)
            ids = torch.randperm(2 * count + 1, generator=torch.Generator().manual_seed(order))
            for at, block in enumerate(ids[:count].tolist()):
                whole[:, block, 1] = packed[:, at]
            return PagedCache(list(whole[:, :, 1])).blocks(ids[:count]), whole
        if self.form == "transposed":
            whole = poisoned(self.shape[::-1], self.dtype)
            return whole.permute(*reversed(range(whole.dim()))).copy_(packed), whole
        if self.form == "sliced":
            whole = poisoned((*self.shape, 3), self.dtype)
            return whole[..., 1].copy_(packed), whole
        return packed, packed


def same(a, b):
    """For contiguous tensors, of any dtype: torch cannot even copy some."""
    flat = (one.reshape(-1).view(torch.uint8) for one in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and (not a.numel() or torch.equal(*flat))


def sized(nbytes, seed=0):
    return Sample((nbytes,), seed=seed)


def resources():
    gc.collect()
    own = psutil.Process()
    return {"threads": own.num_threads(), "descriptors": own.num_fds()}


class Party:
    def __init__(self):
        time.monotonic = self._clock = Clock()
        messages.MAX_ENCLOSED_BYTES = -1  # These tests are of transports, so every value takes one.
        self._futures = {}
        self._checks = {}
        self._tickets = {}

    def run(self, function, *arguments):
        return function(*arguments)

    def setenv(self, **variables):
        os.environ.update(variables)

    def skip(self, *seconds):
        self._clock.skip(*seconds)

    def open(self, **config):
        self._transport = config["transport"]
        self._connector = Connector(**config)
        return self._connector.address if "listen" in config else None

    def refusal(self, **config):
        try:
            Connector(**config).close()
        except Exception as error:
            return error
        raise AssertionError("the connector opened")

    def close(self):
        self._connector.close()

    def stats(self):
        return self._connector.stats()

    def descriptor(self):
        return self._connector._transport().receiver._table.arenas.current.descriptor

    def resources(self):
        return resources()

    def push(self, id, sample, to):
        value, _ = sample.lay_out(sample.expected(), order=1)
        self._futures[id] = self._connector.push(id, value, to=to)

    def push_many(self, ids, nbytes, to):
        value = sized(nbytes).expected()
        self._futures |= {id: self._connector.push(id, value, to=to) for id in ids}

    def reserve(self, ids, nbytes, to):
        for id in ids:
            self._tickets[id] = self._connector.reserve(id, [nbytes], torch.uint8, to=to)
            self._futures[id] = self._tickets[id].future

    def cancel(self, ids):
        return [self._futures[id].cancel() for id in ids]

    def receive(self, id, sample, *, into=False):
        if into:
            destination, whole = sample.lay_out(poisoned(sample.shape, sample.dtype), order=2)
            self._checks[id] = lambda _: same(whole, sample.lay_out(sample.expected(), order=2)[1])
        else:
            destination = None
            self._checks[id] = lambda value: same(value, sample.expected())
        self._futures[id] = self._connector.receive(id, destination)

    def error(self, id):
        """Waits for a push or a receive. If a receive gives None, its bytes were exact."""
        error = self._futures[id].exception(PATIENCE)
        if error is None and id in self._checks:
            assert self._checks.pop(id)(self._futures[id].result()), f"{id} has wrong bytes"
        return error

    def errors(self, ids):
        concurrent.futures.wait([self._futures[id] for id in ids], PATIENCE)
        return [self._futures[id].exception(0) for id in ids]

    def await_writers(self):
        """Waits until no write is under way."""
        sender = self._connector._transport()._sender
        if PROTOCOL == "rdma":  # A write to an engine that is gone stalls until its deadline.
            time.sleep(5)
            self.skip()
        eventually(lambda: not any(peer.deliveries for peer in [*sender._table.peers.values()]))
        eventually(lambda: not any(writer.stopped for writer in sender._unreleased), PATIENCE)

    def awaits_an_answer(self):
        return any(
            peer._unanswered_since for peer in self._connector._transport()._sender._peers.values()
        )

    def freeze_mid_write(self):
        """The next write stops this whole process when some of its bytes have left. When the
        process continues, so does the write."""
        if self._transport == "tcp":
            once(socket.socket, "sendmsg", _send_half_and_stop)
        elif self._transport == "shm":
            once(writer, "_copy", _copy_and_stop)
        else:
            from xferkit_plugins.mooncake.transport import MooncakeTransport

            once(MooncakeTransport, "write", _write_half_and_stop)


def once(owner, name, replacement):
    """The next call goes to `replacement`, with the real function before its arguments."""
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments):
        return real(*arguments) if next(calls) else replacement(real, *arguments)

    setattr(owner, name, call)


def stop():
    with answering:
        signal.raise_signal(signal.SIGSTOP)


def _send_half_and_stop(sendmsg, stream, views, *rest):
    sent = sendmsg(stream, [views[0], views[1][: len(views[1]) // 2]], *rest)
    stop()
    return sent


def _copy_and_stop(copy, piece):
    copy(type(piece)(piece.value, piece.start, piece.slot.cut(0, piece.slot.nbytes // 2)))
    stop()
    return copy(piece)


def _write_half_and_stop(write, transport, extents):
    first = extents[0]
    write(transport, [type(first)(first.source.cut(0, first.source.nbytes // 2), first.offset)])
    stop()
    return write(transport, extents)
