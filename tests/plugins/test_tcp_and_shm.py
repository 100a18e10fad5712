"""What only one of the two plain transports promises."""

import contextlib
import os
import secrets
import socket
import threading
import tracemalloc

import pytest
import torch

from tests.push.driver.test_listener import assert_serves
from tests.push.party import MIB, PATIENCE, sized
from tests.push.test_transports import ANY_PORT, exchange
from tests.support import eventually
from xferkit import Extent, TransferError, open_plugin
from xferkit_plugins import shm, tcp


@contextlib.contextmanager
def ends(name):
    with (
        contextlib.closing(open_plugin("transport", name)) as target,
        contextlib.closing(open_plugin("transport", name)) as writer,
    ):
        pool, source = target.allocate(MIB), writer.allocate(MIB)
        source.tensor.fill_(1)
        yield target, pool, target.listen("127.0.0.1", "127.0.0.1"), writer, source


def test_tcp_refuses_a_write_outside_its_grant():
    with ends("tcp") as (target, pool, descriptor, writer, source):
        writer.connect("127.0.0.1", descriptor, PATIENCE)
        token, revoked = target.grant([pool.slot(4096, 4096), pool.slot(8192, 4096)])
        target.revoke([revoked])
        page = source.slot(0, 4096)
        outside = [Extent(page, offset, token) for offset in (0, 4095, 4097, MIB, -1, 2**63)]
        outside += [Extent(source.slot(0, 4097), 4096, token), Extent(page, 8192, revoked)]
        outside += [Extent(page, 4096), Extent(page, 4096, secrets.token_bytes(16))]
        assert all(isinstance(result, TransferError) for result in writer.write(outside))
        assert not pool.tensor.any()
        assert writer.write([Extent(page, 4096, token)]) == [None]
        assert torch.equal(pool.tensor.nonzero().ravel(), torch.arange(4096, 8192))


@pytest.mark.parametrize("name", ["tcp", "shm"])
def test_a_writer_that_knows_the_address_but_not_the_key_gets_no_way_in(name):
    with ends(name) as (_, _, descriptor, writer, _), pytest.raises(TransferError):
        writer.connect("127.0.0.1", descriptor[:-16] + bytes(16), PATIENCE)


def test_idle_strangers_on_the_tcp_port_are_bounded_and_keep_nobody_out(tx, rx):
    port = rx._transport().receiver._table.arenas.current.endpoint.transport._target.port
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            for _ in range(100)
        ]
        assert_serves(tx, rx)
        assert streams[0].recv(1) == b""
        eventually(lambda: sum(t.name == "xferkit-tcp" for t in threading.enumerate()) <= 66)


def test_a_stranger_on_the_tcp_port_is_cut_off_if_it_shows_no_key_in_time(monkeypatch):
    monkeypatch.setattr(tcp, "KEY_SECONDS", 0.05)
    with ends("tcp") as (_, _, descriptor, _, _):
        port = int.from_bytes(descriptor[:2])
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as stream:
            assert stream.recv(1) == b""


def test_idle_strangers_on_the_shm_socket_are_bounded_and_keep_nobody_out():
    with ends("shm") as (_, _, descriptor, writer, _), contextlib.ExitStack() as stack:
        strangers = [
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            for _ in range(shm.MAX_STRANGERS + 1)
        ]
        for stranger in strangers:
            stranger.settimeout(PATIENCE)
            stranger.connect(shm._socket_name(descriptor[:16]))
        assert strangers[0].recv(1) == b""
        writer.connect("127.0.0.1", descriptor, PATIENCE)


def test_tcp_copies_nothing_on_its_way_from_slot_to_slot():
    with ends("tcp") as (target, pool, descriptor, writer, source):
        writer.connect("127.0.0.1", descriptor, PATIENCE)
        (token,) = target.grant([pool.slot(0, MIB)])
        tracemalloc.start()
        try:
            assert writer.write([Extent(source.slot(0, MIB), 0, token)]) == [None]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert pool.tensor.all() and peak < MIB // 16


def shared_pools(process):
    with open(f"/proc/{process.system.pid}/maps") as maps:
        return [line.split()[5:] for line in maps if "xferkit-pool" in line]


@pytest.mark.parametrize("transport", ["shm"])
def test_shm_leaves_nothing_behind_after_a_kill(start):
    rx, tx = start(listen=ANY_PORT), start()
    exchange(tx, rx, "id", sized(MIB))
    # No name in any file system keeps the memory or the socket once their holders are gone.
    assert shared_pools(rx) == [["/memfd:xferkit-pool", "(deleted)"]]
    names = {one.laddr for one in rx.system.net_connections("unix")} - {""}
    assert names and all(name.startswith("@xferkit-") for name in names)
    assert shared_pools(tx)

    rx.kill()
    with open("/proc/net/unix") as sockets:
        assert names.isdisjoint(sockets.read().split())
    tx.skip()
    eventually(tx.awaits_an_answer)
    tx.skip()
    eventually(lambda: not shared_pools(tx))


@pytest.mark.parametrize("transport", ["shm"])
def test_shm_lets_go_of_the_pool_of_a_receiver_that_has_restarted(start):
    rx, tx = start(listen=ANY_PORT), start()
    exchange(tx, rx, "id", sized(MIB))
    rx.kill()
    start(listen=rx.address)
    tx.skip()
    eventually(lambda: not shared_pools(tx))


def test_a_peer_cannot_shrink_shared_memory_under_its_owner():
    with ends("shm") as (target, *_), pytest.raises(PermissionError):
        os.ftruncate(target._memory, 0)


@pytest.mark.system
@pytest.mark.parametrize("transport", ["shm"])
def test_shm_to_another_host_names_the_transports_that_can(start, new_network):
    here, there = new_network(), new_network()
    here.join(there, "10.9.0.1", "10.9.0.2")
    rx, tx = start(here, listen="10.9.0.1:0", secret="s"), start(there, secret="s")
    tx.push("id", sized(1), rx.address)
    error = tx.error("id")
    assert isinstance(error, TransferError) and 'use transport "tcp" or "mooncake"' in str(error)
