import contextlib
import socket
import time

import pytest

from tests.push.party import MIB, PROTOCOL, TIMEOUT, Clock
from tests.push.processes import Network, Nursery
from xferkit import Connector


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", Clock())
    return time.monotonic


@pytest.fixture
def connect(clock, caplog):
    """Opens connectors in this process."""
    with contextlib.ExitStack() as stack:

        def open_one(**config):
            defaults = {"transport": "tcp", "timeout": TIMEOUT, "pool_size": 4 * MIB}
            connector = stack.enter_context(Connector(**defaults | config))
            stack.callback(connector._transport()._sender.cancel_where, lambda _: True)
            return connector

        yield open_one
    assert [
        one.getMessage() for one in caplog.get_records("call") if one.levelname == "ERROR"
    ] == []


@pytest.fixture
def rx(connect):
    return connect(listen="127.0.0.1:0")


@pytest.fixture
def tx(connect):
    return connect()


@pytest.fixture(scope="package")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def new_network():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Network()))


@pytest.fixture(params=["tcp", "shm", pytest.param("mooncake", marks=pytest.mark.system)])
def transport(request):
    return request.param


@pytest.fixture
def config(transport):
    options = {"mooncake": {"protocol": PROTOCOL}} if transport == "mooncake" else {}
    if options and PROTOCOL == "rdma":
        options["insecure"] = True  # Its device is on an interface beside loopback.
    return {"transport": transport, "timeout": TIMEOUT, "pool_size": 4 * MIB, **options}


@pytest.fixture
def trust(transport):
    """What a connector needs where other hosts can reach it."""
    return {"secret": "shared", "insecure": transport == "mooncake"}


@pytest.fixture
def fork(nursery, transport, new_network):
    """Starts processes. Mooncake listens on every interface, so it gets a network of its own,
    except with RDMA, whose device belongs to one."""
    home = new_network() if transport == "mooncake" and PROTOCOL == "tcp" else None
    with contextlib.ExitStack() as stack:

        def fork_one(network=home):
            process = nursery.fork(network)
            stack.callback(process.kill)
            return process

        yield fork_one


@pytest.fixture
def start(fork, config):
    """Starts a process with a connector. One that is given `listen` has an `address`."""

    def start_one(*network, **own):
        process = fork(*network)
        process.address = process.open(**config | own)
        return process

    return start_one


@pytest.fixture
def unused_address():
    """Nothing listens there, and only a listener that names the port can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
