"""The rules for the capabilities of storage."""

import time
from collections.abc import Sequence

import xferkit
from xferkit import Region, Slot
from xferkit_conformance.data import MIB, expect_bytes
from xferkit_conformance.failures import expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import one_each
from xferkit_conformance.suites.storage_client import POOL, Client
from xferkit_conformance.trial import SMALL_CAPACITY, Trial

_FRAME = 4096
FIT = SMALL_CAPACITY // MIB  # How many records of 1 MiB fill the store.


class Borrower(Client):
    def note_changed(self, names: Sequence[str] | None) -> None:
        self.storage.note_changed(names)

    def offer(self, method: str, names: Sequence[str], data: bytes, mark: int) -> list[bool]:
        """Offers the same bytes as a copy under each name."""
        slots = [slot for slot in self.claim([len(data)] * len(names)) if slot]
        for slot in slots:
            _put_into(slot, data)
        stored = getattr(self.storage, method)(names, slots, mark)
        self.storage.release(slots)
        return list(map(bool, stored))

    def borrow(self, names: Sequence[str]) -> list[Slot | None]:
        return self._lent("borrow", names)

    def claim(self, sizes: Sequence[int]) -> list[Slot | None]:
        slots = self._lent("claim", sizes)
        for slot, size in zip(slots, sizes, strict=True):
            expect(not slot or slot.nbytes == size, f"claim() gave {slot} for {size} bytes")
        return slots

    def room(self, keep: bool = False) -> int:
        """How many MiB can be claimed."""
        slots = [slot for _ in range(2 * FIT) for slot in self.claim([MIB]) if slot]
        if not keep:
            self.storage.release(slots)
        return len(slots)

    def hold(self, names: Sequence[str]) -> None:
        expect(all(self.borrow(names)), "borrow() missed a stored record")

    def lock(self) -> None:
        self._trial.eventually(self.storage.try_lock, "try_lock() fails while nobody has the lock")

    def _lent(self, method: str, asked: Sequence[object]) -> list[Slot | None]:
        slots = one_each(method, getattr(self.storage, method)(asked), asked)
        for slot in filter(None, slots):
            self._expect_sound(method, slot)
        return slots

    def _expect_sound(self, method: str, slot: Slot) -> None:
        home, runs = self.storage.region, slot.runs
        for run in runs:
            inside = run.region is home and 0 <= run.offset <= home.nbytes - run.nbytes
            expect(inside, f"{method}() gave a slot outside the plugin's region")
        if isinstance(slot, xferkit.SplitSlot):
            framed = self._trial.offers(self.storage, xferkit.Framed)
            expect(framed, f"{method}() gave a split slot, but the plugin is not xferkit.Framed")
            numbers = [run.offset for run in runs] + [run.nbytes for run in runs[:-1]]
            aligned = not any(number % _FRAME for number in numbers)
            expect(aligned, f"{method}() gave a split slot whose runs are not whole 4 KiB frames")


def _put_into(slot: Slot, data: bytes) -> None:
    xferkit.copy_slot(slot, Region(bytearray(data)).slot(0, len(data)))


def _bytes_of(slot: Slot | None) -> bytes | None:
    return b"".join(run.view for run in slot.runs) if slot else None


def fill(trial: Trial, client: Client, count: int) -> list[str]:
    data, names = trial.data(MIB), trial.names(count)
    for name in names:
        client.put({name: data})
    return names


@rule("storage.allocate", needs=xferkit.Allocating)
def allocate(trial: Trial) -> None:
    """Its memory is page-aligned host memory, and other memory works too."""
    own = Client(trial)
    expect(own.region.device.type == "cpu", f"allocate() gave memory on {own.region.device}")
    expect(own.region.address % 4096 == 0, "allocate() gave memory that is not page-aligned")
    expect(own.region.nbytes >= POOL, f"allocate({POOL}) gave {own.region.nbytes} bytes")
    foreign = Client(trial, foreign=True)
    for writer, reader in ((own, foreign), (foreign, own)):
        records = {name: trial.data(MIB + 5) for name in trial.names(3)}
        writer.put(records)
        reader.expect(records, "between its own memory and another tier's")


@rule("storage.capacity", needs=xferkit.Evicting, fills=True)
def capacity(trial: Trial) -> None:
    """The capacity holds for all processes together."""
    client, peer = Client(trial), trial.peer(Client)
    data, names = trial.data(MIB), trial.names(3 * FIT // 2)
    for index, name in enumerate(names):
        (peer if index % 2 else client).put({name: data})
    kept = [name for name, there in zip(names, client.contains(names), strict=True) if there]
    expect(len(kept) <= FIT, f"two processes keep {len(kept)} MiB in a capacity of {FIT} MiB")
    expect(names[-1] in kept, "a full store dropped the record that was just written")
    for name in kept:
        client.expect({name: data}, "in a full store")


@rule("storage.bounded", needs=xferkit.Bounded, fills=True)
def bounded(trial: Trial) -> None:
    """`capacity` is at most what was configured, and not far less."""
    stated = trial.open().capacity
    sound = isinstance(stated, int) and SMALL_CAPACITY // 2 <= stated <= SMALL_CAPACITY
    expect(sound, f"capacity is {stated!r:.80} where the option is {SMALL_CAPACITY}")


@rule("storage.evicts-oldest", needs=xferkit.Evicting, fills=True)
def evicts_oldest(trial: Trial) -> None:
    """A record that was touched outlives older ones that have no more uses."""
    _expect_oldest_evicted(trial, "touch")


@rule("storage.reorder", needs=xferkit.Reordering, fills=True)
def reorder(trial: Trial) -> None:
    """A record that was reordered outlives older ones that have no more uses."""
    _expect_oldest_evicted(trial, "reorder")


def _expect_oldest_evicted(trial: Trial, method: str) -> None:
    """No record here has more uses than the two that are marked, so a policy that counts uses must
    keep those two as well."""
    client = Client(trial)
    early = fill(trial, client, FIT // 2)
    used = early[:2]
    time.sleep(0.02)  # A file's times are as coarse as the kernel's tick.
    getattr(client.storage, method)([used[0], *trial.names(1), used[1]])
    time.sleep(0.02)
    for _ in range(FIT):
        fill(trial, client, 1)
        there = client.contains(early)
        if not all(there):
            break
    expect(not all(there), f"nothing was evicted, with {FIT * 3 // 2} MiB in {FIT} MiB")
    expect(all(there[:2]), "a record that was just touched was evicted before older ones")


@rule("storage.evictions-reported", needs=xferkit.Evicting, fills=True)
def evictions_reported(trial: Trial) -> None:
    """`take_evicted` names each evicted record once."""
    client = Client(trial)
    names = fill(trial, client, FIT + 8)
    gone = {name for name, there in zip(names, client.contains(names), strict=True) if not there}
    told = set(client.storage.take_evicted())
    expect(gone, f"nothing was evicted, with {len(names)} MiB in {FIT} MiB")
    expect(not gone - told, f"take_evicted() left out {len(gone - told)} of {len(gone)} names")
    expect(not told - gone, "take_evicted() named a record that was not evicted")
    expect(not client.storage.take_evicted(), "take_evicted() gave the same names again")


@rule("storage.publish", needs=xferkit.Lending)
def publish(trial: Trial) -> None:
    """A claimed slot has the size asked for, and becomes a record."""
    client, peer = Borrower(trial), trial.peer(Client)
    names = trial.names(3)
    expect(client.borrow(names) == [None] * 3, "borrow() lent a record that was never written")
    for sizes in ([1, 4097, MIB + 3], [5000, 7, 4096]):
        records = dict(zip(names, map(trial.data, sizes), strict=True))
        slots = [slot for slot in client.claim(sizes) if slot]
        expect(len(slots) == len(sizes), "claim() found no room in an empty store")
        for slot, data in zip(slots, records.values(), strict=True):
            _put_into(slot, data)
        client.storage.publish(names, slots)
        peer.expect(records, "just after publish()")
        client.storage.release(slots)
        lent = client.borrow(names)
        for loan, data in zip(lent, records.values(), strict=True):
            expect_bytes(_bytes_of(loan), data, "a borrowed record")
        client.storage.release(lent)


@rule("storage.borrow-pins", needs=xferkit.Lending, fills=True)
def borrow_pins(trial: Trial) -> None:
    """A borrowed record stays as it is, even if overwritten, deleted or crowded out."""
    client, peer = Borrower(trial), trial.peer(Client)
    records = {name: trial.data(MIB) for name in trial.names(3)}
    overwritten, deleted, _ = records
    client.put(records)
    lent = client.borrow(list(records))
    other = trial.data(MIB)
    peer.put({overwritten: other})
    peer.delete([deleted])
    evicting = trial.offers(client.storage, xferkit.Evicting)
    for name in trial.names(FIT + 8 if evicting else FIT // 2):
        peer.put({name: other})
    fates = ("overwritten", "deleted", "crowded out")
    for slot, data, fate in zip(lent, records.values(), fates, strict=True):
        expect_bytes(_bytes_of(slot), data, f"a loan whose record was {fate}")
    client.storage.release(lent)


@rule("storage.loans-return", needs=xferkit.Lending, fills=True)
def loans_return(trial: Trial) -> None:
    """Released slots become free, and so do a killed process's."""
    client = Borrower(trial)
    room = client.room()
    expect(room, "claim() found no room in an empty store")
    expect(client.room() >= room, "slots that were claimed and released did not become free")
    names, peer = fill(trial, client, 4), trial.peer(Borrower)
    peer.hold(names)
    peer.room(True)
    peer.kill()
    client.delete(names)
    lost = "the loans of a killed process did not come back"
    trial.eventually(lambda: client.room() >= room, lost, pause=0.1)


@rule("storage.scattered-room", needs=xferkit.Framed, fills=True)
def scattered_room(trial: Trial) -> None:
    """Free frames take a record wherever they lie, and no other record is evicted or changed."""
    client, peer = Borrower(trial), trial.peer(Client)
    small = MIB // 4
    slots = [slot for _ in range(8 * FIT) for slot in client.claim([small]) if slot]
    expect(len(slots) >= 64, f"claim() found room for only {len(slots)} records of 256 KiB")
    slots.sort(key=lambda slot: slot.offset)
    kept = dict(zip(trial.names(len(slots[::2])), slots[::2], strict=True))
    filler = trial.data(small)
    for slot in kept.values():
        _put_into(slot, filler)
    client.storage.publish(list(kept), list(kept.values()))
    client.storage.release(slots)
    (name,), data = trial.names(1), trial.data(3 * MIB + 5)
    claimed = list(filter(None, client.claim([len(data)])))
    expect(claimed, "claim() found no room, though half of the frames are free")
    _put_into(claimed[0], data)
    client.storage.publish([name], claimed)
    client.storage.release(claimed)
    expect(all(client.contains(list(kept))), "a record was evicted to make a hole")
    peer.expect({name: data}, "a record in scattered frames")
    lent = client.borrow([name, *kept])
    for loan, expected in zip(lent, [data, *[filler] * len(kept)], strict=True):
        expect_bytes(_bytes_of(loan), expected, "a borrowed record, after frames were reused")
    client.storage.release(lent)


@rule("storage.shorten", needs=xferkit.Framed, fills=True)
def shorten(trial: Trial) -> None:
    """A shortened claim becomes a record of its new size, and the rest is free at once."""
    client, peer = Borrower(trial), trial.peer(Client)
    room = client.room()
    records = dict(zip(trial.names(2), map(trial.data, (1, 2 * _FRAME + 1)), strict=True))
    for release_short in (False, True):
        claimed = list(filter(None, client.claim([4 * MIB] * 2)))
        expect(len(claimed) == 2, "claim() found no room in an empty store")
        short = []
        for slot, data in zip(claimed, records.values(), strict=True):
            _put_into(slot, data)
            short.append(slot.cut(0, len(data)))
        client.storage.shorten(short)
        expect(client.room() >= room - 2, "shorten() did not free the rest of a claim")
        client.storage.publish(list(records), short)
        client.storage.release(short if release_short else claimed)
        peer.expect(records, "after shorten()", 0, 4 * MIB)
        client.delete(list(records))
        expect(client.room() >= room, "a shortened claim did not become free")


@rule("storage.immediate", needs=xferkit.Immediate)
def immediate(trial: Trial) -> None:
    """Methods work under the lock. `try_lock` never waits for a frozen process, and a killed one's
    lock comes free."""
    client, holder = Borrower(trial), trial.peer(Borrower)
    (name,) = fill(trial, client, 1)
    client.lock()
    expect(client.contains([name]) == [True], "contains() missed a record under the lock")
    client.storage.release([slot for slot in (*client.borrow([name]), *client.claim([1])) if slot])
    client.storage.unlock()
    holder.lock()
    holder.freeze()
    # The watchdog ends a `try_lock` that waits for the frozen process.
    if client.storage.try_lock():
        client.storage.unlock()
    holder.kill()
    client.lock()
    client.storage.unlock()


@rule("storage.late-copies", needs=xferkit.Guarding)
def late_copies(trial: Trial) -> None:
    """A copy is refused if any process has changed its name since the mark, or has the record on
    loan. Other copies are stored."""
    client, peer = Borrower(trial), trial.peer(Borrower)
    for method in ("publish_copies", "write_copies"):
        names = untouched, written, deleted, noted, lent = trial.names(5)
        older, newer = trial.data(5000), trial.data(5000)
        peer.put({lent: newer})
        peer.hold([lent])
        mark = client.storage.mark()
        peer.put({written: newer})
        peer.delete([deleted])
        peer.note_changed([noted])
        stored = client.offer(method, names, older, mark)
        expect(not any(stored[1:]), f"{method}() took a copy that came too late")
        expect(stored[0], f"{method}() refused a copy of a record that nobody had changed")
        peer.expect({untouched: older, written: newer, lent: newer}, f"after {method}()")
        expect(
            not any(peer.contains([deleted, noted])), f"{method}() stored a copy that it refused"
        )
        mark = client.storage.mark()
        expect(all(client.offer(method, [deleted], older, mark)), "a change outlasts a later mark")
        peer.note_changed(None)
        late = any(client.offer(method, [noted], older, mark))
        expect(not late, f"{method}() took a copy after every name had changed")
