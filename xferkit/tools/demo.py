"""The demo: a real model's KV cache is saved by one process and loaded by another."""

import hashlib
import inspect
import json
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any

import attrs
import torch

from xferkit import Connector, InputError, TransferError, Unavailable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 20
_SECOND_PROCESS_SECONDS = 1800

KV = dict[str, torch.Tensor]


@attrs.frozen
class Generation:
    first_token_seconds: float
    kv_sha256: str
    continuation: list[int]


def run(
    text: str, name: str, config_file: str | None, say: Callable[[str], None]
) -> dict[str, Any]:
    """Computes the prompt with the model `name`, and compares that with loading it."""
    with tempfile.TemporaryDirectory(prefix="xferkit-demo-") as folder:
        config = {"config": config_file} if config_file is not None else {"file": {"path": folder}}
        with Connector(**config) as connector:
            say(f"Loading {name} ...")
            model = Model(name)
            tokens = model.encode(text)
            say(f"Computing {len(tokens):,} tokens on {model.device} ...")
            began = time.perf_counter()
            kv = model.prefill(tokens[:-1], f"demo/{uuid.uuid4().hex}")
            computed = model.proceed(kv, tokens[-1], began)
            try:
                if not all(connector.save(kv).result().values()):
                    raise TransferError("the store did not take the KV cache. See the log above.")
                say("Saved. Loading it in a new process ...")
                shapes = {key: list(tensor.shape) for key, tensor in kv.items()}
                loaded = _in_new_process(model=name, config=config, shapes=shapes, last=tokens[-1])
            finally:
                connector.delete(kv)
    return {
        "model": name,
        "device": str(model.device),
        "prompt_tokens": len(tokens),
        "kv_bytes": sum(tensor.nbytes for tensor in kv.values()),
        "computed_seconds": computed.first_token_seconds,
        "loaded_seconds": loaded.first_token_seconds,
        "same_bytes": computed.kv_sha256 == loaded.kv_sha256,
        "same_continuation": computed.continuation == loaded.continuation,
        "continuation": model.tokenizer.decode(loaded.continuation),
    }


class Model:
    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise Unavailable(
                "the demo needs transformers", "Run `pip install transformers`."
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._new_cache = transformers.DynamicCache
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype)
        except (OSError, ValueError) as error:
            raise Unavailable(
                f"cannot load the model {name} ({str(error).splitlines()[0]})",
                "Check the name and the network, or give a folder with --model.",
            ) from None
        self._model = model.to(self.device).eval()
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        # Neither process should be timed on its first calls.
        self.proceed(self.prefill([0] * 8, "warm-up"), 0, began=0, count=1)

    def encode(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text)
        limit = getattr(self._model.config, "max_position_embeddings", 2048) - _NEW_TOKENS
        if not 2 <= len(tokens) <= limit:
            raise InputError(f"the prompt has {len(tokens)} tokens. Give one of 2 to {limit}.")
        return tokens

    def prefill(self, tokens: list[int], prefix: str) -> KV:
        cache = self._new_cache()
        self._step(tokens, cache)
        return {
            f"{prefix}/{number}/{part}": getattr(layer, part)
            for number, layer in enumerate(cache.layers)
            for part in ("keys", "values")
        }

    def proceed(self, kv: KV, last: int, began: float, count: int = _NEW_TOKENS) -> Generation:
        """Runs the prompt's last token on top of `kv`, and continues greedily."""
        cache, tensors = self._new_cache(), list(kv.values())
        for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, number)
        tokens = [self._step([last], cache)]
        seconds = time.perf_counter() - began
        while len(tokens) < count:
            tokens.append(self._step(tokens[-1:], cache))
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return Generation(seconds, digest.hexdigest(), tokens)

    @torch.no_grad()
    def _step(self, tokens: list[int], cache: Any) -> int:
        ids = torch.tensor([tokens], device=self.device)
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return int(output.logits[0, -1].argmax())


def _in_new_process(**job: object) -> Generation:
    try:
        done = subprocess.run(
            [sys.executable, "-m", "xferkit", "demo", "--resume"],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            timeout=_SECOND_PROCESS_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        raise TransferError(f"the second process failed: {error}") from None
    return Generation(**json.loads(done.stdout.splitlines()[-1]))


def resume(
    model: str, config: dict[str, Any], shapes: dict[str, list[int]], last: int
) -> Generation:
    """The second process: loads the KV cache, and continues from it."""
    loaded = Model(model)
    kv = {
        k: torch.zeros(shape, dtype=loaded.dtype, device=loaded.device)
        for k, shape in shapes.items()
    }
    with Connector(**config) as connector:
        # A server has its staging plugin open and its kernels built long before a request comes.
        first = next(iter(kv))
        connector.load([first], into={first: torch.empty_like(kv[first])}).result()
        began = time.perf_counter()
        if missing := len(kv) - len(connector.load(kv, into=kv).result()):
            raise TransferError(f"{missing} of {len(kv)} tensors were missing from the store.")
        return loaded.proceed(kv, last, began)


def built_in_prompt() -> str:
    skies = ("clear", "overcast", "foggy", "stormy", "hazy")
    winds = ("north", "east", "south", "west")
    days = (
        f"Day {day}: the sky was {skies[day % 5]}, the wind came from the {winds[day % 4]}, "
        f"and {day * 7 % 11 + 2} ships passed the lighthouse.\n"
        for day in range(1, 57)
    )
    return "The log of a lighthouse.\n" + "".join(days) + "Day 57: the sky was"
