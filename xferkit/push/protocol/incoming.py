"""What a receiver knows: the pushes on their way in, and the calls of `receive`."""

import enum
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Grant
from xferkit.push.protocol.states import Transitions
from xferkit.staging.regions import Slot
from xferkit.staging.sections import Digest


class IncomingState(enum.IntEnum):
    QUEUED = enum.auto()
    GRANTED = enum.auto()
    HELD = enum.auto()
    QUARANTINED = enum.auto()
    ENDED = enum.auto()


INCOMING = Transitions(
    ([IncomingState.QUEUED], "grant", IncomingState.GRANTED),
    ([IncomingState.GRANTED], "checked", IncomingState.HELD),
    ([IncomingState.HELD], "collect", IncomingState.ENDED),
    (
        [IncomingState.QUEUED, IncomingState.GRANTED, IncomingState.HELD],
        "drop",
        IncomingState.ENDED,
    ),
    ([IncomingState.GRANTED], "drop mid-write", IncomingState.QUARANTINED),
    ([IncomingState.QUARANTINED], "clear", IncomingState.ENDED),
)


@attrs.define
class FragmentSet:
    """Fragment numbers, which fill up from 0. All numbers below `low` are in the set."""

    low: int = 0
    _above: set[int] = attrs.Factory(set)

    def __contains__(self, number: int) -> bool:
        return number < self.low or number in self._above

    def members(self) -> list[int]:
        return [*range(self.low), *sorted(self._above)]

    def add(self, *numbers: int) -> None:
        self._above.update(number for number in numbers if number >= self.low)
        while self.low in self._above:
            self._above.remove(self.low)
            self.low += 1


@attrs.define(eq=False)
class Receive:
    """A call of `receive`. `kind` is that of its destination, if it has one."""

    id: str
    kind: m.ValueKind | None
    timeout: float
    progressed_at: float
    call: Any = None  # The driver's record of the call.
    on_gpu: bool = False
    # Whether its destination's device unpacks. A CPU can too, but is slower than the link.
    unpacks: bool = False
    # False while work on the caller's stream may still use the destination.
    destination_ready: bool = True
    copied: FragmentSet = attrs.Factory(FragmentSet)
    error: Exception | None = None


@attrs.define(eq=False)
class Incoming:
    """A push as its receiver sees it, from its reservation until its slot is free."""

    serial: int
    id: str
    kind: m.ValueKind
    nbytes: int
    probe: bool
    session: int
    deadline: float
    fragments: int
    # Counts up in the order of reservation. It waits behind pushes whose order is below `behind`.
    order: int
    behind: int = 0
    # How often those have been seen to move, and how much of that its sender has been told.
    progress: int = 0
    told_progress: int = 0
    # Whether its value came with its reservation. Its sender must then never hear of the grant.
    enclosed: bool = False
    state: IncomingState = IncomingState.QUEUED
    grant: Grant | None = None
    window: int = 0
    receive: Receive | None = None
    # Whether its grant lets fragments come packed, and the bytes that this has spared so far.
    takes_packed: bool = False
    spared_bytes: int = 0
    digests: dict[int, Digest] = attrs.Factory(dict)
    written: FragmentSet = attrs.Factory(FragmentSet)
    checked: FragmentSet = attrs.Factory(FragmentSet)
    to_check: deque[int] = attrs.Factory(deque)
    final_reply: m.Reply | None = None

    def size_of(self, number: int, fragment_bytes: int) -> int:
        """That of a fragment before any packing, and so of its place in the slot."""
        return min(fragment_bytes, self.nbytes - number * fragment_bytes)

    @property
    def is_streamed(self) -> bool:
        """Whether later fragments overwrite earlier ones in its slot."""
        return self.window < self.fragments


class Check(NamedTuple):
    """Fragments to check, and with a `receive` also to copy out."""

    push: Incoming
    receive: Receive | None
    numbers: Sequence[int]
    slots: Sequence[Slot]
    digests: Sequence[Digest]
