"""vLLM's KV events for what this instance would load, and from where, for cache-aware routers.

The step thread only says which values the engine has met. All else happens on the thread of a
`Watch`, which asks the tiers and publishes what has changed. It does not leave that to the next
step, since an engine with no request takes none.

    prefix/catalog.py  what each tier has, and what routers have been told
    watch.py           when the tiers are asked
    announcements.py   the events themselves
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, KVEventBatch

from xferkit.prefix.catalog import Catalog, Changes, Place
from xferkit.prefix.keys import Prefixes
from xferkit.prefix.spans import Run, keys_of
from xferkit.vllm.identity import Adapter
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.announcements import Announcements
from xferkit.vllm.kv.commands import Prefix
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.groups import has_several_schedulers
from xferkit.vllm.kv.request import RequestState
from xferkit.vllm.kv.watch import Watch, in_slices
from xferkit.vllm.setup import Setup

# The most seconds for which an engine goes on stepping for the sake of its events.
_LONGEST_WAIT = 2.0
# How many values that no tier has are remembered, beside some for each of the GPU's blocks.
_ABSENT, _ABSENT_A_BLOCK = 1 << 14, 4


class Events:
    """Its public methods are for the step thread. They do nothing if events are off."""

    def __init__(self, vllm_config: Any, setup: Setup, engine: KVEngine, core: KVCore) -> None:
        config = vllm_config.kv_events_config
        self._enabled = bool(engine.tiers and config and config.enable_kv_cache_events)
        self._setup, self._engine, self._core = setup, engine, core
        self._watch: Watch | None = None
        if not self._enabled:
            return
        # A router matches a prompt block by block, and a span loads only whole.
        engine.store_blocks_singly()
        self._announcements = Announcements(engine)
        # Schedulers in lockstep must all take the same steps.
        self._may_step = not has_several_schedulers(vllm_config)
        self._steps_until = 0.0
        self._weights_are_known = True
        core.before_weights_may_change(self._doubt_weights)
        self._catalog: Catalog | None = None
        # Keeps what was made before a reset from being published after it. Guards `_resets`.
        self._publishing = threading.Lock()
        self._resets = self._resets_heard = 0

    def connect(self, stack: contextlib.ExitStack) -> None:
        """It has a connector of its own, so that no request's lookup waits behind a sweep."""
        if not self._enabled:
            return
        engine, index = self._engine, stack.enter_context(self._setup.open_index())
        if self._catalog is None:
            slow, local = self._setup.slow_tiers(), index.local_tiers()
            places = [
                Place(
                    MEDIUM_STORAGE if tier in slow else MEDIUM_CPU,
                    "LOCAL" if tier in local else "REMOTE",
                )
                for tier in engine.tiers
            ]
            blocks = engine.manager.block_pool.num_gpu_blocks
            self._catalog = Catalog(places, _ABSENT + _ABSENT_A_BLOCK * blocks)
        self._resets_heard = self._resets
        self._watch = watch = Watch(index, engine.tiers, self._catalog, self._tell)
        stack.callback(self._disconnect, watch)
        self.forget_all()  # A process checkpoint may be restored on another host.

    @property
    def busy(self) -> bool:
        """Workers report their evictions in steps, and write-behind evicts after a save's end."""
        watch = self._watch
        if not watch or watch.has_caught_up or time.monotonic() > self._steps_until:
            return False
        return self._may_step and not self._core.is_asleep

    def started(self, state: RequestState) -> None:
        """A request has been given blocks, and so its keys follow from the ranks' weights."""
        if self._watch and state.prefixes:
            if not self._weights_are_known and self._catalog is not None:
                self._weights_are_known = True
                self._post(self._catalog.unmute)
            self.met(state, state.found.runs)

    def met(self, state: RequestState, runs: Sequence[Run], *, are_stored: bool = True) -> None:
        """Notes values of a request. If they `are_stored`, or may be, the tiers are asked now."""
        if self._watch and runs and state.prefixes:
            named = (state.request, state.prefixes, state.adapter, self._engine.key_label)
            self._post(self._enter, *named, tuple(runs), are_stored)

    def saving(self, state: RequestState, prefix: Prefix) -> None:
        if self._watch:
            self.met(state, [values.run for values in prefix.values], are_stored=False)

    def saved(self, prefixes: Sequence[Prefix]) -> None:
        """A save of these has ended, however it went."""
        if self._watch:
            self._post(self._expect, prefixes)

    def evicted(self, record_names: Sequence[str]) -> None:
        if record_names and (watch := self._watch) and (catalog := self._catalog) is not None:
            self._post(lambda: watch.doubt(catalog.with_records(record_names)))

    def forget_all(self) -> None:
        if (watch := self._watch) and (catalog := self._catalog) is not None:
            self._post(lambda: watch.forget(catalog.entries()))

    def cache_was_reset(self) -> None:
        """vLLM has queued `AllBlocksCleared`, at which routers drop the blocks of every medium.
        That goes out now, so that what is still stored can be announced again."""
        if self._watch:
            with self._publishing:
                self._resets += 1
                self._publish(self._engine.manager.take_events())
            self._post(self._start_over, self._resets, not self._weights_are_known)

    def _doubt_weights(self) -> None:
        self._weights_are_known = False

    def _disconnect(self, watch: Watch) -> None:
        watch.close()
        self._watch = None

    def _post(self, call: Callable[..., object], *arguments: object) -> None:
        assert self._watch
        self._steps_until = time.monotonic() + _LONGEST_WAIT
        self._watch.post(call, *arguments)

    def _publish(self, events: list[Any]) -> None:
        if events:
            # vLLM closes its publisher before it shuts its connector down.
            with contextlib.suppress(RuntimeError):
                self._core.publish(KVEventBatch(ts=time.time(), events=events))

    # These run on the thread of the watch.

    def _enter(
        self,
        request: Any,
        prefixes: Prefixes,
        adapter: Adapter | None,
        label: str,
        runs: Sequence[Run],
        are_stored: bool,
    ) -> None:
        engine, catalog, watch, entries = self._engine, self._catalog, self._watch, []
        assert catalog is not None and watch
        if adapter:
            watch.forget(catalog.outdated_by((adapter.name, adapter.content)))
        for run in runs:
            suffixes, unknown = engine.suffixes(run.group, run.shards), {}
            keys = keys_of(run, engine.groups[run.group], prefixes, label)
            for number, key in enumerate(in_slices(keys)):
                if entry := catalog.use((key, suffixes)):
                    entries.append(entry)
                else:
                    unknown[number] = (key, suffixes)
            for entry in in_slices(self._announcements.entries(request, adapter, run, unknown)):
                catalog.add(entry)
                entries.append(entry)
        if are_stored:
            watch.expect(entries)

    def _expect(self, prefixes: Sequence[Prefix]) -> None:
        catalog, watch = self._catalog, self._watch
        assert catalog is not None and watch
        names = [
            (key, self._engine.suffixes(run.group, run.shards))
            for prefix in prefixes
            for run, keys, _ in prefix.values
            for key in keys
        ]
        entries = list(filter(None, map(catalog.use, in_slices(names))))
        watch.expect(entries)
        # The tier may have lost one since it was last asked, and not have got it back.
        watch.doubt(entries, only_first_tier=True)

    def _start_over(self, resets: int, mute: bool) -> None:
        assert self._catalog is not None and self._watch
        self._resets_heard = resets
        self._catalog.clear(mute=mute)
        # What only the GPU held has been saved, in no step.
        self._watch.doubt(self._catalog.entries(), only_first_tier=True)

    def _tell(self, changes: Changes) -> None:
        events = self._announcements.events(changes)
        with self._publishing:
            if self._resets_heard == self._resets:
                self._publish(events)
