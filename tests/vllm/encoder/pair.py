"""A producer that pushes to a consumer, and what a proxy would tell each."""

import uuid

from tests.support import eventually
from tests.vllm.servers import free_port

DONE, FAILED = "length", "error"


class Pair:
    def __init__(self, start, ranks=1, transport="tcp", producer=None, **consumer):
        self.address = f"127.0.0.1:{free_port(ranks + 1)}"
        self.consumer = start(
            "ec_consumer", ranks, transport=transport, listen=self.address, **consumer
        )
        self.producer = start(
            "ec_producer", transport=transport, peers=[self.address], **(producer or {})
        )

    def params(self, *names):
        """For the producer and for the consumer, as vLLM's proxy makes them."""
        ids = [uuid.uuid4().hex for _ in names]
        there = {"consumer_zmq": f"tcp://{self.address}"}
        there["ec_items"] = [{"transfer_id": id} for id in ids]
        hashes = [name.rpartition(" as ")[2] for name in names]
        items = [{"mm_hash": h, "transfer_id": id} for h, id in zip(hashes, ids, strict=True)]
        return there, {"ec_items": items}

    def push(self, *names, **keywords):
        there, here = self.params(*names)
        assert self.producer.run(*names, params=there, **keywords) == DONE
        self.producer.drain()
        return here

    def wait_until_empty(self):
        eventually(lambda: self.consumer.step() and self.consumer.holds_nothing())


def idle(engine, steps=20):
    """Steps, and checks that no request got to run."""
    assert not any(engine.step().num_scheduled_tokens for _ in range(steps))


def unawaited(answer):
    """A producer's answer that tells each item's content, but promises nothing."""
    return {name: entry | {"stored_as": None} for name, entry in answer.items()}
