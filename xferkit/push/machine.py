"""What both protocol tables are made of."""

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
    """What is remembered of ended transfers. It is only ever looked up by key."""

    def bury(self, key: K, value: V) -> None:
        self[key] = value
        if len(self) > MAX_TOMBSTONES:
            self.popitem(last=False)


class Marks:
    """A set of chunk numbers that fills up from 0. All below `low` are in it."""

    __slots__ = ("_above", "low")

    def __init__(self) -> None:
        self.low = 0
        self._above: set[int] = set()

    def __contains__(self, index: int) -> bool:
        return index < self.low or index in self._above

    def members(self) -> list[int]:
        return [*range(self.low), *sorted(self._above)]

    def add(self, index: int) -> None:
        if index >= self.low:
            self._above.add(index)
        while self.low in self._above:
            self._above.remove(self.low)
            self.low += 1
