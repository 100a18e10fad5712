"""A prefill instance's offers: the sequences whose blocks a decode instance may ask for."""

import enum
import math
from collections.abc import Callable, Iterator
from typing import Generic

import attrs

from xferkit import InputError
from xferkit.prefix.handoff.cuts import BlockRun
from xferkit.prefix.handoff.messages import BlockRequest
from xferkit.prefix.handoff.requests import R
from xferkit.prefix.recent import Recent


class OfferState(enum.Enum):
    COMPUTING = "its prompt is not computed yet, and nobody has asked for it"
    STREAMING = "it has been asked for, and each step's blocks are pushed"
    HELD = "its prompt is computed, and its blocks are held until it is asked for or expires"
    READY = "it is computed and asked for, and the next step pushes the rest"
    ENDED = "it has been pushed, declined or called off, or has expired"


_NEXT_STATE = {
    (OfferState.COMPUTING, "asked"): OfferState.STREAMING,
    (OfferState.COMPUTING, "computed"): OfferState.HELD,
    (OfferState.COMPUTING, "end"): OfferState.ENDED,
    (OfferState.STREAMING, "computed"): OfferState.READY,
    (OfferState.STREAMING, "end"): OfferState.ENDED,
    (OfferState.HELD, "asked"): OfferState.READY,
    (OfferState.HELD, "end"): OfferState.ENDED,
    (OfferState.READY, "end"): OfferState.ENDED,
}


@attrs.define(eq=False)
class Offer(Generic[R]):
    transfer_id: str
    # The same for all sequences of one client's request.
    family: str
    request: R
    state: OfferState = OfferState.COMPUTING
    # The tokens that the steps so far compute.
    computed: int = 0
    deadline: float = math.inf
    asked: BlockRequest | None = None
    # The name that the weights had when it was first computed or asked for.
    weights: str | None = None
    cuts: list[int] = attrs.Factory(list)
    unsent: list[BlockRun] = attrs.Factory(list)

    @property
    def digest(self) -> str | None:
        return self.request.handed_digest

    @property
    def is_computing(self) -> bool:
        return self.state in (OfferState.COMPUTING, OfferState.STREAMING)

    @property
    def holds_blocks(self) -> bool:
        return self.state in (OfferState.HELD, OfferState.READY)

    def move(self, event: str) -> None:
        self.state = _NEXT_STATE[self.state, event]


class Offers(Generic[R]):
    """Those that have not ended, by their transfer ids."""

    def __init__(self, new_id: Callable[[], str]) -> None:
        self._new_id = new_id
        self._open: dict[str, list[Offer[R]]] = {}
        self._ids_by_family: Recent[str, str] = Recent()
        # The digests of each transfer's offers that have ended. None stands for an unknown one.
        self.ended: Recent[str, set[str | None]] = Recent()

    def __bool__(self) -> bool:
        return bool(self._open)

    def __iter__(self) -> Iterator[Offer[R]]:
        return iter([offer for offers in self._open.values() for offer in offers])

    def of(self, transfer_id: str) -> list[Offer[R]]:
        return list(self._open.get(transfer_id, ()))

    def add(self, request: R, family: str, transfer_id: str | None) -> Offer[R]:
        """A client is given the parameters of only one of its sequences, so all get the same id."""
        if transfer_id is None:
            if self._ids_by_family.get(family) not in self._open:
                self._ids_by_family[family] = self._new_id()
            transfer_id = self._ids_by_family[family]
        others = self.of(transfer_id)
        if others and all(one.request.has_finished and one.family != family for one in others):
            raise InputError("transfer_id belongs to another request. Give each its own.")
        offer = Offer(transfer_id, family, request)
        self._open.setdefault(transfer_id, []).append(offer)
        return offer

    def end(self, offer: Offer[R]) -> None:
        offer.move("end")
        siblings = self._open[offer.transfer_id]
        siblings.remove(offer)
        if not siblings:
            del self._open[offer.transfer_id]
        self.ended.setdefault(offer.transfer_id, set()).add(offer.digest)
