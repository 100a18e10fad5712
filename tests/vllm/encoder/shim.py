"""A vLLM plugin for the encoder tests' servers. It leaves the connector's behaviour alone.

It logs each run of the encoder, and the first call of each of the connector's callbacks. And it
lets the CPU model runner of vLLM, which refuses `ec_producer`, take an encoder-only step.
"""

import functools
import inspect
import os
from pathlib import Path

ENCODED = "shim: the encoder ran"
CALLED = "shim: vLLM called "


def environment(folder):
    """Installs the plugin in `folder`, for the processes that get these variables."""
    metadata = folder / "encoder_shim-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: encoder-shim\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\nencoder_shim = {__name__}:register\n"
    )
    paths = [folder, Path(__file__).parents[3], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": ":".join(map(str, paths))}


@functools.cache
def register():
    from vllm.config import VllmConfig
    from vllm.model_executor.models.idefics3 import Idefics3ForConditionalGeneration

    from xferkit.vllm.encoder.connector import XferkitECConnector

    _announce(Idefics3ForConditionalGeneration, "embed_multimodal", ENCODED, once=False)
    for name, method in list(vars(XferkitECConnector).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            _announce(XferkitECConnector, name, CALLED + name, once=True)
    if hasattr(VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features"):
        VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda self: []
        _allow_encoder_only()


def _announce(owner, name, text, once):
    method = getattr(owner, name)
    say = functools.partial(os.write, 1, f"{text}\n".encode())  # Whole, among other processes.
    say = functools.cache(say) if once else say

    @functools.wraps(method)
    def announced(*arguments, **keywords):
        say()
        return method(*arguments, **keywords)

    setattr(owner, name, announced)


def _allow_encoder_only():
    import torch
    from vllm.v1.outputs import ModelRunnerOutput, make_empty_encoder_model_runner_output
    from vllm.v1.worker.cpu import standalone_model_runner

    whole = standalone_model_runner.StandaloneCPUModelRunner

    class EncoderOnly(whole):
        def get_kv_cache_layer_configs(self):
            return {}

        @torch.inference_mode()
        def execute_model(self, step, *_, **__):
            for request in step.finished_req_ids:
                self.encoder_cache.remove_request(request)
            for identifier in step.free_encoder_mm_hashes:
                self.encoder_cache.free_encoder_cache(identifier)
            for request in step.scheduled_new_reqs:
                self.encoder_cache.add_request(request.req_id, request.mm_features)
            with self.ec_connector.maybe_get_output(step) as output:
                self.model_state.execute_mm_encoder(step.scheduled_encoder_inputs)
            empty = make_empty_encoder_model_runner_output(step)
            return ModelRunnerOutput.with_ec_conn_output(empty, output)

    def choose(cls, config, *_, **__):
        return object.__new__(EncoderOnly if config.is_mm_encoder_only else cls)

    whole.__new__ = choose
