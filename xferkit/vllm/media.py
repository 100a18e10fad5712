"""Names each image, video or sound of a request by the tensors that the model will get.

vLLM's identifier for an item proves nothing. It may be a client's `uuid`, a hash of that and some
options, which looks like any other hash, or a serial number. So a request waits while another
thread hashes its tensors, and keys are made of those digests alone.

That is not yet enough. vLLM's encoder cache and prefix cache go by the identifier, and could serve
an earlier picture, whose results would then be stored under this one's name. So an identifier
belongs to the first content that comes with it, and an item with other content gets a new one.
"""

import ctypes
import dataclasses
import json
import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from typing import Any

import attrs
import numpy as np
import torch
from blake3 import blake3
from vllm.distributed.ec_transfer.ec_connector.utils import PlaceholderMetadataResolver

from xferkit import Threads
from xferkit.vllm import internals

log = logging.getLogger("xferkit")

# A request waits for all its items, and a video has hundreds of MB to hash.
_THREADS = 16
# An owner is never forgotten, since vLLM's caches may still hold its results. Once so many are
# known, which take about 35 MiB, every item under a further identifier gets a new one.
_MOST_OWNERS = 1 << 18


@attrs.frozen
class Name:
    # What vLLM called the item when it came, which is how clients and proxies know it.
    given: str
    # Whether it can be encoded here. If not, the request brings only its size.
    has_media: bool = False
    # A digest of the encoder's input. Without that input, it is what a producer has answered.
    content: str | None = None
    # A digest of all that the item adds to the KV. Items that are equal in this may share results,
    # but those may be stored only if `content` is known.
    effect: str = ""


@attrs.define
class _NamedFeature:
    feature: Any
    given: str
    name: Future[Name]
    # Whether the feature has the identifier that it will keep.
    settled: bool = False


@attrs.define
class _Naming:
    # By the `id` of their features.
    items: dict[int, _NamedFeature] = attrs.Factory(dict)
    # The halves that have not held the request back since one of its identifiers changed.
    untold: set[str] = attrs.Factory(set)


# The scheduler halves of both connectors see the same requests and the same caches, so they share
# these. They belong to the step thread.
_namings: weakref.WeakKeyDictionary[Any, _Naming] = weakref.WeakKeyDictionary()
_owners: dict[int, bytes] = {}
# No client can choose an identifier that is made with this.
_SECRET = os.urandom(16)
_HALVES = ("kv", "encoder")
_ANYTHING = b""


class Media:
    """Used on the step thread, by the scheduler half of the "kv" or the "encoder" connector."""

    def __init__(self, vllm_config: Any, half: str) -> None:
        self._vllm_config, self._half = vllm_config, half
        transfer = vllm_config.ec_transfer_config
        connector = transfer.ec_connector if transfer and transfer.ec_role else None
        self._encoder_half_holds = connector == "XferkitECConnector"
        # Another connector fills vLLM's encoder cache by identifier, from media unseen here.
        self._blind = bool(connector) and not self._encoder_half_holds
        if self._blind:
            log.warning("beside %s, xferkit stores a prompt only up to its first image", connector)
        self.resolver = PlaceholderMetadataResolver(vllm_config.model_config)
        self._threads = Threads("media", _THREADS)
        # The hashing threads share these two.
        self._shared_cache = internals.SharedMediaCache(vllm_config)
        # By the `id` of an item's tensors. vLLM's processor cache gives the same object each time.
        self._digests: dict[int, str] = {}

    def start(self, request: Any) -> None:
        """Call it when a request arrives, so that it is hashed while it waits."""
        if request.mm_features and not self._blind and self._can_hold(request):
            self._items(request)

    def names(self, request: Any) -> list[Name] | None:
        """One for each of its features. None means that the request must be held back, and that
        what vLLM has just found for it in its prefix cache must not be used."""
        if self._blind or not request.mm_features:
            return [Name(one.identifier, effect=one.identifier) for one in request.mm_features]
        if not self._can_hold(request):
            return None
        items = self._items(request)
        if not all(item.name.done() for item in items):
            return None
        naming = _namings[request]
        for item in items:
            if not item.settled:
                _settle(item)
        if any(
            item.feature is not one for item, one in zip(items, request.mm_features, strict=True)
        ):
            # Samples of one prompt may share the list, so it is replaced rather than changed.
            request.mm_features = [item.feature for item in items]
            request.block_hashes.clear()
            request.update_block_hashes()
            naming.items = {id(item.feature): item for item in items}
            naming.untold = set(_HALVES)
        if self._half in naming.untold:
            naming.untold.remove(self._half)
            return None
        return [item.name.result() for item in items]

    def given_identifiers(self, request: Any) -> list[str]:
        """Those that it came with, also if the other half has changed them since."""
        items = _namings[request].items if request in _namings else {}
        features = request.mm_features
        return [items[id(one)].given if id(one) in items else one.identifier for one in features]

    def overlook(self, request: Any) -> set[str]:
        """For a request that runs without names, and so may put anything into vLLM's caches. Gives
        the identifiers that belonged to some content until now."""
        if request in _namings:
            return set()
        taken = set()
        for feature in request.mm_features:
            slot = hash(feature.identifier)
            if _claim(slot, _ANYTHING) not in (None, _ANYTHING):
                _owners[slot] = _ANYTHING
                taken.add(feature.identifier)
        return taken

    def close(self) -> None:
        self._threads.close(timeout=1)

    def _can_hold(self, request: Any) -> bool:
        """vLLM lets no KV connector hold back a request that wants its prompt's logprobs, or the
        further inputs of one that streams them."""
        if self._encoder_half_holds or request in _namings:
            return True
        return not (request.skip_reading_external_kv or request.resumable)

    def _items(self, request: Any) -> list[_NamedFeature]:
        known = _namings.setdefault(request, _Naming()).items
        for feature in request.mm_features:
            if id(feature) not in known:
                sizes, params = self._size_fields(feature.modality), request.ec_transfer_params
                name = self._threads.submit(self._name, feature, sizes, params)
                known[id(feature)] = _NamedFeature(feature, feature.identifier, name)
        return [known[id(feature)] for feature in request.mm_features]

    def _size_fields(self, modality: str) -> Set[str]:
        """What an item may bring in place of its media, if this instance takes such items."""
        media = self._vllm_config.model_config.multimodal_config
        if media and media.allow_missing_mm_embeddings:
            return set(self.resolver.fields_for(modality))
        return set()

    def _name(self, feature: Any, size_fields: Set[str], params: object) -> Name:
        """Runs on a hashing thread. `params` are the request's `ec_transfer_params`."""
        given, place = feature.identifier, feature.mm_position
        try:
            data = self._shared_cache.resolve(feature)
            tensors = self._digest_of(data) if data else ""
        except Exception as error:
            log.warning("cannot hash the item %.80r, so it is not stored: %r", given, error)
            return Name(given, True, None, os.urandom(16).hex())
        has_media = not feature.is_metadata_only and any(
            field.data is not None for key, field in (data or {}).items() if key not in size_fields
        )
        content = _digest([feature.modality, tensors]) if has_media else _answered(params, given)
        # An unknown output comes by the transfer that the parameters name, so they stand for it.
        source = content or ["unknown", given, repr(params)]
        return Name(
            given, has_media, content, _digest([source, tensors, place.length, place.is_embed])
        )

    def _digest_of(self, data: Any) -> str:
        if (digest := self._digests.get(id(data))) is None:
            fields = [
                [key, type(one.field).__name__, getattr(one.field, "dim", 0), one.data]
                for key, one in sorted(data.items())
            ]
            digest = self._digests[id(data)] = _digest(fields)
            weakref.finalize(data, self._digests.pop, id(data), None)
        return digest


def _settle(item: _NamedFeature) -> None:
    """Gives the item another identifier, unless its own belongs to its content."""
    identifier = item.feature.identifier
    owner = blake3(_SECRET + item.name.result().effect.encode()).digest()[:16]
    # Two identifiers with one `hash` share an owner, which can only cause a needless change.
    if _claim(hash(identifier), owner) != owner:
        item.feature = dataclasses.replace(item.feature, identifier=f"{identifier}#{owner.hex()}")
    item.settled = True


def _claim(slot: int, owner: bytes) -> bytes | None:
    """Gives the slot's first owner, or None if it has none and there is no room for one."""
    return _owners.setdefault(slot, owner) if len(_owners) < _MOST_OWNERS else _owners.get(slot)


def _answered(params: object, identifier: str) -> str | None:
    """A client can make this up, but gets nothing by it except the true output for that content."""
    answer = params.get(identifier) if isinstance(params, Mapping) else None
    content = answer.get("content") if isinstance(answer, Mapping) else None
    return content if isinstance(content, str) and content else None


def _digest(value: object) -> str:
    """BLAKE3 comes with vLLM, and is over twice as fast as SHA-256."""
    state = blake3()
    for part in _parts(value):
        state.update(part)
    return state.hexdigest()


def _parts(value: object) -> Iterator[bytes | memoryview]:
    """Each value says its kind and its size first, so that no two give the same bytes."""
    if isinstance(value, np.ndarray | np.generic):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, torch.Tensor):
        yield f"tensor {value.dtype} {list(value.shape)}\n".encode()
        if value.numel():
            # A view through torch would give up the GIL several times, and hashing threads would
            # spend more time in its queue than on their work.
            dense = (value if value.is_cpu else value.cpu()).contiguous()
            memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
            yield memoryview(memory).cast("B")
    elif isinstance(value, Sequence) and not isinstance(value, str):
        yield f"list {len(value)}\n".encode()
        for one in value:
            yield from _parts(one)
    else:
        yield f"{json.dumps(value)}\n".encode()
