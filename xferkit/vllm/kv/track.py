"""One request's progress."""

import enum
from concurrent.futures import Future
from typing import Any

import attrs

from xferkit.vllm.kv.keys import Prefixes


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
    """The longest stored prefix, and in how many shards each `(group, block)` of it was found."""

    tokens: int = 0
    shards: dict[tuple[int, int], int] = attrs.Factory(dict)


@attrs.define
class Lookup:
    local: int
    deadline: float
    future: Future[tuple[Prefixes | None, Hit]]


@attrs.define(eq=False)
class Track:
    request: Any
    phase: Phase = Phase.NEW
    lookup: Lookup | None = None
    # None until a lookup has made them, and for a request whose inputs cannot be named.
    prefixes: Prefixes | None = None
    hit: Hit = Hit()
    # The tokens that vLLM's own cache had, and the step in which it last said so.
    local: int = 0
    asked_in_step: int = -1
    # Set while a load has failed on some rank: how many tokens are sound.
    sound: int | None = None
    # A request gets no second load after one has failed, and its saves replace what is stored.
    load_failed: bool = False
    # The tokens up to which blocks need no save, and how many saves are in flight.
    saved: int = 0
    saves: int = 0
    may_save: bool = True
    # Why the request's transfer parameters are unusable, if they are.
    rejection: str | None = None

    def move(self, phase: Phase) -> None:
        if phase not in _MOVES[self.phase]:
            raise RuntimeError(f"a request cannot go from {self.phase.value} to {phase.value}")
        self.phase = phase
