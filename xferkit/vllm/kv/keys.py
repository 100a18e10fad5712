"""Digests of a request's prefixes, the same in every process.

vLLM's own block hashes will not do: they leave out an adapter's content, and their root may be
random in each process.
"""

import hashlib
import json
from typing import Any

import numpy as np
import torch


class Prefixes:
    """One thread at a time may use it."""

    def __init__(self, request: Any, root: str, adapter: str | None, step: int) -> None:
        self._request = request
        self._step = step
        seed = json.dumps([root, adapter, request.cache_salt or None])
        self._chain = [hashlib.sha256(seed.encode()).digest()]

    def digest(self, tokens: int) -> str:
        """Covers all that the KV of the first `tokens` tokens depends on."""
        whole = tokens // self._step
        while len(self._chain) <= whole:
            start = (len(self._chain) - 1) * self._step
            self._chain.append(self._extend(self._chain[-1], start, start + self._step))
        if tokens == whole * self._step:
            return self._chain[whole].hex()
        return self._extend(self._chain[whole], whole * self._step, tokens).hex()

    def _extend(self, before: bytes, start: int, stop: int) -> bytes:
        request = self._request
        ids = np.asarray(request.all_token_ids[start:stop], dtype="<i8")
        assert len(ids) == stop - start, "a prefix was asked for before its tokens were known"
        state = hashlib.sha256(before + len(ids).to_bytes(8, "little") + ids.tobytes())
        for feature in request.mm_features:
            place = feature.mm_position
            if place.offset < stop and start < place.offset + place.length:
                state.update(json.dumps([feature.identifier, place.offset, place.length]).encode())
        if request.prompt_embeds is not None and start < len(request.prompt_embeds):
            rows = request.prompt_embeds[start:stop].cpu().contiguous()
            is_token = (getattr(request, "prompt_is_token_ids", None) or [])[start:stop]
            state.update(json.dumps([str(rows.dtype), rows.shape, list(is_token)]).encode())
            state.update(rows.view(torch.uint8).numpy().data)
        return state.digest()
