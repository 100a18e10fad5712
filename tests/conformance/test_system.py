"""The plugins that need a server or a large library, each against the real one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import xferkit
import xferkit_conformance as conformance
from tests import installing
from tests.conformance.outcomes import FAULTS, assert_conforms
from tests.support import eventually, pattern, same

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
# Mooncake and UCX listen on every interface.
LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_on_loopback(*arguments):
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "xferkit", "conformance", "--json"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    results = tuple(conformance.Result(**one) for one in found["results"])
    return conformance.Report(found["plugin"], 0, results, found["unavailable"], found["passed"])


class Redis:
    def __init__(self, folder):
        import redis

        self.socket = folder / "s"
        self.options = {"url": f"unix://{self.socket}"}
        self.client = redis.Redis.from_url(self.options["url"])
        self.start()

    def start(self):
        self.socket.unlink(missing_ok=True)
        command = ["redis-server", "--port", "0", "--unixsocket", self.socket, "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.socket.parent)
        eventually(self.socket.exists)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("redis")
    installing.pip_install(monkeypatch, EXAMPLES / "xferkit-valkey", folder / "site")
    server = Redis(folder)
    yield server
    server.client.close()
    server.kill()


def test_the_valkey_example_conforms_and_leaves_a_live_store_as_it_was(server):
    value = pattern((100, 100))
    with xferkit.Connector(storage="valkey", valkey=server.options) as live:
        live.save({"live": value}).result()
        before = server.client.keys()
        assert_conforms(conformance.run("valkey", server.options), FAULTS)
        assert server.client.keys() == before
        assert same(live.load(["live"]).result()["live"], value)


def test_the_valkey_example_misses_while_its_server_is_down_and_then_recovers(server):
    values = {"a": pattern((100,))}
    with xferkit.Connector(storage="valkey", valkey=server.options, tier_rest=0.1) as connector:
        assert connector.save(values).result() == {"a": True}
        server.kill()
        assert connector.load(["a"]).result() == {}
        report = conformance.run("valkey", server.options)
        assert not report.passed and "does not answer" in report.unavailable["storage"]
        server.start()
        eventually(lambda: connector.save(values).result()["a"])


def test_a_plugin_that_takes_a_refusal_of_redis_for_a_miss_fails(server, tmp_path, monkeypatch):
    source = (EXAMPLES / "xferkit-valkey" / "xferkit_valkey.py").read_text()
    installing.install_source(monkeypatch, tmp_path, "mute", source.replace("raise answer", "pass"))
    (result,) = conformance.run("mute", server.options, only=["storage.refusals"]).results
    assert "answered -ERR, contains() hid a failure as a miss" in result.seen


def test_the_nixl_example_conforms(tmp_path, monkeypatch):
    installing.pip_install(monkeypatch, EXAMPLES / "xferkit-nixl", tmp_path / "site")
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert_conforms(run_on_loopback("nixl"))


def test_mooncake_writes_conform(tmp_path):
    (config := tmp_path / "config.toml").write_text('mooncake.protocol = "tcp"')
    assert_conforms(run_on_loopback("mooncake", "--hook", "write", "--config", config))
