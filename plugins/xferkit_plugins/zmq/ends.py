"""The two ends of a connection. Each follows libzmq's events to add what libzmq lacks."""

import contextlib
import os
import resource
import socket
import stat
import uuid
import weakref
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from xferkit import MAX_MESSAGE_BYTES, Address
from xferkit_plugins.zmq.curve import CurveKeys
from xferkit_plugins.zmq.sockets import PART_BYTES, Options, Reader, Socket

MAX_CONNECTIONS = 4096
# Connections that are still in their handshake. libzmq keeps up to 32 KiB for each.
MAX_STRANGERS = 512
HANDSHAKE_SECONDS = 10
# The kernel doubles its pause between repeats, up to two minutes. So a connection that makes no
# progress for this long is made anew, or a peer would be missed for long after it is back.
_STUCK_MILLISECONDS = 5000
# A listener with another secret hangs up without a word. So does one that dies, but only once.
_HANG_UPS_FOR_REFUSAL = 3
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_CURVE_OVERHEAD_BYTES = 33
_OPTIONS: Options = {
    zmq.MAXMSGSIZE: PART_BYTES + _CURVE_OVERHEAD_BYTES,
    zmq.RCVHWM: 256,
    zmq.SNDHWM: 4096,
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
}

Send = Callable[[bytes], None]
OnRequest = Callable[[bytes, Send], None]


class ZmqListener:
    """It lasts until its reader is closed.

    libzmq does not limit connections, and does not say which have passed the handshake. So each
    counts as a stranger's until it brings an empty message, which a channel sends as it connects.
    """

    def __init__(
        self, reader: Reader, keys: CurveKeys | None, host: str, port: int, on_request: OnRequest
    ) -> None:
        family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        dual = host == "::" and socket.has_dualstack_ipv6()
        self._on_request = on_request
        # The descriptors of the accepted connections, oldest first. libzmq owns them.
        self._strangers: dict[int, None] = {}
        self._peers: dict[int, None] = {}
        with socket.create_server(where, family=family, backlog=1024, dualstack_ipv6=dual) as door:
            door.setblocking(False)
            self.port: int = door.getsockname()[1]
            self._listening = door.fileno()
            options = _OPTIONS | {
                zmq.USE_FD: self._listening,
                zmq.HANDSHAKE_IVL: int(HANDSHAKE_SECONDS * 1000),
                zmq.TCP_MAXRT: _STUCK_MILLISECONDS,
            }
            if keys:
                keys.check_clients(reader)
                options |= keys.server_options
            self._router = reader.open(zmq.ROUTER, options, self._on_message)
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
            self._events = _follow(reader, self._router, events, self._on_event)
            self._router.call(zmq.Socket.bind, f"tcp://{Address(host, self.port)}")
            door.detach()
        _listeners.add(self)

    def close_in_child(self) -> None:
        """A forked child that outlived its parent would keep the port, and the peers waiting."""
        for descriptor in (self._listening, *self._strangers, *self._peers):
            if not self._router.closed and (copy := self._copy(descriptor)):
                copy.close()
                os.close(descriptor)

    def _on_message(self, parts: list[zmq.Frame]) -> None:
        route, message = parts[0].bytes, _join(parts[1:])

        def reply(message: bytes) -> None:
            self._router.send(message, route)

        if not message:
            self._admit(parts[1].get(zmq.SRCFD))
        elif len(message) <= MAX_MESSAGE_BYTES:
            self._on_request(message, reply)

    def _on_event(self, event: int, descriptor: int) -> None:
        self._strangers.pop(descriptor, None)
        self._peers.pop(descriptor, None)
        if event == zmq.EVENT_ACCEPTED:
            self._strangers[descriptor] = None
            self._cut_oldest(self._strangers, min(MAX_STRANGERS, _descriptor_limit() // 8))

    def _admit(self, descriptor: int) -> None:
        self._events.read()  # The news that it was accepted may still be waiting.
        if descriptor in self._strangers:
            self._peers[descriptor] = self._strangers.pop(descriptor)
            self._cut_oldest(self._peers, min(MAX_CONNECTIONS, _descriptor_limit() // 4))

    def _cut_oldest(self, connections: dict[int, None], limit: int) -> None:
        while len(connections) > limit:
            oldest = next(iter(connections))
            del connections[oldest]
            if copy := self._copy(oldest):
                with copy, contextlib.suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)

    def _copy(self, descriptor: int) -> socket.socket | None:
        """None if libzmq has closed it meanwhile, so that its number may mean something else."""
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                copy = socket.socket(fileno=os.dup(descriptor))
                is_tcp = copy.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and copy.getsockname()[1] == self.port:
                    return copy
                copy.close()
        return None


class ZmqChannel:
    """An empty reply says that the listener has refused its handshake."""

    def __init__(
        self, reader: Reader, keys: CurveKeys | None, host: str, port: int, on_reply: Send
    ) -> None:
        options = _OPTIONS | {
            zmq.IPV6: ":" in host,
            zmq.RECONNECT_IVL: 25,
            zmq.CONNECT_TIMEOUT: _STUCK_MILLISECONDS,
            zmq.TCP_MAXRT: _STUCK_MILLISECONDS,
            zmq.HANDSHAKE_IVL: 0,  # A listener that is frozen has not refused.
        }
        if keys:
            options |= keys.client_options
        self._endpoint = f"tcp://{Address(host, port)}"
        self._on_reply = on_reply
        self._hang_ups = 0
        self._refused = False
        with contextlib.ExitStack() as stack:
            self._dealer = reader.open(zmq.DEALER, options, self._on_message)
            stack.callback(self._dealer.close)
            self._events = _follow(reader, self._dealer, _HANDSHAKE_EVENTS, self._on_event)
            stack.callback(self.close)
            self._dealer.call(zmq.Socket.connect, self._endpoint)
            stack.pop_all()

    def send(self, message: bytes) -> None:
        # libzmq gives up after a breach of protocol, but may go on queueing what is sent.
        if self._refused or not self._dealer.send(message):
            self._refused = False
            with contextlib.suppress(OSError):
                self._dealer.call(zmq.Socket.disconnect, self._endpoint)
            self._dealer.call(zmq.Socket.connect, self._endpoint)
            self._dealer.send(message)

    def close(self) -> None:
        self._dealer.close()
        self._events.close()

    def _on_message(self, parts: list[zmq.Frame]) -> None:
        if 0 < len(reply := _join(parts)) <= MAX_MESSAGE_BYTES:
            self._on_reply(reply)

    def _on_event(self, event: int, _: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups, self._refused = 0, False
            self._dealer.send_parts([b""])
        elif event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._hang_ups += 1
            if self._hang_ups >= _HANG_UPS_FOR_REFUSAL:
                self._report_refusal()
        else:
            self._report_refusal()

    def _report_refusal(self) -> None:
        self._refused = True
        self._on_reply(b"")


def _follow(
    reader: Reader, source: Socket, events: int, on_event: Callable[[int, int], None]
) -> Socket:
    """Calls `on_event(event, value)` until the socket that it gives is closed."""

    def on_message(parts: list[zmq.Frame]) -> None:
        event = parse_monitor_message([part.bytes for part in parts])
        on_event(event["event"], event["value"])

    address = f"inproc://events-{uuid.uuid4()}"
    source.call(zmq.Socket.monitor, address, events)
    # Its queue has no limit, since a full one would block libzmq's thread.
    receiver = reader.open(zmq.PAIR, {zmq.RCVHWM: 0}, on_message)
    receiver.call(zmq.Socket.connect, address)
    return receiver


def _join(parts: list[zmq.Frame]) -> bytes:
    return b"".join([part.bytes for part in parts])


def _descriptor_limit() -> int:
    """A port's connections must leave the process enough of these for its other work."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _leave_ports_to_parent() -> None:
    for listener in list(_listeners):
        listener.close_in_child()
    _listeners.clear()


_listeners: weakref.WeakSet[ZmqListener] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_ports_to_parent)
