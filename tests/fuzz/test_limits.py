"""Each line of docs/limits.md is stated as the code has it, and is enforced.

Those on messages and ports are tried in tests/push and tests/plugins, and those on requests in
tests/vllm and tests/proxy.
"""

import re

import pytest
import torch

from xferkit import (
    Config,
    ConfigError,
    Connector,
    InputError,
    PagedCache,
)
from xferkit.config import files, options, yaml_text
from xferkit.config.units import show_size
from xferkit.contracts.push import MAX_MESSAGE_BYTES
from xferkit.push.driver import listener
from xferkit.push.protocol import messages, receiver_table, states, wire
from xferkit.staging import values
from xferkit.store import record
from xferkit_plugins import shm, tcp
from xferkit_plugins.zmq import ends, sockets

SIZES = [
    ("A file", files.MAX_FILE_BYTES),
    ("A size", options._MAX_SIZE),
    ("Size", values.MAX_VALUE_BYTES),
    ("Size", messages.MAX_VALUE_BYTES),
    ("Header", record.HEADER_BYTES),
    ("Payload", record.PART_BYTES),
    ("A control message", MAX_MESSAGE_BYTES),
    ("A fragment", messages.MAX_FRAGMENT_BYTES),
    ("A card", messages.MAX_CARD_BYTES),
    ("A step of ZeroMQ", sockets.PART_BYTES),
]
COUNTS = [
    ("Keys and values", yaml_text.MAX_VALUES),
    ("A time", options._MAX_SECONDS),
    ("Dimensions", values.MAX_DIMENSIONS),
    ("A push's id", messages.MAX_ID_BYTES),
    ("Requests, notices", messages.MAX_BATCH),
    ("The text of a refusal", messages.MAX_REASON),
    ("Reordering", wire._REORDERING),
    ("Open transfers", receiver_table.MAX_INCOMING),
    ("Senders known", listener._MAX_SESSIONS),
    ("Peers connected to", ends.MAX_CONNECTIONS),
    ("Unfinished handshakes", ends.MAX_STRANGERS),
    ("The time for a handshake", ends.HANDSHAKE_SECONDS),
    ("Connections that", tcp.MAX_STRANGERS),
    ("Connections that", shm.MAX_STRANGERS),
    ("The time to show", tcp.KEY_SECONDS),
    ("Ended pushes", states.MAX_TOMBSTONES),
]


def test_the_manual_states_the_limits_that_the_code_has(pytestconfig):
    rows = (pytestconfig.rootpath / "docs/limits.md").read_text().splitlines()
    stated = [(what, show_size(size).replace(".0", "")) for what, size in SIZES]
    for what, limit in stated + [(what, f"{count:,}") for what, count in COUNTS]:
        [row] = [row for row in rows if row.startswith(f"| {what}")]
        assert re.search(rf" {limit}[ ,.]", row), row


@pytest.mark.parametrize(
    "text",
    [
        "#" * (1 << 20) + "\n",
        "peers: [&0 [a, a], " + "".join(f"&{n + 1} [*{n}, *{n}], " for n in range(17)) + "]",
        '{"peers": ' + "[" * 100_000,
        "peers = " + "[" * 100_000,
        "peers: " + "[" * 1_000,
        "pool_size = 0",
        'pool_size = "1025PiB"',
        "timeout = 0",
        "timeout = 1000001",
        "storage: [{plugin: file, name: " + "n" * 65 + "}]",
        "unknown = 1",
        "pool_size = 1\nPool-Size = 1",
    ],
    ids=lambda text: text[:24],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError):
        Config(config=path)


@pytest.fixture(scope="module")
def connector(tmp_path_factory):
    config = {"storage": "file", "file": {"path": tmp_path_factory.mktemp("store")}, "timeout": 5}
    with Connector(**config, transport="tcp", listen="127.0.0.1:0", pool_size="8MiB") as connector:
        yield connector


PAST_THE_LIMITS = {
    "size": lambda: torch.zeros(1, dtype=torch.uint8).expand((1 << 40) + 1),
    "size of an empty value": lambda: torch.zeros(0, (1 << 40) + 1, dtype=torch.uint8),
    "dimensions": lambda: torch.zeros([1] * 33),
    "dimensions of blocks": lambda: PagedCache([torch.zeros([1] * 32)]).blocks([0]),
    "size of blocks": lambda: PagedCache([torch.zeros(1, 1 << 22).expand(1 << 17, -1)]).blocks(
        range(1 << 17)
    ),
    "sparse": lambda: torch.eye(2).to_sparse(),
}


@pytest.mark.parametrize("call", ["save", "load", "push", "receive"])
@pytest.mark.parametrize("what", PAST_THE_LIMITS)
def test_a_value_past_a_limit_is_refused_at_once(connector, what, call):
    calls = {
        "save": lambda value: connector.save({"key": value}),
        "load": lambda value: connector.load(["key"], {"key": value}),
        "push": lambda value: connector.push("id", value, to=connector.address),
        "receive": lambda value: connector.receive("id", value),
    }
    with pytest.raises(InputError):
        calls[call](PAST_THE_LIMITS[what]()).cancel()
