"""Tests that need an RDMA device. `test_verbs.py` runs them in a guest that has one."""

from pathlib import Path

import pytest

from tests.push.party import MIB, sized
from tests.push.test_transports import ANY_PORT, exchange

pytestmark = pytest.mark.system
COUNTER = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")
PACKET_BYTES = 1024  # The most that one can carry on this link.


@pytest.fixture
def transport():
    return "mooncake"


@pytest.mark.parametrize("protocol", ["rdma", "tcp"])
def test_the_devices_counters_agree_with_the_path_in_stats(start, protocol):
    options = {"protocol": protocol}
    rx, tx = start(listen=ANY_PORT, mooncake=options), start(mooncake=options)
    before = int(COUNTER.read_text())
    exchange(tx, rx, "id", sized(4 * MIB))
    packets = int(COUNTER.read_text()) - before
    assert tx.stats()["plugins"]["mooncake"]["path"] == protocol
    assert packets >= 4 * MIB // PACKET_BYTES if protocol == "rdma" else packets == 0


def test_a_device_can_be_chosen_and_an_unknown_one_is_refused(start, fork):
    error = fork().refusal(transport="mooncake", insecure=True, mooncake={"device": "mlx5_9"})
    assert "Choose from: rxe0" in str(error)
    options = {"device": " rxe0, "}
    exchange(start(mooncake=options), start(listen=ANY_PORT, mooncake=options), "id", sized(1))


def test_a_peer_on_the_other_protocol_is_named(start):
    rx, tx = start(listen=ANY_PORT, mooncake={"protocol": "tcp"}), start()
    tx.push("id", sized(1), rx.address)
    assert "its mooncake.protocol is 'tcp', and here it is 'rdma'" in str(tx.error("id"))
