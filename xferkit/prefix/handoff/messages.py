"""What the schedulers of two instances tell each other.

A message may grow by a field with a default, which earlier releases skip. Any other change needs a
new version of the wire, on which a peer of the old one is refused.
"""

from typing import Annotated

import msgspec

from xferkit.prefix.shards import Topology

# In place of a digest, to decline whatever prompt the prefill instance has.
ANY_PROMPT = ""
# The reason that either side gives when `fits` is false.
UNFIT = "the two instances' ranks cannot be mapped to each other"

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class _Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Sibling(_Message, frozen=True):
    """From a data-parallel engine to the first one of its instance."""

    port: Port


class BlockRequest(_Message, frozen=True):
    """The decode instance has made room for a prompt's blocks, and asks for them."""

    transfer_id: str
    # Chosen by the decode instance. It names the pushes, so no client can.
    nonce: str
    reply_to: str
    identity: dict[str, str]
    # The prompt's digest, so that knowing a transfer id is not enough to get another request's KV.
    digest: str
    prefilled: bool
    local_tokens: int
    topology: Topology
    addresses: list[str]
    # Whether the transfer has just one sequence, so that no offer with this digest can still come.
    is_only_sequence: bool = False


class Decline(_Message, frozen=True):
    """The decode instance needs nothing, or nothing more."""

    transfer_id: str
    digest: str
    nonce: str | None


class Accept(_Message, frozen=True):
    nonce: str
    topology: Topology
    # All cuts so far.
    cuts: tuple[int, ...]
    # Random for each start of the prefill instance.
    boot: str


class Refuse(_Message, frozen=True):
    """The decode instance is to compute the prompt itself."""

    nonce: str
    reason: str


class RenewClaims(_Message, frozen=True):
    """The decode instance still has requests for these transfers."""

    # The address by which it knows the prefill instance. The answer repeats it.
    to: str
    reply_to: str
    transfer_ids: list[str]
    # Those of its `BlockRequest`s that have had no answer yet.
    nonces: tuple[str, ...] = ()


class ClaimsRenewed(_Message, frozen=True):
    """Names those of them that the prefill instance computes or holds."""

    to: str
    boot: str
    # How many seconds it keeps an offer that nobody renews.
    lease: Annotated[float, msgspec.Meta(gt=0)]
    transfer_ids: list[str]
    # The nonces that it has never heard of, because it has restarted since they arrived.
    lost_nonces: tuple[str, ...] = ()


Message = Sibling | BlockRequest | Decline | Accept | Refuse | RenewClaims | ClaimsRenewed

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Message).decode


def fits(ours: Topology, theirs: Topology) -> bool:
    """Whether routes can be worked out between the two."""

    def layers(topology: Topology) -> list[list[str]]:
        return [
            sorted(name for stage in topology.stages for name in stage[group])
            for group in range(len(ours.heads))
        ]

    return (
        0 < theirs.tp <= 1024
        and 0 < len(theirs.stages) <= 1024
        and theirs.heads == ours.heads
        and all(max(heads, theirs.tp) % min(heads, theirs.tp) == 0 for heads in ours.heads)
        and all(len(stage) == len(ours.heads) for stage in theirs.stages)
        and layers(theirs) == layers(ours)
    )
