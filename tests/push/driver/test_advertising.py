"""What a wildcard `listen` tells its peers."""

import socket

import pytest

from tests.push.party import sized
from xferkit.push.driver.advertising import own_host
from xferkit.runtime.peers import Peers


@pytest.mark.parametrize(
    ("peers", "host"),
    [(["other"], "pod"), (["other", "*.svc"], "pod.svc"), (["*.svc", "127.0.0.0/8"], "127.0.0.1")],
)
def test_a_host_calls_itself_as_its_peers_are_listed(monkeypatch, peers, host):
    monkeypatch.setattr(socket, "gethostname", lambda: "pod")
    monkeypatch.setattr(socket, "getfqdn", lambda: "Pod.svc")
    assert own_host(Peers(peers), ipv6=False) == host


@pytest.mark.system
@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize(
    ("listen", "peers", "host"),
    [
        ("0.0.0.0", [], "10.9.0.1"),
        ("0.0.0.0", ["10.200.0.0/16"], "10.9.0.1"),
        ("0.0.0.0", ["10.8.0.0/16"], "10.8.0.1"),
        ("0.0.0.0", ["127.0.0.1", "10.8.0.77:7400"], "10.8.0.1"),
        ("[::]", ["10.8.0.0/16"], "10.8.0.1"),
    ],
)
def test_of_several_interfaces_it_names_the_one_that_leads_to_its_peers(
    start, new_network, listen, peers, host
):
    here, there = new_network(), new_network()
    here.ip("link add name spare type veth peer name spare-end")
    here.ip("address add 10.8.0.1/24 dev spare")
    for name in ("spare", "spare-end"):
        here.ip(f"link set {name} up")
    here.join(there, "10.9.0.1", "10.9.0.2")
    here.ip("route add default via 10.9.0.2")
    there.ip("route add default via 10.9.0.1")
    rx, tx = start(here, listen=f"{listen}:7400", peers=peers, secret="s"), start(there, secret="s")
    assert rx.address == f"{host}:7400"
    rx.receive("id", sized(100_000))
    tx.push("id", sized(100_000), rx.address)
    assert (tx.error("id"), rx.error("id")) == (None, None)
