import json
import os
import subprocess
import sys

import pytest

import xferkit_conformance as conformance
from tests import installing
from tests.conformance.outcomes import assert_conforms


@pytest.fixture
def generate(cli, tmp_path, monkeypatch):
    def make(name, *flags):
        status, out, _ = cli("new-plugin", name, *flags, "--json")
        assert status == 0 and all((tmp_path / one).is_file() for one in json.loads(out)["files"])
        installing.install_project(monkeypatch, tmp_path / name, tmp_path / "site")
        return tmp_path / name

    return make


@pytest.mark.parametrize(
    "hook",
    # These two only take longer than the others, and test_broken.py runs much of them anyway.
    ["storage", "staging", "notify"]
    + [pytest.param(hook, marks=pytest.mark.system) for hook in ("write", "reservation")],
)
def test_a_new_plugin_conforms(generate, hook):
    generate("My-plugin_2", "--hook", hook)
    assert_conforms(conformance.run("my-plugin-2"), [f"{hook}.exact-bytes"])


def test_the_tests_that_come_with_a_new_plugin_run_under_pytest(generate):
    command = [sys.executable, "-m", "pytest", "-q", "-k", "absent or publish"]
    done = subprocess.run(command, cwd=generate("mine"), capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed, 1 skipped" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *(
            (name, "cannot name a plugin")
            for name in ("", "../up", "a b", "a\n", "9", "é", "a" * 65)
        ),
        ("File", "installed already"),
        ("pool-size", "own config"),
        ("conformance", "would hide xferkit_conformance"),
        ("taken", "exists already"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(cli, tmp_path, name, said):
    (tmp_path / "taken").mkdir()
    status, _, err = cli("new-plugin", name)
    assert status == 2 and said in err
    assert os.listdir(tmp_path) == ["taken"] and not os.listdir(tmp_path / "taken")


@pytest.mark.vllm
@pytest.mark.timeout(900)
def test_real_vllm_selects_a_new_plugin_by_name_and_gets_a_hit(cli, tmp_path, monkeypatch):
    from tests.vllm.servers import BLOCK, Server, kv_config, prompt, tiny_model

    assert cli("new-plugin", "mystore")[0] == 0
    installing.pip_install(monkeypatch, tmp_path / "mystore", tmp_path / "site")
    assert cli("conformance", "mystore", "--rule", "*exact-bytes")[0] == 0

    config = kv_config(storage="mystore", mystore={"path": str(tmp_path / "store")})
    server = Server(tmp_path / "server.log", tiny_model(tmp_path / "model"), config)
    try:
        tokens = prompt(3 * BLOCK + 5)
        expected = server.ready().tokens(tokens)
        server.wait_count("saves", 3)
        server.forget()
        assert server.tokens(tokens) == expected
        server.wait_count("hits", 3)
        assert server.count("hits", "mystore") >= 3
    finally:
        server.kill()
