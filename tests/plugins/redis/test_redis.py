"""Storage "redis" against real Redis and Valkey servers."""

import contextlib
import json
import logging
import secrets
import signal
import socket
import subprocess

import pytest
import torch

import xferkit
import xferkit_conformance as conformance
from tests import cloud
from tests.conformance.outcomes import FAULTS, USES, assert_conforms
from tests.services import benchmark_cases
from tests.support import eventually, pattern, same
from tests.tools.cache import tenants
from tests.vllm.servers import free_port

system = pytest.mark.system
VALUES = {f"key {size}": pattern((size,), torch.uint8, size) for size in (1, 70_000, 9 << 20)}
MANY = {f"small {number}": torch.full((100,), number) for number in range(200)}
PASSWORD = "p@ss/w#rd hunter2"


@pytest.fixture
def cluster(start):
    nodes = []
    for _ in range(3):
        port = free_port(2)
        nodes.append(start("--cluster-enabled", "yes", "--cluster-port", port + 1, port=port))
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    create = ["redis-cli", "--cluster", "create", *addresses, "--cluster-yes"]
    subprocess.run(create, check=True, capture_output=True, timeout=120)
    for node in nodes:
        eventually(lambda: node.admin.cluster("info")["cluster_state"] == "ok", timeout=60)  # noqa: B023
    return nodes


def connect(options, **more):
    return xferkit.Connector(storage="redis", redis=options, pool_size="64MiB", **more)


def round_trip(connector, values=VALUES):
    assert all(connector.save(values).result().values())
    assert_loads(connector, values)


def assert_loads(connector, values=VALUES):
    found = connector.load(values).result()
    assert found.keys() == values.keys() and all(same(found[k], values[k]) for k in values)


@system
@pytest.mark.timeout(900)
def test_it_conforms_and_leaves_a_live_server_as_it_was(server):
    with connect(server.options) as live:
        round_trip(live)
        before = server.keys()
        assert len(before) == 5 and live.stats()["plugins"]["redis"]["helper_pid"]
        assert_conforms(conformance.run("redis", server.options), [*FAULTS, *USES, "storage.touch"])
        assert server.keys() == before
        assert_loads(live)


@system
def test_valkey_works_alike_and_so_does_a_socket(start):
    server = start("--unixsocket", "s", program="valkey-server")
    for url in (f"valkey://127.0.0.1:{server.port}/3", f"127.0.0.1:{server.port}"):
        with connect({"url": url}) as connector:
            assert connector.contains(VALUES) == [False] * 3
            round_trip(connector)
    with contextlib.chdir(server.folder), connect({"url": "unix:///proc/self/cwd/s"}) as connector:
        assert_loads(connector)


@system
def test_a_cluster_is_found_from_one_node_and_followed_as_slots_move(cluster):
    first, second, third = cluster
    rules = ["storage.exact-bytes", "storage.order", "storage.large-batch", "storage.threads"]
    rules += ["storage.listing-under-deletes", "storage.read-starts", "storage.expiry"]
    assert_conforms(conformance.run("redis", first.options, only=[*rules, "storage.no-leaks"]))
    with connect(first.options, tier_rest=0.2) as connector:
        round_trip(connector, VALUES | MANY)
        assert connector.stats()["plugins"]["redis"]["mode"] == "cluster"
        assert all(node.keys() for node in cluster)
        ids = [node.admin.execute_command("CLUSTER", "MYID").decode() for node in cluster]
        before = len(first.keys())
        move = ["redis-cli", "--cluster", "reshard", f"127.0.0.1:{first.port}", "--cluster-yes"]
        move += ["--cluster-from", ids[0], "--cluster-to", ids[1], "--cluster-slots", "400"]
        with subprocess.Popen(move, stdout=subprocess.DEVNULL) as moving:
            while moving.poll() is None:
                assert_loads(connector, MANY)
        assert_loads(connector, VALUES | MANY)
        assert len(first.keys()) < before and connector.stats()["failures"] == 0
        third.close()
        found = connector.load(MANY).result()
        assert len(found) < len(MANY) and all(same(found[key], MANY[key]) for key in found)
        third.start()
        eventually(lambda: all(connector.save(MANY).result().values()), timeout=60)
        assert second.keys()


@system
@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_purge_takes_only_records_under_its_own_prefix(start, cli, tmp_path, program):
    server = start(program=program)
    others = [b"a1:" + b"0" * 64, b"a[1]*:other:" + b"0" * 64, b"a[1]*:\xff"]
    server.admin.mset(dict.fromkeys(others, "kept"))
    options = server.options | {"prefix": "a[1]*:"}
    path = tenants.write_config(tmp_path / "c.json", storage="redis", redis=options)
    tenants.check_info_and_purges(cli, path)
    assert server.keys() == sorted(others)


@system
def test_ttl_is_renewed_by_a_load_and_reaches_records_from_before_it_was_set(server):
    with connect(server.options, ttl="1h") as connector:
        round_trip(connector, {"a": torch.ones(3)})
        (key,) = server.keys()
        assert 3500 < server.admin.ttl(key) <= 3600
        server.admin.expire(key, 100)
        assert_loads(connector, {"a": torch.ones(3)})
        assert server.admin.ttl(key) > 3500
    server.admin.persist(key)
    with connect(server.options, ttl=1):
        eventually(lambda: not server.keys())


@system
@pytest.mark.parametrize("ttl", [None, 3600])
def test_a_hit_in_memory_is_a_use_for_the_server(server, shm_path, ttl):
    memory = {"directory": shm_path, "capacity": "16MiB"}
    tiers = {"storage": ["memory", "redis"], "memory": memory, "redis": server.options}
    with xferkit.Connector(**tiers, ttl=ttl, helpers=False) as connector:
        connector.save({"hot": torch.ones(8), "cold": torch.ones(8)}).result()
        by_name = {key[-64:].decode(): key for key in server.keys()}  # noqa: SIM118
        hot, cold = (by_name[connector.record_name(key)] for key in ("hot", "cold"))

        def is_fresher():
            assert connector.load(["hot"]).result()
            if ttl:
                return server.admin.pttl(hot) > server.admin.pttl(cold) + 200
            return server.admin.object("idletime", hot) + 1 < server.admin.object("idletime", cold)

        eventually(is_fresher)


@system
def test_tls_with_a_password_and_a_client_certificate(start, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    files, port = cloud.certificates(tmp_path), free_port(2)
    flags = ["--tls-port", port + 1, "--tls-ca-cert-file", files["ca_file"]]
    flags += ["--tls-cert-file", files["cert_file"], "--tls-key-file", files["key_file"]]
    server = start(*flags, password=PASSWORD, port=port)
    options = {"url": f"rediss://127.0.0.1:{port + 1}", "password": PASSWORD, **files}
    for change, said in [
        ({"ca_file": None}, "certificate verify failed.*Set ca_file"),
        ({"password": None}, "Set the right user and password"),
        ({"password": "wrong-hunter2"}, "Set the right user and password"),
        ({"url": f"redis://127.0.0.1:{port + 1}", **dict.fromkeys(files)}, "TLS needs rediss"),
    ]:
        with pytest.raises(xferkit.Unavailable, match=said) as caught:
            connect(options | change)
        assert "hunter2" not in str(caught.value)
    with connect({"url": f"redis://:p%40ss%2Fw%23rd%20hunter2@127.0.0.1:{port}"}) as plain:
        round_trip(plain)
    with connect(options) as connector:
        assert_loads(connector)
        server.admin.config_set("requirepass", "changed")
        server.admin.client_kill_filter(_type="normal")
        assert connector.load(VALUES).result() == {}
        assert "Set the right user and password" in caplog.text
        assert "hunter2" not in caplog.text + str(connector.stats())


@system
def test_a_server_that_quotes_a_refused_password_does_not_get_it_shown(start):
    server = start("--rename-command", "AUTH", "")
    with pytest.raises(xferkit.Unavailable, match="unknown command") as caught:
        connect(server.options | {"password": "hunter2" * 30})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"url": "redis://:hunter2@127.0.0.1:PORT"}, "refused. Check that the server is up"),
        ({"url": "redis://:hunter2/x@127.0.0.1:PORT"}, "into the option password"),
        ({"url": "redis://hunter2:1#x@127.0.0.1:PORT"}, "into the option password"),
        ({"url": "http://:hunter2@127.0.0.1:PORT"}, "url must look like"),
        ({"url": "redis://127.0.0.1:PORT/first"}, "url must look like"),
        ({"url": "redis://127.0.0.1:PORT?pasword=hunter2"}, "does not take"),
        ({"url": "redis://127.0.0.1:PORT?ssl=true"}, "Start it with rediss://"),
        ({"url": "redis://127.0.0.1:PORT/1?db=2"}, r"has \?db, which the rest"),
        ({"url": "redis://127.0.0.1:PORT?db=1&db=2"}, "twice, or with no value"),
        ({"url": "redis://127.0.0.1:PORT?db="}, "twice, or with no value"),
        ({"url": "redis://127.0.0.1:PORT?socket_timeout=1"}, "the option timeout"),
        ({"url": "redis://127.0.0.1:PORT#/1"}, "url must look like"),
        ({"url": "unix://folder/no-such.sock"}, "url must look like"),
        ({"url": "redis://:${UNSET_HERE}@127.0.0.1:PORT"}, "UNSET_HERE, which is not set"),
        ({"url": "redis://127.0.0.1:PORT", "ca_file": "ca.pem"}, "Start it with rediss://"),
        ({"url": "rediss://127.0.0.1:PORT", "ca_file": "/no/ca.pem"}, "is not a file"),
    ],
)
def test_bad_input_gets_its_cause_and_fix_and_shows_no_password(options, said):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = options["url"].replace("PORT", str(unheard.getsockname()[1]))
        with pytest.raises(xferkit.XferkitError, match=said) as caught:
            connect(options | {"url": url})
    assert "hunter2" not in str(caught.value)


@system
def test_a_full_server_that_never_evicts_is_warned_of_and_still_read(start, caplog):
    server = start("--maxmemory", "30mb", "--maxmemory-policy", "noeviction")
    with connect(server.options) as connector:
        assert "never evicts these records" in caplog.text
        round_trip(connector)
        server.admin.config_set("maxmemory", "5mb")
        assert connector.save({"new": torch.ones(1)}).result() == {"new": False}
        assert "Set the server's maxmemory-policy" in caplog.text
        assert_loads(connector)


@system
def test_a_replica_gives_hits_and_refuses_saves_with_the_cause(start, caplog):
    primary = start("--repl-diskless-sync-delay", 0)
    replica = start("--replicaof", "127.0.0.1", primary.port)
    with connect(primary.options) as writer, connect(replica.options) as reader:
        round_trip(writer)
        eventually(lambda: reader.contains(VALUES) == [True] * 3 and len(replica.keys()) == 5)
        assert reader.save({"new": torch.ones(1)}).result() == {"new": False}
        assert "Point url at the primary" in caplog.text
        assert_loads(reader)


@system
def test_a_busy_server_or_a_broken_reply_is_a_miss_and_never_another_keys_bytes(server):
    with (
        contextlib.closing(cloud.Relay(server.port)) as relay,
        connect({"url": f"redis://127.0.0.1:{relay.port}"}, tier_rest=0.05) as connector,
    ):
        round_trip(connector, VALUES | MANY)
        for fault in (30_000, b"-LOADING Redis is loading the dataset in memory\r\n" * 300):
            relay.meddle = lambda data, fault=fault: fault if b"\nGET\r" in data else None
            into = {key: torch.zeros_like(value) for key, value in (VALUES | MANY).items()}
            found = connector.load(into, into).result()
            assert "key 70000" not in found
            assert all(same(found[key], (VALUES | MANY)[key]) for key in found)
            assert not connector.stats()["plugins"]["redis"]["corrupt"]
            relay.meddle = lambda data: None
            eventually(lambda: connector.load(["key 1"]).result())
            assert_loads(connector, VALUES | MANY)


@system
@pytest.mark.parametrize("method", ["contains", "read", "write", "delete"])
def test_all_the_commands_of_a_call_are_sent_before_any_reply_has_come(server, method):
    names = [secrets.token_hex(32) for _ in range(1000)]
    slots = (
        [[xferkit.Region.allocate(4096).slot(0, 8)] * 1000] if method in ("read", "write") else []
    )
    with contextlib.closing(cloud.Relay(server.port)) as relay:
        options = {"url": f"redis://127.0.0.1:{relay.port}", "timeout": 60}
        with contextlib.closing(xferkit.open_plugin("storage", "redis", options)) as storage:
            relay.hold_until = names[-1].encode()
            results = getattr(storage, method)(names, *slots)
    assert len(results) == 1000 and not any(results)


@system
def test_the_doctor_and_the_benchmark_run_and_leave_nothing(server, cli, tmp_path, capsys):
    (tmp_path / "c.json").write_text(json.dumps({"storage": "redis", "redis": server.options}))
    status, out, _ = cli("doctor", "--config", "c.json")
    assert status == 0 and f"server 127.0.0.1:{server.port}" in out
    assert len(benchmark_cases(capsys, "redis", "--config=c.json")) == 3
    assert server.keys() == []


@system
@pytest.mark.parametrize("command", ["set", "get"])
def test_the_doctor_gives_the_fix_for_a_command_that_the_user_may_not_run(server, cli, command):
    server.admin.execute_command("ACL", "SETUSER", "default", f"-{command}")
    config = {"storage": "redis", "redis": server.options, "helpers": False, "pool_size": "16MiB"}
    status, out, _ = cli("doctor", "--config", json.dumps(config), "--json")
    check = json.loads(out)["checks"][-1]
    assert status == 1 and f"'{command}' command" in check["found"]
    assert check["fix"].startswith("Let this user run the commands")


@system
def test_a_frozen_server_is_tried_again_without_a_caller_and_gives_hits_once_it_thaws(server):
    with connect(server.options | {"timeout": 1}, tier_rest=0.1) as connector:
        round_trip(connector)
        server.process.send_signal(signal.SIGSTOP)
        assert connector.contains(VALUES) == [False] * 3
        eventually(lambda: connector.stats()["plugins"]["redis"]["failures"] > 2)
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: connector.stats()["plugins"]["redis"]["up"])
        assert_loads(connector)


@system
def test_killing_the_server_costs_only_hits(server):
    with connect(server.options, tier_rest=0.1) as connector:
        round_trip(connector)
        server.close()
        assert connector.load(VALUES).result() == {}
        assert connector.contains(VALUES) == [False] * 3
        assert not any(connector.save({"new": torch.ones(1)}).result().values())
        server.start()
        eventually(lambda: connector.save({"new": torch.ones(1)}).result()["new"])
        round_trip(connector)
