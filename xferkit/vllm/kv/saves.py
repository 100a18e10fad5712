"""The scheduler's side of saves: which blocks go to storage, and when.

A block is saved after the step that completes it. The blocks that a request did not compute are
offered when it ends, so that no first token waits for that. The store only marks those that it has
already, and so gets back any that it has lost.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from xferkit.vllm.kv.commands import Prefix, Save, Touch
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.groups import Kind
from xferkit.vllm.kv.request import Phase, RequestState
from xferkit.vllm.kv.spans import Run, consecutive, lay_out

# The KV group, the block and the number of tokens of a snapshot of recurrent state.
Snapshot = tuple[int, int, int]
Placed = list[tuple[Run, Sequence[Any]]]


@attrs.define
class _Batch:
    """One job's saves, for several requests."""

    requests: list[tuple[RequestState, Placed]] = attrs.Factory(list)
    blocks: list[Any] = attrs.Factory(list)
    prefixes: list[Prefix] = attrs.Factory(list)
    job: int = -1

    def add(self, state: RequestState, placed: Placed) -> None:
        self.requests.append((state, placed))
        for _, blocks in placed:
            self.blocks += blocks
        state.saves_in_flight += 1
        state.saves_since_touch += 1


class Saves:
    def __init__(self, engine: Engine, events: Events) -> None:
        self._engine = engine
        self._events = events
        self._one_tier = len(engine.tiers) == 1
        self._shards = [engine.topology.shards(group) for group in range(len(engine.groups))]
        # What requests that have ended left for the next step.
        self._offers: list[_Batch] = []
        self._untouched: list[RequestState] = []

    @property
    def busy(self) -> bool:
        return bool(self._untouched)

    def step(
        self,
        progress: Iterable[tuple[RequestState, int]],
        snapshots: Mapping[str, Sequence[Snapshot]],
    ) -> None:
        """`progress` has the tokens that each request will have computed after this step."""
        engine, batches = self._engine, {False: _Batch(), True: _Batch()}
        # Slow storage must not starve the engine of blocks. What is put off is tried again later.
        room = engine.manager.block_pool.num_gpu_blocks // 2 - engine.held_blocks[1]
        for state, computed in progress:
            own = snapshots.get(state.request.request_id, ()) if snapshots else ()
            if (computed < state.save_at and not own) or not (state.prefixes and state.may_save):
                continue
            has_room = room > len(batches[False].blocks) + len(batches[True].blocks)
            if has_room and (placed := self._new_blocks(state, computed, own)):
                batches[state.load_failed].add(state, placed)
        for overwrite, batch in batches.items():
            if batch.requests:
                batch.job = engine.start_job(batch.blocks, functools.partial(self._saved, batch))
                self._send(batch, overwrite=overwrite)
        while self._offers:
            self._send(self._offers.pop(), overwrite=False)
        if self._untouched:
            prefixes = [
                self._prefix(one, [(run, ()) for run in one.saved]) for one in self._untouched
            ]
            engine.commands.outbound.append(Touch(engine.start_job([], lambda _: None), prefixes))
            self._untouched = []

    def finish(self, state: RequestState) -> None:
        """Call it before the request's blocks are freed."""
        engine = self._engine
        if not (state.prefixes and state.may_save):
            return
        table, pool = engine.table(state.request), engine.manager.block_pool
        runs = [run for run in state.taken_over if run.stop <= len(table[run.group])]
        whole = state.request.num_computed_tokens >= state.taken_over_tokens
        if (
            whole
            and engine.held_blocks[0] < pool.num_gpu_blocks
            and (placed := self._place(runs, table))
        ):
            batch = _Batch()
            batch.add(state, placed)
            done = functools.partial(self._saved, batch)
            batch.job = engine.start_job(batch.blocks, done, new_blocks=0)
            self._offers.append(batch)
        elif state.taken_over_tokens:
            state.saves_since_touch += 1  # Its load has marked its head, but before its tail.
        self._touch(state)

    def withdraw_offers(self) -> None:
        """The blocks that wait for the next step may be wiped by then, or need other keys."""
        while self._offers:
            self._engine.drop_job(self._offers.pop().job)

    def _touch(self, state: RequestState) -> None:
        """Marks a prefix that took several saves as used, head last. Its tail was saved later than
        its head, so the head would otherwise be evicted first."""
        if state.saves_since_touch > 1 and not state.saves_in_flight and state.prefixes:
            state.saves_since_touch = 1
            self._untouched.append(attrs.evolve(state, saved=state.saved[:]))

    def _new_blocks(
        self, state: RequestState, computed: int, snapshots: Sequence[Snapshot]
    ) -> Placed:
        engine, runs = self._engine, []
        step, prompt = engine.step_tokens, min(state.request.num_prompt_tokens, state.max_saved)
        state.save_at = (computed // step + 1) * step
        computed = min(computed, state.max_saved)
        if not state.next_unsaved:
            self._take_over(state)
        for number, group in enumerate(engine.groups):
            start, stop = state.next_unsaved[number], computed // group.block_size
            if group.kind is not Kind.STATE and start < stop:
                own = [Run(number, self._shards[number], 1, start, stop)]
                if engine.uses_spans[number]:
                    own = lay_out(own[0], group, prompt // group.block_size)
                state.next_unsaved[number] = own[-1].stop if own else start
                runs += own
        placed = self._place(runs, engine.table(state.request)) if runs else []
        for number, block_id, tokens in snapshots:
            blocks, rest = divmod(tokens, engine.groups[number].block_size)
            block = engine.manager.block_pool.blocks[block_id]
            if not rest and tokens <= computed and not block.is_null:
                placed.append((Run(number, self._shards[number], 1, blocks - 1, blocks), [block]))
        state.saved += [run for run, _ in placed]
        return placed

    def _take_over(self, state: RequestState) -> None:
        """Notes the blocks that the request did not compute, in the form they are stored in."""
        engine = self._engine
        state.taken_over_tokens = tokens = min(max(state.local, state.hit.tokens), state.max_saved)
        for number, group in enumerate(engine.groups):
            known, found = tokens // group.block_size, []
            if group.kind is Kind.FULL:
                own = (run.covering(range(known)) for run in state.hit.runs if run.group == number)
                found = [run for run in own if run.values]
            state.next_unsaved.append(found[-1].stop if found else known)
            if group.kind is Kind.STATE or state.load_failed:
                continue
            head = Run(number, self._shards[number], 1, 0, found[0].start if found else known)
            from_cache = lay_out(head, group, head.stop if engine.uses_spans[number] else 0)
            loaded = [run for run in found if run.shards == self._shards[number]]
            state.saved += from_cache + loaded
            # What was loaded may yet be missing from a slower tier.
            whole = [run.first((known - run.start) // run.width) for run in loaded]
            state.taken_over += from_cache + [
                run for run in whole if run.values and not self._one_tier
            ]

    def _place(self, runs: Iterable[Run], table: Sequence[Sequence[Any]]) -> Placed:
        """Each run with its blocks. A window has let go of its older ones."""
        placed: Placed = []
        for run in runs:
            own, kept = table[run.group], [run]
            if self._engine.groups[run.group].kind is not Kind.FULL:
                live = [index for index in range(run.start, run.stop) if not own[index].is_null]
                kept = consecutive(run.group, run.shards, live)
            placed += [(one, own[one.start : one.stop]) for one in kept]
        return placed

    def _prefix(self, state: RequestState, placed: Placed) -> Prefix:
        values = [self._engine.values(state, *pair) for pair in placed]
        return Prefix(values, state.adapter, self._engine.tag_of_salt(state.request.cache_salt))

    def _send(self, batch: _Batch, *, overwrite: bool) -> None:
        batch.prefixes = [self._prefix(*pair) for pair in batch.requests]
        self._engine.commands.outbound.append(Save(batch.job, batch.prefixes, overwrite))

    def _saved(self, batch: _Batch, succeeded: bool) -> None:
        step = self._engine.step_tokens
        for (state, _), prefix in zip(batch.requests, batch.prefixes, strict=True):
            if succeeded:
                self._events.stored(state.request, prefix.values)
            state.saves_in_flight -= 1
            just_past_prompt = 0 < state.save_at - state.request.num_prompt_tokens <= step
            if state.may_save and (state.phase is Phase.FINISHED or just_past_prompt):
                self._touch(state)
