"""One process under test. All four work out the same schedule of pushes from the clock."""

import contextlib
import gc
import logging
import logging.handlers
import os
import queue
import random
import signal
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
# Values of three records. All workers save the first few, and each has one more to itself.
_LARGE_KEYS, _LARGE_WORDS = ("large 0", "large 1"), 1_100_000
_NOISE = np.random.default_rng(0).integers(1 << 62, size=_LARGE_WORDS, dtype=np.int64)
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
        options = (
            {"mooncake": {"protocol": "tcp"}, "insecure": True} if transport == "mooncake" else {}
        )
        self.store = xferkit.Connector(**storage, tier_rest=0.5, **common)
        self.near = xferkit.Connector(transport="shm", listen=address_of(number, True), **common)
        self.far = xferkit.Connector(
            transport=transport, listen=address_of(number, False), **options, **common
        )
        self.counts = Counter()
        self.age, self.was_busy = 0, True
        self.pending = []
        # Destinations of finished calls, poisoned again. Nothing may write to them.
        self.watched = deque()
        # For this worker's own key: the last save, and the oldest version that may be current.
        self.own_save, self.own_version = None, 0
        self.forked = []

    def run(self, pipe):
        working = True
        while True:
            tick = int((time.monotonic() - self.epoch) / TICK) + 1
            time.sleep(max(self.epoch + tick * TICK - time.monotonic(), 0))
            self.age += 1
            while pipe.poll():
                if (order := pipe.recv()) in ("work", "rest"):
                    working = order == "work"
                else:
                    getattr(self, order)()
                    self.counts[order] += 1
            assert _errors.empty(), _errors.get().getMessage()
            self.collect()
            if working:
                self.push_and_receive(tick)
                self.use_store(random.Random(f"{self.seed} store {tick} {self.number}"))
                self.use_large_values(tick, random.Random(f"{self.seed} {tick} {self.number}"))
            self.forked = [pid for pid in self.forked if not os.waitpid(pid, os.WNOHANG)[0]]
            stats = [one.stats() for one in (self.store, self.near, self.far)]
            held = sum(one["pool_used_bytes"] + one["quarantined_bytes"] for one in stats)
            names = ("corrupt", "expiries", "retirements")
            counts = self.counts + Counter({n: sum(one.get(n, 0) for one in stats) for n in names})
            busy = working or held or len(self.pending) or len(self.watched) or len(self.forked)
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
        value, to = content(id, tick, words), address_of(partner, near)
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

    def use_large_values(self, tick, dice):
        """A save of the worker's own key starts when the last one has ended, however it ended."""
        roll, own = dice.random(), f"own {self.number}"
        if self.own_save and self.own_save[0].done():
            future, version = self.own_save
            self.own_save = None
            if not future.cancelled() and not future.exception() and future.result()[own]:
                self.own_version = version
        if roll < 0.1:
            key = dice.choice(_LARGE_KEYS)
            future = self.store.save({key: content(key, tick, _LARGE_WORDS)})
            self.track("save", future, _check_saved)
        elif roll < 0.2:
            future = self.load(dice.choice(_LARGE_KEYS), _LARGE_WORDS, poison(_LARGE_WORDS))
        elif roll < 0.3 and not self.own_save:
            future = self.store.save({own: content(own, tick, _LARGE_WORDS)})
            self.own_save = future, tick
            self.track("save", future, _check_saved)
        elif 0.3 <= roll < 0.4:
            future = self.load(own, _LARGE_WORDS, None, oldest=self.own_version)
        else:
            return
        if dice.random() < 0.1:
            future.add_done_callback(lambda _: time.sleep(1.5 * TIMEOUT))
        elif dice.random() < 0.3:
            time.sleep(dice.random() ** 2 * 0.02)
            future.cancel()

    # The supervisor's orders.

    def fork(self):
        """The child holds a copy of every descriptor and lock for a while."""
        if not (pid := os.fork()):
            time.sleep(2 * TIMEOUT)
            os._exit(0)
        self.forked.append(pid)

    def interrupt(self):
        """Ctrl-C strikes somewhere in a run of calls."""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        values = {"interrupted": content("interrupted", 0, 512)}
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.05))
            while True:
                with contextlib.suppress(xferkit.TransferError):
                    self.store.save(values).result()
                    self.store.load(values).result()

    def oversize(self):
        value = torch.zeros(1, dtype=torch.uint8).expand(60 << 20)

        def check(saved):
            assert saved == {"oversized": False}, "a value larger than every tier was saved"

        self.track("oversized save", self.store.save({"oversized": value}), check)

    def heal(self):
        """With no fault and no other work, one save makes any key loadable."""
        for key in _LARGE_KEYS:
            for _ in range(10):
                failures, tiers = (self.store.stats()[name] for name in ("failures", "plugins"))
                self.store.load([key]).result()  # Only a load can find damage.
                values = {key: content(key, 0, _LARGE_WORDS)}
                saved = self.store.save(values, overwrite=False).result()
                found, stats = self.store.load([key]).result(), self.store.stats()
                # A busy machine can make a tier run out of time, and that is a fault too.
                if stats["failures"] == failures and all(t.get("up", 1) for t in tiers.values()):
                    break
                time.sleep(TIMEOUT / 2)
            assert saved[key] and key in found, f"{key} is a miss after a save: {stats}"
            assert holds(found[key], key, _LARGE_WORDS), f"{key} has a wrong byte"

    def load(self, key, words, into, oldest=0):
        def check(found):
            if key not in found:
                assert into is None or into.nbytes > 4 << 20 or untouched(into), "a miss wrote"
                return "missed"
            assert holds(found[key], key, words), f"{key} has a wrong byte"
            assert found[key][0] >= oldest, f"{key} is older than a save that had ended"
            self.counts["bytes checked"] += 8 * words

        future = self.store.load([key], None if into is None else {key: into})
        self.track("load", future, check, into)
        return future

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


def address_of(number, near):
    return f"{world.HOSTS[number // 2]}:{7400 + 10 * near + number}"
