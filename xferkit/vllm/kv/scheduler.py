"""The scheduler half: follows each request, and decides what the workers move.

Every method runs on the step thread. None waits, but for a few milliseconds for a lookup.
"""

import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xferkit import Connector, InputError, Metrics, Pressure
from xferkit.prefix.groups import Group, GroupKind
from xferkit.prefix.keys import Prefixes
from xferkit.prefix.search import Hit, Search
from xferkit.vllm import client_params, identity
from xferkit.vllm.internals import KVCore
from xferkit.vllm.kv.commands import (
    Commands,
    GiveUpCommand,
    KVReport,
    Prefix,
    RankInfo,
    Start,
)
from xferkit.vllm.kv.engine import KVEngine
from xferkit.vllm.kv.events import Events
from xferkit.vllm.kv.groups import has_several_schedulers
from xferkit.vllm.kv.handoff import Handoff
from xferkit.vllm.kv.leases import Leases
from xferkit.vllm.kv.loads import Loads
from xferkit.vllm.kv.lockstep import Lockstep
from xferkit.vllm.kv.lookups import Lookups
from xferkit.vllm.kv.misses import Misses
from xferkit.vllm.kv.overlap import Overlap, can_overlap
from xferkit.vllm.kv.request import Phase, RequestState, Snapshot, prompt_of
from xferkit.vllm.kv.revisions import KVRevisions
from xferkit.vllm.kv.saves import Saves
from xferkit.vllm.kv.spares import Spares
from xferkit.vllm.kv.speeds import Speeds
from xferkit.vllm.kv.startup import log_start
from xferkit.vllm.kv.worker import save_now
from xferkit.vllm.media import Media
from xferkit.vllm.metrics import Deltas, TokenCounts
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
        self._lockstep = Lockstep() if has_several_schedulers(vllm_config) else None
        self._vllm_config, self._setup = vllm_config, setup
        self._core = core = KVCore(manager)
        configured = identity.describe_kv(vllm_config, setup.settings)
        tiers, infos = setup.settings.tiers, self._every_rank(ranks)
        self._revisions = KVRevisions(core, configured, infos, self._weights_changed)
        model = self._revisions.model
        self._engine = engine = KVEngine(vllm_config, groups, manager, infos, model, tiers)
        self._adapters = identity.Adapters()
        self._media = Media(vllm_config, "kv")
        self._metrics = Metrics()
        self._metrics.count(misses=0, recomputes=0, declined_loads=0, rejections=0, expiries=0)
        self._tokens, self._transport = TokenCounts(self._metrics, tiers), setup.settings.transport
        self._events = Events(vllm_config, setup, engine, core)
        self._states: dict[str, RequestState] = {}
        self._step = 0
        self._slow_tiers, self._speeds = setup.slow_tiers(), Speeds()
        self._loads = Loads(engine, self._slow_tiers, self._check)
        self._spares = Spares(engine, core, self._events, self._pressure, enabled=self._can_spare())
        self._leases = Leases(engine)
        self._misses = Misses(engine, self._metrics, self._transport)
        self._saves = Saves(engine, self._events, self._spares, self._leases, self._misses)
        self._rank_names = [info.name for info in infos]
        self._overlap: Overlap | None = None
        alone = core.has_one_connector
        if setup.settings.overlap_loads and can_overlap(
            vllm_config, engine, is_only_connector=alone
        ):
            self._overlap = Overlap(vllm_config, infos, self._speeds, self._slow_tiers)
            core.before_output_is_read(self._before_output)
        self._declinable_tiers = self._slow_tiers if setup.settings.decline_slow_loads else []
        self._lookups: Lookups | None = None
        self._handoff: Handoff | None = None
        self._connections: contextlib.ExitStack | None = None
        self._index: Connector | None = None
        self.deltas = Deltas(
            "scheduler",
            self._metrics.snapshot,
            lambda: self._index.stats() if self._index else None,
        )
        self._connect()
        core.around_cache_resets(self._around_cache_reset)
        core.before_shutdown(self._before_shutdown)

    def disconnect(self) -> None:
        """Closes its tiers and ports, which a process checkpoint could not hold."""
        connections, self._connections = self._connections, None
        self._lookups = self._handoff = self._index = None
        if connections:
            connections.close()

    def reconnect(self, ranks: Mapping[tuple[int, int], RankInfo]) -> None:
        if not self._connections:
            self._engine.locate_ranks(self._every_rank(ranks))
            self._connect()

    def close(self) -> None:
        self._before_shutdown()
        self.disconnect()
        self._adapters.close()
        self._media.close()

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, though it may have no request."""
        parts = (self._engine, self._saves, self._spares, self._handoff, self._events)
        return any(part and part.busy for part in parts)

    @property
    def frees_soon(self) -> bool:
        return self._engine.frees_soon

    def arrived(self, request: Any) -> None:
        state = self._state_of(request)
        if state.is_refused:
            return
        self._media.start(request)
        if self._lookups:
            self._leases.arrived(state)
        # A far tier's answer takes longer than a step, so it is asked for while the request waits.
        if self._lookups and self._lookups.far and not self._lockstep and self._named(state):
            self._looked_up(state)
        # The other instance may speak of this request while it is still in the queue.
        if self._handoff and request.kv_transfer_params:
            self._named(state)

    def match(self, request: Any, local: int) -> tuple[int | None, bool]:
        """How many tokens past `local` will be loaded, or None if that is not known yet, and
        whether the request must wait for them."""
        if request.request_id in self._loads.running:  # It was preempted under its load.
            return None, False
        state = self._state_of(request)
        if state.is_refused:
            return None, False
        state.start = Start()
        can_wait = not state.load_failed
        tokens = None if can_wait and self._spares.has_held_back else self._match(state, local)
        if can_wait and tokens is not None and self._spares.holds_back(state):
            tokens, state.start = None, Start()
        # vLLM enters a request's blocks in its cache before it says that it has allocated them.
        self._core.keep_out_of_cache(request.request_id, state.start.is_early)
        return tokens, bool(tokens) and not state.start.within_step

    def _match(self, state: RequestState, local: int) -> int | None:
        request = state.request
        if state.phase is Phase.ACTIVE:  # It was preempted.
            state.move(Phase.NEW)
            state.load_seconds = 0.0
            state.forget_blocks()
        state.local, state.asked_in_step, state.from_prefill = local, self._step, False
        named = self._all_named(state)
        # vLLM keeps blocks in reserve for a request whose load has ended. Putting it back in the
        # queue could stop those ahead of it for ever.
        if state.load_failed:
            if self._engine.sparse_groups:
                state.keep_pieces_at(state.found.tokens)
            return 0
        if not named or (self._handoff and self._handoff.decode.holds_back(state)):
            return None
        if self._handoff and (remote := self._handoff.decode.table.offered_tokens(state)):
            state.from_prefill = True
            return 0 if request.skip_reading_external_kv else max(remote - local, 0)
        if not self._all_looked_up(state):
            return None
        if self._engine.sparse_groups:
            self._mark_fork(state)
        if state.hit.tokens <= local:
            return 0
        if self._loads.is_coming(state):
            return None
        by_tier = state.hit.tokens_by_tier(local)
        state.slowest_tier = max(by_tier, key=self._engine.tiers.index, default="")
        # A hand-off sends blocks as soon as they are computed.
        if self._overlap and not (self._handoff and request.kv_transfer_params):
            alone, free = len(self._states) == 1, not self._loads.running
            state.start = self._overlap.start_of(state, is_alone=alone, link_is_free=free)
        return state.hit.tokens - local

    def allocated(self, request: Any, external: int) -> None:
        state = self._state_of(request)
        if state.phase is not Phase.NEW:
            return
        state.move(Phase.LOADING if external and not state.start.within_step else Phase.ACTIVE)
        state.promised_tokens = state.local + external
        self._spares.started(state)
        state.unchecked = bool(external) and state.start.is_early
        self._core.keep_out_of_cache(request.request_id, state.unchecked)
        from_store = bool(external) and state.promised_tokens == state.hit.tokens
        if not state.load_failed:
            state.found = state.hit
            self._events.started(state)
        if not from_store:
            state.hit = Hit()
        if external:
            by_plugin = state.hit.tokens_by_tier(state.local)
            if state.from_prefill and self._transport:
                by_plugin = {self._transport: external}
            self._tokens.promised(request, external, by_plugin)
        self._misses.admitted(state, external)
        if state.local and self._revisions.cache_is_mixed:
            state.may_save = False
        if self._lockstep and external:
            self._lockstep.load_began(request.request_id)
        is_handed_over = self._handoff and self._handoff.decode.ask(state, external)
        if external and not is_handed_over:
            self._loads.start(state)

    def loaded_groups(self, request: Any) -> tuple[int, ...]:
        if self._state_of(request).from_prefill:
            return tuple(range(len(self._engine.groups)))
        return self._engine.stored_groups

    def hit_sources(self, request: Any, external: int) -> dict[str, int]:
        """Where a load's tokens come from, in the words of vLLM's metrics."""
        state = self._states[request.request_id]
        if not state.hit.tokens:
            # With `enable_kv_checksum`, vLLM also asks before the load is planned, and would fail
            # one from a peer for lack of checksums in its own format. Pushes carry xferkit's.
            is_pushed = state.from_prefill and state.phase is not Phase.NEW
            return {"p2p" if is_pushed else "external_unspecified": external}
        sources: Counter[str] = Counter()
        for tier, tokens in state.hit.tokens_by_tier(state.local).items():
            sources["disk" if tier in self._slow_tiers else "host"] += tokens
        return sources

    def build(self, output: Any) -> Commands:
        progress, unchecked, prompt_tokens = [], [], 0
        block_state = output.kv_connector_block_state
        snapshots = block_state.boundary_state_offloads if block_state else {}
        follows_all = bool(snapshots or self._handoff)
        for name, scheduled in output.num_scheduled_tokens.items():
            state = self._states[name]
            request = state.request
            if scheduled > 1:
                prompt_tokens += scheduled
            # In most steps most requests complete no block.
            if request.num_computed_tokens + scheduled < state.save_at and not follows_all:
                continue
            if request.mm_features and not state.prefixes:
                self._overlook_media(request)
            if state.unchecked:
                unchecked.append(name)
                continue
            # Another connector loads for it in this very step. Whether that load failed is known
            # only after a save would have begun.
            if state.asked_in_step == self._step and (
                request.num_computed_tokens >= state.local + self._engine.hit_tokens
            ):
                state.may_save = False
            # Past `num_tokens` lie drafts, and tokens that are not sampled yet.
            progress.append(
                (state, min(request.num_computed_tokens + scheduled, request.num_tokens))
            )
        if output.num_scheduled_tokens:
            self._revisions.cache_is_filled = True
        if self._handoff:
            self._handoff.step(progress)
        if self._lookups:
            self._saves.step(progress, snapshots)
            self._spares.step()
            self._lookups.next_step()
            # A step that waits for a load says nothing of how quickly the model computes.
            self._speeds.step_began(0 if unchecked else prompt_tokens)
        self._misses.step()
        commands = self._engine.take_commands()
        commands.computes, commands.unchecked = bool(output.num_scheduled_tokens), unchecked
        self._revisions.describe(commands)
        if not self._states and not (self._handoff and self._handoff.busy):
            commands.idle = True  # This may be the last step for a long time.
            self.deltas.mark()
        self._step += 1
        return commands

    def step_ended(self) -> None:
        self._speeds.step_ended()

    def absorb(self, report: KVReport | None, loads_ended: set[str]) -> set[str]:
        """Gives the requests that every rank has let go, most of them at their load's end."""
        if self._lockstep:
            awaited = self._engine.busy or self._revisions.unknown
            report, loads_ended = self._lockstep.merge(
                report or KVReport(), loads_ended, awaited=awaited
            )
        if report:
            for name, sound in report.sound_tokens:
                if state := self._states.get(name):
                    state.sound = sound if state.sound is None else min(sound, state.sound)
            for name, tier, fault in report.faults:
                if state := self._states.get(name):
                    state.load_faults[tier or state.slowest_tier] = fault
            for name, seconds in report.load_seconds:
                if state := self._states.get(name):
                    state.load_seconds = max(seconds, state.load_seconds)
            self._engine.absorb(report)
            self._events.evicted(report.evicted)
            self._revisions.hear(report.revisions)
        for name in loads_ended:
            if (state := self._states.get(name)) and state.phase is Phase.LOADING:
                state.move(Phase.ACTIVE)
                if not state.unchecked:
                    self._load_ended(state)
        return loads_ended

    def ends_with_snapshots(self, request: Any, snapshots: Sequence[Snapshot]) -> None:
        self._state_of(request).last_snapshots = snapshots

    def finish(self, request: Any) -> dict[str, Any] | None:
        """The request's blocks may be freed at once: a job holds those that it still needs."""
        state = self._state_of(request)
        del self._states[request.request_id]
        self._core.keep_out_of_cache(request.request_id, False)
        if state.phase is Phase.LOADING or state.unchecked:
            self._engine.commands.inbound.append(GiveUpCommand(request.request_id))
        state.move(Phase.FINISHED)
        self._saves.finish(state)
        params = self._handoff.finish(state) if self._handoff else None
        return {**(params or {}), **self._misses.explanation(state)} or None

    def reset(self) -> None:
        """The operator says that what is stored no longer holds. Other instances may still use it,
        so it is left behind rather than deleted. A sleep asks for this too, in case the weights
        change, but keys follow those by themselves."""
        if self._lookups and not self._core.is_pausing:
            name = uuid.uuid4().hex
            name = self._lockstep.gather(name, str)[0] if self._lockstep else name
            self._engine.start_epoch(name)
            self._rename_all()

    def _every_rank(self, own: Mapping[tuple[int, int], RankInfo]) -> list[RankInfo]:
        ranks = dict(own)
        if self._lockstep:
            for theirs in self._lockstep.gather(dict(own), dict[tuple[int, int], RankInfo]):
                ranks.update(theirs)
        return [ranks[place] for place in sorted(ranks)]

    def _can_spare(self) -> bool:
        engine = self._engine
        return bool(
            engine.tiers
            and engine.manager.enable_caching
            # Windows and states are moved and freed with no word to a connector.
            and [group.kind for group in engine.groups] == [GroupKind.FULL]
            # Whether another host's tier is full or shared cannot be seen from here.
            and len(engine.near_ranks) == engine.topology.ranks
            # Several schedulers would each decide by what they see at their own time.
            and not self._lockstep
        )

    def _pressure(self) -> Pressure:
        return self._index.pressure() if self._index else Pressure(False, 0)

    def _before_shutdown(self) -> None:
        """The engine may be stopping for a step that failed, and left its blocks unfilled."""
        self._save_now(self._spares.take_all(only_marked=True))

    def _save_now(self, prefixes: Sequence[Prefix]) -> None:
        """vLLM's cache is about to be lost, and there may be no further step before that."""
        if prefixes:
            timeout = 2 * self._setup.settings.timeout
            try:
                self._core.call_workers(save_now, timeout, self._rank_names, prefixes)
            except Exception as error:
                log.warning("the KV that only the GPU held could not be saved: %r", error)

    def _connect(self) -> None:
        setup = self._setup
        with contextlib.ExitStack() as stack:
            if setup.settings.tiers:
                self._index = index = stack.enter_context(setup.open_index())
                self._lookups = Lookups(index, setup.settings.tier_timeout)
                stack.callback(self._lookups.close)
                self._events.connect(stack)
            if setup.settings.transport:
                parts = (self._engine, self._core, self._metrics)
                self._handoff = Handoff(self._vllm_config, setup, *parts)
                stack.callback(self._handoff.close)
            log_start(self._vllm_config, setup, self._engine, self._index, self._handoff)
            self._connections = stack.pop_all()

    def _state_of(self, request: Any) -> RequestState:
        if (state := self._states.get(request.request_id)) is None:
            handed = self._engine.handed_tokens(request.num_prompt_tokens)
            wishes = self._wishes_of(request)
            own = wishes or client_params.Wishes()
            state = RequestState(request, handed, own, own.max_saved, is_refused=not wishes)
            self._states[request.request_id] = state
            if self._handoff:
                self._handoff.add(state)
            if not isinstance(request.kv_transfer_params, dict):
                request.kv_transfer_params = None  # vLLM reads them too, and trusts their type.
        return state

    def _wishes_of(self, request: Any) -> client_params.Wishes | None:
        """Fails the request if they cannot be read."""
        try:
            return client_params.wishes(request)
        except InputError as error:
            # After a refusal, vLLM sends the parameters again, so that prefill can be freed.
            if not request.abort_immediately:
                self._metrics.count(rejections=1)
                self._core.refuse(request, f"kv_transfer_params: {error}")
            return None

    def _named(self, state: RequestState) -> bool:
        """Gives a request its prefixes, if it can have any. False while that is not known yet."""
        if not self._revisions.check():
            return False
        request = state.request
        # A resumable request's tokens can be replaced after they are computed.
        if state.prefixes or request.resumable:
            return True
        if (media := self._media.names(request)) is None:
            return False
        content = None
        if lora := request.lora_request:
            reading = self._adapters.read(lora)
            if not reading.done():
                return False
            if (adapter := reading.result()) is None:
                return True
            state.adapter, content = adapter, adapter.content
        engine = self._engine
        prompt = prompt_of(request, content, [name.effect for name in media])
        state.prefixes = Prefixes(prompt, engine.root, engine.step_tokens, engine.lookahead)
        for feature, name in zip(request.mm_features, media, strict=True):
            if name.content is None:  # Its KV may be handed over, but never stored.
                before = max(feature.mm_position.offset - engine.lookahead, 0)
                state.max_saved = min(state.max_saved, before)
        return True

    def _overlook_media(self, request: Any) -> None:
        """Requests that use the same identifiers may now be served this one's media."""
        if taken := self._media.overlook(request):
            for state in self._states.values():
                if any(feature.identifier in taken for feature in state.request.mm_features):
                    state.max_saved = 0

    def _mark_fork(self, state: RequestState) -> None:
        """Where full attention is stored further than the hit, this prompt parts from an earlier
        one. Others may too, so vLLM is asked to keep the windows and states of that place."""
        if state.hit.shared > max(state.hit.tokens, state.local):
            state.keep_pieces_at(state.hit.shared)

    def _all_named(self, state: RequestState) -> bool:
        named = self._named(state)
        if not self._lockstep:
            return named
        root = state.prefixes.digest(0) if named and state.prefixes else ""
        answers = self._lockstep.gather((named, root), tuple[bool, str])
        if len(set(answers)) > 1:
            state.prefixes = None
        return all(done for done, _ in answers)

    def _all_looked_up(self, state: RequestState) -> bool:
        if not self._lockstep:
            return self._looked_up(state)
        own = (self._lockstep.leads and self._looked_up(state), state.hit)
        done, state.hit = self._lockstep.gather(own, tuple[bool, Hit])[0]
        return done

    def _looked_up(self, state: RequestState) -> bool:
        request, lookups = state.request, self._lookups
        # It may need something of every position, such as the prompt's logprobs.
        if not (lookups and state.prefixes) or request.skip_reading_external_kv:
            return True
        if self._handoff and self._handoff.decode.expects(state):
            return True
        engine = self._engine
        most = request.num_tokens - engine.always_computed
        most = min(most, state.local + state.wishes.max_loaded)
        wanted = range(state.local, engine.hit_within(most))
        if not wanted:
            return True
        if state.lookup is None or state.local < state.lookup.local:
            search = Search(
                engine, state.prefixes, engine.key_label, engine.tiers, wanted, lookups.first_round
            )
            state.lookup = lookups.start(search, state.local, is_alone=len(self._states) == 1)
            state.hit = Hit()
        lookup = state.lookup
        if not lookup.ended:
            return False
        if not lookup.used:
            state.lookup_faults, state.stored_tokens = dict(lookup.faults), 0
            state.lookup_failed = bool(state.lookup_faults) or not lookup.complete
        if lookup.complete and not lookup.used:
            lookup.used = True
            self._take_hit(state, lookup.search)
        # A full tier may lack the head that vLLM's cache has, and yet hold the rest.
        ended_in_head = lookup.used and max(lookup.local, state.hit.shared) < state.local
        if ended_in_head and not engine.sparse_groups:
            state.lookup = None
            return self._looked_up(state)
        return True

    def _take_hit(self, state: RequestState, search: Search) -> None:
        declined = [
            tier
            for tier, tokens in search.tokens_by_tier().items()
            if tier in self._declinable_tiers and not self._speeds.worth_loading(tier, tokens)
        ]
        state.hit = search.hit(declined)
        state.stored_tokens = search.hit().tokens if declined else state.hit.tokens
        if state.hit.tokens < state.stored_tokens:
            state.lookup_faults |= dict.fromkeys(declined, "slow")
            self._metrics.count(declined_loads=1)
        elif state.hit.tokens < search.longest:
            self._metrics.count(misses=1)

    def _around_cache_reset(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses a reset while any block is held, and an engine that runs in its caller's
        process takes no step in which jobs could end."""
        if self._handoff and self._core.is_pausing:
            self._handoff.prefill.withdraw_finished()
        with self._engine.without_held_blocks():
            if not reset():
                return False
        self._engine.commands.cache_was_reset = True
        self._adapters.forget()
        self._saves.withdraw_offers()
        self._revisions.cache_was_reset()
        self._save_now(self._spares.take_all())
        self._events.cache_was_reset()
        for state in self._states.values():
            if state.phase is not Phase.LOADING:  # Every request now starts from nothing.
                state.start_over()
        return True

    def _weights_changed(self) -> None:
        self._engine.rename_weights(self._revisions.model)
        if self._handoff:
            self._handoff.mailbox.update_card()
        self._rename_all()

    def _rename_all(self) -> None:
        """Keys have changed. A request that has KV under the old ones goes on without the store."""
        self._saves.withdraw_offers()
        self._spares.take_all()
        self._events.forget_all()
        for state in self._states.values():
            if state.phase is Phase.NEW or not state.request.num_computed_tokens:
                state.start_over()
            else:
                state.may_save = False

    def _before_output(self, commands: Commands, output: Any) -> None:
        """vLLM tells a connector of a step only after it has taken the step's tokens."""
        if not commands.unchecked:
            return
        if output and (report := output.kv_connector_worker_meta):
            output.kv_connector_worker_meta = None
            self.absorb(report, set())
        for name in commands.unchecked:
            if (state := self._states.get(name)) and state.unchecked:  # A rank's load is stuck.
                self._core.take_back(state.request)

    def _check(self, state: RequestState) -> None:
        """Every rank has ended this request's load. If it still waits, `absorb` goes on."""
        request, was_unchecked, state.unchecked = state.request, state.unchecked, False
        if not was_unchecked or state.has_finished:
            return
        self._core.keep_out_of_cache(request.request_id, False)
        if state.phase is Phase.LOADING:
            return
        if state.sound is None:
            computed = min(request.num_computed_tokens, request.num_tokens)
            self._engine.manager.cache_blocks(request, computed)
            if computed > state.promised_tokens:
                self._saves.resume(state)
        self._load_ended(state)

    def _load_ended(self, state: RequestState) -> None:
        if self._handoff:
            self._handoff.decode.finish(state, delivered=state.sound is None)
        if state.sound is not None:
            return self._recompute(state, state.sound)
        by_tier = state.hit.tokens_by_tier(state.local)
        self._tokens.loaded(by_tier, self._speeds.seconds_a_token)
        if state.load_seconds and (tokens := by_tier.get(state.slowest_tier)):
            self._speeds.loaded(state.slowest_tier, tokens, state.load_seconds)

    def _recompute(self, state: RequestState, sound: int) -> None:
        """Does what vLLM does under `kv_load_failure_policy="recompute"`. Told of the failure, vLLM
        would fail the request by default, and under `MultiConnector` its policy is out of reach."""
        engine, request = self._engine, state.request
        state.move(Phase.NEW)
        state.sound, state.load_failed = None, True
        state.forget_blocks()
        is_plain = [group.kind for group in engine.groups] == [GroupKind.FULL]
        if is_plain and state.local < sound <= request.num_computed_tokens:
            # The next attempt finds these in vLLM's own cache.
            engine.manager.cache_blocks(request, sound)
        else:
            sound = state.local
        self._metrics.count(recomputes=1, lost_tokens=state.promised_tokens - sound)
        if state.start.is_early:
            self._core.take_back(request)
        engine.discard(request, sound)
