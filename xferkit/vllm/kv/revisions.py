"""Keeps the scheduler's keys in step with the weights that its workers run. See `Weights`."""

import logging
import weakref
from collections.abc import Sequence

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from xferkit.vllm.kv.commands import Commands, RankInfo
from xferkit.vllm.kv.engine import Engine
from xferkit.vllm.weights import Weights

log = logging.getLogger("xferkit")

_WORKERS_HEAR_OF_SLEEP = hasattr(KVConnectorBase_V1, "unregister_kv_caches")

# The workers of this process, by the name in their `RankInfo`. A scheduler beside its only worker
# asks it directly, which costs a request no step.
in_this_process: weakref.WeakValueDictionary[str, Weights] = weakref.WeakValueDictionary()


class Revisions:
    """Workers refuse what was planned for other weights than theirs, and report those. The methods
    that give a bool say whether the keys have just changed."""

    def __init__(self, engine: Engine, ranks: Sequence[RankInfo]) -> None:
        self._engine = engine
        self._known = [""] * len(ranks)
        self._watched = all(rank.weights for rank in ranks)
        self._beside = in_this_process.get(ranks[0].weights or "") if len(ranks) == 1 else None
        self._due = self._asking = False
        self._awaited: set[int] = set()
        self._filled = False  # Whether vLLM has computed anything since its cache was reset.
        # vLLM's cache holds KV of earlier weights, so what is computed on a hit fits no key.
        self.cache_is_mixed = False

    @property
    def unknown(self) -> bool:
        return self._asking or bool(self._awaited)

    def computing(self) -> None:
        self._filled = True

    def cache_was_reset(self) -> bool:
        self._filled = self.cache_is_mixed = False
        if self._beside:
            self._beside.suspect()
            return _WORKERS_HEAR_OF_SLEEP and self.check()
        # Workers may be asleep now. They are awake when the next request is scheduled.
        self._due = self._watched
        return False

    def check(self) -> bool:
        """Call it before a request is given its keys."""
        if self._beside:
            return self.hear([(0, self._beside.revision())])
        if self._due:
            self._due, self._asking = False, True
        return False

    def describe(self, commands: Commands) -> None:
        commands.revisions = tuple(self._known) if any(self._known) else ()
        if self._asking:
            commands.check_weights, self._asking = True, False
            self._awaited = set(range(len(self._known)))

    def hear(self, revisions: Sequence[tuple[int, str]]) -> bool:
        changed = False
        for rank, revision in revisions:
            changed = changed or self._known[rank] != revision
            self._known[rank] = revision
            self._awaited.discard(rank)
        if not changed:
            return False
        self._engine.rename_weights(self._known)
        self.cache_is_mixed = self._filled
        if self._filled:
            log.warning(
                "the weights have changed, but vLLM's prefix cache has not been reset. Until it "
                "is, requests that hit that cache are not saved."
            )
        else:
            log.info("the weights have changed, and so have the keys of their KV")
        return True
