"""What the scheduler half knows of one request."""

import enum
from collections.abc import Sequence
from typing import Any

import attrs

from xferkit.prefix.keys import Medium, Prefixes, Prompt
from xferkit.prefix.search import Hit
from xferkit.prefix.spans import Run
from xferkit.vllm import internals
from xferkit.vllm.client_params import Wishes
from xferkit.vllm.identity import Adapter
from xferkit.vllm.kv.commands import Start
from xferkit.vllm.kv.lookups import Lookup

# The KV group, the block and the number of tokens of a snapshot of recurrent state.
Snapshot = tuple[int, int, int]


class Phase(enum.Enum):
    NEW = "new"
    LOADING = "waiting to load"
    ACTIVE = "active"
    FINISHED = "finished"


_MOVES = {
    Phase.NEW: {Phase.LOADING, Phase.ACTIVE, Phase.FINISHED},
    Phase.LOADING: {Phase.ACTIVE, Phase.FINISHED},
    Phase.ACTIVE: {Phase.NEW, Phase.FINISHED},  # To NEW on preemption, and when its load fails.
    Phase.FINISHED: set(),
}


@attrs.define(eq=False)
class RequestState:
    request: Any
    # How much of its prompt goes from prefill to decode, if any does.
    handed_tokens: int
    wishes: Wishes
    # How many tokens from its start may be saved.
    max_saved: int
    phase: Phase = Phase.NEW
    # None until they have been made, and for a request whose inputs cannot be named.
    prefixes: Prefixes | None = None
    adapter: Adapter | None = None
    lookup: Lookup | None = None
    hit: Hit = Hit()
    # What its lookup found, also if that was not loaded.
    found: Hit = Hit()
    # How far the store had its prompt, with the tiers that were declined.
    stored_tokens: int = 0
    # Whether a tier that did not answer may have more of it.
    lookup_failed: bool = False
    # What was wrong with any tier: a `Fault`, or that it was declined.
    lookup_faults: dict[str, str] = attrs.Factory(dict)
    load_faults: dict[str, str] = attrs.Factory(dict)
    # Why it missed, if it has asked.
    account: dict[str, Any] | None = None
    from_prefill: bool = False
    # The tokens that vLLM's own cache had, and the step in which it last said so.
    local: int = 0
    asked_in_step: int = -1
    # How far its latest load reaches, the slowest tier that it needs, and when the request starts.
    promised_tokens: int = 0
    slowest_tier: str = ""
    start: Start = Start()
    # Whether it may start, or has started, while some rank has not ended its load.
    unchecked: bool = False
    # Set while a load has failed on some rank: how many tokens are sound.
    sound: int | None = None
    load_seconds: float = 0.0
    # A request gets no second load after one has failed, and its saves replace what is stored.
    load_failed: bool = False
    # Whether vLLM has been told to fail it, for its transfer parameters.
    is_refused: bool = False

    # The seconds for which its values are to be retained, by the name of the lease.
    leases: dict[str, float] = attrs.Factory(dict)
    may_save: bool = True
    # For each KV group, the first block that has not been handed to a save. Empty before the first.
    next_unsaved: list[int] = attrs.Factory(list)
    # For each KV group, the last block of each span that is saved as single blocks all the same.
    found_singly: dict[int, set[int]] = attrs.Factory(dict)
    # Below this many computed tokens there is nothing new to save.
    save_at: int = 0
    # The tokens that it did not compute, and those of their blocks that it offers when it ends.
    taken_over_tokens: int = 0
    taken_over: list[Run] = attrs.Factory(list)
    last_snapshots: Sequence[Snapshot] = ()
    # All of it that is stored, how many saves are in flight, and how many began since a touch.
    saved: list[Run] = attrs.Factory(list)
    saves_in_flight: int = 0
    saves_since_touch: int = 0
    last_save: int = -1
    # The blocks that it had at its end, if a save still held some of them.
    left_blocks: Sequence[Any] = ()

    @property
    def handed_digest(self) -> str | None:
        """What prefill and decode both know its prompt by."""
        return self.prefixes.digest(self.handed_tokens) if self.prefixes else None

    @property
    def awaits_digest(self) -> bool:
        return self.phase is Phase.NEW and not self.prefixes

    @property
    def prompt_tokens(self) -> int:
        return int(self.request.num_prompt_tokens)

    @property
    def is_queued(self) -> bool:
        return self.request.status.name in ("WAITING", "PREEMPTED")

    @property
    def has_finished(self) -> bool:
        return self.phase is Phase.FINISHED

    def move(self, phase: Phase) -> None:
        if phase not in _MOVES[self.phase]:
            raise RuntimeError(f"a request cannot go from {self.phase.value} to {phase.value}")
        self.phase = phase

    def keep_pieces_at(self, tokens: int) -> None:
        """Asks vLLM to keep the windows and states that a hit of so many tokens needs."""
        self.request.shared_prefix_boundary = max(self.request.shared_prefix_boundary, tokens)

    def start_over(self) -> None:
        """For a request that holds no KV, when its keys may have changed."""
        self.prefixes, self.adapter, self.found, self.may_save = None, None, Hit(), True
        self.stored_tokens, self.lookup_failed, self.lookup_faults = 0, False, {}
        self.forget_blocks()

    def forget_blocks(self) -> None:
        """For a request that has lost its blocks. What it gets in their place may not be filled."""
        self.lookup, self.hit = None, Hit()
        self.next_unsaved, self.save_at, self.saved, self.saves_since_touch = [], 0, [], 0
        self.taken_over_tokens, self.taken_over = 0, []


def prompt_of(request: Any, adapter: str | None, media_digests: Sequence[str]) -> Prompt:
    media = [
        Medium(feature.mm_position.offset, feature.mm_position.length, digest)
        for feature, digest in zip(request.mm_features, media_digests, strict=True)
    ]
    tokens = internals.token_ids(request)
    embeddings, is_token = request.prompt_embeds, request.prompt_is_token_ids or ()
    return Prompt(tokens, request.cache_salt, adapter, media, embeddings, is_token)
