"""What the proxy knows of vLLM's routes and of their requests."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from xferkit.tools.proxy.params import KV, BadBody, Fields, fields_of, remove_handoff


@attrs.frozen
class GeneratingRoute:
    """A route that generates, and that takes `kv_transfer_params`."""

    # The key that limits the number of new tokens.
    limit: str = "max_tokens"
    # The key of the table that holds the sampling parameters, if they are not at the top.
    sampling: str | None = None
    # Whether its answers are kept by the instance, under an id that later requests name.
    stateful: bool = False


GENERATING = {
    "/v1/completions": GeneratingRoute(),
    "/v1/chat/completions": GeneratingRoute(),
    "/v1/responses": GeneratingRoute("max_output_tokens", stateful=True),
    "/v1/messages": GeneratingRoute(),
    "/cohere/v2/chat": GeneratingRoute(),
    "/inference/v1/generate": GeneratingRoute(sampling="sampling_params"),
    "/invocations": GeneratingRoute(),
}
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ABORTING = ("/abort_requests", "/inference/v1/abort_requests", "/pause", "/sleep")
# These change an instance's state, so the fleet would fall out of step if only one got them.
FOR_EVERY_INSTANCE = (
    *ABORTING,
    LOAD_ADAPTER,
    UNLOAD_ADAPTER,
    "/adapters",  # SageMaker's way to load one.
    "/reset_prefix_cache",
    "/reset_mm_cache",
    "/reset_encoder_cache",
    "/release_kv_cache_memory",
    "/wake_up",
    "/resume",
    "/collective_rpc",
    "/update_weight_version",
    "/start_profile",
    "/stop_profile",
)
# Each instance needs a request of its own for these. Sent to any one, they would leave the fleet
# with mixed weights, or reshape an instance that nobody chose.
FOR_A_NAMED_INSTANCE = (
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/start_draft_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/shutdown_weight_transfer_engine",
    "/checkpoint/prepare",
    "/checkpoint/restore",
    "/weight_checker",
    "/scale_elastic_ep",
    "/v1/fault_tolerance/apply",
)
SMALLEST_COMPLETION: dict[str, Any] = {"prompt": [0], "max_tokens": 1}

# In the order in which they shape a prompt.
_CONTEXT_KEYS = ("model", "cache_salt", "system", "instructions", "tools", "documents")
_PROMPT_KEYS = ("prompt", "prompt_embeds", "messages", "input", "token_ids")
_PROMPT_SCORING_KEYS = ("prompt_logprobs", "prompt_logprob_token_ids")
_LENGTH_KEYS = ("min_tokens", "min_completion_tokens", "max_completion_tokens")


class Body:
    """A JSON object whose values stay as the client wrote them, since a prompt may be long."""

    def __init__(self, route: GeneratingRoute, data: bytes) -> None:
        """Raises `BadBody`."""
        self.route = route
        if (fields := fields_of(data)) is None:
            raise BadBody("the body must be a JSON object.")
        self._fields = fields
        # vLLM lets the parameters at the top replace nested ones, so all of them go there.
        self._clients_params = remove_handoff(fields)
        self._sampling = fields
        if route.sampling:
            self._sampling = fields_of(fields.get(route.sampling, b"")) or {}

    def get(self, key: str) -> Any:
        return _value(self._fields, key)

    def prompt_text(self) -> bytes:
        """Bytes that start alike in two requests whose prompts do."""
        keys = (*_CONTEXT_KEYS, *_PROMPT_KEYS)
        return b"\0".join(self._fields[key] for key in keys if key in self._fields)

    def can_be_split(self) -> bool:
        """A hand-off carries the KV of one prompt, which both instances must be able to make."""
        sampling = functools.partial(_value, self._sampling)
        if not any(key in self._fields for key in _PROMPT_KEYS) or self._has_several_prompts():
            return False
        if sampling("n") not in (None, 1) or sampling("use_beam_search"):
            return False
        # The log-probabilities of a prompt come only from computing it.
        if any(sampling(key) is not None for key in _PROMPT_SCORING_KEYS):
            return False
        # An echo asks for them too: a chat's always, since its `top_logprobs` is 0 by default.
        if self.get("echo") and (self.get("logprobs") is not None or "messages" in self._fields):
            return False
        if sampling("skip_reading_prefix_cache"):
            return False
        if not self.route.stateful:
            return True
        # With tools that the server runs, one request has a new prompt for each turn.
        tools = self.get("tools")
        server_tools = isinstance(tools, list) and any(
            not isinstance(tool, dict) or tool.get("type") != "function" for tool in tools
        )
        return not (server_tools or self.get("background") or self.get("previous_response_id"))

    def for_prefill(self, transfer_id: str) -> bytes:
        fields: dict[str, Any] = {**self._fields, "stream": False}
        fields.pop("stream_options", None)
        sampling = fields
        if self.route.sampling:
            sampling = fields[self.route.sampling] = dict(self._sampling)
        for key in _LENGTH_KEYS:
            sampling.pop(key, None)
        sampling[self.route.limit] = 1
        if self.route.stateful:
            fields["store"] = False
        fields[KV] = {"do_remote_decode": True, "transfer_id": transfer_id, **self._clients_params}
        return msgspec.json.encode(fields)

    def for_decode(self, params: Mapping[str, Any] | None) -> bytes:
        """Without parameters, the decode instance computes the prompt itself."""
        merged = {**(params or {}), **self._clients_params}
        return msgspec.json.encode({**self._fields, KV: merged or None})

    def _has_several_prompts(self) -> bool:
        given = [key for key in ("prompt", "prompt_embeds") if key in self._fields]
        count = 0
        for key in given:
            start = bytes(memoryview(self._fields[key])[:64]).translate(None, b" \t\r\n")
            if start[:1] == b"[" and not start[1:2].isdigit():
                items = self.get(key)
                count += 1 if not items or isinstance(items[0], int) else len(items)
            elif start != b"null":
                count += 1
        return count > 1


def _value(fields: Fields, key: str) -> Any:
    try:
        return json.loads(bytes(fields[key])) if key in fields else None
    except (ValueError, RecursionError):
        return None


def giving_up(params: Mapping[str, Any]) -> dict[str, Any]:
    """A completion that vLLM refuses at once, because a beam search cannot stream. vLLM tells its
    connector of such a refusal, and the connector then frees the prefill that `params` name."""
    return SMALLEST_COMPLETION | {"use_beam_search": True, "stream": True, KV: params}
