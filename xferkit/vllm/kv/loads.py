"""The scheduler's side of loads from storage."""

from typing import Any

from xferkit.vllm.kv.commands import LoadCommand
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.request import RequestState


class Loads:
    def __init__(self, engine: KVEngine) -> None:
        self._engine = engine
        # For each request that is loading: what it brings, and its spare blocks.
        self._running: dict[str, tuple[str, list[Any]]] = {}
        self._bringers: dict[str, RequestState] = {}

    def is_coming(self, state: RequestState) -> bool:
        """Whether another request is loading what this one needs next. vLLM's own cache will have
        that in a moment, so the two need not load it twice."""
        if not (self._bringers and self._engine.manager.enable_caching):
            return False
        other = self._bringers.get(self._next_prefix(state))
        if other and self._engine.sparse_groups:
            other.keep_pieces_at(state.hit.tokens)
        return other is not None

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
        prefix = self._next_prefix(state)
        self._running[name] = (prefix, spare)
        self._bringers[prefix] = state
        engine.commands.inbound.append(
            LoadCommand(name, values, state.adapter, timed=bool(hit.slow_tier))
        )
        return True

    def ended(self, name: str) -> None:
        if name in self._running:
            prefix, spare = self._running.pop(name)
            self._engine.release(spare)
            if (bringer := self._bringers.get(prefix)) and bringer.request.request_id == name:
                del self._bringers[prefix]

    def _next_prefix(self, state: RequestState) -> str:
        """The shortest prefix of a request's hit that vLLM's cache could serve after its load. A
        load brings windows and states only for the hit's end."""
        assert state.prefixes
        engine = self._engine
        tokens = state.hit.tokens if engine.sparse_groups else state.local + engine.match_tokens
        return state.prefixes.digest(tokens)
