"""`xferkit conformance`, and the functions beneath it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import unittest
from xml.etree import ElementTree

import psutil
import pytest

import xferkit_conformance as conformance
from tests.support import eventually, pattern, same
from xferkit import Connector

NEEDS_LENDING = "storage.publish"


def rule_flags(*rules):
    return [word for rule in rules for word in ("--rule", rule)]


def test_a_failure_names_the_rule_what_was_seen_and_a_command_that_repeats_it(
    faulty, cli, tmp_path
):
    (tmp_path / "my config.json").write_text('{"storage-never-deletes": {"path": "store"}}')
    flags = ["--config", "my config.json", "--seed", 7, *rule_flags("*.opens", "*.delete")]
    status, out, _ = cli("conformance", "storage-never-deletes", *flags)
    assert status == 1 and "FAILED (1 passed, 1 failed, 0 skipped)" in out
    (seen,) = [line for line in out.splitlines() if line.startswith("storage.delete failed: ")]
    assert "expected a miss, found 5000 bytes" in seen
    repeat = shlex.split(out.partition("repeat: xferkit")[2].splitlines()[0])
    assert repeat[-4:] == ["--seed", "7", "--config", "my config.json"]
    status, out, _ = cli(*repeat)
    assert status == 1 and seen in out


def test_json_and_junit_tell_passed_failed_and_skipped_apart(make_plugin, cli, tmp_path):
    make_plugin("noisy", "print('\\0<noise>'); Storage.delete = lambda *_: [KeyError('\\x1b')]")
    rules = rule_flags("storage.opens", "storage.delete", NEEDS_LENDING)
    status, out, _ = cli("conformance", "noisy", *rules, "--json", "--junit", "out/junit.xml")
    found = json.loads(out)
    assert status == 1 and found["counts"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert [one["outcome"] for one in found["results"]] == ["passed", "failed", "skipped"]
    cases = list(ElementTree.parse(tmp_path / "out/junit.xml").iter("testcase"))
    assert [[child.tag for child in case] for case in cases] == [[], ["failure"], ["skipped"]]
    assert "<noise>" in cases[1][0].text


@pytest.mark.parametrize(
    ("fault", "seen"),
    [
        ("__import__('time').sleep(999)", "did not return within 3 s"),
        ("os.abort()", "was ended by SIGABRT"),
        ("os._exit(0)", "exited with 0"),
        ("exit()", "SystemExit"),
    ],
)
def test_a_hang_or_a_crash_fails_its_rule_and_the_run_goes_on(make_plugin, fault, seen):
    make_plugin("dies", f"Storage.contains = lambda *_: {fault}")
    rules = ["storage.absent", "storage.true-size"]
    first, second = conformance.run("dies", only=rules, timeout=3, parallel=1).results
    assert first.outcome == "failed" and seen in first.seen
    assert ("--timeout 18" in str(first)) == ("within" in seen)
    assert second.outcome == "passed"


def test_a_factory_that_crashes_fails_the_first_rule_and_passes_none(make_plugin):
    make_plugin("stillborn", "Storage.__init__ = lambda *_: 1 / 0")
    report = conformance.run("stillborn")
    assert "ZeroDivisionError" in report.results[0].seen
    assert (report.passed, report.count("failed"), report.count("passed")) == (False, 1, 0)


@pytest.mark.parametrize(
    ("source", "flags", "said"),
    [
        ("", rule_flags(NEEDS_LENDING), "needs the capability Lending"),
        ("def check(): raise xferkit.Unavailable('no tape', 'Buy one.')", [], "no tape. Buy one."),
    ],
)
def test_a_run_in_which_nothing_ran_fails(make_plugin, cli, tmp_path, source, flags, said):
    make_plugin("idle", source)
    status, out, _ = cli("conformance", "idle", *flags, "--junit", "junit.xml")
    assert status == 1 and said in out and "FAILED, nothing ran (0 passed" in out
    assert ElementTree.parse(tmp_path / "junit.xml").find("*/testcase/failure") is not None


def test_a_hook_that_cannot_run_is_reported_and_fails_the_run_if_it_was_asked_for(make_plugin):
    make_plugin(
        "half",
        """
        @xferkit.hookimpl
        def xferkit_write():
            raise xferkit.Unavailable("no network card", "Buy one.")
        """,
    )
    report = conformance.run("half", only=["*.opens"])
    assert report.passed and "The write hook was not checked" in str(report)
    assert not conformance.run("half", only=["*.opens"], hooks=["storage", "write"]).passed


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["fiel"], 'Did you mean "file"?'),
        (["file", "--rule", "storage.nope"], "storage.exact-bytes"),
        (["file", "--hook", "write"], "has no write hook"),
        (["file", "--hook", "disk"], "is no hook"),
        (["file", "--timeout", "nan"], "timeout must be"),
        (["file", "--parallel", "0"], "parallel must be"),
        (["file", "--config", "absent.toml"], "cannot read the config file"),
        (["file", "--config", "misspelt.toml"], 'Did you mean "threads"?'),
        (["file", "--config", "flat.toml"], "must be a table"),
        (["file", "--junit", "flat.toml/junit.xml"], "cannot write"),
        (["crasher"], "cannot be imported: a process was ended by SIGABRT"),
        (["future"], "contract version 3"),
    ],
)
def test_bad_usage_exits_with_2_and_says_why(make_plugin, cli, tmp_path, arguments, said):
    make_plugin("crasher", "os.abort()")
    make_plugin("future", "CONTRACT = 3")
    (tmp_path / "misspelt.toml").write_text("file.treads = 4")
    (tmp_path / "flat.toml").write_text("file = 4")
    status, out, err = cli("conformance", *arguments)
    assert (status, out) == (2, "") and said in err


def test_a_live_store_is_left_as_it_was_even_by_rules_that_fill_one(tmp_path):
    def snapshot():
        return {one: one.is_file() and one.read_bytes() for one in tmp_path.rglob("*")}

    options, value = {"path": tmp_path / "live", "capacity": "2MiB"}, pattern((1000,))
    with Connector(storage="file", file=options) as live:
        live.save({"a": value}).result()
        before = snapshot()
        assert conformance.run("file", options, only=["*.capacity", "storage.crash"]).passed
        assert snapshot() == before
        assert same(live.load(["a"]).result()["a"], value)


def unconfined(store):
    return f"""
        store = Options(path=Path({str(store)!r}))
        del Options
        xferkit_storage = xferkit.hookimpl(lambda: Storage(store))
        """


def test_records_are_deleted_from_a_store_with_no_scratch_area(make_plugin, tmp_path):
    (store := tmp_path / "live").mkdir()
    (store / "kept").touch()
    make_plugin("shared", unconfined(store))
    assert conformance.run("shared", only=["storage.order", "connector.store-model"]).passed
    assert os.listdir(store) == ["kept"]


def test_a_store_that_evicts_is_not_touched_without_a_scratch_area(make_plugin, tmp_path):
    evicts = "Storage.touch = Storage.take_evicted = id; "
    evicts += "TRAITS = xferkit.Traits(capabilities=(xferkit.Evicting,))"
    make_plugin("lru", unconfined(tmp_path / "live") + evicts)
    report = conformance.run("lru")
    assert not report.passed and "could evict a live store" in report.unavailable["storage"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_no_scratch_area(make_plugin, tmp_path, how):
    make_plugin(
        "stuck",
        """
        def contains(self, names):
            (self.path / "stuck").touch()
            __import__("time").sleep(999)
        Storage.contains = contains
        """,
    )
    (store := tmp_path / "store").mkdir()
    (config := tmp_path / "config.json").write_text(json.dumps({"stuck": {"path": str(store)}}))
    flags = ["--config", config, "--timeout", "999", "--rule", "storage.visible"]
    run = subprocess.Popen(
        [sys.executable, "-m", "xferkit", "conformance", "stuck", *flags],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        # A shell starts background jobs with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        eventually(lambda: list(store.glob("*/stuck")), 120)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
        assert run.wait(60) == (130 if how == signal.SIGINT else -how)
    finally:
        run.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(alive, children)))
    assert len(children) >= 4 and not list(store.iterdir())


def test_check_passes_fails_and_skips_as_a_test_does(faulty, make_plugin):
    conformance.check("storage-never-deletes", "storage.opens")
    with pytest.raises(AssertionError, match=r"storage\.delete failed"):
        conformance.check("storage-never-deletes", "storage.delete")
    with pytest.raises(unittest.SkipTest, match="Lending"):
        conformance.check("storage-never-deletes", NEEDS_LENDING)
    make_plugin("idle", "def check(): raise xferkit.Unavailable('no tape', 'Buy one.')")
    with pytest.raises(AssertionError, match="no tape"):
        conformance.check("idle", "storage.opens")


def test_the_suite_goes_by_what_a_plugin_declares(make_plugin):
    make_plugin("chance", "Storage.register = Storage.allocate = lambda *_: 1 / 0")
    report = conformance.run("chance", only=["storage.opens", "storage.absent", "storage.allocate"])
    assert [one.outcome for one in report.results] == ["passed", "passed", "skipped"]
    make_plugin("boaster", "TRAITS = xferkit.Traits(capabilities=(xferkit.Evicting,))")
    (result,) = conformance.run("boaster", only=["storage.opens"]).results
    assert "lacks part of xferkit.Evicting: touch, take_evicted" in result.seen


def test_it_takes_the_config_that_doctor_takes_and_shows_its_progress(make_plugin, cli, tmp_path):
    make_plugin(
        "mine",
        """
        def contains(self, names):
            (self.path.parent / "was-here").touch()
            return [False] * len(names)
        Storage.contains = contains
        """,
    )
    tiers = [{"plugin": "mine", "name": name, "options": {"path": name}} for name in "ab"]
    tiers.append({"plugin": "file", "read_only": True})
    config = {"kv_connector": "XferkitConnector", "kv_role": "kv_both"}
    (tmp_path / "c").write_text(
        json.dumps(config | {"kv_connector_extra_config": {"storage": tiers}})
    )
    (tmp_path / "b").mkdir()
    status, out, err = cli("conformance", "b", "--config", "c", *rule_flags("*.absent", "*.delete"))
    assert status == 1 and os.listdir(tmp_path / "b") == ["was-here"]
    assert "1. storage.absent passed" in err and "2. storage.delete failed" in err
    assert "repeat: xferkit conformance b --rule storage.delete" in out
    assert "Name one of: a, b" in cli("conformance", "mine", "--config", "c")[2]
    assert "is read-only" in cli("conformance", "file", "--config", "c")[2]


def test_staging_that_queues_rightly_passes_its_rules(make_plugin):
    make_plugin(
        "queues",
        """
        from tests.conformance.broken.staging import Queueing
        TRAITS = xferkit.Traits(capabilities=(xferkit.Queueing,))
        xferkit_staging = xferkit.hookimpl(lambda: Queueing())
        """,
    )
    rules = ["staging.opens", "staging.queued", "staging.checksums", "staging.checked"]
    assert conformance.run("queues", only=rules).count("passed") == 4
