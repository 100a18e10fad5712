"""In real vLLM, on any device: a layer that is damaged in `memory` changes no answer."""

import contextlib
import mmap
import time
from pathlib import Path

from tests.vllm.offline import Offline
from tests.vllm.servers import kv_config, prompt
from xferkit.staging.sections import SECTION_BYTES, Sections
from xferkit.store import record

# The new tokens and the answer together fill no block, so only the history is ever stored.
NEW, ANSWER = 9, 5
UNSAVED = {"max_offload_tokens": 0}


def start(folder, shm, capacity, environment=None, **arguments):
    config = {"storage": "memory", "memory": {"directory": shm, "capacity": capacity}}
    engine = Offline(
        folder / "log",
        {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(environment or {})},
        distributed_executor_backend="uni",
        kv_transfer_config=kv_config(weights_id="random", **config),
        **arguments,
    )
    return contextlib.closing(engine)


def check(engine, shm, blocks, layers):
    """Each turn shares its first step with a request that loads nothing. Gives whether the records
    were packed."""
    engine.call("collective_rpc", _hurry_loads)
    length, beside, were_packed = blocks * engine.block_size(), prompt(11, seed=9), set()

    def turn_and_neighbour(turn):
        return engine.ask_together([(turn, ANSWER), (beside, 1)])

    for layer in (0, layers // 2, layers - 1):
        turn, before = prompt(length + NEW, seed=layer), _records(shm)
        engine.ask(turn)
        own = turn_and_neighbour(turn)
        engine.forget()
        assert turn_and_neighbour(turn) == own and own[0].cached == length
        assert engine.call("collective_rpc", _take_waits) == [layers]

        engine.forget()
        new = [found for name, found in _records(shm).items() if name not in before]
        were_packed.add(_damage(new, layer / layers))
        recomputes = engine.metric("xferkit_recomputes_total")
        recovered, neighbour = turn_and_neighbour(turn)
        assert engine.call("collective_rpc", _take_waits) == [layers]
        assert neighbour == own[1] and recovered.cached < length

        # The measure is a load that ends where the damage began, since it computes the same chunk.
        engine.forget()
        assert engine.metric("xferkit_recomputes_total") == recomputes + 1
        measure = engine.ask(turn, ANSWER, {"max_load_tokens": recovered.cached, **UNSAVED})
        assert recovered == measure
        engine.forget()
        assert engine.ask(turn).cached == length, "the damaged record has been replaced"
        other = engine.ask(prompt(length, seed=99) + turn[length:], ANSWER, UNSAVED)
        assert other.logprobs != recovered.logprobs
        engine.call("collective_rpc", _take_waits)
    return were_packed == {True}


def _hurry_loads(worker):
    """Lets every load run under its step, and counts the layers that wait for one."""
    from xferkit.vllm import metrics
    from xferkit.vllm.kv import layers, lookups, speeds

    def before_layer(waits, name):
        worker.waits += bool(waits._arriving)
        real(waits, name)

    worker.waits, real = 0, layers.LayerWaits.before_layer
    layers.LayerWaits.before_layer = before_layer
    speeds.Speeds.load_seconds = lambda *_: 0.0
    lookups._WAIT = lookups._WORK = 30
    metrics._INTERVAL = 0
    time.sleep(1)  # The metrics are next read after the usual interval.


def _take_waits(worker):
    waits, worker.waits = worker.waits, 0
    return waits


def _records(shm):
    """By name, each record that lies in one piece: its file, its place and its header."""
    found = {}
    for path in (one for one in Path(shm).rglob("*") if one.is_file() and one.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
            for at in range(0, len(memory), record.HEADER_BYTES):
                if memory[at : at + 8] == record._MAGIC:
                    with contextlib.suppress(record.BadRecord):
                        name, header = _read(memory, at)
                        found[name] = (path, at, header)
    return found


def _read(memory, at):
    _, _, version, part, _, _, name, kind, table = record._FRONT.unpack_from(memory, at)
    size = record._decode_kind(kind).part_bytes(part)
    if version == record.PACKED:
        size = Sections(table).nbytes
    return name, record.verify(memory[at : at + record.HEADER_BYTES + size], name.hex())


def _damage(records, share):
    """Flips a byte so far into one value. Gives whether its record was packed."""
    part, offset = divmod(round(share * records[0][2].kind.nbytes), record.PART_BYTES)
    candidates = [one for one in records if one[2].part == part]
    path, at, header = candidates[len(candidates) // 2]
    if is_packed := isinstance(table := header.digest, Sections):
        sections = list(table.split(memoryview(bytes(table.nbytes))))
        offset = sum(map(len, sections[: offset // SECTION_BYTES]))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[at + record.HEADER_BYTES + offset + 100] ^= 0xFF
    return is_packed
