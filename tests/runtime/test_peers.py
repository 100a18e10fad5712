import pytest

from xferkit import Address, Config, ConfigError
from xferkit.runtime.peers import Peers


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        (" Node-1 ", "node-1:1 NODE-1:65535", "node-10:1 node-1.evil:1 node-1"),
        ("node:7400", "node:7400", "node:7401 other:7400"),
        ("node:7400-7402", "node:7400 node:7402", "node:7399 node:7403"),
        ("10.0.0.2", "10.0.0.2:1", "10.0.0.20:1 167772162:1"),
        ("::1", "[::1]:1 [0:0::1]:1", "[::2]:1 0.0.0.1:1"),
        ("[::1]:7400", "[::1]:7400", "[::1]:1"),
        ("10.0.0.0/8", "10.0.0.1:1 10.255.1.1:9", "11.0.0.1:1 10.evil:1 010.0.0.1:1 10.1:1"),
        ("10.0.0.0/8:7400", "10.1.2.3:7400", "10.1.2.3:22 [::ffff:10.1.2.3]:7400"),
        ("fd00::/8", "[fd12::1]:1", "[fe80::1]:1 10.0.0.1:1"),
        ("[fd00::/8]:7400", "[fd12::1]:7400", "[fd12::1]:1"),
        ("[fd00::]/8:7400", "[fd12::1]:7400", "[fd12::1]:1"),
        ("*.p.svc", "a.p.svc:1 a.b.p.svc:1", "p.svc:1 ap.svc:1 a.p.svc.evil:1 a.pxsvc:1"),
        ("decode-*:7400", "decode-0:7400", "decode-0.evil:7400 decode-0:1"),
        ("decode-*.svc", "decode-12.svc:1", "decode-1.evil.svc:1 x.decode-1.svc:1"),
        ("*f*", "shelf:1", "0x7f000001:1 [::f]:1"),
    ],
)
def test_an_entry_allows_what_it_names_and_nothing_else(entry, allowed, refused):
    peers = Peers([entry])
    assert [one for one in allowed.split() if not peers.allows(one)] == []
    assert [one for one in refused.split() if peers.allows(one)] == []


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("10.0.0.0/33", "a network like"),
        ("10.0.0.5/24", 'Write "10.0.0.0/24" for the network, or "10.0.0.5"'),
        ("10.0.0.*", "write a network"),
        ("*", "write a network"),
        ("tcp://node:7400", "Write a host"),
        ("a, b", "Write a host"),
        ("node:70000", "above 65535"),
        ("node:7500-7400", "backwards"),
        ("", "Write a host"),
    ],
)
def test_an_entry_that_could_never_match_is_refused(entry, advice):
    with pytest.raises(ConfigError, match=advice):
        Config(peers=["node", entry])


def test_only_single_addresses_can_be_greeted():
    peers = Peers(["a:1", "[::1]:2", "b", "c:1-2", "*.d:1", "10.0.0.0/8:1"])
    assert peers.addresses() == [Address("a", 1), Address("::1", 2)]
