"""Keeps a full `memory` tier from holding what the GPU holds too.

The records of blocks that vLLM has are marked *spare*, so the tier gives them up first. Before vLLM
reuses such a block, its value is saved again, which only marks a record that is still there.

vLLM takes blocks from the head of its free queue. A block there is *clear* if no spare value lies
in it. A margin of clear blocks is kept for requests that grow, and a new request waits until there
are enough for its whole prompt. A save holds its blocks, and then puts them back where they were.

Every allocation is seen, so a value is forgotten before any of its blocks is overwritten. One that
vLLM takes before it was saved, as it may right after a preemption, costs at most a hit.
"""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs

from xferkit import Pressure
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.commands import Prefix, SaveCommand, SpareCommand, TouchCommand, Values
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.request import RequestState

# The margin's share of all blocks. When fewer are clear, twice as many are made so.
_MARGIN = 1 / 32
# The most seconds that requests wait for one save.
_LONGEST_WAIT = 2.0


@attrs.define(eq=False)
class Spare:
    """Value number `index` of some `values` of a `prefix`, and the ids of its blocks."""

    prefix: Prefix
    values: Values
    index: int
    blocks: list[int]
    # Whether every rank has marked it, which also shows that the step that fills it has run.
    is_marked: bool = False


class Spares:
    def __init__(
        self,
        engine: KVEngine,
        core: KVCore,
        events: Events,
        pressure: Callable[[], Pressure],
        *,
        enabled: bool,
    ) -> None:
        self._engine, self._core, self._pressure, self._enabled = engine, core, pressure, enabled
        self._events, self._pool = events, engine.manager.block_pool
        self._block_size = engine.groups[0].block_size
        self._margin = max(int(self._pool.num_gpu_blocks * _MARGIN), 1)
        self._by_block: dict[int, Spare] = {}
        # What the next step tells the tier: that these are spare, and that those no longer are.
        self._unmarked: list[Spare] = []
        self._lost: list[Spare] = []
        # At least so many blocks at the head of the free queue are clear.
        self._clear = 0
        # The requests that have started, and may not have all the blocks of their prompts yet.
        self._growing: set[RequestState] = set()
        # For a request that waits in this step: how many blocks it needs, and those that it hits.
        self._wanted: tuple[int, set[int]] | None = None
        # While a save reads: the blocks that will go back to the head of the queue, in its order.
        self._returning: dict[int, Any] | None = None
        self._overdue_at = 0.0
        if enabled:
            core.after_allocations(self._reused)

    @property
    def busy(self) -> bool:
        return bool(self._unmarked or self._lost)

    @property
    def has_held_back(self) -> bool:
        """In this step. Later requests must wait too, or they would take the blocks it needs."""
        return self._wanted is not None

    def takes(self, state: RequestState) -> bool:
        """Whether this request's values are to be spare. Those of a salt never are: once a purge
        has removed a tenant, nothing but that tenant's own requests may bring its records back."""
        if not self._enabled or state.request.cache_salt or state.leases:
            return False
        pressure = self._pressure()
        return pressure.is_full and not self._is_shared(pressure)

    def add(self, prefix: Prefix) -> list[Spare]:
        """Call it while the blocks are held. Gives what to `mark` once the tier has used it."""
        added, by_block = [], self._by_block
        for values in prefix.values:
            width = values.run.width
            for index in range(len(values.keys)):
                blocks = values.blocks[index * width : (index + 1) * width]
                # A block has one value, though another request may group it otherwise.
                if by_block.keys().isdisjoint(blocks):
                    added.append(spare := Spare(prefix, values, index, blocks))
                    by_block.update(dict.fromkeys(blocks, spare))
        return added

    def mark(self, spares: Iterable[Spare]) -> None:
        self._unmarked += spares

    def requeue(self, blocks: Iterable[Any]) -> None:
        """Has vLLM reuse these blocks last of all, and in this order."""
        self._core.move_in_queue(blocks, to_head=False)
        self._clear = 0

    def holds_back(self, state: RequestState) -> bool:
        """Whether a request must wait, since vLLM would give it blocks that are not clear."""
        is_saving = self._returning is not None
        if not (is_saving or self._by_block):
            return False
        if is_saving and time.monotonic() > self._overdue_at:
            return False
        local = state.local // self._block_size
        needed = self._owed() + self._blocks_for(state) - local
        if state.hit.tokens > state.local:  # A span's load may fill blocks that nobody uses.
            needed += max(run.width for run in state.hit.runs) - 1
        if self._clear - local >= needed or self._are_all_clear():
            return False
        own = {block.block_id for block in self._core.cached_blocks(state.request, state.local)}
        head = list(itertools.islice(self._core.free_blocks(but=own), needed))
        if not self._spares_in(head) and (len(head) == needed or not is_saving):
            return False
        self._wanted = (needed, own)
        if not is_saving:
            self._touch_hit(state)
        return True

    def started(self, state: RequestState) -> None:
        """vLLM has given a request its first blocks."""
        if not self._by_block and self._returning is None:
            return
        local = state.local // self._block_size
        self._clear = max(self._clear - local, 0)
        self._growing.add(state)
        if self._returning:  # What has just been hit is no longer the next to go.
            for block in self._engine.table(state.request)[0][:local]:
                self._returning.pop(block.block_id, None)

    def step(self) -> None:
        wanted, self._wanted = self._wanted, None
        if self._lost:
            self._engine.tell(TouchCommand, _prefixes(reversed(self._lost)))
            self._lost = []
        if self._by_block and self._returning is None:
            if wanted:
                self._save_head(wanted[0] + self._margin, wanted[1])
            elif self._is_shared(self._pressure()):
                self._save_some()
            elif self._clear < (least := self._owed() + self._margin) and not self._are_all_clear():
                self._save_head(least + self._margin, (), if_within=least)
        if self._unmarked:
            current = [one for one in self._unmarked if self._by_block.get(one.blocks[0]) is one]
            if current:
                done = functools.partial(_note_marked, current)
                self._engine.tell(SpareCommand, _prefixes(current), done)
            self._unmarked = []

    def take_all(self, *, only_marked: bool = False) -> list[Prefix]:
        """Forgets every value, and gives them in the order in which they should be kept."""
        free = self._spares_in(self._core.free_blocks()) if self._by_block else []
        newest_first = dict.fromkeys(self._by_block.values())
        for spare in reversed(free):
            newest_first[spare] = newest_first.pop(spare)
        self._by_block.clear()
        self._growing.clear()
        return _prefixes(one for one in newest_first if one.is_marked or not only_marked)

    def _is_shared(self, pressure: Pressure) -> bool:
        """Another engine cannot read this one's GPU, so it needs the tier to hold everything."""
        return pressure.users > self._engine.ranks_in_tier

    def _are_all_clear(self) -> bool:
        return self._returning is None and self._clear >= self._pool.get_num_free_blocks()

    def _blocks_for(self, state: RequestState) -> int:
        return int(-(-state.request.num_tokens // self._block_size))

    def _owed(self) -> int:
        """How many more blocks the prompts of running requests will take."""
        owed = 0
        for state in list(self._growing):
            has = 0 if state.has_finished else len(self._engine.table(state.request)[0])
            if 0 < has < self._blocks_for(state):
                owed += self._blocks_for(state) - has
            else:
                self._growing.remove(state)
        return owed

    def _touch_hit(self, state: RequestState) -> None:
        """The saves that make room for a request must not evict what it is about to load."""
        if state.hit.tokens > state.local:
            prefix = self._engine.prefix(state, [(run, ()) for run in state.hit.runs])
            self._engine.tell(TouchCommand, [prefix])

    def _save_head(self, count: int, but: Collection[int], if_within: int | None = None) -> None:
        """Clears `count` blocks, if one of the first `if_within` is not clear."""
        queue = self._core.free_blocks(but)
        head = list(itertools.islice(queue, count))
        clear = next(
            (at for at, one in enumerate(head) if one.block_id in self._by_block), len(head)
        )
        self._clear = 0 if but else clear
        if clear >= min(if_within or count, len(head)):
            return
        if last := self._by_block.get(head[-1].block_id):
            head += itertools.takewhile(lambda block: block.block_id in last.blocks, queue)
        self._save(self._spares_in(head)[::-1], head)

    def _save_some(self) -> None:
        """Goes back to holding everything twice, a few blocks at a time."""
        free = (block.block_id for block in self._core.free_blocks())
        first = next((at for at, number in enumerate(free) if number in self._by_block), None)
        if first is None:
            some = itertools.islice(self._by_block.values(), 2 * self._margin)
            self._save(list(dict.fromkeys(some)), [])
        else:
            self._save_head(first + 2 * self._margin, ())

    def _save(self, spares: Sequence[Spare], head: Sequence[Any]) -> None:
        engine, pool = self._engine, self._pool
        blocks = [pool.blocks[number] for spare in spares for number in spare.blocks]
        for spare in spares:
            self._forget(spare)
        self._returning = {block.block_id: block for block in head}
        self._overdue_at = time.monotonic() + _LONGEST_WAIT
        hashes = {block.block_id: block.block_hash for block in head}
        put_back = functools.partial(self._put_back, hashes)
        prefixes = _prefixes(spares)
        job = engine.start_job(blocks, lambda _: self._events.saved(prefixes), 0, put_back)
        engine.commands.outbound.append(SaveCommand(job, prefixes, overwrite=False))

    def _put_back(self, hashes: dict[int, Any]) -> None:
        """Blocks that are let go join the queue's end, as if they had just been used."""
        returning, self._returning, self._clear = self._returning or {}, None, 0
        same = [one for number, one in returning.items() if one.block_hash == hashes[number]]
        self._core.move_in_queue(same, to_head=True)

    def _reused(self, blocks: Sequence[Any]) -> None:
        self._clear = max(self._clear - len(blocks), 0)
        if self._by_block:
            for spare in self._spares_in(blocks):
                self._forget(spare)
                self._lost.append(spare)

    def _spares_in(self, blocks: Iterable[Any]) -> list[Spare]:
        found = (self._by_block.get(block.block_id) for block in blocks)
        return list(dict.fromkeys(filter(None, found)))

    def _forget(self, spare: Spare) -> None:
        for number in spare.blocks:
            del self._by_block[number]


def _note_marked(spares: Iterable[Spare], succeeded: bool) -> None:
    for spare in spares:
        spare.is_marked = succeeded


def _prefixes(spares: Iterable[Spare]) -> list[Prefix]:
    """The same values in the same order, with neighbours joined."""
    prefixes = []
    places = itertools.groupby(
        enumerate(spares), lambda at: (id(at[1].values), at[1].index - at[0])
    )
    for _, alike in places:
        own = [spare for _, spare in alike]
        part = own[0].values.part(own[0].index, own[-1].index + 1)
        prefixes.append(own[0].prefix._replace(values=[part]))
    return prefixes
