"""What a load expects of its records, and whether their headers say just that."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import attrs
import torch

from xferkit.errors import InputError
from xferkit.staging.sections import Digest
from xferkit.staging.values import check_fit
from xferkit.store import record
from xferkit.store.chunk import Chunk, pick
from xferkit.store.record import UNKNOWN, Header, StoredKind


@attrs.define
class Verdict:
    # The records that belong in their destinations, and the digest that each must have.
    usable: Chunk
    digests: Sequence[Digest]
    # Why each damaged record is so, and why others cannot be read.
    damaged: dict[str, str] = attrs.Factory(dict)
    unreadable: list[str] = attrs.Factory(list)
    # The values that have turned out to have further records.
    longer: list[int] = attrs.Factory(list)


class Destinations:
    """A key with no destination has the kind `UNKNOWN`, until its first record has arrived."""

    def __init__(self, keys: Sequence[str], values: list[Any], *, all_given: bool) -> None:
        self.values, self.all_given = values, all_given
        self.kinds: list[StoredKind] = [UNKNOWN] * len(keys)
        # For each value of several records, the save that its first sound record came from.
        self._save_ids: dict[int, int] = {}
        self.misfit: InputError | None = None
        self._keys = keys
        self._made: set[int] = set()

    def records(self, places: range) -> Chunk:
        """The records that these keys are known to have."""
        some = slice(places.start, places.stop)
        if self.all_given:
            self.kinds[some] = record.kinds_of(self.values[some])
        else:
            self.kinds[some] = [
                UNKNOWN if value is None else record.kind_of(value.dtype, value.shape)
                for value in self.values[some]
            ]
        return Chunk.of_kinds(self._keys, places, self.kinds[some])

    def expect_alike(self, owners: Sequence[int]) -> None:
        """Notes the kind of some given values that all have the same."""
        first = self.values[owners[0]]
        kind = record.kind_of(first.dtype, first.shape)
        for owner in owners:
            self.kinds[owner] = kind

    def start_again(self, owners: Sequence[int]) -> Chunk:
        """Forgets what has arrived of these values, and gives the records to ask for."""
        for owner in owners:
            self._save_ids.pop(owner, None)
            if owner in self._made:
                self.values[owner], self.kinds[owner] = None, UNKNOWN
        return Chunk.of_kinds(self._keys, owners, pick(self.kinds, owners))

    def check(self, chunk: Chunk) -> Verdict:
        kinds, memory = pick(self.kinds, chunk.owners), chunk.slots[0].region.view
        columns = chunk.offsets(), chunk.sizes, chunk.names, kinds, chunk.parts
        if not (expected := record.read_expected(memory, *columns)):
            return self._check_each(chunk)
        digests, save_ids = expected
        if max(map(attrgetter("parts"), kinds)) > 1:
            firsts = map(self._save_ids.setdefault, chunk.owners, save_ids)
            if list(firsts) != list(save_ids):
                return self._check_each(chunk)
        return Verdict(chunk, digests)

    def _check_each(self, chunk: Chunk) -> Verdict:
        verdict, usable, digests = Verdict(chunk, ()), [], []
        for owner, part, name, slot in zip(
            chunk.owners, chunk.parts, chunk.names, chunk.slots, strict=True
        ):
            usable.append(False)
            try:
                header = record.read_header(slot.runs[0].view, name, slot.nbytes)
            except record.NewerRecord as error:
                verdict.unreadable.append(f"cannot read record {name}: {error}")
            except record.BadRecord as error:
                verdict.damaged[name] = str(error)
            else:
                if header.part == part and self._belongs(owner, header, verdict):
                    usable[-1] = True
                    digests.append(header.digest)
        verdict.usable, verdict.digests = chunk.where(usable), digests
        return verdict

    def _belongs(self, owner: int, header: Header, verdict: Verdict) -> bool:
        """Whether a sound record is a part of the value being loaded."""
        kind = header.kind
        if self.values[owner] is None:
            # Whichever thread turns the loop, the caller gets an ordinary tensor.
            with torch.inference_mode(False):
                self.values[owner] = torch.empty(kind.shape, dtype=kind.dtype, device="cpu")
            self.kinds[owner] = kind
            self._made.add(owner)
            if kind.parts > 1:
                verdict.longer.append(owner)
        if kind.encoded == self.kinds[owner].encoded:
            save_id = header.save_id
            return kind.parts == 1 or self._save_ids.setdefault(owner, save_id) == save_id
        if not header.part and owner not in self._made:
            try:
                check_fit(self.values[owner], kind.dtype, kind.shape, self._keys[owner])
            except InputError as error:
                self.misfit = error
        return False
