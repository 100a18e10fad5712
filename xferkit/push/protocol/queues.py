"""A receiver's two queues: pushes that wait for room, and fragments that wait for their check."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from xferkit.push.protocol.grants import Arenas
from xferkit.push.protocol.incoming import INCOMING, Check, Incoming

# The windows to try, in fragments. A small one leaves room for other pushes, but a GPU's copies
# are worth starting only for many fragments at a time.
_WINDOWS = (16, 4, 1)
_GPU_WINDOWS = (128, 64, 32, *_WINDOWS)


class RoomQueue:
    """First come, first served, but pushes that a `receive` waits for go before the others."""

    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._asked_for: OrderedDict[Incoming, None] = OrderedDict()
        self._others: OrderedDict[Incoming, None] = OrderedDict()
        # For each session, the order of its oldest push that has moved since `take_advanced`.
        self._oldest_moved: dict[int, int] = {}

    def __contains__(self, push: Incoming) -> bool:
        return push in self._asked_for or push in self._others

    @property
    def is_empty(self) -> bool:
        return not (self._asked_for or self._others)

    def add(self, push: Incoming, behind: int) -> None:
        """A push that is larger than the pool joins only once a `receive` can stream it."""
        self.remove(push)
        push.behind = behind
        if push.receive:
            self._asked_for[push] = None
        elif push.nbytes <= self._arenas.capacity:
            self._others[push] = None

    def remove(self, push: Incoming) -> None:
        self._asked_for.pop(push, None)
        self._others.pop(push, None)

    def admit(self) -> Iterator[Incoming]:
        """Grants slots for as long as there is room."""
        while queue := self._asked_for or self._others:
            push = next(iter(queue))
            windows: Sequence[int] = [push.fragments]
            if push.receive and push.receive.kind:
                windows = _GPU_WINDOWS if push.receive.on_gpu else _WINDOWS
            for window in windows:
                push.window = min(window, push.fragments)
                nbytes = min(push.window * self._arenas.fragment_bytes, push.nbytes)
                if grant := self._arenas.take(nbytes):
                    break
            else:
                return
            del queue[push]
            push.state, push.grant = INCOMING.after(push.state, "grant"), grant
            self.note_moved(push)
            yield push

    def note_moved(self, push: Incoming) -> None:
        oldest = self._oldest_moved.get(push.session, push.order)
        self._oldest_moved[push.session] = min(oldest, push.order)

    def take_advanced(self, pushes: Iterable[Incoming]) -> Iterator[Incoming]:
        """Those that wait behind a push that has moved. One that has its slot waits only behind
        those of its own sender. Later pushes never count, so every wait ends."""
        moved, self._oldest_moved = self._oldest_moved, {}
        oldest_of_all = min(moved.values(), default=math.inf)
        for push in pushes if moved else ():
            oldest = oldest_of_all if push in self else moved.get(push.session, math.inf)
            if oldest < push.behind and (push.grant or push in self):
                yield push


class CheckQueue:
    """Pushes take turns, so that a large one holds up no other."""

    def __init__(self, fragment_bytes: int) -> None:
        self.fragment_bytes = fragment_bytes
        self._turns: OrderedDict[Incoming, None] = OrderedDict()

    @property
    def first(self) -> Incoming | None:
        return next(iter(self._turns), None)

    def add(self, push: Incoming, numbers: Iterable[int] = ()) -> None:
        """The fragments wait until the push's destination, if it has one, is ready."""
        push.to_check.extend(numbers)
        if push.to_check and (not push.receive or push.receive.destination_ready):
            self._turns[push] = None
        else:
            self._turns.pop(push, None)

    def remove(self, push: Incoming) -> None:
        push.to_check.clear()
        self._turns.pop(push, None)

    def take(self, most: int) -> Check | None:
        """Up to `most` fragments of one push. The table must hear how their check ended."""
        if not self._turns:
            return None
        push, _ = self._turns.popitem(last=False)
        numbers = [push.to_check.popleft() for _ in range(min(most, len(push.to_check)))]
        self.add(push)
        assert push.grant
        push.grant.holders += 1
        size, slot = self.fragment_bytes, push.grant.slot
        slots = [slot.cut(n % push.window * size, push.size_of(n, size)) for n in numbers]
        return Check(push, push.receive, numbers, slots, [push.digests[n] for n in numbers])
