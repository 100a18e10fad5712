"""Senders' and receivers' tables in a world where anything may happen in any order.

Messages are lost, repeated and reordered, processes restart, time jumps, and a write lands whenever
it likes, even after it was reported as failed. Memory holds labels in place of bytes.
"""

import itertools
import random
from collections import Counter
from concurrent.futures import CancelledError

import attrs

from xferkit import InputError, Region, TransferError
from xferkit.push import messages as m
from xferkit.push import receiver, sender
from xferkit.push.arenas import Arena, Arenas
from xferkit.runtime.pool import Pool

PAGE = 4096
TIMEOUT = 8
ADDRESSES = ("a:1", "b:1")
IDS = [f"id {number}" for number in range(12)]
# The pool is 8 pages and a chunk is 2, so the last two have to be streamed.
SIZES = (0, 1, PAGE, 3 * PAGE, 8 * PAGE, 9 * PAGE, 23 * PAGE)
_REGION = Region.allocate(8 * PAGE)


def kind_of(id):
    return m.Kind("uint8", (SIZES[IDS.index(id) % len(SIZES)],))


def pages(offset, nbytes):
    return range(offset // PAGE, -(-(offset + nbytes) // PAGE))


class Memory:
    """An arena's pages, and its transport's tokens."""

    def __init__(self):
        self.labels = {}
        self.tokens = set()
        self._numbers = itertools.count()

    def grant(self, slots):
        tokens = [b"%d" % next(self._numbers) for _ in slots]
        self.tokens.update(tokens)
        return tokens

    def revoke(self, tokens):
        self.tokens.difference_update(tokens)


@attrs.define(eq=False)
class Write:
    table: sender.Sender
    chunk: sender.Chunk
    pool: int
    label: tuple
    # As from a frozen sender: it cannot land before this time.
    frozen_until: float
    landed: bool = False
    reported: bool = False


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.now = 0.0
        self.revoking = rng.random() < 0.3
        self.frost = rng.choice([0, 0.05, 0.3])
        self.numbers = itertools.count(1)
        self.arenas = {}
        self.receivers = {address: self.new_receiver() for address in ADDRESSES}
        self.senders = [self.new_sender(), self.new_sender()]
        self.sessions, self.owners = {}, {}
        self.network, self.writes, self.jobs, self.wants, self.transfers = [], [], [], [], []
        self.ends, self.checked = Counter(), set()
        self.damaged = False
        usual = {self.deliver: 30, self.start_writes: 6, self.land: 10, self.report: 10}
        usual |= {self.start_check: 8, self.finish_check: 8, self.greet: 2, self.wait: 2}
        usual |= {self.begin: 2, self.supply: 4, self.receive: 2, self.retire: 2}
        faults = {self.lose: 3, self.repeat: 3, self.cancel: 0.5, self.withdraw: 0.3}
        faults |= {self.jump: 0.3, self.fail_write: 0.5, self.damage: 0.3, self.fail_check: 0.3}
        faults |= {self.discard: 0.5, self.restart_receiver: 0.1, self.restart_sender: 0.1}
        # Each world has some of the faults, as all at once would let little get far.
        self.steps = usual | {step: weight for step, weight in faults.items() if rng.random() < 0.5}

    def run(self, count):
        for step in self.random.choices(list(self.steps), list(self.steps.values()), k=count):
            self.do(step)

    def do(self, step):
        step()
        self.drain()
        self.check_ownership()

    def settle(self):
        """Lets all that is under way end, with no more faults."""
        for _ in range(20):
            for step in (self.greet, self.start_writes, self.start_check, self.retire) * 2:
                self.do(step)
            if not (self.network or self.thawed() or self.jobs):
                break
            while self.network or self.thawed() or self.jobs:
                for step in (self.deliver, self.land, self.report, self.finish_check):
                    self.do(step)

    def finish(self):
        for table in self.senders:
            for transfer in list(table.live.values()):
                if not transfer.source_ready:
                    table.cancel(transfer, self.now)
        for _ in range(60):
            self.settle()
            busy = [one.entries or one.wants for one in self.receivers.values()]
            busy += [line.shards for table in self.senders for line in table.lines.values()]
            if not any(busy) and not self.writes:
                return
            self.do(lambda: self.advance(TIMEOUT / 2))
        raise AssertionError("something never ends")

    def new_sender(self):
        return sender.Sender(TIMEOUT, self.numbers.__next__)

    def new_receiver(self):
        return receiver.Receiver(next(self.numbers), Arenas(self.new_arena()), TIMEOUT, TIMEOUT)

    def new_arena(self):
        memory = Memory()
        revoking = memory if self.revoking else None
        arena = Arena(next(self.numbers), Pool(_REGION), b"", revoking, memory)
        self.arenas[arena.number] = arena
        return arena

    def pick(self, items, *, remove=False):
        if not items:
            return None
        at = self.random.randrange(len(items))
        return items.pop(at) if remove else items[at]

    def any_receiver(self):
        return self.receivers[self.random.choice(ADDRESSES)]

    def lines(self):
        return [(table, line) for table in self.senders for line in table.lines.values()]

    # What a driver does after each use of a table.

    def drain(self):
        for _, line in self.lines():
            for message in (*line.requests, *line.notices):
                self.network.append((self.sessions[line], message))
            line.requests.clear()
            line.notices.clear()
        for table in self.senders:
            for transfer in table.decided:
                self.ends[transfer] += 1
                if transfer.state is sender.State.DONE:
                    assert all((transfer.handle, to) in self.checked for to in transfer.to)
            table.decided.clear()
        for table in self.receivers.values():
            for session, replies in table.replies.items():
                self.network += [(session, reply) for reply in replies]
            table.replies.clear()
            for want in table.decided:
                self.ends[want] += 1
                if want.error is None:
                    self.check_value(want)
            table.decided.clear()

    def check_value(self, want):
        """It holds every chunk of one transfer of its id, each in its place."""
        count = m.count_chunks(kind_of(want.id).measure(), 2 * PAGE)
        source = want.handle[0][0]
        assert want.handle == {number: (source, number) for number in range(count)}
        assert self.transfers[source].id == want.id

    def check_ownership(self):
        for table in self.receivers.values():
            grants = {entry.grant for entry in table.entries.values() if entry.grant}
            grants |= {job.entry.grant for owner, job in self.jobs if owner is table}
            owned = [
                (grant.arena.number, page)
                for grant in grants
                for page in pages(grant.slot.offset, grant.slot.nbytes or 1)
            ]
            assert len(owned) == len(set(owned)), "a slot has two owners"
            assert all(number in table.arenas.open for number, _ in owned)

    # The callers.

    def begin(self):
        table, id = self.random.choice(self.senders), self.random.choice(IDS)
        table.tombstones.pop(id, None)
        to = self.random.choice([ADDRESSES[:1], ADDRESSES[1:], ADDRESSES])
        kind = kind_of(id)
        new = sender.Transfer(id, kind, kind.measure(), to, handle=len(self.transfers))
        try:
            if table.begin(new, self.now) is new:
                self.transfers.append(new)
                self.owners[new] = table
        except InputError:
            assert set(table.live[id].to) != set(to)

    def supply(self):
        table = self.random.choice(self.senders)
        if transfer := self.pick([one for one in table.live.values() if not one.source_ready]):
            table.supply(transfer, self.now)
            table.source_ready(transfer, self.now)

    def cancel(self):
        table = self.random.choice(self.senders)
        if transfer := self.pick(list(table.live.values())):
            table.cancel(transfer, self.now)

    def receive(self):
        table = self.any_receiver()
        id = self.random.choice([entry.id for entry in table.entries.values()] + IDS[:2])
        if id not in table.wants:
            kind = self.random.choice([None, kind_of(id), kind_of(id)])
            self.wants.append((table, want := receiver.Want(id, kind, TIMEOUT, self.now, {})))
            table.receive(want, self.now)

    def withdraw(self):
        table = self.any_receiver()
        if want := self.pick(list(table.wants.values())):
            table.withdraw(want, CancelledError(), self.now)

    def discard(self):
        self.any_receiver().discard(self.random.choice(IDS), self.now)

    # The control channels. A session is a sender's line to one boot of a receiver.

    def greet(self):
        for table, line in self.lines():
            if not line.open:
                theirs = self.receivers[line.address]
                self.sessions[line] = (table, line, theirs)
                table.welcomed(line, theirs.boot, TIMEOUT, self.now)

    def deliver(self):
        if not self.network:
            return
        in_order = self.random.random() < 0.7
        session, message = self.network.pop(0) if in_order else self.pick(self.network, remove=True)
        table, line, theirs = session
        current = table in self.senders and self.sessions[line] == session and line.open
        if isinstance(message, m.Reply):
            if current:
                table.on_reply(line, message, self.now)
        elif self.receivers[line.address] is theirs:
            theirs.on_message(session, message, self.now)
        elif current and isinstance(message, m.Request):
            line.open = False

    def lose(self):
        self.pick(self.network, remove=True)

    def repeat(self):
        if self.network:
            self.network.append(self.pick(self.network))

    # The transport.

    def start_writes(self):
        ready = [(table, line, pool) for table, line in self.lines() for pool in line.ready]
        if choice := self.pick(ready):
            table, line, pool = choice
            for chunk in table.take(line, pool, self.random.choice([2, 8]) * PAGE):
                label = (chunk.shard.transfer.handle, chunk.number)
                delay = (
                    3 * TIMEOUT * self.random.random() if self.random.random() < self.frost else 0
                )
                self.writes.append(Write(table, chunk, pool, label, self.now + delay))

    def thawed(self):
        return [write for write in self.writes if write.frozen_until <= self.now]

    def land(self):
        if not (write := self.pick([one for one in self.thawed() if not one.landed])):
            return
        arena, chunk = self.arenas[write.pool], write.chunk
        if arena.revoking and chunk.token not in arena.handle.tokens:
            self.end_write(write, sender.Outcome(error="refused"))
            self.writes.remove(write)
            return
        touched = set(pages(chunk.offset, chunk.nbytes))
        for entry in self.receivers[chunk.shard.line.address].entries.values():
            if entry.grant and entry.grant.arena is arena and entry.serial != chunk.shard.serial:
                theirs = pages(entry.grant.slot.offset, entry.grant.slot.nbytes)
                assert touched.isdisjoint(theirs), "a write landed in another transfer's slot"
        arena.handle.labels |= dict.fromkeys(touched, write.label)
        write.landed = True
        if write.reported:
            self.writes.remove(write)

    def report(self):
        if write := self.pick([one for one in self.writes if one.landed]):
            self.end_write(write, sender.Outcome(hash(write.label) % 2**64))
            self.writes.remove(write)

    def fail_write(self):
        if write := self.pick([one for one in self.writes if not one.reported]):
            doubt = write.landed or self.random.random() < 0.7
            self.end_write(write, sender.Outcome(error="broken", doubt=doubt))
            if write.landed or not doubt:
                self.writes.remove(write)

    def end_write(self, write, outcome):
        if not write.reported and write.table in self.senders:
            write.table.wrote(write.chunk, outcome, self.now)
        write.reported = True

    def damage(self):
        if arena := self.any_receiver().arenas.current:
            arena.handle.labels[self.random.randrange(8)] = "damaged"
            self.damaged = True

    # The receiver's threads.

    def start_check(self):
        table = self.any_receiver()
        if job := table.take(self.random.choice([1, 4])):
            self.jobs.append((table, job))

    def finish_check(self):
        if not self.jobs:
            return
        table, job = self.pick(self.jobs, remove=True)
        entry, sound = job.entry, True
        for number, slot, digest in zip(job.numbers, job.slots, job.checksums, strict=True):
            labels = {
                entry.grant.arena.handle.labels.get(p) for p in pages(slot.offset, slot.nbytes)
            }
            if not slot.nbytes:
                labels = {(one.handle, 0) for one in self.transfers}
                labels = {label for label in labels if hash(label) % 2**64 == digest}
            if len(labels) > 1 or hash(label := labels.pop()) % 2**64 != digest:
                sound = False
            elif job.want and not self.ends[job.want]:
                job.want.handle[number] = label
        live = entry.state in (receiver.State.GRANTED, receiver.State.HELD)
        assert sound or self.damaged or not live, "the protocol itself spoilt a chunk"
        table.finish(job, sound, self.now)
        if sound and isinstance(entry.last_word, m.Delivered):
            self.checked.add((label[0], entry.session[1].address))

    def fail_check(self):
        if self.jobs:
            table, job = self.pick(self.jobs, remove=True)
            table.finish(job, TransferError("the copy failed"), self.now)

    def retire(self):
        for table in self.receivers.values():
            table.arenas.take_retired()
            if table.arenas.need_another:
                table.add_arena(self.new_arena())

    # Time, and the ends of processes.

    def advance(self, seconds):
        self.now += seconds
        tables = [*self.senders, *self.receivers.values()]
        for table in self.random.sample(tables, self.random.randint(2, 4)):
            table.tick(self.now)

    def wait(self):
        self.advance(self.random.random() / 2)

    def jump(self):
        self.advance(self.random.random() * 2 * TIMEOUT)

    def restart_receiver(self):
        address = self.random.choice(ADDRESSES)
        dead, self.receivers[address] = self.receivers[address], self.new_receiver()
        self.jobs = [(table, job) for table, job in self.jobs if table is not dead]

    def restart_sender(self):
        self.senders[self.random.randrange(2)] = self.new_sender()
