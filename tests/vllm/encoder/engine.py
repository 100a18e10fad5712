"""vLLM's real scheduler and its real glue for EC connectors, with patterns in place of a model."""

import copy
import functools
import random
import types
import uuid
import zlib
from collections import Counter
from unittest import mock

import torch
from vllm.config import ECTransferConfig
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole
from vllm.distributed.ec_transfer.ec_connector.utils import ECOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import ec_connector as glue
from vllm.v1.worker.worker_base import WorkerBase

from tests.support import eventually, pattern, same
from tests.vllm import pictures
from xferkit.vllm.encoder import connector

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS, WIDTH, BLOCK = 64, 576, 16
NBYTES = ROWS * WIDTH * 2


@functools.cache
def _base_config():
    init_none_hash(sha256)
    return EngineArgs(
        MODEL,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=1024,
        max_num_batched_tokens=1024,
        mm_processor_kwargs={"do_image_splitting": False},
    ).create_engine_config()


def vllm_config(role, ranks=1, **extra):
    config = copy.deepcopy(_base_config())
    config.ec_transfer_config = ECTransferConfig(
        ec_connector="XferkitECConnector",
        ec_role=role,
        ec_connector_extra_config={"pool_size": "8MiB", "weights_id": "patterns"} | extra,
    )
    config.ec_transfer_config.mm_encoder_output_widths = {"image": WIDTH}
    config.model_config.multimodal_config.allow_missing_mm_embeddings = role != "ec_producer"
    config.parallel_config.tensor_parallel_size = ranks
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = BLOCK, 1000
    config.scheduler_config.async_scheduling = False
    return config


def _kv_cache_config(blocks):
    spec = kv.AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    manager = FullAttentionManager.layer_config(spec).manager_config
    group = kv.KVCacheGroup({"layer": spec}, manager, BLOCK)
    return kv.KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[group])


def output_of(name, rows=ROWS, width=WIDTH):
    return pattern((rows, width), torch.bfloat16, seed=zlib.crc32(name.encode()))


def _runner_output(requests, said):
    ids = [request.request_id for request in requests]
    sampled = [[9] * (not request.is_prefill_chunk) for request in requests]
    return ModelRunnerOutput(req_ids=ids, ec_connector_output=said, sampled_token_ids=sampled)


class Core(EngineCore):
    """What the connector sees of vLLM's engine."""

    def __init__(self, kind, config):
        self.model_executor = types.SimpleNamespace(collective_rpc=lambda _: [], is_sleeping=False)
        kv_config = _kv_cache_config(config.cache_config.num_gpu_blocks)
        self.scheduler = kind(config, kv_config, StructuredOutputManager(config), BLOCK)


class Model(torch.nn.ModuleDict):
    _language_model_names = ("language_model",)

    def load_weights(self, value):
        self.tower.weight.data.fill_(value)


class ModelWorker(WorkerBase):
    """What the connector sees of vLLM's worker. Its weights sway every output."""

    def __init__(self, whole):
        self.model = Model({"tower": torch.nn.Linear(1, 1, bias=False)})
        if whole:
            self.model["language_model"] = torch.nn.Linear(1, 1)
        self.model.tower.weight.data.zero_()
        manager = types.SimpleNamespace(_load_adapter=lambda lora: None)
        self.model_runner = types.SimpleNamespace(lora_manager=manager)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def start(self, worker):
        worker.start_worker_services()

    def reload_weights(self, value):
        self.model.load_weights(value)


class Engine:
    """Like vLLM's, it raises if a step needs an output that a rank lacks or cannot encode."""

    def __init__(self, config, *, cache_rows=1024, width=WIDTH):
        config.scheduler_config.encoder_cache_size = cache_rows
        # With asynchronous scheduling, a step's output is heard after the next is scheduled.
        self._lag, self._unheard = int(config.scheduler_config.async_scheduling), []
        self.width = width
        self._shown = {}
        self.encoded = Counter()
        self.results = {}
        self.caches = [{} for _ in range(config.parallel_config.tensor_parallel_size)]
        self.workers, self.models, self._runners = [], [], []
        self.scheduler = Core(AsyncScheduler if self._lag else Scheduler, config).scheduler
        for rank, cache in enumerate(self.caches):
            with mock.patch.object(connector, "_rank", return_value=rank):
                worker = connector.XferkitECConnector(config, ECConnectorRole.WORKER)
            self.workers.append(worker)
            self.models.append(ModelWorker(whole=config.ec_transfer_config.is_ec_consumer))
            self.models[-1].start(worker)
            with mock.patch.object(glue, "get_ec_transfer", return_value=worker):
                self._runners.append(glue.ActiveECConnector(config, cache))

    def add(
        self, *names, params=None, media=True, rows=ROWS, lora=None, salt=None, tokens=2, **more
    ):
        """A request with one image for each name. Gives its id.

        "red as photo" is the picture "red", which a client calls "photo". No two prompts begin
        alike, unless they are given the same `first` token. `limits` are `kv_transfer_params`.
        """
        id, features = uuid.uuid4().hex, []
        self._shown[id] = [name.partition(" as ")[0] for name in names]
        for number, name in enumerate(names):
            data = pictures.pixels(self._shown[id][number]) if media else MultiModalKwargsItem({})
            offset = 4 + number * (rows + 4)
            features.append(pictures.feature(data, name.rpartition(" as ")[2], offset, rows))
            if lora:
                features[-1].identifier = f"{lora.lora_name}:{features[-1].mm_hash}"
        first = more.pop("first", None) or random.randrange(1 << 30)
        extra = {"ec_transfer_params": params, "kv_transfer_params": more.pop("limits", None)}
        request = Request(
            id,
            [first] + [7] * (len(names) * (rows + 4) + 2 * BLOCK - 1),
            SamplingParams(max_tokens=tokens, extra_args=extra),
            None,
            mm_features=features,
            lora_request=lora,
            cache_salt=salt,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
            **more,
        )
        self.scheduler.add_request(request)
        return id

    def step(self, before_encoder=lambda step: None):
        step = self.scheduler.schedule()
        requests = [self.scheduler.requests[id] for id in step.num_scheduled_tokens]
        outputs = []
        for cache, runner in zip(self.caches, self._runners, strict=True):
            for identifier in step.free_encoder_mm_hashes:
                cache.pop(identifier, None)
            with runner.maybe_get_output(step) as said:
                before_encoder(step)
                self._run_model(step, requests, cache)
            outputs.append(_runner_output(requests, said))
        self._unheard.append((step, ECOutputAggregator().aggregate(outputs)))
        if len(self._unheard) > self._lag:
            for batch in self.scheduler.update_from_output(*self._unheard.pop(0)).values():
                self.results |= {one.request_id: one for one in batch.outputs if one.finished}
        return step

    def finish(self, *ids):
        """Steps until these requests have ended. Gives "length" or "error" for each."""
        eventually(lambda: self.step() and self.results.keys() >= set(ids), timeout=60)
        return [str(self.results[id].finish_reason) for id in ids]

    def run(self, *names, **keywords):
        return self.finish(self.add(*names, **keywords))[0]

    def answer(self, *names, **keywords):
        """Runs a request on a producer, and gives its `ec_transfer_params` once all is saved."""
        id = self.add(*names, **keywords)
        assert self.finish(id) == ["length"]
        self.drain()
        return self.results[id].ec_transfer_params

    def drain(self):
        eventually(lambda: self.step() and not self.scheduler.has_requests(), timeout=60)

    def forget(self):
        """As vLLM's `reset_encoder_cache`."""
        self.scheduler.reset_encoder_cache()
        for cache, worker in zip(self.caches, self.workers, strict=True):
            cache.clear()
            worker.reset()

    def stat(self, name, rank=0):
        connector = self.workers[rank]._half._connector
        return connector.stats().get(name, 0) if connector else 0

    def holds_nothing(self):
        return not any(
            worker._half._holder._entries or self.stat("pool_used_bytes", rank)
            for rank, worker in enumerate(self.workers)
        )

    def count(self, name):
        return self.scheduler.ec_connector._half._metrics.snapshot()[name]

    def close(self):
        for half in (self.scheduler.ec_connector, *self.workers):
            half.shutdown()

    def _run_model(self, step, requests, cache):
        for id, indices in step.scheduled_encoder_inputs.items():
            for feature in (self.scheduler.requests[id].mm_features[i] for i in indices):
                assert feature.data, "the encoder was run without media"
                shown = pictures.shown_by(feature.data)
                cache[feature.identifier] = self._output(shown, feature)
                self.encoded[shown] += cache is self.caches[0]
        for request in requests:
            end = request.num_computed_tokens
            start = end - step.num_scheduled_tokens[request.request_id]
            shown = self._shown[request.request_id]
            for feature, shows in zip(request.mm_features, shown, strict=True):
                position = feature.mm_position
                if position.offset < end and start < position.offset + position.length:
                    assert same(cache[feature.identifier], self._output(shows, feature))

    def _output(self, shows, feature):
        weights = sum(int(runner.model.tower.weight) for runner in self.models)
        return output_of(shows + "'" * weights, feature.mm_position.length, self.width)
