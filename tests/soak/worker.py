"""One process under test. All four work out the same schedule of pushes from the clock."""

import contextlib
import gc
import logging
import logging.handlers
import queue
import random
import sys
import threading
import time
import traceback
import zlib
from collections import Counter, deque

import numpy as np
import torch

import xferkit
from tests.soak import world
from xferkit.push.protocol import states

TICK = 0.25
TIMEOUT = 2.0
POOL = 16 << 20
# Ages are in ticks that the process ran for, so being frozen is not a hang.
_HANG_TICKS = 160
_KEYS = 80
# In 8-byte words. The largest is stored as two records.
_SIZES = (1, 512, 8191, 8191, 65536, 65536, 200_000, 600_000)
_NOISE = np.random.default_rng(0).integers(1 << 62, size=max(_SIZES), dtype=np.int64)
_POISON = -0x5A5A5A5A5A5A5A5B
_LAYERS, _PAGE = 4, 1024
# Faults from outside are warnings. An error in the log is a fault in xferkit.
_errors = queue.SimpleQueue()


def content(name, version, words):
    """Starts with its version. Every other word depends on that, on the name and on its place."""
    data = _NOISE[:words] ^ (zlib.crc32(name.encode()) << 30 ^ version)
    data[0] = version
    return torch.from_numpy(data)


def holds(tensor, name, words):
    found = tensor.numpy().ravel()
    return np.array_equal(found, content(name, int(found[0]), words).numpy())


def poison(*shape):
    return torch.from_numpy(np.full(shape, _POISON))


def untouched(tensor):
    return bool((tensor.numpy() == _POISON).all())


def main(number, seed, transport, epoch, pipe):
    try:
        world.enter(number // 2)
        # Tombstones would take hours to reach their real bound, and look like a leak until then.
        states.MAX_TOMBSTONES = 128
        logging.disable(logging.WARNING)
        logging.root.addHandler(logging.handlers.QueueHandler(_errors))
        threading.excepthook = lambda hook: logging.error("a thread died", exc_info=hook[:3])
        Worker(number, seed, transport, epoch).run(pipe)
    except BaseException:
        pipe.send({"problem": traceback.format_exc()})


class Worker:
    def __init__(self, number, seed, transport, epoch):
        self.number, self.seed, self.epoch = number, seed, epoch
        common = {"timeout": TIMEOUT, "pool_size": POOL, "secret": "soak"}
        storage = {"storage": "file", "file": {"path": world.STORE, "capacity": "48MiB"}}
        if number < 2:
            storage |= {"storage": ["memory", "file"], "memory": {"capacity": "16MiB"}}
        options = {"mooncake": {"protocol": "tcp"}} if transport == "mooncake" else {}
        self.store = xferkit.Connector(**storage, tier_rest=0.5, **common)
        self.near = xferkit.Connector(transport="shm", listen=_address(number, True), **common)
        self.far = xferkit.Connector(
            transport=transport, listen=_address(number, False), **options, **common
        )
        self.counts = Counter()
        self.age, self.was_busy = 0, True
        self.pending = []
        # Destinations of finished calls, poisoned again. Nothing may write to them.
        self.watched = deque()

    def run(self, pipe):
        working = True
        while True:
            tick = int((time.monotonic() - self.epoch) / TICK) + 1
            time.sleep(max(self.epoch + tick * TICK - time.monotonic(), 0))
            self.age += 1
            while pipe.poll():
                working = pipe.recv()
            assert _errors.empty(), _errors.get().getMessage()
            self.collect()
            if working:
                self.push_and_receive(tick)
                self.use_store(random.Random(f"{self.seed} store {tick} {self.number}"))
            stats = [one.stats() for one in (self.store, self.near, self.far)]
            held = sum(one["pool_used_bytes"] + one["quarantined_bytes"] for one in stats)
            names = ("corrupt", "expiries", "retirements")
            counts = self.counts + Counter({n: sum(one.get(n, 0) for one in stats) for n in names})
            busy = working or held or len(self.pending) or len(self.watched)
            if self.was_busy and not busy:
                gc.collect()
            self.was_busy = busy
            pipe.send({"counts": counts, "busy": busy, "objects": sys.getallocatedblocks()})

    def collect(self):
        pending, self.pending = self.pending, []
        for what, future, began, check, into in pending:
            if not future.done():
                assert self.age - began < _HANG_TICKS, f"a {what} hangs"
                self.pending.append((what, future, began, check, into))
                continue
            if future.cancelled():
                self.counts[f"{what} cancelled"] += 1
            else:
                try:
                    outcome = check(future.result())
                except xferkit.TransferError:
                    outcome = "failed"
                self.counts[f"{what} {outcome or 'ok'}"] += 1
            if into is not None:
                into.numpy().fill(_POISON)
                self.watched.append((self.age, what, into))
        while self.watched and self.age - self.watched[0][0] > 1.5 * TIMEOUT / TICK:
            _, what, into = self.watched.popleft()
            assert untouched(into), f"a {what} wrote to its destination after it had ended"

    def track(self, what, future, check=lambda _: None, into=None):
        self.pending.append((what, future, self.age, check, into))

    def push_and_receive(self, tick):
        partner = self.number ^ (1 + tick % 3)
        near = partner // 2 == self.number // 2
        connector, path = (self.near, "shm") if near else (self.far, f"link {partner % 2}")

        def plan(sender):
            id = f"{self.seed} push {tick} {sender}"
            dice = random.Random(id)
            return id, dice.choice(_SIZES), dice.random(), dice.random()

        id, words, sends, _ = plan(self.number)
        value, to = content(id, tick, words), _address(partner, near)
        if sends < 0.3:
            future = connector.reserve(id, value.shape, value.dtype, to=to).send(value)
        else:
            future = connector.push(id, value, to=to)
        if sends > 0.95:
            future.cancel()
        self.track(f"push {path}", future)

        id, words, _, receives = plan(partner)
        if receives < 0.03:  # Nobody collects it, so it must expire.
            return

        def check(value):
            assert value.shape == (words,) and value[0] == tick, f"{id} is another value"
            assert holds(value, id, words), f"{id} has a wrong byte"
            self.counts["bytes checked"] += value.nbytes

        into = poison(words) if receives < 0.6 else None
        self.track(f"receive {path}", connector.receive(id, into), check, into)

    def use_store(self, dice):
        numbers = dice.sample(range(_KEYS), 2)
        sizes = {f"key {n}": _SIZES[n % len(_SIZES)] for n in numbers}
        version, roll = dice.getrandbits(30), dice.random()
        if roll < 0.35:
            values = {key: content(key, version, words) for key, words in sizes.items()}
            self.track("save", self.store.save(values), _check_saved)
        elif roll < 0.45:
            key = f"blocks {numbers[0] % 8}"
            pages = content(key, version, _LAYERS * 2 * _PAGE).view(_LAYERS, 2, _PAGE)
            blocks = xferkit.PagedCache(list(pages)).blocks([0, 1])
            self.track("save", self.store.save({key: blocks}), _check_saved)
        elif roll < 0.6:
            self.load_blocks(f"blocks {numbers[0] % 8}", dice.sample(range(6), 2))
        elif roll < 0.96:
            for key, words in sizes.items():
                self.load(key, words, poison(words) if dice.random() < 0.5 else None)
        else:
            self.store.contains(sizes)
            with contextlib.suppress(xferkit.TransferError):
                self.store.delete(sizes)

    def load(self, key, words, into):
        def check(found):
            if key not in found:
                assert into is None or into.nbytes > 4 << 20 or untouched(into), "a miss wrote"
                return "missed"
            assert holds(found[key], key, words), f"{key} has a wrong byte"
            self.counts["bytes checked"] += 8 * words

        future = self.store.load([key], None if into is None else {key: into})
        self.track("load", future, check, into)

    def load_blocks(self, key, ids):
        pages = poison(_LAYERS, 6, _PAGE)

        def check(found):
            others = [block for block in range(6) if block not in ids or key not in found]
            assert untouched(pages[:, others]), f"{key} was written to other blocks"
            if key not in found:
                return "missed"
            assert holds(pages[:, ids], key, _LAYERS * 2 * _PAGE), f"{key} has a wrong byte"
            self.counts["bytes checked"] += pages[:, ids].nbytes

        into = {key: xferkit.PagedCache(list(pages)).blocks(ids)}
        self.track("load", self.store.load([key], into), check, pages)


def _check_saved(saved):
    return None if all(saved.values()) else "failed"


def _address(number, near):
    return f"{world.HOSTS[number // 2]}:{7400 + 10 * near + number}"
