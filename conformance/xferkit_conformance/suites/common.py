"""What the rules of several hooks share."""

import contextlib
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import xferkit
from xferkit_conformance.failures import Skip, expect
from xferkit_conformance.trial import Trial

HOST = "127.0.0.1"
# How long a rule watches for something that must not happen.
GRACE = 0.15


def expect_shape(trial: Trial, contract: type, *capabilities: type) -> None:
    """The object has all of its contract, and all of each of these that the plugin declares."""
    opened = trial.open()
    declared = [one for one in capabilities if one in trial.traits.capabilities]
    for protocol in (contract, *declared):
        members = [name for name in vars(protocol) if not name.startswith("_")]
        missing = ", ".join(name for name in members if not hasattr(opened.inner, name))
        kind = type(opened.inner).__name__
        expect(not missing, f"{kind} lacks part of xferkit.{protocol.__name__}: {missing}")
    if trial.offers(opened, xferkit.Reporting):
        stats = opened.stats()
        plain = isinstance(stats, Mapping) and all(
            isinstance(key, str) and isinstance(value, str | int | float)
            for key, value in stats.items()
        )
        expect(plain, f"stats() gave {stats!r:.200}, not a mapping of text to text or numbers")


def one_each(method: str, results: Any, asked: Sequence[object]) -> list[Any]:
    sized = hasattr(results, "__len__")
    gave = f"{len(results)} results" if sized else f"{results!r:.80}"
    expect(sized and len(results) == len(asked), f"{method}() gave {gave} for {len(asked)} items")
    return list(results)


def expect_success(method: str, results: Any, asked: Sequence[object]) -> None:
    for index, result in enumerate(one_each(method, results, asked)):
        expect(result is None, f"{method}() gave {result!r:.300} for item {index} of {len(asked)}")


def hold_port() -> tuple[socket.socket, int]:
    """A port that refuses connections until the socket is closed. It lies below those that the
    kernel hands out, so that no other program gets it while a rule restarts its listener."""
    holder = socket.socket()
    for _ in range(1000):
        with contextlib.suppress(OSError):
            holder.bind((HOST, 10000 + secrets.randbelow(5000)))
            return holder, holder.getsockname()[1]
    raise Skip(f"no port is free on {HOST}")


def spare_port() -> int:
    holder, port = hold_port()
    holder.close()
    return port
