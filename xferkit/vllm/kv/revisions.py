"""What the KV connector adds to `Revisions`: a worker in its own process, and the prefix cache."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence

from xferkit.vllm.internals import Core
from xferkit.vllm.kv.commands import RankInfo
from xferkit.vllm.revisions import Revisions
from xferkit.vllm.weights import Weights

log = logging.getLogger("xferkit")

# The workers of this process, by the name in their `RankInfo`. A scheduler beside its only worker
# asks it directly, which costs a request no step.
in_this_process: weakref.WeakValueDictionary[str, Weights] = weakref.WeakValueDictionary()


class KVRevisions(Revisions):
    def __init__(
        self,
        core: Core,
        configured: Mapping[str, str],
        ranks: Sequence[RankInfo],
        rename: Callable[[], None],
    ) -> None:
        super().__init__(core, configured, [rank.revision for rank in ranks], self._changed)
        self._rename = rename
        self._beside = in_this_process.get(ranks[0].name) if len(ranks) == 1 else None
        # Whether vLLM has computed anything since its cache was reset.
        self.cache_is_filled = False
        # vLLM's cache holds KV of earlier weights, so what is computed on a hit fits no key.
        self.cache_is_mixed = False

    def cache_was_reset(self) -> None:
        self.cache_is_filled = self.cache_is_mixed = False
        self.suspect()
        if self._beside:
            self.check()

    def check(self) -> bool:
        if self._beside and not self._core.is_asleep:
            if self._due:
                self._beside.suspect(written=self._written)
                self._due = self._written = False
            self.hear([(0, self._beside.revision())])
        return super().check()

    def _changed(self) -> None:
        self._rename()
        self.cache_is_mixed = self.cache_is_filled
        if self.cache_is_mixed:
            log.warning(
                "the weights have changed, but vLLM's prefix cache has not been reset. Until it "
                "is, requests that hit that cache are not saved."
            )
        else:
            log.info("the weights have changed, and so have the keys of their KV")
