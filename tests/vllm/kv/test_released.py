"""The KV that earlier releases stored from vLLM still hits whole.

Each archive in `released/` is named after the commit and the vLLM that wrote it, and has a store
for each case. To write one, put that commit's source on the path, and run this file with
`XFERKIT_WRITE_RELEASED` set to the commit. Keys cover the model's config, whose defaults change
with transformers, so an archive has that config too.
"""

import json
import os
import tarfile
import time
from pathlib import Path

import attrs
import pytest
import vllm
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

ARCHIVES = Path(__file__).with_name("released")
VERSION = ".".join(vllm.__version__.split(".")[:2])
SMALL = Model(heads=1, layers=("full",))


@attrs.frozen
class Case:
    model: Model = SMALL
    blocks: int = 2
    tp: int = 1
    salt: str | None = None
    by_files: bool = False
    has_adapter: bool = False
    is_updated: bool = False


FIRST_CASES = {
    "long": Case(blocks=82),  # The first release stored it without spans.
    "two ranks": Case(Model(), 4, tp=2),
    "window": Case(Model(heads=1, layers=("window", "full")), 6),
    "state": Case(Model(heads=1, layers=("state", "full")), 4),
}
CASES = FIRST_CASES | {
    "salt": Case(salt="tenant"),
    "drafter": Case(Model(heads=1, layers=("full", "draft"), speculation="eagle")),
    "weight files": Case(by_files=True),
    "adapter": Case(has_adapter=True),
    "updated weights": Case(is_updated=True),
}


def ask(start, folder, name, tp):
    """Gives the engine, and how many tokens of the prompt it computed."""
    case, files = CASES[name], folder / "files"
    files.mkdir()
    for file in ("model-1.safetensors", "model-2.safetensors"):
        (files / file).write_text(file)
    listed = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (files / "model.safetensors.index.json").write_text(json.dumps(listed))
    (adapter := folder / "adapter").mkdir(exist_ok=True)
    (adapter / "adapter_model.safetensors").write_text("adapter")

    def change(config):
        models = {"config": config.model_config}
        if case.model.speculation:
            models["draft"] = config.speculative_config.draft_model_config
        for file, model in models.items():
            if not (saved := folder / f"{file}.json").exists():
                saved.write_text(model.hf_config.to_json_string(use_diff=False))
            model.hf_config.to_dict = lambda saved=saved: json.loads(saved.read_text())
        config.model_config.max_model_len = 1500
        config.lora_config = LoRAConfig() if case.has_adapter else None
        if case.by_files:
            config.model_config.model, config.instance_id = str(files), str(time.time_ns())

    config = {"file": {"path": str(folder / name / "store")}}
    config |= {"weights_id": None} if case.by_files else {}
    engine = start(config, case.model, tp=tp, change=change)
    if case.is_updated:
        engine.reload_weights(1)
        engine.forget()
    lora = LoRARequest("tuned", 1, str(adapter)) if case.has_adapter else None
    tokens = prompt(case.blocks * BLOCK + 1 + bool(case.model.speculation))
    answer = engine.add(tokens, 1, cache_salt=case.salt, lora_request=lora)
    run(engine)
    assert answer.tokens == continuation(tokens, 1)
    for file in files.iterdir():
        file.unlink()
    files.rmdir()
    return engine, answer.computed - bool(case.model.speculation)


if commit := os.environ.get("XFERKIT_WRITE_RELEASED"):

    def test_write_an_archive(start, tmp_path):
        for name, case in CASES.items():
            engine, _ = ask(start, tmp_path, name, case.tp)
            assert engine.counts["saves"]
        with tarfile.open(ARCHIVES / f"{commit}-vllm-{VERSION}.tar.xz", "w:xz") as archive:
            archive.add(tmp_path, ".")


@pytest.mark.parametrize(
    ("release", "name", "tp"),
    [
        (release, name, tp)
        for release, cases in {"5d8411c": FIRST_CASES, "a39fab4": CASES}.items()
        if (ARCHIVES / f"{release}-vllm-{VERSION}.tar.xz").exists() or release == "a39fab4"
        for name, case in cases.items()
        for tp in {1, case.tp}
    ],
)
def test_a_released_store_hits_whole_and_is_not_written_again(start, tmp_path, release, name, tp):
    with tarfile.open(ARCHIVES / f"{release}-vllm-{VERSION}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    engine, computed = ask(start, tmp_path, name, tp)
    assert (computed, engine.counts["saves"]) == (1, 0)
