"""Servers that refuse writes, and what each policy evicts."""

import pytest
import torch

import xferkit
from tests.plugins import late
from tests.support import eventually

pytestmark = pytest.mark.system
PROGRAMS = ["redis-server", "valkey-server"]
VALUES = {key: torch.full((8,), number) for number, key in enumerate("abc")}


def connect(options, ttl=None):
    return xferkit.Connector(
        storage="redis", redis=options, ttl=ttl, pool_size="16MiB", helpers=False
    )


def become_replica(server, start):
    """Its primary refuses to sync, so it keeps the records that it has."""
    server.admin.replicaof("127.0.0.1", start(password="unknown").port)


def fill_up(server, start):
    server.admin.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)


def lose_disk(server, start):
    (server.folder / "dump.rdb").mkdir()
    server.admin.config_set("save", "3600 1")
    server.admin.bgsave()
    eventually(lambda: server.admin.info()["rdb_last_bgsave_status"] == "err")


def lose_replicas(server, start):
    server.admin.config_set("min-replicas-to-write", 1)


def allow_only_reads(server, start):
    server.admin.execute_command("ACL", "SETUSER", "default", "-@all", "+@read")


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("refuse", "said"),
    [
        (become_replica, "Point url at the primary"),
        (fill_up, "Set the server's maxmemory-policy"),
        (lose_disk, "cannot write to its disk"),
        (lose_replicas, "min-replicas-to-write"),
        (allow_only_reads, "Let this user run"),
    ],
)
def test_a_server_that_refuses_writes_still_serves_loads(start, caplog, program, refuse, said):
    server = start(program=program)
    with connect(server.options, "1h") as running:
        assert all(running.save(VALUES).result().values())
        refuse(server, start)
        with connect(server.options, "1h") as later, connect(server.options) as without_ttl:
            for connector in (running, later, without_ttl):
                caplog.clear()
                for has_saved in (False, True):
                    assert connector.contains(VALUES) == [True] * 3
                    found = connector.load(VALUES).result()
                    assert [found[key][0].item() for key in VALUES] == [0, 1, 2]
                    assert bool(connector.stats()["failures"]) == has_saved
                    assert connector.save({"new": torch.ones(1)}).result() == {"new": False}
                assert said in caplog.text


def test_loads_renew_their_records_again_once_the_server_takes_writes(server, start):
    with connect(server.options, "1h") as connector:
        connector.save({"a": torch.ones(1)}).result()
        (key,) = server.keys()
        server.admin.expire(key, 100)
        lose_replicas(server, start)
        assert connector.load(["a"]).result() and server.admin.ttl(key) <= 100
        server.admin.config_set("min-replicas-to-write", 0)
        eventually(
            lambda: connector.load(["a"]).result() and server.admin.ttl(key) > 3500, timeout=4
        )


@pytest.mark.parametrize("ttl", [None, 3600])
def test_the_warning_comes_just_where_no_record_is_evicted(server, caplog, ttl):
    policies = ["noeviction", "allkeys-lru", "allkeys-lfu", "allkeys-random"]
    policies += ["volatile-lru", "volatile-lfu", "volatile-random", "volatile-ttl"]
    slot = xferkit.Region.allocate(200_000).slot(0, 200_000)
    for policy, limit in [*((one, "6mb") for one in policies), ("allkeys-lru", 0)]:
        server.admin.flushall()
        server.admin.config_set("maxmemory-policy", policy, "maxmemory", limit)
        server.admin.config_resetstat()
        caplog.clear()
        with late.opened("redis", server.options) as storage:
            if ttl:
                storage.expire_after(ttl)
            names = [f"{number:064x}" for number in range(50)]
            saved = [name for name in names if storage.write([name], [slot]) == [None]]
            evicts = not all(storage.contains(saved))
        assert len(saved) > 5 and caplog.text.count("never evicts") == (not evicts), policy
        if not (ttl or evicts):
            assert server.admin.info()["evicted_keys"] == 0, policy


def test_a_policy_for_keys_that_expire_makes_room_among_those_of_others(start):
    server = start("--maxmemory", "6mb", "--maxmemory-policy", "volatile-ttl")
    for number in range(100):
        server.admin.set(number, bytes(100_000), ex=30)
    with connect(server.options) as connector:
        assert connector.save({"a": torch.ones(50_000)}).result() == {"a": True}


def test_a_replica_is_not_blamed_for_settings_that_it_ignores(start, caplog):
    replica = start("--maxmemory", 0, "--replicaof", "127.0.0.1", start().port)
    with late.opened("redis", replica.options):
        assert "never evicts" not in caplog.text
