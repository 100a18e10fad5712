"""The rules for every storage plugin."""

import contextlib
import resource
import time
import weakref
from collections.abc import Sequence
from typing import Any

import xferkit
from xferkit_conformance import leaks
from xferkit_conformance.data import KIB, MIB, ODD_SIZES, expect_bytes, pattern, poison
from xferkit_conformance.failures import Raised, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import GRACE, expect_shape, expect_success, one_each
from xferkit_conformance.suites.storage_client import Client, versions
from xferkit_conformance.trial import Trial, background, together

_REWRITE_SIZES = (2 * MIB + 1, MIB + 4099, 2 * MIB + 1)


def _records(trial: Trial, sizes: Sequence[int]) -> dict[str, bytes]:
    return dict(zip(trial.names(len(sizes)), map(trial.data, sizes), strict=True))


@rule("storage.opens")
def opens(trial: Trial) -> None:
    """The object has all of its protocol, and of each capability that it declares."""
    expect_shape(
        trial,
        xferkit.Storage,
        xferkit.Allocating,
        xferkit.Bounded,
        xferkit.Evicting,
        xferkit.Expiring,
        xferkit.Framed,
        xferkit.Guarding,
        xferkit.Immediate,
        xferkit.Lending,
        xferkit.Listing,
        xferkit.Ranking,
        xferkit.Registering,
        xferkit.Reordering,
        xferkit.Touching,
    )


@rule("storage.exact-bytes")
def exact_bytes(trial: Trial) -> None:
    """Any bytes come back exactly, at any size and offset."""
    client = Client(trial)
    awkward = [bytes(5000), b"\xff" * 5000, b"\r\n \0text\0\r\n\0\0"]
    cases = [(trial.data(size), skew) for size in ODD_SIZES for skew in (0, 1)]
    cases += [(data, 0) for data in (*awkward, trial.data(4 * MIB + 4096), trial.data(8 * MIB))]
    for name, (data, skew) in zip(trial.names(len(cases)), cases, strict=True):
        client.put({name: data}, skew)
        for offset in (0, 13):
            when = f"{len(data)} bytes written from offset {skew} and read to offset {offset}"
            expect_bytes(client.get([name], [len(data)], offset)[0], data, when)


@rule("storage.absent")
def absent(trial: Trial) -> None:
    """A name that was never written is a miss, and deleting it succeeds. A batch may be empty."""
    client = Client(trial)
    names = trial.names(3)
    client.expect(dict.fromkeys(names), "never written", room=4096)
    client.delete(names)
    client.put({})
    client.expect({}, "an empty batch")
    client.delete([])


@rule("storage.order")
def order(trial: Trial) -> None:
    """Results are in the caller's order. A batch may read a name twice."""
    client = Client(trial)
    # Large ones first, so that they would finish last.
    records = _records(trial, [2 * MIB, MIB, *range(9000, 0, -700)])
    client.put(records)
    asked: list[tuple[str, bytes | None]] = [*records.items()]
    for name in trial.names(3):
        asked.insert(trial.random.randrange(1, len(asked) - 1), (name, None))
    for _ in range(3):
        client.expect(dict(asked), "in one batch")
        trial.random.shuffle(asked)
    (name, data), (other, _) = list(records.items())[-2:]
    twice = client.get([name, other, name], [len(data)] * 3)
    expect_bytes(twice[2], data, "a name that a batch lists twice")


@rule("storage.large-batch")
def large_batch(trial: Trial) -> None:
    """A batch may have thousands of records."""
    client = Client(trial)
    records = {name: name[:16].encode() for name in trial.names(2100)}
    client.put(records)
    client.expect(records, "in one batch")
    client.delete(list(records))
    expect(not any(client.contains(list(records))), "delete() left some of 2100 records")


@rule("storage.batch-failure")
def batch_failure(trial: Trial) -> None:
    """A failure in the middle of a batch spoils no other record."""
    client = Client(trial)
    sizes = [5000, 6000, MIB, 7000, 8000]
    records = _records(trial, sizes)
    client.put(records)
    names, slots = list(records), client.slots([5000, 6000, 100, 7000, 8000])
    names[1] = trial.names(1)[0]
    found = client.read(names, slots)
    for index in (0, 3, 4):
        what = f"record {index} of a batch with a miss at 1 and a small slot at 2"
        expect(found[index] == sizes[index], f"{what}: read() gave {found[index]!r:.200}")
        expect_bytes(bytes(slots[index].view), records[names[index]], what)

    # This limit makes record 2 fail in a back end that writes files. It does not affect others.
    records = _records(trial, sizes)
    slots = client.filled(list(records.values()))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))
    try:
        errors = one_each("write", client.storage.write(list(records), slots), slots)
    except Raised as failure:
        errors = [failure] * len(slots)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rows = zip(records.values(), errors, client.get(list(records), sizes), strict=True)
    for index, (data, error, stored) in enumerate(rows):
        if error is None or stored is not None:
            what = f"with files limited to 512 KiB, write() gave {error!r:.80} for record {index}"
            expect_bytes(stored, data, what)


@rule("storage.true-size")
def true_size(trial: Trial) -> None:
    """`read` gives the record's size, whatever the slot's."""
    client = Client(trial)
    for name, data in _records(trial, [2, 4097, 8192, 300 * KIB + 1]).items():
        client.put({name: data})
        for room in (1, len(data) // 2, len(data) - 1, len(data) + 1, len(data) + 64 * KIB):
            (size,) = client.read([name], client.slots([room]))
            what = f"a record of {len(data)} bytes and a slot of {room}"
            expect(size == len(data), f"read() gave {size!r:.200} for {what}")


@rule("storage.bounds")
def bounds(trial: Trial) -> None:
    """Nothing outside a slot is written, and `write` leaves its slots unchanged."""
    client = Client(trial)
    records = _records(trial, ODD_SIZES)
    for skew in (0, 77):
        slots = client.filled(list(records.values()), skew)
        expect_success("write", client.storage.write(list(records), slots), slots)
        client.expect_guards(slots)
        for slot, data in zip(slots, records.values(), strict=True):
            expect_bytes(bytes(slot.view), data, "the source of a write, afterwards")
        for change in (0, -1, -600, 1):
            slots = client.slots([max(size + change, 1) for size in ODD_SIZES], skew)
            client.read(list(records), slots)
            client.expect_guards(slots)


@rule("storage.overwrite")
def overwrite(trial: Trial) -> None:
    """A write replaces the earlier record."""
    client = Client(trial)
    (name,) = trial.names(1)
    for size in (9000, 9000, 100, 70000, 4096):
        data = trial.data(size)
        client.put({name: data})
        client.expect({name: data}, f"after {size} bytes were written over it", room=70000)


@rule("storage.delete")
def delete(trial: Trial) -> None:
    """A delete removes the named records and no other."""
    client = Client(trial)
    records = _records(trial, [5000] * 4)
    names = list(records)
    client.put(records)
    client.expect(records, "before delete()")
    client.delete([names[0], *trial.names(1), names[2]])
    client.expect(records | dict.fromkeys(names[::2]), "after 0 and 2 were deleted", room=5000)
    client.put({names[0]: b"again"})
    client.expect({names[0]: b"again"}, "deleted and written again")


@rule("storage.distinct-names")
def distinct_names(trial: Trial) -> None:
    """Every digit of a name counts."""
    client = Client(trial)
    (base,) = trial.names(1)
    near = [f"{base[:at]}{int(base[at], 16) ^ 1:x}{base[at + 1 :]}" for at in range(64)]
    near = trial.note("names", [*near, base[32:] + base[:32], base[::-1]])
    client.put({base: base.encode()})
    client.expect(dict.fromkeys(near), "never written, but named almost like another", room=64)
    records = {name: name.encode() for name in (base, *near)}
    client.put(records)
    client.expect(records, "among names that are almost alike")


@rule("storage.visible")
def visible(trial: Trial) -> None:
    """Success means visible, at once, to every process."""
    client, peer = Client(trial), trial.peer(Client)
    for name, size in zip(trial.names(6), [100, 2 * MIB, 5000] * 2, strict=True):
        peer.expect({name: None}, "before any write")
        for when in ("a write", "a second write"):
            data = trial.data(size)
            client.put({name: data})
            # `contains` is quick, so asking it first leaves a late write the least time.
            expect(peer.contains([name])[0], f"another process misses a record just after {when}")
            expect_bytes(peer.get([name], [size])[0], data, f"in another process, after {when}")
        client.delete([name])
        peer.expect({name: None}, "just after a delete in another process", 0, size)


@rule("storage.slots-released")
def slots_released(trial: Trial) -> None:
    """Once a call returns, nothing touches its slots."""
    client = Client(trial)
    records = _records(trial, [2 * MIB, 100, 64 * KIB])
    slots = client.filled(list(records.values()))
    for method in (client.storage.write, client.storage.read):
        method(list(records), slots)
        for slot in reversed(slots):
            slot.view[:] = poison(slot.nbytes)
        time.sleep(GRACE)
        for slot in slots:
            expect_bytes(bytes(slot.view), poison(slot.nbytes), "a slot, after its call returned")
    client.expect(records, "after its slot was reused")


@rule("storage.threads")
def threads(trial: Trial) -> None:
    """Calls may overlap."""

    def work(client: Client, name: str, seed: int) -> None:
        for turn in range(12):
            data = pattern(seed + turn, 1 + (seed + turn * 40961) % (256 * KIB))
            client.put({name: data})
            client.expect({name: data}, "with 8 threads at work", room=256 * KIB)

    seeds = [trial.seed() for _ in range(8)]
    together(work, Client(trial).split(8), trial.names(8), seeds)


@rule("storage.atomic")
def atomic(trial: Trial) -> None:
    """A reader sees all of one write, or nothing."""
    client, whole = Client(trial), versions(_REWRITE_SIZES)
    (name,) = trial.names(1)
    writers = [trial.peer(Client) for _ in range(2)]
    for writer in writers:
        writer.begin("rewrite_repeatedly", [name], _REWRITE_SIZES, 24)
    done = [background(writer.result) for writer in writers]
    while not all(future.done() for future in done):
        _expect_whole(client, [name], whole, "while two processes overwrite it")
    for future in done:
        future.result()
    expect(_expect_whole(client, [name], whole, "afterwards"), "48 writes left no record")


@rule("storage.crash")
def crash(trial: Trial) -> None:
    """A killed writer leaves no torn record, and blocks nobody."""
    client, whole = Client(trial), versions(_REWRITE_SIZES)
    kept = _records(trial, [70000])
    client.put(kept)
    for _ in range(5):
        names, writer = trial.names(2), trial.peer(Client)
        writer.begin("rewrite_repeatedly", names, _REWRITE_SIZES, None)
        trial.eventually(lambda: client.contains(names[:1])[0], "a peer's write never showed")  # noqa: B023
        time.sleep(trial.random.uniform(0, 0.03))
        writer.kill()
        _expect_whole(client, names, whole, "after its writer was killed")
        with contextlib.suppress(Raised):
            client.storage.delete(names)
    later = _records(trial, [70000])
    client.put(later)
    trial.peer(Client).expect(kept | later, "in a new process, after others were killed")


def _expect_whole(client: Client, names: list[str], whole: list[bytes], when: str) -> int:
    """Each record is one of `whole`, or no hit. Gives the number of hits."""
    slots = client.slots([max(map(len, whole))] * len(names))
    hits = 0
    for slot, size in zip(slots, client.read(names, slots), strict=True):
        if size is not None and not isinstance(size, Exception):
            hits += 1
            sound = size <= slot.nbytes and bytes(slot.view[:size]) in whole
            expect(sound, f"a torn record {when}: its {size} bytes are not those of any one write")
    return hits


@rule("storage.restart")
def restart(trial: Trial) -> None:
    """Records outlive the object that wrote them."""
    client, peer = Client(trial), trial.peer(Client)
    records = _records(trial, [100, 70000])
    peer.put(records)
    peer.close()
    client.expect(records, "after its writer closed")
    trial.peer(Client).expect(records, "after a new process opened the store")


@rule("storage.model")
def model(trial: Trial) -> None:
    """Under random operations from two processes, it acts as a dict."""
    clients: list[Any] = [Client(trial), trial.peer(Client)]
    random = trial.random
    held: dict[str, bytes | None] = dict.fromkeys(trial.names(10))
    for step in range(150):
        client, names = random.choice(clients), random.sample(list(held), random.randint(1, 4))
        action = random.choice(["write", "write", "delete", "read", "read"])
        if action == "write":
            fresh = {
                name: trial.data(random.randint(1, 1 << random.randint(1, 16))) for name in names
            }
            client.put(fresh, random.choice([0, 3]))
            held |= fresh
        elif action == "delete":
            client.delete(names)
            held |= dict.fromkeys(names)
        else:
            wanted = {name: held[name] for name in names}
            client.expect(wanted, f"at step {step}", random.choice([0, 5]), 64 * KIB)
    for client in clients:
        client.expect(held, "at the end", 0, 64 * KIB)


@rule("storage.close")
def close(trial: Trial) -> None:
    """`close` is prompt, and may be called twice."""
    trial.open().close()
    client = Client(trial)
    client.put(_records(trial, [5000]))
    client.close()
    client.close()


@rule("storage.close-under-calls")
def close_under_calls(trial: Trial) -> None:
    """`close` ends the calls that are under way."""
    client = Client(trial)
    rounds = [0, 0, 0]
    closed = False

    def work(index: int, part: Client, names: list[str]) -> None:
        slots = part.slots([256 * KIB] * len(names))
        with contextlib.suppress(Raised):
            while not closed:
                part.storage.write(names, slots)
                part.storage.read(names, slots)
                rounds[index] += 1

    calls = [background(work, i, part, trial.names(6)) for i, part in enumerate(client.split(3))]
    trial.eventually(lambda: all(rounds), "three threads could not write and read")
    client.close()
    closed = True
    for call in calls:
        call.result()


@rule("storage.no-leaks")
def no_leaks(trial: Trial) -> None:
    """Descriptors, threads and memory do not grow with calls or objects."""
    records, (missing,) = _records(trial, [512 * KIB, 100]), trial.names(1)
    small = dict(list(records.items())[1:])
    regions = []

    def use(client: Client) -> None:
        client.delete(list(small))
        client.put(small)
        client.expect(records | {missing: None}, "in a round of calls")
        client.read(list(records), client.slots([1, 1]))

    def cycle() -> list[Client]:
        client = Client(trial)
        regions.append(weakref.ref(client.region))
        client.put(records)
        use(client)
        return [client]

    leaks.expect_none_per_cycle(trial, cycle)
    # To keep only the first region or the latest one is no leak, since it does not grow with use.
    leaks.expect_freed(trial, regions[1:-1], "the pool's region is still referenced after close()")
    client = Client(trial)
    client.put(records)
    leaks.expect_none_per_call(trial, lambda: use(client), 512 * KIB)
