import contextlib
import json
import resource
import socket
import subprocess
import sys

import pytest

import xferkit
from tests import services
from tests.support import eventually, pattern, same
from xferkit.push.protocol import messages, wire
from xferkit.tools.cli import main
from xferkit.tools.doctor import machine

SMALL = {"pool_size": "16MiB"}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def doctor(capsys):
    """Gives the exit status and the findings."""

    def doctor(config, *flags):
        status = main(["doctor", "--json", "--config", json.dumps(config), *flags])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        return status, report["checks"]

    return doctor


@pytest.fixture
def peer():
    with xferkit.Connector(transport="tcp", listen="127.0.0.1:0", secret="right", **SMALL) as peer:
        yield peer


def names(result, status, cause, fix):
    """Whether there is one fault or warning, and it has this cause and this fix."""
    found, checks = result
    [fault] = [one for one in checks if one["status"] != "ok"]
    assert (found, cause in fault["found"], fix in fault["fix"]) == (status, True, True), fault
    return True


def speeds(checks):
    return {one["check"]: (one["path"], set(one["speeds"])) for one in checks if one["speeds"]}


def kv(extra, **more):
    top = {"kv_connector": "XferkitConnector", "kv_role": "kv_both"}
    return top | {"kv_connector_extra_config": extra} | more


def test_with_no_config_it_checks_the_defaults(capsys):
    assert main(["doctor"]) == 0
    assert "storage file" in (printed := capsys.readouterr().out) and "B/s" in printed


def test_a_sound_set_up_gets_each_path_and_speed_and_its_server_notices_nothing(doctor, tmp_path):
    config = {
        "storage": ["memory", "file"],
        "memory": {"directory": str(tmp_path), "capacity": "16MiB"},
        "file": {"path": "store", "capacity": "8MiB", "direct": False},
        "transport": "tcp",
        "secret": "s",
    } | SMALL
    value = pattern((3 << 20,))
    with xferkit.Connector(**config, listen="127.0.0.1:0") as server:
        server.save({"a": value}).result()
        before = set(tmp_path.rglob("*"))
        status, checks = doctor(config, "--peer", server.address)
        assert status == 0, checks
        found = speeds(checks)
        assert found["storage file"] == (
            f"io buffered, path {tmp_path}/store",
            {"save", "load"},
        )
        assert found["storage memory"][1] == {"save", "load"}
        assert found["transport tcp"] == ("tcp, within this host", {"push"})
        assert found["peer"] == (f"tcp, to {server.address}", {"push"})
        assert set(tmp_path.rglob("*")) == before
        assert same(server.load(["a"]).result()["a"], value)
        stats = server.stats()
        assert stats["plugins"]["memory"]["hits"] and not stats["held_values"]


def test_a_third_partys_store_is_checked_and_left_as_it_was(doctor, outsider):
    status, checks = doctor({"storage": "outsider"} | SMALL)
    assert (status, outsider.records) == (0, {}) and "storage outsider" in speeds(checks)


def test_each_xferkit_connector_of_a_vllm_config_is_checked(doctor):
    children = [{"kv_connector": "NixlConnector"}, kv({"file": {"path": "store"}} | SMALL)]
    status, checks = doctor(kv({"connectors": children}, kv_connector="MultiConnector"))
    assert status == 0 and "kv 2: storage file" in speeds(checks)


@pytest.mark.parametrize(
    "config, cause, fix",
    [
        ({"pool_sise": 1}, "unknown key 'pool_sise'", '"pool_size"'),
        ({"storage": "fiel"}, "no plugin is named 'fiel'", '"file"'),
        ({"storage": "tcp"}, "not for storage", "xferkit plugins"),
        ({"file": {"capacity": "lots"}}, "file.capacity must be a positive size", "Correct it"),
        ({"hf3fs": {"path": "x"}}, "does not use that plugin", 'Set storage to "hf3fs"'),
        ({"config": "absent.toml"}, "cannot read the config file", "Correct it"),
        ({"transport": "tcp", "listen": "0.0.0.0:0"}, "lets other hosts push", "same secret"),
        ({"transport": "tcp", "listen": "7400"}, "listen must be HOST:PORT", "Correct it"),
        (kv({}, kv_connector="XferKitConnector"), "no kv_connector", '"XferkitConnector"'),
        (kv({}, kv_connector="NixlConnector"), "does not use xferkit", "Set kv_connector"),
        (kv({}, kv_role="both"), "kv_role is 'both'", '"kv_both"'),
        (kv({}, storage="file"), "not a key of vLLM's", "Move it into"),
        (kv({"peers": ["10.0.0.0/33"]}), "is no host, network or pattern", "a network like"),
        (kv({"transport": "tcp"}), "needs listen and peers", "Set listen"),
    ],
)
def test_a_wrong_config_gets_its_cause_and_fix(doctor, config, cause, fix):
    assert names(doctor(config), 2, cause, fix)


@pytest.mark.parametrize(
    "config, cause, fix",
    [
        ({"file": {"path": "notes/kv"}}, "cannot write to", "permissions"),
        ({"file": {"path": "newer"}}, "store format 99", "Upgrade xferkit"),
        ({"file": {"capacity": 200, "direct": False}}, "less than one record", "give a unit"),
        (
            {"storage": "memory", "memory": {"directory": ".", "capacity": "4TiB"}},
            "cannot allocate",
            "--shm-size",
        ),
        (
            {"storage": "memory", "memory": {"directory": "absent"}},
            "absent/xferkit-memory-",
            "memory.directory",
        ),
        ({"storage": "hf3fs", "hf3fs": {"path": "."}}, "cannot import hf3fs_fuse", "Install"),
        ({"transport": "mooncake", "insecure": True}, "cannot import", "Install"),
        ({"storage": "outsider", "outsider": {"fault": "full"}}, "out of quota", "free space"),
        ({"storage": "outsider", "outsider": {"fault": "loses"}}, "did not load", "health"),
        ({"storage": "outsider", "outsider": {"fault": "garbles"}}, "damaged", "health"),
    ],
)
def test_a_broken_back_end_gets_its_cause_and_fix(
    doctor, outsider, tmp_path, monkeypatch, config, cause, fix
):
    for library in ("hf3fs_fuse.io", "mooncake.engine"):
        monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / "notes").write_text("a file")
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/xferkit-store.json").write_text('{"format": 99}')
    assert names(doctor(config | SMALL), 1, cause, fix)


def test_a_path_off_the_3fs_mount_is_named(doctor, tmp_path, monkeypatch):
    with services.standin_binding(monkeypatch):
        result = doctor({"storage": "hf3fs", "hf3fs": {"path": str(tmp_path / "kv")}} | SMALL)
    assert names(result, 1, f"{tmp_path}/kv is not on a 3FS mount", "hf3fs.path")


@pytest.mark.system
def test_a_sound_3fs_store_is_checked_through_its_rings(doctor, tmp_path, monkeypatch):
    path = tmp_path / "3fs" / "kv"
    with services.standin_binding(monkeypatch), services.Mount(tmp_path / "cluster", path.parent):
        status, checks = doctor({"storage": "hf3fs", "hf3fs": {"path": str(path)}} | SMALL)
        assert not path.exists()
    assert status == 0 and str(path) in speeds(checks)["storage hf3fs"][0], checks


def test_the_whole_pool_is_pinned_on_trial(doctor, outsider):
    config = {"storage": [], "staging": "outsider", "outsider": {"fault": "pins little"}}
    assert names(doctor(config), 1, "cannot pin 268435456 bytes", "Lower pool_size")
    assert doctor(config | SMALL)[0] == 0


def test_a_back_end_that_hangs_does_not_hang_doctor(doctor, outsider):
    config = {"storage": "outsider", "outsider": {"fault": "hangs"}}
    status, checks = doctor(config | SMALL, "--timeout=0.1")
    assert status == 1 and "no answer within" in checks[-1]["found"]


def test_a_capacity_beyond_the_disk_is_a_warning(doctor):
    config = {"file": {"path": "store", "capacity": "900PiB", "direct": False}}
    assert names(doctor(config | SMALL), 0, "the file system has room for", "Lower file.capacity")


def test_a_low_memlock_limit_is_named_for_rdma(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    monkeypatch.setattr(machine, "_may_lock_any_amount", lambda: False)
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        status, checks = doctor({"transport": "mooncake"} | SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))
    memlock = [one for one in checks if one["check"] == "memlock"]
    assert names((status, memlock), 1, "the limit is 0 bytes", "ulimit -l unlimited")


def test_a_port_in_use_is_a_warning_and_the_path_is_still_checked(doctor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        config = {"transport": "tcp", "listen": "127.0.0.1:0", "tcp": {"port": port}}
        result = doctor(config | SMALL)
    assert names(result, 0, f"cannot listen on 127.0.0.1:{port}", "set tcp.port")
    assert "transport tcp" in speeds(result[1])


@pytest.mark.parametrize(
    "config, cause, fix",
    [
        ({"transport": "tcp", "secret": "hunter2"}, "another secret", "Set the same secret"),
        ({"transport": "tcp"}, "needs a secret", "Set the same secret"),
        ({"transport": "shm", "secret": "right"}, "uses transport 'tcp'", "the same transport"),
        ({"storage": []}, "has no transport", "Set transport"),
    ],
)
def test_a_peer_that_differs_gets_its_cause_and_fix(doctor, peer, config, cause, fix):
    result = doctor(config | SMALL, "--peer", peer.address)
    assert names(result, 1, cause, fix) and "hunter2" not in str(result)


def test_a_vllm_peer_is_tried_at_its_scheduler_and_its_first_worker(doctor):
    with contextlib.ExitStack() as stack:

        def listen(transport, port):
            config = {"transport": transport, "listen": f"127.0.0.1:{port}", **SMALL}
            return stack.enter_context(xferkit.Connector(**config)).address

        def neighbours():
            address = listen("tcp", 0)
            with contextlib.suppress(xferkit.Unavailable, xferkit.ConfigError):
                return listen("shm", int(address.rpartition(":")[2]) + 1) and address

        address = eventually(neighbours)
        extra = {"transport": "shm", "listen": "127.0.0.1:0", "peers": ["127.0.0.1:1"], **SMALL}
        result = doctor(kv(extra, kv_role="kv_producer"), "--peer", address)
        in_network = extra | {"peers": ["127.0.0.0/8"]}
        listed = doctor(kv(in_network, kv_role="kv_consumer"), "--peer", address)
    assert listed[0] == 0 and "does not list" not in str(listed)
    assert names(result, 0, f"peers does not list {address}", "Add it to peers")
    assert speeds(result[1])["kv: peer's scheduler"][0].startswith("tcp")
    assert speeds(result[1])["kv: peer's first worker"][0].startswith("shm")


@pytest.mark.parametrize(
    ("advertise", "peers", "warns"),
    [
        ("127.0.0.1", ["*.svc"], True),
        ("pod.svc", ["127.0.0.0/8"], True),
        ("pod.svc", ["127.0.0.0/8", "*.svc"], False),
    ],
)
def test_peers_of_a_kind_that_it_does_not_advertise_are_named(doctor, advertise, peers, warns):
    extra = {"transport": "tcp", "listen": "127.0.0.1:0", "advertise": advertise, "peers": peers}
    status, checks = doctor(kv(extra | SMALL))
    assert status == 0 and ("never match" in str(checks)) == warns


def test_a_peer_of_another_version_is_named(doctor):
    def reject(hello, reply):
        magic, version, _, _, number = wire._HEADER.unpack_from(hello)
        reply(wire._HEADER.pack(magic, version + 1, wire.Type.REJECT, 0, number) + bytes(17))

    with contextlib.closing(xferkit.open_plugin("reservation", "zmq")) as newer:
        address = f"127.0.0.1:{newer.listen('127.0.0.1', 0, reject)}"
        result = doctor({"transport": "tcp"} | SMALL, "--peer", address)
    assert names(result, 1, f"protocol version {messages.VERSION + 1}", "the same release")


def test_a_peer_that_is_down_is_named(doctor):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        status, checks = doctor({"transport": "tcp"} | SMALL, "--peer", address, "--timeout=1")
    assert names((status, checks[-1:]), 1, address, "Check")


@pytest.mark.parametrize("flag", ["--peer=nowhere", "--peer=a:0", "--timeout=0", "--timeout=nan"])
def test_a_bad_flag_is_a_usage_error(flag, capsys):
    assert main(["doctor", flag]) == 2
    assert flag.partition("=")[0] + " must be" in capsys.readouterr().err


def isolated(setup, config):
    """Runs doctor with mounts and a loopback-only network of its own."""
    script = f'ip link set lo up && mkdir disk && {setup} && exec "$@"'
    doctor = [sys.executable, "-m", "xferkit", "doctor", "--json", "--config", json.dumps(config)]
    command = ["unshare", "--mount", "--net", "sh", "-c", script, "sh", *doctor]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert ran.stdout, ran.stderr
    return ran.returncode, json.loads(ran.stdout)["checks"]


@pytest.mark.system
@pytest.mark.parametrize(
    "setup, config, status, cause, fix",
    [
        ("mount -t ramfs none disk", {"file": {"path": "disk"}}, 0, "refuses O_DIRECT", "ext4"),
        ("mount -rt tmpfs none disk", {"file": {"path": "disk"}}, 1, "Read-only", "may write"),
        (
            "mount -t tmpfs -o size=2m none disk",
            {"file": {"path": "disk"}},
            1,
            "No space left",
            "free space",
        ),
        (
            "mount -t tmpfs -o size=64m none /dev/shm",
            {"storage": "memory"},
            1,
            "in /dev/shm: No space left",
            "--shm-size",
        ),
        (
            "(! test -d /dev/infiniband || mount -t tmpfs none /dev/infiniband)",
            {"transport": "mooncake"},
            1,
            "no RDMA device",
            'Set mooncake.protocol to "tcp"',
        ),
        (
            "true",
            {"storage": "mooncake", "mooncake": {"protocol": "tcp", "master": "127.0.0.1:50051"}},
            1,
            "127.0.0.1:50051",
            "mooncake_master",
        ),
    ],
    ids=["no O_DIRECT", "read-only", "full disk", "small shm", "no RDMA", "no master"],
)
def test_a_broken_machine_gets_its_cause_and_fix(setup, config, status, cause, fix):
    found, checks = isolated(setup, SMALL | config)
    assert names((found, [one for one in checks if one["check"] != "memlock"]), status, cause, fix)


@pytest.mark.system
def test_a_sound_mooncake_set_up_says_that_it_runs_over_tcp(doctor):
    with services.loopback_only(), contextlib.closing(services.Master()) as master:
        options = master.options | {"segment_size": "64MiB"}
        config = {"storage": "mooncake", "transport": "mooncake", "mooncake": options}
        status, checks = doctor(config | SMALL)
    assert status == 0, checks
    assert all("tcp" in speeds(checks)[f"{key} mooncake"][0] for key in ("storage", "transport"))


def test_a_third_party_that_declares_its_directory_is_tried_beside_its_store(
    doctor, make_plugin, tmp_path
):
    make_plugin("mine", "Storage.delete = lambda self, names: [None] * len(names)")
    (tmp_path / "live").mkdir()
    status, checks = doctor({"storage": "mine", "mine": {"path": "live"}} | SMALL)
    assert status == 0 and "storage mine" in speeds(checks)
    assert not list((tmp_path / "live").iterdir())


def test_a_capacity_that_differs_from_a_live_memory_tiers_is_named(doctor, tmp_path):
    def config(capacity):
        return {"storage": "memory", "memory": {"directory": ".", "capacity": capacity}} | SMALL

    with xferkit.Connector(**config("16MiB")):
        assert names(doctor(config("32MiB")), 1, "has 16777216 bytes", "one capacity")


def test_a_read_only_tier_is_not_written_and_an_optional_one_only_warns(doctor, make_plugin):
    make_plugin(
        "mine",
        """
        Storage.write = lambda *_: 1 / 0
        @xferkit.hookimpl
        def xferkit_storage(options, read_only):
            assert read_only
            return Storage(options)
        """,
    )
    shared = {"plugin": "mine", "name": "shared", "read_only": True, "options": {"path": "store"}}
    spare = {"plugin": "file", "name": "spare", "optional": True, "options": {"path": "/proc/kv"}}
    result = doctor({"storage": [shared, spare]} | SMALL)
    assert names(result, 0, "The tier is optional", "Set spare.path")
    assert (
        "read-only" in next(one for one in result[1] if one["check"] == "storage shared")["found"]
    )
