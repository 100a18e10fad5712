"""Each alert of docs/alerts.yml fires on its fault, and no other does.

Real connectors meet real faults, and the exporter is scraped after each round of traffic.
Prometheus's rule engine then takes each round for a minute, so the rules run as they are shipped.
tests/vllm/test_alerts.py has the faults that need a scheduler.
"""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.request

import prometheus_client
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

import xferkit
from tests import cloud
from tests.docs.exporter import RULES, Endpoint, check_alerts
from tests.plugins.test_file import mounted
from tests.support import eventually, pattern
from tests.vllm.servers import free_port
from xferkit.tools.proxy.server import Proxy

pytestmark = pytest.mark.system

VALUE = pattern((8192,))
MINUTES = 10
REST = 0.02
QUICK = {"pool_size": "8MiB", "helpers": False, "tier_rest": REST}
PUSHING = {"transport": "tcp", "listen": "127.0.0.1:0"}


class Instance:
    def __init__(self, connector, config, folder):
        self.connector, self.endpoint = connector, Endpoint(config, connector.stats)
        self._folder, self._scrapes, self._keys = folder, [self.endpoint.text()], 0

    def new_key(self):
        self._keys += 1
        return str(self._keys)

    def traffic(self):
        """As a request: a lookup, a load of an earlier key, and a save."""
        self.connector.contains([key := self.new_key()])
        self.connector.load([str(self._keys - 1)]).result()
        self.connector.save({key: VALUE}, overwrite=False).result()

    def run(self, minutes=MINUTES, traffic=None):
        for _ in range(minutes):
            time.sleep(REST * 1.5)
            (traffic or self.traffic)()
            self.endpoint.step()
            self._scrapes.append(self.endpoint.text())
        return self

    def idle(self):
        self._scrapes += [self.endpoint.text()] * MINUTES
        return self

    def has_fired(self, *expected):
        check_alerts(self._scrapes, expected, self._folder)


@pytest.fixture
def instance(tmp_path):
    with contextlib.ExitStack() as stack:

        def instance(exporter_config=None, **config):
            connector = stack.enter_context(xferkit.Connector(**QUICK | config))
            return Instance(connector, exporter_config or config, tmp_path)

        yield instance


@pytest.fixture
def redis(tmp_path):
    with contextlib.closing(cloud.Redis(tmp_path / "redis")) as server:
        yield server


@pytest.fixture
def memory(shm_path):
    return {"directory": shm_path, "capacity": "1MiB"}


def test_full_tiers_that_evict_and_pushes_that_arrive_fire_nothing(instance, memory, root):
    file = {"path": root, "capacity": "1MiB"}
    one = instance(storage=["memory", "file"], memory=memory, file=file, **PUSHING)

    def traffic():
        for _ in range(8):
            one.traffic()
        arrival = one.connector.receive(id := one.new_key())
        one.connector.push(id, VALUE, to=one.connector.address).result()
        arrival.result()

    one.run(traffic=traffic).idle().has_fired()
    assert all(one.endpoint.value("evictions_total", tier) for tier in ("memory", "file"))


@pytest.mark.parametrize("exporter_config", [None, PUSHING])
def test_one_damaged_record_in_the_first_request_is_noticed(instance, root, exporter_config):
    """Under MultiConnector, the exporter gets only the config of the first connector."""
    one = instance(exporter_config, file={"path": root})
    one.traffic()
    (path,) = root.glob("records/*/*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    one.run().has_fired("Damage")


def test_a_dead_server_is_a_tier_that_is_down(instance, redis, root):
    one = instance(storage=["file", "redis"], file={"path": root}, redis=redis.options).run(1)
    redis.close()
    one.run().has_fired("TierDown")


def test_a_server_that_restarts_fires_nothing(instance, redis, root):
    one = instance(storage=["file", "redis"], file={"path": root}, redis=redis.options).run(1)
    redis.close()
    one.run(2)
    redis.start()
    one.run().has_fired()
    assert one.endpoint.value("outages_total", "redis")


def test_a_server_that_refuses_writes_takes_no_writes(instance, redis, root):
    one = instance(storage=["file", "redis"], file={"path": root}, redis=redis.options).run(1)
    redis.admin.config_set("min-replicas-to-write", 1)
    one.run().has_fired("TierTakesNoWrites")


def test_a_full_disk_takes_no_writes(instance, root):
    with mounted(root, "tmpfs", "size=1m"):
        one = instance(file={"path": root}, helpers=True)
        with pytest.raises(OSError, match="No space left"):
            (root / "filler").write_bytes(bytes(1 << 20))
        one.run().has_fired("TierTakesNoWrites", "SavesFailing")


def test_a_read_only_mount_behind_memory_takes_no_writes(instance, memory, root):
    one = instance(storage=["memory", "file"], memory=memory, file={"path": root}).run(1)
    subprocess.run(["mount", "--bind", "-o", "ro", root, root], check=True)
    try:
        one.run()
    finally:
        subprocess.run(["umount", "--lazy", root], check=True)
    one.has_fired("TierTakesNoWrites", "WriteBehindDrops")


def test_a_tier_that_is_meant_to_be_read_only_fires_nothing(instance, memory, store, root):
    shared = {"plugin": "file", "read_only": True, "options": {"path": root}}
    instance(storage=["memory", shared], memory=memory).run().has_fired()


def test_values_that_exceed_every_tier_are_failing_saves(instance, memory):
    one, large = instance(storage="memory", memory=memory), pattern((1 << 20,))
    one.run(traffic=lambda: one.connector.save({"a": large}).result()).has_fired("SavesFailing")


def test_a_slow_tier_makes_the_write_behind_drop(instance, memory, outsider, monkeypatch):
    write = outsider.Storage.write
    monkeypatch.setattr(outsider.Storage, "write", lambda *a: time.sleep(0.02) or write(*a))
    one = instance(storage=["memory", "outsider"], memory=memory)

    def burst():
        for _ in range(20):
            values = {one.new_key(): VALUE for _ in range(8)}
            one.connector.save(values, overwrite=False, write_behind=True).result()

    one.run(traffic=burst).has_fired("WriteBehindDrops")


@pytest.mark.parametrize("method", ["write", "contains"])
@pytest.mark.parametrize("goes_idle", [False, True])
def test_a_call_that_never_returns_is_a_stall_unless_the_engine_has_stopped_reporting(
    instance, outsider, root, monkeypatch, method, goes_idle
):
    one = instance(storage=["file", "outsider"], file={"path": root}, tier_timeout=0.5).run(1)
    monkeypatch.setattr(outsider.Storage, method, lambda *_: outsider.released.wait(120))
    if goes_idle:
        one.run(1).idle().has_fired()
    else:
        one.run().has_fired("Stalled")
    assert one.endpoint.value("overdue_calls", "outsider", process="0")
    outsider.released.set()


def test_pushes_to_a_dead_peer_are_failing_handoffs(instance):
    one = instance(timeout=0.05, **PUSHING)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        one.run(traffic=lambda: one.connector.push(one.new_key(), VALUE, to=address).exception())
    one.has_fired("HandoffsFailing")


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ({}, []),
        ({"prefill": "/health"}, ["ProxyServerDown", "ProxyPrefillsFailing"]),
        ({"prefill": "/v1/completions"}, ["ProxyPrefillsFailing"]),
        ({"decode": "/v1/completions"}, ["ProxyErrors"]),
    ],
)
def test_the_proxys_alerts(broken, expected, tmp_path):
    def stand_in(role):
        async def answer(request):
            if broken.get(role) == request.path:
                raise web.HTTPInternalServerError
            where = {"transfer_id": "t", "remote_host": "127.0.0.1", "remote_port": 7400}
            return web.json_response({"kv_transfer_params": where})

        app = web.Application()
        app.router.add_route("*", "/{any:.*}", answer)
        return Server(app)

    async def record():
        async with stand_in("prefill") as prefill, stand_in("decode") as decode:
            proxy = Proxy([str(prefill.make_url(""))], [str(decode.make_url(""))], timeout=60)
            async with Client(Server(proxy.app())) as client:
                for _ in range(MINUTES):
                    await (await client.post("/v1/completions", json={"prompt": "hello"})).read()
                    scrapes.append(await (await client.get("/metrics")).text())

    scrapes = []
    asyncio.run(record())
    check_alerts(scrapes, expected, tmp_path)


def test_a_running_prometheus_scrapes_the_exporter_and_fires_for_the_faulty_instance_alone(
    instance, outsider, tmp_path
):
    """Here a minute of the rules lasts a second."""
    sound = instance(file={"path": tmp_path / "store"})
    full = instance(storage="outsider", outsider={"fault": "full"})
    (tmp_path / "rules.yml").write_text(re.sub(r"\b(\d+)m\b", r"\1s", RULES.read_text()))
    with contextlib.ExitStack() as stack:
        targets = []
        for one in (sound, full):
            server, _ = prometheus_client.start_http_server(0, "127.0.0.1", one.endpoint.registry)
            stack.callback(server.server_close)
            stack.callback(server.shutdown)
            targets.append(f"127.0.0.1:{server.server_port}")
        config = {
            "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": targets}]}],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command.append(f"--web.listen-address={address}")
        prometheus = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
        stack.callback(prometheus.kill)
        http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def firing():
            assert prometheus.poll() is None
            sound.run(1), full.run(1)
            with contextlib.suppress(OSError), http.open(f"http://{address}/api/v1/alerts") as got:
                alerts = json.load(got)["data"]["alerts"]
                assert {one["labels"]["instance"] for one in alerts} <= {targets[1]}
                alerts = {one["labels"]["alertname"]: one for one in alerts}
                return (
                    alerts.get("XferkitTierTakesNoWrites", {}).get("state") == "firing" and alerts
                )

        summary = eventually(firing, 60)["XferkitTierTakesNoWrites"]["annotations"]["summary"]
    assert summary == f"The tier outsider on {targets[1]} answers, but fails most writes."
