"""The scheduler's side of saves: which blocks go to storage, and when.

A block of full attention is saved after the step that completes it. The blocks that a request did
not compute are offered when it ends, so that no first token waits for that. The store only marks
those that it has already, and so gets back any that it has lost.

A hit needs windows and recurrent state only just before its end, so they are saved only where a hit
is likely to end: at the end of a prompt and of an answer, where prompts fork, and at each multiple
of vLLM's retention interval.
"""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from xferkit.prefix.groups import GroupKind
from xferkit.prefix.spans import Run, consecutive, ending_at, lay_out, span_width, split_spans
from xferkit.vllm.kv.commands import Prefix, SaveCommand, TouchCommand
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.leases import Leases
from xferkit.vllm.kv.misses import Misses
from xferkit.vllm.kv.request import Phase, RequestState, Snapshot
from xferkit.vllm.kv.spares import Spare, Spares

# Seconds between two offers of blocks that were loaded.
_REFILL_EVERY = 1.0

Placed = list[tuple[Run, Sequence[Any]]]


@attrs.define
class _Batch:
    """One job's saves, for several requests."""

    overwrite: bool
    requests: list[tuple[RequestState, Placed]] = attrs.Factory(list)
    blocks: list[Any] = attrs.Factory(list)
    prefixes: list[Prefix] = attrs.Factory(list)
    spares: list[Spare] = attrs.Factory(list)
    job: int = -1

    def add(self, state: RequestState, placed: Placed) -> None:
        self.requests.append((state, placed))
        for _, blocks in placed:
            self.blocks += blocks
        state.saves_in_flight += 1
        state.saves_since_touch += 1


class Saves:
    def __init__(
        self, engine: KVEngine, events: Events, spares: Spares, leases: Leases, misses: Misses
    ) -> None:
        self._engine, self._events, self._spares, self._leases = engine, events, spares, leases
        self._misses = misses
        self._next_refill = 0.0
        self._shards = [engine.topology.shards(group) for group in range(len(engine.groups))]
        self._windows = [
            n for n in engine.sparse_groups if engine.groups[n].kind is GroupKind.WINDOW
        ]
        self._states = [n for n in engine.sparse_groups if engine.groups[n].kind is GroupKind.STATE]
        interval = engine.manager.coordinator.retention_interval
        self._interval = engine.hit_tokens if interval is None else interval
        # The ids of the blocks that would end a span, but are stored singly. To offer them as a
        # span would store them twice.
        self._singles: set[int] = set()
        # What requests that have ended left for the next step.
        self._offers: list[_Batch] = []
        self._untouched: list[RequestState] = []

    @property
    def busy(self) -> bool:
        return bool(self._untouched)

    def step(
        self,
        progress: Sequence[tuple[RequestState, int]],
        snapshots: Mapping[str, Sequence[Snapshot]],
    ) -> None:
        """`progress` has the tokens that each request will have computed after this step."""
        if not (progress or self._offers or self._untouched):
            return
        engine, room = self._engine, self._room()
        adding, replacing = _Batch(overwrite=False), _Batch(overwrite=True)
        for state, computed in progress:
            own = snapshots.get(state.request.request_id, ()) if snapshots else ()
            if (computed < state.save_at and not own) or not (state.prefixes and state.may_save):
                continue
            has_room = room > len(adding.blocks) + len(replacing.blocks)
            if has_room and (placed := self._new_blocks(state, computed, own)):
                batch = replacing if state.load_failed else adding
                batch.add(state, placed)
        for batch in (adding, replacing):
            if batch.requests:
                batch.job = engine.start_job(batch.blocks, functools.partial(self._saved, batch))
                self._send(batch)
        while self._offers:
            self._send(self._offers.pop())
        if self._untouched:
            prefixes = [
                engine.prefix(one, [(run, ()) for run in one.saved]) for one in self._untouched
            ]
            engine.tell(TouchCommand, prefixes)
            self._untouched = []

    def resume(self, state: RequestState) -> None:
        """For a request whose steps were left out of `step`, and which may have no more."""
        if state.prefixes and state.may_save:
            self._take_over(state)

    def finish(self, state: RequestState) -> None:
        """Call it before the request's blocks are freed."""
        # Otherwise it has computed nothing in the blocks that it has.
        if state.prefixes and state.may_save and state.next_unsaved:
            self._offer(state)
            self._events.met(state, state.saved, are_stored=False)
        if not state.saves_in_flight:
            self._leases.ended(state)

    def withdraw_offers(self) -> None:
        """The blocks that wait for the next step may be wiped by then, or need other keys."""
        while self._offers:
            batch = self._offers.pop()
            self._engine.drop_job(batch.job)
            for state, _ in batch.requests:
                self._leases.ended(state)

    def _offer(self, state: RequestState) -> None:
        engine, request = self._engine, state.request
        table, pool = engine.table(request), engine.manager.block_pool
        placed: Placed = []
        new: Placed = []
        if request.num_computed_tokens and engine.held < pool.num_gpu_blocks:
            new = self._last_blocks(state) if self._room() > 0 else []
            placed = self._place(state.taken_over, table) + new
        if placed:
            batch = _Batch(overwrite=state.load_failed)
            batch.add(state, placed)
            done = functools.partial(self._saved, batch)
            batch.job = engine.start_job(batch.blocks, done, sum(len(blocks) for _, blocks in new))
            state.last_save = batch.job
            self._offers.append(batch)
        elif state.taken_over_tokens:
            # Its load marked the head of its prefix as used before the tail was saved. So the load
            # counts as a save, after which the head must be marked again.
            state.saves_since_touch += 1
        # A save holds the request's tail, so vLLM would reuse its head first, without which the
        # tail is of no use. The order is put right when the save has ended. If the tier may not
        # have the tail, that is too late.
        if state.saves_in_flight and self._spares.takes(state) and not state.load_failed:
            engine.hold_until_read(state.last_save, table[0])
        elif state.saves_in_flight and len(table) == 1:
            state.left_blocks = table[0][::-1]
        self._touch(state)

    def _room(self) -> int:
        """How many more new blocks saves may hold. Slow storage must not starve the engine."""
        return int(self._engine.manager.block_pool.num_gpu_blocks) // 2 - self._engine.held_new

    def _touch(self, state: RequestState) -> None:
        """Marks a prefix that took several saves as used, head last. Its tail was saved later than
        its head, so the head would otherwise be evicted first."""
        if state.saves_since_touch > 1 and not state.saves_in_flight and state.prefixes:
            state.saves_since_touch = 1
            if not self._spares.takes(state):
                self._untouched.append(attrs.evolve(state, saved=state.saved[:]))

    def _new_blocks(
        self, state: RequestState, computed: int, snapshots: Sequence[Snapshot]
    ) -> Placed:
        engine, request, runs = self._engine, state.request, []
        # A block has no key until the tokens that its draft KV depends on are known.
        computed, step = min(computed, request.num_tokens - engine.lookahead), engine.step_tokens
        state.save_at = (computed // step + 1) * step
        computed = min(computed, state.max_saved)
        prompt = min(request.num_prompt_tokens - engine.lookahead, state.max_saved)
        if not state.next_unsaved:
            self._take_over(state)
        for number in engine.full_groups:
            group = engine.groups[number]
            start, stop = state.next_unsaved[number], computed // group.block_size
            if start < stop:
                own = [Run(number, self._shards[number], 1, start, stop)]
                if engine.uses_spans[number]:
                    own = lay_out(own[0], group, prompt // group.block_size)
                    if singles := state.found_singly.get(number):
                        own = split_spans(own, singles.__contains__)
                    self._note_forms(request, own)
                state.next_unsaved[number] = own[-1].stop if own else start
                runs += own
        for number in self._windows:
            runs += self._new_window_blocks(state, number, computed)
        placed = self._place(runs, engine.table(request)) if runs else []
        if snapshots:
            placed += self._place_snapshots(state, [s for s in snapshots if s[2] <= computed])
        state.saved += [run for run, _ in placed]
        return placed

    def _new_window_blocks(self, state: RequestState, number: int, computed: int) -> list[Run]:
        engine, request, size = self._engine, state.request, self._engine.groups[number].block_size
        start, stop = state.next_unsaved[number], computed // size
        if start >= stop:
            return []
        state.next_unsaved[number] = stop
        # The same prompt again, a prompt that goes on from it, and one that forks where it did.
        prompt = request.num_prompt_tokens
        fork = request.shared_prefix_boundary
        ends = [prompt - engine.always_computed, prompt, fork]
        if every := self._interval:
            ends += range(start * size // every * every + every, stop * size + every, every)
        wanted: set[int] = set()
        for end in (engine.hit_within(min(end, state.max_saved)) for end in ends):
            if end > state.taken_over_tokens:
                window = engine.needed(number, 0, end)
                wanted.update(range(max(window.start, start), min(window.stop, stop)))
        return consecutive(number, self._shards[number], sorted(wanted))

    def _place_snapshots(self, state: RequestState, snapshots: Sequence[Snapshot]) -> Placed:
        """A state from inside a block comes with the tail of full attention up to there."""
        engine, table = self._engine, self._engine.table(state.request)
        placed: Placed = []
        for number, block_id, tokens in snapshots:
            if not (block := engine.manager.block_pool.blocks[block_id]).is_null:
                placed.append((self._ending_at(tokens, number), [block]))
        for tokens in {tokens for _, _, tokens in snapshots if tokens == engine.hit_within(tokens)}:
            tails = (self._ending_at(tokens, number) for number in engine.full_groups)
            placed += self._place([run for run in tails if run.tail], table)
        return placed

    def _last_blocks(self, state: RequestState) -> Placed:
        """What the last step has added, and what lets a chat's next turn hit up to there."""
        engine, request = self._engine, state.request
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        computed = min(settled, request.num_tokens - engine.always_computed)
        if computed < state.save_at and not engine.sparse_groups:
            return []
        end, table = engine.hit_within(min(computed, state.max_saved)), engine.table(request)
        snapshots, runs = list(state.last_snapshots), list[Run]()
        if self._states and (end := end - end % engine.hit_tokens) > request.num_prompt_tokens:
            snapshots += self._states_at(request, end)
        if end > max(request.num_prompt_tokens, state.taken_over_tokens):
            runs = self._windows_at(end, table)
        state.saved += runs
        return self._new_blocks(state, computed, snapshots) + self._place(runs, table)

    def _states_at(self, request: Any, end: int) -> list[Snapshot]:
        """vLLM keeps the state of an answer's last whole block, and enters it in its cache when the
        request is freed. Only that entry says for sure which state a block holds."""
        engine, snapshots = self._engine, []
        for number in self._states:
            manager = engine.manager.coordinator.single_type_managers[number]
            manager.cache_blocks_on_free(request)
            block = engine.table(request)[number][end // manager.block_size - 1]
            if not block.is_null and block.block_hash_num_tokens == end:
                snapshots.append((number, block.block_id, end))
        return snapshots

    def _windows_at(self, end: int, table: Sequence[Sequence[Any]]) -> list[Run]:
        """The blocks of each window that a hit of `end` tokens needs, or none if any is gone."""
        windows = {number: self._engine.needed(number, 0, end) for number in self._windows}
        if any(table[number][index].is_null for number, own in windows.items() for index in own):
            return []
        return [
            Run(n, self._shards[n], 1, own.start, own.stop) for n, own in windows.items() if own
        ]

    def _ending_at(self, tokens: int, number: int) -> Run:
        return ending_at(tokens, number, self._engine.groups[number], self._shards[number])

    def _take_over(self, state: RequestState) -> None:
        """Notes the blocks that the request did not compute, in the form they are stored in."""
        engine = self._engine
        state.taken_over_tokens = tokens = min(max(state.local, state.hit.tokens), state.max_saved)
        state.next_unsaved = [0] * len(engine.groups)
        refills = bool(state.hit.tokens) and (bool(state.leases) or self._may_refill())
        for number in engine.full_groups:
            group = engine.groups[number]
            known = tokens // group.block_size
            own = (run.covering(range(known)) for run in state.hit.runs if run.group == number)
            found = [run for run in own if run.values]
            state.next_unsaved[number] = found[-1].stop if found else known
            self._follow_found_forms(state, number, known)
            if state.load_failed:
                continue
            if engine.uses_spans[number]:
                self._note_forms(state.request, found)
            head = Run(number, self._shards[number], 1, 0, found[0].start if found else known)
            from_cache = self._as_stored(state.request, head)
            loaded = [run for run in found if run.shards == self._shards[number]]
            state.saved += from_cache + loaded
            whole = [run.first((known - run.start) // run.width) for run in loaded]
            whole = [run for run in whole if run.values]
            state.taken_over += from_cache + whole if refills else from_cache
            if self._spares.takes(state):
                # They are saved when vLLM lets go of them, so no offer need bring them back now.
                placed = self._place(from_cache + whole, engine.table(state.request))
                self._spares.mark(self._spares.add(engine.prefix(state, placed)))
                state.taken_over = []
        if self._windows and not state.load_failed:
            windows = self._windows_at(engine.hit_within(tokens), engine.table(state.request))
            state.saved += windows
            if refills or not state.hit.tokens:
                state.taken_over += windows
        self._events.met(state, state.saved)

    def _follow_found_forms(self, state: RequestState, number: int, known: int) -> None:
        """What a lookup found past the `known` blocks is computed, and saved in the form that it
        was found in. Later lookups find that form too, so a host that lost it must get it back."""
        width = span_width(self._engine.groups[number])
        state.found_singly[number] = singles = set[int]()
        for run in state.found.runs:
            if run.group != number or run.stop <= known or run.tail:
                continue
            if run.width == 1:
                singles.update(
                    range(run.start // width * width + width - 1, run.stop + width - 1, width)
                )
            elif state.load_failed and run.start < known:
                state.next_unsaved[number] = known - known % width

    def _note_forms(self, request: Any, runs: Iterable[Run]) -> None:
        for run in runs:
            width = span_width(self._engine.groups[run.group])
            if (first := run.start - run.start % width + width - 1) < run.stop:
                last_blocks = self._engine.table(request)[run.group][first : run.stop : width]
                note = self._singles.update if run.width == 1 else self._singles.difference_update
                note(block.block_id for block in last_blocks)

    def _as_stored(self, request: Any, blocks: Run) -> list[Run]:
        """Groups blocks of vLLM's cache as they were grouped when they were saved or loaded."""
        engine, own = self._engine, self._engine.table(request)[blocks.group]
        spans_until = blocks.stop if engine.uses_spans[blocks.group] else 0
        runs = lay_out(blocks, engine.groups[blocks.group], spans_until)
        return split_spans(runs, lambda index: own[index].block_id in self._singles)

    def _may_refill(self) -> bool:
        """What was loaded may yet be missing from a slower tier, so it is offered too. That holds
        its blocks for a step or two, which would slow a burst of hits, so it is done only now and
        then."""
        if len(self._engine.tiers) == 1 or time.monotonic() < self._next_refill:
            return False
        self._next_refill = time.monotonic() + _REFILL_EVERY
        return True

    def _place(self, runs: Iterable[Run], table: Sequence[Sequence[Any]]) -> Placed:
        """Each run with its blocks. A window has let go of its older ones."""
        placed: Placed = []
        for run in runs:
            own, kept = table[run.group], [run]
            if self._engine.groups[run.group].kind is not GroupKind.FULL:
                live = [index for index in range(run.start, run.stop) if not own[index].is_null]
                kept = consecutive(run.group, run.shards, live)
            placed += [(one, own[one.start : one.stop]) for one in kept]
        return placed

    def _send(self, batch: _Batch) -> None:
        batch.prefixes = [self._engine.prefix(*pair) for pair in batch.requests]
        for (state, _), prefix in zip(batch.requests, batch.prefixes, strict=True):
            state.last_save = batch.job
            self._events.saving(state, prefix)
            if self._spares.takes(state):
                batch.spares += self._spares.add(prefix)
        self._engine.commands.outbound.append(
            SaveCommand(batch.job, batch.prefixes, batch.overwrite)
        )

    def _saved(self, batch: _Batch, succeeded: bool) -> None:
        step = self._engine.step_tokens
        self._spares.mark(batch.spares)
        self._events.saved(batch.prefixes)
        for (state, _), prefix in zip(batch.requests, batch.prefixes, strict=True):
            self._misses.saved(prefix.values, succeeded)
            state.saves_in_flight -= 1
            if state.left_blocks and not state.saves_in_flight:
                self._spares.requeue(state.left_blocks)
            prompt = state.request.num_prompt_tokens - self._engine.lookahead
            just_past_prompt = 0 < state.save_at - prompt <= step
            if state.may_save and (state.phase is Phase.FINISHED or just_past_prompt):
                self._touch(state)
            if state.has_finished and not state.saves_in_flight:
                self._leases.ended(state)
