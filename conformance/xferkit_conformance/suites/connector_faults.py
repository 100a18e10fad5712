"""The rules for a storage plugin in a connector that meets faults, its caller's included."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

import xferkit
from xferkit_conformance.data import KIB, MIB, expect_bytes, pattern
from xferkit_conformance.failures import Failure, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites import faulty_tier
from xferkit_conformance.suites.common import GRACE
from xferkit_conformance.suites.connector_user import Item, StoreUser, new_items
from xferkit_conformance.suites.faulty_tier import FaultyTier
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.trial import SLOW_START, SMALL_CAPACITY, Trial, background

_SAVE_AND_EXIT = """
import json, sys
path, config, keys = json.load(sys.stdin)
sys.path[:] = path
import torch, xferkit
connector = xferkit.Connector(**config)
connector.save({key: torch.full((16384,), number) for number, key in enumerate(keys)})
"""


def _through(trial: Trial, **config: Any) -> tuple[FaultyTier, StoreUser]:
    tier = FaultyTier(trial)
    return tier, StoreUser(trial, storage=faulty_tier.NAME, **config)


def _held_save(trial: Trial, tier: FaultyTier, user: StoreUser, items: dict[str, Item]) -> Any:
    """A save whose write has begun, and waits for `tier.released`."""
    tier.hold_next_write()
    future = user.start_save(items)
    trial.eventually(tier.arrived.is_set, "a save never reached the plugin")
    return future


@rule("connector.store-cancelled-save", hooks=["storage"])
def store_cancelled_save(trial: Trial) -> None:
    tier, user = _through(trial)
    for newer in (Item(5000, trial.seed()), None):
        (key,) = older = new_items(trial, [5000])
        _held_save(trial, tier, user, older).cancel()
        change = background(user.save, {key: newer}) if newer else background(user.delete, [key])
        wait([change], 2 * GRACE)
        tier.released.set()
        change.result()
        trial.eventually(tier.landed.is_set, "a write never ended")
        user.expect(
            {key: newer}, f"after a cancelled save and a later {'save' if newer else 'delete'}"
        )


@rule("connector.store-timed-out-save", hooks=["storage"])
def store_timed_out_save(trial: Trial) -> None:
    other = StoreUser(trial)
    for newer in (Item(6000, trial.seed()), None):
        tier, user = _through(trial, tier_timeout=0.2)
        (key,) = older = new_items(trial, [5000])
        saved = user.wait(_held_save(trial, tier, user, older), "a save")
        expect(saved == {key: False}, "a save whose write had not ended reported success")
        other.save({key: newer}) if newer else other.delete([key])
        tier.released.set()
        trial.eventually(tier.landed.is_set, "a write never ended")
        trial.eventually(
            lambda: other.size_of(key) != older[key].kind,  # noqa: B023
            f"a save that timed out landed over a later {'save' if newer else 'delete'}, and stays",
        )


@rule("connector.store-heals", hooks=["storage"])
def store_heals(trial: Trial) -> None:
    (tier, recorded), user, records = _through(trial), StoreUser(trial), Client(trial)
    (key,) = value = new_items(trial, [8 * MIB + 1])
    recorded.save(value)
    parts = trial.note("names", tier.written)
    for name in parts:
        records.delete([name])
        user.save(value, overwrite=False)
        user.expect(value, "after a record of it was lost, and it was saved again")
    # This is what two saves at once leave behind: a record of one among those of the other.
    (earlier,) = records.get([parts[len(parts) // 2]], [8 * MIB])
    user.save(value)
    records.put({parts[len(parts) // 2]: earlier or b"?"})
    user.expect_one_of(key, [value[key]], "after rival saves")
    user.save(value, overwrite=False)
    user.expect(value, "after rival saves, a load and one more save")


@rule("connector.store-oversized", hooks=["storage"], needs=xferkit.Bounded, fills=True)
def store_oversized(trial: Trial) -> None:
    user, others = StoreUser(trial), new_items(trial, [256 * KIB] * 8)
    user.save(others)
    (key,) = large = new_items(trial, [SMALL_CAPACITY + 4 * MIB])
    saved = user.wait(user.start_save(large), "a save")
    user.expect(others, "after a save of more than the capacity")
    expect(saved == {key: False}, "a value larger than the capacity counts as stored")


@rule("connector.store-failed-saves", hooks=["storage"])
def store_failed_saves(trial: Trial) -> None:
    (tier, user), stored = _through(trial), new_items(trial, [5000] * 3)
    user.save(stored)
    stuck = _held_save(trial, tier, user, new_items(trial, [5000]))
    user.expect(stored, "beside a save that is stuck")
    tier.released.set()
    user.wait(stuck, "a save")
    tier.error = OSError("the store is locked")
    saved = user.wait(user.start_save(new_items(trial, [5000])), "a save")
    expect(not any(saved.values()), "a save whose write raised reported success")
    user.expect(stored, "just after a save failed")


@rule("connector.store-exit", hooks=["storage"])
def store_exit(trial: Trial) -> None:
    user, keys = StoreUser(trial), trial.keys(*map(str, range(100)))
    start = [[str(entry) for entry in sys.path], trial.config(tier_timeout=trial.timeout), keys]
    with trial.watchdog.watching("a program that saves and ends", SLOW_START):
        program = [sys.executable, "-c", _SAVE_AND_EXIT]
        subprocess.run(program, input=json.dumps(start, default=str), text=True, check=True)
    found = user.load(keys)
    kept = sum(key in found and bool((found[key] == n).all()) for n, key in enumerate(keys))
    expect(
        kept == len(keys), f"a program ended cleanly, and {kept} of its {len(keys)} saves were kept"
    )


@rule("connector.store-fork", hooks=["storage"])
def store_fork(trial: Trial) -> None:
    user, stored = StoreUser(trial), new_items(trial, [5000] * 2)
    user.save(stored)
    user.expect(stored, "before a fork")
    connector, values = user.connector.inner, {key: torch.ones(9) for key in trial.keys("new")}
    calls: list[Callable[[], object]] = [
        lambda: connector.save(values).result(),
        lambda: connector.load(stored).result(),
        lambda: connector.contains(stored),
        connector.close,
    ]
    if not (child := os.fork()):
        try:
            for call in calls:
                with contextlib.suppress(xferkit.XferkitError):
                    call()
            os._exit(0)
        finally:
            os._exit(1)
    with trial.watchdog.watching("in a forked child, a call"):
        _, status = os.waitpid(child, 0)
    expect(
        status == 0, "in a forked child, a call crashed, or raised an error that is not xferkit's"
    )
    user.save(later := new_items(trial, [5000] * 2))
    user.expect(stored | later, "after a forked child closed its copy of the connector")


@rule("connector.store-interrupt", hooks=["storage"])
def store_interrupt(trial: Trial) -> None:
    user, stored = StoreUser(trial), new_items(trial, [5000] * 2)
    user.save(stored)
    connector, values = user.connector.inner, dict.fromkeys(trial.keys("a", "b"), torch.ones(9))
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # It does what Ctrl-C does.
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        futures: list[Future[Any]] = []
        with trial.watchdog.watching("a call after a Ctrl-C", timeouts=2):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, trial.random.uniform(2e-5, 1e-3))
                futures += (connector.save(values), connector.load(stored))
                connector.stats()
                futures[-1].result()
                time.sleep(0.002)  # The signal comes by now at the latest.
            for future in futures:
                future.result()
    user.save(later := new_items(trial, [5000] * 2))
    user.expect(stored | later, "after many a Ctrl-C")
    trial.eventually(lambda: not connector.stats()["pool_used_bytes"], "a Ctrl-C lost pool memory")
    trial.watch(connector).close()


@rule("connector.store-slow-callbacks", hooks=["storage"])
def store_slow_callbacks(trial: Trial) -> None:
    user, caller, ended = StoreUser(trial), threading.get_ident(), threading.Event()

    def linger(_: object) -> None:
        if threading.get_ident() != caller:  # A future that is done already calls back at once.
            ended.wait()

    try:
        for key, item in new_items(trial, [256 * KIB] * 12).items():
            for start in (user.start_save, user.connector.load):
                future = start({key: item})
                future.add_done_callback(linger)
                with trial.watchdog.watching("a call beside slow done-callbacks"):
                    future.result()
    finally:
        ended.set()


class _Wrapper(torch.Tensor):
    """Like a DTensor, it has a shape, and keeps its bytes in another tensor."""

    wrapped: torch.Tensor

    @staticmethod
    def __new__(cls, inner: torch.Tensor) -> "_Wrapper":
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.wrapped = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*(getattr(one, "wrapped", one) for one in args), **kwargs or {})
        return cls(result) if isinstance(result, torch.Tensor) else result


@rule("connector.store-wrappers", hooks=["storage"])
def store_wrappers(trial: Trial) -> None:
    user, data = StoreUser(trial), pattern(trial.seed(), 64 * KIB)
    connector, (wrapped, plain) = user.connector.inner, trial.keys("wrapped", "plain")

    def tensor() -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()

    with contextlib.suppress(xferkit.InputError):
        user.wait(connector.save({wrapped: _Wrapper(tensor())}), "a save of a wrapper")
        found = user.load([wrapped]).get(wrapped, torch.empty(0))
        expect_bytes(found.numpy().tobytes(), data, "saved from a wrapper subclass")
    user.wait(connector.save({plain: tensor()}), "a save")
    with contextlib.suppress(xferkit.InputError):
        into = _Wrapper(torch.zeros(len(data), dtype=torch.uint8))
        user.wait(connector.load([plain], {plain: into}), "a load into a wrapper")
        expect_bytes(into.wrapped.numpy().tobytes(), data, "loaded into a wrapper subclass")
    freed = tensor()
    freed.untyped_storage().resize_(0)
    for call in (
        lambda: connector.save({wrapped: freed}),
        lambda: connector.load([plain], {plain: freed}),
    ):
        with contextlib.suppress(xferkit.InputError):
            call()
            raise Failure("a tensor whose memory was freed was not refused")
