"""Keeps keys in step with the encoder's weights and adapters, which may change while vLLM runs.

The scheduler makes keys from the revisions that the ranks last reported, and sends those revisions
with each step. A rank that runs other weights fetches and publishes nothing, and reports its own.
After a reset of vLLM's encoder cache, which follows every reload, requests wait for fresh reports.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from xferkit.vllm.encoder.commands import Commands, Fetch, Output
from xferkit.vllm.weights import Weights, intercept


class Revisions:
    """The scheduler's side."""

    def __init__(self, ranks: int) -> None:
        self.known = [""] * ranks
        self._due = self._asking = False
        self._awaited: set[int] = set()

    def suspect(self) -> None:
        """The ranks may be asleep now, so they are asked only when a request comes."""
        self._due = True

    def are_known(self) -> bool:
        if self._due:
            self._due, self._asking, self._awaited = False, True, set(range(len(self.known)))
        return not self._awaited

    def describe(self, commands: Commands) -> None:
        commands.revisions = tuple(self.known)
        commands.check_weights, self._asking = self._asking, False

    def hear(self, revisions: Sequence[tuple[int, str]]) -> bool:
        """Says whether any has changed."""
        before = list(self.known)
        for rank, revision in revisions:
            self.known[rank] = revision
            self._awaited.discard(rank)
        return self.known != before


class RankWeights:
    """A rank's side. Make it in a call from vLLM, when the model has been loaded."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._weights = _EncoderWeights()
        self._revision = self._weights.revision()
        # Whether they are the weights that the scheduler's keys name.
        self.fit = True
        # Until it is reset, vLLM's cache may hold outputs of earlier weights, or of these adapters.
        self._cache_is_mixed = False
        self._changed_adapters: set[int] = set()

    def check(self, commands: Commands, cache: Mapping[str, Any]) -> list[tuple[int, str]]:
        """Gives what to report. Other steps may come while the weights are not in memory."""
        fetches = any(isinstance(command, Fetch) for command in commands.commands)
        if not (commands.computes or commands.check_weights or fetches):
            return []
        before, self._revision = self._revision, self._weights.revision()
        self._cache_is_mixed |= self._revision != before and bool(cache)
        self.fit = self._revision == commands.revisions[self._rank]
        return [(self._rank, self._revision)] if commands.check_weights or not self.fit else []

    def runs_adapter(self, output: Output) -> bool:
        if output.adapter and not self._weights.runs_adapter(output.adapter):
            self._changed_adapters.add(output.adapter.number)
        return not output.adapter or output.adapter.number not in self._changed_adapters

    def may_publish(self, output: Output) -> bool:
        return self.runs_adapter(output) and not self._cache_is_mixed

    def cache_was_reset(self) -> None:
        self._weights.suspect()
        self._cache_is_mixed = False
        self._changed_adapters.clear()


class _EncoderWeights(Weights):
    """Made in a call from vLLM's worker, which leaves adapters to its model runner."""

    def __init__(self) -> None:
        super().__init__()
        if worker := self._runner:
            manager = getattr(getattr(worker, "model_runner", None), "lora_manager", None)
            intercept(manager, "_load_adapter", self._around_adapter)
            get_model = worker.get_model
            self._runner = SimpleNamespace(get_model=lambda: _without_language_model(get_model()))


def _without_language_model(model: Any) -> Any:
    """What vLLM loads for an encoder-only instance, so that it and a whole model can be equal."""
    skipped = tuple(
        f"{name}." for name in (*getattr(model, "_language_model_names", ()), "lm_head")
    )
    kept = [pair for pair in model.named_parameters() if not pair[0].startswith(skipped)]
    return SimpleNamespace(named_parameters=lambda: kept)
