"""What the scheduler half knows of one request."""

import enum
from concurrent.futures import Future
from typing import Any

import attrs

from xferkit.vllm.encoder.commands import Output
from xferkit.vllm.encoder.instance import EncoderCard
from xferkit.vllm.encoder.params import EncoderParams
from xferkit.vllm.identity import Adapter
from xferkit.vllm.media import Name


class ItemStatus(enum.Enum):
    IDLE = enum.auto()
    FETCHING = enum.auto()
    HELD = enum.auto()
    MISSING = enum.auto()


@attrs.define(eq=False)
class Item:
    """An image, a video or a sound, however often the request repeats it."""

    index: int
    # The token after its last occurrence.
    end: int
    name: Name
    # None if it may not be shared.
    output: Output | None
    # The keys in the store under which it is looked for, and saved.
    loaded_from: str | None = None
    saved_as: str | None = None
    # Whether the request says that a producer has it, and by which transfers it comes.
    promised: bool = False
    transfers: tuple[str, ...] = ()
    status: ItemStatus = ItemStatus.IDLE
    job: int | None = None


@attrs.define(eq=False)
class EncoderRequest:
    request: Any
    params: EncoderParams = attrs.Factory(EncoderParams)
    # None if no adapter reaches the encoder. The result is None if its content cannot be known.
    adapter: Future[Adapter | None] | None = None
    adapter_deadline: float = 0.0
    consumer: Future[EncoderCard] | None = None
    items: dict[str, Item] = attrs.Factory(dict)
    # How many of its features `items` covers. It may stream in more.
    listed: int = 0
    # The transfer id of each item that is to be pushed, by its identifier.
    pushes: dict[str, str] = attrs.Factory(dict)
    published: set[str] = attrs.Factory(set)
    failed: bool = False
