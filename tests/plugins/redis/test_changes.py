"""Saves and deletes that arrive late, or meet a server that is full or allows little."""

import contextlib
import itertools
import runpy
from pathlib import Path

import pytest

import xferkit
from tests import cloud
from tests.plugins import late
from tests.support import eventually
from tests.vllm.servers import free_port

pytestmark = pytest.mark.system
PROGRAMS = ["redis-server", "valkey-server"]


def lone_node(start, program, *flags):
    """A cluster of one."""
    port = free_port(2)
    flags = ("--cluster-enabled", "yes", "--cluster-port", port + 1, *flags)
    node = start(*flags, "--cluster-announce-ip", "127.0.0.1", program=program, port=port)
    node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: node.admin.cluster("info")["cluster_state"] == "ok", timeout=60)
    return node


@pytest.mark.parametrize("in_cluster", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_late_change_undoes_no_later_one_of_another_connector(start, program, in_cluster):
    server = lone_node(start, program) if in_cluster else start(program=program)
    with contextlib.closing(cloud.Relay(server.port)) as relay:
        if in_cluster:
            server.announce(relay.port)
        options = {"url": f"redis://127.0.0.1:{relay.port}"}
        with (
            late.opened("redis", options | {"timeout": 0.3}) as slow,
            late.opened("redis", options) as other,
        ):
            for step, (early, later) in itertools.product((0, 1), late.ORDERS):
                assert late.change(other, None if early else b"first") == [None]
                relay.stall(late.NAME.encode(), range(step, 99))
                late.overtake(relay, slow, other, early, later)
                assert late.stored(other) == later, (step, early)
    record = f"xferkit:{late.NAME}".encode()
    assert all(server.admin.ttl(key) > 0 for key in server.keys() if key != record)  # noqa: SIM118
    assert server.admin.ttl(record) == -1


def test_the_first_copies_of_commands_that_were_sent_twice_undo_nothing(server):
    """A gateway resets the client, which tries again, and still delivers what it had taken."""
    with (
        contextlib.closing(cloud.Relay(server.port)) as relay,
        late.opened("redis", {"url": f"127.0.0.1:{relay.port}"}) as storage,
    ):
        relay.resets_stalled = True
        relay.stall(late.NAME.encode(), (0, 2))
        assert late.change(storage, b"late") == [None] and len(relay.stalled) == 2
        assert late.change(storage, b"newer") == [None]
        relay.release()
        assert late.stored(storage) == b"newer"


def test_a_late_save_that_lands_amid_a_later_one_does_not_overtake_it(server):
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(contextlib.closing(cloud.Relay(server.port))) for _ in "ab"]
        slow, other = (
            stack.enter_context(late.opened("redis", {"url": f"127.0.0.1:{one.port}", **more}))
            for one, more in zip(relays, [{"timeout": 0.3}, {}], strict=True)
        )
        relays[0].stall(b"RENAME")
        with pytest.raises(ConnectionError):
            late.change(slow, b"late")
        relays[1].meddle = lambda data: relays[0].release() if b"RENAME" in data else None
        assert late.change(other, b"newer") == [None] and not relays[0].stalled
        assert late.stored(other) == b"newer" and len(server.keys()) == 1


@pytest.mark.parametrize(("early", "later"), late.ORDERS)
def test_the_example_plugin_lets_no_late_change_undo_a_later_one(server, early, later):
    folder = Path(__file__).parents[3] / "docs/examples/xferkit-valkey"
    example = runpy.run_path(folder / "xferkit_valkey.py")
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(cloud.Relay(server.port)))
        slow, other = (
            example["ValkeyStorage"](example["Options"](url=url, timeout=timeout))
            for url, timeout in [
                (f"redis://127.0.0.1:{relay.port}", 0.3),
                (server.options["url"], 5),
            ]
        )
        stack.callback(slow.close)
        stack.callback(other.close)
        relay.stall(b"EXEC")
        late.overtake(relay, slow, other, early, later)
        assert late.stored(other) == later


def test_a_save_whose_draft_is_evicted_is_sent_again(server):
    with (
        contextlib.closing(cloud.Relay(server.port)) as relay,
        late.opened("redis", {"url": f"127.0.0.1:{relay.port}"}) as storage,
    ):
        evictions = [1]

        def evict(data):
            if b"RENAME" in data and evictions and evictions.pop():
                server.admin.delete(*server.admin.keys("*:queue:*"))

        relay.meddle = evict
        assert late.change(storage, b"kept") == [None] and not evictions
        evictions += [1] * 10
        assert "maxmemory" in str(late.change(storage, b"lost")[0])
        assert late.stored(storage) == b"kept" and len(server.keys()) == 1


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_full_server_that_never_evicts_still_deletes(start, program, caplog):
    server = start("--maxmemory-policy", "noeviction", program=program)
    with late.opened("redis", server.options) as storage:
        assert late.change(storage, b"first") == [None]
        server.admin.config_set("maxmemory", 1)
        assert "maxmemory" in str(late.change(storage, b"second")[0])
        assert late.change(storage, None) == [None] and server.keys() == []
    assert "scripts" not in caplog.text


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("more", ["", "+eval +time", "+eval +time +rename +persist"])
def test_a_user_who_may_run_no_scripts_saves_with_a_warning(start, program, more, caplog):
    server = start(program=program)
    rules = f"on >word ~xferkit:* +ping +exists +get +set +del {more}"
    server.admin.execute_command("ACL", "SETUSER", "kv", *rules.split())
    with late.opened("redis", {"url": f"redis://kv:word@127.0.0.1:{server.port}"}) as storage:
        for value in (b"first", b"second", None):
            assert late.change(storage, value) == [None] and late.stored(storage) == value
    assert server.keys() == []
    assert caplog.text.count("cannot run its scripts") == (0 if "persist" in more else 1)


def test_the_databases_of_a_valkey_cluster_are_kept_apart(start):
    node = lone_node(start, "valkey-server", "--cluster-databases", 4)
    url = node.options["url"]
    with (
        late.opened("redis", {"url": url}) as zero,
        late.opened("redis", {"url": f"{url}/1"}) as one,
        late.opened("redis", {"url": f"{url}?db=2"}) as two,
    ):
        assert late.change(one, b"one") == late.change(two, b"two") == [None]
        node.admin.client_kill_filter(_type="normal")
        assert [late.stored(each) for each in (zero, one, two)] == [None, b"one", b"two"]
        assert [sum(map(len, each.pages())) for each in (zero, one, two)] == [0, 1, 1]
        assert late.change(one, None) == [None] and late.stored(two) == b"two"


def test_what_a_cluster_cannot_honour_is_refused(start):
    node = lone_node(start, "redis-server")
    url = node.options["url"]
    for options, said in [
        ({"url": f"{url}/1"}, "keep deployments apart by prefix"),
        ({"url": f"{url}?health_check_interval=5"}, "no effect in a cluster"),
        ({"url": url, "prefix": "a}"}, "only around a hash tag"),
    ]:
        with pytest.raises(xferkit.XferkitError, match=said):
            xferkit.open_plugin("storage", "redis", options)
    with late.opened("redis", {"url": f"{url}/0", "prefix": "{a}:"}) as storage:
        assert late.change(storage, b"kept") == [None] and late.stored(storage) == b"kept"
