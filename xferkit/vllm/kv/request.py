"""What the scheduler half knows of one request."""

import enum
from typing import TYPE_CHECKING, Any

import attrs

from xferkit.vllm.identity import Adapter
from xferkit.vllm.kv.keys import Prefixes
from xferkit.vllm.kv.spans import Run

if TYPE_CHECKING:
    from xferkit.vllm.kv.lookups import Lookup


class Phase(enum.Enum):
    NEW = "new"
    LOADING = "waiting to load"
    ACTIVE = "active"
    FINISHED = "finished"


_MOVES = {
    Phase.NEW: {Phase.LOADING, Phase.ACTIVE, Phase.FINISHED},
    Phase.LOADING: {Phase.ACTIVE, Phase.NEW, Phase.FINISHED},  # To NEW when the load fails.
    Phase.ACTIVE: {Phase.NEW, Phase.FINISHED},  # To NEW on preemption.
    Phase.FINISHED: set(),
}


@attrs.frozen
class Hit:
    """The longest stored prefix, and the values that were found on the way to it."""

    tokens: int = 0
    runs: tuple[Run, ...] = ()
    # The slowest tier that it needs, if that is a slow one, and how many tokens lie there.
    slow_tier: str | None = None
    slow_tokens: int = 0


@attrs.define(eq=False)
class RequestState:
    request: Any
    phase: Phase = Phase.NEW
    # None until they have been made, and for a request whose inputs cannot be named.
    prefixes: Prefixes | None = None
    adapter: Adapter | None = None
    lookup: "Lookup | None" = None
    hit: Hit = Hit()
    # The tokens that vLLM's own cache had, and the step in which it last said so.
    local: int = 0
    asked_in_step: int = -1
    # Set while a load has failed on some rank: how many tokens are sound.
    sound: int | None = None
    load_seconds: float = 0.0
    # A request gets no second load after one has failed, and its saves replace what is stored.
    load_failed: bool = False
    # Why the request's transfer parameters are unusable, if they are.
    rejection: str | None = None

    may_save: bool = True
    # For each KV group, the first block that has not been handed to a save. Empty before the first.
    next_unsaved: list[int] = attrs.Factory(list)
    # Below this many computed tokens there is nothing new to save.
    save_at: int = 0
    # The tokens that it did not compute, and those of their blocks that it offers when it ends.
    taken_over_tokens: int = 0
    taken_over: list[Run] = attrs.Factory(list)
    # All of it that is stored, how many saves are in flight, and how many began since a touch.
    saved: list[Run] = attrs.Factory(list)
    saves_in_flight: int = 0
    saves_since_touch: int = 0

    def move(self, phase: Phase) -> None:
        if phase not in _MOVES[self.phase]:
            raise RuntimeError(f"a request cannot go from {self.phase.value} to {phase.value}")
        self.phase = phase

    def start_over(self) -> None:
        """For a request that holds no KV, when its keys may have changed."""
        self.prefixes = self.adapter = self.lookup = None
        self.hit, self.may_save = Hit(), True
        self.next_unsaved, self.save_at, self.saved, self.saves_since_touch = [], 0, [], 0
        self.taken_over_tokens, self.taken_over = 0, []
