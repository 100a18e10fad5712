import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from xferkit.tools.cli import main

CHECKOUT = Path(__file__).parents[2]
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A small Llama with random weights, so that no download is needed."""
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_loads_a_users_prompt_in_a_new_process(model, tmp_path, capsys, device):
    (tmp_path / "prompt.txt").write_text("\r\n".join(WORDS * 20), encoding="utf-16")
    assert main(["demo", str(tmp_path / "prompt.txt"), "--model", model, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["same_bytes"] and report["same_continuation"]
    assert report["prompt_tokens"] == 180 and device in ("any", report["device"])


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot read the prompt"), ("", "has 0 tokens"), ("a " * 3000, "3000")],
    ids=["missing", "empty", "too long"],
)
def test_the_demo_names_what_is_wrong_with_a_prompt(model, tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "prompt.txt").write_text(text)
    assert main(["demo", str(tmp_path / "prompt.txt"), "--model", model]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_outside_the_checkout(tmp_path, source):
    def run(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True, timeout=800)

    clone, python = tmp_path / "clone", tmp_path / "venv/bin/python"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "site")
    shutil.copytree(CHECKOUT, clone, ignore=junk)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir=dist", clone)
        [package] = tmp_path.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run(*git, *command, cwd=clone)
        package = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    shutil.rmtree(clone)
    # The dependencies are lent. Their folders' own .pth files, which lead to the checkout, are not.
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    lent = [path for path in sys.path if path.endswith("-packages")]
    (site / "lent.pth").write_text("\n".join([sysconfig.get_path("purelib"), *lent]))
    assert run(python, "-c", "import xferkit; print(xferkit.__file__)").startswith(str(site))
    report = json.loads(run(tmp_path / "venv/bin/xferkit", "demo", "--json"))
    assert report["same_bytes"] and report["same_continuation"] and report["prompt_tokens"] > 1000
