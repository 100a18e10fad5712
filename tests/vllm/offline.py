"""Real `vllm.LLM` engines, each in a process of its own. All are forked from one that has imported
vLLM, which is most of what a small engine's start costs."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import attrs

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# The only tokens that a randomised model says, so that its drafter is right now and then.
SPOKEN = [0, 1, 2, 3]


@attrs.frozen
class Answer:
    tokens: list
    logprobs: list
    cached: int
    # What the drafter proposed in the first steps, and how many drafts were accepted in all.
    drafts: list
    accepted: int
    params: dict | None


class Offline:
    """Starts in the background. Its methods are those of `_Engine`."""

    def __init__(self, log, environment=None, **arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core"])
        self._log, self._process = log, ProcessPoolExecutor(1, context)
        self._group = self._process.submit(_detach, log, environment or {})
        self._started = self._process.submit(_start, arguments)

    def __getattr__(self, method):
        def call(*arguments, **keywords):
            try:
                self._started.result(600)
                return self._process.submit(_call, method, arguments, keywords).result(300)
            except Exception as error:
                error.add_note(self._log.read_text(errors="replace")[-8000:])
                raise

        return call

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group.result(600), signal.SIGKILL)
        self._process.shutdown()


class Extension:
    """Of vLLM's worker."""

    def randomise(self, seed=0):
        """vLLM's dummy weights are so small that an answer would not depend on the KV."""
        import torch

        torch.manual_seed(seed)
        for model in filter(None, [self.get_model(), self.model_runner.get_draft_model()]):
            for name, weight in model.named_parameters():
                if name.endswith("A_log"):
                    weight.data.fill_(-4)  # Recurrent state then lasts for many tokens.
                elif weight.is_floating_point():
                    weight.data.fill_(1) if weight.dim() == 1 else weight.data.normal_(0, 0.03)
                if name.endswith("head.weight"):
                    weight.data[2:4], weight.data[4:] = -weight.data[:2], 0
        if speculator := getattr(self.model_runner, "speculator", None):
            propose, self.drafts = speculator.propose, []

            def recording(*arguments, **keywords):
                drafts = propose(*arguments, **keywords)
                self.drafts.append(drafts.clone())
                return drafts

            speculator.propose = recording

    def take_drafts(self):
        drafts, self.drafts = getattr(self, "drafts", []), []
        return [one.tolist() for one in drafts[:10]]


class _Engine:
    def __init__(self, arguments):
        from vllm import LLM
        from vllm.utils import system_utils

        # On a CPU vLLM would spawn its processes, and each would import it again.
        system_utils._maybe_force_spawn = lambda: os.environ.update(
            VLLM_WORKER_MULTIPROC_METHOD="fork"
        )
        if importlib.util.find_spec("triton"):
            _pin_kernels()
        usual = {
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "disable_log_stats": False,
            "gpu_memory_utilization": 0.02,
            "max_num_seqs": 4,
            "worker_extension_cls": f"{__name__}.Extension",
        }
        given = {name: value for name, value in (usual | arguments).items() if value is not None}
        self._llm, self._sampling = LLM(**given), {"temperature": 0}
        if arguments.get("load_format") == "dummy":
            self._llm.collective_rpc("randomise")
            self._sampling = {"seed": 1, "allowed_token_ids": SPOKEN}
            self.forget()

    def block_size(self):
        return self._llm.llm_engine.vllm_config.cache_config.block_size

    def ask(self, tokens, count=1, params=None, lora=None, salt=None):
        # With this, vLLM would report what prefill had cached in place of what is loaded here.
        params = {k: v for k, v in (params or {}).items() if k != "remote_prefill_cached_tokens"}
        self._llm.collective_rpc("take_drafts")
        before = self.metric("vllm:spec_decode_num_accepted_tokens_total")
        asked = {"prompt_token_ids": tokens, **({"cache_salt": salt} if salt else {})}
        sampling = self._sampling_of(count, params)
        [output] = self._llm.generate(asked, sampling, lora_request=lora, use_tqdm=False)
        accepted = self.metric("vllm:spec_decode_num_accepted_tokens_total") - before
        return _answer(output, self._llm.collective_rpc("take_drafts")[0], accepted)

    def ask_together(self, requests):
        """Each is a prompt, and how many tokens to answer."""
        prompts = [{"prompt_token_ids": tokens} for tokens, _ in requests]
        sampling = [self._sampling_of(count) for _, count in requests]
        return [
            _answer(one, [], 0) for one in self._llm.generate(prompts, sampling, use_tqdm=False)
        ]

    def _sampling_of(self, count, params=None):
        from vllm import SamplingParams

        extra = {"kv_transfer_params": params} if params else None
        fixed = {"ignore_eos": True, "detokenize": False, "logprobs": 0, **self._sampling}
        return SamplingParams(max_tokens=count, extra_args=extra, **fixed)

    def forget(self):
        """Lets saves end, and empties vLLM's own cache. Some connectors need steps for that."""
        for attempt in range(200):
            self.ask([5, 6, 7])
            time.sleep(0.1)
            if attempt > 1 and self._llm.reset_prefix_cache():
                return
        raise AssertionError("the connector still holds blocks")

    def sleep(self, level, seed=None):
        """Wakes again at once, with the random weights of `seed` if one is given."""
        self._llm.sleep(level)
        self._llm.wake_up(["weights"])
        if seed is not None:
            self._llm.collective_rpc("randomise", args=(seed,))
        self._llm.wake_up(["kv_cache"])

    def call(self, method, *arguments, **keywords):
        """Of `LLM`."""
        return getattr(self._llm, method)(*arguments, **keywords)

    def add_lora(self, lora):
        self._llm.llm_engine.add_lora(lora)

    def checkpoint(self):
        """All that vLLM does around a process checkpoint."""
        from vllm.v1.engine import checkpoint_resources

        core = self._llm.llm_engine.engine_core.engine_core
        core.pause_scheduler(clear_cache=False)
        while core.scheduler.has_requests() or core.batch_queue:  # A server's loop does this.
            core.step_fn()
        checkpoint_resources.prepare(core, False)
        checkpoint_resources.restore(core, False, "engine")

    def metric(self, name):
        from prometheus_client import REGISTRY

        samples = [one for family in REGISTRY.collect() for one in family.samples]
        own = (one for one in samples if one.labels.get("plugin", "all") == "all")
        return int(sum(one.value for one in own if one.name == name))


def _answer(output, drafts, accepted):
    answer = output.outputs[0]
    logprobs = [one.logprob for step in answer.logprobs for one in step.values()]
    cached, params = output.num_cached_tokens, output.kv_transfer_params
    return Answer(list(answer.token_ids), logprobs, cached, drafts, accepted, params)


def _pin_kernels():
    """Triton picks among a kernel's variants by timing them, and they round differently. With only
    the first to choose, two engines give the same bits."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda *arguments: prune(*arguments)[:1]


def _detach(log, environment):
    os.setsid()
    os.environ.update(_ENVIRONMENT | environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    return os.getpid()


def _start(arguments):
    global _engine
    _engine = _Engine(arguments)


def _call(method, arguments, keywords):
    return getattr(_engine, method)(*arguments, **keywords)
