"""Saves that pack, and loads that unpack, on a GPU and with a stand-in for one."""

import hashlib
import struct

import pytest
import torch
import xxhash

import xferkit
from tests.store import packing_staging
from tests.store.tiers import far, holds, name_of, tier
from tests.support import pattern, poisoned, raw, same
from xferkit.store import record

PART, SECTION = 4 << 20, 256 << 10


def kv(*shape, seed=0, device="cpu"):
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return numbers.to(torch.bfloat16).to(device)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def connect_packing(connect, device):
    staging = {"staging": "packing"} if device == "cpu" else {}
    return lambda storage="far", **config: connect(storage, **staging, **config)


def load_into(connector, values):
    into = {key: poisoned(one.shape, one.dtype, one.device) for key, one in values.items()}
    return connector.load(into, into).result(), into


@pytest.mark.parametrize("storage", ["far", "memory", "memory+far", "near+far"])
def test_kv_takes_less_room_in_every_tier_and_comes_back_exactly(connect_packing, device, storage):
    connector = connect_packing(storage.split("+"))
    values = {
        "two parts": kv(9, 1024, 256, device=device),
        "one section": kv(256, 256, seed=1, device=device),
    }
    assert all(connector.save(values).result().values())
    nbytes = sum(value.nbytes for value in values.values())
    for name in storage.split("+"):
        assert tier(connector, name)["bytes_saved"] < nbytes / 1.4
    hits, into = load_into(connector, values)
    assert hits.keys() == values.keys() and all(same(into[key], values[key]) for key in values)


def test_packed_and_plain_records_mix_in_one_call(connect_packing, device):
    connector = connect_packing()
    values = {
        "shrinks": kv(512, 256, device=device),
        "noise": pattern((512, 256), torch.bfloat16, device=device),
        "other dtype": kv(512, 256, device=device).float(),
        "odd length": kv(PART // 2 + 3, device=device),
        "tiny": kv(8, device=device),
        "half": kv(512, 256, device=device).half(),
    }
    connector.save(values).result()
    versions = {key: far.records[name_of(key, 0)][16] for key in values}
    assert [key for key in values if versions[key] == 2] == ["shrinks", "odd length", "half"]
    assert far.records[name_of("noise", 0)][4096:] == raw(values["noise"])
    hits, into = load_into(connector, values)
    assert hits.keys() == values.keys() and all(same(into[key], values[key]) for key in values)


def test_without_packing_records_stay_plain_and_packed_ones_still_load(connect_packing, device):
    values = {"a": kv(512, 256, device=device)}
    connect_packing().save(values).result()
    plain = connect_packing(packing=False)
    assert same(load_into(plain, values)[1]["a"], values["a"])
    plain.save(values).result()
    assert far.records[name_of("a", 0)][4096:] == raw(values["a"])


def test_a_cpu_reads_packed_records(connect_packing, connect, device):
    values = {"a": kv(9, 1024, 256, device=device), "b": kv(64, 256, device=device)}
    connect_packing().save(values).result()
    assert len(far.records[name_of("a", 0)]) < PART / 1.4
    assert holds(connect("far"), values)


def test_a_destination_of_any_strides_takes_a_packed_record(connect_packing, device):
    connector, value = connect_packing(), kv(256, 256, device=device)
    connector.save({"a": value}).result()
    into = poisoned(value.shape, value.dtype, device).t()
    assert connector.load(["a"], {"a": into}).result() and same(into, value)


@pytest.mark.parametrize("by_cpu", [False, True])
@pytest.mark.parametrize("at", [2300, 4096, 400_000, -1])
def test_damage_anywhere_is_a_miss_that_writes_nothing(
    connect_packing, connect, device, at, by_cpu
):
    values = {key: kv(2048, 256, seed=n, device=device) for n, key in enumerate("ab")}
    connect_packing().save(values).result()
    damaged = bytearray(far.records[name := name_of("a", 0)])
    damaged[at] ^= 1
    far.records[name] = bytes(damaged)
    with pytest.raises(record.BadRecord):
        record.verify(damaged, name)
    if by_cpu:
        values = {key: value.cpu() for key, value in values.items()}
    hits, into = load_into(connect("far") if by_cpu else connect_packing(), values)
    assert list(hits) == ["b"] and same(into["b"], values["b"]) and name not in far.records
    assert same(into["a"], poisoned((2048, 256), torch.bfloat16))


def test_a_record_from_a_slower_tier_takes_only_its_packed_room_in_memory(connect_packing, device):
    values = {str(n): kv(2048, 256, seed=n, device=device) for n in range(4)}
    connect_packing().save(values).result()
    connector = connect_packing(["memory", "far"], pool_size="8MiB")
    assert len(load_into(connector, values)[0]) == 4
    assert tier(connector, "memory")["used_bytes"] < (4 << 20) / 1.4
    far.records.clear()
    hits, into = load_into(connector, values)
    assert len(hits) == 4 and all(same(into[key], values[key]) for key in values)


def test_a_read_claims_the_room_that_records_lately_took_and_copes_with_a_longer_one(
    connect, monkeypatch
):
    values = {str(n): kv(1024, 256, seed=n % 2) for n in range(4)}
    values["noise"] = pattern((1024, 256), torch.bfloat16)
    connect("far", staging="packing").save(values).result()
    connector, rooms, read = connect(["memory", "far"], pool_size="8MiB"), {}, far.read

    def note_rooms(names, slots):
        for name, slot in zip(names, slots, strict=True):
            rooms.setdefault(name, []).append(slot.nbytes)
        return read(names, slots)

    monkeypatch.setattr(far, "read", note_rooms)
    for keys in (["0", "1"], ["2", "3", "noise"]):
        hits, into = load_into(connector, {key: values[key] for key in keys})
        assert list(hits) == keys and all(same(into[key], values[key]) for key in keys)
    plain, packed = (len(far.records[name_of(key, 0)]) for key in ("noise", "0"))
    assert [rooms[name_of(key, 0)] for key in ("0", "2", "noise")] == [
        [plain],
        [packed],
        [packed, plain],
    ]
    assert not connector.stats()["corrupt"]
    far.records.clear()
    assert holds(connector, values)


@pytest.mark.parametrize("storage", ["far", "memory"])
def test_a_value_that_outgrows_its_room_is_saved_as_it_is(connect, monkeypatch, storage):
    value, steady = kv(1024, 256), kv(1024, 256, seed=1)
    value[512:] = 0
    monkeypatch.setattr(
        packing_staging.device, "after_measuring", lambda: value[512:].copy_(steady[512:])
    )
    connector, values = connect(storage, staging="packing"), {"grows": value, "steady": steady}
    assert connector.save(values).result() == {"grows": True, "steady": True}
    assert holds(connector, values) and not connector.stats()["failures"]


@pytest.mark.parametrize("packing", [True, False])
def test_records_in_split_slots_load_exactly(connect_packing, connect, device, packing):
    connector = connect_packing("memory", hub="8MiB", packing=packing)
    fillers = {str(n): pattern([100_000], torch.uint8, n) for n in range(74)}
    connector.save(fillers).result()
    connector.delete(list(fillers)[::2])
    values = {key: kv(2048, 256, seed=n, device=device) for n, key in enumerate("ab")}
    assert all(connector.save(values).result().values())
    assert all(connector.contains(list(fillers)[1::2]))
    hits, into = load_into(connector, values)
    assert len(hits) == 2 and all(same(into[key], values[key]) for key in values)
    assert holds(connect("memory", hub="8MiB"), values)


def test_a_packed_record_is_format_2(connect_packing, device):
    """It is spelt out from docs/formats.md alone. Stores like this exist: never change it."""
    value = kv(1280, 256, device=device)
    connect_packing().save({"key": value}).result()
    name = hashlib.sha256(bytes(4) + b"key").digest()
    header, payload = (data := far.records[name.hex()])[:4096], data[4096:]
    assert struct.unpack_from("<8sQIIQ", header) == (
        *(b"XFERKIT\0", xxhash.xxh3_64_intdigest(header[16:])),
        *(2, 0, 0),
    )
    ends, checksums = struct.unpack_from("<16I", header, 2232), header[2296:2424]
    assert header[40:72] == name and ends[2:] == (len(payload),) * 14 and not len(data) % 4096
    sections = [payload[start:end] for start, end in zip((0, *ends), ends[:3], strict=False)]
    assert checksums == struct.pack("<3Q104x", *map(xxhash.xxh3_64_intdigest, sections))
    back = memoryview(bytearray(value.nbytes))
    xferkit.unpack(memoryview(payload), xferkit.Sections(header[2232:2424]), value.dtype, back)
    assert back == raw(value)
