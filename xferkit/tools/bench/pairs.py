"""Starts each kind of prefill and decode pair, and sends a request through it.

xferkit's requests go through `xferkit proxy`. For vLLM's connectors the client does what their
proxies do, so they are spared a proxy's time.
"""

import functools
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from xferkit.tools.bench.servers import LocalServer, ServerGroup, free_port, has_nixl, kv_config

ROLES = ("kv_producer", "kv_consumer")
# The engine id of a rival's prefill server.
PREFILL_ID = "prefill"
_OFFER = {"do_remote_decode": True, "do_remote_prefill": False}
_WANT = {"do_remote_decode": False, "do_remote_prefill": True}


@attrs.frozen
class Pair:
    """Without `decode`, it stands for one server that does both halves."""

    complete: Callable[[list[int], int], object]
    decode: LocalServer | None = None

    def handed_over(self) -> float:
        """How many tokens' KV decode has been given so far."""
        if not self.decode:
            return 0
        promised = self.decode.count("vllm:external_prefix_cache_hits_total")
        return promised - self.decode.count("xferkit_lost_tokens_total")


def of_xferkit(config: Mapping[str, Any], group: ServerGroup) -> Pair:
    extra = {**config, "weights_id": "random", "listen": "127.0.0.1:0", "peers": ["127.0.0.1"]}
    prefill, decode = (group.serve(kv_config("XferkitConnector", role, **extra)) for role in ROLES)
    group.ready()
    front = group.proxy(prefill, decode)
    front.wait()
    front.complete([100] * 16, 1)  # After one request, the proxy starts both halves at once.
    return Pair(front.complete, decode)


def rivals() -> dict[str, Callable[[ServerGroup], Pair]]:
    if not has_nixl("NixlConnector"):
        return {}
    return {
        f"NixlConnector, {mode}": functools.partial(_of_nixl, mode) for mode in ("pull", "push")
    }


def at_once(prefill: LocalServer, decode: LocalServer, where: Mapping[str, object]) -> Pair:
    """Sends both halves of a request together. `where` tells decode how to reach prefill."""

    def complete(prompt: list[int], max_tokens: int) -> None:
        name = uuid.uuid4().hex
        offer = _OFFER | {"transfer_id": name}
        want = _WANT | {"transfer_id": name, "remote_request_id": name, **where}
        want["remote_engine_id"] = PREFILL_ID
        with ThreadPoolExecutor(1) as beside:
            offered = beside.submit(prefill.complete, prompt, 1, kv_transfer_params=offer)
            decode.complete(prompt, max_tokens, kv_transfer_params=want)
            offered.result()

    return Pair(complete, decode)


def _in_turn(prefill: LocalServer, decode: LocalServer) -> Pair:
    def complete(prompt: list[int], max_tokens: int) -> None:
        answer = prefill.complete(prompt, 1, kv_transfer_params=_OFFER)
        decode.complete(prompt, max_tokens, kv_transfer_params=answer["kv_transfer_params"])

    return Pair(complete, decode)


def _of_nixl(mode: str, group: ServerGroup) -> Pair:
    def serve(role: str, engine_id: str, port: int) -> LocalServer:
        return group.serve(
            kv_config("NixlConnector", role, transfer_mode=mode) | {"engine_id": engine_id},
            VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(port),
        )

    port = free_port()
    prefill, decode = serve(ROLES[0], PREFILL_ID, port), serve(ROLES[1], "decode", free_port())
    group.ready()
    if mode == "pull":
        return _in_turn(prefill, decode)
    where = {"remote_host": "127.0.0.1", "remote_port": port, "tp_size": 1, "pp_size": 1}
    return at_once(prefill, decode, where)
