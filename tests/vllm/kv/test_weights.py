"""KV is stored only under a name for the weights and the adapter that computed it."""

import copy
import hashlib
import json
import time

import pytest
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from tests.vllm.engines import BLOCK, Model, run
from tests.vllm.kv.stores import PUSHING, TOKENS, answered, loaded, skipped
from tests.vllm.servers import prompt
from xferkit.vllm import identity

pytestmark = pytest.mark.vllm

WHOLE = 6 * BLOCK


def write(rank, version=1):
    rank.weights["version"].data.fill_(version)


def settle():
    time.sleep(0.02)  # A file's times are coarser than the clock.


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"first")
    return folder


@pytest.fixture
def start_from(start, memory, monkeypatch):
    """Starts an engine from a folder. Its ranks have the weights `version`, whatever it holds."""

    def start_from(folder, version=0, load_format="auto", meanwhile=None, config=(), **more):
        def change(config):
            config.model_config.model, config.load_config.load_format = str(folder), load_format
            settle()
            config.instance_id = str(time.time_ns())
            settle()
            config.stand_in_weights = version
            if meanwhile:
                meanwhile()

        return start(memory | {"weights_id": None, **dict(config)}, change=change, **more)

    return start_from


def test_the_same_files_share_at_any_parallel_size(start_from, folder):
    loaded(start_from(folder))
    assert loaded(start_from(folder, load_format="safetensors", tp=2)) == WHOLE


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "load_format", ["model_share", "ipc_cache", "tensorizer", "npcache", "dummy", "a plugin's"]
)
def test_weights_from_another_loader_are_known_by_what_is_resident(
    start_from, folder, load_format, tp
):
    loaded(start_from(folder, tp=tp))
    assert loaded(start_from(folder, 1, load_format, tp=tp)) == 0
    assert loaded(start_from(folder, 1, load_format, tp=tp)) == WHOLE
    assert loaded(start_from(folder, 2, load_format, tp=tp)) == 0
    assert loaded(start_from(folder, tp=tp)) == WHOLE


def overwrite(folder):
    (folder / "model.safetensors").write_bytes(b"tuned")


def rename_into_place(folder):
    folder.rename(folder.with_name("old"))
    folder.with_name("new").rename(folder)


def relink(folder):
    (link := folder.with_name("latest")).unlink()
    link.symlink_to(folder.with_name("new"))


@pytest.mark.parametrize("replace", [overwrite, rename_into_place, relink])
def test_files_that_are_replaced_during_the_start_do_not_name_what_was_loaded(
    start_from, folder, replace
):
    folder.with_name("new").mkdir()
    overwrite(folder.with_name("new"))
    (link := folder.with_name("latest")).symlink_to(folder)
    loaded(start_from(link, meanwhile=lambda: replace(folder)))
    assert loaded(start_from(link, 1)) == 0
    assert loaded(start_from(link, 1)) == WHOLE


def test_a_first_download_is_named_by_its_files_until_they_are_overwritten(start_from, tmp_path):
    snapshot = tmp_path / "models--a--b" / "snapshots" / "c0ffee"
    blob = snapshot.parents[1] / "blobs" / hashlib.sha256(b"first").hexdigest()

    def download():
        for made in (snapshot, blob.parent):
            made.mkdir(parents=True)
        blob.write_bytes(b"first")
        (snapshot / "model.safetensors").symlink_to(blob)

    loaded(start_from(snapshot, meanwhile=download))
    assert loaded(start_from(snapshot)) == WHOLE
    overwrite(snapshot)
    assert loaded(start_from(snapshot, 1)) == 0


def test_the_files_that_an_index_chooses_count(start_from, folder):
    def choose(name):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"w": name}})
        )

    (folder / "other.safetensors").write_bytes(b"other")
    choose("model.safetensors")
    loaded(start_from(folder))
    choose("other.safetensors")
    assert loaded(start_from(folder, 1)) == 0
    choose("shards/one.safetensors")
    for version in (2, 3):
        (folder / "shards" / "one.safetensors").write_text(f"{version}")
        assert loaded(start_from(folder, version)) == 0
    assert loaded(start_from(folder, 3)) == WHOLE


def test_weights_from_beyond_the_folder_are_known_by_what_is_resident(
    start_from, folder, monkeypatch
):
    monkeypatch.setattr("tests.vllm.engines.OneWeight.secondary_weights", ["tower"], raising=False)
    loaded(start_from(folder))
    assert [loaded(start_from(folder, version)) for version in (1, 0)] == [0, WHOLE]


def test_a_pair_with_equal_resident_weights_has_one_identity(start_from, folder):
    engines = [start_from(folder, version, "dummy", config=PUSHING) for version in (1, 1, 2)]
    first, second, other = (one.scheduler.connector._half._engine.identity for one in engines)
    assert first == second and identity.difference(first, other) == "weights"


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("how", ["a named call", "a function", "load_weights"])
def test_weights_that_change_with_no_reset_poison_nothing(start, memory, tp, how):
    engine, later = start(memory, tp=tp), prompt(WHOLE + 1, seed=1)
    loaded(engine)
    if how == "load_weights":
        for rank in engine.core.model_executor.ranks:
            rank.weights.load_weights(1)
    else:
        engine.core.collective_rpc("reset_weights" if how == "a named call" else write)
    skipped(engine, later)
    fresh = start(memory, tp=tp)
    assert (loaded(fresh, later), loaded(fresh)) == (0, WHOLE)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_request_that_ran_a_step_with_other_weights_is_not_saved(
    start, memory, tp, overlap, monkeypatch
):
    engine = start(memory, tp=tp, overlap=overlap, batch=2 * BLOCK)
    with monkeypatch.context() as patches:
        patches.setattr("tests.vllm.engines.np.array_equal", lambda *_: True)  # Its KV is mixed.
        answer = engine.add(TOKENS, 1)
        for version in (1, 0):
            before = answer.computed
            run(engine, until=lambda before=before: answer.computed > before)
            engine.core.collective_rpc(write, args=(version,))
        run(engine)
    assert loaded(start(memory, tp=tp)) <= 2 * BLOCK


def test_a_call_that_changes_nothing_costs_no_hit(start, memory):
    engine = start(memory, tp=2)
    loaded(engine)
    engine.core.collective_rpc(lambda rank: None)
    assert loaded(engine) == WHOLE


def test_weights_that_no_checksum_sees_are_shared_with_nobody_once_written(
    start, memory, monkeypatch
):
    monkeypatch.setattr("xferkit.vllm.weights._has_hidden_weights", lambda _: True)
    engines = [start(memory) for _ in range(2)]
    assert [loaded(engine) for engine in engines] == [0, WHOLE]
    for engine in engines:
        engine.core.collective_rpc(lambda rank: None)
    assert [loaded(engine) for engine in engines] == [0, 0]


class TensorRequest(LoRARequest):
    pass


@pytest.fixture
def adapted(start, memory, tmp_path):
    """Gives a function that starts an engine, and one that writes the adapter's files."""

    def replace(content):
        settle()
        (tmp_path / "adapter_model.safetensors").write_text(content)

    def change(config):
        config.lora_config = LoRAConfig()

    replace("old")
    return lambda: start(memory, change=change), replace, LoRARequest("a", 1, str(tmp_path))


def test_an_adapter_whose_files_were_replaced_after_it_was_read_is_not_stored(adapted):
    start, replace, lora = adapted
    engine = start()
    engine.core.add_lora(lora)
    replace("new")
    skipped(engine, lora_request=lora)
    # Now it runs the new files, but vLLM's own cache still has the old ones' KV.
    engine.core.add_lora(lora)
    assert skipped(engine, lora_request=lora) == WHOLE
    assert loaded(start(), prompt(BLOCK + 1), lora_request=lora) == 0
    later = prompt(WHOLE + 1, seed=1)
    assert [loaded(engine, later, lora_request=lora) for _ in range(2)] == [0, WHOLE]


def test_an_adapter_that_came_as_tensors_is_not_stored(adapted):
    start, _, lora = adapted
    engine = start()
    engine.core.add_lora(TensorRequest("a", 1, lora.lora_path))
    assert [loaded(engine, lora_request=lora) for _ in range(2)] == [0, 0]


def test_a_prefill_that_keeps_only_the_drafters_context_pairs_with_its_decode(start, memory):
    def identity_of(only_context):
        def change(config):
            config.speculative_config = copy.copy(config.speculative_config)
            config.speculative_config.prefill_context_kv_only = only_context

        model = Model(layers=("full", "draft"), speculation="eagle")
        engine = start(PUSHING, model, change=change)
        answered(engine, TOKENS, 1)
        return engine.scheduler.connector._half._engine.identity

    assert identity_of(True) == identity_of(False)
