"""What a program may do around its saves and loads: fork, press Ctrl-C, linger, or wrap tensors."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest
import torch

import xferkit
from tests.store.tiers import holds
from tests.support import eventually, pattern, same

STORED = {key: pattern([5000], torch.uint8, seed) for seed, key in enumerate("ab")}
LATER = {key: pattern([5000], torch.uint8, seed) for seed, key in enumerate("cd", 2)}


@pytest.fixture(params=["file", "memory"])
def connector(request, connect, root):
    """It holds `STORED`. The one tier runs in a helper, and the other on the caller's thread."""
    options = {"file": {"path": root}} if request.param == "file" else {}
    connector = connect(request.param, pool_size="32MiB", tier_rest=60, **options)
    assert all(connector.save(STORED).result().values())
    return connector


def assert_unharmed(connector):
    assert all(connector.save(LATER).result(30).values())
    assert holds(connector, STORED | LATER) and all(connector.contains(STORED | LATER))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_forked_child_each_call_ends_or_is_refused(connector):
    assert holds(connector, STORED)
    calls = [
        lambda: connector.save({"new": torch.ones(9)}).result(),
        lambda: connector.load(STORED).result(),
        lambda: connector.contains(STORED),
        connector.close,
    ]
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            for call in calls:
                with contextlib.suppress(xferkit.XferkitError):
                    call()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_unharmed(connector)


# Python only prints a KeyboardInterrupt that lands in the callback of a weak reference.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(120, method="thread")  # The other method needs SIGALRM.
def test_ctrl_c_at_any_moment_wedges_nothing_and_loses_no_memory(connector):
    values, chance = dict.fromkeys("xy", torch.ones(9)), random.Random(0)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)  # It does what Ctrl-C does.
    deadline = time.monotonic() + 1
    try:
        while time.monotonic() < deadline:
            futures = []
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(2e-5, 1e-3))
                futures += (connector.save(values), connector.load(STORED))
                connector.stats()
                futures[-1].result()
                time.sleep(0.002)  # The signal comes by now at the latest.
            for future in futures:
                future.result(20)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert_unharmed(connector)
    eventually(lambda: not connector.stats()["pool_used_bytes"])
    connector.close()


def test_a_slow_done_callback_holds_up_no_other_call(connector):
    caller, ended = threading.get_ident(), threading.Event()

    def linger(_):
        if threading.get_ident() != caller:  # A future that is done already calls back at once.
            ended.wait()

    try:
        for number in range(12):
            values = {str(number): pattern([256 << 10], torch.uint8, number)}
            for start in (connector.save, connector.load):
                future = start(values)
                future.add_done_callback(linger)
                future.result(10)
    finally:
        ended.set()


class Wrapper(torch.Tensor):
    """Like a DTensor, it has a shape, and keeps its bytes in another tensor."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.wrapped = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*(getattr(one, "wrapped", one) for one in args), **kwargs or {})
        return cls(result) if isinstance(result, torch.Tensor) else result


def test_a_wrapper_subclass_is_moved_rightly_or_refused(connector):
    with contextlib.suppress(xferkit.InputError):
        connector.save({"wrapped": Wrapper(STORED["a"].clone())}).result()
        assert holds(connector, {"wrapped": STORED["a"]})
    with contextlib.suppress(xferkit.InputError):
        into = Wrapper(torch.zeros_like(STORED["a"]))
        connector.load(["a"], {"a": into}).result()
        assert same(into.wrapped, STORED["a"])


def test_a_tensor_whose_memory_was_freed_is_refused(connector):
    freed = STORED["a"].clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(xferkit.InputError):
        connector.save({"freed": freed})
    with pytest.raises(xferkit.InputError):
        connector.load(["a"], {"a": freed})
