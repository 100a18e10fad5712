"""The rules for a plugin inside a whole connector, beside the default plugins."""

import functools
import json
import operator
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from xferkit_conformance import leaks
from xferkit_conformance.data import KIB, MIB
from xferkit_conformance.failures import expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites import streams
from xferkit_conformance.suites.common import GRACE, spare_port
from xferkit_conformance.suites.connector_user import (
    PushUser,
    SeededValue,
    StoreUser,
    device_of,
    new_items,
)
from xferkit_conformance.suites.values import LAYOUTS
from xferkit_conformance.trial import SLOW_START, Trial, background, together

_PUSH = ("write", "reservation", "notify")
# The last two are cut into several records or chunks.
_ASSORTMENT: Sequence[str | int] = (*LAYOUTS, 0, 1, 64 * KIB + 1, 4 * MIB + 1, 9 * MIB)
_ON_GPU: Sequence[str | int] = ("layers one after another", "K apart from V", "bfloat16", 5 * MIB)
_SAVE_AND_EXIT = """
import json, sys
path, config, keys = json.load(sys.stdin)
sys.path[:] = path
import torch, xferkit
connector = xferkit.Connector(**config)
connector.save({key: torch.full((16384,), number) for number, key in enumerate(keys)})
"""


def _need_gpu(trial: Trial) -> None:
    streams.need_cuda(device_of(trial) if "staging" in trial.setup.hooks else "cuda")


@rule("connector.store-exact-bytes", hooks=["storage", "staging"])
def store_exact_bytes(trial: Trial) -> None:
    """Tensors and blocks that one process saves, another loads exactly."""
    items = new_items(trial, _ASSORTMENT)
    saver, loader = trial.peer(StoreUser), StoreUser(trial)
    loader.expect(dict.fromkeys(items), "before any save")
    saver.save(items)
    loader.expect(items, "in another process")


@rule("connector.store-model", hooks=["storage"])
def store_model(trial: Trial) -> None:
    """Under random saves, loads and deletes, it acts as a dict."""
    users: list[Any] = [StoreUser(trial), trial.peer(StoreUser)]
    chance = trial.random
    held: dict[str, SeededValue | None] = dict.fromkeys(trial.keys(*"abcdef"))
    for step in range(60):
        user, keys = chance.choice(users), chance.sample(list(held), chance.randint(1, 3))
        action = chance.choice(["save", "save", "delete", "load", "load"])
        if action == "save":
            fresh = {key: SeededValue(chance.randint(0, 70 * KIB), trial.seed()) for key in keys}
            user.save(fresh)
            held |= fresh
        elif action == "delete":
            user.delete(keys)
            held |= dict.fromkeys(keys)
        else:
            user.expect({key: held[key] for key in keys}, f"at step {step}")


@rule("connector.store-crash", hooks=["storage"])
def store_crash(trial: Trial) -> None:
    """A value is one whole version or a miss, even after its saver is killed."""
    user, saver = StoreUser(trial), trial.peer(StoreUser)
    (key,), versions = trial.keys("a"), [SeededValue(5 * MIB, trial.seed()) for _ in range(2)]
    saver.begin("rewrite_repeatedly", key, versions)
    trial.eventually(lambda: user.connector.contains([key])[0], "a peer's save never showed")
    for _ in range(3):
        user.expect_one_of(key, versions, "while another process saves")
    saver.kill()
    user.expect_one_of(key, versions, "after the saver was killed")
    later = dict.fromkeys(trial.keys("later"), versions[0])
    user.save(later)
    user.expect(later, "after another saver was killed")


@rule("connector.store-no-leaks", hooks=["storage"])
def store_no_leaks(trial: Trial) -> None:
    """Closed connectors leave nothing behind."""
    items = new_items(trial, [100 * KIB])

    def cycle() -> list[Any]:
        user = StoreUser(trial)
        user.save(items)
        user.expect(items, "by a new connector")
        return [user.connector] * 2  # A second close must do no harm.

    leaks.expect_none_per_cycle(trial, cycle)


@rule("connector.store-gpu", hooks=["storage", "staging"])
def store_gpu(trial: Trial) -> None:
    """On a GPU, saves and loads keep their order with a busy stream."""
    _need_gpu(trial)
    saver, loader = trial.peer(StoreUser, "cuda"), StoreUser(trial, "cuda")
    for late in (False, True):  # Loading a kernel waits for the device, which would hide a race.
        items = new_items(trial, _ON_GPU)
        saver.save(items, late)
        loader.expect(items, "behind a busy stream" if late else "on a GPU", late)


@rule("connector.store-exit", hooks=["storage"])
def store_exit(trial: Trial) -> None:
    """Saves that are in flight when a program ends cleanly are kept."""
    user, keys = StoreUser(trial), trial.keys(*map(str, range(100)))
    start = [[str(entry) for entry in sys.path], trial.config(tier_timeout=trial.timeout), keys]
    with trial.watchdog.watching("a program that saves and ends", SLOW_START):
        program = [sys.executable, "-c", _SAVE_AND_EXIT]
        subprocess.run(program, input=json.dumps(start, default=str), text=True, check=True)
    found = user.load(keys)
    kept = [key for n, key in enumerate(keys) if key in found and (found[key] == n).all()]
    seen = f"a program ended cleanly, and {len(kept)} of its {len(keys)} saves were kept"
    expect(kept == keys, seen)


@rule("connector.push-exact-bytes", hooks=[*_PUSH, "staging"])
def push_exact_bytes(trial: Trial) -> None:
    """Tensors and blocks arrive exactly, whether the push or the receive is first."""
    sender, receiver = trial.peer(PushUser), PushUser(trial)
    early = new_items(trial, _ASSORTMENT[:3])
    sender.push(early, receiver.address())
    receiver.expect(early, "after its push had ended")
    items = new_items(trial, _ASSORTMENT)
    steps = [lambda: sender.push(items, receiver.address()), lambda: receiver.expect(items, "live")]
    together(operator.call, steps)


@rule("connector.push-crowd", hooks=_PUSH)
def push_crowd(trial: Trial) -> None:
    """Two senders get many values through a small pool."""
    receiver, senders = PushUser(trial), [trial.peer(PushUser) for _ in range(2)]
    sizes = [trial.random.randint(1, 1 << trial.random.randint(4, 21)) for _ in range(40)]
    steps: list[Callable[[], None]] = []
    everything: dict[str, SeededValue] = {}
    for sender in senders:
        items = new_items(trial, sizes)
        steps.append(functools.partial(sender.push, items, receiver.address()))
        everything |= items
    steps.append(lambda: receiver.expect(everything, "from two senders, through a small pool"))
    together(operator.call, steps)


@rule("connector.push-receiver-restart", hooks=_PUSH)
def push_receiver_restart(trial: Trial) -> None:
    """A push to a dead receiver fails, and one to its successor succeeds."""
    port = spare_port()
    sender, receiver = PushUser(trial, None, 0, 2 * trial.stall), trial.peer(PushUser, None, port)
    _push_until_delivered(trial, sender, receiver, "to a new receiver")
    address = receiver.address()
    receiver.kill()
    expect(not sender.attempt(new_items(trial, [MIB]), address), "a dead receiver confirmed")
    successor = trial.peer(PushUser, None, port)
    _push_until_delivered(trial, sender, successor, "after the receiver restarted")


@rule("connector.push-sender-stall", hooks=_PUSH)
def push_sender_stall(trial: Trial) -> None:
    """A sender that freezes and thaws damages nothing, and its memory comes back."""
    receiver, stalled = PushUser(trial, None, 0, 2 * trial.stall), trial.peer(PushUser)
    # The value is larger than the pool, so the sender is always in the middle of a push.
    item = SeededValue(12 * MIB, trial.seed())
    stalled.begin("flood", item, receiver.address())
    draining = background(receiver.drain, item)
    trial.eventually(
        lambda: draining.done() or receiver.connector.stats().get("receipts"), "no push arrives"
    )
    stalled.freeze()
    draining.result()
    healthy = PushUser(trial)
    _push_until_delivered(trial, healthy, receiver, "beside a frozen sender", stalled.thaw)
    stalled.kill()
    trial.eventually(
        lambda: not receiver.connector.stats()["quarantined_bytes"],
        "the memory granted to a stalled sender never came back",
    )


@rule("connector.push-no-leaks", hooks=_PUSH)
def push_no_leaks(trial: Trial) -> None:
    """Closed connectors leave nothing behind."""

    def cycle() -> list[Any]:
        user, items = PushUser(trial), new_items(trial, [100 * KIB])
        user.push(items, user.address())
        user.expect(items, "by a new connector")
        return [user.connector] * 2  # A second close must do no harm.

    leaks.expect_none_per_cycle(trial, cycle)


@rule("connector.push-gpu", hooks=["write", "staging"])
def push_gpu(trial: Trial) -> None:
    """On a GPU, pushes keep their order with a busy stream."""
    _need_gpu(trial)
    sender, receiver = trial.peer(PushUser, "cuda"), PushUser(trial, "cuda")
    for late in (False, True):
        items = new_items(trial, _ON_GPU)
        sender.push(items, receiver.address(), late)
        receiver.expect(items, "behind a busy stream" if late else "on a GPU", late)


def _push_until_delivered(
    trial: Trial, sender: PushUser, receiver: Any, when: str, then: Callable[[], None] | None = None
) -> None:
    """A short timeout may fail a sound push on a busy host. `then` runs while the value is held."""

    def through() -> dict[str, SeededValue] | None:
        items = new_items(trial, [3 * MIB])
        return items if sender.attempt(items, receiver.address()) else None

    items = trial.eventually(through, f"no push succeeds {when}")
    if then:
        then()
        time.sleep(2 * GRACE)
    receiver.expect(items, when)
