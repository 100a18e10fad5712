"""One contender's engine: runs the work that it is asked for, and says how long it took.

It answers only once its saves have ended, so that they do not run beside the next contender.
"""

import itertools
import json
import random
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from xferkit.errors import TransferError
from xferkit.runtime.backoff import backoff

Prompt = list[int]

_HISTORIES, _HISTORY_TOKENS = 32, 4096
# Those that talk at once fit the GPU's cache, so that none waits for blocks.
_TURNS, _AT_ONCE, _MESSAGE_TOKENS, _ANSWER_TOKENS = 2, 8, 192, range(8, 41)


class RandomWeights:
    """An extension of vLLM's worker."""

    def randomise(self: Any) -> None:
        """vLLM's dummy weights are so small that an answer would not depend on the KV."""
        torch.manual_seed(0)
        for weight in self.get_model().parameters():
            if weight.is_floating_point():
                if weight.dim() == 1:
                    weight.data.fill_(1)
                else:
                    weight.data.normal_(0, 0.02)


class Workloads:
    def __init__(self, arguments: dict[str, Any]) -> None:
        extension = "xferkit.tools.bench.race.engine.RandomWeights"
        self._llm = LLM(
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls=extension,
            **arguments,
        )
        self._llm.collective_rpc("randomise")
        self._has_connector = "kv_transfer_config" in arguments
        self._last_stored: tuple[int, int] | None = None
        self._names = itertools.count()
        self._forget()
        self._generate(_prompts("warm", 4, 600), 4)

    def ready(self) -> bool:
        return True

    def exact(self, length: int = 2050) -> dict[str, Any]:
        """A loaded prefix must give the very logprobs that the GPU's own cache gives."""

        def answer(prompt: Prompt) -> list[Any]:
            output = self._generate([prompt], 8, logprobs=1)[1][0]
            steps = [
                [(k, v.logprob) for k, v in step.items()] for step in output.outputs[0].logprobs
            ]
            return [output.num_cached_tokens, steps]

        [prompt] = _prompts("exact", 1, length)
        self._generate([prompt], 1)
        own = answer(prompt)
        self._settle(length)
        found = {"own": own, "loaded": answer(prompt), "other": answer([7] * 512 + prompt[512:])}
        self._settle(length)
        return found

    def store(self, count: int, length: int) -> None:
        self._stored(count, length)

    def turn(self, length: int, new: int, seed: int) -> float:
        """A stored history and a new message, until the first token. With no connector, the
        history is in the GPU's own cache."""
        [history] = self._stored(1, length)
        [message] = _prompts(f"message {seed}", 1, new)
        seconds = self._hit([history[:length] + message], length, 1)
        if self._has_connector:
            self._settle(new)
        return seconds

    def burst(self, seed: int) -> float:
        seconds = self._hit(self._stored(_HISTORIES, _HISTORY_TOKENS), _HISTORY_TOKENS, 8)
        self._settle(0)
        return seconds

    def no_hits(self, count: int, length: int, tokens: int, seed: int) -> float:
        self._last_stored = None
        seconds = self._generate(_prompts(f"no hits {count} {seed}", count, length), tokens)[0]
        self._settle(length)
        return seconds

    def chat(self, seed: int) -> dict[str, float]:
        """Conversations take turns, several at a time. Together they outgrow the GPU's cache, so
        each turn loads its history while others compute, save and decode."""
        engine, chance = self._llm.llm_engine, random.Random(seed)
        waiting = deque((history, 1) for history in self._stored(_HISTORIES, _HISTORY_TOKENS))
        running: dict[str, tuple[Prompt, int, int]] = {}
        last_heard: dict[str, float] = {}
        first: list[float] = []
        between: list[float] = []
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                history, turn = waiting.popleft()
                prompt = history + chance.choices(range(5, 16000), k=_MESSAGE_TOKENS)
                name = f"chat-{next(self._names)}"
                running[name], last_heard[name] = (prompt, turn, len(prompt)), time.perf_counter()
                params = _params(chance.choice(_ANSWER_TOKENS), output_kind=RequestOutputKind.DELTA)
                engine.add_request(name, {"prompt_token_ids": prompt[:]}, params)
            outputs, now = engine.step(), time.perf_counter()
            for output in outputs:
                name = output.request_id
                tokens, turn, asked = running[name]
                waits = between if len(tokens) > asked else first
                waits.append(now - last_heard[name])
                last_heard[name] = now
                tokens += output.outputs[0].token_ids
                if output.finished:
                    del running[name]
                    if turn < _TURNS:
                        waiting.append((tokens, turn + 1))
        self._settle(_AT_ONCE * _MESSAGE_TOKENS)
        return {
            f"{what}, {label}": float(np.percentile(times, share))
            for what, times in (("first token", first), ("between tokens", between))
            for label, share in (("median", 50), ("99th percentile", 99))
        }

    def _stored(self, count: int, length: int) -> list[Prompt]:
        """Prompts that the connector has, and the GPU's own cache has not. With no connector, that
        cache has them. They are computed once, for all rounds."""
        prompts = _prompts(f"stored {count} {length}", count, length + 1)
        if self._last_stored == (count, length):
            return prompts
        for attempt in range(8):
            outputs = self._generate(prompts, 1)[1]
            whole = sum(output.num_cached_tokens for output in outputs) == count * length
            if self._has_connector:
                # A disk may need several seconds.
                self._settle(0 if whole else 8 * length if attempt else length)
            if whole:
                break
        self._last_stored = (count, length)
        return prompts

    def _hit(self, prompts: Sequence[Prompt], stored: int, tokens: int) -> float:
        seconds, outputs = self._generate(prompts, tokens)
        if (hit := min(output.num_cached_tokens for output in outputs)) < stored:
            raise TransferError(f"only {hit} of a prompt's {stored} stored tokens were loaded")
        return seconds

    def _generate(self, prompts: Sequence[Prompt], tokens: int, **more: Any) -> tuple[float, Any]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        began = time.perf_counter()
        outputs = self._llm.generate(requests, _params(tokens, **more), use_tqdm=False)
        return time.perf_counter() - began, outputs

    def _settle(self, tokens: int) -> None:
        """Gives the saves of so many tokens the time to end."""
        time.sleep(0.1 + tokens / 100_000)
        self._forget()

    def _forget(self) -> None:
        """Empties the GPU's own cache. Some connectors need a step to give their blocks back."""
        for _ in backoff(60, longest=0.05):
            self._generate([[5, 6, 7]], 1)
            time.sleep(0.02)
            if self._llm.reset_prefix_cache():
                return
        raise TransferError("the connector still holds blocks")


def _params(tokens: int, **more: Any) -> Any:
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
    )


def _prompts(seed: str, count: int, length: int) -> list[Prompt]:
    chance = random.Random(f"{seed} {length}")
    return [chance.choices(range(5, 16000), k=length) for _ in range(count)]


def main(reply_fd: str, arguments: str) -> None:
    works = Workloads(json.loads(arguments))
    with open(int(reply_fd), "w") as replies:
        for line in sys.stdin:
            work, *rest = json.loads(line)
            print(json.dumps(getattr(works, work)(*rest)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
