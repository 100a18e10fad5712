import codecs
import json
from pathlib import Path

import pytest
import torch

import xferkit
from xferkit import ConfigError, Unavailable
from xferkit.config.options import parse_path, parse_size

TOML = 'storage = "file"\npool_size = "16MiB"\n\n[file]\npath = "STORE"\ncapacity = "1.5 gb"\n'
JSON = json.dumps({"pool_size": "16MiB", "file": {"path": "STORE"}}, indent=2)
YAML = "# A comment.\nstorage: [file]\npool_size: 16MiB\nfile:\n  path: STORE\n  direct: no\n"
SAVED_AS = {
    "clean": str.encode,
    "with a BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "with CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "as UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with CR": lambda text: text.replace("\n", "\r").encode(),
    "in capitals": lambda text: text.upper().encode(),
    "with hyphens": lambda text: text.replace("pool_size", "Pool-Size").encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("text", [TOML, JSON, YAML], ids=["toml", "json", "yaml"])
def test_a_config_file_reads_alike_however_it_was_saved(tmp_path, monkeypatch, text, how):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").write_bytes(SAVED_AS[how](text))
    with xferkit.Connector(config="config") as connector:
        connector.save({"a": torch.ones(1)}).result()
        assert connector.stats()["pool_bytes"] == 16 << 20
    assert len(list(tmp_path.glob("STORE/records/*/*"))) == 1


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("---\nttl: 5\n---\n# Nothing more.\n", "ttl", 5),
        ("notify_port: 07500", "notify_port", 7500),
        ("notify_port: 7500.0", "notify_port", 7500),
        ("timeout: '.5'", "timeout", 0.5),
        ("helpers: 'Off'", "helpers", False),
        ("insecure: 1", "insecure", True),
        ("secret: 0123", "secret", "0123"),
        ("secret: 12:34", "secret", "12:34"),
        ("secret: |\n  hunter2\n", "secret", "hunter2"),
        ("pool_size: 16\xa0MiB", "pool_size", 16 << 20),
    ],
)
def test_yaml_means_what_its_writer_saw(tmp_path, text, key, value):
    (tmp_path / "c").write_text(text, encoding="utf-8")
    assert getattr(xferkit.Config(config=tmp_path / "c").settings, key) == value


def test_keywords_lie_over_the_file_option_by_option(tmp_path, root):
    (tmp_path / "c.toml").write_text(f'pool_size = "16MiB"\n[file]\npath = "{root}"\n')
    with xferkit.Connector(
        config=tmp_path / "c.toml", pool_size="8MiB", file={"direct": "no"}
    ) as c:
        stats = c.stats()
    file = stats["plugins"]["file"]
    assert (stats["pool_bytes"], file["path"], file["io"]) == (8 << 20, str(root), "buffered")


def test_with_no_config_the_store_is_in_the_users_cache(tmp_path):
    with xferkit.Connector() as connector:
        connector.save({"a": torch.ones(1)}).result()
    assert (tmp_path / "cache/xferkit/store").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("200GiB", 200 << 30),
        ("1.5\xa0gb", 1_500_000_000),
        ("1.5 gb", 1_500_000_000),
        ("4K", 4000),
        (" 7 B ", 7),
        (1e9, 10**9),
    ],
)
def test_sizes_are_binary_with_an_i_and_decimal_without(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"storge": "file"}, 'unknown key .storge.. Did you mean "storage"'),
        ({"storage": "fiel"}, 'no plugin is named .fiel.. Did you mean "file"'),
        ({"file": {"capacty": 1}}, 'file.capacty.. Did you mean "capacity"'),
        ({"file": {"capacity": "1,5 GB"}}, "file.capacity must be a positive size"),
        ({"file": {"capacity": -1}}, "file.capacity must be a positive size"),
        ({"file": {"threads": 0}}, "file.threads must be from 1"),
        ({"file": "/data"}, "file must be a table"),
        ({"notify_port": 7500.5}, "notify_port must be a whole number"),
        ({"notify_port": True}, "notify_port must be a whole number"),
        ({"insecure": 2}, "insecure must be true or false"),
        ({"insecure": ["yes"]}, "insecure must be true or false"),
        ({"timeout": True}, "timeout must be a number of seconds"),
        ({"timeout": float("nan")}, "timeout must be a number of seconds"),
        ({"storage": "tcp"}, "is a plugin for transport, not for storage"),
        ({"storage": ["file", "FILE"]}, "lists a plugin twice"),
        ({"memory": {"capacity": "1GiB"}}, "does not use that plugin"),
        ({"Timeout": 1, "timeout": 2}, "given twice"),
        ({"config": "/no/such/file"}, "cannot read the config file"),
        ({"secret": 12345}, "must be text, not the value given"),
        ({"secret": "${UNSET_HERE}"}, "secret needs the environment variable UNSET_HERE"),
        ({"secret": "${HOME:-x}"}, "A default is not supported"),
        ({"secret": "$SECRET"}, r"secret seems to name .* Write it as \${NAME}"),
        ({"file": {"path": "$DIR/kv"}}, "file.path seems to name an environment variable"),
        ({"transport": "tcp", "listen": "$(POD_IP):7400"}, "listen seems to name"),
        ({"secret_file": "/no/such/file"}, "cannot read secret_file.*mounted"),
        ({"secret_file": "/dev/null"}, "secret_file /dev/null is empty"),
        ({"secret_file": "/dev/zero"}, "larger than the limit"),
        ({"secret_file": "/dev/null", "secret": "s"}, "both secret and secret_file"),
        ({"storage": [{"plugin": "file"}, "file"]}, "give each its own name"),
        ({"storage": [{"file": {"path": "x"}}]}, "has no plugin. Write it like"),
        ({"storage": [{"plugin": "file", "path": "x"}]}, 'options go under "options"'),
        ({"storage": [{"plugin": "file", "readonly": True}]}, 'Did you mean "read_only"'),
        ({"storage": [{"plugin": "fiel", "name": "a"}]}, 'Did you mean "file"'),
        ({"storage": [{"plugin": "file", "name": "a b"}]}, "cannot name a tier"),
        ({"storage": [{"plugin": "file", "name": "all"}]}, "already means something else"),
        ({"storage": ["memory", {"plugin": "file", "name": "Memory"}]}, "twice|already means"),
        ({"storage": [{"plugin": "file", "name": "a"}], "a": {}}, "names a tier. Move its"),
        ({"storage": [{"plugin": "file", "name": "a", "options": {"threads": "x"}}]}, "a.threads"),
        ({"storage": [["file"]]}, "must list names of plugins"),
    ],
)
def test_a_bad_config_names_its_cause(config, message):
    with pytest.raises(ConfigError, match=message):
        xferkit.Connector(**config)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"storage = file", "not valid TOML.*line 1"),
        (b'{"storage": }', "not valid JSON.*line 1"),
        (b'{"a": ' + b"[" * 100_000, "not valid JSON"),
        (b"# caf\xe9", "byte 5 is not valid text"),
        (b" " * (2 << 20), "larger than the limit"),
        (b"file:\n\tpath: x", "not valid YAML.*line 2.*Indent with spaces"),
        (b"file: {}\nfile: {}", "'file' is given twice .at line 2"),
        (b"secret: *hunter2", r"not valid YAML: found undefined alias \(at line 1"),
        (b"a: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"a: &a [*a, *a]", "more than 100000"),
        (b"just words", "it has no keys"),
        (b"file: {path: ${DIR}/kv}", "expected ',' or '}', but got '{'.*put quotes"),
        (b"storage: file\n---\nttl: 1", "second document starts at line 3"),
        ("s3:\n\xa0\xa0timeout: 5".encode(), "line 2 has a no-break space"),
        ('ttl =\xa0"1h"'.encode(), "line 1 has a no-break space"),
        ("secret: \u201chunter2\u201d".encode(), "line 1 has curly quotes"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_config_file_is_named_with_its_fault(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ConfigError, match=f"bad: .*{message}"):
        xferkit.Connector(config=tmp_path / "bad")


@pytest.mark.parametrize("path", ["a-file", "a-file/store", "/proc/store"])
def test_an_unwritable_path_is_named_with_a_fix(tmp_path, path):
    (tmp_path / "a-file").write_text("mine")
    with pytest.raises(Unavailable, match=f'storage "file": cannot write to .*{path}.*Choose a'):
        xferkit.Connector(file={"path": tmp_path / path})
    assert (tmp_path / "a-file").read_text() == "mine"


FLEET = {
    "storage": ["memory", "file"],
    "file": {"path": "store", "Threads": 2},
    "transport": "tcp",
    "listen": "[::1]:7400",
    "notify_port": 7500,
    "tcp": {"port": "7600"},
    "secret": "hunter2",
}


def test_each_process_gets_every_fixed_port_moved_by_its_offset():
    config = xferkit.Config(**FLEET)
    own = config.narrow(**config.ports(3))
    assert (own["listen"], own["notify_port"], own["tcp"]) == ("[::1]:7403", 7503, {"port": 7603})
    assert config.ports(None) == {"listen": "[::1]:0", "notify_port": 0, "tcp": {"port": 0}}
    assert dict(config) == FLEET and "hunter2" not in repr(config) + repr(config.settings)
    with pytest.raises(ConfigError, match=r"tcp\.port must be from 0 to 65535"):
        xferkit.Config(**FLEET | {"tcp": {"port": 70000}}).validate()


def test_a_narrowed_config_keeps_its_tiers_and_drops_the_options_that_go_unused():
    config = xferkit.Config(**FLEET)
    assert "file" not in config.narrow(storage="memory")
    assert not {"tcp", "listen"} & set(config.narrow(transport=None))
    assert config.narrow(file={"threads": 4})["file"] == {"path": "store", "threads": 4}
    assert xferkit.Config(transport="tcp").narrow(transport=None).settings.tiers == ()


def test_a_process_that_only_looks_keys_up_gives_no_memory_to_a_store():
    options = {"master": "127.0.0.1:1", "Segment-Size": "4GiB"}
    config = xferkit.Config(storage="mooncake", transport="tcp", mooncake=options).for_lookups()
    assert config["mooncake"] == {"master": "127.0.0.1:1", "segment_size": None}
    assert config.settings.selected == [("storage", "mooncake")]


def test_text_is_read_from_the_environment_exactly_once(tmp_path, monkeypatch):
    for name, value in {"DIR": str(tmp_path), "SIZE": "16MiB\n", "ODD": "${DIR}"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "c").write_text("pool_size: ${SIZE}\nfile:\n  path: ${DIR}/$${a}/${ODD}\n")
    config = xferkit.Config(config="${DIR}/c", secret="${ODD}", peers=["${SIZE}"]).narrow(timeout=5)
    assert (config.settings.secret, config.settings.peers) == ("${DIR}", ("16MiB",))
    with xferkit.Connector(**config) as connector:
        assert connector.stats()["pool_bytes"] == 16 << 20
        assert connector.stats()["plugins"]["file"]["path"] == f"{tmp_path}/${{a}}/${{DIR}}"


@pytest.mark.parametrize(
    "text",
    ["/kv/pod-$POD", "/kv/$POD-a", "$POD.llm-pair", "pod$(POD_NAME)", "$Dir/kv", "$my_secret"],
)
def test_a_variable_without_braces_is_refused_wherever_it_stands(text, monkeypatch):
    monkeypatch.setenv("my_secret", "hunter2")
    with pytest.raises(ConfigError, match="without braces"):
        xferkit.Config(secret=text)
    monkeypatch.setenv("WHOLE", text)
    assert xferkit.Config(secret="${WHOLE}").settings.secret == text


@pytest.mark.parametrize("secret", ["pa$$word", "$ecret", "aB$XYZ-3", "$2b$12$R9h.cIPz", "x$_"])
def test_a_dollar_in_a_password_is_not_taken_for_a_variable(secret):
    assert xferkit.Config(secret=secret).settings.secret == secret


def test_a_store_in_a_folder_that_is_really_named_like_a_variable_still_opens(tmp_path):
    (tmp_path / "$DIR/kv").mkdir(parents=True)
    xferkit.Connector(file={"path": f"{tmp_path}/$DIR/kv"}).close()


@pytest.mark.parametrize("saved", [b"hunter2\n", b"hunter2\r\n", "hunter2".encode("utf-16")])
def test_a_peer_with_the_secret_in_a_file_pairs_with_one_that_has_it_as_text(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    both = {"transport": "tcp", "pool_size": "8MiB"}
    with (
        xferkit.Connector(**both, secret_file=tmp_path / "secret", listen=":0") as receiver,
        xferkit.Connector(**both, secret="hunter2") as sender,
    ):
        sender.push("a", torch.ones(1), to=receiver.address).result()
        assert receiver.receive("a").result().item() == 1


def test_one_plugin_serves_several_tiers_each_with_its_own_options_and_figures(tmp_path):
    (tmp_path / "c.yaml").write_text(f"""
storage:
  - {{plugin: file, name: fast, options: {{path: {tmp_path}/fast}}}}
  - plugin: file
    name: Slow
    options:
      path: {tmp_path}/slow
file:
  direct: false
  path: {tmp_path}/unused
peers:
host:
""")
    config = xferkit.Config(config=tmp_path / "c.yaml")
    with xferkit.Connector(**config) as connector:
        assert connector.save({"a": torch.ones(1)}).result() == {"a": True}
        tiers = connector.stats()["plugins"]
    assert (tiers["fast"]["path"], tiers["Slow"]["io"]) == (f"{tmp_path}/fast", "buffered")
    assert not (tmp_path / "unused").exists()
    with xferkit.Connector(**config.narrow(storage="slow", slow={"threads": 1})) as slow:
        assert slow.load(["a"]).result()["a"].item() == 1
        assert slow.stats()["plugins"]["Slow"]["path"] == f"{tmp_path}/slow"


@pytest.mark.parametrize(
    "text", ["", " \n \n", "\ufeff", "# A comment.\n", "null", "~", "---\n", "{}", "file:\n"]
)
def test_a_config_file_that_sets_nothing_is_refused(tmp_path, text):
    (tmp_path / "c").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=r"c: it sets nothing.*storage: file"):
        xferkit.Config(config=tmp_path / "c", timeout=5)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("ttl: 5\nstorage:\n", "storage"),
        ("ttl: 5\nfile:\n  # path: /kv\n", "file"),
        ("ttl = 5\n[file]\n", "file"),
        ("storage: [memory, file]\nMemory:\n", "memory"),
        ("file:\n  path:\n  capacity: 1TiB\n", "file.path"),
        ('{"file": {"path": null}}', "file.path"),
        ("storage: s3\ns3:\n  bucket: b\n  endpoint:\n", "s3.endpoint"),
        ("storage:\n- plugin: file\n  options:\n", "options of file"),
        ("storage:\n- plugin: file\n  options:\n    path:\nfile: {path: a}", "file.path"),
    ],
)
def test_a_place_that_a_file_leaves_empty_is_refused(tmp_path, text, key):
    (tmp_path / "c").write_text(text)
    with pytest.raises(ConfigError, match=f"c: {key} is left empty"):
        xferkit.Config(config=tmp_path / "c")


@pytest.mark.parametrize("text", ["ttl: 5\nfile:\n", "file:\n  path:\n"])
def test_keywords_may_fill_in_what_a_file_leaves_empty(tmp_path, text):
    (tmp_path / "c").write_text(text)
    assert xferkit.Config(config=tmp_path / "c", file={"path": "kv"})["file"] == {"path": "kv"}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("file:///mnt/kv", "plain path"),
        (Path("FILE:///mnt/kv"), "plain path"),
        ("file:kv", "plain path"),
        ("s3://bucket/kv", "plain path"),
        ("redis://:hunter2@host", "plain path"),
        ("server:/export", "plain path"),
        ("${URL}", "plain path"),
        ("", "a path"),
        ("${EMPTY}", "a path"),
        ("${EMPTY}/kv", "EMPTY, which is empty"),
        (Path("${EMPTY}/kv"), "EMPTY, which is empty"),
        (" /mnt/kv", "no blank space"),
        ('"/mnt/kv"', "quotes"),
        ("~nobody-of-this-name/kv", "home directory"),
        ("/mnt/kv_$user", "names variables only"),
        (Path("$HOME/kv"), "names variables only"),
        ("${NESTED}", "names variables only"),
        ("{{ .Values.path }}", "template"),
        ("None/kv", "template"),
    ],
)
def test_a_path_that_would_lead_somewhere_else_is_refused(monkeypatch, path, message):
    for name, value in {"URL": "file:///kv", "EMPTY": "", "NESTED": "${HOME}/kv"}.items():
        monkeypatch.setenv(name, value)
    for config in (
        {"file": {"path": path}},
        {"storage": "memory", "memory": {"directory": path}},
        {"secret_file": path},
        {"config": path},
    ):
        with pytest.raises(ConfigError, match=message) as raised:
            xferkit.Config(**config).validate()
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("path", ["kv:a", "/mnt/12:30/kv", "my kv", "a~b", "Nonesuch", "kv$"])
def test_an_odd_but_plain_path_is_taken_as_it_is(path):
    assert parse_path(path) == Path(path)


@pytest.mark.parametrize("cache", ["$HOME/.cache", "file:///cache", "cache"])
def test_the_default_store_never_lies_under_the_working_directory(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    with pytest.raises(ConfigError, match="correct XDG_CACHE_HOME"):
        xferkit.Connector(helpers=False)
