"""The scheduler's side of loads from storage."""

from typing import Any

from xferkit.vllm.kv.commands import Load
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.request import RequestState


class Loads:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # For each request that is loading: what its first new block holds, and its spare blocks.
        self._running: dict[str, tuple[str, list[Any]]] = {}
        self._first_blocks: dict[str, str] = {}

    def is_coming(self, state: RequestState) -> bool:
        """Whether another request is loading this one's next block. vLLM's own cache will have that
        block in a moment, so the two need not load it twice."""
        if not (self._first_blocks and self._engine.manager.enable_caching):
            return False
        reaches = state.local + self._engine.match_tokens < state.request.num_tokens
        return reaches and self._first_block(state) in self._first_blocks

    def start(self, state: RequestState) -> bool:
        """False if there are no blocks to spare for it."""
        engine, hit, name = self._engine, state.hit, state.request.request_id
        table, pool = engine.table(state.request), engine.manager.block_pool
        needed = [engine.needed(group, state.local, hit.tokens) for group in range(len(table))]
        values, spare = [], list[Any]()
        for found in hit.runs:
            wanted = needed[found.group]
            if not (run := found.covering(wanted)).values:
                continue
            # A span may reach into blocks that other requests share, or past the hit. Those parts
            # of it go to blocks that nobody uses.
            before, after = max(wanted.start - run.start, 0), max(run.stop - wanted.stop, 0)
            if before + after > pool.get_num_free_blocks():
                engine.release(spare)
                return False
            unused = pool.get_new_blocks(before + after)
            spare += unused
            own = table[run.group][run.start + before : run.stop - after]
            values.append(engine.values(state, run, [*unused[:before], *own, *unused[before:]]))
        first = self._first_block(state)
        self._running[name] = (first, spare)
        self._first_blocks[first] = name
        engine.commands.inbound.append(Load(name, values, state.adapter, timed=bool(hit.slow_tier)))
        return True

    def ended(self, name: str) -> None:
        if name in self._running:
            first, spare = self._running.pop(name)
            self._engine.release(spare)
            if self._first_blocks.get(first) == name:
                del self._first_blocks[first]

    def _first_block(self, state: RequestState) -> str:
        assert state.prefixes
        return state.prefixes.digest(state.local + self._engine.match_tokens)
