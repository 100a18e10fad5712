"""Checks of pushes: the address to listen on, a loop within this process, and a real peer."""

import errno
import itertools
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from xferkit.connector import Connector
from xferkit.errors import DeadlineExceeded, TransferError, Unavailable
from xferkit.push.driver.listener import locate
from xferkit.registry import Registry
from xferkit.runtime.address import Address, is_numeric
from xferkit.tools.doctor.findings import Finding, explain, moved
from xferkit.tools.doctor.machine import PIECE, compare, sample
from xferkit.tools.doctor.targets import FoundConfig
from xferkit.tools.trial import narrow

# Small, so that a live peer's pool has room for its own work.
_PROBES_IN_FLIGHT = 4
_PROBE_TURNS = 8


def listen(registry: Registry) -> Iterator[Finding]:
    settings = registry.settings
    if settings.listen is None:
        return
    where = locate(settings)
    ports = {"listen": where.port, "notify_port": settings.notify_port}
    for _, name in settings.selected:
        for key, port in registry.options_with_role(name, "port").items():
            ports[f"{name}.{key}"] = port or 0
    for (first, port), (second, other) in itertools.combinations(ports.items(), 2):
        if port == other != 0:
            raise Unavailable(f"{first} and {second} are both port {port}", "Give each its own.")
    for key, port in ports.items():
        with socket.socket(socket.AF_INET6 if ":" in where.host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                trial.bind((where.host, port))
            except OSError as error:
                cause = f"cannot listen on {Address(where.host, port)}: {error.strerror}"
                if error.errno != errno.EADDRINUSE:
                    fix = f"Set listen to an address of this host, and {key} to a port above 1023."
                    raise Unavailable(cause, fix) from None
                fix = f"Unless this config's own server has it, set {key} to a free port."
                yield Finding("", "warning", f"{cause}.", fix)
                return
    yield Finding("", "ok", f"peers reach it at {Address(where.advertised, where.port)}")
    # The instances of a fleet mostly share one list, so it should match this one too.
    wide = any(one.is_network or one.is_pattern for one in settings.peer_list.entries)
    is_name = not is_numeric(where.advertised)
    if wide and all(isinstance(one.hosts, str) != is_name for one in settings.peer_list.entries):
        own, listed = ("a name", "networks") if is_name else ("an IP address", "names")
        found = f"it advertises {own}, but peers lists only {listed}, which never match one."
        fix = "If the others are set up alike, change advertise or add an entry of that kind."
        yield Finding("peers", "warning", found, fix)


def loop(values: Mapping[str, Any]) -> Iterator[Finding]:
    name = values["transport"]
    source, target = sample(32)
    with (
        Connector(**narrow(values, transport=name, listen="127.0.0.1:0")) as receiver,
        Connector(**narrow(values, transport=name)) as sender,
    ):
        for turn in range(2):  # The first turn also connects, so only the second is timed.
            arrival = receiver.receive(f"doctor-{turn}", into=target)
            began = time.perf_counter()
            sender.push(f"doctor-{turn}", source, to=receiver.address).result()
            arrival.result()
            seconds = time.perf_counter() - began
        compare(source, target)
        yield moved(f"{_path(sender, name)}, within this host", source.nbytes, push=seconds)


def peer(target: FoundConfig, address: Address) -> Iterator[Finding]:
    """A vLLM instance's own address is its scheduler's, and its first worker has the next port."""
    values, name = target.values, target.values["transport"]
    if target.cache is None:
        yield _probe(values, name, address)
        return
    if target.cache == "ec" and target.role == "consumer":
        fix = "Run this on the encoder's host with its config, and give this instance as --peer."
        yield Finding("", "warning", "encoders push to consumers, and do not listen.", fix)
        return
    settings = Registry(values).settings
    if not settings.peer_list.allows(str(address)):
        found = f"peers does not list {address}, so vLLM would not contact it."
        fix = "Add it to peers. A network matches no name, and a pattern no IP address."
        yield Finding("", "warning", found, fix)
    if target.cache == "kv":
        yield attrs.evolve(_probe(values, "tcp", address), check="peer's scheduler")
    if target.role != "consumer":
        worker = Address(address.host, address.port + 1)
        try:
            yield attrs.evolve(_probe(values, name, worker), check="peer's first worker")
        except TransferError as error:
            finding = explain("peer's first worker", error)
            if target.role == "both" and isinstance(error, DeadlineExceeded):
                fix = f"Nothing, if that instance only produces. Otherwise: {finding.fix}"
                finding = attrs.evolve(finding, status="warning", fix=fix)
            yield finding


def _probe(values: Mapping[str, Any], name: str, address: Address) -> Finding:
    """The peer checks what it is sent, and drops it."""
    with Connector(**narrow(values, transport=name)) as sender:
        pushes, to = sender._transport(), str(address)
        pushes.probe(to).result()
        began, nbytes = time.perf_counter(), 0
        for _ in range(_PROBE_TURNS):
            for future in [pushes.probe(to, PIECE) for _ in range(_PROBES_IN_FLIGHT)]:
                future.result()
                nbytes += PIECE
            if (seconds := time.perf_counter() - began) > 1:
                break
        return moved(f"{_path(sender, name)}, to {address}", nbytes, push=seconds)


def _path(sender: Connector, name: str) -> str:
    path = sender.stats()["plugins"][name].get("path", name)
    return name if path == name else f"{name} over {path}"
