"""What must hold for every transport, between real processes."""

import pytest
import torch

from tests.push.party import MIB, PATIENCE, PROTOCOL, TIMEOUT, Sample, sized
from tests.support import eventually
from xferkit import DeadlineExceeded, TransferError
from xferkit.staging.values import DTYPES

ANY_PORT = "127.0.0.1:0"
POOL = 4 * MIB
SAMPLES = [
    *(Sample((3, 67), dtype, seed) for seed, dtype in enumerate(DTYPES.values())),
    Sample((), torch.float64),
    Sample((0,)),
    Sample((4, 0, 5), torch.bfloat16),
    Sample((MIB + 1,)),
    Sample((301, 7, 129), torch.float32, form="transposed"),
    Sample((1001, 333), torch.int32, form="sliced"),
    Sample((5, 9, 2, 16, 64), torch.bfloat16, form="blocks"),
    Sample((3, 40, 5003), torch.float16, form="blocks"),
    Sample((2, 0, 16), form="blocks"),
]


def exchange(tx, rx, id, sample, *, into=False):
    rx.receive(id, sample, into=into)
    tx.push(id, sample, rx.address)
    assert (tx.error(id), rx.error(id)) == (None, None)


def exchange_everything(tx, rx):
    """Gives the number of bytes moved."""
    for number, sample in enumerate(SAMPLES):
        exchange(tx, rx, f"asked first {number}", sample, into=True)
        tx.push(id := f"pushed first {number}", sample, rx.address)
        assert tx.error(id) is None
        rx.receive(id, sample)
        assert rx.error(id) is None
    exchange(tx, rx, "streamed", large := Sample((3, 5, MIB + 7), form="blocks"), into=True)
    nbytes = sum(sample.expected().nbytes for sample in (*SAMPLES, *SAMPLES, large))
    assert tx.stats()["bytes_pushed"] == rx.stats()["bytes_received"] == nbytes
    return nbytes


def await_stats(process, **wanted):
    eventually(lambda: wanted.items() <= process.stats().items(), PATIENCE)


def fill_pool(tx, rx, name):
    """Gives the values that the pool now holds."""
    samples = {f"{name} {seed}": sized(POOL // 4, seed + 1) for seed in range(4)}
    for id, sample in samples.items():
        tx.push(id, sample, rx.address)
    assert tx.errors(list(samples)) == [None] * 4
    return samples


def collect(rx, samples):
    for id, sample in samples.items():
        rx.receive(id, sample)
        assert rx.error(id) is None


def assert_pool_is_whole(tx, rx):
    await_stats(rx, pool_bytes=POOL, pool_used_bytes=0, quarantined_bytes=0)
    tx.push("whole pool", sized(POOL), rx.address)
    assert tx.error("whole pool") is None
    collect(rx, {"whole pool": sized(POOL)})


def test_every_dtype_and_layout_arrives_exactly(start, transport):
    rx, tx = start(listen=ANY_PORT), start()
    exchange_everything(tx, rx)
    path = PROTOCOL if transport == "mooncake" else transport
    assert [one.stats()["plugins"][transport]["path"] for one in (tx, rx)] == [path, path]


@pytest.mark.system
@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
@pytest.mark.parametrize(
    "where",
    [{"listen": "10.9.0.1:7400"}, {"listen": "0.0.0.0:7400", "advertise": "10.9.0.1"}],
    ids=["own address", "wildcard"],
)
def test_everything_arrives_exactly_in_another_namespace(start, new_network, trust, where):
    here, there = new_network(), new_network()
    here.join(there, "10.9.0.1", "10.9.0.2")
    rx, tx = start(here, **trust, **where), start(there, **trust)
    assert rx.address == "10.9.0.1:7400"
    assert exchange_everything(tx, rx) < here.bytes_received()


@pytest.mark.system
@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
def test_a_cut_link_to_another_namespace_fails_a_push_and_delays_no_other(
    start, new_network, trust
):
    here, there = new_network(), new_network()
    here.join(there, "10.9.0.1", "10.9.0.2")
    far, near = (
        start(here, listen="10.9.0.1:0", **trust),
        start(there, listen=ANY_PORT, **trust),
    )
    tx = start(there, **trust)
    exchange(tx, far, "before", sized(MIB))
    tx.freeze_mid_write()
    tx.push("cut", sized(POOL), far.address)
    tx.await_frozen()
    here.ip("link set wire down")
    tx.thaw()
    exchange(tx, near, "meanwhile", sized(MIB))
    tx.skip()
    assert isinstance(tx.error("cut"), TransferError)
    far.skip()  # While the link is down, since a delayed message would start the lease anew.
    await_stats(far, pool_used_bytes=0)
    here.ip("link set wire up")
    tx.skip(2 * TIMEOUT)
    await_stats(tx, pending_pushes=0)
    exchange(tx, far, "after", sized(MIB))


def test_a_frozen_senders_late_write_damages_nothing_and_the_pool_comes_back(start):
    rx, frozen, healthy = start(listen=ANY_PORT), start(), start()
    rx.receive("late", sized(POOL))
    frozen.freeze_mid_write()
    frozen.push("late", sized(POOL), rx.address)
    frozen.await_frozen()
    assert rx.stats()["pool_used_bytes"] == POOL
    rx.skip()
    assert isinstance(rx.error("late"), TransferError)

    held = fill_pool(healthy, rx, "new")
    frozen.thaw()
    assert isinstance(frozen.error("late"), TransferError)
    frozen.await_writers()

    collect(rx, held)
    assert rx.stats()["corrupt"] == 0
    assert_pool_is_whole(frozen, rx)


def test_a_killed_receiver_fails_work_in_flight_and_takes_new_work_once_restarted(start):
    rx, tx = start(listen=ANY_PORT), start()
    exchange(tx, rx, "before", sized(MIB))
    tx.reserve(["reserved"], MIB, rx.address)
    tx.freeze_mid_write()
    tx.push("in flight", sized(3 * MIB), rx.address)
    tx.await_frozen()
    rx.kill()
    tx.thaw()
    rx = start(listen=rx.address)
    # Long before their deadline, for the new boot id tells of the restart.
    assert all(isinstance(one, TransferError) for one in tx.errors(["in flight", "reserved"]))
    assert_pool_is_whole(tx, rx)


def test_an_idle_sender_finds_a_restarted_receiver(start):
    rx, tx = start(listen=ANY_PORT), start()
    exchange(tx, rx, "before", sized(MIB))
    rx.kill()
    exchange(tx, start(listen=rx.address), "after", sized(MIB, seed=1))


def test_work_for_a_dead_receiver_fails_by_its_deadline(start):
    rx, tx = start(listen=ANY_PORT), start()
    tx.reserve(["reserved"], MIB, rx.address)
    await_stats(rx, pool_used_bytes=MIB)
    rx.kill()
    tx.push("unheard", sized(MIB), rx.address)
    exchange(tx, start(listen=ANY_PORT), "elsewhere", sized(MIB))
    tx.skip()
    assert all(isinstance(one, TransferError) for one in tx.errors(["reserved", "unheard"]))
    exchange(tx, start(listen=rx.address), "after", sized(MIB))


def test_a_killed_sender_fails_the_receive_and_its_successor_can_use_the_id(start):
    rx, tx = start(listen=ANY_PORT), start(listen=ANY_PORT)
    rx.receive("id", sized(POOL))
    tx.freeze_mid_write()
    tx.push("id", sized(POOL), rx.address)
    tx.await_frozen()
    tx.kill()
    tx = start(listen=tx.address)
    tx.push("id", sized(POOL, seed=1), rx.address)
    rx.skip()
    assert isinstance(rx.error("id"), TransferError)
    assert tx.error("id") is None
    collect(rx, {"id": sized(POOL, seed=1)})
    assert_pool_is_whole(tx, rx)


def test_a_frozen_receiver_delays_no_other(start):
    stalled, healthy = start(listen=ANY_PORT, pool_size=32 * MIB), start(listen=ANY_PORT)
    tx = start()
    tx.freeze_mid_write()
    tx.push("stalled", sized(32 * MIB), stalled.address)
    tx.await_frozen()
    stalled.freeze()
    tx.thaw()
    collect(healthy, fill_pool(tx, healthy, "meanwhile"))
    assert tx.stats()["pending_pushes"] == 1
    tx.skip()
    assert isinstance(tx.error("stalled"), DeadlineExceeded)
    collect(healthy, fill_pool(tx, healthy, "afterwards"))
    stalled.thaw()
    exchange(tx, stalled, "thawed", sized(MIB))


def test_a_thousand_cancelled_and_expired_transfers_leave_nothing(start, transport):
    # Further streams open when they are first needed, which could be after the baseline.
    options = {"tcp": {"streams": 1}} if transport == "tcp" else {}
    rx, tx = start(listen=ANY_PORT), start(**options)
    tx.push_many(warm := [f"warm {n}" for n in range(8)], MIB // 2, rx.address)
    assert tx.errors(warm) == [None] * 8
    collect(rx, dict.fromkeys(warm, sized(MIB // 2)))
    baseline = [rx.resources(), tx.resources()]
    tickets, sent, unwanted, silent = (
        [f"{name} {n}" for n in range(count)]
        for name, count in (("ticket", 400), ("sent", 200), ("unwanted", 200), ("silent", 200))
    )

    tx.reserve(tickets, 4 * 4096, rx.address)  # More than the pool holds.
    await_stats(rx, pool_used_bytes=POOL)
    assert all(tx.cancel(tickets))
    tx.push_many(sent, 4096, rx.address)
    late = tx.cancel(sent).count(False)
    tx.push_many(unwanted, 4096, rx.address)
    assert tx.errors(unwanted) == [None] * 200
    tx.await_writers()
    held = rx.stats()["pool_used_bytes"]
    tx.reserve(silent, 4096, rx.address)
    await_stats(rx, pool_used_bytes=held + 200 * 4096)
    tx.freeze()
    rx.skip()
    await_stats(rx, expiries=held // 4096 + 200)
    tx.thaw()
    assert all(isinstance(one, TransferError) for one in tx.errors(silent))

    assert tx.stats()["cancelled_pushes"] == 600 - late
    assert_pool_is_whole(tx, rx)
    assert (tx.stats()["pending_pushes"], rx.stats()["held_values"]) == (0, 0)
    for process, before in zip((rx, tx), baseline, strict=True):
        await_at_most(process, before)


def await_at_most(process, before):
    try:
        eventually(lambda: all(n <= before[name] for name, n in process.resources().items()))
    except AssertionError:
        assert process.resources() == before


def test_closing_releases_every_thread_and_descriptor(fork, config):
    rx, tx = fork(), fork()
    baseline = []
    for round in range(2):  # The first starts what the libraries keep.
        rx.address = rx.open(**config, listen=ANY_PORT)
        tx.open(**config)
        exchange(tx, rx, f"round {round}", sized(POOL))
        tx.close()
        rx.close()
        baseline = baseline or [rx.resources(), tx.resources()]
    for process, before in zip((rx, tx), baseline, strict=True):
        await_at_most(process, before)


def test_an_ipv6_address_works(fork, config):
    rx, tx = fork(), fork()
    for process in (rx, tx):
        process.setenv(MC_USE_IPV6="1")
    rx.address = rx.open(**config, listen="[::1]:0")
    tx.open(**config)
    assert rx.address.startswith("[::1]:")
    exchange(tx, rx, "id", sized(MIB))


def test_a_host_name_works(start):
    rx = start(listen="localhost:0")
    assert rx.address.startswith("localhost:")
    exchange(start(), rx, "id", sized(MIB))
