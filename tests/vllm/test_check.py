"""The doctor says before any weights load whether a model and vLLM's arguments are served."""

import json

import pytest

from tests.vllm.servers import tiny_model
from xferkit import ConfigError
from xferkit.tools.cli import main
from xferkit.vllm.check import check

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def test_a_model_that_is_served_is_named(model):
    found = check([model, "--port=8123", "--max-model-len", "512"], {})
    assert found == "LlamaForCausalLM, known by its hashed weights"


def test_weights_that_do_not_come_from_the_files_are_said_to_be_known_otherwise(model):
    found = check([model, "--load-format=dummy"], {})
    assert found == "LlamaForCausalLM, known by its resident weights: the load format is dummy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hf-overrides", '{"is_causal": false}'], "not causal"),
        (["--tensor-paralel-size=2"], "vLLM does not take these arguments: .*--tensor-paralel"),
    ],
)
def test_what_a_server_would_refuse_is_refused(model, arguments, message):
    with pytest.raises(ConfigError, match=message):
        check([model, *arguments], {})


def test_the_doctor_gives_the_cause_and_the_fix(tmp_path, capsys):
    hybrid = {
        "model_type": "lfm2",
        "num_hidden_layers": 2,
        "layer_types": ["conv", "full_attention"],
    }
    config = json.dumps({"pool_size": "16MiB", "file": {"path": str(tmp_path / "store")}})
    arguments = [tiny_model(tmp_path / "model", **hybrid), "--no-enable-prefix-caching"]
    assert main(["doctor", "--json", "--config", config, "--vllm", *arguments]) == 1
    found = json.loads(capsys.readouterr().out)["checks"][-1]
    assert (found["check"], found["fix"]) == ("model", "Add --enable-prefix-caching.")
