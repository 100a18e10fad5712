"""Digests of a request's prefixes, the same in every process.

vLLM's own block hashes will not do: they leave out an adapter's content, they take a client's word
for what an image is, and their root may be random in each process.
"""

import json
import struct
import threading
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import torch


class Prefixes:
    """A chain of SHA-256 digests, with a link for each `step` tokens."""

    def __init__(
        self,
        request: Any,
        root: str,
        adapter: str | None,
        step: int,
        lookahead: int = 0,
        media: Sequence[str] = (),
    ) -> None:
        """A drafter's KV for a token depends on the `lookahead` tokens after it too. `media` has a
        digest for each of the request's images, videos and sounds."""
        self._request = request
        places = (feature.mm_position for feature in request.mm_features)
        self._media = list(zip(places, media, strict=True))
        self._step, self._lookahead = step, lookahead
        self._lock = threading.Lock()  # Guards additions to the chain.
        seed = json.dumps([root, adapter, request.cache_salt or None])
        self._chain = [sha256(seed.encode()).digest()]

    @property
    def hashed_tokens(self) -> int:
        return (len(self._chain) - 1) * self._step

    def digest(self, tokens: int) -> str:
        """Covers the first `tokens` tokens, with their images and embeddings."""
        self.extend(tokens)
        whole, rest = divmod(tokens, self._step)
        if not rest:
            return self._chain[whole].hex()
        start = tokens - rest
        return self._link(self._chain[whole], self._token_bytes(start, tokens), start).hex()

    def name(self, tokens: int) -> str:
        """Covers all that the KV of the first `tokens` tokens depends on."""
        return self.digest(tokens + self._lookahead)

    def names(self, ends: range) -> list[str]:
        """`name` of each of these token counts, which are multiples of the step."""
        if not ends:
            return []
        self.extend(ends[-1])
        if self._lookahead:
            return list(map(self.name, ends))
        step = self._step
        links = self._chain[ends.start // step : ends[-1] // step + 1 : ends.step // step]
        return list(map(bytes.hex, links))

    def extend(self, tokens: int) -> None:
        if tokens < self.hashed_tokens + self._step:
            return
        with self._lock:
            start, stop = self.hashed_tokens, tokens - tokens % self._step
            data, size = self._token_bytes(start, max(start, stop)), 8 * self._step
            request, chain, last = self._request, self._chain, self._chain[-1]
            count = self._step.to_bytes(8, "little")
            only_text = not self._media and request.prompt_embeds is None
            for at in range(0, len(data), size):
                if only_text:  # The same as `_link`, at half its cost.
                    last = sha256(last + count + data[at : at + size]).digest()
                else:
                    last = self._link(last, data[at : at + size], start + at // 8)
                chain.append(last)

    def _token_bytes(self, start: int, stop: int) -> bytes:
        return struct.pack(f"<{stop - start}q", *self._request.all_token_ids[start:stop])

    def _link(self, before: bytes, ids: bytes, start: int) -> bytes:
        request, stop = self._request, start + len(ids) // 8
        state = sha256(before + (stop - start).to_bytes(8, "little") + ids)
        for place, digest in self._media:
            if place.offset < stop and start < place.offset + place.length:
                state.update(json.dumps([place.offset, place.length, digest]).encode())
        if request.prompt_embeds is not None and start < len(request.prompt_embeds):
            rows = request.prompt_embeds[start:stop].cpu().contiguous()
            is_token = (request.prompt_is_token_ids or [])[start:stop]
            state.update(json.dumps([str(rows.dtype), rows.shape, list(is_token)]).encode())
            state.update(rows.view(torch.uint8).numpy().data)
        return state.digest()
