"""Names for encoder outputs that mean the same bytes in every instance."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from xferkit.vllm import identity


class Keys:
    def __init__(self, vllm_config: Any, weights_id: str | None) -> None:
        self._vllm_config = vllm_config
        # The model that the engine started with.
        self.model = identity.describe_model(_without_processor_device(vllm_config), weights_id)
        self._label = identity.label(vllm_config, self.model)

    def rename_weights(self, revisions: Sequence[str]) -> None:
        self._label = identity.label(self._vllm_config, identity.revised(self.model, revisions))

    def key(
        self, feature: Any, content: str, adapter: identity.Adapter | None, salt: str | None = None
    ) -> str:
        """A push goes by the key with no salt, since a proxy may tell the producer of none."""
        facts = {"content": content, "salt": salt or None}
        return f"{self._label}/encoder/{_digest(feature, adapter, facts)}"

    def alias(self, feature: Any, adapter: identity.Adapter | None) -> str:
        """Covers vLLM's hash in place of the content. A client may choose that hash, so this only
        tells whether a transfer was meant for an item, and nothing is stored under it."""
        facts = {"model": self._label, "hash": feature.mm_hash or feature.identifier}
        return _digest(feature, adapter, facts)


def _digest(feature: Any, adapter: identity.Adapter | None, facts: Mapping[str, object]) -> str:
    size = feature.mm_position.get_num_embeds()
    return identity.digest([facts, feature.modality, size, adapter.content if adapter else ""])


def _without_processor_device(vllm_config: Any) -> Any:
    """vLLM may move an encoder instance's preprocessing and video decoding to the GPU, and never
    a consumer's."""
    vllm_config = copy.copy(vllm_config)
    model = vllm_config.model_config = copy.copy(vllm_config.model_config)
    media = model.multimodal_config = copy.copy(model.multimodal_config)
    media.mm_processor_kwargs = _without(media.mm_processor_kwargs or {}, "device")
    readers = media.media_io_kwargs = dict(media.media_io_kwargs)
    video = readers.pop("video", {})
    if video := (_without(video, "device", "backend") if "device" in video else video):
        readers["video"] = video
    return vllm_config


def _without(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
