"""Drives the two ends of a transport as the core does. Either can live in a peer."""

import contextlib
import gc
from collections.abc import Sequence
from typing import Any

import attrs
import torch

import xferkit
from xferkit import Extent, Region
from xferkit_conformance import data
from xferkit_conformance.data import MIB, POISON, expect_bytes, pattern, poison
from xferkit_conformance.failures import Raised, expect
from xferkit_conformance.suites.common import HOST, expect_success, one_each
from xferkit_conformance.trial import SLOW_START, Trial

REGION = 8 * MIB


@attrs.frozen
class Payload:
    """Bytes for a place in the target's region. With no `token`, the invitation's is used."""

    offset: int
    nbytes: int
    seed: int
    token: bytes | None = None

    @property
    def data(self) -> bytes:
        return pattern(self.seed, self.nbytes)


@attrs.frozen
class Invitation:
    descriptor: bytes
    token: bytes


def payloads(trial: Trial, sizes: Sequence[int], start: int = 0, gap: int = 0) -> list[Payload]:
    made = []
    for size in sizes:
        made.append(Payload(start, size, trial.seed()))
        start += size + gap
    return made


class _Endpoint:
    def __init__(self, trial: Trial, nbytes: int) -> None:
        self.transport = trial.open()
        # These steps may start a device or a library.
        self._starting = trial.watch(self.transport.inner, SLOW_START)
        self.region: Region = self._starting.allocate(nbytes)
        fits = isinstance(self.region, Region) and self.region.nbytes == nbytes
        expect(fits, f"allocate({nbytes}) gave no Region of that size")

    def close(self) -> None:
        self.transport.close()


class TargetEnd(_Endpoint):
    def __init__(self, trial: Trial, nbytes: int = REGION) -> None:
        super().__init__(trial, nbytes)
        self._trial = trial
        self._token = b""
        self._bystanders: list[Region] = []
        self.wipe()
        self._descriptor = self._starting.listen(HOST, HOST)
        sound = isinstance(self._descriptor, bytes) and len(self._descriptor) <= 64 << 10
        expect(sound, f"listen() gave {self._descriptor!r:.80}, not bytes of up to 64 KiB")

    def invite(self, whole: bool = True) -> Invitation:
        """With `whole`, its token is for all of the region."""
        if whole and not self._token and self._trial.offers(self.transport, xferkit.Revoking):
            (self._token,) = self.transport.grant([self.region.slot(0, self.region.nbytes)])
        return Invitation(self._descriptor, self._token)

    def grant(self, wanted: Sequence[Payload]) -> list[Payload]:
        slots = [self.region.slot(one.offset, one.nbytes) for one in wanted]
        tokens = one_each("grant", self.transport.grant(slots), slots)
        for token in tokens:
            sound = isinstance(token, bytes) and 0 < len(token) <= 64
            expect(sound, f"grant() gave {token!r:.80}, not a token of 1 to 64 bytes")
        return [attrs.evolve(one, token=token) for one, token in zip(wanted, tokens, strict=True)]

    def wipe(self) -> None:
        _wipe(self.region)

    def host_address(self) -> int | None:
        return self.region.address if self.region.on_host else None

    def expect(self, landed: Sequence[Payload], when: str, spare: Payload | None = None) -> None:
        """The region holds these and nothing else. The bytes of `spare` are not checked."""
        found = data.fetch(self.region, 0, self.region.nbytes)
        image = bytearray(poison(len(found)))
        for index, one in enumerate(landed):
            place = slice(one.offset, one.offset + one.nbytes)
            image[place] = one.data
            what = f"{when}, extent {index} ({one.nbytes} bytes for offset {one.offset})"
            expect_bytes(found[place], bytes(image[place]), what)
        if spare:
            place = slice(spare.offset, spare.offset + spare.nbytes)
            image[place] = found[place]
        expect_bytes(found, bytes(image), f"{when}, the region outside the extents that succeeded")

    def retire(self) -> None:
        """Closes, and makes the memory that a late write must not reach: a successor's region,
        and on a GPU whatever the allocator hands out next."""
        nbytes, device = self.region.nbytes, self.region.device
        self.close()
        if not self.region.on_host:
            del self.region, self.transport, self._starting
            self._trial.forget()
            gc.collect()
        self._bystanders = [Region(torch.empty(nbytes, dtype=torch.uint8, device=device))]
        _wipe(self._bystanders[0])
        self._bystanders.append(TargetEnd(self._trial, nbytes).region)

    def expect_bystanders_untouched(self) -> None:
        for region in self._bystanders:
            found = data.fetch(region, 0, region.nbytes)
            expect_bytes(found, poison(len(found)), "memory that was allocated after close()")


class WriterEnd(_Endpoint):
    def __init__(self, trial: Trial, to: Invitation | None, nbytes: int = REGION) -> None:
        super().__init__(trial, nbytes)
        self._token = b""
        if to:
            self.connect(to, trial.timeout / 2)

    def connect(self, to: Invitation, timeout: float) -> None:
        self._starting.connect(HOST, to.descriptor, timeout)
        self._token = to.token

    def stage(self, wanted: Sequence[Payload], skew: int = 0) -> list[Extent]:
        """The sources lie one after another, with `skew` bytes before each."""
        image, extents = bytearray(), []
        for one in wanted:
            source = self.region.slot(len(image) + skew, one.nbytes)
            image += poison(skew) + one.data
            token = self._token if one.token is None else one.token
            extents.append(Extent(source, one.offset, token))
        if image:
            data.store(self.region, 0, bytes(image))
        return extents

    def write(self, wanted: Sequence[Payload], skew: int = 0) -> list[Any]:
        return one_each("write", self.transport.write(self.stage(wanted, skew)), wanted)

    def put(self, wanted: Sequence[Payload], skew: int = 0) -> None:
        expect_success("write", self.write(wanted, skew), wanted)

    def attempt(self, wanted: Sequence[Payload]) -> bool:
        """Whether all succeeded. It may raise, too."""
        with contextlib.suppress(Raised):
            return not any(self.write(wanted))
        return False

    def flood(self, payload: Payload) -> None:
        """Writes it again and again, until a write fails."""
        extents = self.stage([payload])
        with contextlib.suppress(Raised):
            while not any(self.transport.write(extents)):
                pass


def _wipe(region: Region) -> None:
    region.tensor.fill_(POISON)
    data.settle(region.device)
