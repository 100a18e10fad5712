"""Takes random steps, and checks each call as it ends."""

import contextlib
import fcntl
import inspect
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import torch

import xferkit
from tests.store.model.history import History
from tests.support import eventually

MIB = 1 << 20
# The sizes that each key's values may have, in bytes. A record holds 4 MiB.
SIZES = {
    "one record": [8000],
    "two records": [4 * MIB + 8],
    "three records": [9 * MIB],
    "four records": [12 * MIB + 4096],
    "any size": [8, 4 * MIB, 5 * MIB, 9 * MIB],
}
_NOISE = np.random.default_rng(0).integers(1 << 62, size=13 * MIB // 8, dtype=np.int64)
_POISON = -0x5A5A5A5A5A5A5A5B
# No healthy call takes this long, even on a busy machine.
_PATIENCE = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "xferkit.connector"])


def content(key, version):
    """It starts with its version, and every other word depends on that and on its place."""
    sizes = SIZES[key]
    data = _NOISE[: sizes[version % len(sizes)] // 8] ^ version
    data[0] = version
    return torch.from_numpy(data)


def save_until_killed(config, versions, ready):
    connector = xferkit.Connector(**config)
    values = {key: content(key, version) for key, version in versions.items()}
    ready.send(None)
    while True:
        connector.save(values).result()


class Driver:
    def __init__(self, folder, setup, seed, stack):
        self.folder, self.stack = folder, stack
        self.dice = dice = random.Random(f"{setup} {seed}")
        tiers, *extras = setup.split("/")
        self.tiers = tiers.split("+")
        # A small memory tier cuts each value into several chunks, and a large one is read into.
        self.options = {
            "memory": {"directory": folder, "capacity": dice.choice([30, 160]) * MIB},
            "file": {"path": folder / "store", "capacity": 48 * MIB},
        }
        self.settings = {
            "pool_size": dice.choice([20, 40]) * MIB,
            "timeout": _PATIENCE,
            "tier_timeout": _PATIENCE,
            "tier_rest": 0.01,
        }
        if hasattr(xferkit, "Traits"):
            self.settings["helpers"] = "helpers" in extras
        if "queueing" in extras:
            self.settings["staging"] = "late"
        self.history = History()
        self.new_version = itertools.count(1).__next__
        self.counts = Counter()
        # For each call that has not been checked: its future, and the tensors that it was given.
        self.pending = {}
        self.poisoned = deque()
        self.users = [self.connect() for _ in range(3)]
        self.deleting = stack.enter_context(ThreadPoolExecutor(16))

    def config(self, tiers):
        return {"storage": tiers, **{name: self.options[name] for name in tiers}, **self.settings}

    def connect(self, tiers=None, **changes):
        config = self.config(tiers or self.tiers) | changes
        return self.stack.enter_context(xferkit.Connector(**config))

    def run(self, steps):
        weights = {self.call: 80, self.cancel: 8, self.damage: 5, self.evict: 1, self.kill: 1}
        if "file" in self.tiers:
            weights[self.stall] = 1.5
        if "memory" in self.tiers:
            weights[self.lock_memory] = 1
        if (
            len(self.tiers) > 1
            and "write_behind" in inspect.getfullargspec(xferkit.Connector.save).kwonlyargs
        ):
            weights[self.lag] = 2
        if self.settings.get("helpers"):
            weights[self.kill_helper] = 1
        # Even a short run meets every fault.
        plan = [*weights, *self.dice.choices(list(weights), list(weights.values()), k=steps)]
        self.dice.shuffle(plan)
        for step in plan:
            step()
            self.counts[step.__name__] += 1
        self.finish()
        self.expect_healing()
        self.expect_no_late_write(keep=0)

    # The calls.

    def some_keys(self):
        return self.dice.sample(list(SIZES), self.dice.choice([1, 1, 2, 3]))

    def save(self, user, keys, overwrite=True, **more):
        versions = {key: self.new_version() for key in keys}
        values = {key: content(key, version) for key, version in versions.items()}
        call = self.history.begin("save" if overwrite else "fill", user, keys, versions)
        self.pending[call] = user.save(values, overwrite=overwrite, **more), values
        return call

    def load(self, user, keys):
        fixed = [key for key in keys if len(SIZES[key]) == 1 and self.dice.random() < 0.8]
        into = {key: torch.from_numpy(np.full(SIZES[key][0] // 8, _POISON)) for key in fixed}
        call = self.history.begin("load", user, keys)
        self.pending[call] = user.load(keys, into), into
        return call

    def delete(self, user, keys):
        call = self.history.begin("delete", user, keys)
        self.pending[call] = self.deleting.submit(user.delete, keys), {}
        return call

    def start_any(self, user=None, keys=None):
        user, keys = user or self.dice.choice(self.users), keys or self.some_keys()
        roll = self.dice.random()
        if roll < 0.42:
            return self.save(user, keys, overwrite=roll < 0.3)
        return self.load(user, keys) if roll < 0.94 else self.delete(user, keys)

    def finish(self, *calls):
        """Waits for these calls, or for all, and checks them. Gives the last one's result."""
        result = None
        for call in calls or list(self.pending):
            future, tensors = self.pending.pop(call)
            try:
                result = future.result(2 * _PATIENCE)
            except (CancelledError, xferkit.TransferError):
                result = None
            else:
                self.check(call, result)
            call.end = self.history.now()
            # They are the caller's again. A save that still read them would store poison.
            for tensor in tensors.values():
                tensor.numpy().fill(_POISON)
            if call.kind == "load":
                self.poisoned += tensors.values()
            self.expect_no_late_write(keep=6)
        return result

    # The checks.

    def check(self, call, result):
        if call.kind == "delete":
            call.replaced = set(call.keys)
        elif call.kind == "save":
            call.replaced = {key for key, stored in result.items() if stored}
        elif call.kind == "load":
            self.counts.update(hits=len(result), misses=len(call.keys) - len(result))
            for key, value in result.items():
                version = int(value[0])
                assert np.array_equal(value, content(key, version)), f"{key!r} has a wrong byte"
                allowed = self.history.may_be_current(key, call)
                assert version in allowed, f"{key!r} gave version {version}, not one of {allowed}"

    def expect_no_late_write(self, keep):
        while len(self.poisoned) > keep:
            untouched = (self.poisoned.popleft().numpy() == _POISON).all()
            assert untouched, "a load wrote to its destination after it had ended"

    def expect_healing(self):
        newcomer = self.connect()
        for key in SIZES:
            # Only a load can find damage, so one comes before a save that keeps what is stored.
            user = self.dice.choice(self.users)
            self.finish(self.load(user, [key]))
            for overwrite in (False, True):
                how = f"a save with overwrite={overwrite}"
                assert self.finish(self.save(user, [key], overwrite)) == {key: True}, (
                    f"{how} failed"
                )
                for reader in (user, newcomer):
                    assert self.finish(self.load(reader, [key])), f"{key!r} is a miss after {how}"
        for user in self.users:
            eventually(lambda user=user: not user.stats()["pool_used_bytes"])

    # The steps.

    def call(self):
        self.start_any()
        if self.dice.random() < 0.6:
            self.finish()

    def cancel(self):
        call = self.start_any()
        time.sleep(self.dice.random() ** 2 * 0.02)
        self.pending[call][0].cancel()
        self.finish(call)
        self.change_and_load(self.dice.choice(self.users), call.keys)

    def change_and_load(self, user, keys):
        self.finish(self.dice.choice([self.save, self.save, self.delete])(user, keys))
        self.finish(self.load(self.dice.choice(self.users), keys))

    def stall(self):
        """A save times out or is cancelled. Its writes land after other changes."""
        self.finish()
        gate, keys = Path(tempfile.mkdtemp(dir=self.folder)), self.some_keys()
        (gate / "hold").touch()
        times_out = self.dice.random() < 0.6
        self.options["gated"] = self.options["file"] | {"gate": gate}
        tiers = [*self.tiers[:-1], "gated"]
        user = self.connect(tiers, tier_timeout=0.2 if times_out else _PATIENCE)
        self.stack.callback((gate / "release").touch)
        call = self.save(user, keys, overwrite=self.dice.random() < 0.7)
        future, _ = self.pending[call]
        eventually(lambda: future.done() or (gate / "held").exists())
        if not times_out:
            future.cancel()
        self.finish(call)
        call.replaced.clear()  # A tier has missed it.
        (gate / "hold").unlink()
        if times_out or self.dice.random() < 0.5:
            self.change_and_load(self.dice.choice(self.users), keys)
        else:  # Its own next change may wait for the writes that are held.
            change = self.dice.choice([self.save, self.delete])(user, keys)
            wait([self.pending[change][0]], 0.2)
        (gate / "release").touch()
        self.finish()
        self.wait_until_up(user)
        user.close()
        self.finish(self.load(self.dice.choice(self.users), keys))

    def lag(self):
        """A connector's last tier is slow, or fails now and then. Its own loads must be current all
        the while. Afterwards the tier has each of its records, or the loss was counted."""
        self.finish()
        gate = Path(tempfile.mkdtemp(dir=self.folder))
        fault = gate / self.dice.choice(["slow", "flaky"])
        fault.touch()
        self.options["gated"] = self.options["file"] | {"gate": gate}
        user, first = self.connect([*self.tiers[:-1], "gated"]), len(self.history.calls)
        for _ in range(10):
            keys, roll = self.some_keys(), self.dice.random()
            if roll < 0.6:
                behind = self.dice.random() < 0.7
                self.finish(self.save(user, keys, overwrite=roll < 0.35, write_behind=behind))
            else:
                self.finish(self.load(user, keys) if roll < 0.9 else self.delete(user, keys))
        self.wait_until_written(user)
        skipped = user.stats()["skipped_writes"]
        extra = [f"extra {self.new_version()}" for _ in range(40)]
        for key in extra:
            user.save({key: torch.ones(8)}, overwrite=False, write_behind=True).result()
        self.wait_until_written(user)
        with self.connect(self.tiers[-1:], helpers=False) as below:
            lost = below.contains(extra).count(False)
        assert lost <= user.stats()["skipped_writes"] - skipped, "records were lost uncounted"
        assert not lost or fault.name == "flaky", "a tier that is only slow has lost records"
        fault.unlink()
        self.wait_until_up(user)
        user.close()
        for call in self.history.calls[first:] if fault.name == "flaky" else ():
            call.replaced.clear()  # The tier may have missed it.
        self.finish(self.load(self.dice.choice(self.users), list(SIZES)))

    def kill(self):
        versions = {key: self.new_version() for key in self.some_keys()}
        call = self.history.begin("save", "victim", versions, versions)
        ready, theirs = _context.Pipe()
        arguments = (self.config(self.tiers), versions, theirs)
        victim = _context.Process(target=save_until_killed, args=arguments)
        with ready, theirs:
            victim.start()
            try:
                assert ready.poll(_PATIENCE), "the victim did not start"
                helpers = psutil.Process(victim.pid).children()
                time.sleep(self.dice.random() * 0.05)
            finally:
                victim.kill()
                victim.join()
        eventually(lambda: not any(map(is_running, helpers)))
        call.end = self.history.now()

    def kill_helper(self):
        user = self.dice.choice(self.users)
        user.contains(["absent"])  # It starts a helper, if the last one was killed.
        pid = user.stats()["plugins"]["file"]["helper_pid"]
        self.start_any(user)
        time.sleep(self.dice.random() * 0.01)
        os.kill(pid, signal.SIGKILL)
        struck = [call for call in self.pending if call.user is user]
        self.finish()
        eventually(lambda: user.contains(["absent"]) and not psutil.pid_exists(pid))
        self.wait_until_up(user)
        self.wait_until_written(user)
        if len(self.tiers) > 1:
            for call in struck:
                call.replaced.clear()  # A tier may have missed it.

    def lock_memory(self):
        """As a process does that is stopped in the middle of a change."""
        (segment,) = self.folder.glob("xferkit-memory-*")
        calls = [self.start_any() for _ in range(2)]
        with open(segment) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            calls += [self.start_any() for _ in range(2)]
            time.sleep(0.08)
            self.deleting.submit(self.pending[self.dice.choice(calls)][0].cancel)
            time.sleep(0.01)

    def damage(self):
        dice = random.Random(self.dice.random())  # What it finds depends on timing.
        if dice.choice(self.tiers) == "memory":
            # Bytes that change between a load's check and its copy are beyond any checksum.
            self.finish()
            (segment,) = self.folder.glob("xferkit-memory-*")
            size = segment.stat().st_size
            for _ in range(3):
                flip(segment, dice.randrange(size // 20, size))  # Its index comes first.
        elif records := sorted(self.folder.glob("store/records/*/*.xfk")):
            with contextlib.suppress(FileNotFoundError):
                path, roll = dice.choice(records), dice.random()
                if roll < 0.5:
                    path.unlink()
                else:
                    flip(path, dice.randrange(4096 if roll < 0.7 else path.stat().st_size))

    def evict(self):
        user, ballast = self.dice.choice(self.users), torch.from_numpy(_NOISE[: MIB // 2])
        count = self.dice.choice([3, 6, 9, 36] if "memory" in self.tiers else [3, 6, 9])
        user.save({f"ballast {self.new_version()}": ballast for _ in range(count)}).result()

    def wait_until_written(self, user):
        eventually(
            lambda: not any(one.get("queued_writes") for one in user.stats()["plugins"].values())
        )

    def wait_until_up(self, user):
        eventually(lambda: all(one.get("up", 1) for one in user.stats()["plugins"].values()))


def flip(path, offset):
    with open(path, "r+b", buffering=0) as file:
        byte = os.pread(file.fileno(), 1, offset) or b"\0"
        os.pwrite(file.fileno(), bytes([byte[0] ^ 0x10]), offset)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def drive(folder, setup, seed, steps):
    """Gives how often each step was taken, and the hits and misses."""
    with contextlib.ExitStack() as stack:
        driver = Driver(folder, setup, seed, stack)
        driver.run(steps)
    return driver.counts
