"""Names for encoder outputs that mean the same bytes in every instance."""

import copy
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from xferkit import Threads
from xferkit.vllm import identity


class Keys:
    def __init__(self, vllm_config: Any, weights_id: str | None) -> None:
        self.model = identity.describe_model(_without_processor_device(vllm_config), weights_id)
        self._label = identity.label(vllm_config, self.model)
        lora = vllm_config.lora_config
        self._adapters_count = bool(lora and lora.enable_tower_connector_lora)
        self._adapters = identity.Adapters()
        self._reader = Threads("adapters", 1)
        self._first_content: dict[str, str | None] = {}  # The reader's.

    def adapter(self, lora: Any) -> Future[str | None]:
        """What a request's adapter adds to its keys. None if that cannot be known."""
        if lora and self._adapters_count:
            return self._reader.submit(self._read, lora)
        nothing: Future[str | None] = Future()
        nothing.set_result("")
        return nothing

    def key(self, feature: Any, adapter: str) -> str:
        """A client may choose the hash, as a `uuid`. So the size is covered too."""
        media = getattr(feature, "mm_hash", None) or feature.identifier
        facts = [media, feature.modality, feature.mm_position.get_num_embeds(), adapter]
        return f"{self._label}/encoder/{identity.digest(facts)}"

    def close(self) -> None:
        self._reader.close(timeout=1)

    def _read(self, lora: Any) -> str | None:
        try:
            content = ((adapter := self._adapters.read(lora).result()) and adapter.content) or None
        except OSError:
            content = None
        # vLLM's own cache goes by the adapter's name, and may still hold an earlier one's outputs.
        if self._first_content.setdefault(lora.lora_name, content) != content:
            self._first_content[lora.lora_name] = None
        return self._first_content[lora.lora_name]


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
