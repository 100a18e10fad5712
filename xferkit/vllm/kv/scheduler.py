"""The scheduler half: follows each request, and decides what the workers move.

Every method runs on the step thread, and none waits. Lookups run on threads of its own.
"""

import contextlib
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from xferkit.metrics import Metrics
from xferkit.runtime.threads import Threads
from xferkit.vllm import identity
from xferkit.vllm.handoff import Handoff
from xferkit.vllm.kv.commands import Commands, End, Expect, RankInfo, Report
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.groups import Group, Kind
from xferkit.vllm.kv.keys import Prefixes
from xferkit.vllm.kv.stored import Stored
from xferkit.vllm.kv.track import Hit, Lookup, Phase, Track
from xferkit.vllm.metrics import Deltas
from xferkit.vllm.setup import Setup

log = logging.getLogger("xferkit")


class Scheduler:
    def __init__(
        self,
        vllm_config: Any,
        setup: Setup,
        groups: Sequence[Group],
        manager: Any,
        ranks: Mapping[tuple[int, int], RankInfo],
    ) -> None:
        self._settings = setup.settings
        model = identity.describe_model(vllm_config, setup.settings.weights_id)
        self._engine = engine = Engine(vllm_config, groups, manager, ranks, model)
        self._root = identity.digest(engine.identity)
        self._adapters = identity.Adapters()
        self._metrics = Metrics()
        self._metrics.count(misses=0, recomputes=0, rejections=0, expiries=0)
        self.events = Events(vllm_config, engine)
        self._tracks: dict[str, Track] = {}
        self._step = 0
        self._stored = self._handoff = None
        sources = [self._metrics.snapshot]
        with contextlib.ExitStack() as stack:
            if setup.settings.tiers:
                index = stack.enter_context(setup.open_index())
                sources.append(index.stats)
                # Apart from the lookups, so that a long prefix being marked delays no request.
                upkeep = Threads("upkeep", 1)
                stack.callback(upkeep.close, timeout=setup.settings.tier_timeout)
                self._stored = Stored(engine, index, self._metrics, self.events, upkeep.submit)
            if setup.settings.transport:
                self._handoff = Handoff(vllm_config, setup, engine, self._metrics)
                stack.callback(self._handoff.close)
            self._lookups = Threads("lookup", 4)
            stack.callback(self._lookups.close, timeout=1)
            self.close = stack.pop_all().close
        self.deltas = Deltas("scheduler", *sources)

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, though it may have no request."""
        return self._engine.busy or bool(self._handoff and self._handoff.busy)

    @property
    def frees_soon(self) -> bool:
        return self._engine.frees_soon

    def add(self, request: Any) -> Track:
        if (track := self._tracks.get(request.request_id)) is None:
            track = self._tracks[request.request_id] = Track(request)
            if self._handoff:
                self._handoff.add(track)
        return track

    def match(self, request: Any, local: int) -> int | None:
        """How many tokens past `local` will be loaded, or None if that is not known yet."""
        track = self.add(request)
        if track.phase is Phase.ACTIVE:
            track.move(Phase.NEW)
            track.lookup = None
        track.local, track.asked_in_step = local, self._step
        if track.rejection:
            return 1  # A connector can fail a request only through a load.
        if not self._looked_up(track):
            return None
        if track.load_failed or getattr(request, "skip_reading_prefix_cache", False):
            return 0
        remote = self._handoff.consumer.offered_tokens(track) if self._handoff else 0
        return max(remote or track.hit.tokens, local) - local

    def allocated(self, request: Any, external: int) -> None:
        track = self.add(request)
        if track.phase is not Phase.NEW:
            return
        track.move(Phase.LOADING if external else Phase.ACTIVE)
        track.saved = min(track.local, track.saved) if track.load_failed else track.local
        inbound, name = self._engine.commands.inbound, request.request_id
        if self._handoff and self._handoff.consumer.ask(track, external):
            return
        if track.rejection and external:
            log.warning("failing request %r: %s", name, track.rejection)
            self._metrics.count(rejections=1)
            inbound += [Expect(name), End(name, fatal=True)]
        elif self._stored and external and track.local + external == track.hit.tokens:
            track.saved = track.hit.tokens
            self._stored.load(track)
        elif external:
            inbound += [Expect(name), End(name)]

    def build(self, output: Any) -> Commands:
        progress = []
        for name, scheduled in output.num_scheduled_tokens.items():
            track = self._tracks[name]
            request = track.request
            # Another connector loads in this very step. If that fails, it is known too late.
            foreign = request.num_computed_tokens >= track.local + self._engine.hit_tokens
            if foreign and track.asked_in_step == self._step:
                track.may_save = False
            # Past `num_tokens` lie drafts, and tokens that are not sampled yet.
            progress.append(
                (track, min(request.num_computed_tokens + scheduled, request.num_tokens))
            )
        if self._handoff:
            self._handoff.step(progress)
        if self._stored:
            state = output.kv_connector_block_state
            self._stored.save(progress, state.boundary_state_offloads if state else {})
        if not self._tracks and not (self._handoff and self._handoff.busy):
            self.deltas.mark()  # This may be the last step for a long time.
        self._step += 1
        return self._engine.take_commands()

    def absorb(self, report: Report | None, loads_ended: set[str]) -> None:
        if report:
            self._engine.absorb(report)
            self.events.evicted(report.evicted)
            for name, sound in report.sound_tokens:
                if track := self._tracks.get(name):
                    track.sound = sound if track.sound is None else min(sound, track.sound)
        for track in filter(None, map(self._tracks.get, loads_ended)):
            if track.phase is Phase.LOADING:
                if self._handoff:
                    self._handoff.consumer.finish(track, delivered=track.sound is None)
                if track.sound is None:
                    track.move(Phase.ACTIVE)
                else:
                    self._recompute(track, track.sound)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """The request's blocks may be freed at once: a job holds those that it still needs."""
        track = self.add(request)
        del self._tracks[request.request_id]
        if track.phase is Phase.LOADING:
            self._engine.commands.inbound.append(End(request.request_id))
        track.move(Phase.FINISHED)
        if self._stored and not track.saves:
            self._stored.refresh(track)
        self.deltas.mark()
        return self._handoff.finish(track) if self._handoff else None

    def reset(self) -> None:
        """The operator says that what is stored no longer holds. Other instances may still use it,
        so it is left behind rather than deleted."""
        if self._stored:
            self._stored.epoch = uuid.uuid4().hex + "-"
            for track in self._tracks.values():
                track.may_save, track.lookup = False, None

    def _looked_up(self, track: Track) -> bool:
        lookup = track.lookup
        if lookup is None or track.local < lookup.local:
            remote = self._handoff and self._handoff.consumer.expects(track)
            search = not remote and not track.load_failed
            future = self._lookups.submit(self._look_up, track.request, track.local, search)
            deadline = time.monotonic() + self._settings.tier_timeout
            lookup = track.lookup = Lookup(track.local, deadline, future)
            track.hit = Hit()
        if not lookup.future.done():
            return time.monotonic() > lookup.deadline
        track.prefixes, track.hit = lookup.future.result()
        return True

    def _look_up(self, request: Any, local: int, search: bool) -> tuple[Prefixes | None, Hit]:
        try:
            lora = request.lora_request
            adapter = self._adapters.digest(lora) if lora else None
            # A resumable request's tokens can be replaced after they are computed.
            if (lora and not adapter) or request.resumable:
                return None, Hit()
            prefixes = Prefixes(request, self._root, adapter, self._engine.step_tokens)
            prefixes.digest(request.num_tokens)
            if self._stored and search:
                return prefixes, self._stored.find(prefixes, local, request.num_tokens)
            return prefixes, Hit()
        except Exception:
            log.exception("request %r goes without the KV store", request.request_id)
            return None, Hit()

    def _recompute(self, track: Track, sound: int) -> None:
        """Does what vLLM does under `kv_load_failure_policy="recompute"`. Told of the failure, vLLM
        would fail the request by default, and under `MultiConnector` its policy is out of reach."""
        engine, request = self._engine, track.request
        track.move(Phase.NEW)
        track.sound, track.load_failed, track.lookup = None, True, None
        track.saved = track.local
        if track.rejection:
            return
        self._metrics.count(recomputes=1)
        if [group.kind for group in engine.groups] == [Kind.FULL] and sound > track.local:
            # The next attempt finds these in vLLM's own cache.
            engine.manager.cache_blocks(request, sound)
            track.saved = sound
        engine.manager.free(request)
        request.num_computed_tokens = 0
