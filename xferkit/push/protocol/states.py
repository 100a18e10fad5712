"""What both tables are built from: legal changes of state, and a memory of what has ended."""

import enum
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from xferkit.errors import XferkitError

S = TypeVar("S", bound=enum.Enum)
K = TypeVar("K")
V = TypeVar("V")

MAX_TOMBSTONES = 8192


class IllegalTransition(XferkitError):
    """A fault in xferkit. Nothing that a peer sends can cause it."""


class Transitions(Generic[S]):
    """Rows of `(states, event, next state)`."""

    def __init__(self, *rows: tuple[Iterable[S], str, S]) -> None:
        self._next = {(state, event): then for states, event, then in rows for state in states}

    def after(self, state: S, event: str) -> S:
        try:
            return self._next[state, event]
        except KeyError:
            raise IllegalTransition(f'"{event}" cannot happen in {state.name}') from None


class Tombstones(OrderedDict[K, V]):
    """How the latest transfers ended, so that a repeated call or message gets the same answer."""

    def add(self, key: K, value: V) -> None:
        self[key] = value
        if len(self) > MAX_TOMBSTONES:
            self.popitem(last=False)
