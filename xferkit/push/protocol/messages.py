"""What senders and receivers say to each other.

A message travels as its class's name and its fields in order. Any change needs a new
`VERSION`, and peers of different versions refuse each other.

A *serial* is the sender's random number for one delivery, so that a late message about an id never
touches a later transfer of that id.
"""

import enum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from xferkit.contracts.push import MAX_MESSAGE_BYTES
from xferkit.staging.sections import TABLE_BYTES
from xferkit.staging.values import DTYPES, MAX_DIMENSIONS, Value, dtype_name

VERSION = 3
MAX_ID_BYTES = 1024
MAX_VALUE_BYTES = 1 << 40
MAX_FRAGMENT_BYTES = 4 << 20
MAX_BATCH = 256
MAX_REASON = 400
MAX_POOLS = 4
MAX_ENCLOSED_BYTES = 16 << 10
MAX_SERIALS = 8192
MAX_CARD_BYTES = 64 << 10
# What is left of a frame after its header, its tag and a message's numbers.
MAX_SMALL_MESSAGE_BYTES = MAX_MESSAGE_BYTES - 128

Count = Annotated[int, Meta(ge=0)]
Name = Annotated[str, Meta(max_length=100)]
Serials = Annotated[list[Count], Meta(max_length=MAX_SERIALS)]


class ValueKind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(value: Value) -> "ValueKind":
        return ValueKind(dtype_name(value.dtype), tuple(value.shape))

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}"

    def measure(self) -> int:
        """Its size in bytes. Raises a ValueError that says why it cannot be pushed."""
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype {self.dtype!r:.80} is unknown to this version of torch")
        if len(self.shape) > MAX_DIMENSIONS or any(size < 0 for size in self.shape):
            raise ValueError(f"a shape is up to {MAX_DIMENSIONS} sizes, none of them negative")
        reach = DTYPES[self.dtype].itemsize
        for size in self.shape:
            reach *= size or 1
            if reach > MAX_VALUE_BYTES:
                raise ValueError(f"its shape exceeds the limit of {MAX_VALUE_BYTES} bytes")
        return 0 if 0 in self.shape else reach


def count_fragments(nbytes: int, fragment_bytes: int) -> int:
    """An empty value has one empty fragment, so that it too arrives only when it is sent."""
    return -(-nbytes // fragment_bytes) or 1


class Terms(Struct, array_like=True, frozen=True):
    """How a receiver takes pushes."""

    boot: Count  # Random for each start of a receiver.
    lease: Annotated[float, Meta(gt=0, le=1e6)]
    transport: Name
    notify: Name
    notify_port: Annotated[int, Meta(gt=0, le=65535)]
    # Whether it takes `Enclosed`, which it cannot if its pool is on a GPU.
    takes_enclosures: bool


class Welcome(Struct, array_like=True, frozen=True):
    card: Annotated[bytes, Meta(max_length=MAX_CARD_BYTES)] | None
    terms: Terms | None  # A messenger has none.


class SmallMessage(Struct, array_like=True, frozen=True):
    """A messenger's message. Those of one random `series` are numbered from 0, and `oldest` is the
    first that has no receipt yet."""

    series: Count
    number: Count
    oldest: Count
    data: bytes


class MessageReceipt(Struct, array_like=True, frozen=True):
    expected: Count  # All messages with a lower number have arrived.


class _About(Struct, array_like=True, frozen=True, tag=True, gc=False):
    serial: Count


class Reserve(_About, frozen=True):
    id: Annotated[str, Meta(max_length=MAX_ID_BYTES)]
    dtype: Name
    shape: Annotated[tuple[int, ...], Meta(max_length=MAX_DIMENSIONS)]
    # A probe is dropped as soon as it has been checked.
    probe: bool = False


class Enclosed(Reserve, frozen=True):
    """A reservation with its small value. If there is no room at once, the value is dropped."""

    data: Annotated[bytes, Meta(max_length=MAX_ENCLOSED_BYTES)] = b""
    checksum: Count = 0


class Renew(_About, frozen=True):
    pass


class StillWaiting(_About, frozen=True):
    """Renews deliveries that wait for room, or have a grant and nothing to write yet. Those for
    which that is no longer true get a reply of their own. Its own serial is 0."""

    queued: Serials
    granted: Serials


class Cancel(_About, frozen=True):
    """The transfer is off, but a write is still under way."""


class Written(_About, frozen=True):
    index: Count
    # The fragment's checksum, or the bytes of its `Sections` if it is packed.
    digest: Count | Annotated[bytes, Meta(max_length=TABLE_BYTES)]


class Abandoned(_About, frozen=True):
    """The transfer is off, and no write is under way. In `doubt`, one may land all the same."""

    doubt: bool


class Wait(enum.IntEnum):
    ROOM = 0
    DESTINATION = 1
    ID = 2


class Queued(_About, frozen=True):
    awaits: Wait
    # Grows while the pushes ahead of it move, whoever sent them.
    progress: Count = 0


class Granted(_About, frozen=True):
    """Fragment `i` goes at `offset + i % window * fragment_bytes`, once `i < checked + window`."""

    boot: Count
    pool: Count
    offset: Count
    token: Annotated[bytes, Meta(max_length=64)]
    fragment_bytes: Annotated[int, Meta(gt=0, le=MAX_FRAGMENT_BYTES)]
    window: Annotated[int, Meta(gt=0)]
    checked: Count
    takes_packed: bool = False


class Delivered(_About, frozen=True):
    pass


class Refused(_About, frozen=True):
    reason: Annotated[str, Meta(max_length=MAX_REASON)]


class Released(_About, frozen=True):
    """Answers `Abandoned`."""


class Renewed(_About, frozen=True):
    """Answers `StillWaiting`, and names the queued deliveries whose queue has moved since."""

    advanced: Serials


Request = Reserve | Enclosed | Renew | StillWaiting | Cancel
Notice = Written | Abandoned
Reply = Queued | Granted | Delivered | Refused | Released | Renewed

Requests = Annotated[list[Request], Meta(max_length=MAX_BATCH)]
Notices = Annotated[list[Notice], Meta(max_length=MAX_BATCH)]


class Replies(Struct, array_like=True, frozen=True):
    replies: Annotated[list[Reply], Meta(max_length=MAX_BATCH)]
    # The transport's descriptor for each pool that a grant among them lies in.
    descriptors: Annotated[dict[int, bytes], Meta(max_length=MAX_POOLS)]
