"""The rules for staging plugins."""

import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch

import xferkit
from xferkit import Piece, Region
from xferkit_conformance import data, leaks
from xferkit_conformance.data import KIB, MIB, ODD_SIZES, expect_bytes, poison
from xferkit_conformance.failures import expect
from xferkit_conformance.rule import rule
from xferkit_conformance.suites import streams
from xferkit_conformance.suites.common import GRACE, expect_shape, one_each
from xferkit_conformance.suites.values import BLOCKS, LAYOUTS, TENSORS, Sample, flat, paged, samples
from xferkit_conformance.trial import SLOW_START, Trial, background, together

Cuts = Sequence[tuple[int, int]]


class StagingClient:
    """A plugin's object and a registered region, driven as the core does."""

    def __init__(
        self, trial: Trial, region: Region | None = None, beside: "StagingClient | None" = None
    ) -> None:
        self._trial = trial
        self.staging: Any = beside.staging if beside else trial.open()
        self.device: str = self.staging.device_type
        # A copy on a device may have to compile its kernel.
        self._copier = trial.watch(self.staging.inner, 1 if self.device == "cpu" else SLOW_START)
        self.region = region or Region.allocate(MIB)
        self._copier.register(self.region)

    def call(self, method: str, *arguments: Any) -> Any:
        with torch.inference_mode():
            return getattr(self._copier, method)(*arguments)

    def plan(self, method: str, pieces: Sequence[Piece], *arguments: Any) -> Any:
        values, starts = [one.value for one in pieces], [one.start for one in pieces]
        offsets, sizes = [one.slot.offset for one in pieces], [one.slot.nbytes for one in pieces]
        batch = xferkit.Pieces(values, starts, self.region, offsets, sizes)
        return self._trial.watch(self.call(method, batch, *arguments), SLOW_START)

    def run(self, method: str, pieces: Sequence[Piece], *arguments: Any) -> list[int]:
        """Plans a copy, waits for it, and gives its checksums."""
        copy = self.plan(method, pieces, *arguments)
        with torch.inference_mode():
            copy.run()
        return [int(one) for one in one_each("checksums", copy.checksums(), pieces)]

    def pieces(self, sample: Sample, cuts: Cuts = (), gap: int = 0) -> list[Piece]:
        """Their slots follow one another, with `gap` bytes before each."""
        pieces, at = [], 0
        for start, stop in cuts or [(0, sample.nbytes)]:
            pieces.append(Piece(sample.value, start, self.region.slot(at + gap, stop - start)))
            at += gap + stop - start
        return pieces

    def image(self, pieces: Sequence[Piece], content: bytes) -> bytes:
        """The region, with these pieces of a flat form in it and poison elsewhere."""
        image = bytearray(poison(self.region.nbytes))
        for piece in pieces:
            at, size = piece.slot.offset, piece.slot.nbytes
            image[at : at + size] = content[piece.start : piece.start + size]
        return bytes(image)

    def hold(self, image: bytes) -> None:
        data.store(self.region, 0, image)

    def expect(self, image: bytes, what: str) -> None:
        expect_bytes(data.fetch(self.region, 0, self.region.nbytes), image, what)

    def round_trip(self, sample: Sample, seed: int, cuts: Cuts = (), gap: int = 0) -> None:
        pieces, content = self.pieces(sample, cuts, gap), sample.fill(seed)
        image = self.image(pieces, content)
        self.hold(poison(len(image)))
        self.call("gather", pieces)
        self.expect(image, f"the region, after gather() of {sample.name} in {len(pieces)} pieces")
        sample.fill(None)
        self.call("scatter", pieces)
        sample.expect(_only(pieces, content), f"after scatter() of {len(pieces)} pieces")
        self.expect(image, "the region, after scatter()")


def _only(pieces: Sequence[Piece], content: bytes) -> bytes:
    """A flat form with poison wherever no piece lies."""
    kept = bytearray(poison(len(content)))
    for piece in pieces:
        place = slice(piece.start, piece.start + piece.slot.nbytes)
        kept[place] = content[place]
    return bytes(kept)


@rule("staging.opens")
def opens(trial: Trial) -> None:
    """The object has all of its protocol, and of each capability that it declares."""
    expect_shape(trial, xferkit.Staging, xferkit.Queueing, xferkit.Packing)
    kind = trial.open().device_type
    expect(
        isinstance(kind, str) and torch.device(kind).type == kind, f"device_type is {kind!r:.80}"
    )


@rule("staging.exact-bytes")
def exact_bytes(trial: Trial) -> None:
    """Tensors of any dtype and strides are copied exactly."""
    client = StagingClient(trial, Region.allocate(5 * MIB))
    client.call("gather", [])
    client.call("scatter", [])
    for size in ODD_SIZES:
        client.round_trip(flat(size, client.device, 3), trial.seed(), gap=1)
    for sample in (*samples(TENSORS, client.device), flat(4 * MIB, client.device)):
        client.round_trip(sample, trial.seed())


@rule("staging.blocks")
def blocks(trial: Trial) -> None:
    """Blocks are copied exactly, in any layout."""
    client = StagingClient(trial)
    for sample in samples(BLOCKS, client.device):
        client.round_trip(sample, trial.seed())


@rule("staging.bounds")
def bounds(trial: Trial) -> None:
    """A piece may be any run of a value's bytes, and nothing else is written."""
    client = StagingClient(trial)
    for sample in samples(LAYOUTS, client.device):
        for gap in (0, 7):
            client.round_trip(sample, trial.seed(), sample.cuts(trial.random, 8)[::2], gap)


@rule("staging.large-batch")
def large_batch(trial: Trial) -> None:
    """A batch may have thousands of pieces."""
    client = StagingClient(trial)
    sample = flat(512 * KIB, client.device)
    client.round_trip(sample, trial.seed(), sample.cuts(trial.random, 2100), 3)


@rule("staging.regions")
def regions(trial: Trial) -> None:
    """Several regions work at once, on the host and on the device."""
    first = StagingClient(trial)
    near = Region(torch.empty(MIB, dtype=torch.uint8, device=first.device))
    others = [StagingClient(trial, None, first), StagingClient(trial, near, first)]
    sample = paged(first.device)
    for client in (first, *others):
        client.round_trip(sample, trial.seed())
    first.staging.unregister(first.region)
    for client in others:
        client.round_trip(sample, trial.seed(), sample.cuts(trial.random, 3), 5)


@rule("staging.landed")
def landed(trial: Trial) -> None:
    """A copy returns only when its bytes have landed."""
    size = 8 * MIB
    client = StagingClient(trial, Region.allocate(size))
    sample = flat(size, client.device)
    pieces = client.pieces(sample, [(0, size // 2), (size // 2, size)])
    for _ in range(3):
        content = sample.fill(trial.seed())
        client.call("gather", pieces)
        expect_bytes(bytes(client.region.view[-64:]), content[-64:], "a slot's end, after gather()")
        sample.fill(None)
        client.call("scatter", pieces)
        client.region.view[-64:] = poison(64)
        sample.expect(content, "whose slot was reused as soon as scatter() returned")
    sample.fill(None)
    client.hold(poison(size))
    time.sleep(GRACE)
    sample.expect(poison(size), "wiped after the copies returned")
    client.expect(poison(size), "the region, wiped after the copies returned")


@rule("staging.threads")
def threads(trial: Trial) -> None:
    """Copies may overlap."""
    first = StagingClient(trial)

    def work(client: StagingClient, sample: Sample, seed: int) -> None:
        for turn in range(6):
            client.round_trip(sample, seed + turn)

    chosen = samples(BLOCKS, first.device)[:4] + [flat(MIB, first.device) for _ in range(4)]
    clients = [StagingClient(trial, beside=first) for _ in chosen]
    together(work, clients, chosen, [trial.seed() for _ in chosen])


@rule("staging.fence")
def fence(trial: Trial) -> None:
    """A fence covers the current stream's earlier work, and never waits for it."""
    staging = trial.open()
    device = torch.empty(1, device=staging.device_type).device

    def ends(mark: Any) -> None:
        if mark is not None:
            trial.eventually(trial.watch(mark).query, "a fence on an idle stream never ends")

    ends(staging.fence(device))
    if device.type != "cuda":
        return
    marks = []

    def mark(end: torch.cuda.Event) -> None:
        marks.append(staging.fence(device))
        passed = marks[-1] is None or trial.watch(marks[-1]).query()
        expect(not passed or end.query(), "fence() missed a kernel that runs on the current stream")

    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            streams.expect_no_wait(mark, "fence() or query() waited for the stream")
        ends(marks[-1])


@rule("staging.own-stream")
def own_stream(trial: Trial) -> None:
    """On a GPU, a copy does not queue behind the caller's stream."""
    client = StagingClient(trial)
    streams.need_cuda(client.device)
    sample = paged(client.device)
    client.round_trip(sample, trial.seed())  # Loading a kernel may wait for the whole device.
    for method in ("gather", "scatter"):
        streams.expect_no_wait(
            lambda _: background(client.call, method, client.pieces(sample)).result(),  # noqa: B023
            f"{method}() waited for an unrelated kernel on the default stream",
        )


@rule("staging.checksums", needs=xferkit.Queueing)
def checksums(trial: Trial) -> None:
    """A planned gather gives `xferkit.checksum` of each slot."""
    client = StagingClient(trial, Region.allocate(2 * MIB))
    # XXH3 changes its method at each of these lengths.
    edges = [1, 3, 4, 8, 9, 16, 17, 128, 129, 240, 241, 1024, 1025, 2048, 65536, MIB + 1]
    cases = [(flat(2 * MIB, client.device), [(size // 2, size // 2 + size) for size in edges])]
    cases += [(one, [(0, one.nbytes)]) for one in samples(BLOCKS, client.device)]
    for sample, cuts in cases:
        pieces, content = client.pieces(sample, cuts), sample.fill(trial.seed())
        client.hold(poison(client.region.nbytes))
        found = client.run("plan_gather", pieces)
        client.expect(client.image(pieces, content), "the region, after a gather's run()")
        for piece, digest in zip(pieces, found, strict=True):
            what = f"{piece.slot.nbytes} bytes of {sample.name}"
            expect(digest == xferkit.checksum(piece.slot.view), f"a wrong checksum for {what}")


@rule("staging.checked", needs=xferkit.Queueing)
def checked(trial: Trial) -> None:
    """A planned scatter writes nothing from a slot with a wrong checksum."""
    client = StagingClient(trial)
    for sample in (flat(512 * KIB, client.device), paged(client.device)):
        cuts = [(0, 100), (100, 300), (300, 9000), (9000, 20000), (20000, sample.nbytes)]
        pieces, content = client.pieces(sample, cuts), sample.fill(trial.seed())
        client.hold(client.image(pieces, content))
        digests = [xferkit.checksum(piece.slot.view) for piece in pieces]
        for piece in pieces[1::2]:
            piece.slot.view[-1] ^= 1
        sample.fill(None)
        found = client.run("plan_scatter", pieces, digests)
        agree = [one == wanted for one, wanted in zip(found, digests, strict=True)]
        seen = f"the checksums agree as {agree}, where slots 1 and 3 of 5 have a flipped bit"
        expect(agree == [True, False, True, False, True], seen)
        sample.expect(_only(pieces[::2], content), "after two of its five slots were refused")


@rule("staging.queued", needs=xferkit.Queueing)
def queued(trial: Trial) -> None:
    """A planned copy touches nothing until it is started. It then ends, gives each slot's checksum,
    and scatters nothing from a damaged slot."""
    client = StagingClient(trial)

    def checksums_of(copy: Any) -> list[int]:
        with torch.inference_mode():
            copy.start()
        trial.eventually(copy.query, "a queued copy never ends")
        return [int(one) for one in copy.checksums()]

    for sample in (flat(512 * KIB, client.device), paged(client.device)):
        client.call("prepare", [sample.value])
        cuts = [(0, 4096), (4096, 8192), (8192, 20480), (20480, sample.nbytes)]
        pieces = client.pieces(sample, cuts)
        client.hold(poison(client.region.nbytes))
        # The value gets its bytes only after the planning, as it does behind a busy stream.
        sample.fill(None)
        gather = client.plan("plan_gather", pieces)
        content = sample.fill(trial.seed())
        gathered = checksums_of(gather)
        client.expect(client.image(pieces, content), "the region, after a planned gather")
        sound = [xferkit.checksum(piece.slot.view) for piece in pieces]
        expect(gathered == sound, f"plan_gather() gave a wrong checksum for {sample.name}")
        pieces[1].slot.view[-1] ^= 1
        scatter = client.plan("plan_scatter", pieces, sound)
        sample.fill(None)
        scattered = checksums_of(scatter)
        agree = [found == wanted for found, wanted in zip(scattered, sound, strict=True)]
        seen = f"plan_scatter()'s checksums agree as {agree}, where slot 1 has a flipped bit"
        expect(agree == [True, False, True, True], seen)
        sample.expect(_only([pieces[0], *pieces[2:]], content), "after a damaged slot was refused")


@rule("staging.close")
def close(trial: Trial) -> None:
    """`close` releases its regions, and may be called twice."""
    trial.open().close()
    client = StagingClient(trial)
    sample = flat(MIB, client.device)
    client.round_trip(sample, trial.seed())
    client.staging.close()
    client.staging.close()
    StagingClient(trial, client.region).round_trip(sample, trial.seed())


@rule("staging.no-leaks")
def no_leaks(trial: Trial) -> None:
    """Descriptors, threads and memory do not grow, and no cache is kept alive."""

    def use(client: StagingClient) -> weakref.ref[Any]:
        sample = paged(client.device)
        client.round_trip(sample, 0)
        assert isinstance(sample.value, xferkit.Blocks)
        return weakref.ref(sample.value.cache)

    def cycle() -> list[Any]:
        client = StagingClient(trial)
        use(client)
        return [client.staging]

    leaks.expect_none_per_cycle(trial, cycle)
    client = StagingClient(trial)
    cache, sample = use(client), flat(512 * KIB, client.device)
    leaks.expect_none_per_call(trial, lambda: client.round_trip(sample, 0), 512 * KIB)
    leaks.expect_freed(trial, [cache], "a PagedCache is still referenced after its copies")
