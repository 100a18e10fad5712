"""A request's `ec_transfer_params`. They come from a client, so nothing in them is trusted.

to a producer   {"consumer_zmq": "tcp://HOST:PORT", "ec_items": [{"transfer_id": ID}, ...]}
its answer      {HASH: {"transfer_id": ID, "content": DIGEST, "stored_as": KEY, ...}, ...}
to a consumer   that answer, or {"ec_items": [{"mm_hash": HASH, "transfer_id": ID}, ...]}
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import attrs
import msgspec

from xferkit import Address, InputError
from xferkit.vllm.client_params import Text, convert
from xferkit.vllm.encoder.instance import EncoderInstance
from xferkit.vllm.media import Name

MAX_ITEMS = 4096


class _ListedItem(msgspec.Struct):
    transfer_id: Text
    mm_hash: str | None = None


class _Fields(msgspec.Struct):
    consumer_zmq: Text | None = None
    ec_items: Annotated[list[_ListedItem], msgspec.Meta(max_length=MAX_ITEMS)] | None = None


class _Answer(msgspec.Struct):
    transfer_id: Text | None = None
    content: Text | None = None
    stored_as: Text | msgspec.UnsetType | None = msgspec.UNSET


@attrs.define
class Promise:
    """What the parameters say of one item."""

    transfers: list[str] = attrs.Factory(list)
    # What the producer made the output from.
    content: str | None = None
    # The key under which the producer saves it. None if it does not, and unset if it has not said.
    stored_as: str | msgspec.UnsetType | None = msgspec.UNSET


@attrs.frozen
class EncoderParams:
    # Where to push to.
    consumer: Address | None = None
    # By the hash under which the producer knows each item.
    promises: Mapping[str, Promise] = attrs.Factory(dict)

    def promise_for(self, name: Name) -> Promise | None:
        """vLLM may give one item different hashes on two instances, so its content counts first."""
        own = self.promises.get(name.given)
        if name.content is None or (own and own.content == name.content):
            return own
        return next((one for one in self.promises.values() if one.content == name.content), own)


def parse(given: object, identifiers: Sequence[str], instance: EncoderInstance) -> EncoderParams:
    """`identifiers` are those of the request's items, in order, repeats included."""
    if given is None:
        return EncoderParams()
    fields = convert(given, _Fields)
    assert isinstance(given, Mapping)
    if len(given) > MAX_ITEMS:
        raise InputError(f"they have more than {MAX_ITEMS} entries")
    known = set(identifiers)
    answers = {
        name: convert(value, _Answer)
        for name, value in given.items()
        if name in known or (isinstance(value, Mapping) and "content" in value)
    }
    if fields.ec_items and not (fields.consumer_zmq or instance.consumes):
        raise InputError("ec_items is given to a producer with no consumer_zmq to push them to")
    promises = _match(fields.ec_items or [], identifiers, known | answers.keys())
    for name, answer in answers.items():
        promise = promises.setdefault(name, Promise())
        promise.transfers.extend(filter(None, [answer.transfer_id]))
        promise.content, promise.stored_as = answer.content, answer.stored_as
    owners: dict[str, str] = {}
    for name, promise in promises.items():
        for transfer in promise.transfers:
            if owners.setdefault(transfer, name) != name:
                raise InputError(f"transfer_id {transfer!r} is given for two different items")
    consumer = _consumer(fields.consumer_zmq, instance) if fields.consumer_zmq else None
    if not (consumer or instance.consumes):
        # A producer must not wait for the items that it is meant to encode.
        return EncoderParams()
    return EncoderParams(consumer, promises)


def _match(
    entries: Sequence[_ListedItem], identifiers: Sequence[str], known: set[str]
) -> dict[str, Promise]:
    """By hash, or else by position. vLLM's proxy can list an item by a hash that only the producer
    knows, so such an entry is passed over, unless all are like that."""
    promises: dict[str, Promise] = {}
    by_position = dict(enumerate(identifiers))
    for position, entry in enumerate(entries):
        name = by_position.get(position) if entry.mm_hash is None else entry.mm_hash
        if name is not None and name in known:
            promises.setdefault(name, Promise()).transfers.append(entry.transfer_id)
    if entries and not promises:
        raise InputError("ec_items names none of this request's items. Is it another request's?")
    return promises


def _consumer(text: str, instance: EncoderInstance) -> Address:
    if not (instance.produces and instance.settings.transport):
        raise InputError("consumer_zmq needs an instance that produces, and has a transport")
    where = Address.parse(text.removeprefix("tcp://"))
    if where is None or not where.port:
        raise InputError(f'consumer_zmq must be like "tcp://10.0.0.2:14579", not {text!r}')
    if not instance.setup.allows(str(where)):
        raise InputError(f"{str(where)!r} is not listed under peers")
    return where
