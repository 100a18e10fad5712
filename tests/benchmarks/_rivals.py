"""What pushes are compared with: NIXL, Mooncake's engine, sockets and pyzmq, each used bare."""

import importlib.util
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zmq

from xferkit.errors import TransferError
from xferkit.tools.bench.generic.pages import PAGE_BYTES, Pages
from xferkit.tools.bench.generic.transport import SMALL_BYTES, SMALL_TURNS
from xferkit.tools.bench.harness import median_time

_NIXL = ("nixl_cu12._api", "nixl_cu13._api", "nixl._api")
# Half of what Mooncake can have in flight to one peer.
_MOONCAKE_BATCH = 1024
_PAGES_A_CALL = 128


def _addresses(pages: Pages) -> Any:
    return pages.region.address + pages.numbers * PAGE_BYTES


def nixl_module() -> str | None:
    found = (name for name in _NIXL if importlib.util.find_spec(name.partition(".")[0]))
    return next(found, None)


def _nixl_agent(name: str, pages: Pages, over_tcp: bool) -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    if over_tcp:
        # Beside a GPU, NIXL does not start without `cuda_copy`.
        os.environ.update(UCX_TLS="tcp,cuda_copy", UCX_NET_DEVICES="lo")
    api = importlib.import_module(nixl_module() or _NIXL[0])
    agent = api.nixl_agent(name, api.nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(pages.region.address, pages.region.nbytes, 0, "")], "DRAM")
    return agent


class NixlTarget(Pages):
    def __init__(self, size: int, over_tcp: bool) -> None:
        super().__init__(size, source=False)
        self._agent = _nixl_agent("target", self, over_tcp)

    def describe(self) -> object:
        return self._agent.get_agent_metadata(), _addresses(self)


class NixlWriter(Pages):
    """Its descriptor lists are prepared beforehand, as vLLM's connector prepares them."""

    def __init__(self, peer: Any, size: int, over_tcp: bool) -> None:
        metadata, addresses = peer
        super().__init__(size, source=True)
        self._agent = agent = _nixl_agent("writer", self, over_tcp)
        sides = {"NIXL_INIT_AGENT": _addresses(self), agent.add_remote_agent(metadata): addresses}
        self._lists = [
            agent.prep_xfer_dlist(name, [(at, PAGE_BYTES, 0) for at in side.tolist()], "DRAM")
            for name, side in sides.items()
        ]

    def send(self) -> tuple[float, int]:
        agent, (ours, theirs) = self._agent, self._lists
        indices = np.arange(len(self.numbers), dtype=np.int32)
        began = time.perf_counter()
        handle = agent.make_prepped_xfer("WRITE", ours, indices, theirs, indices)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        seconds = time.perf_counter() - began
        agent.release_xfer_handle(handle)
        return seconds, self.sent_digest


def _mooncake_engine(pages: Pages, protocol: str, device: str) -> Any:
    os.environ["MC_FORCE_TCP" if protocol == "tcp" else "MC_FORCE_HCA"] = "1"
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
    engine = importlib.import_module("mooncake.engine").TransferEngine()
    status = engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, device)
    if status or engine.register_memory(pages.region.address, pages.region.nbytes):
        raise TransferError("Mooncake's engine did not start")
    return engine


class MooncakeTarget(Pages):
    def __init__(self, size: int, protocol: str, device: str) -> None:
        super().__init__(size, source=False)
        self._engine = _mooncake_engine(self, protocol, device)

    def describe(self) -> object:
        return f"127.0.0.1:{self._engine.get_rpc_port()}", _addresses(self).tolist()


class MooncakeWriter(Pages):
    def __init__(self, peer: Any, size: int, protocol: str, device: str) -> None:
        super().__init__(size, source=True)
        self._name, self._theirs = peer
        self._engine = _mooncake_engine(self, protocol, device)

    def send(self) -> tuple[float, int]:
        ours = _addresses(self).tolist()
        began = time.perf_counter()
        for at in range(0, len(ours), _MOONCAKE_BATCH):
            sources, targets = (side[at : at + _MOONCAKE_BATCH] for side in (ours, self._theirs))
            sizes = [PAGE_BYTES] * len(sources)
            if self._engine.batch_transfer_sync_write(self._name, sources, targets, sizes):
                raise TransferError("Mooncake's write failed")
        return time.perf_counter() - began, self.sent_digest


class SocketTarget(Pages):
    """Reads straight into the pages, on several connections, and checks nothing."""

    def __init__(self, size: int, streams: int) -> None:
        super().__init__(size, source=False)
        self._server = socket.create_server(("127.0.0.1", 0))
        self._shares = _shares(self, streams)
        for _ in range(streams):
            threading.Thread(target=self._serve, daemon=True).start()

    def describe(self) -> object:
        return self._server.getsockname()

    def _serve(self) -> None:
        stream, _ = self._server.accept()
        while number := stream.recv(1):
            for views in self._shares[number[0]]:
                stream.recvmsg_into(views, 0, socket.MSG_WAITALL)
            stream.sendall(b"!")


class SocketWriter(Pages):
    def __init__(self, address: tuple[str, int], size: int, streams: int) -> None:
        super().__init__(size, source=True)
        self._shares = _shares(self, streams)
        self._streams = [socket.create_connection(address) for _ in range(streams)]
        for stream in self._streams:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._threads = ThreadPoolExecutor(streams)

    def send(self) -> tuple[float, int]:
        numbers = range(len(self._streams))
        return median_time(lambda: list(self._threads.map(self._write, numbers))), self.sent_digest

    def _write(self, number: int) -> None:
        stream = self._streams[number]
        stream.sendall(bytes([number]))
        for views in self._shares[number]:
            stream.sendmsg(views)
        stream.recv(1)


def _shares(pages: Pages, streams: int) -> list[list[list[memoryview]]]:
    """For each stream, the pages of each of its system calls."""
    views = [pages.region.slot(n * PAGE_BYTES, PAGE_BYTES).view for n in pages.numbers.tolist()]
    calls = [views[at : at + _PAGES_A_CALL] for at in range(0, len(views), _PAGES_A_CALL)]
    return [calls[number::streams] for number in range(streams)]


class ZmqAnswerer:
    def __init__(self, round_trips: int) -> None:
        self._socket: Any = zmq.Context.instance().socket(zmq.REP)
        self._port: int = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._heard = 0
        threading.Thread(target=self._answer, daemon=True).start()

    def describe(self) -> object:
        return self._port

    def prepare(self) -> None:
        self._heard = 0

    def digest(self) -> int:
        return self._heard

    def _answer(self) -> None:
        while True:
            size = len(self._socket.recv())
            self._heard += size
            self._socket.send(bytes(64))


class ZmqAsker:
    """Blocking round trips of short messages, one of which carries the payload."""

    def __init__(self, port: int, round_trips: int) -> None:
        self._socket: Any = zmq.Context.instance().socket(zmq.REQ)
        self._socket.connect(f"tcp://127.0.0.1:{port}")
        self._messages = [bytes(SMALL_BYTES), *[bytes(64)] * (round_trips - 1)]

    def send(self) -> tuple[float, int]:
        return median_time(self._ask, SMALL_TURNS), SMALL_TURNS * sum(map(len, self._messages))

    def _ask(self) -> None:
        for message in self._messages:
            self._socket.send(message)
            self._socket.recv()
