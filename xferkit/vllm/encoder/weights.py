"""Which encoder weights and adapters a rank runs, and whether vLLM's cache has their outputs."""

from collections.abc import Mapping
from typing import Any

from xferkit.vllm.encoder.commands import EncoderCommands, Fetch, Output
from xferkit.vllm.revisions import Revision
from xferkit.vllm.weights import Weights, checksum


class EncoderWeights(Weights):
    """Make it in a call from vLLM's worker, when the model has been loaded."""

    def __init__(self, vllm_config: Any, weights_id: str | None, rank: int) -> None:
        super().__init__(vllm_config, weights_id, rank)
        # The revision whose outputs vLLM's cache may hold.
        self._cached = self.revision()
        # Until it is reset, vLLM's cache may hold outputs of earlier weights.
        self._cache_is_mixed = False

    def begin_step(
        self, commands: EncoderCommands, cache: Mapping[str, Any]
    ) -> list[tuple[int, Revision]]:
        """Gives what to report."""
        fetches = any(isinstance(command, Fetch) for command in commands.commands)
        if not (commands.computes or commands.check_weights or fetches):
            return []
        report = self.check(commands)
        if cache and self.revision() != self._cached:
            self._cache_is_mixed = True
        self._cached = self.revision()
        return report

    def may_fetch(self, output: Output) -> bool:
        return self.runs_adapter(output.adapter)

    def may_publish(self, output: Output) -> bool:
        return self.may_fetch(output) and not self._cache_is_mixed

    def cache_was_reset(self) -> None:
        super().cache_was_reset()
        self.suspect(written=False)
        self._cache_is_mixed = False

    def _checksum(self) -> str:
        """Of what vLLM loads for an encoder-only instance, so that it can equal a whole model's."""
        skipped = tuple(f"{name}." for name in (*self._worker.language_model_names(), "lm_head"))
        weights = self._worker.model.named_parameters()
        return checksum(pair for pair in weights if not pair[0].startswith(skipped))
