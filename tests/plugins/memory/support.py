import contextlib
import multiprocessing
import random

import xferkit
from xferkit.store import record

KIB = 1 << 10


def tier_of(options):
    return xferkit.open_plugin("storage", "memory", options)


def connector_of(options):
    return xferkit.Connector(storage="memory", memory=options, pool_size="8MiB")


def name(number):
    return record.name_of(b"%d" % number)


def content(number, size):
    return random.Random(number).randbytes(size)


def put(tier, number, size=64 * KIB):
    slot = xferkit.Region(bytearray(content(number, size))).slot(0, size)
    return tier.write([name(number)], [slot]) == [None]


def bytes_of(slot):
    return b"".join(run.view for run in slot.runs)


def fill(slot, number):
    xferkit.copy_slot(
        slot, xferkit.Region(bytearray(content(number, slot.nbytes))).slot(0, slot.nbytes)
    )


def held(tier, numbers):
    """Those that the tier holds, after checking their bytes."""
    lent = dict(zip(numbers, tier.borrow(list(map(name, numbers))), strict=True))
    found = {number: slot for number, slot in lent.items() if slot}
    assert all(bytes_of(slot) == content(number, slot.nbytes) for number, slot in found.items())
    tier.release(list(found.values()))
    return list(found)


@contextlib.contextmanager
def process(work, *arguments):
    """Runs `work(ready, *arguments)` until it is ready, and kills it after the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    ours, theirs = context.Pipe()
    child = context.Process(target=work, args=(theirs.send, *arguments), daemon=True)
    child.start()
    try:
        theirs.close()
        assert ours.poll(120)
        ours.recv()
        yield child
    finally:
        child.kill()
        child.join(60)
