"""Finding plugins, and what they declare. One that cannot be used says why, and breaks no other."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

import xferkit
from tests import installing
from tests.support import pattern
from xferkit.tools.cli import main

REASONS = {
    "import a_missing_library": "No module named 'a_missing_library'",
    "def (": "SyntaxError",
    "raise SystemExit(3)": "SystemExit",
    "print('noise'); 1 / 0": "ZeroDivisionError",
    "CONTRACT = 3": "contract version 3, and this xferkit has 2",
    "CONTRACT = '1'": "contract version '1'",
    "CONTRACT = 1": "contract version 1, and this xferkit has 2. In its module, set CONTRACT = 2",
    "del CONTRACT, TRAITS": "contract version 1, and this xferkit has 2. In its module, set",
    "CONTRACT = xferkit.CONTRACT": "CONTRACT",
    "TRAITS = {'helper': True}": "its TRAITS has another type",
    "del xferkit_storage": "implements no hook",
    "xferkit_storge = xferkit.hookimpl(lambda options: None)": "xferkit_storge",
    "xferkit_storage = xferkit.hookimpl(lambda config: None)": "config",
    "class Options: pass": "not an attrs class",
    "Options = Options()": "not an attrs class",
    "@attrs.frozen\nclass Options: size: 'Sise' = 1": "Sise",
    "Options = attrs.make_class('Options', ['size'])": "size has no type",
    "def check(): raise xferkit.Unavailable('no tape drive', 'Plug one in.')": "no tape drive",
    "def check(): raise KeyError('oops')": "oops",
}


@pytest.mark.parametrize(("source", "reason"), REASONS.items())
def test_it_is_listed_with_the_reason_and_the_others_work(make_plugin, cli, source, reason):
    make_plugin("bad", source)
    status, out, _ = cli("plugins", "--json")
    listed = {one["name"]: one for one in json.loads(out)}
    assert status == 0 and listed["file"]["available"]
    assert not listed["bad"]["available"] and reason in listed["bad"]["problem"]
    with pytest.raises(xferkit.Unavailable, match=reason):
        xferkit.Connector(storage="bad")
    with xferkit.Connector(storage="file") as connector:
        assert connector.save({"a": pattern((9,))}).result() == {"a": True}


def test_two_packages_with_one_name_are_both_named(make_plugin, tmp_path):
    make_plugin("twin")
    installing.advertise(tmp_path / "site", "rival", {"twin": "xferkit_plugins.file"})
    (found,) = xferkit.installed_plugins("twin")
    assert "xferkit-twin" in found.problem and "rival" in found.problem


def test_a_plugin_that_the_config_does_not_name_is_never_imported(make_plugin, tmp_path):
    make_plugin("idle", f"Path({str(tmp_path / 'imported')!r}).touch()")
    xferkit.Connector(storage="file").close()
    assert not (tmp_path / "imported").exists()
    xferkit.installed_plugins("idle")
    assert (tmp_path / "imported").exists()


def test_plugins_lists_hooks_and_why_one_cannot_run(capsys):
    assert main(["plugins", "--json"]) == 0
    plugins = {one["name"]: one for one in json.loads(capsys.readouterr().out)}
    assert (plugins["file"]["hooks"], plugins["file"]["available"]) == (["storage"], True)
    assert sorted(plugins["zmq"]["hooks"]) == ["notify", "reservation"]
    assert plugins["hf3fs"]["available"] or "hf3fs_fuse" in plugins["hf3fs"]["problem"]


def test_a_connector_imports_only_the_plugins_that_it_uses(tmp_path):
    code = (
        "import sys, torch, xferkit; xferkit.Connector().save({'a': torch.ones(1)}).result();"
        "print(*sorted(name for name in sys.modules if name.startswith('xferkit_plugins.')))"
    )
    found = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=200)
    assert {name.split(".")[1] for name in found.split()} == {"file", "host"}


REGISTERS = "Storage.register = lambda self, region: (self.path / 'registered').touch()\n"


@pytest.mark.parametrize(
    ("declaration", "called"),
    [
        ("TRAITS = xferkit.Traits()", False),
        ("del TRAITS", False),
        ("TRAITS = xferkit.Traits(capabilities=(xferkit.Registering,))", True),
        ("del CONTRACT; TRAITS = xferkit.Traits(capabilities=(xferkit.Registering,))", True),
    ],
)
def test_a_method_named_register_counts_only_if_declared(
    make_plugin, tmp_path, declaration, called
):
    make_plugin("mine", REGISTERS + declaration)
    with xferkit.Connector(storage="mine", mine={"path": tmp_path / "store"}) as connector:
        assert connector.save({"a": pattern((9,))}).result() == {"a": True}
    assert (tmp_path / "store/registered").exists() == called


def test_a_plugin_with_a_shipped_ones_name_is_refused(make_plugin):
    make_plugin("hf3fs")
    with pytest.raises(xferkit.Unavailable, match=r"both provide it.*rename its entry point"):
        xferkit.Connector(storage="hf3fs")


def test_version_prints_the_installed_release(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"xferkit {version('xferkit')}\n"
