"""The scheduler's side of loads from storage."""

from collections.abc import Callable, Sequence
from typing import Any

from xferkit.vllm.kv.commands import LoadCommand, Values
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.request import RequestState


class Loads:
    def __init__(
        self, engine: KVEngine, slow_tiers: Sequence[str], on_end: Callable[[RequestState], None]
    ) -> None:
        """`on_end` is called when a load has ended on every rank."""
        self._engine, self._slow_tiers, self._on_end = engine, slow_tiers, on_end
        # The requests that are loading, by their names, and by what they bring.
        self.running: dict[str, RequestState] = {}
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

    def start(self, state: RequestState) -> None:
        """The load fails if the request has no hit, or if there are no blocks to spare for it."""
        engine, name = self._engine, state.request.request_id
        values, own, spare = self._place(state)
        prefix = self._next_prefix(state) if values else None

        def ended(_: bool) -> None:
            del self.running[name]
            if prefix and self._bringers.get(prefix) is state:
                del self._bringers[prefix]
            self._on_end(state)

        # vLLM keeps a request's blocks for its load only until it has been told to start it.
        job = engine.start_job(spare + own if state.start.is_early else spare, ended, new_blocks=0)
        engine.release(spare)
        self.running[name] = state
        engine.ranks_in_tier = engine.topology.ranks
        if prefix:
            self._bringers[prefix] = state
        is_slow = state.slowest_tier in self._slow_tiers
        engine.commands.inbound.append(
            LoadCommand(name, job, values, state.adapter, is_slow, state.start)
        )

    def _place(self, state: RequestState) -> tuple[list[Values], list[Any], list[Any]]:
        """The values of its hit, and the blocks that they fill: its own, and spare ones."""
        engine, hit = self._engine, state.hit
        table, pool = engine.table(state.request), engine.manager.block_pool
        values, filled, spare = [], list[Any](), list[Any]()
        for found in hit.runs:
            wanted = engine.needed(found.group, state.local, hit.tokens)
            if not (run := found.covering(wanted)).values:
                continue
            # A span may reach into blocks that other requests share, or past the hit. Those parts
            # of it go to blocks that nobody uses.
            before, after = max(wanted.start - run.start, 0), max(run.stop - wanted.stop, 0)
            if before + after > pool.get_num_free_blocks():
                return [], [], spare
            unused = pool.get_new_blocks(before + after)
            own = table[run.group][run.start + before : run.stop - after]
            spare += unused
            filled += own
            values.append(engine.values(state, run, [*unused[:before], *own, *unused[before:]]))
        return values, filled, spare

    def _next_prefix(self, state: RequestState) -> str:
        """The shortest prefix of a request's hit that vLLM's cache could serve after its load. A
        load brings windows and states only for the hit's end."""
        assert state.prefixes
        engine = self._engine
        tokens = state.hit.tokens if engine.sparse_groups else state.local + engine.match_tokens
        return state.prefixes.digest(tokens)
