"""Stand-ins for media: an item's tensors spell what it shows."""

import torch
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)


def tensors(**fields):
    elements = {k: MultiModalFieldElem(v, MultiModalBatchedField()) for k, v in fields.items()}
    return MultiModalKwargsItem(elements)


def pixels(shows):
    return tensors(pixel_values=torch.tensor(list(shows.encode()), dtype=torch.uint8))


def shown_by(data):
    return bytes(data["pixel_values"].data.tolist()).decode()


def feature(data, identifier, offset, length, modality="image"):
    place = PlaceholderRange(offset=offset, length=length)
    return MultiModalFeatureSpec(data, modality, identifier, place, identifier)
