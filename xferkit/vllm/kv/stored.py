"""The scheduler's dealings with storage: what to load, what to save, and what to keep fresh."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xferkit.connector import Connector
from xferkit.metrics import Metrics
from xferkit.vllm.kv.commands import Load, Row, Save
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.groups import Kind
from xferkit.vllm.kv.keys import Prefixes
from xferkit.vllm.kv.shards import record_suffixes
from xferkit.vllm.kv.track import Hit, Phase, Track


class Stored:
    def __init__(
        self,
        engine: Engine,
        index: Connector,
        metrics: Metrics,
        events: Events,
        in_background: Callable[..., object],
    ) -> None:
        self._engine = engine
        self._index = index
        self._metrics = metrics
        self._events = events
        self._in_background = in_background
        # Changed when the operator resets the cache, which leaves all earlier records behind.
        self.epoch = ""

    def find(self, prefixes: Prefixes, local: int, tokens: int) -> Hit:
        """The longest prefix that every rank can load for every group. Waits for storage."""
        engine, shards = self._engine, {}
        # The last token is always computed, for its logits.
        limit = longest = (tokens - 1) // engine.hit_tokens * engine.hit_tokens
        by_kind = sorted(enumerate(engine.groups), key=lambda pair: pair[1].kind is not Kind.FULL)
        for number, group in by_kind:
            size, start = group.block_size, local // group.block_size
            # Most lookups miss at once, so ask for few blocks first.
            count = 1 if group.kind is Kind.FULL else limit
            while start < limit // size:
                batch = range(start, min(start + count, limit // size))
                shards.update(self._probe(prefixes, number, batch))
                if group.kind is Kind.FULL:
                    limit = next((i * size for i in batch if (number, i) not in shards), limit)
                start, count = batch.stop, count * 8
        end = next(
            (
                end
                for end in range(limit - limit % engine.hit_tokens, local, -engine.hit_tokens)
                if all((g, i) in shards for g, _ in by_kind for i in engine.needed(g, local, end))
            ),
            local,
        )
        if end < longest:
            self._metrics.count(misses=1)
        return Hit(end, shards)

    def load(self, track: Track) -> None:
        engine, table = self._engine, self._engine.table(track.request)
        rows = [
            self._row(track, group, index, table[group][index], track.hit.shards[group, index])
            for group in range(len(engine.groups))
            for index in engine.needed(group, track.local, track.hit.tokens)
        ]
        rows.sort(key=lambda row: row.first_token)
        engine.commands.inbound.append(Load(track.request.request_id, rows))

    def save(
        self,
        progress: Iterable[tuple[Track, int]],
        states: Mapping[str, Sequence[tuple[int, int, int]]],
    ) -> None:
        """Saves the blocks that this step completes. `states` has `(group, block, tokens)` for
        each snapshot of recurrent state that it takes."""
        engine, pool = self._engine, self._engine.manager.block_pool
        batches: dict[bool, list[tuple[Track, Row, Any]]] = {False: [], True: []}
        # Slow storage must not starve the engine of blocks. What is put off is tried again later.
        room = None
        for track, computed in progress:
            snapshots = states.get(track.request.request_id, ())
            advanced = computed // engine.step_tokens > track.saved // engine.step_tokens
            if not (advanced or snapshots) or not track.prefixes or not track.may_save:
                continue
            room = pool.num_gpu_blocks // 2 - engine.held_blocks if room is None else room
            if room <= 0:
                return self._start(batches)
            table = engine.table(track.request)
            found = [
                (group, index, table[group][index])
                for group, size in enumerate(group.block_size for group in engine.groups)
                if engine.groups[group].kind is not Kind.STATE
                for index in range(track.saved // size, computed // size)
            ] + [
                (group, tokens // engine.groups[group].block_size - 1, pool.blocks[block])
                for group, block, tokens in snapshots
                if tokens % engine.groups[group].block_size == 0 and tokens <= computed
            ]
            rows = [
                (track, self._row(track, group, index, block), block)
                for group, index, block in found
                if not block.is_null
            ]
            batches[track.load_failed] += sorted(rows, key=lambda row: row[1].first_token)
            track.saved = max(track.saved, computed)
            room -= len(rows)
        self._start(batches)

    def refresh(self, track: Track) -> None:
        """Marks a whole prefix as used, head last. Its tail was saved later than its head, and a
        head that vLLM's own cache serves is never loaded: either way the head would go first."""
        if track.prefixes and track.may_save and track.saved >= self._engine.hit_tokens:
            prefixes = track.prefixes
            prefixes.digest(track.saved)  # Leaves the other thread nothing to extend.
            self._in_background(self._touch, prefixes, track.saved, track.hit.shards)

    def _start(self, batches: Mapping[bool, list[tuple[Track, Row, Any]]]) -> None:
        for overwrite, batch in batches.items():
            if batch:
                tracks, rows, blocks = zip(*batch, strict=True)
                for track in set(tracks):
                    track.saves += 1
                done = functools.partial(self._saved, tracks, rows)
                job = self._engine.start_job(list(blocks), done)
                self._engine.commands.outbound.append(Save(job, rows, overwrite))

    def _saved(self, tracks: Sequence[Track], rows: Sequence[Row], succeeded: bool) -> None:
        if succeeded:
            self._events.stored((track.request for track in tracks), rows)
        for track in set(tracks):
            track.saves -= 1
            decoding = track.saved > track.request.num_prompt_tokens
            if not track.saves and (track.phase is Phase.FINISHED or not decoding):
                self.refresh(track)

    def _row(self, track: Track, group: int, index: int, block: Any, shards: int = 0) -> Row:
        assert track.prefixes
        engine = self._engine
        key = self._key(track.prefixes, group, index)
        first_token = index * engine.groups[group].block_size
        return Row(key, group, block.block_id, first_token, shards or engine.topology.shards(group))

    def _key(self, prefixes: Prefixes, group: int, index: int) -> str:
        digest = prefixes.digest((index + 1) * self._engine.groups[group].block_size)
        return f"kv/{self._engine.label}/{self.epoch}{digest}"

    def _probe(self, prefixes: Prefixes, group: int, batch: range) -> dict[tuple[int, int], int]:
        topology, found = self._engine.topology, {}
        keys = {index: self._key(prefixes, group, index) for index in batch}
        for shards in topology.shardings(group):
            complete = list(keys)
            suffixes = record_suffixes(topology, group, shards)
            for asked in filter(None, (suffixes[:1], suffixes[1:])):
                answers = iter(self._index.contains(keys[i] + s for i in complete for s in asked))
                complete = [i for i in complete if False not in [next(answers) for _ in asked]]
            for index in complete:
                found[group, index] = shards
                del keys[index]
        return found

    def _touch(
        self, prefixes: Prefixes, tokens: int, shards: Mapping[tuple[int, int], int]
    ) -> None:
        topology = self._engine.topology
        blocks = sorted(
            (index * group.block_size, number, index)
            for number, group in enumerate(self._engine.groups)
            for index in range(tokens // group.block_size)
        )
        self._index.touch(
            {
                self._key(prefixes, group, index) + suffix: 0
                for _, group, index in blocks
                for suffix in record_suffixes(
                    topology, group, shards.get((group, index), topology.shards(group))
                )
            }
        ).result()
