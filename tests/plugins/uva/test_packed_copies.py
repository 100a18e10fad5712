"""How packed pieces cross the link: in batches, in split slots, and a few sections at a time."""

import pytest
import torch

from tests.support import POISON, poisoned, raw, same
from xferkit import PagedCache, Piece, Pieces, Region, SplitSlot, unpack
from xferkit_plugins.uva import pieces as uva_pieces
from xferkit_plugins.uva import plain
from xferkit_plugins.uva.staging import UvaStaging

SHAPE = (3, 4, 192, 256)  # A block has one whole section, and an eighth of another.
BLOCK = 3 * 192 * 512


@pytest.fixture
def staging(gpu, monkeypatch):
    for module in (uva_pieces, plain):
        monkeypatch.setattr(module, "PINNED_BYTES", 512 << 10)
    staging = UvaStaging(lambda _: gpu, streams=2, batch=256 << 10)
    yield staging
    staging.close()


@pytest.fixture
def slots(staging):
    """One is plain, one crosses from one pinned part into the next, and one is split."""
    region = Region.allocate(2 << 20)
    region.tensor.fill_(POISON)
    staging.register(region)
    runs = [region.slot(1600 << 10, 8192), region.slot(1000 << 10, BLOCK - 8192)]
    return [region.slot(0, BLOCK), region.slot(400 << 10, BLOCK), SplitSlot.of(runs)]


def pieces_of(whole, slots):
    if whole.is_cuda:
        torch.cuda.synchronize()
    values = PagedCache(list(whole)).blocks([2, 0, 3]).split(1)
    [(_, pieces)] = Pieces.grouped(
        [Piece(*row) for row in zip(values, [0] * 3, slots, strict=True)]
    )
    return pieces


def run(copy):
    copy.run()
    return list(copy.checksums())


def kv(gpu):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16().to(gpu.device)


def test_packed_pieces_go_out_whole_and_come_back_section_by_section(gpu, staging, slots):
    source, target = kv(gpu), poisoned(SHAPE, torch.bfloat16, gpu.device)
    untouched, pieces = target[0, 0].clone(), pieces_of(source, slots)
    tables = run(staging.plan_pack(pieces, run(staging.plan_measure(pieces))))
    for block, slot, table in zip([2, 0, 3], slots, tables, strict=True):
        stored = memoryview(b"".join(part.view for part in slot.runs))
        assert table.matches(stored[: table.nbytes]) and set(stored[table.nbytes :]) == {POISON}
        unpack(stored, table, torch.bfloat16, back := memoryview(bytearray(BLOCK)))
        assert back == raw(source[:, block])

    slots[1].view[tables[1].nbytes - 300] ^= 1
    copy = staging.plan_unpack(pieces_of(target, slots), tables)
    copy.start_sections(1)
    wait(gpu)
    assert same(target[:2, [2, 0, 3]], source[:2, [2, 0, 3]])
    assert same(target[2, 2, 128:], untouched[128:])
    copy.start_sections(16)
    wait(gpu)
    assert copy.query() and copy.checksums() == [tables[0], None, tables[2]]
    assert same(target[:, 2:], source[:, 2:]) and same(target[2, 0, 128:], untouched[128:])
    assert same(target[0, 1], untouched)


def test_plain_pieces_take_such_slots_too(gpu, staging, slots):
    source, target = kv(gpu), poisoned(SHAPE, torch.bfloat16, gpu.device)
    checksums = run(staging.plan_gather(pieces_of(source, slots)))
    assert b"".join(part.view for part in slots[2].runs) == raw(source[:, 3])
    assert run(staging.plan_scatter(pieces_of(target, slots), checksums)) == checksums
    assert same(target[:, [2, 0, 3]], source[:, [2, 0, 3]])


def wait(gpu):
    if gpu.device.type == "cuda":
        torch.cuda.synchronize()
