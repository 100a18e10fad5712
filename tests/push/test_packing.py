"""Pushes that travel packed, from a GPU and from a stand-in for one."""

import threading

import pytest
import torch

import xferkit
from tests.push.party import MIB, PATIENCE
from tests.support import pattern, poisoned, same
from xferkit_plugins.tcp import TcpTransport

both_transports = pytest.mark.parametrize("transport", ["tcp", "shm"])


def kv(*shape, device):
    numbers = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return numbers.to(torch.bfloat16).to(device)


def blank(value):
    return poisoned(value.shape, value.dtype, value.device)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def packer(connect, install, device):
    """Opens connectors whose staging packs on `device`."""
    install("packing", "tests.store.packing_staging")

    def open_one(**config):
        staging = {"staging": "packing"} if device == "cpu" else {}
        connector = connect(**{"pool_size": 8 * MIB} | staging | config)
        connector.prepare([kv(64, 256, device=device)])
        return connector

    return open_one


def travelled(tx, rx):
    assert tx.stats()["bytes_pushed"] == rx.stats()["bytes_received"]
    return rx.stats()["bytes_received"]


@both_transports
def test_blocks_are_streamed_packed_through_a_smaller_pool(packer, device, transport):
    tx, rx = packer(transport=transport), packer(transport=transport, listen="127.0.0.1:0")
    source = kv(4, 42, 2, 64, 256, device=device)
    target = blank(source)
    ours, theirs = xferkit.PagedCache(list(source)), xferkit.PagedCache(list(target))
    arrival = rx.receive("id", into=theirs.blocks(range(41, -1, -1)))
    tx.push("id", ours.blocks(range(42)), to=rx.address).result(PATIENCE)
    arrival.result(PATIENCE)
    assert same(target.view(torch.int16).flip(1), source.view(torch.int16))
    assert source.nbytes / 1.6 < travelled(tx, rx) < source.nbytes / 1.35


@both_transports
@pytest.mark.parametrize("into", ["the device", "a new tensor", "other strides"])
def test_a_value_that_is_held_packed_goes_to_any_destination(packer, device, transport, into):
    tx, rx = packer(transport=transport), packer(transport=transport, listen="127.0.0.1:0")
    # A fragment that shrinks, one that does not, and an end that is too short to pack.
    value = kv(4 * 1024 + 1, 512, device=device)
    value[2048:] = pattern((2049, 512), torch.bfloat16, device=device)
    tx.push("id", value, to=rx.address).result(PATIENCE)
    assert 0.8 * value.nbytes < travelled(tx, rx) < 0.9 * value.nbytes
    destinations = {"the device": blank(value), "other strides": blank(value.T.contiguous()).T}
    assert same(rx.receive("id", destinations.get(into)).result(PATIENCE), value)


def test_all_streams_share_in_writing_a_devices_batch(packer, device, monkeypatch):
    write, all_have_begun = TcpTransport.write, threading.Barrier(4)

    def together(self, extents):
        all_have_begun.wait(PATIENCE)
        return write(self, extents)

    monkeypatch.setattr(TcpTransport, "write", together)
    tx, rx = packer(), packer(listen="127.0.0.1:0", pool_size=64 * MIB)
    # The buffers of four streams have 32 MiB, and this fills half of them.
    value = pattern((16 * MIB,), torch.uint8).to(device)
    arrival = rx.receive("id", into=(target := blank(value)))
    tx.push("id", value, to=rx.address).result(PATIENCE)
    arrival.result(PATIENCE)
    assert same(target, value) and tx.stats()["write_batches"] == 1


def test_the_transport_is_given_only_the_packed_bytes(packer, device, monkeypatch):
    written, write = [], TcpTransport.write

    def note(transport, extents):
        written.extend(extent.source.nbytes for extent in extents)
        return write(transport, extents)

    monkeypatch.setattr(TcpTransport, "write", note)
    tx, rx, value = packer(), packer(listen="127.0.0.1:0"), kv(4096, 512, device=device)
    tx.push("id", value, to=rx.address).result(PATIENCE)
    assert sum(written) == travelled(tx, rx) < value.nbytes / 1.4


def test_each_receiver_gets_the_form_that_it_takes(packer, connect, device):
    tx, value = packer(), kv(2048, 512, device=device)
    unpacks, plain = packer(listen="127.0.0.1:0"), connect(listen="127.0.0.1:0")
    tx.push("id", value, to=[unpacks.address, plain.address]).result(PATIENCE)
    received = [rx.stats()["bytes_received"] for rx in (unpacks, plain)]
    assert received[0] < value.nbytes / 1.4 and received[1] == value.nbytes
    assert tx.stats()["bytes_pushed"] == sum(received)
    assert all(same(rx.receive("id").result(PATIENCE), value) for rx in (unpacks, plain))


@pytest.mark.parametrize("reason", ["packing is off", "the receive makes a CPU tensor"])
def test_a_value_travels_as_it_is(packer, device, reason):
    tx, rx = packer(packing=reason != "packing is off"), packer(listen="127.0.0.1:0")
    value = kv(2048, 512, device=device)
    arrival = rx.receive("id", blank(value) if reason == "packing is off" else None)
    tx.push("id", value, to=rx.address).result(PATIENCE)
    assert same(arrival.result(PATIENCE), value) and travelled(tx, rx) == value.nbytes


@pytest.mark.parametrize("asked_first", [False, True])
def test_damaged_packed_bytes_are_never_published(packer, device, monkeypatch, asked_first):
    value, write = kv(2048, 512, device=device), TcpTransport.write

    def damage(transport, extents):
        [extent] = extents
        if extent.source.nbytes < value.nbytes:
            extent.source.view[-1] ^= 1
        return write(transport, extents)

    monkeypatch.setattr(TcpTransport, "write", damage)
    tx, rx, into = packer(), packer(listen="127.0.0.1:0"), blank(value)
    waiting = rx.receive("id", into) if asked_first else None
    future = tx.push("id", value, to=rx.address)
    for one in filter(None, (future, waiting)):
        assert "did not match their checksum" in str(one.exception(PATIENCE))
    assert same(into, blank(value))
    assert [rx.stats()[name] for name in ("corrupt", "receipts")] == [1, 0]


@pytest.mark.gpu
def test_a_push_between_gpus_is_not_packed(connect):
    tx, rx = connect(transport="cuda-ipc"), connect(transport="cuda-ipc", listen="127.0.0.1:0")
    value = kv(2048, 512, device="cuda")
    arrival = rx.receive("id", blank(value))
    tx.push("id", value, to=rx.address).result(PATIENCE)
    assert same(arrival.result(PATIENCE), value) and travelled(tx, rx) == value.nbytes
