"""Names for encoder outputs that mean the same bytes in every instance."""

import copy
from collections.abc import Mapping
from typing import Any

from xferkit.vllm.hashes import digest
from xferkit.vllm.identity import Adapter, describe_model


def key(
    label: str, feature: Any, content: str, adapter: Adapter | None, salt: str | None = None
) -> str:
    """A push goes by the key with no salt, since a proxy may tell the producer of none."""
    facts = {"content": content, "salt": salt or None}
    return f"{label}/encoder/{_digest(feature, adapter, facts)}"


def alias(label: str, feature: Any, adapter: Adapter | None) -> str:
    """Covers vLLM's hash in place of the content. A client may choose that hash, so this only
    tells whether a transfer was meant for an item, and nothing is stored under it."""
    facts = {"model": label, "hash": feature.mm_hash or feature.identifier}
    return _digest(feature, adapter, facts)


def describe_encoder(vllm_config: Any, weights_id: str | None) -> dict[str, str]:
    """The model, less the device of its media processing. vLLM may move an encoder instance's
    preprocessing and video decoding to the GPU, and never a consumer's."""
    vllm_config = copy.copy(vllm_config)
    model = vllm_config.model_config = copy.copy(vllm_config.model_config)
    media = model.multimodal_config = copy.copy(model.multimodal_config)
    media.mm_processor_kwargs = _without(media.mm_processor_kwargs or {}, "device")
    readers = media.media_io_kwargs = dict(media.media_io_kwargs)
    video = readers.pop("video", {})
    if video := (_without(video, "device", "backend") if "device" in video else video):
        readers["video"] = video
    return describe_model(vllm_config, weights_id)


def _digest(feature: Any, adapter: Adapter | None, facts: Mapping[str, object]) -> str:
    size = feature.mm_position.get_num_embeds()
    return digest([facts, feature.modality, size, adapter.content if adapter else ""])


def _without(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
