"""Wrong settings and arguments get an error that names the fix, and cost nothing."""

import socket
import threading

import pytest
import torch

from tests.push.party import PATIENCE
from tests.support import eventually, pattern, same
from xferkit import ConfigError, InputError, TransferError, Unavailable

VALUE = pattern((8,))


@pytest.mark.parametrize("key", ["listen", "notify_port", "tcp.port"])
def test_a_busy_port_fails_at_once_names_its_setting_and_leaves_nothing(connect, key):
    before = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        values = {"listen": f"127.0.0.1:{port}", "notify_port": port, "tcp": {"port": port}}
        name = key.partition(".")[0]
        with pytest.raises(Unavailable, match=f"{port}: Address already in use.* {key} to a free"):
            connect(**{"listen": "127.0.0.1:0", name: values[name]})
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "listen", ["7400", "127.0.0.1", "::1:7400", "127.0.0.1:65536", "tcp://127.0.0.1:1", "[x]:1", ""]
)
def test_a_malformed_listen_shows_the_form(connect, listen):
    with pytest.raises(ConfigError, match="listen must be HOST:PORT"):
        connect(listen=listen)


def test_a_name_that_does_not_resolve_is_named(tx, connect, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(ConfigError, match="cannot resolve 'nowhere'"):
        connect(listen="nowhere:1")
    with pytest.raises(TransferError, match="nowhere:1 cannot be resolved"):
        tx.push("id", VALUE, to="nowhere:1").result(PATIENCE)
    eventually(lambda: tx.stats()["peers"] == 0)


def test_a_slow_name_server_blocks_neither_the_caller_nor_another_push(tx, rx, monkeypatch):
    answer, resolve = threading.Event(), socket.getaddrinfo

    def slow(host, *arguments, **keywords):
        if host == "slow":
            answer.wait(PATIENCE)
        return resolve("127.0.0.1", *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    future = tx.push("slow", VALUE, to=rx.address.replace("127.0.0.1", "slow"))
    tx.push("quick", VALUE, to=rx.address).result(PATIENCE)
    assert not future.done()
    answer.set()
    future.result(PATIENCE)


def test_bad_arguments_are_refused_and_the_connectors_go_on(tx, rx):
    to = rx.address
    mistakes = {
        "an id must be a str": lambda: tx.push(7, VALUE, to=to),
        "up to 1024 bytes": lambda: tx.push("é" * 513, VALUE, to=to),
        "not valid UTF-8": lambda: rx.receive("\ud800"),
        "Pass a torch.Tensor": lambda: tx.push("id", [1.0], to=to),
        "Pass a dense tensor": lambda: tx.push("id", torch.eye(2).to_sparse(), to=to),
        "receiver's address.*'localhost'": lambda: tx.push("id", VALUE, to="localhost"),
        "receiver's address.*:0'": lambda: tx.push("id", VALUE, to="127.0.0.1:0"),
        "receiver's address.*None": lambda: tx.push("id", VALUE, to=None),
        "at least one address": lambda: tx.push("id", VALUE, to=[]),
        "each address once": lambda: tx.push("id", VALUE, to=[to, to]),
        "request must be a str": lambda: tx.push("id", VALUE, to=to, request=1),
        "exceeds the limit": lambda: tx.reserve("id", [2**40, 2**40], torch.uint8, to=to),
        "negative": lambda: tx.reserve("id", [-1], torch.uint8, to=to),
        "whole numbers": lambda: tx.reserve("id", [1.5], torch.uint8, to=to),
        "must be a torch.dtype": lambda: tx.reserve("id", [1], "uint8", to=to),
        "can be written": lambda: rx.receive("id", torch.zeros(1).expand(8)),
        "timeout must be above 0": lambda: rx.receive("id", timeout=float("nan")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
    with pytest.raises(ConfigError, match="Set listen"):
        tx.receive("id")
    tx.push("id", VALUE, to=to)
    assert same(rx.receive("id").result(PATIENCE), VALUE)


@pytest.mark.parametrize("id", ["", "../x\n\0%s", "鍵" * 341])
def test_any_text_is_an_id(tx, rx, id):
    tx.push(id, VALUE, to=rx.address)
    assert same(rx.receive(id).result(PATIENCE), VALUE)


def test_a_receiver_with_another_transport_is_named(connect, rx):
    with pytest.raises(TransferError, match="uses transport 'tcp', and this connector uses 'shm'"):
        connect(transport="shm").push("id", VALUE, to=rx.address).result(PATIENCE)
