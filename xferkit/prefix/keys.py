"""Digests of a request's prefixes, the same in every process.

An engine's own block hashes will not do. vLLM's leave out an adapter's content, they take a
client's word for what an image is, and their root may be random in each process.
"""

import json
import struct
import threading
from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import torch


class Medium(NamedTuple):
    """An image, a video or a sound: the tokens that stand for it, and a digest of it."""

    offset: int
    length: int
    digest: str


class Prompt(NamedTuple):
    """All of a request that its KV depends on."""

    # It may grow by the tokens of the answer.
    tokens: Sequence[int]
    salt: str | None = None
    # A digest of its LoRA adapter's content.
    adapter: str | None = None
    media: Sequence[Medium] = ()
    # Embeddings that were given in place of tokens, and which positions are tokens all the same.
    embeddings: torch.Tensor | None = None
    is_token: Sequence[bool] = ()


class Prefixes:
    """A chain of SHA-256 digests, with a link for each `step` tokens."""

    def __init__(self, prompt: Prompt, root: str, step: int, lookahead: int = 0) -> None:
        """`root` names the model. A drafter's KV for a token depends on the `lookahead` tokens
        after it too."""
        self.prompt = prompt
        self._step, self._lookahead = step, lookahead
        self._lock = threading.Lock()  # Guards additions to the chain.
        seed = json.dumps([root, prompt.adapter, prompt.salt or None])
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
            chain, last = self._chain, self._chain[-1]
            count = self._step.to_bytes(8, "little")
            only_text = not self.prompt.media and self.prompt.embeddings is None
            for at in range(0, len(data), size):
                if only_text:  # The same as `_link`, at half its cost.
                    last = sha256(last + count + data[at : at + size]).digest()
                else:
                    last = self._link(last, data[at : at + size], start + at // 8)
                chain.append(last)

    def _token_bytes(self, start: int, stop: int) -> bytes:
        """Eight bytes for each token."""
        tokens = self.prompt.tokens
        if not (isinstance(tokens, array) and tokens.typecode == "i"):
            return struct.pack(f"<{stop - start}q", *tokens[start:stop])
        # This makes no object for each token. No id is negative, so the upper halves are 0.
        wide = array("i", bytes(8 * (stop - start)))
        wide[::2] = array.__getitem__(tokens, slice(start, stop))
        return wide.tobytes()

    def _link(self, before: bytes, ids: bytes, start: int) -> bytes:
        prompt, stop = self.prompt, start + len(ids) // 8
        state = sha256(before + (stop - start).to_bytes(8, "little") + ids)
        for offset, length, digest in prompt.media:
            if offset < stop and start < offset + length:
                state.update(json.dumps([offset, length, digest]).encode())
        if prompt.embeddings is not None and start < len(prompt.embeddings):
            rows = prompt.embeddings[start:stop].cpu().contiguous()
            is_token = prompt.is_token[start:stop]
            state.update(json.dumps([str(rows.dtype), rows.shape, list(is_token)]).encode())
            state.update(rows.view(torch.uint8).numpy().data)
        return state.digest()
