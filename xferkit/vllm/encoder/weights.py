"""Which encoder weights and adapters a rank runs, and whether vLLM's cache has their outputs."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from xferkit.vllm.encoder.commands import Commands, Fetch, Output
from xferkit.vllm.weights import Weights, intercept


class EncoderWeights(Weights):
    """Make it in a call from vLLM's worker, when the model has been loaded."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        if worker := self._runner:
            # The worker leaves adapters to its model runner.
            manager = getattr(getattr(worker, "model_runner", None), "lora_manager", None)
            intercept(manager, "_load_adapter", self._around_adapter)
            get_model = worker.get_model
            self._runner = SimpleNamespace(get_model=lambda: _without_language_model(get_model()))
        self.revision()  # Notes the weights that the engine started with.
        # Until it is reset, vLLM's cache may hold outputs of earlier weights, or of these adapters.
        self._cache_is_mixed = False
        self._changed_adapters: set[int] = set()

    def begin_step(self, commands: Commands, cache: Mapping[str, Any]) -> list[tuple[int, str]]:
        """Gives what to report."""
        fetches = any(isinstance(command, Fetch) for command in commands.commands)
        if not (commands.computes or commands.check_weights or fetches):
            return []
        before = self._revision
        report = self.check(commands)
        self._cache_is_mixed |= self._revision != before and bool(cache)
        return report

    def may_fetch(self, output: Output) -> bool:
        if output.adapter and not self.runs_adapter(output.adapter):
            self._changed_adapters.add(output.adapter.number)
        return not output.adapter or output.adapter.number not in self._changed_adapters

    def may_publish(self, output: Output) -> bool:
        return self.may_fetch(output) and not self._cache_is_mixed

    def cache_was_reset(self) -> None:
        self.suspect()
        self._cache_is_mixed = False
        self._changed_adapters.clear()


def _without_language_model(model: Any) -> Any:
    """What vLLM loads for an encoder-only instance, so that it and a whole model can be equal."""
    skipped = tuple(
        f"{name}." for name in (*getattr(model, "_language_model_names", ()), "lm_head")
    )
    kept = [pair for pair in model.named_parameters() if not pair[0].startswith(skipped)]
    return SimpleNamespace(named_parameters=lambda: kept)
