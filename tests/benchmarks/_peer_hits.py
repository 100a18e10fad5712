"""Replays a trace as `xferkit bench --trace` does, on the scheduler halves of vLLM's offloaders.

Their worker halves need a GPU, so a stand-in reports each copy as done at once.
"""

import argparse
import contextlib
from pathlib import Path

from xferkit.tools.bench import hits
from xferkit.tools.bench.replay import read_trace

hits.require_vllm()

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common  # noqa: E402
from vllm.v1.outputs import KVConnectorOutput  # noqa: E402
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata  # noqa: E402

from xferkit.tools.bench.modelless import Rank  # noqa: E402


class NoWorker(Rank):
    def initialize_from_config(self, configs):
        pass

    def get_kv_connector_handshake_metadata(self):
        return None


class Offloading(NoWorker):
    def step(self, output):
        jobs = output.kv_connector_metadata
        done = dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
        return KVConnectorOutput(
            finished_recving={job.req_id for job in jobs.load_jobs.values() if not job.sync},
            kv_connector_worker_meta=common.OffloadingWorkerMetadata(done),
        )


class Simple(NoWorker):
    def step(self, output):
        jobs = output.kv_connector_metadata
        stored = {jobs.store_event: 1} if jobs.store_event >= 0 else {}
        return KVConnectorOutput(
            finished_recving=set(jobs.load_event_to_reqs.get(jobs.load_event, ())),
            kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored),
        )


# They store every page alike, so one short page can stand for a block.
SCALE = hits.Scale(pages=1, page_tokens=16, page_bytes=4096, record_pages=1)
PEERS = {
    "offload": ("OffloadingConnector", {}, Offloading),
    "offload-arc": ("OffloadingConnector", {"eviction_policy": "arc"}, Offloading),
    "simple-lazy": ("SimpleCPUOffloadConnector", {"lazy_offload": True}, Simple),
}


def computed(load, peer, blocks):
    connector, options, rank = PEERS[peer]
    options = options | {"cpu_bytes_to_use": blocks * SCALE.page_bytes}
    with contextlib.closing(hits.start(load, SCALE, connector, options, rank)) as engine:
        asked = hits.play(load, SCALE, engine, lambda: None)
        return engine.computed / asked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", choices=PEERS)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--gpu-blocks", type=int, required=True)
    parser.add_argument("--blocks", required=True)
    parser.add_argument("--block-tokens", type=int, default=512)
    parser.add_argument("--at-once", type=int, default=1)
    args = parser.parse_args()
    shape = (args.gpu_blocks, args.block_tokens, SCALE.page_bytes, args.at_once)
    load = hits.Load(read_trace(args.trace), *shape)
    for peer in args.peers:
        for blocks in map(int, args.blocks.split(",")):
            share = computed(load, peer, blocks)
            print(f"{peer}, {blocks:,} blocks: computed {share:.3f}", flush=True)


if __name__ == "__main__":
    main()
