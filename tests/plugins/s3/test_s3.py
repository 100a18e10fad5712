"""Storage "s3" against SeaweedFS."""

import contextlib
import json
import logging
import secrets
import socket

import pytest
import torch

import xferkit
import xferkit_conformance as conformance
from tests import cloud
from tests.conformance.outcomes import FAULTS, assert_conforms
from tests.plugins import late
from tests.services import benchmark_cases
from tests.support import eventually, pattern, same
from tests.tools.cache import tenants

system = pytest.mark.system
VALUES = {f"key {size}": pattern((size,), torch.uint8, size) for size in (1, 70_000, 9 << 20)}
SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(cloud.Seaweed(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def options(server):
    return server.options | {"prefix": f"{secrets.token_hex(4)}/"}


@pytest.fixture
def relay(server, options):
    with contextlib.closing(cloud.Relay(server.port)) as relay:
        options["endpoint"] = f"http://127.0.0.1:{relay.port}"
        yield relay


def connect(options, **more):
    return xferkit.Connector(storage="s3", s3=options, pool_size="64MiB", **more)


def round_trip(connector):
    assert all(connector.save(VALUES).result().values())
    assert_loads(connector)


def assert_loads(connector):
    found = connector.load(VALUES).result()
    assert found.keys() == VALUES.keys() and all(same(found[k], VALUES[k]) for k in VALUES)


def http_reply(status, body):
    head = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body


@system
@pytest.mark.timeout(900)
def test_it_conforms_and_leaves_a_live_bucket_as_it_was(server, options):
    with connect(options) as live:
        round_trip(live)
        assert live.stats()["plugins"]["s3"]["helper_pid"]
        before = server.keys()
        assert sum(key.startswith(options["prefix"]) for key in before) == 5
        assert_conforms(conformance.run("s3", options, timeout=30), [*FAULTS, "storage.uses-renew"])
        assert server.keys() == before
        assert_loads(live)


@system
def test_a_scratch_area_of_several_pages_is_emptied_and_nothing_beside_it(server, options):
    server.admin.put_object(Bucket="kv-cache", Key=options["prefix"] + "0" * 64, Body=b"kept")
    before, names = server.keys(), [secrets.token_hex(32) for _ in range(1100)]
    with (
        xferkit.Config(s3=options).scratch("s3", 1 << 20) as area,
        contextlib.closing(xferkit.open_plugin("storage", "s3", area.options)) as storage,
    ):
        assert not any(storage.write(names, [xferkit.Region.allocate(4096).slot(0, 8)] * 1100))
        assert sorted(name for page in storage.pages() for name, _, _ in page) == sorted(names)
    assert server.keys() == before


@system
def test_a_bucket_is_inspected_and_purged_and_bad_input_removes_nothing(
    server, options, cli, tmp_path
):
    path, file = tmp_path / "c.json", {"path": tmp_path / "store"}
    tenants.check_info_and_purges(cli, tenants.write_config(path, storage="s3", s3=options))
    with xferkit.Connector(file=file, helpers=False) as local:
        tenants.fill(local)
        for change, said in [
            ({"bucket": "absent"}, "Create the bucket"),
            ({"secret_access_key": "wrong-hunter2"}, "Check access_key_id"),
        ]:
            tenants.write_config(path, storage=["file", "s3"], file=file, s3=options | change)
            status, _, err = cli("cache", "purge", "--config", path, "--all")
            assert status == 2 and said in err and "hunter2" not in err
        assert tenants.owners_left(local) == {*tenants.TAGS}


@system
def test_ttl_removes_objects(server, options):
    with connect(options) as writer:
        round_trip(writer)
        with connect(options, ttl=1):
            eventually(lambda: not any(k.startswith(options["prefix"]) for k in server.keys()))  # noqa: SIM118


@system
def test_tls_needs_a_trusted_certificate(server, options):
    options["endpoint"] = f"https://127.0.0.1:{server.tls_port}"
    with pytest.raises(xferkit.Unavailable, match=r"certificate is not trusted\. Set ca_file"):
        connect(options)
    with connect(options | {"ca_file": server.files["ca_file"]}) as connector:
        round_trip(connector)


@system
@pytest.mark.parametrize("source", ["environment", "profile"])
def test_credentials_come_from_the_standard_sources(options, monkeypatch, tmp_path, source):
    keys = {f"aws_{name}": options.pop(name) for name in cloud.KEYS}
    monkeypatch.setenv("AWS_ENDPOINT_URL", options.pop("endpoint"))
    if source == "environment":
        for name, value in keys.items():
            monkeypatch.setenv(name.upper(), value)
    else:
        lines = ["[cache]", *(f"{name} = {value}" for name, value in keys.items())]
        (tmp_path / "aws-credentials").write_text("\n".join(lines))
        monkeypatch.setenv("AWS_PROFILE", "cache")
    with connect(options) as connector:
        round_trip(connector)


@system
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"bucket": "no-such-bucket"}, "404 NoSuchBucket. Create the bucket"),
        ({"secret_access_key": "wrong-hunter2"}, "SignatureDoesNotMatch. Check access_key_id"),
        ({"access_key_id": "nobody"}, "InvalidAccessKeyId. Check access_key_id"),
    ],
)
def test_a_server_that_refuses_gets_its_cause_and_fix(server, options, change, said):
    before = server.keys()
    with pytest.raises(xferkit.Unavailable, match=said) as caught:
        connect(options | change)
    assert "hunter2" not in str(caught.value)
    assert server.keys() == before


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, "refuses the connection. Start the server"),
        ({"access_key_id": None, "secret_access_key": None}, "finds no AWS credentials. Set"),
        ({"access_key_id": None}, "go together"),
        ({"secret_access_key": "${UNSET_HERE}"}, "UNSET_HERE, which is not set"),
        ({"bucket": "s3://kv/prod"}, "bare name"),
        ({"endpoint": "127.0.0.1:9"}, "endpoint must be a URL"),
        ({"endpoint": "http://me:hunter2@127.0.0.1:9"}, "with no credentials"),
        ({"prefix": "a//b"}, "Check prefix"),
        ({"ca_file": "/no/such/file"}, "cannot read ca_file"),
    ],
)
def test_bad_input_gets_its_cause_and_fix_and_shows_no_secret(change, said):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(xferkit.XferkitError, match=said) as caught:
            connect({"bucket": "kv", "endpoint": endpoint} | cloud.KEYS | change)
    assert "hunter2" not in str(caught.value)


@system
def test_a_bucket_that_is_deleted_is_a_failure_and_no_miss(server, options, caplog):
    server.admin.create_bucket(Bucket="brief")
    with connect(options | {"bucket": "brief"}, helpers=False) as connector:
        assert connector.contains(["a"]) == [False] and not connector.stats()["failures"]
        server.admin.delete_bucket(Bucket="brief")
        assert connector.contains(["a"]) == [False] and connector.stats()["failures"]
        assert "NoSuchBucket" in caplog.text


@system
def test_a_user_who_may_not_write_still_reads_and_is_told_why(options, caplog):
    with connect(options) as writer, connect(options | cloud.READER_KEYS) as reader:
        round_trip(writer)
        assert reader.save({"new": torch.ones(1)}).result() == {"new": False}
        assert "403 AccessDenied. Check the credentials" in caplog.text
        assert_loads(reader)


@system
def test_throttled_requests_are_sent_again_and_lasting_throttling_rests_the_tier(
    options, relay, caplog
):
    caplog.set_level(logging.DEBUG)
    seen = set()

    def throttle_once(data):
        request = data.partition(b"\r\n")[0]
        if request.startswith((b"GET /", b"PUT /")) and request not in seen:
            seen.add(request)
            return http_reply(503, SLOW_DOWN)

    with connect(options, tier_rest=0.2) as connector:
        relay.meddle = throttle_once
        round_trip(connector)
        written = [request for request in seen if request.startswith(b"PUT")]
        assert len(written) == 5 and all(b"GET" + request[3:] in seen for request in written)
        assert connector.stats()["failures"] == 0
        # A server's error may quote the request.
        relay.meddle = lambda data: http_reply(503, SLOW_DOWN + b"hunter2")
        assert connector.load(["key 1"]).result() == {}
        assert "503 SlowDown. Lower connections" in caplog.text
        relay.meddle = lambda data: None
        eventually(lambda: connector.load(["key 1"]).result())
        assert "hunter2" not in caplog.text + str(connector.stats())


@system
def test_a_reply_that_breaks_off_is_resumed_or_else_a_miss(options, relay):
    cuts = []

    def cut_whole_reads(data):
        if data.startswith(b"GET /") and b"range:" not in data.lower():
            cuts.append(data)
            return 30_000

    with connect(options) as connector:
        assert all(connector.save(VALUES).result().values())
        relay.meddle = cut_whole_reads
        assert_loads(connector)
        assert len(cuts) == 5
        relay.meddle = lambda data: 3000
        into = {"key 70000": torch.zeros(70_000, dtype=torch.uint8)}
        assert connector.load(into, into).result() == {} and not into["key 70000"].any()
        assert connector.stats()["corrupt"] == 0


@system
@pytest.mark.parametrize("first", [None, b"first"])
def test_a_late_put_undoes_no_later_save_of_another_connector(options, relay, first):
    with late.opened("s3", options | {"timeout": 1}) as slow, late.opened("s3", options) as other:
        assert late.change(other, first) == [None]
        relay.stall(b"\r\nif-match:" if first else b"PUT /")
        late.overtake(relay, slow, other, b"late", b"newer")
        assert late.stored(other) == b"newer"


@system
def test_a_late_put_undoes_no_later_delete_and_the_key_can_be_saved_again(options, relay):
    with late.opened("s3", options | {"timeout": 1}) as slow, late.opened("s3", options) as other:
        relay.stall(b"PUT /")
        late.overtake(relay, slow, slow, b"late", None)
        assert late.stored(other) is None and other.read_starts([late.NAME], 8) == [None]
        assert not any(other.pages())
        assert late.change(other, b"x" * 33) == [None] and late.stored(other) == b"x" * 33
        relay.stall(b"\r\nif-match:")
        late.overtake(relay, slow, other, b"late", None)
        assert late.stored(other) is None


@system
def test_a_server_without_conditional_writes_saves_with_a_warning(options, relay, caplog):
    refusal = http_reply(501, b"<Error><Code>NotImplemented</Code></Error>")
    relay.meddle = lambda data: refusal if b"\r\nif-none-match:" in data else None
    with late.opened("s3", options) as storage:
        for value in (b"first", b"second"):
            assert late.change(storage, value) == [None] and late.stored(storage) == value
    assert caplog.text.count("no conditional writes") == 1


@system
def test_the_doctor_and_the_benchmark_run_and_leave_nothing(server, options, cli, tmp_path, capsys):
    (tmp_path / "c.json").write_text(json.dumps({"storage": "s3", "s3": options}))
    before = server.keys()
    status, out, _ = cli("doctor", "--config", "c.json")
    assert status == 0 and "s3://kv-cache/" in out and "hunter2" not in out
    assert len(benchmark_cases(capsys, "s3", "--config=c.json")) >= 2
    assert server.keys() == before


@system
def test_killing_the_server_costs_only_hits(server, options):
    with connect(options, tier_rest=0.2) as connector:
        round_trip(connector)
        server.close()
        try:
            assert connector.load(VALUES).result() == {}
            assert connector.contains(VALUES) == [False] * 3
            assert not any(connector.save({"new": torch.ones(1)}).result().values())
        finally:
            server.start()
        eventually(lambda: connector.save({"new": torch.ones(1)}).result()["new"], timeout=120)
        assert connector.load(["new"]).result()["new"].item() == 1
