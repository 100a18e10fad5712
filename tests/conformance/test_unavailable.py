"""A third party's plugin that cannot be used says why, and breaks no other."""

import json

import pytest

import xferkit
from tests.conformance import install
from tests.support import pattern

REASONS = {
    "import a_missing_library": "No module named 'a_missing_library'",
    "def (": "SyntaxError",
    "raise SystemExit(3)": "SystemExit",
    "print('noise'); 1 / 0": "ZeroDivisionError",
    "CONTRACT = 3": "contract version 3, and this xferkit has 2",
    "CONTRACT = '1'": "contract version '1'",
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
    install.advertise(tmp_path / "site", "rival", {"twin": "xferkit_plugins.file"})
    (found,) = xferkit.installed_plugins("twin")
    assert "xferkit-twin" in found.problem and "rival" in found.problem


def test_a_plugin_that_the_config_does_not_name_is_never_imported(make_plugin, tmp_path):
    make_plugin("idle", f"Path({str(tmp_path / 'imported')!r}).touch()")
    xferkit.Connector(storage="file").close()
    assert not (tmp_path / "imported").exists()
    xferkit.installed_plugins("idle")
    assert (tmp_path / "imported").exists()
