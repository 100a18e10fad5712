"""What both connectors read from a request's transfer parameters. Nothing in them is trusted."""

import logging
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from xferkit import MAX_RETAIN_SECONDS, InputError

log = logging.getLogger("xferkit")

T = TypeVar("T")
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=256, pattern=r"^[!-~]+\Z")]


def convert(given: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{error}"[:200]) from None


def max_loaded(request: Any) -> int:
    """How many tokens may be loaded."""
    return _limit(request, "max_load_tokens")


def max_saved(request: Any) -> int:
    """How many tokens from the start may be saved, as KV or as encoder outputs."""
    return _limit(request, "max_offload_tokens")


def retained_seconds(request: Any) -> float | None:
    """For how long its KV is to be retained, if the client says so."""
    params = _given(request)
    given = params.get("retain") if isinstance(params, Mapping) else None
    if given is None:
        return None
    if type(given) not in (int, float) or not given >= 0:
        log.warning("ignoring retain=%.80r. Give a number of seconds, 0 or more.", given)
        return None
    return float(min(given, MAX_RETAIN_SECONDS))


def _given(request: Any) -> object:
    """The request's own copy is cleared when a hand-off finds fault with another field."""
    extra = request.sampling_params and request.sampling_params.extra_args
    return extra.get("kv_transfer_params") if extra else None


def _limit(request: Any, name: str) -> int:
    """A limit that cannot be read may have been meant to forbid everything, so it does."""
    params = _given(request)
    if params is None:
        return sys.maxsize
    if not isinstance(params, Mapping):
        log.warning("taking %s as 0, since kv_transfer_params=%.80r is no object", name, params)
        return 0
    given = params.get(name)
    if given is None:
        return sys.maxsize
    if type(given) is not int or given < 0:
        log.warning("taking %s=%.80r as 0. Give a whole number of tokens, 0 or more.", name, given)
        return 0
    return given
