"""The KV that release 0.1.0 stored from vLLM 0.35 still hits whole.

`released-0.1.0.tar.xz` holds that release's stores, one for each of `CASES`. They were written by
`write_stores`, with that release's source on the path. Keys cover the model's config, whose
defaults change with transformers, so the archive has that config too.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.vllm.engines import BLOCK, Model, continuation, run
from tests.vllm.servers import prompt

pytestmark = pytest.mark.vllm

ARCHIVE = Path(__file__).with_name("released-0.1.0.tar.xz")
# For each store: the model, the TP size and the prompt's blocks. The first would have spans today.
CASES = {
    "long": (Model(heads=1, layers=("full",)), 1, 82),
    "two ranks": (Model(), 2, 4),
    "window": (Model(heads=1, layers=("window", "full")), 1, 6),
    "state": (Model(heads=1, layers=("state", "full")), 1, 4),
}


def ask(start, folder, name, tp):
    """Gives the engine, and how many tokens of the prompt it computed."""
    model, _, blocks = CASES[name]

    def change(config):
        hf_config, saved = config.model_config.hf_config, folder / "config.json"
        if not saved.exists():
            saved.write_text(hf_config.to_json_string(use_diff=False))
        hf_config.to_dict = lambda: json.loads(saved.read_text())
        config.model_config.max_model_len = 1500

    config = {"file": {"path": str(folder / name / "store")}}
    engine, tokens = start(config, model, tp=tp, change=change), prompt(blocks * BLOCK + 1)
    answer = engine.add(tokens, 1)
    run(engine)
    assert answer.tokens == continuation(tokens, 1)
    return engine, answer.computed


def write_stores(start, folder):
    for name, (_, tp, _) in CASES.items():
        ask(start, folder, name, tp)


@pytest.mark.parametrize(("name", "tp"), [*((name, 1) for name in CASES), ("two ranks", 2)])
def test_a_released_store_hits_whole_and_is_not_written_again(start, tmp_path, name, tp):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    engine, computed = ask(start, tmp_path, name, tp)
    assert (computed, engine.counts["saves"]) == (1, 0)
