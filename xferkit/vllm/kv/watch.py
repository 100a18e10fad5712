"""The thread that keeps a `Catalog` true, by asking the tiers what they have.

An entry is *due* in a tier when it may have changed there: the engine has saved or used it, or a
worker has evicted it. That leaves what others do, such as a neighbour's eviction, a server's, `ttl`
and a purge. So each tier is also *swept*: asked for every entry in turn, a small share of the time.

Each tier has one question in flight, so a slow one delays no other. The thread shares the engine's
GIL, so it works on a few entries at a time.
"""

import functools
import heapq
import itertools
import logging
import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import attrs

from xferkit import Connector, Operation, Threads
from xferkit.prefix.catalog import Catalog, Changes, Entry

log = logging.getLogger("xferkit")

T = TypeVar("T")

# The entries that it works on before it lets go of the GIL, and the seconds for which it does.
_SLICE, _BREATH = 64, 0.0002
_KEYS_AT_ONCE = 256
# The share of the time in which a tier is being swept, and the least seconds between two sweeps.
_SWEEP_SHARE, _SWEEP_EVERY = 0.02, 1.0
# Write-behind and copies up end after the save or the load that began them. So a tier that lacks
# an entry is asked again after each of these pauses.
_PAUSES = (0.25, 1.0, 5.0)
_PAUSE_WHILE_DOWN = 1.0


@attrs.define
class _Tier:
    number: int
    name: str
    due: dict[Entry, None] = attrs.Factory(dict)
    asked: dict[Entry, None] = attrs.Factory(dict)
    is_sweeping: bool = False
    # The sweep takes them from the end.
    unswept: list[Entry] = attrs.Factory(list)
    # How long its latest turns took. The quickest has waited least for other threads.
    sweep_seconds: deque[float] = attrs.Factory(lambda: deque(maxlen=4))
    sweep_at: float = 0.0
    rests_until: float = 0.0

    @property
    def ask_at(self) -> float:
        return math.inf if self.asked else max(self.rests_until, 0 if self.due else self.sweep_at)

    @property
    def owes_answers(self) -> bool:
        return bool(self.due or (self.asked and not self.is_sweeping))


class Watch:
    """`post`, `has_caught_up` and `close` are for the step thread, and all else is for its own."""

    def __init__(
        self,
        index: Connector,
        tiers: Sequence[str],
        catalog: Catalog,
        tell: Callable[[Changes], None],
    ) -> None:
        self._index, self._catalog, self._tell = index, catalog, tell
        self._tiers = [_Tier(number, name) for number, name in enumerate(tiers)]
        # Each call comes with its number if the step thread posted it, and otherwise with 0.
        self._inbox: queue.SimpleQueue[tuple[int, Callable[[], object]]] = queue.SimpleQueue()
        self._posted = self._handled = self._settled = 0
        # For each of the pauses, a heap of when to ask again and for which entries.
        self._later: list[list[tuple[float, int, list[Entry]]]] = [[] for _ in _PAUSES]
        self._numbers = itertools.count()
        self._is_closed = False
        self._thread = Threads.spawn("events", self._run)

    @property
    def has_caught_up(self) -> bool:
        """Whether routers have been told all that follows from the calls that were posted."""
        return self._settled == self._posted

    def post(self, call: Callable[..., object], *arguments: object) -> None:
        self._posted += 1
        self._inbox.put((self._posted, functools.partial(call, *arguments)))

    def close(self) -> None:
        self._is_closed = True
        self._inbox.put((0, lambda: None))
        self._thread.close(timeout=1)

    def expect(self, entries: Sequence[Entry], pause: int = 0) -> None:
        """These may have just been stored, in any tier that is not known to have them."""
        lacking = []
        for entry in in_slices(entries):
            if tiers := [tier for tier in self._tiers if not entry.is_in(tier.number)]:
                lacking.append(entry)
            for tier in tiers:
                tier.due[entry] = None
        if lacking and pause < len(_PAUSES):
            when = time.monotonic() + _PAUSES[pause]
            heapq.heappush(self._later[pause], (when, next(self._numbers), lacking))

    def doubt(self, entries: Iterable[Entry], *, only_first_tier: bool = False) -> None:
        """These may have just been lost."""
        due = dict.fromkeys(entries)
        for tier in self._tiers[:1] if only_first_tier else self._tiers:
            tier.due.update(due)

    def forget(self, entries: Iterable[Entry]) -> None:
        for entry in in_slices(entries):
            self._catalog.forget(entry)
            for tier in self._tiers:
                tier.due.pop(entry, None)

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._turn()
            except Exception:
                if not self._is_closed:
                    log.exception("KV events may be incomplete")
                    time.sleep(_PAUSE_WHILE_DOWN)

    def _turn(self) -> None:
        catalog = self._catalog
        for number, call in self._take_calls():
            self._handled = number or self._handled
            call()
        self.forget(catalog.excess())
        for pause, heap in enumerate(self._later):
            while heap and heap[0][0] <= time.monotonic():
                entries = heapq.heappop(heap)[2]
                self.expect([entry for entry in entries if entry in catalog], pause + 1)
        for tier in self._tiers:
            if tier.ask_at <= time.monotonic():
                self._ask(tier)
        for _ in range(_KEYS_AT_ONCE // _SLICE * len(self._tiers)):
            if catalog.has_changes:
                self._tell(catalog.changes(_SLICE, self._is_awaited))
                time.sleep(_BREATH)
        is_owed = any(tier.owes_answers for tier in self._tiers if tier.number not in catalog.down)
        if not (is_owed or catalog.has_changes or self._later[0]):
            self._settled = self._handled

    def _take_calls(self) -> Iterator[tuple[int, Callable[[], object]]]:
        """Waits for one, or until there is other work."""
        times = [tier.ask_at for tier in self._tiers] + [heap[0][0] for heap in self._later if heap]
        wait = 0 if self._catalog.has_changes else min(times) - time.monotonic()
        try:
            yield self._inbox.get(timeout=min(max(wait, 0), _SWEEP_EVERY))
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            yield self._inbox.get()

    def _is_awaited(self, entry: Entry) -> bool:
        """A tier that is down or far behind is not waited for."""
        return any(
            entry in tier.asked or (entry in tier.due and len(tier.due) <= 4 * _KEYS_AT_ONCE)
            for tier in self._tiers
            if tier.number not in self._catalog.down and not entry.is_in(tier.number)
        )

    def _ask(self, tier: _Tier) -> None:
        began, worked = time.monotonic(), time.thread_time()
        # Under steady traffic something is always due, and the sweep must still get on.
        tier.is_sweeping = began >= tier.sweep_at and not (tier.due and tier.is_sweeping)
        if tier.is_sweeping and not tier.unswept:
            tier.unswept = self._catalog.entries()[::-1]
        keys: list[str] = []
        for entry in reversed(tier.unswept) if tier.is_sweeping else tier.due:
            tier.asked[entry] = None
            keys += entry.keys
            if len(keys) >= _KEYS_AT_ONCE:
                break
        if not keys:
            tier.sweep_at = began + _SWEEP_EVERY
            return
        if tier.is_sweeping:
            del tier.unswept[-len(tier.asked) :]
        else:
            for entry in tier.asked:
                del tier.due[entry]
        answer = self._index.locate_in(tier.name, keys)
        if answer.done():  # Time that was spent waiting for the GIL says nothing of the tier.
            self._hear(tier, answer, time.thread_time() - worked)
            time.sleep(_BREATH)
            return

        def answered(_: object) -> None:
            seconds = time.monotonic() - began
            self._inbox.put((0, functools.partial(self._hear, tier, answer, seconds)))

        answer.add_done_callback(answered)

    def _hear(self, tier: _Tier, answer: Operation[list[bool]], seconds: float) -> None:
        catalog, now = self._catalog, time.monotonic()
        asked, tier.asked = tier.asked, {}
        failed = answer.cancelled() or answer.exception() is not None
        catalog.set_down(tier.number, failed)
        if failed:
            tier.due.update((entry, None) for entry in asked if entry in catalog)
            tier.rests_until = now + _PAUSE_WHILE_DOWN
            return
        if tier.is_sweeping:
            tier.sweep_seconds.append(seconds)
            pause = min(tier.sweep_seconds) / _SWEEP_SHARE
            tier.sweep_at = now + (pause if tier.unswept else max(pause, _SWEEP_EVERY))
        found = iter(answer.result())
        for entry in asked:
            was_there = entry.is_in(tier.number)
            catalog.hear(entry, tier.number, list(itertools.islice(found, len(entry.name[1]))))
            if was_there and not entry.is_in(tier.number):  # Another tier may have got it by now.
                for other in self._tiers:
                    if other is not tier and not entry.is_in(other.number):
                        other.due[entry] = None


def in_slices(items: Iterable[T]) -> Iterator[T]:
    """Lets other threads have the GIL now and then. They would otherwise wait 5 ms for it."""
    for count, item in enumerate(items, 1):
        yield item
        if count % _SLICE == 0:
            time.sleep(_BREATH)
