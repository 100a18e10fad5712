"""What both connectors read from a request's transfer parameters. Nothing in them is trusted."""

import logging
import sys
from typing import Annotated, Any, TypeVar

import msgspec

from xferkit import InputError

log = logging.getLogger("xferkit")

T = TypeVar("T")
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=256, pattern=r"^[!-~]+\Z")]
_Tokens = Annotated[int, msgspec.Meta(ge=0)]


class Wishes(msgspec.Struct, frozen=True):
    """What a client may ask of the store, in `kv_transfer_params`. Other fields are ignored."""

    max_load_tokens: _Tokens | None = None
    max_offload_tokens: _Tokens | None = None
    retain: Annotated[float, msgspec.Meta(ge=0)] | None = None
    explain: bool | None = None

    @property
    def max_loaded(self) -> int:
        """How many tokens may be loaded."""
        return sys.maxsize if self.max_load_tokens is None else self.max_load_tokens

    @property
    def max_saved(self) -> int:
        """How many tokens from the start may be saved, as KV or as encoder outputs."""
        return sys.maxsize if self.max_offload_tokens is None else self.max_offload_tokens


def convert(given: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(given, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{error}"[:200]) from None


def wishes(request: Any) -> Wishes:
    # The request's own copy is cleared when a hand-off finds fault with another field.
    extra = request.sampling_params and request.sampling_params.extra_args
    given = extra.get("kv_transfer_params") if extra else None
    return Wishes() if given is None else convert(given, Wishes)


def max_saved(request: Any) -> int:
    """For a connector that leaves it to another to refuse the request. What cannot be read may have
    been meant to forbid everything, so it does."""
    try:
        return wishes(request).max_saved
    except InputError as error:
        log.warning("storing nothing for a request. Its kv_transfer_params: %s", error)
        return 0
