"""A change that timed out arrives after all, once a later one has finished."""

import contextlib

import pytest

import xferkit

NAME = "a" * 64
# The change that is late and the one that follows it. None deletes.
ORDERS = [(b"late", b"newer"), (b"late", None), (None, b"newer")]


def change(storage, value, name=NAME):
    if value is None:
        return storage.delete([name])
    slot = xferkit.Region.allocate(4096).slot(0, len(value))
    slot.view[:] = value
    return storage.write([name], [slot])


def stored(storage, name=NAME):
    slot = xferkit.Region.allocate(4096).slot(0, 4096)
    (size,) = storage.read([name], [slot])
    assert storage.contains([name]) == [size is not None]
    return size and bytes(slot.view[:size])


def overtake(relay, slow, other, late, later, name=NAME):
    """`slow` sends `late` into the relay's stall, and `other` makes the change `later`."""
    with pytest.raises((ConnectionError, TimeoutError)):
        change(slow, late, name)
    assert relay.stalled
    relay.stall_no_more()
    assert change(other, later, name) == [None]
    relay.release()


def opened(plugin, options):
    return contextlib.closing(xferkit.open_plugin("storage", plugin, options))
