"""A request's `kv_transfer_params`. They come from a client, so nothing in them is trusted."""

from typing import Annotated, Any

import msgspec

from xferkit import Address, InputError
from xferkit.vllm.client_params import Text, convert
from xferkit.vllm.setup import Setup


class Params(msgspec.Struct, frozen=True):
    """The fields of vLLM's own exchange that matter here. Others are ignored."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    transfer_id: Text | None = None
    remote_host: Text | None = None
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    # Present when prefill itself returned these parameters, and so has finished.
    remote_engine_id: Text | None = None
    # xferkit's own: a router says with it that the transfer has one prompt and one sample.
    remote_only_sequence: bool = False

    @property
    def peer(self) -> str:
        return str(Address((self.remote_host or "").strip("[]"), self.remote_port or 0))


def parse(given: object, transfer_config: Any, setup: Setup) -> Params:
    params = convert({} if given is None else given, Params)
    if params.do_remote_decode and params.do_remote_prefill:
        raise InputError("set do_remote_decode or do_remote_prefill, not both")
    if params.do_remote_decode and not transfer_config.is_kv_producer:
        raise InputError("do_remote_decode needs an instance with kv_role kv_producer or kv_both")
    if params.do_remote_prefill:
        if not transfer_config.is_kv_consumer:
            raise InputError(
                "do_remote_prefill needs an instance with kv_role kv_consumer or kv_both"
            )
        for field in ("transfer_id", "remote_host", "remote_port"):
            if getattr(params, field) is None:
                raise InputError(f"{field} is missing. Pass on what the prefill instance returned.")
        # Another port of a listed host may be a data-parallel engine's, which takes time to learn.
        if not setup.allows(params.peer, any_port=True):
            raise InputError(f"{params.peer!r} is not listed under peers")
    return params
