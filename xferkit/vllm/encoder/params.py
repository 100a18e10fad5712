"""A request's `ec_transfer_params`. They come from a client, so nothing in them is trusted.

to a producer   {"consumer_zmq": "tcp://HOST:PORT", "ec_items": [{"transfer_id": ID}, ...]}
its answer      {HASH: {"transfer_id": ID, "modality": ..., "metadata": ..., ...}, ...}
to a consumer   that answer, or {"ec_items": [{"mm_hash": HASH, "transfer_id": ID}, ...]}
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import attrs
import msgspec

from xferkit import Address, InputError
from xferkit.vllm.encoder.instance import Instance

MAX_ITEMS = 4096

Text = Annotated[str, msgspec.Meta(min_length=1, max_length=256, pattern=r"^[!-~]+\Z")]


class _Entry(msgspec.Struct):
    transfer_id: Text
    mm_hash: str | None = None


class _Fields(msgspec.Struct):
    consumer_zmq: Text | None = None
    ec_items: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_ITEMS)] | None = None


class _Answer(msgspec.Struct):
    transfer_id: Text | None = None


@attrs.frozen
class Params:
    # Where to push to.
    consumer: Address | None = None
    # Each item that they mention, by its identifier, with its transfer ids.
    items: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)


def parse(given: object, identifiers: Sequence[str], instance: Instance) -> Params:
    """`identifiers` are those of the request's items, in order, repeats included."""
    if given is None:
        return Params()
    try:
        fields = msgspec.convert(given, _Fields)
        assert isinstance(given, Mapping)
        answers = {i: msgspec.convert(given[i], _Answer) for i in identifiers if i in given}
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{error}"[:200]) from None
    if fields.ec_items and not (fields.consumer_zmq or instance.consumes):
        raise InputError("ec_items is given to a producer with no consumer_zmq to push them to")
    items = _match(fields.ec_items or [], identifiers)
    for identifier, answer in answers.items():
        items.setdefault(identifier, []).extend(filter(None, [answer.transfer_id]))
    owners: dict[str, str] = {}
    for identifier, transfers in items.items():
        for transfer in transfers:
            if owners.setdefault(transfer, identifier) != identifier:
                raise InputError(f"transfer_id {transfer!r} is given for two different items")
    consumer = _consumer(fields.consumer_zmq, instance) if fields.consumer_zmq else None
    if not (consumer or instance.consumes):
        # A producer must not wait for the items that it is meant to encode.
        return Params()
    return Params(consumer, {name: tuple(dict.fromkeys(ids)) for name, ids in items.items()})


def _match(entries: Sequence[_Entry], identifiers: Sequence[str]) -> dict[str, list[str]]:
    """By hash, or else by position. vLLM's proxy can list an item by a hash that only the producer
    knows, so such an entry is passed over, unless all are like that."""
    items: dict[str, list[str]] = {}
    known, by_position = set(identifiers), dict(enumerate(identifiers))
    for position, entry in enumerate(entries):
        identifier = by_position.get(position) if entry.mm_hash is None else entry.mm_hash
        if identifier is not None and identifier in known:
            items.setdefault(identifier, []).append(entry.transfer_id)
    if entries and not items:
        raise InputError("ec_items names none of this request's items. Is it another request's?")
    return items


def _consumer(text: str, instance: Instance) -> Address:
    if not (instance.produces and instance.settings.transport):
        raise InputError("consumer_zmq needs an instance that produces, and has a transport")
    where = Address.parse(text.removeprefix("tcp://"))
    if where is None or not where.port:
        raise InputError(f'consumer_zmq must be like "tcp://10.0.0.2:14579", not {text!r}')
    if not instance.setup.allows(str(where)):
        raise InputError(f"{str(where)!r} is not listed under peers")
    return where
