"""Starts the workers, injects the faults, and checks between rounds that all has recovered."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.soak import worker, world

_PATIENCE = 90.0
_FROM_OUTSIDE = ("kill", "freeze", "full disk", "link down", "damage", "kill helper", "stranger")
# A worker does these to itself when it is told to.
_FROM_INSIDE = ("fork", "interrupt", "oversize")
FAULTS = (*_FROM_OUTSIDE, *_FROM_INSIDE)
# These are frozen but never killed, so that what they leak adds up.
_VETERANS = (0, 2)
_PATHS = [
    f"{call} {path} ok" for call in ("push", "receive") for path in ("shm", "link 0", "link 1")
]
# Allowed growth after the first round. Pages, threads and connections come as they are needed.
_SLACK = {
    "private MiB": 48,
    "shared MiB": 32,
    "Python objects": 15_000,
    "sockets": 12,
    "other descriptors": 2,
    "/dev/shm MiB": 0,
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.soak.worker", "xferkit.connector"])


class Child:
    def __init__(self, number, *arguments):
        self.number = number
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=worker.main, args=(number, *arguments, theirs))
        self.process.daemon = True
        self.process.start()
        theirs.close()
        self.heard_at = time.monotonic()
        self.counts, self.busy = Counter(), True

    def hear(self):
        try:
            report = self.pipe.recv()
        except EOFError:
            self.process.join(10)
            report = {"problem": f"it died with status {self.process.exitcode}"}
        assert "problem" not in report, f"worker {self.number}: {report['problem']}"
        self.heard_at, self.counts, self.busy = time.monotonic(), report["counts"], report["busy"]
        self.objects = report["objects"]

    def kill(self):
        while self.pipe.poll():
            self.hear()
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def usage(self):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        status = {line.partition(":")[0]: line.split()[1:] for line in lines}
        opened = [os.readlink(one) for one in Path(f"/proc/{self.process.pid}/fd").iterdir()]
        sockets = sum(one.startswith("socket:") for one in opened)
        return {
            "private MiB": int(status["RssAnon"][0]) >> 10,
            "shared MiB": int(status["RssShmem"][0]) >> 10,
            "Python objects": self.objects,
            "sockets": sockets,
            "other descriptors": len(opened) - sockets,
            "/dev/shm MiB": world.used_bytes("/dev/shm") >> 20,
            "threads": int(status["Threads"][0]),
        }


class Supervisor:
    def __init__(self, seed, transport):
        self.epoch = time.monotonic()
        self.arguments = (seed, transport, self.epoch)
        self.dice = random.Random(seed)
        self.children = {}
        self.faults, self.of_the_dead = Counter(), Counter()
        # For each thing that is broken: when to mend it, and how.
        self.broken = {}
        for number in range(4):
            self.start(number)

    def start(self, number):
        self.children[number] = Child(number, *self.arguments)

    def wait(self, until):
        while (now := time.monotonic()) < until:
            for thing in [thing for thing, (due, _) in self.broken.items() if due <= now]:
                self.broken.pop(thing)[1]()
            children = {child.pipe: child for child in self.children.values()}
            for pipe in multiprocessing.connection.wait(children, min(until - now, 0.1)):
                children[pipe].hear()
            for child in children.values():
                assert now - child.heard_at < _PATIENCE, f"worker {child.number} hangs"

    def expect(self, lacking):
        """Waits until `lacking()` is empty."""
        deadline = time.monotonic() + _PATIENCE
        while still := lacking():
            assert time.monotonic() < deadline, f"no recovery: {still}"
            self.wait(time.monotonic() + 0.1)

    def inject(self, kind):
        dice = self.dice
        number = dice.choice((1, 3) if kind == "kill" else range(4))
        # Some end within the timeout, and some outlast both a lease and its quarantine.
        seconds = dice.choice((0.1, 0.4, 1.1, 2.2)) * worker.TIMEOUT
        thing = number if kind in ("kill", "freeze") else kind
        for needed in (thing, number if kind in (*_FROM_INSIDE, "kill helper") else None):
            if needed in self.broken:
                self.broken.pop(needed)[1]()
        # Transfers start on a tick, so this lands among them.
        tick = (time.monotonic() - self.epoch) // worker.TICK + 1
        self.wait(self.epoch + tick * worker.TICK + dice.random() ** 2 * 0.06)
        mend = lambda: None  # noqa: E731
        if kind in _FROM_INSIDE:
            self.children[number].pipe.send(kind)
        elif kind == "kill helper":
            for helper in psutil.Process(self.children[number].process.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()
        elif kind == "stranger":
            mend = world.flood(number // 2, worker.address_of(number, near=False))
        elif kind == "kill":
            self.children[number].kill()
            self.of_the_dead += self.children.pop(number).counts
            mend = functools.partial(self.start, number)
        elif kind == "freeze":
            os.kill(self.children[number].process.pid, signal.SIGSTOP)
            mend = functools.partial(os.kill, self.children[number].process.pid, signal.SIGCONT)
        elif kind == "full disk":
            world.fill_disk()
            mend = world.free_disk
        elif kind == "link down":
            world.set_link(number // 2, "down")
            mend = functools.partial(world.set_link, number // 2, "up")
        else:
            world.damage_records(random.Random(dice.random()))
        self.broken[thing] = (time.monotonic() + seconds, mend)
        self.faults[kind] += 1

    def expect_every_path_to_work(self):
        self.expect(lambda: self.broken)
        before = {child: child.counts for child in self.children.values()}
        self.expect(
            lambda: [
                (child.number, path)
                for child, counts in before.items()
                for path in (*_PATHS, "save ok", "load ok")
                if child.counts[path] <= counts[path]
            ]
        )

    def checkpoint(self):
        self.expect_every_path_to_work()
        self.tell("rest")
        self.expect(lambda: {n: child.busy for n, child in self.children.items() if child.busy})
        for child in self.children.values():
            healed = child.counts["heal"]
            child.pipe.send("heal")
            self.expect(lambda c=child, n=healed: c.counts["heal"] == n or c.busy)
        usage = {number: self.children[number].usage() for number in _VETERANS}
        drafts = list(world.STORE.glob("drafts/*/*"))
        assert not drafts, f"drafts were left behind: {drafts}"
        self.tell("work")
        return usage

    def tell(self, order):
        for child in self.children.values():
            child.pipe.send(order)


def soak(seconds, faults, checkpoints, seed, transport):
    world.build()
    supervisor = Supervisor(seed, transport)
    supervisor.expect_every_path_to_work()
    kinds = [FAULTS[n % len(FAULTS)] for n in range(faults)]
    supervisor.dice.shuffle(kinds)
    history = []
    for turn in range(checkpoints):
        began = time.monotonic()
        for count, kind in enumerate(kinds[turn::checkpoints], 1):
            supervisor.inject(kind)
            supervisor.wait(began + count * seconds / faults)
        history.append(supervisor.checkpoint())
        print(f"{supervisor.faults.total()} faults: {history[-1]}", file=sys.stderr, flush=True)
    for number in _VETERANS:
        for name, slack in _SLACK.items():
            levels = [usage[number][name] for usage in history]
            assert levels[-1] <= levels[0] + slack, f"{name} of worker {number} grew: {levels}"
    counts = sum((child.counts for child in supervisor.children.values()), supervisor.of_the_dead)
    return {
        "seconds": round(time.monotonic() - supervisor.epoch),
        "faults": supervisor.faults,
        "calls": dict(sorted(counts.items())),
        "usage": history,
    }
