"""Adds to decode's answer what only prefill knows: its `usage`, and its account for `explain`.

A decode instance gets nearly the whole prompt from prefill, and so reports it as cached. What was
really found in a cache, and what was added to one, only the prefill instance knows.
"""

import json
from collections.abc import Iterator
from typing import Any

import attrs

from xferkit.tools.proxy.params import KV

ACCOUNT = "xferkit"  # Its key in an answer's `kv_transfer_params`.
_OPENAI = ("prompt_tokens_details", "input_tokens_details")
_READ, _WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"
_WRITTEN_KEYS = ("created_cache_tokens", "cache_write_tokens", _WRITTEN)


@attrs.frozen
class CacheUse:
    """How many of a prompt's tokens were read from a cache, and how many were written to it."""

    read: int = 0
    written: int = 0
    # What the prefill instance said of it, if the client asked with `explain`.
    account: Any = None

    @classmethod
    def of(cls, prefill_answer: dict[str, Any]) -> "CacheUse":
        figures: dict[str, Any] = {}
        for usage in _tables(prefill_answer, "usage"):
            figures |= _details(usage)
        # vLLM 0.35 gives this one even without --enable-prompt-tokens-details.
        read = prefill_answer[KV].get("remote_prefill_cached_tokens")
        read = read or figures.get("cached_tokens") or figures.get(_READ)
        written = next(filter(None, map(figures.get, _WRITTEN_KEYS)), 0)
        return cls(int(read or 0), int(written), prefill_answer[KV].get(ACCOUNT))


def mentions_cache(data: bytes) -> bool:
    """Whether `correct` may have something to do. Most of a stream never has to be parsed."""
    return (
        b'"cached_tokens"' in data or b'"cache_read_input_tokens"' in data or b'"xferkit":' in data
    )


def correct_events(lines: bytes, use: CacheUse) -> bytes:
    """As `correct`, for whole lines of server-sent events."""
    return b"\n".join(
        b"data: " + correct(line[5:].strip(), use)
        if line.startswith(b"data:") and mentions_cache(line)
        else line
        for line in lines.split(b"\n")
    )


def correct(data: bytes, use: CacheUse) -> bytes:
    """A JSON answer with the figures of `use` in place of those that it has, and with
    prefill's account inside decode's."""
    try:
        answer = json.loads(data)
    except (ValueError, RecursionError):
        return data
    for params in _tables(answer, KV):
        if use.account is not None and isinstance(params.get(ACCOUNT), dict):
            params[ACCOUNT]["prefill"] = use.account
    for usage in _tables(answer, "usage"):
        details = _details(usage)
        right = {"cached_tokens": use.read, _READ: use.read} | dict.fromkeys(
            _WRITTEN_KEYS, use.written
        )
        for key, figure in right.items():
            if details.get(key) is not None:
                if key in (_READ, _WRITTEN):
                    # Anthropic's input_tokens leaves out what was read from or written to a cache.
                    details["input_tokens"] += details[key] - figure
                details[key] = figure
        if details.get("cached_tokens_per_turn"):
            details["cached_tokens_per_turn"][0] = use.read
    return json.dumps(answer, separators=(",", ":")).encode()


def _tables(answer: Any, key: str) -> Iterator[dict[str, Any]]:
    """In a stream, the Responses, Anthropic and Cohere APIs each nest it under a key of theirs."""
    if isinstance(answer, dict):
        for holder in (answer, *map(answer.get, ("response", "message", "delta"))):
            if isinstance(holder, dict) and isinstance(holder.get(key), dict):
                yield holder[key]


def _details(usage: dict[str, Any]) -> dict[str, Any]:
    return next(filter(None, map(usage.get, _OPENAI)), usage)
