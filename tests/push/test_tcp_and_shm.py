"""What only one of the two plain transports promises."""

import os
import tracemalloc

import pytest

from tests.push.party import MIB, PATIENCE, sized
from tests.push.test_security import ends
from tests.push.test_transports import ANY_PORT, exchange
from tests.support import eventually
from xferkit import Extent, TransferError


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
