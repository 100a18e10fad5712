"""Senders' and receivers' tables in a world where anything may happen in any order.

Messages are lost, repeated and reordered, processes restart, time jumps, and a write lands whenever
it likes, even after it was reported as failed. Memory holds labels in place of bytes.
"""

import itertools
import random
import struct
from collections import Counter
from concurrent.futures import CancelledError

import attrs

from xferkit import InputError, Region, TransferError
from xferkit.push.protocol import incoming, outgoing
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.grants import Arena, Arenas
from xferkit.push.protocol.receiver_table import ReceiverTable
from xferkit.push.protocol.sender_table import SenderTable
from xferkit.runtime.pool import Pool
from xferkit.staging.sections import MAX_SECTIONS, Sections

PAGE = 4096
TIMEOUT = 8
ADDRESSES = ("a:1", "b:1")
IDS = [f"id {number}" for number in range(12)]
# The pool is 8 pages and a fragment is 2, so the last two have to be streamed.
SIZES = (0, 1, PAGE, 3 * PAGE, 8 * PAGE, 9 * PAGE, 23 * PAGE)
_REGION = Region.allocate(8 * PAGE)


def kind_of(id):
    return m.ValueKind("uint8", (SIZES[IDS.index(id) % len(SIZES)],))


def pages(offset, nbytes):
    return range(offset // PAGE, -(-(offset + nbytes) // PAGE))


def digest_of(label, packed=False):
    """A packed fragment has one section, of one page."""
    checksum = hash(label) % 2**64
    if not packed:
        return checksum
    return Sections(struct.pack("<16IQ120x", *[PAGE] * MAX_SECTIONS, checksum))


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
    table: SenderTable
    fragment: outgoing.Fragment
    pool: int
    label: tuple
    packed: bool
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
        self.takes_enclosures = rng.choice([False, True])
        self.numbers = itertools.count(1)
        self.arenas = {}
        self.receivers = {address: self.new_receiver() for address in ADDRESSES}
        self.senders = [self.new_sender(), self.new_sender()]
        self.sessions, self.owners = {}, {}
        self.network, self.writes, self.jobs, self.receives, self.transfers = [], [], [], [], []
        self.ends, self.checked = Counter(), set()
        self.damaged = False
        # The bytes that each transfer has put on the link, and how many fragments came packed.
        self.travelled, self.packed_checks = Counter(), 0
        usual = {self.deliver: 30, self.start_writes: 6, self.land: 10, self.report: 10}
        usual |= {self.start_check: 8, self.finish_check: 8, self.greet: 2, self.wait: 2}
        usual |= {self.begin: 2, self.supply: 4, self.receive: 2, self.retire: 2}
        faults = {self.lose: 3, self.repeat: 3, self.cancel: 0.5, self.withdraw: 0.3}
        faults |= {self.jump: 0.3, self.fail_write: 0.5, self.damage: 0.3, self.fail_check: 0.3}
        usual |= {self.open_a_device: 0.3}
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
            busy = [one.incoming or one.receives for one in self.receivers.values()]
            busy += [peer.deliveries for table in self.senders for peer in table.peers.values()]
            if not any(busy) and not self.writes:
                return
            self.do(lambda: self.advance(TIMEOUT / 2))
        raise AssertionError("something never ends")

    def new_sender(self):
        return SenderTable(TIMEOUT, self.numbers.__next__)

    def new_receiver(self):
        return ReceiverTable(next(self.numbers), Arenas(self.new_arena()), TIMEOUT, TIMEOUT)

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

    def peers(self):
        return [(table, peer) for table in self.senders for peer in table.peers.values()]

    # What a driver does after each use of a table.

    def drain(self):
        for _, peer in self.peers():
            for message in (*peer.requests, *peer.notices):
                self.network.append((self.sessions[peer], message))
            peer.requests.clear()
            peer.notices.clear()
        for table in self.senders:
            for transfer in table.decided:
                self.ends[transfer] += 1
                if transfer.state is outgoing.TransferState.DONE:
                    assert all((transfer.call, to) in self.checked for to in transfer.to)
                    raw = transfer.nbytes * len(transfer.to)
                    assert self.travelled[transfer.call] in (0, raw - transfer.spared_bytes)
            table.decided.clear()
        for table in self.receivers.values():
            for session, replies in table.replies.items():
                self.network += [(session, reply) for reply in replies]
            table.replies.clear()
            for receive in table.decided:
                self.ends[receive] += 1
                if receive.error is None:
                    self.check_value(receive)
            table.decided.clear()

    def check_value(self, receive):
        """It holds every fragment of one transfer of its id, each in its place."""
        count = m.count_fragments(kind_of(receive.id).measure(), 2 * PAGE)
        source = receive.call[0][0]
        assert receive.call == {number: (source, number) for number in range(count)}
        assert self.transfers[source].id == receive.id

    def check_ownership(self):
        for table in self.receivers.values():
            grants = {push.grant for push in table.incoming.values() if push.grant}
            grants |= {job.push.grant for owner, job in self.jobs if owner is table}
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
        new = outgoing.Transfer(id, kind, kind.measure(), to, call=len(self.transfers))
        if encloses := len(to) == 1 and new.nbytes <= PAGE and self.random.random() < 0.5:
            new.enclosure = bytes(new.nbytes), digest_of((new.call, 0))
        try:
            if table.begin(new, self.now) is new:
                self.transfers.append(new)
                self.owners[new] = table
                if encloses:
                    table.supply(new, self.now)
                    table.source_ready(new, self.now)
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
        id = self.random.choice([push.id for push in table.incoming.values()] + IDS[:2])
        if id not in table.receives:
            kind = self.random.choice([None, kind_of(id), kind_of(id)])
            self.receives.append(
                (table, receive := incoming.Receive(id, kind, TIMEOUT, self.now, {}))
            )
            receive.unpacks = kind is not None and self.random.random() < 0.5
            table.receive(receive, self.now)

    def open_a_device(self):
        self.any_receiver().unpacks = True

    def withdraw(self):
        table = self.any_receiver()
        if receive := self.pick(list(table.receives.values())):
            table.withdraw(receive, CancelledError(), self.now)

    def discard(self):
        self.any_receiver().discard(self.random.choice(IDS), self.now)

    # The control channels. A session is one sender's with one boot of a receiver.

    def greet(self):
        for table, peer in self.peers():
            if not peer.in_session:
                theirs = self.receivers[peer.address]
                self.sessions[peer] = (table, peer, theirs)
                table.on_welcome(peer, theirs.boot, TIMEOUT, self.now, self.takes_enclosures)

    def deliver(self):
        if not self.network:
            return
        in_order = self.random.random() < 0.7
        session, message = self.network.pop(0) if in_order else self.pick(self.network, remove=True)
        table, peer, theirs = session
        current = table in self.senders and self.sessions[peer] == session and peer.in_session
        if isinstance(message, m.Reply):
            if current:
                table.on_reply(peer, message, self.now)
        elif self.receivers[peer.address] is theirs:
            is_new = message.serial not in theirs.incoming
            theirs.on_message(session, message, self.now)
            if is_new and (push := theirs.incoming.get(message.serial)) and push.enclosed:
                labels = ((one.call, 0) for one in self.transfers)
                label = next(one for one in labels if digest_of(one) == message.checksum)
                touched = pages(push.grant.slot.offset, push.nbytes)
                push.grant.arena.endpoint.labels |= dict.fromkeys(touched, label)
                self.checked.add((label[0], peer.address))
        elif current and isinstance(message, m.Request):
            peer.in_session = False

    def lose(self):
        self.pick(self.network, remove=True)

    def repeat(self):
        if self.network:
            self.network.append(self.pick(self.network))

    # The transport.

    def start_writes(self):
        ready = [(table, peer, pool) for table, peer in self.peers() for pool in peer.ready]
        if choice := self.pick(ready):
            table, peer, pool = choice
            for fragment in peer.take_batch(pool, self.random.choice([2, 8]) * PAGE):
                label = (fragment.delivery.transfer.call, fragment.number)
                delay = (
                    3 * TIMEOUT * self.random.random() if self.random.random() < self.frost else 0
                )
                shrinks = fragment.nbytes > PAGE and self.random.random() < 0.7
                packed = fragment.may_be_packed and shrinks
                self.travelled[label[0]] += PAGE if packed else fragment.nbytes
                self.writes.append(Write(table, fragment, pool, label, packed, self.now + delay))

    def thawed(self):
        return [write for write in self.writes if write.frozen_until <= self.now]

    def land(self):
        if not (write := self.pick([one for one in self.thawed() if not one.landed])):
            return
        arena, fragment = self.arenas[write.pool], write.fragment
        if arena.revoking and fragment.token not in arena.endpoint.tokens:
            self.end_write(write, outgoing.WriteResult(error="refused"))
            self.writes.remove(write)
            return
        touched = set(pages(fragment.offset, PAGE if write.packed else fragment.nbytes))
        for push in self.receivers[fragment.delivery.peer.address].incoming.values():
            if push.grant and push.grant.arena is arena and push.serial != fragment.delivery.serial:
                theirs = pages(push.grant.slot.offset, push.grant.slot.nbytes)
                assert touched.isdisjoint(theirs), "a write landed in another transfer's slot"
        arena.endpoint.labels |= dict.fromkeys(touched, write.label)
        write.landed = True
        if write.reported:
            self.writes.remove(write)

    def report(self):
        if write := self.pick([one for one in self.writes if one.landed]):
            self.end_write(write, outgoing.WriteResult(digest_of(write.label, write.packed)))
            self.writes.remove(write)

    def fail_write(self):
        if write := self.pick([one for one in self.writes if not one.reported]):
            doubt = write.landed or self.random.random() < 0.7
            self.end_write(write, outgoing.WriteResult(error="broken", doubt=doubt))
            if write.landed or not doubt:
                self.writes.remove(write)

    def end_write(self, write, outcome):
        if not write.reported and write.table in self.senders:
            write.table.on_write(write.fragment, outcome, self.now)
        write.reported = True

    def damage(self):
        if arena := self.any_receiver().arenas.current:
            arena.endpoint.labels[self.random.randrange(8)] = "damaged"
            self.damaged = True

    # The receiver's threads.

    def start_check(self):
        table = self.any_receiver()
        if job := table.checks.take(self.random.choice([1, 4])):
            self.jobs.append((table, job))

    def finish_check(self):
        if not self.jobs:
            return
        table, job = self.pick(self.jobs, remove=True)
        push, sound = job.push, True
        for number, slot, digest in zip(job.numbers, job.slots, job.digests, strict=True):
            packed = isinstance(digest, Sections)
            self.packed_checks += packed
            filled = pages(slot.offset, digest.nbytes if packed else slot.nbytes)
            labels = {push.grant.arena.endpoint.labels.get(page) for page in filled}
            if not slot.nbytes:
                labels = {(one.call, 0) for one in self.transfers}
                labels = {label for label in labels if digest_of(label) == digest}
            if len(labels) > 1 or digest_of(label := labels.pop(), packed) != digest:
                sound = False
            elif job.receive and not self.ends[job.receive]:
                job.receive.call[number] = label
        live = push.state in (incoming.IncomingState.GRANTED, incoming.IncomingState.HELD)
        assert sound or self.damaged or not live, "the protocol itself spoilt a fragment"
        table.on_check(job, sound, self.now)
        if sound and isinstance(push.final_reply, m.Delivered):
            self.checked.add((label[0], push.session[1].address))

    def fail_check(self):
        if self.jobs:
            table, job = self.pick(self.jobs, remove=True)
            table.on_check(job, TransferError("the copy failed"), self.now)

    def retire(self):
        for table in self.receivers.values():
            table.arenas.take_retired()
            if table.arenas.need_another:
                table.arenas.add(self.new_arena())
                table.admit()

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
