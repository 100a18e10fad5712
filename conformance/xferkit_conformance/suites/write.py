"""The rules for transports."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import attrs

import xferkit
from xferkit_conformance import data, leaks
from xferkit_conformance.data import KIB, MIB, ODD_SIZES, expect_bytes, poison
from xferkit_conformance.failures import Failure, Raised, expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites.common import GRACE, expect_shape, expect_success
from xferkit_conformance.suites.write_ends import (
    REGION,
    Invitation,
    Payload,
    TargetEnd,
    WriterEnd,
    payloads,
)
from xferkit_conformance.trial import PeerProcess, Trial, background, together


def _pair(trial: Trial) -> tuple[PeerProcess, WriterEnd]:
    target = trial.peer(TargetEnd)
    return target, WriterEnd(trial, target.invite())


def _flooded(trial: Trial, target: TargetEnd, payload: Payload, to: Invitation) -> PeerProcess:
    """A writer that is almost surely in the middle of a write."""
    writer = trial.peer(WriterEnd, to)
    writer.begin("flood", payload)
    trial.eventually(
        lambda: data.fetch(target.region, payload.offset, 8) != poison(8), "a write never landed"
    )
    time.sleep(trial.random.uniform(0, 0.02))
    return writer


def _expect_refused(results: Sequence[object], refused: dict[int, str]) -> None:
    for index, result in enumerate(results):
        sound = isinstance(result, Exception) if index in refused else result is None
        what = refused.get(index, "is sound")
        expect(sound, f"write() gave {result!r:.200} for extent {index}, which {what}")


@rule("write.opens")
def opens(trial: Trial) -> None:
    """The object has all of its protocol, and of each capability that it declares."""
    expect_shape(trial, xferkit.Transport, xferkit.Revoking, xferkit.Sharing, xferkit.Multiplexing)
    TargetEnd(trial, 4096)


@rule("write.exact-bytes")
def exact_bytes(trial: Trial) -> None:
    """Extents land exactly, at any size and offset, and nowhere else."""
    target, writer = _pair(trial)
    writer.put([])
    for skew, start, gap in ((0, 0, 0), (1, 4096, 4096), (0, 13, 1)):
        wanted = payloads(trial, [*ODD_SIZES, 4 * MIB], start, gap)
        target.wipe()
        writer.put(wanted, skew)
        target.expect(wanted, "in one batch")
    trial.random.shuffle(wanted)
    target.wipe()
    for one in wanted:
        writer.put([one])
    target.expect(wanted, "one by one")
    whole = payloads(trial, [REGION])
    writer.put(whole)
    target.expect(whole, "as large as the region")


@rule("write.large-batch")
def large_batch(trial: Trial) -> None:
    """A batch may have thousands of extents."""
    target, writer = _pair(trial)
    wanted = payloads(trial, [trial.random.randint(1, 600) for _ in range(3000)], gap=3)
    trial.random.shuffle(wanted)
    writer.put(wanted, 1)
    target.expect(wanted, "in a batch of 3000")


@rule("write.batch-failure")
def batch_failure(trial: Trial) -> None:
    """A refused extent spoils no other, and the writer stays usable."""
    target, writer = _pair(trial)
    sound = payloads(trial, [2 * MIB, 5000, 1, 70000], gap=100)
    batch = [sound[0], Payload(REGION, 100, 0), *sound[1:]]
    _expect_refused(writer.write(batch), {1: "lies past the region"})
    target.expect(sound, "around an extent that was refused")
    later = payloads(trial, [3 * MIB])
    writer.put(later)
    target.expect(later, "after a batch with a refusal")


@rule("write.bounds")
def bounds(trial: Trial) -> None:
    """An extent outside the target's region is refused."""
    target, writer = _pair(trial)
    for offset, nbytes in ((REGION, 1), (REGION - 99, 100), (-1, 2), (-4096, 100), (1 << 62, 8)):
        what = f"has {nbytes} bytes for offset {offset} of a region of {REGION}"
        _expect_refused(writer.write([Payload(offset, nbytes, 0)]), {0: what})
    edges = [*payloads(trial, [1]), *payloads(trial, [10], REGION - 10)]
    writer.put(edges)
    target.expect(edges, "after writes that were refused")


@rule("write.visible")
def visible(trial: Trial) -> None:
    """Success means visible in the target's process."""
    target, writer = _pair(trial)
    for size in (100, 4 * MIB) * 2:
        wanted = payloads(trial, [size])
        target.wipe()
        writer.put(wanted)
        target.expect(wanted, "just after success")
    # The target is frozen, so it cannot finish a write that was reported too early.
    address, (small,) = target.host_address(), payloads(trial, [1000])
    target.freeze()
    writing = background(writer.attempt, [small])
    succeeded = wait([writing], 2 * GRACE).done and writing.result()
    if succeeded and address and (found := target.peek(address, small.nbytes)):
        expect_bytes(found, small.data, "in a frozen target, after write() reported success")
    target.thaw()
    writing.result()


@rule("write.settled")
def settled(trial: Trial) -> None:
    """After success nothing more lands, and the source is unchanged."""
    target, writer = _pair(trial)
    wanted = payloads(trial, [4 * MIB, 100, 64 * KIB])
    extents = writer.stage(wanted)
    expect_success("write", writer.transport.write(extents), extents)
    target.wipe()
    for one, extent in zip(wanted, extents, strict=True):
        found = data.fetch(writer.region, extent.source.offset, one.nbytes)
        expect_bytes(found, one.data, "the source of a write, afterwards")
    time.sleep(GRACE)
    target.expect([], "wiped after write() returned")


@rule("write.writers")
def writers(trial: Trial) -> None:
    """A target serves several writers at once."""
    target = TargetEnd(trial)
    to, share = target.invite(), REGION // 4
    ends = [
        WriterEnd(trial, to, share),
        WriterEnd(trial, to, share),
        trial.peer(WriterEnd, to, share),
    ]
    for _ in range(6):
        sizes = [trial.random.randint(1, share // 4) for _ in range(4)]
        batches = [payloads(trial, sizes, index * share) for index in range(len(ends))]
        target.wipe()
        together(lambda end, batch: end.put(batch), ends, batches)
        target.expect([one for batch in batches for one in batch], "from three writers at once")


@rule("write.bad-descriptor")
def bad_descriptor(trial: Trial) -> None:
    """`connect` raises for garbage."""
    to = TargetEnd(trial, 4096).invite()
    # The garbage is all zeros, because other bytes could spell the address of a real server.
    for size in (0, 1, len(to.descriptor), 64 * KIB):
        writer = WriterEnd(trial, None, 4096)
        try:
            writer.connect(Invitation(bytes(size), b""), trial.stall)
        except Raised:
            writer.close()
        else:
            raise Failure(f"connect() accepted a descriptor of {size} zero bytes")
    WriterEnd(trial, to, 4096).put(payloads(trial, [100]))


@rule("write.deadline")
def deadline(trial: Trial) -> None:
    """`connect` and `write` give up on a frozen target."""
    target = trial.peer(TargetEnd)
    to, wanted = target.invite(), payloads(trial, [REGION])

    def impatient() -> WriterEnd | None:
        writer = WriterEnd(trial, None)
        with contextlib.suppress(Raised):
            writer.connect(to, trial.stall)
            return writer
        writer.close()
        return None

    writer = trial.eventually(impatient, f"connect() fails with a timeout of {trial.stall:g} s")
    assert writer
    newcomer = WriterEnd(trial, None)
    target.freeze()
    connecting = background(trial.watch(newcomer).connect, to, trial.stall)
    succeeded = writer.attempt(wanted)
    writer.close()
    with contextlib.suppress(Raised):
        connecting.result()
    newcomer.close()
    target.thaw()
    if succeeded:
        target.expect(wanted, "written while the target was frozen")


@rule("write.target-death")
def target_death(trial: Trial) -> None:
    """A write to a killed target ends, and a new target works."""
    target, writer = _pair(trial)
    wanted = payloads(trial, [4 * MIB, 100])
    writer.put(wanted)
    target.kill()
    writer.attempt(wanted)
    writer.close()
    target, writer = _pair(trial)
    writer.put(wanted)
    target.expect(wanted, "in a target that replaces a killed one")


@rule("write.writer-death")
def writer_death(trial: Trial) -> None:
    """A frozen or killed writer holds up no other."""
    target = TargetEnd(trial)
    to = target.invite()
    doomed, *wanted = payloads(trial, [6 * MIB, MIB, 100])
    survivor, victim = WriterEnd(trial, to), _flooded(trial, target, doomed, to)
    victim.freeze()
    survivor.put(wanted[:1])
    victim.kill()
    WriterEnd(trial, to).put(wanted[1:])
    target.expect(wanted, "after another writer froze and was killed", spare=doomed)


@rule("write.after-close")
def after_close(trial: Trial) -> None:
    """A write to a closed target harms no other memory."""
    target, writer = _pair(trial)
    writer.put(payloads(trial, [100]))
    target.retire()
    writer.attempt(payloads(trial, [4 * MIB]))
    time.sleep(GRACE)
    target.expect_bystanders_untouched()


@rule("write.close")
def close(trial: Trial) -> None:
    """`close` is prompt in any state, and may be called twice."""
    target = TargetEnd(trial)
    to, (payload,) = target.invite(), payloads(trial, [REGION])
    _flooded(trial, target, payload, to).freeze()
    used = WriterEnd(trial, to)
    used.put([payload])
    for end in (trial.open(), WriterEnd(trial, None), used, target):
        end.close()
        end.close()


@rule("write.no-leaks")
def no_leaks(trial: Trial) -> None:
    """Descriptors, threads and memory do not grow with calls or objects."""
    far, wanted = trial.peer(TargetEnd, MIB).invite(), payloads(trial, [512 * KIB, 100])

    def cycle() -> list[Any]:
        target = TargetEnd(trial, MIB)
        ends = [WriterEnd(trial, to, MIB) for to in (far, target.invite())]
        for writer in ends:
            writer.put(wanted)
        return [*ends, target]

    leaks.expect_none_per_cycle(trial, cycle)
    writer = WriterEnd(trial, TargetEnd(trial, MIB).invite(), MIB)
    leaks.expect_none_per_call(trial, lambda: writer.put(wanted), 512 * KIB)


@rule("write.grants", needs=xferkit.Revoking)
def grants(trial: Trial) -> None:
    """An extent needs its slot's token, and must lie within that slot."""
    target = TargetEnd(trial)
    writer = WriterEnd(trial, target.invite(whole=False))
    mine, other, sound = target.grant(payloads(trial, [8192] * 3, 4096))
    assert mine.token
    wrong = {
        "has no token": attrs.evolve(mine, token=b""),
        "has a token that was never given": attrs.evolve(mine, token=bytes(len(mine.token))),
        "has another slot's token": attrs.evolve(mine, token=other.token),
        "starts before its slot": attrs.evolve(mine, offset=mine.offset - 1),
        "ends after its slot": attrs.evolve(mine, nbytes=mine.nbytes + 1),
    }
    inner = attrs.evolve(sound, offset=sound.offset + 5, nbytes=100)
    _expect_refused(writer.write([*wrong.values(), inner]), dict(enumerate(wrong)))
    target.expect([inner], "after writes that no grant allows")


@rule("write.revoke", needs=xferkit.Revoking)
def revoke(trial: Trial) -> None:
    """A revoked token is refused."""
    target = TargetEnd(trial)
    writer = WriterEnd(trial, target.invite(whole=False))
    ended, kept = target.grant(payloads(trial, [70000] * 2))
    writer.put([ended])
    target.transport.revoke([ended.token])
    target.wipe()
    target.grant([ended])  # The slot has a new owner.
    results = writer.write([ended, kept])
    target.expect([kept], "after the grant before it was revoked")
    _expect_refused(results, {0: "has a revoked token"})


@rule("write.revoke-mid-write", needs=xferkit.Revoking)
def revoke_mid_write(trial: Trial) -> None:
    """Once `revoke` returns nothing lands, even from a writer that thaws."""
    # A write is larger than a socket's buffers, so a frozen writer leaves it unfinished.
    target = TargetEnd(trial)
    for _ in range(5):
        (payload,) = target.grant(payloads(trial, [REGION]))
        writer = _flooded(trial, target, payload, target.invite(whole=False))
        writer.freeze()
        target.transport.revoke([payload.token])
        target.wipe()
        writer.thaw()
        ending = background(writer.result)
        trial.eventually(ending.done, "writes under a revoked token still succeed")
        ending.result()
        target.expect([], "wiped after revoke() returned")


@rule("write.sharing", needs=xferkit.Sharing)
def sharing(trial: Trial) -> None:
    """Stores into `target_region()` are visible, and safe after the target's death."""
    target, writer = _pair(trial)
    shared = writer.transport.target_region()
    expect(shared.nbytes == REGION, f"target_region() has {shared.nbytes} of {REGION} bytes")
    wanted = [*payloads(trial, ODD_SIZES, 3, 5), *payloads(trial, [10], REGION - 10)]
    for one in wanted:
        data.store(shared, one.offset, one.data)
    target.expect(wanted, "stored in target_region()")
    for end in (target.retire, target.kill):
        end()
        data.store(shared, 0, trial.data(REGION))


@rule("write.streams", needs=xferkit.Multiplexing)
def streams(trial: Trial) -> None:
    """As many writes as `streams()` says may run at once."""
    target, writer = _pair(trial)
    count = writer.transport.streams()
    expect(
        isinstance(count, int) and 1 <= count <= 16, f"streams() gave {count!r:.80}, not 1 to 16"
    )
    for _ in range(6):
        wanted = payloads(trial, [REGION // count - trial.random.randrange(KIB)] * count)
        target.wipe()
        extents = writer.stage(wanted)
        together(lambda one: expect_success("write", writer.transport.write([one]), [one]), extents)
        target.expect(wanted, f"after {count} writes at once")
