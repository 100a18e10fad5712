"""The contract of `xferkit_storage`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from xferkit.staging.regions import Region, Slot

# A record's name, the bytes that it takes, and when it was last used: as `time.time()`, or None.
Entry = tuple[str, int, float | None]
# The longest that one call may retain a record.
MAX_RETAIN_SECONDS = 86400


class Pressure(NamedTuple):
    """How contested a tier is."""

    # It is nearly full, or has lately had to evict.
    is_full: bool
    # How many open connectors, of any process, have saved to it or loaded from it.
    users: int


class Storage(Protocol):
    """Keeps records: opaque runs of 1 byte to 8 MiB, each under a name of 64 lower-case hex digits.

    Calls come from several threads at once, and give one result a name, in the caller's order. The
    slots of one call may lie in several regions.

    An exception *returned* fails that record alone. An exception *raised* rests the tier for
    `tier_rest`. After a `ConnectionError`, or anything from `contains` or `read`, the core leaves
    it alone for that long. After any other from `write`, `delete` or `touch`, it still reads it.

    A call returns only when nothing can touch its slots any more. It needs no deadline for that:
    the core gives up on the request, and keeps the slots in quarantine until the call returns.
    """

    def contains(self, names: Sequence[str]) -> Sequence[bool | Exception]:
        """Whether each record exists. False means that the back end said so, not that it failed."""

    def read(self, names: Sequence[str], slots: Sequence[Slot]) -> Sequence[int | Exception | None]:
        """Copies each record to the start of its slot. Gives its size, or None if it is absent.

        For a record larger than its slot, gives the size all the same. Bytes of a slot that the
        record did not fill are unspecified; bytes outside it are never written.
        """

    def write(self, names: Sequence[str], slots: Sequence[Slot]) -> Sequence[Exception | None]:
        """Stores each slot's bytes in place of any earlier record. Gives None for success.

        Success means visible to every process. A reader sees all of one write, or nothing. Once the
        call has returned, however it ended, nothing of it may undo a later write.
        """

    def delete(self, names: Sequence[str]) -> Sequence[Exception | None]:
        """Removes each record. Removing an absent record succeeds."""

    def close(self) -> None:
        """Releases everything, promptly, even under a call that is stuck. May be called twice."""


@runtime_checkable
class Evicting(Protocol):
    """Storage that makes room by dropping records, as a rule the least recently used."""

    def touch(self, names: Sequence[str]) -> None:
        """Marks records as just used, the first as the most recent. Skips absent ones."""

    def take_evicted(self) -> Sequence[str]:
        """The names that this object evicted since the last call; it may forget the oldest."""


@runtime_checkable
class Touching(Protocol):
    """Storage whose server evicts by itself and does not say what, so it cannot be `Evicting`."""

    def touch(self, names: Sequence[str]) -> None:
        """Tells the server of a use, such as a hit in a faster tier. Skips absent records."""


@runtime_checkable
class Reordering(Protocol):
    """`Evicting` storage that counts how often a record is used. `touch` stands for a save or a
    load, and this for `Connector.touch`, with which a caller only puts a prefix in order."""

    def reorder(self, names: Sequence[str]) -> None:
        """As `touch`, but counts no use. It still shows that the records are wanted."""


@runtime_checkable
class Ranking(Protocol):
    """`Evicting` and `Lending` storage that lets callers say what goes first, and what stays. The
    core uses this only in the first tier. Both changes skip absent records, and may skip those of
    4 KiB or less."""

    def mark_spare(self, names: Sequence[str]) -> None:
        """These are evicted before all others, the last name first. Retained ones are skipped.

        A record becomes ordinary when anyone writes, touches, reorders or retains it, and soon
        after this object is closed or its process dies.
        """

    def retain(self, names: Sequence[str], seconds: float, share: float) -> None:
        """These are not evicted for so long from now, and 0 releases them. They can be deleted.

        The retained records of all processes then take at most `share` of the capacity. Those of
        earlier calls give way to these, and among these the last name gives way first.
        """

    def pressure(self) -> Pressure:
        """It is asked at every step of an engine, from any thread, and never waits."""


@runtime_checkable
class Listing(Protocol):
    """Storage whose records can be gone through, for `xferkit cache` and for `ttl`. Neither method
    counts as a use of a record, as far as the back end allows."""

    def pages(self) -> Iterator[Sequence[Entry]]:
        """Every record, in pages of at most 2,000, with memory that does not grow with the store.

        Records may be written and deleted between two pages. One that stays as it is comes at least
        once. Storage with `touch` gives the time of the last use, and any other that of the write.
        """

    def read_starts(self, names: Sequence[str], nbytes: int) -> Sequence[bytes | Exception | None]:
        """The first `nbytes` of each record, or all of a shorter one, or None if it is absent."""


@runtime_checkable
class Expiring(Protocol):
    """Storage that keeps to `ttl` by itself. It need not free a record's room if it is `Listing`,
    since the core then deletes what has expired."""

    def expire_after(self, seconds: float) -> None:
        """Called once, before any other method. From then on, a record that has not been used for
        so long is absent for every method but those of `Listing`."""


@runtime_checkable
class Bounded(Protocol):
    """Storage of a known size. The core gives it no value that could never fit."""

    @property
    def capacity(self) -> int:
        """The most bytes of records that it holds."""


@runtime_checkable
class Registering(Protocol):
    """Storage that must know memory before it can move bytes in it."""

    def register(self, region: Region) -> None:
        """Called once for each region, before any of its slots is passed. Lasts until `close`."""


@runtime_checkable
class Allocating(Protocol):
    """Storage that works best in memory of its own making."""

    def allocate(self, nbytes: int) -> Region:
        """Page-aligned host memory for the pool, called once. Among tiers the first one is asked,
        so the others must cope with foreign slots."""


@runtime_checkable
class Lending(Protocol):
    """Storage in host memory, which lends its records so that they are staged with no copy.

    The core calls these methods with no deadline around them, so any wait in them needs its own.
    """

    @property
    def region(self) -> Region:
        """The memory that every lent slot lies in. Slower tiers read and write it directly."""

    def borrow(self, names: Sequence[str]) -> Sequence[Slot | None]:
        """Each record in place, or None. It is neither changed nor reused until `release`."""

    def claim(self, sizes: Sequence[int]) -> Sequence[Slot | None]:
        """Room for new records, of exactly these sizes, or None where there is none."""

    def publish(self, names: Sequence[str], slots: Sequence[Slot]) -> None:
        """Makes claimed slots records, as `write` would. They stay lent until `release`."""

    def release(self, slots: Sequence[Slot]) -> None:
        """Ends the loan of borrowed or claimed slots. Unpublished ones become free."""


@runtime_checkable
class Framed(Protocol):
    """`Lending` storage that keeps a record as a list of frames, so it never evicts to make a hole.

    A slot that it lends may be a `SplitSlot`, whose runs all start at multiples of 4 KiB and, but
    for the last, are that long too. The core passes such a slot to no other storage.
    """

    def shorten(self, slots: Sequence[Slot]) -> None:
        """Each slot is `claimed.cut(0, nbytes)` of a claim that has not been published. From now on
        it stands for that claim, and the rest is free. `release` takes either of the two."""


@runtime_checkable
class Immediate(Protocol):
    """`Lending` storage that waits for nothing but its own lock. While the core holds that lock it
    calls all methods but `read` and `write` on the caller's thread, which spares a thread's delay.
    """

    def try_lock(self) -> bool:
        """Takes the lock for this thread, if that can be done in well under a millisecond."""

    def unlock(self) -> None:
        """Follows each `try_lock` that gave True."""


@runtime_checkable
class Guarding(Protocol):
    """`Lending` storage that several processes map, and that never undoes a delete or a purge.

    It refuses a late copy from a slower tier. The core takes a mark, reads the slower tier, and
    offers the copy with that mark. A copy is refused if its name may have changed since the mark,
    or if it would replace a record that is on loan. `write` and `delete` count as changes of their
    names, even of absent ones, and `publish` does not. Judging a copy and storing it are one step.

    It also notices when what it maps is removed or replaced, since no purge could reach it then.
    From then on every call that finds or changes a record raises `ConnectionError`, and the core
    closes the object and opens a new one.
    """

    def mark(self) -> int:
        """Stands for this moment. Never waits."""

    def note_changed(self, names: Sequence[str] | None) -> None:
        """Counts as a change of these names, or with None of every name. Changes no record."""

    def publish_copies(
        self, names: Sequence[str], slots: Sequence[Slot], mark: int
    ) -> Sequence[bool]:
        """As `publish`, for names that all differ. Gives whether each was stored."""

    def write_copies(
        self, names: Sequence[str], slots: Sequence[Slot], mark: int
    ) -> Sequence[bool]:
        """The same for slots that were not claimed, whose bytes it copies."""

    def was_removed(self) -> bool:
        """Once true, it stays so. It is asked several times a second, and never waits."""
