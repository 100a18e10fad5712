"""What an instance says at its start: its room in tokens, its peers, and other namespaces."""

import contextlib
import json
import logging
import os
import re
import tarfile
import threading

import pytest
import vllm

from tests import cloud
from tests.support import eventually
from tests.vllm.engines import Model
from tests.vllm.kv.stores import PUSHING, TOKENS, loaded, paths, skipped
from tests.vllm.kv.test_released import ARCHIVES, VERSION, ask
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm


@pytest.fixture
def said(caplog):
    """Gives what a pattern finds in the log, once every survey has ended."""
    caplog.set_level("INFO", "xferkit")

    def said(pattern):
        eventually(lambda: not any("survey" in one.name for one in threading.enumerate()))
        return re.findall(pattern, "\n".join(caplog.messages))

    return said


def keep_every(tokens):
    return lambda config: setattr(config.cache_config, "prefix_cache_retention_interval", tokens)


@pytest.mark.parametrize(
    ("model", "more"),
    [
        (Model(), {}),
        (Model(), {"tp": 2, "pp": 2}),
        (Model(), {"tp": 4}),  # Each head lies on two ranks.
        (Model(page="mla"), {"tp": 2}),
        (Model(layers=("window", "full")), {}),
        (Model(layers=("window", "full")), {"change": keep_every(256)}),
        (Model(layers=("window", "full")), {"change": keep_every(None)}),
        (Model(layers=("state", "full")), {}),
        (Model(layers=("state", "full")), {"change": keep_every(None)}),
        (Model(layers=("state", "state")), {}),
    ],
)
def test_the_capacity_in_tokens_is_what_such_prompts_take(start, store, said, model, more):
    store["file"]["capacity"] = "1GiB"
    # Saves may hold half of the blocks. With room for the whole prompt, a slow disk skips none.
    engine = start(store | {"helpers": False}, model, blocks=2200, batch=2048, **more)
    (room,) = said(r"1\.00 GiB, ([\d,]+) tokens")
    (length,) = said(r"prompts of ([\d,]+) tokens")
    length = int(length.replace(",", ""))
    skipped(engine, prompt(length + 1))
    taken = sum(-(-path.stat().st_size // 4096) * 4096 for path in paths(store))
    assert int(room.replace(",", "")) == pytest.approx(2**30 / taken * length, rel=0.02)


def test_one_side_of_a_pair_says_where_it_listens_and_whom_it_may_contact(start, said):
    engine = start(PUSHING | {"peers": ["127.0.0.1", "127.0.1.0/24:7400"]}, tp=2)
    half = engine.scheduler.connector._half
    assert said("xferkit hands over KV by tcp: (.*)") == [
        f"listens on {half._handoff.mailbox.address}; its ranks on "
        f"{', '.join(half._engine.addresses)}; peers: 127.0.0.1, 127.0.1.0/24:7400"
    ]


def renamed(config):
    config.model_config.model = "another/model"


@pytest.mark.parametrize(
    ("config", "model", "more", "differs"),
    [
        ({}, Model(), {"tp": 2}, None),
        ({"weights_id": "other"}, Model(), {"change": renamed}, None),
        ({"weights_id": "retrained"}, Model(), {}, "weights"),
        ({}, Model(block=32), {}, "KV layout"),
        ({}, Model(block=32), {"change": renamed}, "KV layout"),
        ({}, Model(), {"pp": 2}, "pipeline stages"),
    ],
)
def test_it_says_what_differs_from_the_models_other_namespace(
    start, memory, said, config, model, more, differs
):
    skipped(start(memory))
    engine = start(memory | config, model, **more)
    theirs, ours = said(r"namespace for KV is (\S+)")
    found = said(r"in memory under the namespace (\S+), which differs in: (.*?)\. Those")
    assert found == ([(theirs, differs)] if differs else [])
    assert bool(skipped(engine)) == (ours == theirs)


# An S3 server takes 15 s to start.
@pytest.fixture(
    params=["file", "redis", *(["s3"] if os.environ.get("XFERKIT_TEST_S3_START") else [])]
)
def tier(request, tmp_path, store, monkeypatch):
    if request.param == "file":
        yield store
        return
    cloud.forbid_other_credentials(monkeypatch, tmp_path)
    server = (cloud.Redis if request.param == "redis" else cloud.Seaweed)(tmp_path)
    yield {"storage": request.param, request.param: server.options}
    server.close()


def test_after_an_upgrade_the_old_namespace_is_named_and_can_be_purged(
    start, tier, said, cli, monkeypatch
):
    tier |= {"helpers": False}
    with monkeypatch.context() as patch:
        patch.setattr(vllm, "__version__", "0.31.2")
        skipped(start(tier))
    assert not said("under the namespace")
    skipped(engine := start(tier))
    old, new = said(r"namespace for KV is (\S+)")
    assert said(r"under the namespace (\S+), which differs in: (.*?)\. Those") == [
        (old, f"vLLM version (0.31 there, {VERSION} here)")
    ]

    def namespaces():
        (found,) = json.loads(cli("cache", "info", "--json", "--config", json.dumps(tier))[1])[
            "tiers"
        ]
        return {name: one["vllm"] for name, one in found["namespaces"].items()}

    assert namespaces() == {old: "0.31", new: VERSION}
    assert cli("cache", "purge", "--config", json.dumps(tier), "--namespace", old)[0] == 0
    assert namespaces() == {new: VERSION} and loaded(engine) == len(TOKENS) - 5


def test_a_reset_and_new_weights_each_begin_a_namespace(start, memory, said):
    engine = start(memory)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    skipped(engine)
    engine.reload_weights(1)
    loaded(engine)
    start(memory)
    reset, reloaded = said(r"namespace for KV is now (\S+)")
    assert dict(said(r"under the namespace (\S+), which differs in: (.*?)\. Those")) == {
        reset: "connector reset",
        reloaded: "weights, connector reset",
    }


@pytest.mark.parametrize("release", ["5d8411c", "a39fab4"])
@pytest.mark.parametrize("version", ["0.35.0", "0.37.0"])
def test_a_released_store_is_recognised(start, tmp_path, said, cli, monkeypatch, release, version):
    with tarfile.open(ARCHIVES / f"{release}-vllm-0.35.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(vllm, "__version__", version)
    ask(start, tmp_path, "two ranks", 1)
    ((name, why),) = said(r"under the namespace (\S+), (.*)")
    if version == "0.35.0":
        assert why.startswith("from an earlier xferkit. Those records hit")
    else:
        assert why.startswith("which differs in: vLLM version (0.35 there, 0.37 here).")
    config = json.dumps({"file": {"path": str(tmp_path / "two ranks/store")}})
    assert name in cli("cache", "info", "--config", config)[1]
    assert "removed 8 records" in cli("cache", "purge", "--config", config, "--namespace", name)[1]


def test_a_listing_that_hangs_holds_up_no_request_and_ends_with_the_engine(
    start, make_plugin, said, tmp_path
):
    listing = tmp_path / "listing"
    source = f"""
        import pathlib, time
        TRAITS = xferkit.Traits(capabilities=(xferkit.Listing,))
        def pages(self):
            pathlib.Path({str(listing)!r}).touch()
            time.sleep(600)
        Storage.pages = Storage.read_starts = pages
    """
    make_plugin("stuck", source)
    engine = start({"storage": "stuck", "stuck": {"path": str(tmp_path)}, "helpers": False})
    eventually(listing.exists)
    skipped(engine)
    (survey,) = [one for one in threading.enumerate() if "survey" in one.name]
    engine.scheduler.connector.checkpoint_prepare()
    assert not survey.is_alive() and not said("could not look")


def test_a_helpers_warning_reaches_vllms_handler_and_no_other(start, make_plugin, tmp_path):
    source = """
        import logging, os
        TRAITS = xferkit.Traits(helper=True)
        @xferkit.hookimpl
        def xferkit_storage(options):
            logging.getLogger("xferkit.chatty").warning("opened in %d", os.getpid())
            return Storage(options)
    """
    make_plugin("chatty", source)
    seen = {"vllm": [], "root": []}
    with contextlib.ExitStack() as stack:
        for name, records in seen.items():
            handler = logging.Handler()
            handler.emit = records.append
            logging.getLogger(name).addHandler(handler)
            stack.callback(logging.getLogger(name).removeHandler, handler)
        start({"storage": "chatty", "chatty": {"path": str(tmp_path)}})
    own = [one.getMessage() for one in seen["vllm"] if one.name == "xferkit.chatty"]
    # The worker has a helper, and so has the scheduler.
    assert len(own) == len(set(own) - {f"opened in {os.getpid()}"}) == 2
    assert not [one for one in seen["root"] if one.name.startswith("xferkit")]
