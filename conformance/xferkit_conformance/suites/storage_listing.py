"""The rules for storage that lists or expires its records."""

import time
from collections.abc import Sequence

import xferkit
from xferkit_conformance.data import expect_bytes
from xferkit_conformance.failures import expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import one_each
from xferkit_conformance.suites.storage_client import Client
from xferkit_conformance.trial import Trial

# A header and some payload, as the core's records have.
_SIZE = 5000
_LONGEST_PAGE = 2000
_CLOCK_SKEW = 60.0
# A back end may keep its times in whole seconds, so a record may last that much longer.
_TTL, _LATE = 1.0, 1.1


class Lister(Client):
    def listed(self, names: Sequence[str]) -> dict[str, tuple[int, float | None]]:
        """The size and time of each of these that is listed. A live store has others too."""
        wanted = set(names)
        found: dict[str, tuple[int, float | None]] = {}
        for page in self.storage.pages():
            expect(len(page) <= _LONGEST_PAGE, f"pages() gave {len(page)} records at once")
            found |= {name: (size, used_at) for name, size, used_at in page if name in wanted}
        return found

    def starts(self, names: Sequence[str], nbytes: int) -> list[bytes | None]:
        starts = one_each("read_starts", self.storage.read_starts(names, nbytes), names)
        for start in starts:
            expect(isinstance(start, bytes | None), f"read_starts() gave {start!r:.300}")
        return starts


@rule("storage.listing", needs=xferkit.Listing)
def listing(trial: Trial) -> None:
    """`pages` gives every process's records, with their sizes and times, and no deleted one."""
    client, peer = Lister(trial), trial.peer(Client)
    deleted, *kept = names = trial.names(4)
    records = {name: trial.data(_SIZE + 3000 * at) for at, name in enumerate(names)}
    began = time.time()
    peer.put(records)
    peer.delete([deleted])
    found = client.listed(names)
    expect(deleted not in found, "pages() gave a record that was deleted")
    for name in kept:
        expect(name in found, "pages() left out a record that another process wrote")
        (size, used_at), length = found[name], len(records[name])
        expect(length <= size <= 2 * length, f"pages() gave {size} bytes for a record of {length}")
        recent = used_at is None or began - _CLOCK_SKEW < used_at < time.time() + _CLOCK_SKEW
        expect(recent, f"pages() gave the time {used_at} for a record written at {began:.0f}")


@rule("storage.listing-under-deletes", needs=xferkit.Listing)
def listing_under_deletes(trial: Trial) -> None:
    """Pages are bounded, and deleting one page's records makes it skip no other."""
    client, names = Lister(trial), trial.names(_LONGEST_PAGE + 100)
    for at in range(0, len(names), 300):
        client.put(dict.fromkeys(names[at : at + 300], b"?"))
    left = set(names)
    for page in client.storage.pages():
        expect(len(page) <= _LONGEST_PAGE, f"pages() gave {len(page)} records at once")
        own = list(left.intersection(name for name, _, _ in page))
        left.difference_update(own)
        for at in range(0, len(own), 300):
            client.delete(own[at : at + 300])
    expect(not left, f"pages() skipped {len(left)} records while others were being deleted")


@rule("storage.read-starts", needs=xferkit.Listing)
def read_starts(trial: Trial) -> None:
    """`read_starts` gives a record's first bytes. With `Evicting`, neither method counts as a
    use."""
    client, (long, absent, short) = Lister(trial), trial.names(3)
    records = {long: trial.data(_SIZE), short: trial.data(100)}
    client.put(records)
    before = client.listed([long])
    time.sleep(0.02)  # A file's times are as coarse as the kernel's tick.
    expected = [records[long][:4096], None, records[short]]
    for found, start in zip(client.starts([long, absent, short], 4096), expected, strict=True):
        expect_bytes(found, start, "the start of a record")
    if trial.offers(client.storage, xferkit.Evicting):
        expect(client.listed([long]) == before, "read_starts() or pages() counted as a use")


@rule("storage.expiry", needs=xferkit.Expiring)
def expiry(trial: Trial) -> None:
    """A record lasts until its time, and is then absent. `touch` does not bring it back."""
    patient, hasty = Client(trial), Client(trial)
    patient.storage.expire_after(3600.0)
    hasty.storage.expire_after(_TTL)
    lasting, brief = trial.names(2)
    data = trial.data(_SIZE)
    patient.put({lasting: data})
    hasty.put({brief: data})
    time.sleep(_TTL + _LATE)
    patient.expect({lasting: data}, "long before its ttl")
    if trial.offers(hasty.storage, xferkit.Evicting):
        hasty.storage.touch([brief])
    hasty.expect({brief: None}, "after its ttl", room=_SIZE)
    patient.put({brief: data})
    patient.expect({brief: data}, "written again after its ttl")
