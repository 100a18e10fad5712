"""What the schedulers of two instances tell each other."""

import msgspec

from xferkit.vllm.kv.shards import Topology


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    """How the first release greets at start-up. It is only answered, with `reply_to` None."""

    identity: dict[str, str]
    address: str
    reply_to: str | None


class BlockRequest(_Message, frozen=True, tag="Want"):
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


class Decline(_Message, frozen=True):
    """The decode instance needs nothing, or nothing more."""

    transfer_id: str
    digest: str
    nonce: str | None


class Accept(_Message, frozen=True):
    nonce: str
    topology: Topology


class Refuse(_Message, frozen=True):
    nonce: str
    reason: str
    # Whether the request itself is at fault. If not, the decode instance computes the prompt.
    fatal: bool = False


Message = Hello | BlockRequest | Decline | Accept | Refuse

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
